"""What a typed line does: a message, the answer to an approval, or a command that starts with a colon."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from attrs import frozen
from rich.console import RenderableType
from rich.text import Text

from conjure.cli.server.steering import live_preview, recipient
from conjure.cli.terminal import drawing
from conjure.cli.terminal.approval_prompt import ANSWERS, CHANGED, read_answer, unless_changed
from conjure.cli.terminal.going_on import in_dialogue
from conjure.cli.terminal.mirror import Mirror
from conjure.cli.terminal.run_view import who_asks
from conjure.cli.terminal.tree_view import counted
from conjure.interpreters.config.spelling import suggest
from conjure.interpreters.runtime.overrides import parse_budget
from conjure.kernel.events import Verdict
from conjure.kernel.ids import ROOT, USER, is_within, owner_of, tree_order
from conjure.kernel.spec import PASSIVE
from conjure.kernel.state import Approval, Question
from conjure.projections.inbox import find_address
from conjure.projections.stops import stops
from conjure.projections.text import count, one_line, plain
from conjure.support.errors import ConfigError, ConjureError

if TYPE_CHECKING:
    from conjure.interpreters.tools.previews import Preview

MAX_TREE_LINES = 300
MAX_INBOX_LINES = 20
MAX_STOPS = 3

_ALIASES = {"q": "quit", "exit": "quit", "?": "help", "h": "help", "": "help", "resume": "continue"}
_FIRST_WORD = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|(\S*))\s*(.*)""", re.DOTALL)


@frozen
class Command:
    usage: str
    summary: str
    run: Callable[[str], object]


@frozen
class Request:
    """An approval with what was shown of it, or a question."""

    item: Approval | Question
    preview: "Preview | None"


