"""The errors that reach a user. Each says what happened, to whom, and what to try."""

from typing import Any


class ConjureError(Exception):
    """The base of every error that conjure raises on purpose. `code` is stable; the text may change."""

    code = "error"

    def __init__(self, message: str, *, code: str | None = None, partial: Any = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.partial = partial


class ConfigError(ConjureError):
    """A file, flag or argument is wrong, or something must be installed."""

    code = "config"


class RefusedError(ConjureError):
    """The kernel did not permit a command."""

    code = "refused"


class AgentFailed(ConjureError):
    """An agent failed or was ended before it replied. `partial` holds what a combinator had by then."""

    code = "failed"


class StepFailed(ConjureError):
    """A durable function's step gave nothing that can be handed to it."""

    code = "step"


class StepInterrupted(StepFailed):
    """A step was cut off, so it may or may not have taken effect."""

    code = "interrupted"


class WaitTimeout(ConjureError):
    """A deadline passed."""

    code = "timeout"


class Paused(ConjureError):
    """A budget or limit stopped the work. Nothing is lost: top up, or resume."""

    code = "paused"


class JournalError(ConjureError):
    """The log is damaged, locked, too new or cannot be written."""

    code = "journal"


class SessionClosed(ConjureError):
    """The runtime was shut down, or is a read-only replay."""

    code = "closed"
