"""Keeps a view model up to date from a served session's stream."""

import threading
from collections.abc import Callable
from typing import Self

from conjure.cli.server.client import PATIENCE_S, Client
from conjure.cli.terminal.view_model import ViewModel
from conjure.interpreters.session.subscriptions import Delta
from conjure.kernel.events import Event
from conjure.support.errors import ConjureError

Listener = Callable[[ViewModel, Event | Delta], object]


class Mirror:
    """`listener` is called on the mirror's thread, with `session.changed` held and the item already added."""

    def __init__(self, client: Client, listener: Listener = lambda session, item: None) -> None:
        self.client, self.session, self._listener = client, ViewModel(client.name), listener
        self.ended = False
        self.error: ConjureError | None = None
        self._stream, self._changed = client.follow(), self.session.changed

    def __enter__(self) -> Self:
        threading.Thread(target=self._follow, name="conjure-mirror", daemon=True).start()
        self.catch_up()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stream.close()

    def catch_up(self) -> str:
        """Waits for every event so far, and returns the session's status as of then."""
        overview = self.client.get("overview")
        with self._changed:
            self._changed.wait_for(lambda: self.ended or self.session.seq > overview["last"], PATIENCE_S)
        return str(overview["status"])

    def settle(self) -> str:
        """Waits until only the user can move things on. The server has the last word, since the copy may
        stand in the middle of a command's events.
        """
        while (status := self.catch_up()) == "running":
            with self._changed:
                if self.ended:
                    raise self.error or self.client.gone()
                self._changed.wait_for(lambda: self.ended or not self.session.is_running, 1)
        return status

    def _follow(self) -> None:
        try:
            for item in self._stream:
                with self._changed:
                    self.session.add(item)
                    self._listener(self.session, item)
        except ConjureError as error:
            self.error = error
        except OSError as error:  # the listener's reader has gone
            self.error = ConjureError(f"The session can no longer be shown: {error.strerror}.")
        finally:
            with self._changed:
                self.ended = True
                self._changed.notify_all()
