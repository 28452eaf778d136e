"""`mcp_config`, with files as editors write them, and what `conjure check` says of each server."""

import asyncio
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from conjure.interpreters.config.load import freeze, load_config, thaw
from conjure.interpreters.config.mcp_model import McpServerConfig, OAuthConfig
from conjure.interpreters.config.secrets import secret_values
from conjure.interpreters.tools.mcp_client import toolkit
from conjure.support.errors import ConfigError
from conjure.testing.server import ModelServer
from tests.cli.shell import conjure, report, write_config
from tests.mcp_client.hosted import serving
from tests.mcp_client.support import start
from tests.tools import fake_mcp
from tests.tools.sessions import obey, order, results

URL = "http://127.0.0.1:1/mcp"  # never reached
OFFLINE = {"default": {"provider": "offline"}}
VS_CODE = """\
/* Shared by
   the team */
{
\t"inputs": [
\t\t{"id": "db-url", "type": "promptString", "password": true},
\t\t{"id": "path", "type": "promptString", "default": "/srv"},
\t],
\t"servers": {
\t\t"example.test/fake-mcp": { // from the gallery
\t\t\t"type": "stdio", "gallery": true, "version": "1.0.0",
\t\t\t"command": "PYTHON",
\t\t\t"args": ["-S", "${workspaceFolder}${/}fake_mcp.py", "src/**/*.py // kept"],
\t\t\t"envFile": "${workspaceFolder}/server.vars",
\t\t\t"env": {"DB": "${input:db-url}", "AT": "${input:path}", "N": 3, "GONE": null, "T": "${env:TEAM}"},
\t\t\t// "dev": {"watch": "*.py"}
\t\t},
\t\t"picker": {"command": "x", "args": ["${command:pickFile}"]},
\t},
}
"""


def imported(content, name="mcp.json"):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    config = load_config({"mcp_config": name}, {})
    assert thaw(json.loads(json.dumps(freeze(config))), Path.cwd()) == config
    return config.mcp_servers


@pytest.mark.slow
def test_a_file_of_vs_code_s_runs_and_its_secrets_stay_secret(tmp_path, monkeypatch):
    imported(VS_CODE.replace("PYTHON", sys.executable), "app/.vscode/mcp.json")
    shutil.copy(fake_mcp.__file__, "app")
    Path("app/server.vars").write_text("API_TOKEN=from-the-file-9\nN=1\n")
    monkeypatch.setenv("TEAM", "blue")
    with ModelServer(obey) as model:
        root = {"role_prompt": "root", "toolkits": ["fake-mcp"], "tools": ["Read"], "sandbox_dir": "app"}
        write_config(llms={"default": model.llm()}, mcp_config="app/.vscode/mcp.json", root=root)
        assert "conjure config set MCP_DB_URL_SECRET" in conjure("check", code=2).stderr
        conjure("config", "set", "MCP_DB_URL_SECRET", "typed-in-once-7")
        checked = conjure("check")
        assert (
            f"fake-mcp: {len(fake_mcp.TOOLS)} tools" in checked.stdout and "picker: skipped" in checked.stdout
        )
        done = conjure("run", "--task", order(("fake-mcp__env", {}), ("Read", {"path": "server.vars"})))
    assert all("line 17" in one.stderr and "${command:pickFile}" in one.stderr for one in (checked, done))
    seen, refused = results(done.stdout)
    wanted = {"DB": "[secret:MCP_DB_URL_SECRET]", "API_TOKEN": "[secret:API_TOKEN]", "AT": "/srv", "N": "3"}
    assert json.loads(seen).items() >= (wanted | {"T": "blue"}).items() and "GONE" not in seen
    assert "out of reach" in refused and Path("app/starts").exists()
    config = load_config("conjure.yaml", {})
    assert config.mcp_servers["fake-mcp"].args[2] == "src/**/*.py // kept"
    assert str(tmp_path) not in json.dumps(freeze(config))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"serverUrl": URL, "disabledTools": ["drop"]}, {"url": URL, "disabled_tools": ("drop",)}),
        ({"httpUrl": URL, "includeTools": ["a"], "timeout": 5000}, {"url": URL, "enabled_tools": ("a",)}),
        ({"type": "streamableHttp", "url": URL, "command": "", "args": [], "autoApprove": []}, {"url": URL}),
        ({"transport": "sse", "url": URL}, {"url": URL, "type": "sse"}),
        ({"type": "local", "command": "a", "tools": ["*"], "url": URL}, {"command": "a"}),
        ({"command": "npx -y 'a b'", "args": ["c"]}, {"command": "npx", "args": ("-y", "a b", "c")}),
        ({"command": "cmd", "args": ["/c", "npx", "a"]}, {"command": "npx", "args": ("a",)}),
        ({"command": "/My Apps/a"}, {"command": "/My Apps/a"}),
        ({"command": "${userHome}/a", "args": ["${A:-b}"]}, {"command": "${HOME}/a", "args": ("${A:-b}",)}),
        (
            {"url": URL, "auth": {"CLIENT_ID": "c", "CLIENT_SECRET": "${env:S}", "scopes": ["a", "b"]}},
            {"url": URL, "oauth": OAuthConfig("c", "${env:S}", scopes=("a", "b"))},
        ),
        (
            {"url": URL, "oauth": {"clientId": "c", "callbackPort": 3118}},
            {"url": URL, "oauth": OAuthConfig("c", redirect_uri="http://localhost:3118/callback")},
        ),
    ],
)
def test_each_editor_s_words(written, meant):
    assert imported({"mcpServers": {"a": written}}) == {"a": McpServerConfig(**meant)}


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ({"type": "ws", "url": URL}, "'ws' is not known"),
        ({"url": "unix:///tmp/a.sock"}, "wrong form"),
        ({"command": "a", "sandboxEnabled": True}, "unconfined"),
        ({"url": URL, "headersHelper": "get-headers"}, "from a command"),
        ({"url": URL, "headers": {"X": "${file:~/key}"}}, "${file:~/key}"),
        ({"command": "a", "args": {"b": 1}}, "takes a list"),
        ({"description": "To do"}, "either command"),
        ("a", "keys and values"),
    ],
)
def test_a_server_that_cannot_work_is_skipped_alone(written, cause):
    servers = imported({"mcpServers": {"bad": written, "good": {"command": "b"}}})
    assert servers["good"] == McpServerConfig("b") and not (servers["bad"].command or servers["bad"].url)
    assert servers["bad"].skipped.startswith("mcp.json, line ") and cause in servers["bad"].skipped


