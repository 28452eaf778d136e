"""A copy of a served session's state, kept up to date from its stream."""

import threading
from collections.abc import Callable
from typing import Any, Self

from conjure.cli.server.client import PATIENCE_S, Client
from conjure.interpreters.session.subscriptions import Delta
from conjure.kernel import events as ev
from conjure.kernel.draft import Draft
from conjure.kernel.errors import ConjureError
from conjure.kernel.folding import advance
from conjure.kernel.ids import USER
from conjure.kernel.state import State
from conjure.kernel.status import session_status
from conjure.projections.costs import Ledger
from conjure.projections.text import body_text

Listener = Callable[[Draft, ev.Event | Delta], object]


class Mirror:
    """`listener` is called on the mirror's thread, with `lock` held and the item already folded."""

    def __init__(self, client: Client, listener: Listener = lambda d, item: None) -> None:
        self.client = client
        self.lock = threading.Condition()
        self.ended = False
        self.error: ConjureError | None = None
        self.last_words: str | None = None  # the user's, as the log has them: with secrets masked
        self._draft, self._ledger, self._listener = Draft(), Ledger(), listener
        self._stream = client.follow()
        self._thread = threading.Thread(target=self._follow, name="conjure-mirror", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self.catch_up()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stream.close()

    def state(self) -> State:
        with self.lock:
            return self._draft.freeze()

    def costs(self) -> dict[str, Any]:
        with self.lock:
            return self._ledger.report()

    def catch_up(self) -> str:
        """Waits for every event so far, and returns the session's status as of then."""
        overview = self.client.get("overview")
        with self.lock:
            self.lock.wait_for(lambda: self.ended or self._draft.seq > overview["last"], PATIENCE_S)
        return str(overview["status"])

    def settle(self) -> str:
        """Waits until only the user can move things on. The server has the last word, since the copy may
        stand in the middle of a command's events.
        """
        while (status := self.catch_up()) == "running":
            with self.lock:
                if self.ended:
                    raise self.error or self.client.gone()
                self.lock.wait_for(lambda: self.ended or session_status(self._draft)[0] != "running", 1)
        return status

    def _follow(self) -> None:
        try:
            for item in self._stream:
                with self.lock:
                    if isinstance(item, ev.Event):
                        advance(self._draft, (item,))
                        self._ledger.add(item)
                        self.last_words = users_words(item) or self.last_words
                    self._listener(self._draft, item)
                    self.lock.notify_all()
        except ConjureError as error:
            self.error = error
        except OSError as error:  # the listener's reader has gone
            self.error = ConjureError(f"The session can no longer be shown: {error.strerror}.")
        finally:
            with self.lock:
                self.ended = True
                self.lock.notify_all()


def users_words(event: ev.Event) -> str | None:
    """A message from the user, or the goal that they gave an org."""
    if isinstance(event, ev.Sent) and event.from_ == USER:
        return body_text(event.body)
    if isinstance(event, ev.ProgramStarted) and event.slot == USER and isinstance(event.args, dict):
        return body_text(event.args["goal"]) if "goal" in event.args else None
    return None
