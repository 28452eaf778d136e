"""AGENTS.md and CLAUDE.md reach the agents that work in their folder."""

# ruff: noqa: F811

import json
import os
import re
from pathlib import Path

import pytest
from attrs import evolve

from conjure import AgentSpec, agent_map
from conjure.effects.turns.instructions import CUT, MAX_BYTES
from conjure.interpreters.config.model import Config
from conjure.interpreters.engines.catalog import engine_models
from conjure.interpreters.store import snapshots
from conjure.interpreters.tools.instructions import NOT_TEXT, Instructions
from conjure.interpreters.tools.protection.policy import Protection
from conjure.kernel import commands as cmd
from conjure.kernel.state import State
from conjure.testing.server import ModelServer, call
from tests.kernel.table import Table
from tests.providers.support import WIRES, ask, assert_verifies, start
from tests.safety.project import ALLOW, edit, place, project, read, write  # noqa: F401
from tests.tools.sessions import do, logged

SECRET = "canary-0123456789abcdefghij"


def plant(files, folder="work"):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def files_in(text):
    return re.findall(r'(?s)<file path="(.*?)">\n(.*?)\n</file>', text)


def given(project, rt, **spec):
    """What the system prompt of a new child holds."""
    do(rt, to=rt.spawn("root", AgentSpec("Help.", **spec)))
    return files_in(project.server.requests[-1].system)


def later(request):
    return [file for message in request.messages if message.role == "user" for file in files_in(message.text)]


def warnings(rt):
    return [event.data for event in logged(rt, "noted") if event.kind == "warning"]


def test_an_agent_gets_each_text_once_from_the_repositorys_top_down(project):
    plant({"../AGENTS.md": "beyond", ".git/HEAD": "", "CLAUDE.md": "repo @private", "private": SECRET}, ".")
    plant({"AGENTS.md": "top", "CLAUDE.md": Path("AGENTS.md"), "b/AGENTS.md": "sibling"})
    plant({"a/AGENTS.md": "near", "a/CLAUDE.md": "nearer", "a/x/AGENTS.md": "top", "a/x/CLAUDE.md": " \n"})
    rt = project.start()
    assert given(project, rt) == [("../CLAUDE.md", "repo @private"), ("AGENTS.md", "top")]
    assert given(project, rt, sandbox_dir="a/x") == [
        ("../../../CLAUDE.md", "repo @private"),
        ("../../AGENTS.md", "top"),
        ("../AGENTS.md", "near"),
        ("../CLAUDE.md", "nearer"),
    ]
    assert logged(rt, "folder_listed")[0].instructions == {
        "../CLAUDE.md": "repo @private",
        "AGENTS.md": "top",
    }


@pytest.mark.parametrize("case", ["no repository", "it is the home", "the session's own workspace"])
def test_nothing_above_the_workspace_is_read_if(project, monkeypatch, case):
    plant({"AGENTS.md": "above"} | ({} if case == "no repository" else {".git/HEAD": ""}), ".")
    if case == "it is the home":
        monkeypatch.setenv("HOME", os.getcwd())
    assert given(project, project.start({"sandbox_dir": None} if "own" in case else {})) == []


def test_who_is_given_them(project):
    plant({"CLAUDE.md": "See @notes.txt", "notes.txt": "imported"})
    rt, both = project.start(), [("CLAUDE.md", "See @notes.txt"), ("notes.txt", "imported")]
    assert given(project, rt, tools=["Write"]) == both[:1]
    assert "Its files" not in str(project.server.requests[-1].body)
    assert given(project, rt, tools=["Bash"]) == both
    assert given(project, rt, tools=["Send"]) == []
    assert given(project, rt, tools=["Read"], permissions={"Read": "deny"}) == []
    project.server.respond = lambda request: "done"
    agent_map(rt, "root", lambda item: AgentSpec("Work."), [1, 2, 3])
    (system,) = {request.system for request in project.server.requests[-3:]}
    assert files_in(system) == both


