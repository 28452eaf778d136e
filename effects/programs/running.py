"""Programs that are named in the log, and so can be resumed and verified: their arguments are JSON."""

from collections.abc import Callable, Mapping
from typing import Any

from conjure.effects.admission import admitted
from conjure.effects.outcomes import with_mail
from conjure.effects.programs.scope import Scope, Steps
from conjure.kernel import commands as cmd
from conjure.kernel.events import Outcome, failed
from conjure.kernel.state import State
from conjure.support.errors import ConjureError
from conjure.support.values import admit, copy_of, repair

Program = Callable[[Scope, Any], Steps[Any]]
MAX_PROGRAM_STEPS = 1_000_000


class ProgramRun:
    """A live generator. It is only a cache: a new one catches up over the recorded answers."""

    def __init__(self, d: State, key: str, programs: Mapping[str, Program]) -> None:
        self.key, self.fed = key, 0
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
        while self.fed < len(answers) and isinstance(self.command, cmd.Step):
            self.command = self._feed(d, with_mail(d, answers[self.fed]))
            self.fed += 1
        return self.command

    def _feed(self, d: State, answer: Any) -> cmd.Command:
        try:
            try:
                return cmd.Step(self.key, admitted(self.steps.send(answer), d.settings.limits))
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


def _partial(d: State, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        value = {str(k): {"error": str(v)} if isinstance(v, ConjureError) else v for k, v in value.items()}
    try:
        return {} if value is None else {"partial": admit(value, d.settings.limits)}
    except ConjureError:
        return {}
