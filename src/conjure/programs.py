"""For writing a combinator of your own: a generator over a `Scope`, run with `run_program`."""

from conjure._blocking import run_program
from conjure.effects.programs.scope import Answer, Crew, Scope, Steps
from conjure.effects.verdicts import verdict

__all__ = ["Answer", "Crew", "Scope", "Steps", "run_program", "verdict"]
