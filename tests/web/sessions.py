"""Sessions to look at, and ways to talk to their servers."""

import base64
import json
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from unittest.mock import patch

from conjure import AgentSpec, BehaviorRegistry, Runtime
from conjure.cli.server.serving import serve
from conjure.cli.server.web.record import Record
from conjure.testing.server import ModelServer, call, calls

PATIENCE = 60
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
UNRULY = """<script>document.title = 'ran'</script> <img src=x onerror="document.title = 'ran'"> <b>raw</b>
![picture](http://127.0.0.1:9/pixel.png) [run](javascript:alert(1)) [here](/api/export)
[docs](https://example.test/docs)

| a | b |
|--:|:-:|
| 1 | 2 |

```"><iframe>
</code><svg onload=alert(1)>
```
"""


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return found


def echo(engine, prompt, envelopes):
    return envelopes[-1].body


def scripted(name="one", store=".conjure/store"):
    """A root that answers with what it was sent."""
    behaviors = BehaviorRegistry()
    behaviors.register("echo", echo)
    rt = Runtime(engine_factory=behaviors.factory(), store_dir=store, session_id=name, durability="os")
    rt.root(AgentSpec("echo"))
    return rt


@contextmanager
def model_backed(respond, name="one", **root):
    with ModelServer(respond) as model:
        config = {"llms": {"default": model.llm()}, "root": {"role_prompt": "Lead.", **root}}
        rt = Runtime.from_config(config, store_dir=".conjure/store", session_id=name, durability="os")
        with rt, serve(rt) as server:
            yield rt, server


@contextmanager
def history_held_up() -> Iterator[threading.Event]:
    """Servers cannot read a history until this ends. The event is set once one has tried."""
    begun, released, catch_up = threading.Event(), threading.Event(), Record.catch_up

    def slowly(record: Record) -> None:
        begun.set()
        released.wait()
        catch_up(record)

    with patch.object(Record, "catch_up", slowly):
        try:
            yield begun
        finally:
            released.set()


def team(request):
    """A lead spawns a writer and a checker, introduces them, and takes the introduction back."""
    step = request.turn_steps
    if "Lead." in request.system:
        plan = [
            calls(*(call("Spawn", role_prompt=f"{name}.", label=name) for name in ("writer", "checker"))),
            call("Introduce", child="writer", capability="checker"),
            call("Call", to="writer", body="Write it."),
            call("Revoke", child="writer", capability="checker"),
            call("AgentMap", spec={"role_prompt": "Scan."}, items=["a", "b"]),
        ]
        return plan[step] if step < len(plan) else "All **done**."
    if "writer." in request.system:
        return "Written." if step else call("Call", to="root/2", body="Check it.")
    return "Fine."


def fetch(server, path, *, method="GET", body=None, token=True, **headers):
    """The status, headers and body of one raw request."""
    if token:
        headers["Authorization"] = f"Bearer {server.address.token}"
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    with closing(HTTPConnection("127.0.0.1", server.address.port, timeout=PATIENCE)) as link:
        link.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        response = link.getresponse()
        return response.status, response.headers, response.read()
