"""Programs that are named in the log, and so can be resumed and verified: their arguments are JSON."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from pyrsistent import PVector

from conjure.effects.admission import admitted
from conjure.effects.outcomes import with_mail
from conjure.effects.programs.keys import digest
from conjure.effects.programs.scope import Scope, Steps
from conjure.kernel import commands as cmd
from conjure.kernel.codec import to_json
from conjure.kernel.events import Outcome, Stepped, failed
from conjure.kernel.state import Envelope, State
from conjure.support.errors import ConjureError
from conjure.support.records import span
from conjure.support.values import admit, copy_of, repair

Program = Callable[[Scope, Any], Steps[Any]]
MAX_PROGRAM_STEPS = 1_000_000


class ProgramRun:
    """A live generator. It is only a cache: a new one catches up over the recorded answers."""

    def __init__(self, d: State, key: str, programs: Mapping[str, Program], *, is_scrubbed: bool) -> None:
        self.key, self._recorded = key, _Recorded(is_scrubbed)
        self.steps = self._begin(d, programs)
        self.command = self._feed(d, None)

    def _begin(self, d: State, programs: Mapping[str, Program]) -> Steps[Any]:
        profile = d.programs[self.key].profile
        if profile.name not in programs:
            raise ConjureError(f"No program called {profile.name} is registered.", code="unknown_program")
        return (yield from programs[profile.name](Scope(self.key), copy_of(profile.args)))

    def next_command(self, d: State) -> cmd.Command:
        answers = d.programs[self.key].answers
        if len(answers) >= MAX_PROGRAM_STEPS:
            return cmd.EndProgram(
                self.key, failed("max_steps", f"It took {MAX_PROGRAM_STEPS:,} steps without ending.")
            )
        self._recorded.extend(answers)
        while isinstance(self.command, cmd.Step) and (answer := self._recorded.take(d, self.command)):
            self.command = self._feed(d, answer)
        return self.command

    def _feed(self, d: State, answer: Any) -> cmd.Command:
        try:
            try:
                action = admitted(self.steps.send(answer), d.settings.limits)
                return cmd.Step(self.key, action, digest([type(action).__name__, to_json(action)]))
            except StopIteration as stop:
                outcome: Outcome = {
                    "ok": True,
                    "result": admit(stop.value, d.settings.limits, name="The result"),
                }
        except ConjureError as error:
            outcome = failed(error.code, str(error), **_partial(d, error.partial))
        except Exception as bug:  # a user's program must not take the session down
            outcome = failed("failed", repair(f"The program raised {type(bug).__name__}: {bug}"))
        return cmd.EndProgram(self.key, outcome)


class _Recorded:
    """Answers by the content of their requests. After an edit, mail waits until its request is made again."""

    def __init__(self, is_scrubbed: bool) -> None:
        self._is_scrubbed = is_scrubbed  # so its keys no longer fit. It is never edited, so its order will do
        self._count = 0
        self._by_key: dict[str | None, deque[Outcome]] = {}
        self._unclaimed: set[str] = set()  # the messages that those answers name
        self._held: list[Envelope] = []

    def extend(self, answers: PVector[Stepped]) -> None:
        for answer in span(answers, self._count):
            self._by_key.setdefault(None if self._is_scrubbed else answer.key, deque()).append(answer.outcome)
            self._unclaimed.update([answer.outcome["msg_id"]] if "msg_id" in answer.outcome else ())
        self._count = len(answers)

    def take(self, d: State, step: cmd.Step) -> Outcome | None:
        wait = step.action if isinstance(step.action, cmd.WaitFor) and step.action.count else None
        while not (mail := self._released(wait) if wait and self._held else []):
            if (key := None if None in self._by_key else step.key) not in self._by_key:
                return None
            outcome = with_mail(d, self._by_key[key].popleft())
            if not self._by_key[key]:
                del self._by_key[key]
            self._unclaimed.discard(outcome.get("msg_id", ""))
            if not (wait and outcome["ok"] and self._unclaimed):
                return outcome
            self._held += outcome["messages"]
        return {"ok": True, "messages": mail}

    def _released(self, wait: cmd.WaitFor) -> list[Envelope]:
        due = [
            m for m in self._held if m.in_reply_to not in self._unclaimed and wait.from_ in (None, m.from_)
        ]
        self._held = [m for m in self._held if m not in due]
        return due


def _partial(d: State, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        value = {str(k): {"error": str(v)} if isinstance(v, ConjureError) else v for k, v in value.items()}
    try:
        return {} if value is None else {"partial": admit(value, d.settings.limits)}
    except ConjureError:
        return {}
