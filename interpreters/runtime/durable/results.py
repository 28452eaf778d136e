"""What a step returned or raised, in the log.

Plain JSON is kept as it is. Anything else is pickled, with all its text kept apart, where masking and an
export's scrubbing can see it. Only the user's own function reads it back, and verify never does.
"""

import base64
import io
import math
import pickle
from contextlib import suppress
from importlib import import_module
from typing import Any, cast

from conjure.interpreters.config.masking import Secrets
from conjure.interpreters.session import classes
from conjure.kernel.events import Outcome, failed
from conjure.support.errors import StepFailed
from conjure.support.values import clip, copy_of, repair

UNKEPT = "bad_result"
_PROTOCOL = 4


def returned(name: str, value: Any, secrets: Secrets) -> Outcome:
    try:
        if _is_json(value, 0) and not secrets.within([value]):
            return {"ok": True, "value": value}
        return {"ok": True, **_pickled(value, secrets)}
    except Exception as error:
        advice = "Have it return data. It is not run again, unless it is idempotent."
        return failed(
            UNKEPT, repair(f"The step {name} ran, but its result cannot be kept: {error}. {advice}")
        )


def raised(error: BaseException, secrets: Secrets) -> Outcome:
    outcome = failed("raised", clip(repair(f"{type(error).__name__}: {error}"), 10_000))
    for kept in ((error, error.__cause__), (error, None)):
        with suppress(Exception):
            return outcome | _pickled(kept, secrets)
    return outcome


def value_again(name: str, outcome: Outcome, secrets: Secrets) -> Any:
    try:
        return _unpickled(outcome, secrets) if "pickle" in outcome else copy_of(outcome["value"])
    except Exception as error:
        why = (
            f"its class {error} is gone" if type(error) is LookupError else f"{type(error).__name__}: {error}"
        )
        raise StepFailed(f"The result of the step {name} cannot be read back: {why}", code=UNKEPT) from None


def error_again(name: str, outcome: Outcome, secrets: Secrets) -> BaseException:
    """Of the same class, so that the same `except` takes it."""
    if outcome["code"] != "raised":
        return StepFailed(outcome["error"], code=outcome["code"])
    with suppress(Exception):
        error, error.__cause__ = _unpickled(outcome, secrets)
        return cast(BaseException, error)
    return StepFailed(f"The step {name} had raised {outcome['error']}")


def _is_json(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind in (list, dict) and depth < 50:
        has_text_keys = kind is list or all(type(key) is str and repair(key) == key for key in value)
        return has_text_keys and all(
            _is_json(one, depth + 1) for one in (value if kind is list else value.values())
        )
    if kind is str:
        return bool(repair(value) == value)
    return (
        value is None
        or kind is bool
        or (kind is int and abs(value) < 2**63)
        or (kind is float and math.isfinite(value))
    )


def _pickled(value: Any, secrets: Secrets) -> Outcome:
    pickler = _Pickler(buffer := io.BytesIO())
    pickler.dump(value)
    kept = {"pickle": base64.b64encode(buffer.getvalue()).decode(), "texts": list(pickler.texts)}
    _unpickled(kept, secrets)  # now, while the user can be told
    return kept | {"masked": [n for n, text in enumerate(pickler.texts) if secrets.within(text)]}


def _unpickled(kept: Outcome, secrets: Secrets) -> Any:
    texts = list(kept["texts"])
    for index in kept.get("masked", ()):
        texts[index] = secrets.unmask(texts[index], secrets.masked)
    return _Unpickler(base64.b64decode(kept["pickle"]), texts).load()


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, _PROTOCOL)
        self.texts: dict[str, int] = {}

    def persistent_id(self, value: Any) -> Any:
        """A kind, and the index of a text."""
        if isinstance(value, type):  # by our own names, which also find a class that is local to a function
            if value.__module__.startswith("pydantic") and value.__name__.startswith("Secret"):
                raise ValueError(f"a {value.__name__} may not be written to the log")
            kind, text = 0, classes.name_of(value)
        elif type(value) is str and repair(value) == value:
            kind, text = 1, value
        elif type(value) is bytes:
            kind, text = 2, value.decode("latin-1")
        else:
            return None
        return kind, self.texts.setdefault(text, len(self.texts))

    def reducer_override(self, value: Any) -> Any:
        """Most errors with an `__init__` of their own cannot be made again from their `args`."""
        kind = type(value)
        if (
            not isinstance(value, BaseException)
            or kind.__module__ == "builtins"
            or hasattr(kind.__reduce__, "__code__")
        ):
            return NotImplemented
        if getattr(kind.__reduce__, "__objclass__", kind).__module__ != "builtins":
            return NotImplemented
        fields = {name: one if _can_be_kept(one) else repr(one) for name, one in vars(value).items()}
        return _error, (kind, value.__reduce__()[1]), fields


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, texts: list[str]) -> None:
        super().__init__(io.BytesIO(data))
        self._texts = texts

    def persistent_load(self, pid: Any) -> Any:
        kind, text = pid[0], self._texts[pid[1]]
        if kind:
            return text if kind == 1 else text.encode("latin-1")
        try:
            return classes.find(text)
        except LookupError:
            with suppress(ImportError):  # the step may have been the one to import it
                import_module(text.partition(":")[0])
            return classes.find(text)


def _can_be_kept(value: Any) -> bool:
    with suppress(Exception):
        return bool(_pickled(value, Secrets()))
    return False


def _error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """Stored pickles name this function."""
    base = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = base.__new__(kind, *args)
    base.__init__(error, *args)  # type: ignore[misc]
    return error
