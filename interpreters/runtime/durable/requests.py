"""What the log holds of a call to a durable function. For a service, it is enough to make the call again."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any

from attrs import evolve

from conjure.effects.programs.keys import digest
from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.workflow_root import function_root
from conjure.interpreters.runtime.durable import results
from conjure.interpreters.runtime.durable.function import DEFINED, name_of, place_of
from conjure.interpreters.runtime.durable.identity import Description, Surroundings
from conjure.interpreters.session.setup import Setup
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT
from conjure.kernel.spec import AgentSpec
from conjure.kernel.state import State
from conjure.support.errors import ConfigError

Request = Mapping[str, Any]  # `run`, and in a service the `function` and its `arguments`


def request_for(setup: Setup, function: Callable[..., Any], args: Any, kwargs: Any) -> Request:
    known_as, described = name_of(function), Description(Surroundings(len, None))
    request = {"run": digest(setup.clean(repr([known_as, described.of(args), described.of(kwargs)])))}
    name = function.__name__
    if opaque := [value for value in described.services if not isinstance(value, CodeType | FunctionType)]:
        raise ConfigError(
            f"A run of {name} is known by its arguments, and a {type(opaque[0]).__name__} has no JSON "
            "form. Pass an id in its place, or give it to the runtime as deps= and use ctx.deps."
        )
    if not (setup.shared and (found := _defined(known_as)) and place_of(found) == place_of(function)):
        return request
    inspect.signature(function).bind(None, *args, **kwargs)  # now, since later nobody may be listening
    if not (kept := results.returned(name, [list(args), kwargs], setup.secrets))["ok"]:
        raise ConfigError(f"A service stores the arguments of {name}, and cannot store these. Pass data.")
    return {**request, "function": known_as, "arguments": kept}


def call_in(request: Request, secrets: Secrets) -> tuple[Callable[..., Any], Any, Any]:
    """Nothing is imported for it: the application must have defined the function."""
    if (function := _defined(name := request["function"])) is None:
        raise ConfigError(
            f"This process has no durable function {name}. Import it before the service starts."
        )
    args, kwargs = results.value_again(name, request["arguments"], secrets)
    return function, tuple(args), kwargs


def _defined(known_as: str) -> Callable[..., Any] | None:
    found = [function for function in list(DEFINED.values()) if name_of(function) == known_as]
    return found[0] if len(found) == 1 else None


def open_program(d: State, request: Request) -> str | None:
    functions = ((key, program.profile) for key, program in d.programs.items())
    return next(
        (key for key, p in functions if p.kind == "function" and p.args["run"] == request["run"]), None
    )


def command_for(function: Callable[..., Any], request: Request) -> cmd.StartProgram:
    return cmd.StartProgram(ROOT, function.__name__, dict(request), "function", report=True)


def root_for(config: Config, toolkits: Iterable[str]) -> AgentSpec:
    """For a session that has none."""
    if config.org:
        raise config.error(("org",), "a durable function needs a config with a root, or with neither.")
    return evolve(function_root(config, toolkits), sandbox_dir=None)
