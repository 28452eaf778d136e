"""The commands of the control API. Each is the runtime's own, so the kernel decides and the log records."""

from base64 import b64decode
from typing import TYPE_CHECKING, Any, get_args

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request

from conjure.cli.common.launch import give_task, message
from conjure.cli.common.reading import Log
from conjure.cli.server.served import Served
from conjure.interpreters.session import blocking_calls
from conjure.interpreters.session.blocking_calls import run_blocking
from conjure.interpreters.system.files import MAX_BYTES, File
from conjure.kernel import commands as cmd
from conjure.kernel.events import Verdict
from conjure.kernel.ids import ROOT, USER, owner_of
from conjure.projections.inbox import find_address
from conjure.projections.text import body_text
from conjure.support.errors import ConfigError, RefusedError, SessionClosed
from conjure.support.wording import say

if TYPE_CHECKING:
    from conjure import Runtime

MAX_ATTACHED_BYTES = MAX_BYTES  # of one message from a page
MAX_REQUEST_BYTES = 96 * 1024 * 1024  # room for the largest file, in base64

_TEXT, _ANY = (str,), (str, int, float, bool, list, dict, type(None))
_MAYBE_TEXT, _AMOUNT, _FLAG = (str, type(None)), (int, float, type(None)), (bool,)
_KINDS: dict[tuple[type, ...], str] = {
    _TEXT: "text",
    _MAYBE_TEXT: "text or null",
    _AMOUNT: "a number or null",
    _FLAG: "true or false",
    (list,): "a list",
}
COMMANDS: dict[str, dict[str, tuple[type, ...]]] = {
    "send": {"to": _TEXT, "body": _ANY, "files": (list,), "in_reply_to": _MAYBE_TEXT, "queue": _FLAG},
    "interrupt": {"address": _TEXT},
    "terminate": {"address": _TEXT},
    "approve": {"call": _TEXT, "verdict": _TEXT, "reason": _TEXT, "seen": _MAYBE_TEXT},
    "budget": {"usd": _AMOUNT, "address": _TEXT, "add": _FLAG},
    "pause": {},
    "unpause": {},
    "quit": {},
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "send": {"files": [], "in_reply_to": None, "queue": False},
    "approve": {"verdict": "once", "reason": "", "seen": None},
    "budget": {"address": "root", "add": False},
}


async def read_fields(request: Request, name: str) -> dict[str, Any]:
    body = bytearray()
    too_large = HTTPException(413, f"A request may hold at most {MAX_REQUEST_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
    try:
        given = orjson.loads(body or b"{}")
    except orjson.JSONDecodeError as error:
        raise ConfigError(f"The request is not valid JSON: {error}.") from None
    shape = COMMANDS[name]
    fields: dict[str, Any] = _DEFAULTS.get(name, {}) | (given if isinstance(given, dict) else {"": given})
    if fields.keys() != shape.keys():
        raise ConfigError(f"{name} takes a JSON object with {', '.join(shape) or 'no fields'}.")
    for field, kinds in shape.items():
        if type(fields[field]) not in kinds:
            raise ConfigError(f"{field} must be {_KINDS[kinds]}.")
    if fields.get("add") and (fields["usd"] is None or fields["usd"] <= 0):
        raise ConfigError("A top-up must be an amount above zero.")
    if fields.get("verdict", "once") not in get_args(Verdict):
        raise ConfigError(f"verdict must be one of: {', '.join(get_args(Verdict))}.")
    return fields


def _file(given: Any) -> File:
    try:
        return File(data=b64decode(given["data"], validate=True), name=str(given["name"]))
    except (TypeError, KeyError, ValueError):
        raise ConfigError("Each of files is an object with a name, and its data in base64.") from None


def carry_out(server: Served, name: str, fields: dict[str, Any]) -> dict[str, Any]:
    runtime = server.runtime
    if name == "quit":
        server.quitting.set()
        if runtime:
            runtime.shutdown()
        return {}
    if runtime is None:
        raise SessionClosed(
            "This is a replay, which is read-only. `conjure web --session NAME` continues it."
        )
    if name == "send":
        return {"msg_id": _send(server, runtime, fields)}
    if name == "approve":
        runtime.approve(fields["call"], fields["verdict"], fields["reason"], seen=fields["seen"])
    elif name == "pause":
        runtime.pause()
    elif name == "unpause":
        runtime.unpause()
    elif name == "budget":
        runtime.set_budget(fields["usd"], _address(server, runtime, fields["address"]), add=fields["add"])
    elif name == "interrupt":
        runtime.interrupt(_address(server, runtime, fields["address"]))
    else:
        runtime.terminate(_address(server, runtime, fields["address"]))
    return {}


def _address(server: Served, runtime: "Runtime", typed: str) -> str:
    state = runtime.live_state
    if state.pruned and typed not in state.mailboxes:  # a label is sought among the ended agents too
        state = Log(server.session_dir).outline().view
    return find_address(state, typed)


def _send(server: Served, runtime: "Runtime", fields: dict[str, Any]) -> str | None:
    config, files = runtime.host.setup.config, [_file(one) for one in fields["files"]]
    askers, key = {one.id: one.asker for one in runtime.questions()}, fields["in_reply_to"]
    if key and key not in askers:
        raise RefusedError(say("no_question", given=key), code="no_question")
    if (
        fields["to"] == ROOT
        and config
        and config.org
        and not key
        and ROOT not in map(owner_of, askers.values())
    ):
        # Its coordinator is a program, which takes goals, not mail.
        give_task(runtime, body_text(fields["body"]), files)
        return None
    address, body = _address(server, runtime, fields["to"]), message(fields["body"], files)
    if not key:
        return runtime.send(address, body, queue=fields["queue"])
    if owner_of(address) != owner_of(askers[key]):
        raise ConfigError(f"The question {key} is {owner_of(askers[key])}'s, and not {address}'s.")
    answer = cmd.Send(USER, askers[key], body, in_reply_to=key)
    return str(run_blocking(blocking_calls.do(runtime.connection, answer, "msg_id")))
