"""Commands that may reach some domains, and commands that are allowed by pattern. All of it on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from ruamel.yaml import YAML

from conjure import AgentSpec
from conjure.cli.commands.init import TEMPLATES
from conjure.interpreters.tools import addresses
from conjure.interpreters.tools.base import CallContext, ToolError
from conjure.interpreters.tools.sandbox import proxy
from tests.real import program, unavailable
from tests.tools.sessions import asked, do, logged

real = pytest.mark.real


class Site(ThreadingHTTPServer):
    def __init__(self):
        self.requests = requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append((self.path, dict(self.headers)))
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or b"hello"
                self.send_response(200)
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *args):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.port = self.server_address[1]


@pytest.fixture
def site():
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def confined(box):
    program("curl")
    return box if box.toolbox.shell_confined() else unavailable("A working bubblewrap")


def bash(command):
    return "Bash", {"command": command}


def allowing(sessions, *domains, **options):
    permissions = {"Bash": "allow", **{f"Network({domain})": "allow" for domain in domains}}
    return sessions.open({"tools": ["Bash"], "permissions": permissions}, **options)


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "0.0.0.0"),
        *("224.0.0.1", "255.255.255.255", "::1", "::", "fe80::1%lo", "fd00::1", "fec0::1", "ff0e::1"),
        *("::ffff:127.0.0.1", "::127.0.0.1", "64:ff9b::10.0.0.1", "2002:c0a8:101::1"),
    ],
)
def test_a_private_address_is_only_for_a_domain_that_was_named(address):
    with pytest.raises(ToolError, match=r"Network\(a.example\)"):
        addresses.permitted("a.example", [address], by_name=False)
    assert addresses.permitted("a.example", [address], by_name=True) == [address]


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::93.184.216.34"])
def test_of_several_addresses_only_the_public_ones_are_kept(address):
    assert addresses.permitted("a.example", ["10.0.0.1", address], by_name=False) == [address]


@real
@pytest.mark.parametrize("auto_approve", [False, True])
def test_a_named_domain_is_reached_only_through_the_proxy_and_is_logged(
    confined, sessions, site, auto_approve
):
    rt, url = (
        allowing(sessions, f"localhost:{site.port}", auto_approve=auto_approve),
        f"localhost:{site.port}",
    )
    plain, tunnel, direct, other = do(
        rt,
        bash(f"curl -sS -H 'Host: elsewhere' -U a:b http://{url}/a?b"),
        bash(f"head -c 3000000 /dev/zero | curl -sS --proxytunnel --data-binary @- http://{url} | wc -c"),
        bash(f"curl -sS --noproxy '*' http://{url}"),
        bash(f"curl -sS --proxytunnel --noproxy '' http://127.0.0.1:{site.port}"),
    )
    assert (plain, tunnel) == ("hello", "3000000\n") and "Exit code 7" in direct
    assert f"may not reach 127.0.0.1:{site.port}" in other and len(site.requests) == 2
    path, headers = site.requests[0]
    assert (path, headers["Host"]) == ("/a?b", url) and not [name for name in headers if "Proxy" in name]
    assert [(event.host, event.port) for event in logged(rt, "connected")] == [("localhost", site.port)] * 2
    assert [event for event in logged(rt, "refused") if "127.0.0.1" in repr(event)]


@real
def test_a_wildcard_does_not_reach_loopback_and_a_child_can_be_given_less(confined, sessions, site):
    command = bash(f"curl -s -o /dev/null --noproxy '' http://localhost:{site.port}")
    assert "private address" in do(allowing(sessions, "*host"), command)[0]
    rt = allowing(sessions, "localhost")
    child = rt.spawn("root", AgentSpec("child", permissions={"Network(localhost)": "deny"}))
    assert "may not reach localhost" in do(rt, command, to=child)[0] and not site.requests


@real
def test_a_command_s_own_server_is_reached_directly(confined, sessions):
    serve = "python3 -m http.server -b 127.0.0.1 8123 >/dev/null 2>&1 &"
    fetch = "curl -sf --retry 30 --retry-delay 1 --retry-connrefused http://127.0.0.1:8123/a"
    assert do(allowing(sessions, "docs.example"), bash(f"echo own > a; {serve} {fetch}")) == ["own\n"]


def through_the_proxy(box, command, outcome):
    calls = []
    context = CallContext("root", box.workspace, connect=lambda *to: calls.append(to) or outcome)
    send = 'send() { exec 3<>/dev/tcp/127.0.0.1/${HTTP_PROXY##*:} && printf "$1" >&3 && head -n 1 <&3; }'
    return box.wait(box.toolbox.run("Bash", {"command": f"{send}; {command}"}, context)).text, calls


@real
@pytest.mark.parametrize(
    "request_",
    [
        *("GET / HTTP/1.1", "CONNECT localhost:99999 HTTP/1.1", "CONNECT localhost HTTP/1.1", r"\377\0"),
        *("GET http://a@localhost/ HTTP/1.1", "GET https://localhost/ HTTP/1.1", "CONNECT a..b:80 HTTP/1.1"),
        r"CONNECT localhost:80 HTTP/1.1\r\nX: %66000s",
    ],
)
def test_a_bad_request_is_answered_and_the_kernel_is_not_asked(confined, request_):
    text, calls = through_the_proxy(confined, rf"send '{request_}\r\n\r\n'", {"ok": False, "error": "No."})
    assert "[The proxy " in text and not calls


@real
def test_connections_and_silence_are_bounded(confined, monkeypatch):
    monkeypatch.setattr(proxy, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(proxy, "AT_ONCE", 1)
    monkeypatch.setattr(proxy, "HEAD_S", 2)
    command = r"send ''; for n in 1 2 3 4; do send 'CONNECT localhost:1 HTTP/1.1\r\n\r\n'; done"
    text, calls = through_the_proxy(confined, command, {"ok": False, "error": "No."})
    assert len(calls) == 2 and text.startswith("HTTP/1.1 400") and "may make 3 connections" in text


@real
def test_a_refused_name_is_not_looked_up_and_the_command_holds_no_way_out(confined, monkeypatch):
    monkeypatch.setattr(addresses, "resolve", lambda *args, **more: pytest.fail("it was looked up"))
    command = r"ls /proc/$$/fd; send 'CONNECT LocalHost:1 HTTP/1.1\r\n\r\n'"
    text, calls = through_the_proxy(confined, command, {"ok": False, "error": "No."})
    assert text == "0\n1\n2\nHTTP/1.1 403 Forbidden\r\n[No.]" and calls == [("localhost", 1)]


def test_a_pattern_lets_its_commands_run_and_no_compound_of_them(sessions, tmp_path):
    permissions = {"Bash(touch *)": "allow", "Bash(rm *)": "deny"}
    root = {"tools": ["Bash"], "permissions": permissions, "sandbox_dir": "work"}
    rt = sessions.open(root, runtime={"unconfined_shell": True})
    assert "is denied this call" in do(rt, bash("touch a"), bash("rm a"))[1]
    assert len(asked(rt, bash("touch b; mv a c"))) == 1
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["a"]


def test_the_coder_template_runs_tests_unasked_and_asks_before_the_rest(sessions, tmp_path):
    root = YAML(typ="safe").load(TEMPLATES / "coder.yaml")["root"]
    (tmp_path / "Makefile").write_text("test:\n\t@touch tested\n")
    rt = sessions.open(root, runtime={"unconfined_shell": True})
    do(rt, bash("make test"))
    assert (tmp_path / "tested").exists() and len(asked(rt, bash("make test && make install"))) == 1
    offered = json.dumps(sessions.server.requests[0].body["tools"])
    assert all(f'"{name}"' in offered for name in ("Changes", "Merge"))