class Controls:
    """Its methods block on the control API, and raise ConjureError for what the user got wrong."""

    def __init__(self, mirror: Mirror, agent: str, show: Callable[[RenderableType], object]) -> None:
        self.mirror, self.client, self.agent, self.show = mirror, mirror.client, agent, show
        self.session = mirror.session
        self.width = 100
        self.has_quit = False
        self.queues = False  # each line gets a turn of its own
        self._outdated: Request | None = None
        self.keys: list[tuple[str, str]] = []  # for :help
        self.commands = {
            "help": Command("", "Show this", self._help),
            "tree": Command("[AGENT]", "The agents, with status and cost", self._tree),
            "status": Command("", "What the session is doing, and what it waits for", self._status),
            "cost": Command("", "What was spent, by model, phase and agent", self._cost),
            "inbox": Command("[AGENT]", "The latest mail of an agent, or of `user`", self._inbox),
            "send": Command("AGENT TEXT", "Send a message to any agent", self._send),
            "queue": Command("TEXT", "Send a message that waits for a turn of its own", self._queue),
            "interrupt": Command("[AGENT]", "End an agent's turn; the agent lives on", self._interrupt),
            "pause": Command("", "Hold the whole tree between steps", self._pause),
            "continue": Command("", "Go on after a pause, a limit or a provider's fault", self._continue),
            "terminate": Command("AGENT", "End an agent and all below it", self._terminate),
            "budget": Command("[USD|+USD|none] [AGENT]", "Show, set or add to a ceiling", self._budget),
            "web": Command("", "The address of this session in the browser", self._web),
            "quit": Command("", "Stop the session; it can be continued", self._quit),
        }

    def request(self, last: Request | None) -> Request | None:
        """What to put to the user now: `last` while that is open and true, and else the oldest."""
        if last and self.session.is_open(last.item) and last is not self._outdated:
            return last
        for item in self.session.requests(self.agent)[:1]:
            with suppress(ConjureError):  # it was answered elsewhere just now, or the session has stopped
                is_call = isinstance(item, Approval)
                return Request(item, live_preview(self.client, item.call or "") if is_call else None)
        return None

    def enter(self, text: str, asked: Request | None) -> str | None:
        """`asked` is the request that was on screen when the user began the line, so that an answer can
        never reach one that they have not seen. Returns the message, if it was one, as the log has it.
        """
        if not (text := text.strip()):
            return None
        if is_command(text):
            self._command(text)
        elif asked and isinstance(item := asked.item, Question):
            self.client.send(owner_of(item.asker), text.removeprefix(":"), in_reply_to=item.id)
        elif asked and (answer := read_answer(text)):
            self._approve(asked, *answer)
        else:
            self._message(self.agent, text.removeprefix(":"), queue=self.queues)
            if asked and self.session.is_open(asked.item):
                self.show(Text(f"That went as a message. The request still waits: {ANSWERS}.", "yellow"))
            return self.session.last_user_text
        return None

    def _approve(self, asked: Request, verdict: Verdict, reason: str) -> None:
        def show_again() -> None:
            self.show(Text(CHANGED, "yellow"))
            self._outdated = asked

        with unless_changed(show_again):
            seen = asked.preview.digest if asked.preview else None
            self.client.approve(asked.item.call or "", verdict, reason, seen)

    def _message(self, address: str, text: str, *, queue: bool) -> None:
        """One that is no answer, though the kernel would take it for one if its agent has a question open."""
        self.mirror.catch_up()
        to = recipient(self.session.state, address)
        if any(isinstance(one, Question) and owner_of(one.asker) == to for one in self.session.requests(to)):
            who = self.session.name_of(to)
            raise ConjureError(f"Not sent: {who} has a question for you, and would take that as its answer.")
        self.client.send(to, text, queue=queue)
        self.mirror.catch_up()

    def interrupt(self, address: str) -> None:
        """Stops the agent and what it has asked for, or if it has no task, those at work below it."""
        self.mirror.catch_up()
        working, agent = self.session.in_turn(address), self.session.state.agents.get(address)
        own = agent and (agent.turn or agent.serving or (address == ROOT and agent.programs and working))
        if agent and agent.profile.engine == PASSIVE and self.session.state.is_paused:
            self.show(Text("It is paused. :continue goes on, and :quit stops it.", "dim"))
            return
        targets = [address] if own else working
        for target in reversed(targets):
            self.client.interrupt(target)
        self.mirror.catch_up()
        if not targets:
            self.show(Text("Nothing is running.", "dim"))
        elif not self.session.state.is_paused and (left := set(self.session.in_turn(address)) - {address}):
            agents = count(len(left), "agent")
            self.show(Text(f"Still at work below it: {agents}. Interrupt again to stop that.", "dim"))

    def stop_lines(self) -> list[Text]:
        """Why it is held, and what to type."""
        held = self.session.stops(self.agent)[:MAX_STOPS]
        return [Text(f"{stop.title}. {in_dialogue(stop, self.agent)}", "yellow") for stop in held]

    def completions(self, before: str) -> list[str]:
        """What the word that ends `before` could be."""
        if not is_command(before):
            return []
        first, *rest = before.split(" ")
        options = [f":{word}" for word in self.commands]
        if rest:
            usage = command.usage.split() if (command := self.commands.get(first[1:])) else []
            if len(rest) > len(usage) or "AGENT" not in usage[len(rest) - 1]:
                return []
            agents = self.session.state.agents
            labels = {one_line(agent.profile.label or "") for agent in agents.values()} - {""}
            options = [*sorted(f'"{x}"' if " " in x else x for x in labels), *sorted(agents, key=tree_order)]
        word = (rest or [first])[-1]
        return [option for option in options if option.startswith((word, f'"{word}'))]

    def address(self, typed: str) -> str:
        """The agent that an id or a label means; with none, the one that is being talked to."""
        address = find_address(self.session.state, typed.strip("\"'") or self.agent)
        if address not in self.session.state.agents:
            raise ConfigError(f"{typed} is not an agent. :tree lists them.")
        return address

    def _command(self, text: str) -> None:
        word, rest = _split(text[1:])
        word = _ALIASES.get(word, word)
        if (command := self.commands.get(word)) is None:
            advice = f"{suggest(word, self.commands)} To send a line that starts with a colon, type two."
            raise ConfigError(f"There is no command :{one_line(word, 40)}. {advice}")
        if (rest and not command.usage) or (not rest and command.usage[:1].isupper()):
            raise ConfigError(f"Write it as :{word} {command.usage}".rstrip())
        self.mirror.catch_up()
        command.run(rest)

    def _help(self, _: str) -> None:
        rows = [(f":{word} {command.usage}", command.summary) for word, command in self.commands.items()]
        width = max(len(left) for left, _ in rows + self.keys)
        lines = [Text.assemble((f"{left:<{width}}  ", "bold"), right) for left, right in rows + self.keys]
        self.show(Text("\n").join([*lines, Text("AGENT is an id such as root/2, or a label.", "dim")]))

    def _tree(self, typed: str) -> None:
        rows = self.session.rows(MAX_TREE_LINES, self.address(typed) if typed else ROOT)
        self.show(drawing.stack(drawing.agent_lines(rows, self.width)) or Text("No agents yet."))

    def _status(self, _: str) -> None:
        session, state = self.session, self.session.state
        lines = [Text.assemble(f"Session {session.name}: ", drawing.status_line(session))]
        lines += [Text(counted(session.statuses()))] if state.agents else []
        requests = session.requests()
        lines += [Text(who_asks(state, request), "yellow") for request in requests[:10]]
        if (reason := session.report()["reason"]) and not requests:
            lines.append(Text(plain(reason), "yellow"))
        self.show(Text("\n").join([*lines, *self.stop_lines()]))

    def _cost(self, _: str) -> None:
        self.show(drawing.stack(drawing.cost_lines(self.session.costs(), 10)))

    def _inbox(self, typed: str) -> None:
        address = USER if typed in ("user", USER) else self.address(typed)
        lines = drawing.inbox_lines(self.session, address, MAX_INBOX_LINES)
        if (earlier := len(self.session.state.mailboxes[address].inbox) - MAX_INBOX_LINES) > 0:
            lines.insert(0, Text(f"… {earlier:,} earlier, which `conjure inbox` shows", "dim"))
        self.show(drawing.stack(lines))

    def _send(self, rest: str) -> None:
        typed, text = _split(rest)
        if not text:
            raise ConfigError("Write it as :send AGENT TEXT")
        self.client.send(address := recipient(self.session.state, self.address(typed)), text)
        if self.queues or not is_within(address, self.agent):  # or else the transcript follows it
            self.show(Text(f"Sent to {address}.", "dim"))

    def _queue(self, text: str) -> None:
        self._message(self.agent, text, queue=True)

    def _pause(self, _: str) -> None:
        self.client.pause()

    def _continue(self, _: str) -> None:
        if not stops(self.session.state):
            self.show(Text("Nothing is paused.", "dim"))
            return
        self.client.unpause()
        self.mirror.catch_up()
        if lines := self.stop_lines():
            self.show(Text("\n").join([Text("That alone does not continue it.", "dim"), *lines]))

    def _interrupt(self, typed: str) -> None:
        self.interrupt(self.address(typed))

    def _terminate(self, typed: str) -> None:
        address = self.address(typed)
        if self.session.state.agents[address].ended:
            raise ConjureError(f"{address} has already ended.")
        self.client.terminate(address)
        self.show(Text(f"Terminated {address}."))

    def _budget(self, rest: str) -> None:
        amount, typed = _split(rest)
        address = self.address(typed) if typed else ROOT
        if amount:
            try:
                usd = parse_budget(amount.removeprefix("+"))
            except ConfigError:
                raise ConfigError(f"{amount!r} is no budget. Write :budget 2.50, or :budget none") from None
            self.client.set_budget(usd, address, add=amount.startswith("+"))
            self.mirror.catch_up()
        account = self.session.state.accounts.get(address)
        none = "" if account and account.budget is not None else ", and has no budget of its own"
        self.show(Text(f"{address} has spent {self.session.spend(address)}{none}."))

    def _quit(self, _: str) -> None:
        self.client.quit()
        self.has_quit = True

    def _web(self, _: str) -> None:
        self.show(Text(self.client.url, overflow="fold"))


def is_command(text: str) -> bool:
    return text.startswith(":") and not text.startswith("::")


def _split(text: str) -> tuple[str, str]:
    """The first word, which may be in quotes, and the rest as it was typed."""
    found = _FIRST_WORD.match(text)
    assert found
    return found[1] or found[2] or found[3] or "", found[4]
