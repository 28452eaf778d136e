"""`conjure workflow run module:function`: a durable function of the user's own."""

import importlib
import inspect
import re
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conjure.support.errors import ConfigError

if TYPE_CHECKING:
    from conjure.interpreters.runtime.durable.driver import Function

_TARGET = re.compile(r"(?P<module>[\w./-]+?)(\.py)?:(?P<name>\w+)")


def names_function(target: Path) -> bool:
    return not target.is_file() and _TARGET.fullmatch(str(target)) is not None


def load(target: Path) -> "Function[Any]":
    """From the current folder, or wherever Python finds it. It runs unconfined, as any of the user's code."""
    from conjure.interpreters.runtime.durable.function import name_of

    found = _TARGET.fullmatch(str(target))
    assert found is not None
    folder, _, module_name = found["module"].rpartition("/")
    sys.path.append(str(Path(folder or ".").resolve()))  # last, so that no file there stands in for a library
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        frames = [one for one in traceback.extract_tb(error.__traceback__) if one.name == "<module>"]
        place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise ConfigError(
            f"{module_name} cannot be imported: {type(error).__name__}: {error}{place}"
        ) from None
    if (function := getattr(module, found["name"], None)) is None:
        raise ConfigError(
            f"{getattr(module, '__file__', module_name)} has no function named {found['name']}."
        )
    name_of(function)
    return function  # type: ignore[no-any-return]


def arguments_for(function: "Function[Any]", value: Any) -> tuple[Any, ...]:
    """`--args` is its one argument after `ctx`."""
    required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    args = () if value is None and len(required) < 2 else (value,)
    try:
        inspect.signature(function).bind(None, *args)
    except TypeError as error:
        raise ConfigError(
            f"{function.__name__} cannot take these --args, which are one value: {error}."
        ) from None
    return args
