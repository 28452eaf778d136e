import asyncio
import json
import subprocess
import sys
import tarfile
import webbrowser
from pathlib import Path

import pytest

from conjure.interpreters.config import logins, masking
from conjure.interpreters.config.mcp_model import McpServerConfig, OAuthConfig
from conjure.testing.server import ModelServer, call
from tests.cli.shell import conjure, report, write_config
from tests.mcp_client import user
from tests.mcp_client.hosted import hosted_server
from tests.mcp_client.support import start, write_project
from tests.orgs.office import submit
from tests.tools.sessions import obey, order, results


@pytest.fixture
def wiki():
    with hosted_server() as server:
        write_config(mcp_servers={"wiki": {"url": server.url}})
        yield server


@pytest.fixture(autouse=True)
def pages(monkeypatch):
    """Those that were opened in a browser, where the user approves each."""
    opened = []
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr(webbrowser, "open", lambda page: opened.append(page) or user.approve(page))
    return opened


@pytest.fixture
def box(wiki, bench):
    """A toolbox whose user is logged in."""
    conjure("login", "wiki")
    return bench(mcp_servers={"wiki": McpServerConfig(url=wiki.url)})


def all_that_is_stored():
    return b"".join(path.read_bytes() for path in Path(".conjure").rglob("*") if path.is_file()).decode(
        errors="replace"
    )


@pytest.mark.slow
def test_a_run_waits_for_a_login_and_no_token_is_ever_shown(wiki, pages):
    with ModelServer(obey) as model:
        write_project(model, {"wiki": {"url": wiki.url}})
        waiting = conjure("run", "--task", order(("wiki__whoami", {})), code=4)
        assert "conjure login wiki" in waiting.stderr and not pages and not model.requests
        assert "conjure login wiki" in conjure("check", code=2).stderr
        conjure("resume", "latest", code=4)
        shown = conjure("login", "wiki")
        assert "which has 2 tools" in shown.stdout and "wiki: 2 tools" in conjure("check").stdout
        wiki.valid.clear()  # so the token that the tool repeats is issued during the run
        (said,) = results(report("resume", "latest")["result"])
    assert said.startswith("Your token is [secret:MCP_LOGIN") and len(pages) == 1
    assert wiki.grants == ["authorization_code", "refresh_token"]
    conjure("replay", "latest", "--verify")
    seen = all_that_is_stored() + shown.output + repr(model.requests)
    assert not any(token in seen for token in wiki.issued)
    assert logins.logins_file().stat().st_mode & 0o777 == 0o600

    (next(Path(".conjure").rglob("journal.jsonl")).parent / "workspaces/root").mkdir(
        parents=True, exist_ok=True
    )
    next(Path(".conjure").rglob("workspaces/root")).joinpath("notes.txt").write_text(f"Key {wiki.issued[-1]}")
    conjure("export", "latest", "--output", "out.tar.gz")
    with tarfile.open("out.tar.gz") as archive:
        exported = b"".join(archive.extractfile(one).read() for one in archive if one.isfile())
    assert b"Key [" in exported and not any(token.encode() in exported for token in wiki.issued)


@pytest.mark.slow
def test_a_role_waits_for_more_scopes_and_its_call_then_runs_once(wiki):
    conjure("login", "wiki")
    with ModelServer([call("wiki__write"), submit("Done.")]) as model:
        write_project(
            model, {"wiki": {"url": wiki.url}}, org={"agents": [{"role": "Lead", "tools": ["wiki"]}]}
        )
        waiting = conjure("run", "--task", "Write.", code=4).stderr
        assert "More scopes are needed: write" in waiting and wiki.written == 0
        conjure("login", "wiki")
        assert report("resume", "latest")["result"] == "Done."
    assert wiki.written == 1 and list(wiki.valid.values())[-1] == {"read", "write"}
    assert model.requests[-1].messages[-1].text == "Written."
    conjure("replay", "latest", "--verify")


@pytest.mark.slow
def test_a_role_waits_for_the_variable_of_a_refused_header(wiki, monkeypatch):
    wiki.valid["right-token-1"] = {"read"}
    server = {"url": wiki.url, "headers": {"Authorization": "Bearer ${WIKI_TOKEN}"}}
    conjure("config", "set", "WIKI_TOKEN", "wrong-token-1")
    with ModelServer([submit("Done.")]) as model:
        write_project(model, {"wiki": server}, org={"agents": [{"role": "Lead", "tools": ["wiki"]}]})
        assert "conjure config set WIKI_TOKEN" in conjure("run", "--task", "Go.", code=4).stderr
        assert "takes no login" in conjure("login", "wiki", code=2).stderr
        conjure("config", "set", "WIKI_TOKEN", "right-token-1")
        conjure("resume", "latest")
    assert "wiki__whoami" in model.requests[0].tools