def test_where_the_servers_are_and_what_they_are_called():
    one, found = {"command": "x"}, {"a": McpServerConfig("x")}
    assert imported({"editor.tabSize": 2, "mcp": {"servers": {"a": one}}}) == found
    assert imported({"$schema": URL, "a": one, "b": {**one, "enabled": False}}) == found
    assert imported('{"servers": {"a": {"url": "old"}, "//": "note", "a": {"command": "x"}}}') == found
    assert imported("") == imported({"mcpServers": {}, "globalShortcut": ""}) == {}
    names = ["Café Files", "one/db", "two/db", "db", "a__b", "***"]
    assert list(imported(dict.fromkeys(names, one))) == ["Café-Files", "db-2", "db-3", "db", "a-b", "server"]
    with pytest.raises(ConfigError, match=r"mcp.json, line 2"):
        imported('{"servers":\n{"a": }}}')


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"command": "a", "oauth": {"client_id": "c"}}, "only a server with a url"),
        ({"url": URL, "headers": {"Authorization": "a"}, "oauth": {"client_id": "c"}}, "Keep one"),
        ({"url": URL, "oauth": {"client_secret": "s"}}, "add client_id"),
        ({"url": URL, "oauth": {"client_id": "c", "client_credentials": True}}, "add client_secret"),
        ({"url": URL, "oauth": {"redirect_uri": "https://example.test/"}}, "http://localhost:"),
    ],
)
def test_a_mistake_in_the_config_s_own_server_is_an_error(server, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config({"mcp_servers": {"a": server}}, {})


def test_a_client_s_secret_that_was_typed_in_is_withheld():
    oauth = {"client_id": "c", "client_secret": "typed-secret-1"}
    config = load_config({"mcp_servers": {"a": {"url": URL, "oauth": oauth}}}, {})
    assert "typed-secret-1" in secret_values(config, {}) and "typed-secret-1" not in json.dumps(
        freeze(config)
    )


def test_a_client_s_private_key_is_a_secret_whatever_its_file_is_called():
    Path("signing.txt").write_text(f"-----BEGIN PRIVATE KEY-----\n{'Zm9v1' * 8}\n-----END PRIVATE KEY-----\n")
    server = {"url": URL, "oauth": {"client_id": "c", "private_key_file": "signing.txt"}}
    assert secret_values(load_config({"mcp_servers": {"a": server}}, {}), {})["Zm9v1" * 8] == "PRIVATE_KEY"


def test_tools_that_were_switched_off_are_not_offered_or_run(bench):
    argv = (sys.executable, ("-S", fake_mcp.__file__))
    box = bench(
        mcp_servers={"kit": McpServerConfig(*argv, enabled_tools=("add", "pid"), disabled_tools=("pid",))}
    )
    assert list(box.tools("kit")) == ["kit__add"] and "no longer has" in box.error("kit__pid")


class OldServer:
    """The SSE transport of 2024-11-05, at the level of the wire."""

    status = 202

    def __init__(self):
        routes = [Route("/sse", self.stream), Route("/messages", self.post, methods=["POST"])]
        self.app = Starlette(routes=routes)

    async def stream(self, request):
        async def events(answers):
            yield "event: endpoint\ndata: /messages?session_id=1\n\n"
            while answer := await answers.get():
                yield f"event: message\ndata: {json.dumps(answer)}\n\n"

        self.answers = asyncio.Queue()
        return StreamingResponse(events(self.answers), media_type="text/event-stream")

    async def post(self, request):
        message = await request.json()
        if message.get("params", {}).get("name") == "die":
            self.answers.put_nowait(None)
        elif "id" in message and self.status == 202:
            result = fake_mcp.answer(message["method"], message.get("params", {}))
            self.answers.put_nowait({"jsonrpc": "2.0", "id": message["id"], "result": result})
        return Response(status_code=self.status)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sse", None])
def test_an_sse_server_works_with_or_without_its_type(bench, kind):
    with serving((old := OldServer()).app) as address:
        box = bench(mcp_servers={"kit": McpServerConfig(url=f"{address}/sse", type=kind)})
        assert box.ok("kit__add", a=2, b=3) == "5"
        assert "stopped during the call" in box.error("kit__die")
        assert box.ok("kit__add", a=2, b=4) == "6"
        old.status = 401
        assert start(box, "kit__pid", {}).result(100).needs_login
        old.status = 500
        assert "HTTP 500" in box.error("kit__pid")
        wrong = bench(mcp_servers={"kit": McpServerConfig(url=f"{address}/none", type=kind)})
        assert "HTTP 404" in wrong.listing("kit").error


@pytest.mark.slow
def test_check_starts_the_servers_together_and_fails_only_for_those_that_are_needed(monkeypatch):
    def after_the_other(own, other):
        script = f'touch {own}; until [ -e {other} ]; do sleep 0.01; done; exec "$0" -S "$1"'
        return {"command": "sh", "args": ["-c", script, sys.executable, fake_mcp.__file__]}

    monkeypatch.setenv("ITS_TOKEN", "printed-token-5")
    failing = {"command": "sh", "args": ["-c", "echo bad key $T >&2"], "env": {"T": "${ITS_TOKEN}"}}
    imported({"a": after_the_other("a", "b"), "b": after_the_other("b", "a"), "c": failing})
    write_config(llms=OFFLINE, mcp_config="mcp.json")
    shown = conjure("check", "--json")
    servers = json.loads(shown.stdout)["servers"]
    assert servers["a"] == servers["b"] == {"ok": True, "tools": len(fake_mcp.TOOLS), "version": "1.2.3"}
    assert "bad key [secret:ITS_TOKEN]" in shown.stderr and "printed-token-5" not in shown.output

    monkeypatch.setattr(toolkit, "CONTACT_TIMEOUT_S", 0.2)
    imported({"c": {"command": "no-such-program"}})
    mute = {"command": "sh", "args": ["-c", "cat >/dev/null; true"]}
    root = {"role_prompt": "x", "toolkits": ["c"]}
    write_config(llms=OFFLINE, mcp_config="mcp.json", mcp_servers={"mute": mute}, root=root)
    missing, silent = report("check", code=2)["problems"]
    assert "no program 'no-such-program'" in missing and "mute: The server gave no answer in 0.2 s" in silent


def test_the_manual_s_examples_load():
    imported({"servers": {"mine": {"command": "a"}}}, ".vscode/mcp.json")
    names = []
    for example in re.findall(
        r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/mcp.md").read_text(), re.S
    ):
        Path("conjure.yaml").write_text(example)
        names += load_config("conjure.yaml", {}).mcp_servers
    assert names == ["files", "notion", "github", "mine"]
