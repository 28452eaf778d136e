"""What the user sees of a run: a live tree on a terminal, plain lines in a pipe, and a closing report."""

import math
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conjure.cli.common.output import note, say, say_json
from conjure.cli.common.sessions import as_argument
from conjure.cli.terminal.tree_view import render_tree
from conjure.cli.terminal.view_model import ViewModel
from conjure.interpreters.runtime.resuming import CONFIG_CHANGED
from conjure.kernel import events as ev
from conjure.kernel.ids import ROOT, owner_of
from conjure.kernel.models import NANO, dollars
from conjure.kernel.spec import NO_LIMIT
from conjure.kernel.state import Approval, State
from conjure.kernel.status import approvals, open_questions, stopped_function
from conjure.projections.costs import cost_text
from conjure.projections.describe import NOTABLE, describe
from conjure.projections.inbox import name_of
from conjure.projections.summary import real_cost, total_cost_text
from conjure.projections.text import body_text, count, one_line

if TYPE_CHECKING:
    from rich.console import RenderableType

_STYLES = {"done": "green", "failed": "red"}
_SHOWN_APPROVALS = 10


class View:
    """Orgs and workflows override the parts that they show differently."""

    def opening(self, state: State, name: str) -> str:
        parts = [f"Session {name}"]
        root = state.agents.get(ROOT)
        wanted = (root.profile.model if root else None) or state.settings.default_model
        if model := next((info for info in state.settings.models if wanted in (None, info.id)), None):
            offline = model.provider == "offline"
            parts += ["an offline stand-in, not a model" if offline else model.id]
            account = state.accounts.get(ROOT)
            if account and account.budget is not None:
                parts += [f"budget {dollars(account.budget)}"]
            elif model.rates:
                parts += [] if offline else ["no budget"]
            else:
                most = state.settings.limits.max_unpriced_tokens
                is_bounded = most < NO_LIMIT and model.engine == "api"
                parts += [
                    f"unpriced, so it pauses after {most:,} tokens"
                    if is_bounded
                    else "unpriced, so no budget"
                ]
        return " · ".join(parts)

    def line(self, session: ViewModel, event: ev.Event, *, live: bool) -> str | None:
        """Progress, for the event that was just added. `live` says that the picture is on screen too."""
        if isinstance(event, ev.Noted) and event.kind == CONFIG_CHANGED:
            return "\n".join(f"Config: {one_line(change, 400)}" for change in event.data)
        if isinstance(event, ev.Noted):
            return f"Warning: {one_line(event.data, 400)}" if event.kind == "warning" else None
        if isinstance(event, ev.ToolkitListed) and event.error:
            return describe(event, 400)
        if isinstance(event, ev.CallFinished) and not event.reply.tool_uses:
            return None  # its text comes again as a reply
        return describe(event) if event.wire in NOTABLE and not live else None

    def picture(self, session: ViewModel, max_lines: int) -> "RenderableType":
        return render_tree(session.rows(max_lines))

    def closing(self, session: ViewModel, folder: Path) -> Iterable[str]:
        """Lines for between the result and the totals."""
        return ()


def show_report(
    state: State, report: dict[str, Any], folder: Path, closing: Iterable[str] = (), *, as_json: bool
) -> None:
    """The result goes to stdout, and the rest to stderr."""
    status, name = report["status"], as_argument(folder)
    if as_json:
        say_json(report)
    elif report["result"] is not None and status == "done":
        say(body_text(report["result"]))
    for line in closing:
        note(line)
    totals = (
        count(report["agents"], "agent"),
        count(report["tokens"]["total"], "token"),
        total_cost_text(state),
    )
    note(f"{status.capitalize()}: {', '.join(totals)}.", _STYLES.get(status, "yellow"))
    if status == "done" and report["failed"]:
        note(f"{count(report['failed'], 'agent')} failed on the way: conjure tree {name}", "yellow")
    if report["reason"]:
        note(report["reason"])
    for line in (*_about_money(state), *next_steps(state, status, name)):
        note(line)


def _about_money(state: State) -> Iterator[str]:
    """Explains the two figures that look wrong: a total that reads high, and a pause with money left."""
    if (account := state.accounts.get(ROOT)) and account.estimated:
        which = "calls that were cut off or reported no usage"
        yield f"{dollars(account.estimated)} of the cost is an estimate, for {which}."
    if (real := real_cost(state)) and any(real):
        amount = cost_text(real[0], unpriced=real[1])
        yield f"On the real models these calls would cost {amount}. Real replies are longer, so expect more."
    ceilings = (state.accounts[pause.ceiling] for pause in state.pauses.values() if pause.reason == "budget")
    if any(ceiling.total < (ceiling.budget or 0) for ceiling in ceilings):
        yield "A call starts only if the most that it could cost fits in what is left."


def next_steps(state: State, status: str, session: str) -> list[str]:
    """The commands that take an unfinished session on."""
    resume = f"conjure resume {session}{' --auto-approve' if state.settings.auto_approve else ''}"
    if stopped_function(state):
        resume = run_again(session)
    if status == "done":
        return []
    if status == "waiting" and not state.approvals and (questions := open_questions(state)):
        return [
            f"Answer with: conjure send {session} {owner_of(questions[0].asker)} TEXT",
            f"Then:        {resume}",
        ]
    if status == "waiting" and not state.approvals:  # an outside engine's request ended with its process
        return [f"Continue in a terminal, or add --auto-approve: {resume}"]
    if status == "waiting":
        waiting = approvals(state)
        lines = []
        for approval in waiting[:_SHOWN_APPROVALS]:
            lines += ["", f"{who_asks(state, approval)} ({approval.call}):", indented(approval.text)]
        if len(waiting) > _SHOWN_APPROVALS:
            lines += ["", f"{len(waiting) - _SHOWN_APPROVALS:,} more wait behind these."]
        call = shlex.quote(waiting[0].call)
        return [
            *lines,
            "",
            f"Answer with: conjure approve {session} {call}    (or deny)",
            f"Then:        {resume}",
        ]
    pause = min(state.pauses.values(), key=lambda pause: pause.seq, default=None)
    if status == "paused" and pause and pause.reason == "budget":
        account = state.accounts[pause.ceiling]
        usd = math.ceil(max(2 * (account.budget or 0), account.total + NANO // 2) / NANO)
        resume += f" --budget {usd}{'' if pause.ceiling == ROOT else f' --agent {pause.ceiling}'}"
    elif status == "failed" and pause is None and not state.work:
        return [f"See what happened with: conjure log {session}"]
    return [f"{'Once that is mended, continue' if status == 'failed' else 'Continue'} with: {resume}"]


def run_again(session: str) -> str:
    """A durable function's code and arguments are not in its log."""
    return f"run it again with the same arguments, and --session {session}"


def who_asks(state: State, approval: Approval) -> str:
    label = name_of(state, approval.agent)
    who = approval.agent if label == approval.agent else f"{approval.agent} ({one_line(label, 30)})"
    return f"{who} asks to use {one_line(approval.tool, 60)}"


def indented(text: str) -> str:
    """Set off from our own lines, so that an agent's text cannot pass for one."""
    return "\n".join(f"  │ {line}" for line in text.split("\n"))
