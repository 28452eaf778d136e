"""A script's own tool calls, in whole sessions that verify afterwards."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from conjure import Runtime, tool
from conjure.cli.assets.skill import templates
from conjure.interpreters.system.staging import new_draft
from conjure.interpreters.tools import search
from conjure.testing.server import ModelServer, call, say
from tests.cli.shell import conjure, report, write_config
from tests.files.support import PERMISSIONS, WAITING, put
from tests.inputs.samples import document, picture, scan
from tests.tools import fake_mcp
from tests.tools.sessions import do, sessions  # noqa: F401
from tests.tools.test_web_fetch import Site
from tests.workflows.rig import until, until_done

FILES = {"tools": ["filesystem"], "permissions": PERMISSIONS}
SHELL = {"unconfined_shell": True}
KIT = {"kit": {"command": sys.executable, "args": ["-S", fake_mcp.__file__]}}
CAUGHT = """
async def caught(which, **given):
    try:
        return await tool(which, **given)
    except RuntimeError as error:
        return str(error)
"""


def catching(*calls):
    return f"{CAUGHT}return [{', '.join(f'await caught({one})' for one in calls)}]"


@pytest.fixture
def writing(rig, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    rig.configure(SHELL, workflow=FILES)
    return rig


def events(rig, wire):
    return [event for event in Runtime.replay(rig.folder).events() if event.wire == wire]


def until_begun():
    while not Path("began").exists():
        time.sleep(0.01)


def made(rig):
    return [event.name for event in events(rig, "tool_requested")]


@pytest.mark.slow
def test_results_are_whole_and_are_data(rig):
    text = "".join(f"line {n}\n" for n in range(20_000))
    put(".", {"big.txt": text, "d/a:1:b.txt": "x\nneedle\n", "empty": "", "p.pdf": document("One", "Two")})
    put(".", {f"many/{n}": "" for n in range(search.MAX_MATCHES + 1)})
    done = rig.run("""
        return [
            len(await tool("Read", path="big.txt")),
            await tool("Read", path="big.txt", offset=3, limit=2),
            await tool("Read", path="empty"),
            [page.strip() for page in (await tool("Read", path="p.pdf")).split("\\f")],
            await tool("Glob", pattern="**/*.txt"),
            await tool("Glob", pattern="*.none"),
            len(await tool("Glob", pattern="many/*")),
            await tool("Grep", pattern="needle", path="d"),
        ]""")
    assert done["result"] == [
        *(len(text), "line 2\nline 3\n", "", ["One", "Two"]),
        *(["big.txt", "d/a:1:b.txt"], [], search.MAX_MATCHES + 1),
        [{"path": "d/a:1:b.txt", "line": 2, "text": "needle"}],
    ]
    assert str(list(Runtime.replay(rig.folder).events())).count("line 19999") == 1
    assert rig.view()["counts"]["done"] == 8 and rig.view()["calls"][0]["label"] == "Read big.txt"


def test_a_list_that_would_be_cut_is_an_error(rig, monkeypatch):
    put(".", {"d/a": "x\n" * (search.MAX_MATCHES + 1), "e/1": "", "e/2": "", "e/3": ""})
    monkeypatch.setattr(search, "MAX_ENTRIES", 2)
    calls = "await caught('Grep', pattern='x', path='d'), await caught('Glob', pattern='*', path='e')"
    matches, names = rig.run(f"{CAUGHT}return [{calls}]")["result"]
    assert "over 2000 matches" in matches and "incomplete" in names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("w.py", CAUGHT.strip() + "\nlog(await caught('Read', file='a'))\nawait tool('Read', path='gone')"),
        (
            "w.js",
            "//\n" * 5 + "log(await tool('Read', {file: 'a'}).catch(e => e.message))\n"
            "await tool('Read', {path: 'gone'})",
        ),
    ],
)
def test_a_failure_is_raised_at_its_line(rig, name, source):
    done = rig.run(source, name=name)
    assert done["status"] == "failed" and f"{name}, line 7" in done["reason"]
    assert "Read failed: gone does not exist" in done["reason"]
    assert "Read has no argument file" in rig.view()["log"][0]
    put(".", {"gone": "back"})
    assert rig.run(source, name=name)["status"] == "done"


def test_it_has_what_the_config_gives_today_and_no_more(rig):
    put(".", {"../outside": "secret"})
    source = catching("'Write', path=args, content='x'", "'Read', path='../outside'")
    denied, outside = rig.run(source, args="a")["result"]
    assert "Write failed" in denied and "secret" not in outside and not Path("a").exists()
    rig.configure(workflow=FILES)
    put(".", {"w.py": source})
    conjure("workflow", "run", "w.py", "--session", "wide", "--args", '"a"')
    rig.configure()
    conjure("workflow", "run", "w.py", "--session", "wide", "--args", '"b"')
    assert Path("a").exists() and not Path("b").exists()


@pytest.mark.parametrize(
    ("name", "advice"), [("Spawn", "agent()"), ("AgentMap", "agent()"), ("Merge", "merge(label)")]
)
def test_tools_for_agents_are_refused(rig, name, advice):
    reason = rig.run(f"await tool('{name}')")["reason"]
    assert f"line 1: tool() cannot call {name}" in reason and advice in reason and not made(rig)


def test_a_call_waits_for_approval_across_a_restart_and_holds_up_later_ones(rig):
    rig.configure(workflow={"tools": ["Read", "Write"]})
    both = "caught('Write', path=args, content='new'), caught('Read', path=args)"
    source = f"{CAUGHT}return await parallel([{both}])"
    put(".", {"a": "old", "b": "old"})
    assert rig.run(source, args="a")["status"] == "waiting" and not events(rig, "tool_started")
    with rig.started(source, args="a") as rt:
        assert rt.wait_settled(timeout_s=120) == "waiting"
        rt.approve(*rt.state.approvals)
        rt.wait_settled(timeout_s=120)
        assert rt.read_inbox("@user")[-1].body[1] == "new"
    assert made(rig) == ["Write", "Read"]
    with rig.started(source, args="b") as rt:
        assert rt.wait_settled(timeout_s=120) == "waiting"
        rt.approve(*rt.state.approvals, "deny", reason="not that one")
        rt.wait_settled(timeout_s=120)
        refusal, text = rt.read_inbox("@user")[-1].body
    assert "not that one" in refusal and text == "old"


def test_an_edit_withdraws_the_calls_that_had_not_begun(rig):
    rig.configure(workflow={"tools": ["filesystem"], "permissions": {"Edit": "allow"}})
    put(".", {"a": "old"})
    write, edit = (
        "tool('Write', path='b', content='x')",
        "tool('Edit', path='a', old_string='old', new_string='new')",
    )
    assert rig.run(f"await parallel([{write}, {edit}])")["status"] == "waiting"
    assert rig.run("return await tool('Read', path='a')")["result"] == "old"
    assert Path("a").read_text() == "old" and not Path("b").exists()


COUNT = """
try:
    n = int(await tool("Read", path="n"))
