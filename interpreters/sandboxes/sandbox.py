"""What both sandboxes promise: the same interface, bounds, clock and messages."""

from typing import Protocol

from attrs import frozen

from conjure.effects.programs.workflow_requests import (
    BoundError,
    Funds,
    ScriptAnswer,
    ScriptError,
    ScriptStep,
)

MAX_SCRIPT_CHARS = 1_000_000
# The clock starts here, and moves only to the end of each sleep that is answered. So a loop that sleeps until
# a deadline ends, and a prompt made from the clock has the same key in every execution.
EPOCH_S = 1_767_225_600  # 2026-01-01T00:00:00Z


@frozen
class Bounds:
    cpu_s: float = 5.0  # at a stretch; waiting for agents is not counted
    total_cpu_s: float = 120.0
    memory_mb: int = 256
    calls_per_step: int = 20_000
    chars_per_step: int = 64 * 1024 * 1024

    def out_of_time(self) -> ScriptError:
        return BoundError(
            f"stopped at the CPU time limit ({self.cpu_s:g} s at a stretch, {self.total_cpu_s:g} s in all). "
            "Look for an endless loop."
        )

    def out_of_memory(self, line: int | None = None) -> ScriptError:
        problem = f"stopped at the memory limit ({self.memory_mb} MB). Look for a value that keeps growing."
        return BoundError(problem, line)

    def flooded(self, line: int | None = None) -> ScriptError:
        return ScriptError(
            f"stopped at the limit of {self.calls_per_step:,} calls or {self.chars_per_step:,} characters "
            "sent without waiting for an answer. Look for an endless loop or a missing `await`.",
            line,
        )


class Sandbox(Protocol):
    async def step(self, answer: ScriptAnswer, funds: Funds) -> ScriptStep:
        """Gives the script one answer, and runs it until it ends or can only wait."""

    async def check(self) -> list[ScriptError]:
        """What is wrong with the script, found without running it."""

    async def close(self) -> None:
        """Ends the sandbox's process, also in mid-step."""