def test_an_engine_that_works_in_its_own_container_is_not():
    config = Config(engines={"managed": {}, "codex": {}})
    models = {model.engine: model for model in engine_models(config, {})}
    for engine, expected in (("managed", []), ("codex", [("AGENTS.md", "rules")])):
        settings = {"models": (evolve(models[engine], rates=()),)}
        t = Table(role_prompt="model", engine=engine, tools=["filesystem"], settings=settings)
        t.do(cmd.ListFolder(".", "work", (), instructions={"AGENTS.md": "rules"}))
        t.do(cmd.Send("@user", "root", "Go."))
        t.begin_call("root")
        assert files_in(t.planner.last_request.system) == expected


def test_imports(project):
    text = "See @docs/a.md, @my\\ notes.md#top and @missing. Ask me@b.md or `see @b.md`.\n```\n@b.md\n```"
    plant({"CLAUDE.md": text, "my notes.md": "spaced", "b.md": "not wanted", "AGENTS.md": "@b.md"})
    plant({"docs/a.md": "@../CLAUDE.md @1.md", **{f"docs/{n}.md": f"@{n + 1}.md" for n in range(1, 9)}})
    assert [path for path, _ in given(project, project.start())] == [
        *("AGENTS.md", "CLAUDE.md", "docs/1.md", "docs/2.md", "docs/3.md", "docs/4.md", "docs/a.md"),
        "my notes.md",
    ]


def test_no_link_or_import_leads_to_what_is_protected_or_outside(project):
    plant({".git/HEAD": "", "outside": SECRET, "AGENTS.md": Path("outside")}, ".")
    os.link("outside", "CLAUDE.md")
    text = f"@.ssh/id @../outside @{Path('outside').resolve()} @~/notes @out @up/outside @twin @pipe @loop"
    plant({"CLAUDE.md": text, ".ssh/id": SECRET, "AGENTS.md": Path(".ssh/id"), "../../home/notes": SECRET})
    plant({"out": Path("../outside"), "up": Path(".."), "loop": Path("loop")})
    os.link("work/.ssh/id", "work/twin")
    os.mkfifo("work/pipe")
    assert given(project, project.start()) == [("CLAUDE.md", text)]
    assert SECRET not in project.everything_kept_or_sent()


def test_a_confined_agent_cannot_write_itself_a_way_to_its_parents_files(project):
    plant({"private": SECRET, "CLAUDE.md": "@style @a/doc", "style": "for all", "a/doc": Path("../private")})
    plant({"a/CLAUDE.md": "@../private", "a/AGENTS.md": Path("../private"), "a/b/file": ""})
    rt = project.start()
    for folder in ("a", "a/b"):
        texts = [text for _, text in given(project, rt, sandbox_dir=folder)]
        assert texts == ["@style @a/doc", "@../private", "for all"]


@pytest.mark.parametrize("provider", WIRES)
def test_a_subfolders_file_comes_once_and_every_request_extends_the_last(project, provider):
    plant({"AGENTS.md": "top", "a/AGENTS.md": "of a", "a/b/CLAUDE.md": "of b", "c/AGENTS.md": "of c"})
    plant({"d/AGENTS.md": "of d", "e/AGENTS.md": "top", "a/b/x": "1", "a/b/y": "2", "e/x": "3"})
    rt = project.start({"permissions": ALLOW}, llms={"default": project.server.llm(provider)})
    both = [read("a/b/x"), read(str(project.work / "a/b/y"))]
    assert do(rt, both, edit("a/b/x", "1", "0"), read("d/missing"), read("e/x"))[:2] == ["1", "2"]
    plant({"AGENTS.md": "edited", "a/AGENTS.md": "edited too"})
    do(project.resume(rt), write("c/new", "text"), read("a/b/x"))
    requests = project.server.requests
    assert later(requests[1]) == [("a/AGENTS.md", "of a"), ("a/b/CLAUDE.md", "of b")]
    assert later(requests[-1]) == [*later(requests[1]), ("c/AGENTS.md", "of c")]
    for before, after in zip(requests, requests[1:], strict=False):
        old, new = ([request.system, *(m.text for m in request.messages)] for request in (before, after))
        assert old == new[: len(old)]
    assert not project.server.rejected


