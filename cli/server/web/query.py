"""One request for a view: which session, at which event, with which parameters."""

import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from conjure.cli.common.sessions import as_argument
from conjure.cli.server.served import Served
from conjure.interpreters.archive.opening import about_export
from conjure.interpreters.store.folders import read_manifest
from conjure.interpreters.store.locations import is_live
from conjure.kernel.state import State
from conjure.projections.inbox import find_address
from conjure.projections.readme import omissions_notice
from conjure.support.errors import ConfigError, ConjureError
from conjure.support.values import repair

if TYPE_CHECKING:
    from conjure.cli.server.web.live import Live
    from conjure.cli.server.web.record import Present, Record


class Query:
    """With `present` it is about the latest event, and must not touch the half-read history."""

    def __init__(
        self,
        server: Served,
        record: "Record",
        live: "Live",
        params: Mapping[str, str],
        present: "Present | None" = None,
    ) -> None:
        self.server, self.record, self.live, self.params = server, record, live, params
        self.history, self.present = record.history, present

    @cached_property
    def latest(self) -> State:
        if self.present:
            return self.present.outline.view
        self.record.require_events()
        return self.history.state_at()

    @cached_property
    def count(self) -> int:
        """How many events are in view. `at` is the number of the last, as on the command line."""
        last = self.latest.seq - 1
        return self.number("at", last, high=last) + 1

    @cached_property
    def growing(self) -> bool:
        return self.server.runtime is not None or is_live(self.server.session_dir)

    @cached_property
    def exported(self) -> bool:
        with suppress(ConjureError):
            return "archive" in read_manifest(self.server.session_dir)
        return False

    @property
    def export_notice(self) -> str | None:
        return self.record.remember(
            "lack", None, lambda: omissions_notice(about_export(self.server.session_dir))
        )

    @property
    def omitted(self) -> dict[str, str]:
        """Why an export lacks the history of a path. `*` stands for all that it does not name."""

        def read() -> dict[str, str]:
            with suppress(ConjureError, LookupError, TypeError):
                rows = read_manifest(self.server.session_dir)["archive"]["history"]["omitted"]
                return {repair(str(row["path"])): repair(str(row["reason"])) for row in rows}
            return {}

        return self.record.remember("omitted", None, read)

    @property
    def store(self) -> Path | None:
        """None for an export, whose manifest may not lead us to other folders."""
        folder = self.server.session_dir
        return folder.parents[1] if folder.parent.name == "sessions" and not self.exported else None

    @property
    def reference(self) -> str:
        """How a command line names the session, or the one that it was exported from."""
        if self.exported:
            return shlex.quote(self.server.name)
        return self.record.remember("reference", None, lambda: as_argument(self.server.session_dir))

    @cached_property
    def state(self) -> State:
        return self.latest if self.present else self.history.state_at(self.count)

    def text(self, name: str, default: str | None = None) -> str:
        value = self.params.get(name, default)
        if value is None:
            raise ConfigError(f"This view needs the parameter '{name}'.")
        return value

    def flag(self, name: str) -> bool:
        return self.params.get(name, "0") not in ("0", "false", "")

    def number(self, name: str, default: int, *, low: int = 0, high: int = 2**62) -> int:
        return max(low, min(high, whole_number(self.params, name, default)))

    def address(self, name: str = "agent") -> str:
        """An id or a label, among all the agents that the session has had so far."""
        return find_address(self.history.state_at(), self.text(name, "root"))


def whole_number(params: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(params.get(name, default))
    except ValueError:
        raise ConfigError(f"'{name}' must be a whole number, not {params[name][:40]!r}.") from None


V = TypeVar("V", bound=Callable[[Query], Any])
VIEWS: dict[str, Callable[[Query], Any]] = {}
QUICK: set[str] = set()


def view(function: V) -> V:
    """Serves what `function` returns as JSON, at /api/NAME."""
    VIEWS[function.__name__] = function
    return function


def quick_view(function: V) -> V:
    """A view that needs no more than the outline, as of now. It does not wait for the history."""
    QUICK.add(function.__name__)
    return view(function)
