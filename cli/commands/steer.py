"""`conjure send`, `pause`, `approve` and `deny`. A live session hears at once, a stopped one on resuming."""

from pathlib import Path
from typing import Annotated, Any

import typer
from attrs import asdict

from conjure.cli.common import options as o
from conjure.cli.common.launch import read_files
from conjure.cli.common.output import note, say, say_json
from conjure.cli.common.reading import Log
from conjure.cli.common.sessions import as_argument, resolve_session
from conjure.cli.server import steering
from conjure.cli.server.daemon import find
from conjure.cli.terminal.run_view import approval_lines, next_steps, preview_text, resume_command
from conjure.interpreters.runtime.steering import is_served, steer
from conjure.kernel import commands as cmd
from conjure.kernel.events import Verdict
from conjure.kernel.state import Approval, State
from conjure.kernel.status import approvals, stopped_function
from conjure.projections.chat import gist
from conjure.projections.text import count
from conjure.support.errors import ConfigError, ConjureError, RefusedError

CallArg = Annotated[str | None, typer.Argument(metavar="ID", help="The call. Needed only if several wait.")]
AllFlag = Annotated[bool, typer.Option("--all", help="Answer every call that waits now.")]
_DONE = {
    "once": "Allowed {tool} for {agent}",
    "session": "Allowed {tool} for {agent}, now and again with {subject}",
    "agent": "Allowed any use of {tool} by {agent} from now on, starting with",
    "everyone": "Allowed any use of {tool} by every agent from now on, starting with {agent}'s",
    "deny": "Denied {tool} for {agent}",
}


def send(
    session: o.SessionArg,
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="An agent's id or label.")],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The message. - reads it from stdin.")],
    paths: o.FilesOption = None,
    queue: Annotated[
        bool, typer.Option("--queue", help="Give it a turn of its own, after the agent's present one.")
    ] = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """An agent at work reads it at its next step. To one that has asked you something, it is the answer.

    It does not wait for the reply, which `conjure inbox S user` shows.
    """
    folder = resolve_session(session, store)
    sent = steering.send(folder, address, text, read_files(paths, text), queue=queue)
    if as_json:
        say_json(sent)
    else:
        say(_what_became_of(sent))
    state = Log(folder).outline().view
    if not sent["live"]:
        note(f"The session is stopped. {_how_to_go_on(state, folder)}")
    elif sent["delivery"] == "queued" and state.is_paused:
        note(f"The session is paused. {_how_to_go_on(state, folder)}")
    elif sent["delivery"] == "queued" and not sent["answers"]:
        note(f"See if it was read with: conjure inbox {as_argument(folder)} {sent['to']}")


def _what_became_of(sent: dict[str, Any]) -> str:
    if sent["msg_id"] is None:
        return "Gave the org a new goal."
    done = f"Sent {sent['msg_id']} to {sent['to']}"
    if sent["answers"]:
        return f"{done}, as the answer to its question."
    when = "at its next step" if sent["steers"] else "in a turn of its own"
    states = {"queued": f"queued, to be read {when}", "undelivered": "undelivered, as it ended first"}
    return f"{done}: {states.get(sent['delivery'], sent['delivery'] or 'queued')}."


def pause(session: o.SessionArg, store: o.StoreOption = None, as_json: o.JsonFlag = False) -> None:
    """Calls that have begun run to their end, and nothing new begins. A `run --task` then exits with 3."""
    steering.pause(folder := resolve_session(session, store))
    state = Log(folder).outline().view
    running = sum(work.kind in ("call", "tool") for work in state.work.values())
    if as_json:
        say_json({"session": folder.name, "paused": True, "running": running})
    else:
        say(
            f"Paused {folder.name}."
            + f" Still running to their end: {count(running, 'call')}." * (running > 0)
        )
    if function := stopped_function(state):  # which may or may not wait in its process
        note(f"If its process exits, run {function} again. While it lives:")
    note(f"Continue with: {resume_command(state, folder)}")