def test_a_header_that_is_refused_at_a_call_is_mended_without_a_restart(wiki, bench):
    wiki.valid["token"] = {"read"}
    server = McpServerConfig(url=wiki.url, headers={"authorization": "Bearer ${T}"})
    box = bench(env={"T": "token"}, mcp_servers={"wiki": server})
    box.ok("wiki__whoami")
    wiki.valid.clear()
    refused = start(box, "wiki__whoami", {}).result(100)
    assert refused.needs_login and "conjure config set T" in refused.text
    wiki.valid["new-token-1"] = {"read"}
    conjure("config", "set", "T", "new-token-1")
    assert box.ok("wiki__whoami") == "Your token is new-token-1."


@pytest.mark.slow
def test_a_scope_that_the_user_withheld_is_an_error_and_no_endless_wait(wiki, box, bench):
    narrow = bench(mcp_servers={"wiki": McpServerConfig(url=wiki.url, oauth=OAuthConfig(scopes=("read",)))})
    refused = start(narrow, "wiki__write", {}).result(100)
    assert refused.is_error and not refused.needs_login and "oauth.scopes" in refused.text
    assert start(box, "wiki__write", {}).result(100).needs_login
    wiki.withholds = {"write"}
    conjure("login", "wiki")
    refused = start(box, "wiki__write", {}).result(100)
    assert refused.is_error and not refused.needs_login and "did not get" in refused.text


@pytest.mark.slow
def test_an_outage_keeps_the_login_and_a_revoked_one_asks_for_another(wiki, box):
    box.ok("wiki__whoami")
    wiki.valid.clear()
    wiki.refreshable.clear()
    assert start(box, "wiki__whoami", {}).result(100).needs_login
    conjure("login", "wiki")
    box.ok("wiki__whoami")
    wiki.valid.clear()
    wiki.is_down = True
    failed = start(box, "wiki__whoami", {}).result(100)
    assert "could not be renewed" in failed.text and not failed.needs_login
    assert wiki.issued[-1] in logins.all_secrets()


