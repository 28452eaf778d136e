"""For testing programs that use conjure. The Hypothesis parts need the `testing` extra."""

from typing import TYPE_CHECKING

from conjure.support.lazy import exports

if TYPE_CHECKING:
    from conjure.testing.invariants import check_invariants
    from conjure.testing.machine import SessionMachine
    from conjure.testing.replays import assert_replays
    from conjure.testing.server import ModelServer
    from conjure.testing.strategies import bodies, commands, specs
else:
    __getattr__, __dir__ = exports(
        __name__,
        {
            "conjure.testing.invariants": "check_invariants",
            "conjure.testing.machine": "SessionMachine",
            "conjure.testing.replays": "assert_replays",
            "conjure.testing.server": "ModelServer",
            "conjure.testing.strategies": "bodies commands specs",
        },
    )

__all__ = [
    "ModelServer",
    "SessionMachine",
    "assert_replays",
    "bodies",
    "check_invariants",
    "commands",
    "specs",
]
