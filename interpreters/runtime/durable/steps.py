"""`ctx.step`: the user's own side effect, recorded once."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from conjure.effects.programs.keys import digest
from conjure.interpreters.executors.programs.requests import Step
from conjure.interpreters.executors.programs.steps import CUT_OFF
from conjure.interpreters.runtime.durable import results
from conjure.interpreters.runtime.durable.calls import Calls, in_step
from conjure.interpreters.runtime.durable.identity import Description, Surroundings, code_digest
from conjure.kernel.events import Outcome, failed
from conjure.support.errors import RefusedError, StepFailed, StepInterrupted


class Stepper:
    def __init__(self, calls: Calls, around: Surroundings) -> None:
        self._calls, self._around, self._secrets = calls, around, calls.host.setup.secrets
        self._services: dict[str, list[Any]] = {}  # by content: the objects that it names only by their class
        self._users: Counter[int] = Counter()  # by an object's id: the steps that may be changing it
        self.raised: dict[int, tuple[BaseException, str]] = {}  # by the error's id: it, and its step's key

    async def run(self, call: "partial[Any]", *, idempotent: bool) -> Any:
        name = _name_of(call.func)
        content, described = self._describe(name, call)
        if described.has_mutable:  # another branch may change them before the step reads them
            call = partial(call.func, *map(_copied, call.args), **_copied(call.keywords))
        if described.services and not _are_same(
            self._services.setdefault(digest(content), described.services), described.services
        ):
            raise RefusedError(
                f"Two steps of {name} differ only in objects that are not data, so after an edit one "
                "could get the other's result. Add an argument that tells them apart, such as an id.",
                code="bad_call",
            )
        key, live = self._calls.key(["step", content]), list[Any]()
        if self._calls.host.setup.dry_run:
            return self._calls.note("log", {"text": f"The step {name} was not run, as this is a dry run."})
        is_async = inspect.iscoroutinefunction(call.func)
        step = Step(partial(self._await if is_async else self._call, name, call, live), is_async, idempotent)
        with self._working_on(described.objects):
            outcome = await self._calls.request(
                "step", key, {"label": name, "code": code_digest(call)}, step=step
            )
            is_changed = live and described.has_mutable and self._describe(name, call)[0] != content
        if outcome["ok"] and is_changed:
            raise StepFailed(
                f"The step {name} ran, and changed the data that it was given. A step that is not run again "
                "cannot do so, so have it return the new value.",
                code="bad_call",
            )
        if outcome["ok"]:
            return live[0] if live else results.value_again(name, outcome, self._secrets)
        error = live[0] if live and isinstance(live[0], BaseException) else self._error(name, outcome)
        self.raised[id(error)] = error, key
        raise error

    @contextmanager
    def _working_on(self, objects: list[tuple[Any, Any]]) -> Iterator[None]:
        """One that a step changes, as with a counter, counts from then on as it was before."""
        at_work = self._around.at_work
        for pair in objects:
            at_work.setdefault(id(pair[0]), pair)
            self._users[id(pair[0])] += 1
        try:
            yield
        finally:
            for value, before in objects:
                self._users[id(value)] -= 1
                if not self._users[id(value)]:
                    del at_work[id(value)], self._users[id(value)]
                    if Description(self._around).object(value) != before:
                        at_work[id(value)] = value, before

    def _describe(self, name: str, call: "partial[Any]") -> tuple[Any, Description]:
        described = Description(self._around)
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
        outcome = results.returned(name, value, self._secrets)
        live += [value] if outcome["ok"] else []
        return outcome

    def _failed(self, error: BaseException, live: list[Any]) -> Outcome:
        live.append(error)
        return (
            results.raised(error, self._secrets)
            if isinstance(error, Exception)
            else failed(CUT_OFF, type(error).__name__)
        )

    def _error(self, name: str, outcome: Outcome) -> BaseException:
        if outcome["code"] != CUT_OFF:
            return results.error_again(name, outcome, self._secrets)
        return StepInterrupted(
            f"The step {name} was cut off, and may have taken effect. Catch StepInterrupted to find out, "
            "or pass idempotent=True if it is safe to run again."
        )


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(member) for key, member in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple, set) else value


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _are_same(some: list[Any], others: list[Any]) -> bool:
    return all(one is other for one, other in zip(some, others, strict=True))
