"""`ctx.step`: the user's own side effect, recorded once."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType
from typing import Any

from conjure.effects.programs.keys import digest
from conjure.interpreters.config.load import map_text
from conjure.interpreters.executors.programs.requests import Step
from conjure.interpreters.executors.programs.steps import CUT_OFF
from conjure.interpreters.runtime.durable import results
from conjure.interpreters.runtime.durable.calls import Calls, in_step
from conjure.interpreters.runtime.durable.identity import Description, code_digest
from conjure.kernel.events import Outcome, failed
from conjure.support.errors import ConjureError, RefusedError, StepFailed, StepInterrupted


class Stepper:
    def __init__(self, calls: Calls, durable: Callable[..., Any]) -> None:
        self._calls, self._durable = calls, durable
        self._opaque: dict[str, list[Any]] = {}  # by content: the objects that it names only by their class
        self.raised: dict[int, tuple[BaseException, str]] = {}  # by the error's id: it, and its step's key

    async def run(self, call: "partial[Any]", callers: frozenset[CodeType], *, idempotent: bool) -> Any:
        name = _name_of(call.func)
        content, described = self._describe(name, call, callers)
        if described.opaque and not _are_same(
            self._opaque.setdefault(digest(content), described.opaque), described.opaque
        ):
            raise RefusedError(
                f"Two steps of {name} differ only in objects that have no JSON form, so after an edit one "
                "could get the other's result. Add an argument that tells them apart, such as an id.",
                code="bad_call",
            )
        key, live = self._calls.key(["step", content]), list[Any]()
        if self._calls.host.setup.dry_run:
            return self._calls.note("log", {"text": f"The step {name} was not run, as this is a dry run."})
        is_async = inspect.iscoroutinefunction(call.func)
        step = Step(partial(self._await if is_async else self._call, name, call, live), is_async, idempotent)
        outcome = await self._calls.request(
            "step", key, {"label": name, "code": code_digest(call)}, step=step
        )
        if (
            outcome["ok"]
            and live
            and described.has_mutable
            and self._describe(name, call, callers)[0] != content
        ):
            raise StepFailed(
                f"The step {name} ran, and its arguments changed meanwhile. A step that is not run again "
                "cannot change them, so have it return the new value.",
                code="bad_call",
            )
        if outcome["ok"]:
            return live[0] if live else self._restored(name, outcome)
        error = live[0] if live and isinstance(live[0], BaseException) else self._error(name, outcome)
        self.raised[id(error)] = error, key
        raise error

    def _describe(
        self, name: str, call: "partial[Any]", callers: frozenset[CodeType]
    ) -> tuple[Any, Description]:
        described = Description(self._durable, callers)
        try:
            keywords = tuple(sorted(call.keywords.items()))
            return [
                described.function(call.func),
                [*map(described.of, call.args)],
                keywords and described.of(keywords),
            ], described
        except RecursionError:
            raise RefusedError(f"An argument of the step {name} contains itself.", code="bad_args") from None

    def _call(self, name: str, call: Callable[[], Any], live: list[Any]) -> Any:
        """It may give an awaitable, as `lambda: client.post(...)` does."""
        in_step.set(name)
        try:
            value = call()
        except BaseException as error:
            return self._failed(error, live)
        return (
            self._await(name, lambda: value, live)
            if inspect.isawaitable(value)
            else self._kept(name, value, live)
        )

    async def _await(self, name: str, call: Callable[[], Any], live: list[Any]) -> Outcome:
        in_step.set(name)
        try:
            return self._kept(name, await call(), live)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            return self._failed(error, live)

    def _kept(self, name: str, value: Any, live: list[Any]) -> Outcome:
        outcome = results.returned(name, value)
        live += [value] if outcome["ok"] and not isinstance(value, BaseException) else []
        return outcome | {"masked": True} if self._calls.host.setup.secrets.within(outcome) else outcome

    @staticmethod
    def _failed(error: BaseException, live: list[Any]) -> Outcome:
        live.append(error)
        return (
            results.raised(error) if isinstance(error, Exception) else failed(CUT_OFF, type(error).__name__)
        )

    def _restored(self, name: str, outcome: Mapping[str, Any]) -> Any:
        value, secrets = outcome["value"], self._calls.host.setup.secrets
        if outcome.get("masked"):
            value = map_text(value, lambda where, text: secrets.unmask(text, secrets.masked))
        try:
            return results.decoded(value)
        except (LookupError, ConjureError) as error:
            why = (
                f"its class {error} is not loaded"
                if isinstance(error, LookupError)
                else f"its class has changed: {error}"
            )
            raise StepFailed(
                f"The result of the step {name} cannot be read back, as {why}", code="bad_result"
            ) from None

    @staticmethod
    def _error(name: str, outcome: Outcome) -> BaseException:
        if outcome["code"] != CUT_OFF:
            return results.error_again(name, outcome)
        return StepInterrupted(
            f"The step {name} was cut off, and may have taken effect. Catch StepInterrupted to find out, "
            "or pass idempotent=True if it is safe to run again."
        )


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _are_same(some: list[Any], others: list[Any]) -> bool:
    return all(one is other for one, other in zip(some, others, strict=True))
