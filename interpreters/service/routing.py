"""Takes the user's commands to a session's owner, wherever that is, and brings back what came of them."""

import asyncio
from concurrent.futures import Future
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, cast

from conjure.effects.admission import admitted_or_rejected
from conjure.interpreters.runtime.steering import is_served
from conjure.interpreters.service.owned import Owned, Receipt
from conjure.interpreters.service.replica import rung
from conjure.interpreters.service.session import Session
from conjure.interpreters.session.blocking_calls import Flow, TurnToken, Until, run_async
from conjure.interpreters.session.host import SessionHost
from conjure.interpreters.session.output_types import OutputTypes
from conjure.interpreters.store.attachments import StoredFiles
from conjure.interpreters.store.postgres import notice_kinds
from conjure.interpreters.system.futures import promise
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.content import has_content
from conjure.kernel.events import Outcome, failed
from conjure.kernel.ids import USER, is_collector
from conjure.support.errors import ConjureError, JournalError, RefusedError, SessionClosed
from conjure.support.wording import say

if TYPE_CHECKING:
    from conjure.interpreters.store.postgres.store import PostgresStore


def needs_owner(command: cmd.Command) -> bool:
    """A combinator's closures are in this process, so the session must be too."""
    if isinstance(command, cmd.StartProgram):
        return command.kind != "function"
    return is_collector(str(getattr(command, "by", "")))


class Router:
    """A `Connection`. Whatever it returns is safe already."""

    def __init__(self, session: Session) -> None:
        self._session, self._replica = session, session.replica
        self._types = OutputTypes(self._replica.shared.output_classes)
        self._hosting: SessionHost | None = None  # where the latest combinator runs
        self.is_closed = False

    def act(self, command: cmd.Command, token: TurnToken | None = None, tool: str = "") -> Flow[Outcome]:
        self.check_is_open()
        acting = self._act_here(command) if needs_owner(command) else self._act(command)
        outcome: Outcome = yield Until(
            self, asyncio.run_coroutine_threadsafe(acting, self._replica.shared.loop)
        )
        return outcome

    def check_is_open(self) -> None:
        if self.is_closed:
            raise SessionClosed(
                f"Its `async with` block has ended. Open the session {self._session.name} again."
            )
        self._session.check_exists()

    def submit(self, command: cmd.Command) -> Outcome:
        assert self._hosting, "Only the end of a combinator comes this way."
        return self._hosting.submit(command)

    def sync(self) -> None:
        if self._hosting and not isinstance(self._hosting.closed, SessionClosed):
            self._hosting.sync()

    async def durable(self) -> None:
        if self._hosting and not isinstance(self._hosting.closed, SessionClosed):
            await self._hosting.durable()

    def on_loop(self) -> bool:
        return asyncio._get_running_loop() is self._replica.shared.loop

    async def _act_here(self, command: cmd.Command) -> Outcome:
        async with self._session.pinned() as here:
            self._hosting = here.host
            return await run_async(here.host.act(command))

    async def _act(self, command: cmd.Command) -> Outcome:
        try:
            command, parse = self._types.with_schema(command)
        except (RefusedError, TypeError) as refusal:
            return failed("bad_spec", str(refusal))
        self._hosting = None if self._hosting and self._hosting.closed else self._hosting
        receipt, here, answered = await self._deliver(command)
        outcome: Outcome = receipt["outcome"]
        if isinstance(command, cmd.Call) and "request" in receipt:
            outcome = await self._reply(receipt, command, here, answered)
        with self._session.reading() as d:
            outcome = self._types.typed(outcome, parse, d.agents)
        if has_content(outcome.get("result")):
            files = StoredFiles(self._session.store)
            return outcome | {"result": await self._replica.read(files.as_files, outcome["result"])}
        return outcome

    async def _deliver(self, command: cmd.Command) -> tuple[Receipt, Owned | None, Future[Outcome]]:
        session = self._session
        while True:
            async with self._replica.patiently(session.name):
                here, answered = await session.locate(), promise()
            if here is None:
                return await self._forward(command), None, answered
            if here.is_open and (receipt := await self._carry_out(here, command, answered)):
                return receipt, here, answered

    async def _carry_out(
        self, here: Owned, command: cmd.Command, answered: Future[Outcome]
    ) -> Receipt | None:
        """None if the session was lost, and the command is sure not to be in its log."""
        session, seq = self._session, here.host.seq
        session.pins += 1
        try:
            async with self._replica.patiently(session.name, is_sent=True):
                try:
                    receipt = here.carry_out(here.host.admit(command), answered)
                    await here.host.durable()
                except JournalError as error:
                    if error.code == "taken_over" and error.partial <= seq:
                        return None
                    raise
        finally:
            session.pins -= 1
        return receipt

    async def _forward(self, command: cmd.Command) -> Receipt:
        session, replica = self._session, self._replica
        if replica.database is None:
            await session.tell_owner(notice_kinds.POSTED)
        from conjure.interpreters.store.postgres import forwarding

        store, clean = cast("PostgresStore", session.store), session.setup.clean
        async with replica.patiently(session.name):
            if not await replica.read(is_served, session.folder):
                raise JournalError(
                    f"The session {session.name} is open in a process that is no service. Stop that first.",
                    code="locked",
                )
            keep, limits = StoredFiles(store, clean).keep, replica.opener.limits
            admitted = await replica.read(admitted_or_rejected, command, limits, clean, keep)
        async with replica.patiently(session.name, is_sent=True):
            number = await replica.read(forwarding.post, store, admitted, replica.patience_s)
            while True:
                changed = session.changed.next
                if (receipt := await replica.read(forwarding.receipt, store, number)) is not None:
                    await session.refresh()  # so that the caller sees what it has done
                    return receipt
                await rung(changed)
                if not changed.is_set():  # its owner may have gone
                    await session.locate()

    async def _reply(
        self, receipt: Receipt, call: cmd.Call, here: Owned | None, answered: Future[Outcome]
    ) -> Outcome:
        """A stop ends the wait that the log has, but not the request. So it is then sought in the log."""
        began = self._replica.shared.loop.time()
        if here:
            with suppress(ConjureError):
                outcome = await asyncio.wrap_future(answered)
                await here.host.durable()
                if outcome.get("code") != "interrupted":
                    return outcome
        try:
            async with asyncio.timeout_at(None if call.timeout_s is None else began + call.timeout_s + 1):
                outcome = await self._logged_reply(receipt)
                await self._session.refresh()
        except TimeoutError:
            return failed("timeout", say("timeout.reply", address=call.to))
        except JournalError as error:  # its caller must not take it for a request that was never made
            accepted = "The request was accepted and goes on, but its reply cannot be read."
            raise JournalError(f"{accepted} {error}", code="unconfirmed") from error
        return outcome

    async def _logged_reply(self, receipt: Receipt) -> Outcome:
        request, expired = receipt["request"], (receipt["outcome"]["pending"], "timeout")
        async with aclosing(self._session.events(receipt["seq"])) as events:
            async for event in events:
                if isinstance(event, ev.Sent) and (event.to, event.in_reply_to) == (USER, request):
                    if event.kind == "reply":
                        return {"ok": True, "address": event.from_, "result": event.body}
                    if event.kind in ("failure", "paused"):
                        return failed(event.body["code"], event.body["error"])
                elif isinstance(event, ev.WaitEnded) and (event.wait, event.outcome.get("code")) == expired:
                    return event.outcome
        self._session.check_exists()
        raise AssertionError("The events end only with the session or the service.")
