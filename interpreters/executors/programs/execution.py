"""One execution of a script or durable function. The log answers what it can, and the rest is done."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import Any

from attrs import evolve

from conjure.effects.programs.earlier import TIMER, Earlier
from conjure.effects.programs.history import Served
from conjure.effects.programs.script_tools import changes_things
from conjure.interpreters.executors.programs.answers import Answers
from conjure.interpreters.executors.programs.requests import Asked, ChangedFile
from conjure.interpreters.executors.programs.scopes import Scopes
from conjure.interpreters.executors.programs.steps import CUT_OFF, Steps
from conjure.interpreters.executors.programs.tool_uses import AT_ONCE, ToolUses
from conjure.interpreters.executors.programs.workers import Workers
from conjure.interpreters.session.host import SessionHost
from conjure.kernel import commands as cmd
from conjure.kernel.events import ExecutionStep, Outcome, ProgramRequest, failed
from conjure.kernel.ids import USER, owner_of, toolkit_of
from conjure.kernel.state import Agent, Envelope, State
from conjure.support.errors import RefusedError
from conjure.support.records import replace
from conjure.support.values import clip

ListToolkits = Callable[[Agent], Awaitable[None]]
TO_AGENTS = ("agent", "ask")
REFUSED = "refused"  # in an outcome: the request could not begin


class Execution:
    """It reads `d`, the live state, only inside `host.reading()`, and belongs to one event loop."""

    def __init__(
        self,
        host: SessionHost,
        d: State,
        program: str,
        earlier: Earlier,
        allowed: dict[str, Any],
        changed_file: ChangedFile,
        list_toolkits: ListToolkits | None = None,
    ) -> None:
        self._host, self._d, self._program, self._earlier = host, d, program, earlier
        self._is_function, self._changed_file = d.programs[program].profile.kind == "function", changed_file
        self.scopes = Scopes(host, d, program, allowed, earlier)
        self.workers = Workers(d, program, self.scopes, earlier)
        self.answers = Answers(earlier.path, is_patient=self._is_function)
        self.steps = Steps(host, program, self._offer_now)
        self._answered: set[str] = set()  # the keys of the results that it has had
        self.uses = ToolUses(host, earlier, changed_file, self._answered, self.warn)
        self._list_toolkits = list_toolkits
        self._dropped: set[str] = set()  # tool calls of an earlier execution, withdrawn before they began
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._open: dict[int, Asked] = {}
        self._new: deque[Asked] = deque()
        self._queue: deque[Asked] = deque()  # for agents, of which only so many work at once
        self._others: deque[Asked] = deque()
        self._by_mail: dict[str, Asked] = {}  # by ticket
        self._polled: dict[str, Asked] = {}  # sleeps and tool calls
        self._unclaimed: dict[str, Envelope] = {}
        self._mail: tuple[str, Future[Outcome]] | None = None
        self._given: dict[str, Any] = {}
        self._warnings: set[str] = set()
        self._working, self._is_interrupted, self._has_idled = 0, False, False
        self.calls, self.failures = 0, list[str]()
        self.scopes.must(cmd.BeginExecution(program, allowed))

    def record(self, step: ExecutionStep, asked: Sequence[Asked] = ()) -> None:
        """Logs what it did with its last answer, and takes its requests on."""
        self._is_interrupted = False
        self._open |= {one.id: one for one in asked}
        withdrawn = [self._open.pop(number) for number in step.withdrawn]
        keys = [one.key for one in step.requests if one.key and one.op != TIMER]
        self.answers.follow(keys, [one.key for one in withdrawn])
        step, self._given = replace(step, **self._given), {}
        if self._is_one_new_step(step, asked):  # the usual case, which is worth a command and a check less
            self._host.decide(cmd.StepExecution(self._program, step, (asked[0].id,)))
            return self.steps.launch(asked)
        self.scopes.must(cmd.StepExecution(self._program, step))
        self._new += asked
        self.calls += sum(one.request.op in TO_AGENTS for one in asked)
        for one in withdrawn:
            self._withdraw(one)
        return None

    def _is_one_new_step(self, step: ExecutionStep, asked: Sequence[Asked]) -> bool:
        if not (len(step.requests) == len(asked) == len(self._open) == 1 and asked[0].step):
            return False
        has_no_text = not (
            step.failure or step.error or step.result or step.withdrawn or step.requests[0].phase
        )
        return has_no_text and not self.answers.path and self._earlier.find(asked[0].key) is None

    def interrupt(self) -> None:
        """It has something to record."""
        self._is_interrupted = True
        self._changed.set()

    async def next_answer(self) -> tuple[Asked, Outcome] | None:
        """None if it was interrupted first."""
        while not self._is_interrupted:
            self._changed.clear()
            while self._new:
                if (asked := self._new.popleft()).id in self._open:
                    await self._reuse_or_queue(asked)
            if self.uses.unjudged or self._may_have_logged_in():
                await self._reuse_or_queue_uses()
            if self._is_interrupted:
                break
            if patience_s := self.answers.patience_s():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), patience_s)
            elif found := self.answers.take():  # before any start, which this answer may make needless
                return (
                    await self._give_timer(*found[:2]) if found[0].request.op == TIMER else self._give(*found)
                )
            elif not await self._advance():
                await self._changed.wait()
        self._is_interrupted = False
        return None

    def offer_timer(self, key: str, at: int, *, has_fired: bool) -> None:
        """A function's own, which is due now, or `has_fired` at that time in an earlier execution."""
        outcome = {"ok": True, "fired_at": at if has_fired else None}
        self.answers.offer(Asked(ProgramRequest(TIMER, None, key)), outcome, (at, 0))
        self._changed.set()

    async def _give_timer(self, asked: Asked, outcome: Outcome) -> tuple[Asked, Outcome]:
        """After an edit, an earlier firing stands only for the work that it had met."""
        if self.answers.is_led:
            return asked, outcome
        if (at := outcome["fired_at"]) is None:
            await self._advance()  # or a fast timer would keep all work from starting
            return asked, outcome
        served = (self._earlier.find(one.key) for one in self._open.values())
        met = (one and one.asked_at <= at and not (one.outcome and one.ended[0] < at) for one in served)
        return asked, {"ok": all(met)}

    def take_back(self, asked: Asked) -> None:
        """The answer that it was just to get is no longer awaited."""
        self._open[asked.id], self._given = asked, {}

    async def finish_steps(self) -> None:
        """One that was cut off could never be run again."""
        while self.steps.running and not self._host.closed:
            self._changed.clear()
            await self._changed.wait()

    async def finish_changes(self) -> list[Asked]:
        """Lets a script's running changes end, as one that was cut off may or may not have taken effect.

        Returns the changes that it asked for and that have not been made.
        """
        d, left = self._d, self.uses.changing
        with self._host.reading():
            begun = {ticket: asked for ticket, asked in self._polled.items() if asked.id in left}
            for ticket in reversed(d.programs[self._program].tools if self._program in d.programs else ()):
                self._host.submit(cmd.Withdraw(self._program, ticket))
        await self.changes_ended()
        with self._host.reading():
            ended = ((asked, d.tools.get(ticket)) for ticket, asked in begun.items())
            made = {asked.id for asked, call in ended if call and call.outcome and call.outcome["ok"]}
            unjudged = (one for one in (*self.uses.unjudged, *self._new) if one.use)
            never = [one for one in unjudged if one.use and changes_things(d, one.use.name)]
        return [one for one in (*left.values(), *never) if one.id not in made and not self._was_made(one)]

    async def changes_ended(self) -> None:
        """Until none of its tool calls is changing things, or is about to with no word from the user."""
        while not self._host.closed:
            with self._host.reading() as d:
                made = d.programs[self._program].tools if self._program in d.programs else ()
                moving = any(key in d.work and not d.tools[key].awaits for key in made)
                if not (moving and any(changes_things(d, d.tools[key].name) for key in made)):
                    return
            await asyncio.sleep(0.02)

    def _was_made(self, asked: Asked) -> bool:
        served = self._earlier.find(asked.key)
        return bool(
            self.answers.outcome_of(asked.key).get("ok") or (served and (served.outcome or {}).get("ok"))
        )

    def _give(self, asked: Asked, outcome: Outcome, agent: str | None) -> tuple[Asked, Outcome]:
        del self._open[asked.id]
        failure = None if outcome["ok"] else str(outcome["error"])
        if asked.use:  # the whole of it is in the call's result
            failure = failure and clip(failure, 500)
            self.uses.changing.pop(asked.id, None)
        self._given = {"answer": asked.id, "agent": agent, "failure": failure}
        self._answered.add(asked.key)
        if asked.worker and asked.request.op in ("spawn", *TO_AGENTS) and agent:
            asked.worker.agent = agent
            asked.worker.last_key = None if asked.request.op == "spawn" else asked.key
        if failure is not None and asked.request.op in TO_AGENTS:
            self.failures.append(failure)
        return asked, outcome

    # What earlier executions have left

    async def _reuse_or_queue(self, asked: Asked) -> None:
        op, served = asked.request.op, self._earlier.find(asked.key)
        if asked.use:
            return self.uses.unjudged.append(asked)
        if op == "workflow":
            return self.answers.offer(asked, {"ok": True, "value": self.scopes.open(asked.request)}, (0, 0))
        if op == "sleep" and (until := self._until(asked)) <= self._host.clock():
            return self.answers.offer(asked, {"ok": True}, (until, 0))
        if served and op in ("agent", "merge") and await self._is_stale(served):
            served = None
        if served and (outcome := self._standing(asked, served)):
            if op == "spawn" and asked.worker:
                asked.worker.agent = served.event.agent
                with self._host.reading(), suppress(RefusedError):  # else it is woken when it is asked
                    self.workers.wake(asked.worker)
            return self._offer_again(asked, outcome, served)
        queue = (
            self.steps.queue if op == "step" else self._queue if op in ("spawn", *TO_AGENTS) else self._others
        )
        return queue.append(asked)

    def _may_have_logged_in(self) -> bool:
        """Whether the next tool call lacked a login, and no pause holds it now."""
        if not (self.uses.queue and (use := self.uses.queue[0].use) and "__" in use.name):
            return False
        with self._host.reading() as d:
            listing = d.toolkits.get(toolkit_of(use.name))
            return bool(listing and listing.needs_login) and owner_of(self._program) not in d.pauses

    async def _reuse_or_queue_uses(self) -> None:
        """The kernel checks a toolkit's call against its listing, which says too what the call changes."""
        names = (one.use.name for one in (*self.uses.unjudged, *islice(self.uses.queue, 1)) if one.use)
        if self._list_toolkits and any("__" in name for name in names):
            with self._host.reading() as d:
                owner = d.agents[owner_of(self._program)]
            await self._list_toolkits(owner)
        async for asked, served in self.uses.reusable():
            self._offer_again(asked, served.outcome or {}, served)

    def _offer_again(self, asked: Asked, outcome: Outcome, served: Served) -> None:
        rank = served.ended if served.outcome else (served.event.ts, served.event.seq)
        self.answers.offer(asked, outcome, rank, served.event.agent)

    def _standing(self, asked: Asked, served: Served) -> Outcome | None:
        """The earlier result, unless the work is to be done again."""
        outcome = served.outcome
        if asked.step:
            is_edited = served.request.data.get("code") != asked.request.data.get("code")
            if outcome is None or outcome.get("code") == CUT_OFF:
                return None if asked.step.is_idempotent else failed(CUT_OFF, "It was cut off.")
            if not outcome["ok"]:
                is_safe = asked.step.is_idempotent
                is_wanted = (
                    is_edited
                    or asked.key in self._earlier.failed_by
                    or (is_safe and asked.key in self._earlier.last_failures)
                )
                return None if is_wanted and (is_safe or outcome["code"] == "raised") else outcome
            if is_edited and not asked.step.is_idempotent:
                self.warn(f"{asked.request.data['label']} was edited. Its finished steps are not run again.")
            return None if is_edited and asked.step.is_idempotent else outcome
        if outcome is None:
            return None
        # A conflict and a check that did not pass are verdicts, by which the program chose its way.
        is_verdict = (
            asked.worker
            and outcome.get("code") == "tool_error"
            and ("value" in outcome if asked.request.op != "tool" else not self._earlier.has_failed)
        )
        if not (outcome["ok"] or is_verdict or asked.key in self._earlier.standing_failures):
            return None
        if asked.request.op in ("changes", "merge", "tool") and asked.worker:
            return outcome if served.event.agent == asked.worker.agent else None
        return outcome if not outcome["ok"] or asked.accepts is None or asked.accepts(outcome) else None

    async def _is_stale(self, served: Served) -> bool:
        """A function that was only cut off goes on, as it would have done."""
        is_own = self._earlier.served.get(served.request.key or "") is served
        is_current = self._is_function and is_own and served.event.seq > self._earlier.settled_before
        if is_current or self._host.setup.dry_run:
            return False
        viewer = (served.event.ticket if served.request.op == "merge" else served.event.agent) or ""
        if file := await self._changed_file(viewer, self._answered):
            self.warn(f"{file} has changed, so calls that saw it run again.")
            self.workers.stale.add(viewer)
        return bool(file)

    def warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._host.submit(cmd.Note(USER, "warning", text))

    def _until(self, sleep: Asked) -> int:
        data, began = sleep.request.data, self._earlier.began.get(sleep.key) or self._host.clock()
        return (
            0 if self._host.setup.dry_run else int(data.get("until") or began + data.get("seconds", 0) * 1e6)
        )

    # The work that is left

    async def _advance(self) -> bool:
        """Starts what it can, and returns whether there is an answer now."""
        if len(self._open) == len(self.steps.running) > 0:
            return False
        if self._mail and self._mail[0] not in self._d.waits:
            future, self._mail = self._mail[1], None
            self._hear(future.result() if future.done() else await asyncio.wrap_future(future))
        with self._host.reading() as d:
            if self._host.closed or self._program not in d.programs:
                raise self._host.closed or RefusedError("The program's owner has ended.", code="ended")
            if self._mail is None and d.mailboxes[self._program].has_unread:
                self._hear(self._host.submit(cmd.WaitFor(self._program)))
            if not self.answers:
                self.steps.start_queued()
                self._start_queued()
                self._poll()
            if self.answers or (self._mail and self._mail[0] not in d.waits):
                return True
            is_result_on_its_way = any(
                one.key not in d.programs[self._program].steps for one in self.steps.running.values()
            )
            if (
                self._mail is None
                and (self._by_mail or self._polled or self._queue or self.uses.queue)
                and not is_result_on_its_way
            ):
                self._idle()
        return False

    def _idle(self) -> None:
        """While it waits for mail and has no step running, the kernel counts it as idle."""
        if not self._has_idled:  # nobody should be asked what an edit has made needless
            self._has_idled, d = True, self._d
            left = [q.id for q in d.questions.values() if q.asker == self._program]
            for ticket in (*left, *reversed(d.programs[self._program].tools)):
                if ticket not in self._by_mail and ticket not in self._polled:
                    self._host.submit(cmd.Withdraw(self._program, ticket))
                    if ticket in d.tools and d.tools[ticket].outcome:
                        self._dropped.add(ticket)
            if any(ticket in d.tools and d.tools[ticket].outcome for ticket in self._polled):
                return self._changed.set()  # it was behind one of those, and was refused at once
        self._mail = self._host.request(cmd.WaitFor(self._program))
        return self._mail[1].add_done_callback(self.rouse)

    def rouse(self, _: object = None) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._changed.set)

    def _hear(self, outcome: Outcome) -> None:
        if not outcome["ok"]:
            raise RefusedError(outcome["error"], code=outcome["code"])
        for message in outcome["messages"]:
            if message.in_reply_to is None or message.kind not in ("reply", "failure", "paused"):
                continue
            if (ticket := message.in_reply_to) in self._by_mail or (ticket := message.from_) in self._by_mail:
                self._take_reply(self._release(ticket), message)
            elif message.kind == "reply":
                self._unclaimed[message.in_reply_to] = message

    def _release(self, ticket: str) -> Asked:
        asked = self._by_mail.pop(ticket)
        self._working -= asked.request.op in TO_AGENTS
        return asked

    def _take_reply(self, asked: Asked, message: Envelope) -> None:
        if (
            message.kind == "paused" and asked.worker
        ):  # by a limit below the program's, which nobody will lift
            with self._host.reading():
                self.workers.end(asked.worker)
        outcome = (
            {"ok": True, "value": message.body} if message.kind == "reply" else {"ok": False, **message.body}
        )
        self.answers.offer(asked, outcome, (message.ts, 0), None if message.from_ == USER else message.from_)

    def _offer_now(self, asked: Asked, outcome: Outcome, agent: str | None = None) -> None:
        self.answers.offer(asked, outcome, (self._host.clock(), 0), agent)
        self._changed.set()

    def _start_queued(self) -> None:
        """The kernel keeps the caps. Counting here only spares the log a refusal for each queued call."""
        while self._others:
            self._try(self._others.popleft(), self._start_other)
        room = AT_ONCE - sum(bool(one.use) for one in self._polled.values()) if self.uses.queue else 0
        for _ in range(min(room, len(self.uses.queue))):
            if not self._try(self.uses.queue[0], self._start_other):
                break
            self.uses.queue.popleft()
        while self._queue and self._working < self._d.settings.limits.max_workflow_concurrency:
            if not self._try(self._queue[0], self._start_agent):
                return
            self._queue.popleft()

    def _try(self, asked: Asked, start: Callable[[Asked], None]) -> bool:
        """False if it must wait for room."""
        served = self._earlier.served.get(asked.key)
        ticket = served.event.ticket if served and served.outcome is None else None
        try:
            if asked.id not in self._open:
                pass
            elif ticket in self._unclaimed:  # the reply came after the log was read
                self._take_reply(asked, self._unclaimed.pop(ticket or ""))
            else:
                start(asked)
        except RefusedError as refusal:
            if refusal.code == "max_agents" and self.workers.make_room(asked.request.scope):
                return self._try(asked, start)
            is_full = refusal.code in ("max_agents", "max_workflow_calls") and self._working
            if is_full or refusal.code in ("paused", "max_workflow_concurrency"):
                return False
            self._offer_now(asked, failed(refusal.code, str(refusal), **{REFUSED: True}))
        return True

    def _start_agent(self, asked: Asked) -> None:
        if asked.request.op == "spawn":
            address = self.workers.spawn(asked)
            return self._offer_now(asked, {"ok": True, "value": address}, address)
        self._by_mail[self.workers.start(asked)] = asked
        self._working += 1
        return None

    def _start_other(self, asked: Asked) -> None:
        d, op, served = self._d, asked.request.op, self._earlier.served.get(asked.key)
        serve = cmd.Serve(self._program, asked.id, agent=asked.agent)
        begun = (
            served.event.ticket
            if served and served.outcome is None and served.program == self._program
            else None
        )
        if asked.use and begun in self._dropped:
            begun = None
        if op == "sleep":
            left_s = max(self._until(asked) - self._host.clock(), 0) / 1e6
            self._earlier.began.setdefault(asked.key, self._host.clock())
            serve = evolve(serve, action=cmd.WaitFor(self._program, count=0, timeout_s=left_s))
        elif begun and begun in d.tools and served and served.event.agent == serve.agent:
            waits = (d.waits[key] for key in d.mailboxes[self._program].waits)
            for searcher in [wait.target for wait in waits if wait.slot == begun and wait.target]:
                self.scopes.must(cmd.Wake(self._program, searcher))
            self._polled[begun] = asked
            if d.tools[begun].outcome is not None:
                return
            serve = evolve(serve, ticket=begun)
        elif begun in d.questions:
            serve = evolve(serve, ticket=begun)
        else:
            serve = evolve(serve, action=self._action(asked))
        (self._by_mail if op == "question" else self._polled)[self.scopes.must(serve)["ticket"]] = asked

    def _action(self, asked: Asked) -> cmd.Command:
        if asked.request.op == "question":
            return cmd.AskUser(self._program, asked.body)
        if asked.use:
            return cmd.RequestTool(self._program, asked.use.name, asked.use.args)
        name, args = asked.body
        address = asked.agent
        if asked.request.op == "tool":
            return cmd.RequestTool(
                self._program, name, args, within=address if address in self._d.files else None
            )
        return cmd.RequestTool(self._program, name, {"address": address, **args})

    def _poll(self) -> None:
        for ticket, asked in list(self._polled.items()):
            if asked.request.op == "sleep" and ticket not in self._d.waits:
                del self._polled[ticket]
                if self._until(asked) > self._host.clock():  # it is longer than one timer can be
                    self._start_other(asked)
                else:
                    self._offer_now(asked, {"ok": True})
            elif (call := self._d.tools.get(ticket)) and call.outcome:
                reply = self._d.messages.get(call.outcome.get("reply", ""))
                outcome = {"ok": True, "value": reply.body} if reply else call.outcome
                self._offer_now(self._polled.pop(ticket), outcome, asked.agent)

    def _withdraw(self, asked: Asked) -> None:
        self.steps.withdraw(asked.id)
        with self._host.reading():
            for ticket in [key for key, one in (self._by_mail | self._polled).items() if one is asked]:
                self._polled.pop(ticket, None) or self._release(ticket)
                if asked.request.op == "agent" and asked.worker:
                    self.workers.end(asked.worker)
                else:
                    self._host.submit(cmd.Withdraw(self._program, ticket))