@pytest.mark.slow
def test_of_several_processes_only_one_refreshes(wiki, box):
    write_config(llms={"a": {"provider": "offline"}}, mcp_servers={"wiki": {"url": wiki.url}})
    wiki.valid.clear()
    wiki.sent.clear()

    async def until_all_were_refused():
        while len(wiki.sent) < 3:
            await asyncio.sleep(0.01)

    wiki.before_refresh = until_all_were_refused
    checks = [subprocess.Popen([user.CONJURE, "check"], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert len(box.tools("wiki")) == 2
    assert [check.wait(200) for check in checks] == [0, 0]
    assert wiki.grants == ["authorization_code", "refresh_token"]


@pytest.mark.slow
def test_another_url_never_gets_the_token_and_logout_revokes_it(wiki, box, bench):
    wiki.sent.clear()
    for url in (f"{wiki.url}/other", f"{wiki.url}?team=2"):
        assert bench(mcp_servers={"wiki": McpServerConfig(url=url)}).listing("wiki").needs_login
    assert {token for _, token in wiki.sent} == {""}
    box.ok("wiki__whoami")
    Path("conjure.yaml").unlink()
    assert "Logged out" in conjure("logout", wiki.url).stdout and wiki.issued[-1] in wiki.revoked
    assert not any(token in logins.logins_file().read_text() for token in wiki.issued)
    assert start(box, "wiki__whoami", {}).result(100).needs_login
    assert "no login" in conjure("logout", wiki.url).stdout


@pytest.mark.slow
def test_agents_cannot_reach_the_logins_even_in_their_own_folder(wiki, box, tmp_path):
    path = str(logins.logins_file())
    assert "out of reach" in box.error("Read", workspace=tmp_path, path=path)
    assert "out of reach" in box.error("Write", workspace=tmp_path, path=path, content="{}")
    assert "logins" not in box.start("Grep", workspace=tmp_path, pattern="access_token").result(100).text
    if box.toolbox.shell_confined():
        found = box.start("Bash", workspace=tmp_path, command=f"cat {path} conjure.yaml").result(100).text
        assert wiki.url in found and "access_token" not in found


@pytest.mark.slow
def test_without_a_browser_the_address_is_pasted(wiki):
    def paste(page):
        return f"a stray line\n{user.approve(page, follow=False).headers['location']}\n"

    done = user.log_in("wiki", "--no-browser", answer=paste)
    assert done.returncode == 0 and "Logged in to wiki" in done.stdout, done.stderr
    assert done.stderr.count("That is not the address") == 1


@pytest.mark.slow
def test_a_client_that_was_registered_by_hand(wiki, monkeypatch, pages):
    wiki.secret = "client-secret-7Hq0"
    assert "oauth.client_id" in conjure("login", "wiki", code=1).stderr
    keys = {"client_id": "mine", "client_secret": "${WIKI_SECRET}", "scopes": "read write"}
    server = {"url": wiki.url, "oauth": {**keys, "redirect_uri": "http://127.0.0.1:0/back"}}
    write_config("other.yaml", llms={"a": {"provider": "offline"}}, mcp_servers={"wiki": server})
    assert "WIKI_SECRET is not set" in conjure("login", "wiki", "--config", "other.yaml", code=2).stderr
    monkeypatch.setenv("WIKI_SECRET", wiki.secret)
    assert "conjure login wiki --config other.yaml" in conjure("check", "other.yaml", code=2).stderr
    conjure("login", "wiki", "--config", "other.yaml")
    assert "client_id=mine" in pages[0] and list(wiki.valid.values()) == [{"read", "write"}]
    wiki.valid.clear()
    assert report("check", "other.yaml")["servers"]["wiki"]["tools"] == 2
    assert wiki.secret not in logins.logins_file().read_text()


@pytest.mark.slow
def test_a_client_that_logs_in_as_itself_needs_no_user(wiki, bench, pages):
    wiki.secret = "client-secret-7Hq0"
    oauth = OAuthConfig("mine", "${S}", client_credentials=True)
    servers = {"wiki": McpServerConfig(url=wiki.url, oauth=oauth)}
    assert len(bench(env={"S": wiki.secret}, mcp_servers=servers).tools("wiki")) == 2 and not pages
    wiki.valid.clear()
    refused = bench(env={"S": "wrong"}, mcp_servers=servers).listing("wiki")
    assert refused.needs_login and "invalid_client" in refused.error


@pytest.mark.slow
def test_a_misnamed_issuer_passes_only_on_the_server_s_own_origin(wiki, pages):
    with hosted_server() as other:
        wiki.metadata = {"issuer": f"{wiki.address}/oauth", "token_endpoint": f"{other.address}/token"}
        assert "different issuer" in conjure("login", "wiki", code=1).stderr and not pages
    del wiki.metadata["token_endpoint"]
    conjure("login", "wiki")


@pytest.mark.slow
def test_mistakes_at_a_login(wiki):
    wiki.denies = True
    assert "access_denied" in conjure("login", "wiki", code=1).stderr
    assert "Did you mean 'wiki'?" in conjure("login", "wikki", code=2).stderr
    assert "mcp.linear.app" in conjure("login", "linear", code=2).stderr
    wiki.denies = False
    logins.logins_file().write_text(json.dumps(["damaged"]))
    conjure("login", "wiki")
    write_config(mcp_servers={"kit": {"command": sys.executable}})
    assert "is a program" in conjure("login", "kit", code=2).stderr


def test_tokens_that_are_added_for_weeks_stay_within_a_bound(monkeypatch):
    monkeypatch.setattr(masking, "MAX_ADDED", 3)
    secrets = masking.Secrets({"first-key": "KEY"})
    for n in range(9):
        secrets.add({f"token-{n}": "LOGIN"})
    assert secrets.masked == ("first-key", "token-6", "token-7", "token-8")
    assert secrets.mask("first-key token-8") == "[secret:KEY] [secret:LOGIN_9]"


@pytest.mark.slow
def test_a_script_waits_for_a_login_and_its_call_then_runs_once(wiki):
    Path("s.py").write_text("return await tool('wiki__whoami')")
    with ModelServer() as model:
        write_project(model, {"wiki": {"url": wiki.url}}, workflow={"toolkits": ["wiki"]})
        assert "conjure login wiki" in conjure("workflow", "run", "s.py", code=4).stderr
        conjure("resume", "latest", code=4)
        conjure("login", "wiki")
        assert "Your token is [secret:" in str(report("resume", "latest")["result"])
    assert "".join(map(Path.read_text, Path().rglob("journal.jsonl"))).count('"tool_started"') == 1
    conjure("replay", "latest", "--verify")


@pytest.mark.slow
def test_a_map_waits_for_a_login(wiki):
    Path("in.csv").write_text("text\na\nb\n")
    command = ("map", "in.csv", "--prompt", "{text}", "--out", "out.jsonl")
    with ModelServer(lambda request: "fine" if request.steps else call("wiki__whoami")) as model:
        write_project(model, {"wiki": {"url": wiki.url}}, workflow={"toolkits": ["wiki"]})
        for _ in range(2):
            assert "conjure login wiki" in conjure(*command, code=4).stderr and not model.requests
        conjure("login", "wiki")
        assert report(*command)["rows"]["done"] == 2 and len(model.requests) == 4
    conjure("replay", "latest", "--verify")