except RuntimeError:
    n = 0
await tool("Write", path="n", content=str(n + 1))
return n
"""


@pytest.mark.slow
def test_its_own_change_is_made_once_and_is_in_the_record(writing):
    assert [writing.run(COUNT + f"# {edit}")["result"] for edit in range(2)] == [0, 0]
    assert Path("n").read_text() == "1" and made(writing) == ["Read", "Write"]
    assert "+1" in conjure("changes", "s").stdout
    put(".", {"n": "7"})
    assert writing.run(COUNT)["result"] == 7 and Path("n").read_text() == "8"


@pytest.mark.slow
def test_a_write_that_no_longer_stands_is_reported(writing):
    source = """
        await tool("Write", path="a", content="first")
        await tool("Edit", path="a", old_string="first", new_string="second")
        await tool("Write", path="b", content=args)"""
    assert [writing.run(source, args=text)["reason"] for text in ("one", "one", "two")] == [None] * 3
    assert "b has changed since `Write b`" in writing.run(source, args="one")["reason"]
    Path("a").unlink()
    assert "a has changed since `Write a`" in writing.run(source, args="two")["reason"]
    assert made(writing) == ["Write", "Edit", "Write", "Write"]


@pytest.mark.slow
def test_a_read_from_before_a_dropped_change_is_reported(writing):
    put(".", {"a": "old"})
    read = "text = await tool('Read', path='a')\n"
    for more in ("1", "2"):
        assert writing.run(f"{read}await tool('Write', path='a', content=text + '{more}')")["reason"] is None
    assert Path("a").read_text() == "old2"
    assert "a has changed since `Read a`" in writing.run(f"{read}return text")["reason"]


@pytest.mark.slow
def test_a_look_runs_again_only_if_its_files_have_changed(rig):
    put(".", {"d/a": "1\n2\n", "d/p.pdf": document("One"), "other": "x"})
    source = """
        return [
            await tool("Read", path="d/a"), await tool("Read", path="d/a", offset=2),
            (await tool("Read", path="d/p.pdf")).strip(), await tool("Glob", pattern="d/*"),
            await tool("Grep", pattern="3", path="d", glob="a"), await tool("Read", path="other"),
        ]"""
    first = rig.run(source)["result"]
    assert rig.run(source)["result"] == first and len(made(rig)) == 6
    put(".", {"d/a": "1\n3\n", "d/p.pdf": document("Two"), "d/b": ""})
    match = {"path": "d/a", "line": 2, "text": "3"}
    assert rig.run(source)["result"] == ["1\n3\n", "3\n", "Two", ["d/a", "d/b", "d/p.pdf"], [match], "x"]
    assert len(made(rig)) == 11


def test_a_part_that_was_read_after_a_change_is_not_trusted(rig):
    for text in "123":
        put(".", {"a": f"head\n{text}"})
        assert rig.run("return await tool('Read', path='a', offset=2)")["result"] == text


def test_an_earlier_look_is_judged_after_the_changes_before_it(writing):
    source = "return (await parallel([tool('Write', path='a', content=args), tool('Read', path='a')]))[1]"
    assert [writing.run(source, args=text)["result"] for text in ("one", "two")] == ["one", "two"]


@pytest.mark.slow
def test_a_command_runs_again_only_if_the_script_says_that_is_safe(writing):
    put(".", {"a": "old"})
    source = """
        once = await tool("Bash", command="echo x >> runs; cat a")
        safe = await tool("Bash", command="cat a", idempotent=True)
        return [once, safe, await tool("Bash", command=":")]"""
    assert writing.run(source)["result"] == ["old", "old", ""]
    assert writing.run(source)["reason"] is None and len(made(writing)) == 3
    put(".", {"a": "new"})
    done = writing.run(source)
    assert done["result"][:2] == ["old", "new"] and Path("runs").read_text() == "x\n"
    assert "a has changed since `Bash echo x >> runs; cat a` ran" in done["reason"]


@pytest.mark.slow
def test_a_failed_command_runs_again_only_if_it_ended_the_run(writing):
    source = f"{CAUGHT}await caught('Bash', command='echo x >> a; false')\n"
    source += "await tool('Bash', command='echo x >> b; false')"
    for _ in range(2):
        assert "Exit code 1" in writing.run(source)["reason"]
    assert (Path("a").read_text(), Path("b").read_text()) == ("x\n", "x\nx\n")


@pytest.mark.slow
def test_a_command_that_was_cut_off_is_not_repeated_unasked(writing):
    source = f"return await tool('Bash', command='echo x >> runs; {WAITING}')"
    with writing.started(source):
        until_begun()
    put(".", {"go": ""})
    assert "the next run makes the call again" in writing.run(source)["reason"]
    assert Path("runs").read_text() == "x\n"
    assert writing.run(source)["status"] == "done"


@pytest.mark.slow
def test_changes_that_were_queued_at_a_stop_are_made_once(writing):
    put(".", dict.fromkeys(names := list("abcdefgh"), "1"))
    source = f"""
        texts = [await tool("Read", path=name) for name in args]
        first = tool("Bash", command="{WAITING}", idempotent=True)
        writes = [tool("Write", path=name, content=text + "!") for name, text in zip(args, texts)]
        await parallel([first, *writes])"""
    with writing.started(source, args=names):
        until_begun()
    put(".", {"go": ""})
    assert writing.run(source, args=names)["status"] == "done"
    assert [Path(name).read_text() for name in names] == ["1!"] * 8 and made(writing).count("Write") == 8


@pytest.mark.slow
def test_a_running_change_is_let_end_when_the_script_fails(writing):
    source = f"""
        async def bug():
            await agent("slow")
            return args["missing"]
        return await parallel([tool("Bash", command="echo x >> runs; {WAITING}"), bug])"""
    writing.held = {"slow"}
    with writing.started(source) as rt:
        until(rt, lambda events: any(event.wire == "tool_started" for event in events))
        writing.release.set()
        until(rt, lambda events: any(e.wire == "execution_stepped" and e.step.error for e in events))
        put(".", {"go": ""})
        assert rt.wait_settled(timeout_s=120) == "failed"
    assert writing.run(source, args={"missing": 1})["result"] == ["", 1]
    assert Path("runs").read_text() == "x\n"


@pytest.mark.slow
def test_a_change_that_is_never_awaited_does_not_read_as_done(writing):
    done = writing.run("tool('Write', {path: 'a', content: 'x'})\nreturn 'saved'", name="w.js")
    assert done["status"] == "failed" and "line 1: it returned without awaiting `Write a`" in done["reason"]


@tool
def lookup(name: str):
    """Finds a row."""
    return {"name": name, "tags": [1]} if name else None


@pytest.mark.slow
def test_toolkits_are_listed_and_called(rig):
    policy = {"toolkits": ["kit", "mine"], "permissions": {"kit__env": "deny"}}
    rig.configure(workflow=policy, mcp_servers=KIT, python_tools={"mine": [f"{__name__}:lookup"]})
    calls = ["'kit__add', a=1, b=2", "'mine__lookup', name='x'", "'mine__lookup', name=''", "'kit__pid'"]
    calls += ["'kit__fail'", "'kit__env'", "'kit__none'"]
    source = catching(*calls)
    total, row, nothing, pid, *errors = rig.run(source)["result"]
    assert (total, row, nothing) == ("3", {"name": "x", "tags": [1]}, None)
    assert [error.split()[:2] for error in errors] == [
        [f"kit__{n}", "failed:"] for n in ("fail", "env", "none")
    ]
    assert rig.run(source)["result"][3] == pid


@pytest.mark.parametrize(
    ("server", "permissions", "problem"),
    [(KIT["kit"], {"kit__pidd": "deny"}, "kit__pidd"), ({"command": "no-such-server"}, {}, "no-such-server")],
)
def test_a_toolkit_that_is_not_as_configured_stops_the_script(rig, server, permissions, problem):
    rig.configure(workflow={"toolkits": ["kit"], "permissions": permissions}, mcp_servers={"kit": server})
    assert problem in rig.run("return await tool('kit__pid')")["reason"] and not made(rig)


def test_an_image_goes_from_read_to_an_agent_also_after_an_edit(rig):
    write_config(llms={"default": rig.llm(vision=True)})
    put(".", {"a.png": picture()})
    for prompt in ("one", "two"):
        assert rig.run("return await agent([args, await tool('Read', path='a.png')])", args=prompt)["result"]
        assert len(rig.requests[-1].files) == 1 and prompt in rig.requests[-1].last_user
    forged = {"$file": {"name": "b.png", "media_type": "image/png", "size": 1, "hash": "0" * 16}}
    assert rig.run(f"await agent(['look', {forged}])")["status"] == "failed" and len(rig.requests) == 2


def test_searches_are_charged_and_one_that_was_cut_off_goes_on(rig):
    write_config(
        llms={"default": rig.llm("anthropic", model="claude-sonnet-5-5", search=True)},
        workflow={"tools": ["web"]},
    )
    found = say("Found it.").citing(("A page", "https://example.org/a"))
    rig.respond = lambda request: found.after(rig.release) if "slow" in request.last_user else found
    source = "return await parallel([tool('WebSearch', query=word) for word in ('slow', 'quick')])"
    with rig.started(source) as rt:
        until_done(rt, 1)
        rig.wait_for(lambda: len(rig.requests) == 2)
    rig.release.set()
    for _ in range(2):
        done = rig.run(source)
        assert ["example.org/a" in text for text in done["result"]] == [True, True]
    assert len(rig.requests) == 3 and done["cost_usd"] > 0


def test_an_agents_script_has_what_the_agent_holds(sessions):  # noqa: F811
    rt = sessions.open({"tools": ["workflow", "Read", "Write"], "permissions": {"Write": "allow"}})
    script = catching("'Write', path='a', content='x'", "'Read', path='a'", "'Glob', pattern='*'")
    _, text, denied = json.loads(do(rt, ("RunWorkflow", {"script": script}))[0])["result"]
    assert text == "x" and denied.startswith("Glob failed")


@pytest.mark.slow
def test_the_template_answers_from_ten_windows_and_repeats_only_a_changed_piece():
    def respond(request):
        found = [line for line in request.last_user.splitlines() if line.startswith("The code is")]
        return "\n".join(
            [*found, "The code is made up."] if "exact sentences" in request.last_user else found
        )

    lines = [f"Entry {n} says nothing of note." for n in range(3000)]
    put(".", {"w.py": templates()["big_document.py"]})
    args = json.dumps({"path": "big.txt", "question": "What is the code?", "piece_chars": 3000})
    with ModelServer(respond, context_window=2000) as server:
        write_config(llms={"default": server.llm(max_tokens=100)}, runtime={"durability": "os"})
        for code, most in (("1234", 50), ("5678", 3)):
            put(".", {"big.txt": "\n".join([*lines[:1234], f"The code is {code}.", *lines[1234:]])})
            server.requests.clear()
            done = report("workflow", "run", "w.py", "--session", "s", "--args", args)["result"]
            assert done["answer"] == done["evidence"] == f"The code is {code}."
            assert 2 <= len(server.requests) <= most and not server.rejected


def test_a_result_that_would_be_cut_fails_and_says_that_it_ran(writing):
    done = writing.run(catching("'Bash', command='seq 1500000; touch ran'", "'Bash', command='seq 3'"))
    assert "It ran, but" in done["result"][0] and "to a file" in done["result"][0]
    assert done["result"][1] == "1\n2\n3\n" and Path("ran").exists()


def test_a_toolkit_s_text_that_would_be_cut_fails(rig):
    put(".", {"kit.py": "def long() -> str:\n    'Long.'\n    return 'x' * 9_000_000\n"})
    rig.configure(python_tools={"kit": ["kit:long"]}, workflow={"toolkits": ["kit"]})
    assert "It ran, but its result would be incomplete" in rig.run(catching("'kit__long'"))["result"][0]


@pytest.mark.slow
def test_a_page_is_fetched_whole_or_not_at_all(rig):
    rig.configure(workflow={"tools": ["WebFetch"], "permissions": {"Network(127.0.0.1)": "allow"}})
    with Site() as site:
        site.pages["/long"] = (200, {}, b"word\n" * 400_000)
        site.pages["/huge"] = (200, {}, b"word\n" * 1_100_000)
        page = site.serving(f"<p>{'The story. ' * 10}</p><aside>Aside.</aside>".encode(), "text/html")
        urls = [site.redirecting("/moved", "/long"), site.url("/huge"), page]
        source = "a, b, c = [await caught('WebFetch', url=url) for url in args]\n"
        done = rig.run(f"{CAUGHT}{source}return [a == 'word\\n' * 400_000, b, c]", args=urls)
    is_whole, huge, page = done["result"]
    assert is_whole and "incomplete: the page is over 5 MiB" in huge and page.endswith("Aside.")


@pytest.mark.slow
def test_grep_searches_pdfs_and_fails_on_one_that_it_cannot(rig):
    put(".", {"a.pdf": document("One", "A needle"), "scan.pdf": scan(2), "cut.pdf": document("needle")[:99]})
    calls = (f"'Grep', pattern='needle', glob='{name}.pdf'" for name in ("a", "scan", "cut"))
    found, scanned, cut = rig.run(catching(*calls))["result"]
    assert [(one["path"], one["line"], one["text"].strip()) for one in found] == [("a.pdf", 2, "A needle")]
    assert "Skipped scan.pdf at page 1, 2" in scanned and "cut short" in cut


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("s.py", "i = await tool('Read', path='a.png')\nawait agent(f'Describe {i}')"),
        ("s.js", "const i = await tool('Read', {path: 'a.png'});\nawait agent(`Describe ${i}`)"),
    ],
)
def test_a_file_that_became_text_is_refused(rig, name, source):
    put(".", {"a.png": picture()})
    done = rig.run(source, name=name)
    assert done["status"] == "failed" and not rig.requests
    assert "line 2: a.png was turned into text" in done["reason"] and "agent([" in done["reason"]


def test_text_that_only_looks_like_a_file_is_sent(rig):
    put(".", {"a.png": picture(), "doc.txt": json.dumps({"$file": {"name": "a.png", "hash": "0" * 64}})})
    done = rig.run("await tool('Read', path='a.png')\nawait agent(await tool('Read', path='doc.txt'))")
    assert done["status"] == "done" and len(rig.requests) == 1


def test_what_a_killed_write_left_is_never_found_and_is_cleared(writing):
    dead = ".conjure-0123456789abcdef"
    put(".", {f"d/{dead}": "needle", "d/.conjure-partial-x/results": "needle", "d/.conjure-notes": "needle"})
    folder = os.open("d", os.O_RDONLY)
    live, descriptor = new_draft(folder)
    os.write(descriptor, b"needle")
    calls = "'Glob', pattern='d/**'", "'Grep', pattern='needle', path='d'", "'Write', path='d/a', content='a'"
    listed, found, _ = writing.run(catching(*calls))["result"]
    os.close(descriptor)
    os.close(folder)
    assert listed == [one["path"] for one in found] == ["d/.conjure-notes"]
    assert not Path("d", dead).exists() and Path("d", live).exists()


@pytest.mark.slow
def test_an_edited_skill_outdates_the_calls_that_loaded_it(rig):
    def save(name, body):
        put(".", {f"skills/{name}/SKILL.md": f"---\nname: {name}\ndescription: A rubric\n---\n{body}"})

    save("a", "A1"), save("b", "B1")
    rig.configure(skills=["skills"])
    rig.respond = lambda r: r.messages[-1].text if r.steps else call("LoadSkill", name=r.last_user[-1])
    source = "return [await agent('a'), await agent('b'), await tool('LoadSkill', name='a')]"
    assert rig.run(source)["result"] == ["A1", "B1", "A1"]
    save("a", "A2")
    for _ in range(2):
        assert rig.run(source)["result"] == ["A2", "B1", "A2"] and len(rig.requests) == 6


def test_a_scan_is_read_as_a_file_that_an_agent_can_be_shown(rig):
    put(".", {"a.pdf": scan(2)})
    assert rig.run("return (await tool('Read', path='a.pdf'))['$file']['name']")["result"] == "a.pdf"
