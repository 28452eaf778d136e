"""Programs that are named in the log, and so can be resumed and verified: their arguments are JSON."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from conjure.effects.admission import admitted
from conjure.effects.outcomes import with_mail
from conjure.effects.programs import combinators
from conjure.effects.programs.org.certification import EXAM_PROGRAMS
from conjure.effects.programs.org.deliberation import ORG_PROGRAMS
from conjure.effects.programs.scope import Scope, Steps
from conjure.effects.specs import for_item, spec_from_json
from conjure.kernel import commands as cmd
from conjure.kernel.draft import Draft
from conjure.kernel.errors import ConjureError
from conjure.kernel.events import Outcome
from conjure.kernel.rules.transaction import failed
from conjure.kernel.values import admit, copy_of, repair

Program = Callable[[Scope, Any], Steps[Any]]
MAX_PROGRAM_STEPS = 1_000_000


def _tool_form(generator: Callable[..., Steps[Any]], *result_keys: str) -> Program:
    def program(scope: Scope, args: dict[str, Any]) -> Steps[Any]:
        given: dict[str, Any] = {
            name: spec_from_json(value) if name.endswith("spec") else value for name, value in args.items()
        }
        if "spec" in given:
            given["spec_factory"] = partial(for_item, given.pop("spec"))
        if "specs" in given:
            given["specs"] = [for_item(spec_from_json(spec), args["body"]) for spec in given["specs"]]
        result = yield from generator(scope, **given)
        return dict(zip(result_keys, result, strict=True)) if result_keys else result

    return program


PROGRAMS: dict[str, Program] = {
    "AgentMap": _tool_form(combinators.mapping),
    "AgentFold": _tool_form(combinators.fold),
    "AgentFilter": _tool_form(combinators.filtering),
    "AgentRace": _tool_form(combinators.racing, "index", "reply"),
    "AgentEnsemble": _tool_form(combinators.ensembling),
    "AgentCritic": _tool_form(combinators.critic, "output", "converged", "iters"),
    "AgentSupervisor": _tool_form(combinators.supervising),
    "AgentFixedPoint": _tool_form(combinators.fixed_point, "value", "converged"),
    **ORG_PROGRAMS,
    **EXAM_PROGRAMS,
}


class ProgramRun:
    """A live generator. It is only a cache: a new one catches up over the recorded answers."""

    def __init__(self, d: Draft, key: str, programs: Mapping[str, Program]) -> None:
        self.key, self.fed = key, 0
        self.steps = self._begin(d, programs)
        self.command = self._feed(d, None)

    def _begin(self, d: Draft, programs: Mapping[str, Program]) -> Steps[Any]:
        profile = d.programs[self.key].profile
        if profile.name not in programs:
            raise ConjureError(f"No program called {profile.name} is registered.", code="unknown_program")
        return (yield from programs[profile.name](Scope(self.key), copy_of(profile.args)))

    def next_command(self, d: Draft) -> cmd.Command:
        answers = d.programs[self.key].answers
        if len(answers) >= MAX_PROGRAM_STEPS:
            return cmd.EndProgram(
                self.key, failed("max_steps", f"It took {MAX_PROGRAM_STEPS:,} steps without ending.")
            )
        while self.fed < len(answers) and isinstance(self.command, cmd.Step):
            self.command = self._feed(d, with_mail(d, answers[self.fed]))
            self.fed += 1
        return self.command

    def _feed(self, d: Draft, answer: Any) -> cmd.Command:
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


def _partial(d: Draft, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        value = {str(k): {"error": str(v)} if isinstance(v, ConjureError) else v for k, v in value.items()}
    try:
        return {} if value is None else {"partial": admit(value, d.settings.limits)}
    except ConjureError:
        return {}