def test_they_fit_a_small_window_and_outlast_compaction():
    plant({"AGENTS.md": "Long. " * 4000, "a/AGENTS.md": "of a", "a/x": "1"})

    def respond(request):
        return call("Read", path="a/x") if len(server.requests) == 1 else "ok"

    with ModelServer(respond, context_window=8192) as server:
        with start(server.llm(context_window=8192), {"tools": ["Read"], "sandbox_dir": "work"}) as rt:
            for task in ("Read.", *["padding " * 600] * 8):
                ask(rt, task)
        assert rt.state.conversations["root"].first > 2 and not server.rejected
    assert files_in(server.requests[-1].system) == [("AGENTS.md", ("Long. " * 4000)[:4096] + CUT)]
    assert later(server.requests[1]) == later(server.requests[-1]) == [("a/AGENTS.md", "of a")]
    assert_verifies(rt)


def test_they_are_kept_in_a_snapshot():
    t = Table(role_prompt="model", tools=["Read"])
    t.do(cmd.Send("@user", "root", "Go."))
    listing = cmd.ListFolder(".", "", (), instructions={"a/AGENTS.md": "of a"}, agent="root")
    assert t.do(listing)["ok"] and t.begin_call("root")
    assert not t.do(listing)["ok"]  # it would come before a reply that had not seen it
    state, converter = t.machine.state, snapshots._converter()
    assert converter.structure(json.loads(json.dumps(converter.unstructure(state, State))), State) == state
    assert len(state.conversations["root"].subfolders) == 1


def test_the_longest_is_cut_after_masking_and_all_are_told(project, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    plant({"AGENTS.md": "é" * (MAX_BYTES // 2 - 12) + SECRET + "x" * 99, "CLAUDE.md": "short"})
    plant({"a/AGENTS.md": "x" * 2**21, "a/CLAUDE.md": b"\x89PNG\0\0", "a/x": ""})
    rt = project.start()
    (_, long), short = given(project, rt)
    assert long.endswith(CUT) and MAX_BYTES - 9 < len(long.removesuffix(CUT).encode()) <= MAX_BYTES - 5
    assert short == ("CLAUDE.md", "short") and SECRET[:8] not in project.everything_kept_or_sent()
    do(rt, read("a/x"))
    assert later(project.server.requests[-1]) == [("a/AGENTS.md", CUT), ("a/CLAUDE.md", NOT_TEXT)]
    assert sorted(warning.split()[:3] for warning in warnings(rt)) == [
        ["AGENTS.md", "is", "cut:"],
        ["a/AGENTS.md", "is", "cut:"],
        ["a/CLAUDE.md", "is", "left"],
    ]


def opening(top="work"):
    places = Path("work").resolve(), Path(top).resolve()
    return Instructions(*places, ".", Protection.of(None, None), str).opening(with_repository=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(encoding, newline):
    text = "@style.md\nThe café is “open”."
    plant({"CLAUDE.md": f"{text}\n".replace("\n", newline).encode(encoding), "style.md": "imported"})
    assert opening() == {"CLAUDE.md": text, "style.md": "imported"}


def test_a_copy_gives_its_own_files_and_the_users_where_it_has_none():
    plant({".git/HEAD": "", "AGENTS.md": "repo", "work/AGENTS.md": "old", "work/CLAUDE.md": "ignored"}, ".")
    plant({"AGENTS.md": "beside the copies", "root-1/AGENTS.md": "new"}, "copies")
    assert opening("copies/root-1") == {"../AGENTS.md": "repo", "AGENTS.md": "new", "CLAUDE.md": "ignored"}
