"""Steering a session from another process, be it live or stopped. The commands and `conjure mcp` share it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conjure.cli.common.launch import message, read_task
from conjure.cli.common.reading import Log
from conjure.cli.common.sessions import as_argument
from conjure.cli.server.client import Client
from conjure.cli.server.daemon import find
from conjure.interpreters.orgs.launch import top_at_work
from conjure.interpreters.runtime.steering import is_served, steer
from conjure.interpreters.system.files import File
from conjure.kernel import commands as cmd
from conjure.kernel import events as ev
from conjure.kernel.ids import ROOT, USER, owner_of
from conjure.kernel.spec import PASSIVE
from conjure.kernel.state import State
from conjure.kernel.status import open_questions
from conjure.projections.delivery import Deliveries
from conjure.projections.inbox import find_address
from conjure.support.errors import ConfigError, ConjureError

if TYPE_CHECKING:
    from conjure.interpreters.tools.previews import Preview


def send(
    folder: Path,
    typed: str,
    text: str,
    files: Sequence[File] = (),
    *,
    queue: bool = False,
    is_literal: bool = False,
) -> dict[str, Any]:
    """Returns what `conjure send --json` prints. Unless `is_literal`, a text of - stands for stdin."""
    log, client = Log(folder), find(folder)
    state = log.outline().view
    to = recipient(state, find_address(state, typed))
    body = text if is_literal else read_task(text, state.settings.limits)
    if queue and (question := next((q for q in open_questions(state) if owner_of(q.asker) == to), None)):
        raise ConfigError(f"{to} would take this as the answer to {question.id}. Answer it, then queue this.")
    if client:
        msg_id = client.send(to, body, files, queue=queue)
    elif to == ROOT and is_org_at_rest(state):
        again = f"conjure resume {as_argument(folder)} --task TEXT"
        raise ConfigError(f"This org has finished. Give it a new goal with: {again}")
    else:
        msg_id = steer(folder, [cmd.Send(USER, to, message(body, files), queue=queue)])[0]["msg_id"]
    deliveries, sent = Deliveries(), None
    for event in log.events():  # only those since the outline
        deliveries.add(event)
        sent = event if isinstance(event, ev.Sent) and event.id == msg_id else sent
    delivery = deliveries.of(msg_id or "")
    return {
        "msg_id": msg_id,
        "to": to,
        "live": client is not None or is_served(folder),
        "delivery": delivery and delivery.state,
        "steers": bool(sent and to in state.agents and joins_turn(sent, state, to)),
        "answers": sent.in_reply_to if sent and sent.kind == "reply" else None,
    }


def joins_turn(sent: ev.Sent, state: State, address: str) -> bool:
    """Whether it is read at the next step. An engine with no metering takes a whole turn by itself."""
    profile = state.agents[address].profile
    model = state.models.get(profile.model or "")
    return sent.steers and (profile.engine == "api" or bool(model and model.metering))


def recipient(state: State, address: str) -> str:
    """The root of an org or a workflow takes no mail, so it stands for whoever has asked, or the top role."""
    if address != ROOT or ROOT not in state.agents or state.agents[ROOT].profile.engine != PASSIVE:
        return address
    askers = list(dict.fromkeys(owner_of(question.asker) for question in open_questions(state)))
    if len(askers) > 1 and ROOT not in askers:
        raise ConfigError(f"Several agents have asked you something: {', '.join(askers[:10])}. Name one.")
    return ROOT if ROOT in askers else askers[0] if askers else top_at_work(state) or ROOT


def is_org(state: State) -> bool:
    root = state.agents.get(ROOT)
    return bool(root and root.profile.engine == PASSIVE and "Submit" in root.authority.tools)


def is_org_at_rest(state: State) -> bool:
    return is_org(state) and not state.programs


def pause(folder: Path) -> None:
    if client := find(folder):
        client.pause()
    elif is_served(folder):
        steer(folder, [cmd.Pause()])
    else:
        raise ConjureError(f"{folder.name} is not running, so there is nothing to pause.")


def preview(folder: Path, state: State, call: str) -> "Preview":
    from conjure.interpreters.runtime.previewing import stopped_previews

    client = find(folder)
    return live_preview(client, call) if client else stopped_previews(folder).of(state, call)


def live_preview(client: Client, call: str) -> "Preview":
    """From the session's own process, which alone knows all its secrets and who wrote what."""
    from conjure.interpreters.tools.previews import Preview

    return Preview(**client.get("call_preview", call=call))