def approve(
    session: o.SessionArg,
    call: CallArg = None,
    always: Annotated[
        bool, typer.Option("--always", help="Let this agent repeat this command, or change this file again.")
    ] = False,
    any_call: Annotated[
        bool, typer.Option("--any-call", help="Let this agent use this tool from now on, in any way.")
    ] = False,
    any_agent: Annotated[
        bool, typer.Option("--any-agent", help="Let every agent use this tool from now on, in any way.")
    ] = False,
    every: AllFlag = False,
    show: Annotated[bool, typer.Option("--show", help="Only show what it would do.")] = False,
    seen: Annotated[
        str | None,
        typer.Option(
            "--seen", metavar="CODE", help="Refuse if the change is no longer the one of this code."
        ),
    ] = None,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    """It prints what it allowed. For a Write or an Edit, that is a diff against the file as it is now."""
    if show:
        return _show(resolve_session(session, store), call, as_json)
    verdict: Verdict = "everyone" if any_agent else "agent" if any_call else "session" if always else "once"
    return _answer(resolve_session(session, store), call, every, verdict, "", as_json, seen)


def _show(folder: Path, call: str | None, as_json: bool) -> None:
    state = Log(folder).outline().view
    chosen = _chosen(folder, approvals(state), call, every=True)
    if as_json:
        shown = ((one, steering.preview(folder, state, one.call)) for one in chosen)
        say_json([{"call": one.call, **asdict(preview), "seen": preview.digest} for one, preview in shown])
    else:
        say("\n".join(approval_lines(state, folder, chosen)).lstrip("\n"))


def deny(
    session: o.SessionArg,
    call: CallArg = None,
    reason: Annotated[str, typer.Option("--reason", metavar="TEXT", help="Why not. The agent is told.")] = "",
    every: AllFlag = False,
    store: o.StoreOption = None,
    as_json: o.JsonFlag = False,
) -> None:
    _answer(resolve_session(session, store), call, every, "deny", reason, as_json)


def _chosen(folder: Path, waiting: list[Approval], call: str | None, *, every: bool) -> list[Approval]:
    chosen = [approval for approval in waiting if call in (None, approval.call)]
    if not waiting:
        raise ConfigError(f"Nothing in {folder.name} waits for approval.")
    if not chosen or (len(chosen) > 1 and not every):
        problem = (
            "Several calls wait. Give an ID, or --all:" if chosen else f"{call} is not waiting. These are:"
        )
        listed = (f"  {one.call}  {one.tool}  {gist(one.args)}" for one in waiting[:50])
        raise ConfigError("\n".join([problem, *listed]))
    return chosen


def _answer(
    folder: Path,
    call: str | None,
    every: bool,
    verdict: Verdict,
    reason: str,
    as_json: bool,
    seen: str | None = None,
) -> None:
    live = Log(folder).live_fold()
    waiting, before = approvals(d := live.view), live.state
    chosen = _chosen(folder, waiting, call, every=every)
    try:
        for one in chosen:
            if seen:
                steering.preview(folder, before, one.call).check_is(seen)
    except RefusedError as refusal:
        raise ConjureError(
            "\n".join([f"{refusal} Now it is:", *approval_lines(before, folder, chosen)])
        ) from None
    answers = []
    for approval in chosen:
        if approval.call in d.approvals:  # an answer that lasts may have covered it
            answers.append(cmd.Answer(approval.call, verdict, reason))
            live.extend(live.attempt(answers[-1], d.now)[0])
    answered = [one for one in waiting if one.call not in d.approvals]
    previews = [steering.preview(folder, before, one.call) for one in answered]  # before any of them runs
    if client := find(folder):
        for answer in answers:
            client.approve(answer.call, verdict, reason, seen)
    else:
        steer(folder, answers)
    left, is_live = len(waiting) - len(answered), bool(client) or is_served(folder)
    if as_json:
        say_json(
            {
                "answered": [one.call for one in answered],
                "verdict": verdict,
                "waiting": left,
                "live": is_live,
            }
        )
    else:
        for approval, preview in zip(answered, previews, strict=True):
            say(f"{_DONE[verdict].format(**asdict(approval))}:\n{preview_text(preview)}")
    if left:
        note(f"Still waiting: {left:,} more.")
    if not is_live:
        note(_how_to_go_on(d, folder))


def _how_to_go_on(state: State, folder: Path) -> str:
    if function := stopped_function(state):
        return f"Run {function} again to continue."
    return next_steps(state, "interrupted", folder)[-1]
