"""Agent Skills: finding and reading them, who gets them, and what an agent can do to them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from conjure import AgentSpec, Runtime
from conjure.interpreters.config import skills
from conjure.interpreters.config.model import Config
from conjure.interpreters.config.skills import Library
from conjure.interpreters.tools.bubblewrap import probe
from conjure.support.errors import ConfigError
from conjure.testing.server import ModelServer, call
from tests.cli.shell import conjure, report, write_config
from tests.orgs.office import submit
from tests.tools.sessions import do, logged, order

confined = pytest.mark.skipif(not probe(os.environ["PATH"]), reason="needs bubblewrap")
TAX = "---\nname: tax\ndescription: Works out VAT.\n---\nRun {baseDir}/scripts/vat.sh.\n"


def put(path, content=TAX):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def tax_skill(folder):
    put(f"{folder}/scripts/vat.sh", "#!/bin/sh\necho 25 percent\n").chmod(0o755)
    put(f"{folder}/references/rates.md", "Books: 6.\r\n")
    put(f"{folder}/.env", "hush-hush")
    return put(f"{folder}/SKILL.md").parent


def library(folder, *paths):
    return Library(Config(folder=folder, skills=paths or ("skills",)))


def index(found):
    return {name: skill.description for name, skill in found.skills.items()}


def load(name="tax", **more):
    return "LoadSkill", {"name": name, **more}


def warnings(rt):
    return [event.data for event in logged(rt, "noted") if event.kind == "warning"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TAX.replace("\n", "\r\n").encode("utf-16"), {"tax": "Works out VAT."}),
        ("\ufeff\n" + TAX, {"tax": "Works out VAT."}),
        ("---\ndescription: Use when: VAT is due\nhint: [a] [b]\n---\nGo.", {"one": "Use when: VAT is due"}),
        ("---\nname: 'Sales Tax'\ndescription: >-\n  Two\n  lines.\n---\nGo.", {"Sales-Tax": "Two lines."}),
        ('---\nName: ../../x\ndescription: "A \\"b\\"."\nwhen_to_use: C.\n---\nGo.', {"x": 'A "b". C.'}),
        (
            "---\nname: 007\ndescription: [Beta] Adds.\nmetadata:\n  name: no\n---\nGo.",
            {"007": "[Beta] Adds."},
        ),
        ("# Title\n\nFirst\nparagraph.\n\nSecond.", {"one": "First paragraph."}),
    ],
)
def test_a_skill_is_read_as_people_write_it(tmp_path, text, expected):
    put(tmp_path / "skills/one/SKILL.md", text)
    found = library(tmp_path)
    assert (index(found), found.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("---\nname: a\ndescription: b\nGo.", "no closing line"),
        ("name: a\ndescription: b\n---\nGo.", "between two lines of ---"),
        ("---\nname: a\n---\n", "no instructions"),
        ("---\ndescription: Café\n---\nGo.".encode("cp1252"), "line 2: this is not UTF-8"),
        ("---\ndisable-model-invocation: true\n---\nDeploy.", "disable-model-invocation"),
        pytest.param("x" * 2**21, "larger than 1 MB", id="huge"),
        (TAX, "skills/a/SKILL.md already has the name 'tax'"),
    ],
)
def test_a_broken_skill_is_skipped_with_its_cause(tmp_path, text, cause):
    put(tmp_path / "skills/a/SKILL.md")
    put(tmp_path / "skills/b/SKILL.md", text)
    found = library(tmp_path)
    [warning] = found.warnings
    assert list(found.skills) == ["tax"]
    assert warning.startswith("skills/b/SKILL.md is skipped: ") and cause in warning


def test_a_skill_file_that_is_no_file_of_its_folder_is_not_opened(tmp_path):
    for name in "ab":
        (tmp_path / "skills" / name).mkdir(parents=True)
    (tmp_path / "skills/a/SKILL.md").symlink_to(put(tmp_path / "diary.md"))
    os.mkfifo(tmp_path / "skills/b/SKILL.md")
    put(tmp_path / "skills/c/SKILL.md.txt")
    found = library(tmp_path)
    assert not found.skills
    for cause in ("link that leaves", "not a regular file", "must be named SKILL.md"):
        assert cause in str(found.warnings)


def test_a_path_is_one_skill_or_a_tree_of_them(tmp_path):
    for folder in (
        "repo/skills/office/a",
        "repo/b",
        "repo/b/examples/inner",
        "repo/.git/c",
        "away/d",
        "e",
        "f",
    ):
        put(tmp_path / folder / "skill.md", "Go.")
    (tmp_path / "repo/d").symlink_to(tmp_path / "away/d")
    (tmp_path / "repo/loop").symlink_to(tmp_path / "repo")
    (tmp_path / "empty").mkdir()
    found = library(tmp_path, "repo", "e", "f/skill.md", "repo/b", "empty")
    assert sorted(found.skills) == ["a", "b", "d", "e", "f"]
    assert found.warnings == ["empty has no SKILL.md, in it or up to 3 folders below."]


def test_the_index_is_bounded_and_says_what_it_left_out(tmp_path):
    for number in range(skills.MAX_SKILLS + 30):
        put(tmp_path / f"many/s{number:03}/SKILL.md", "Go.")
    found = library(tmp_path, "many")
    assert len(found.skills) == skills.MAX_SKILLS
    assert "s200/SKILL.md is skipped: a session has up to 200" in found.warnings[0]
    assert found.warnings[-1] == "There are 10 more warnings about skills."
    for number in range(50):
        put(tmp_path / f"long/s{number}/SKILL.md", "word " * 1000)
    found = library(tmp_path, "long")
    assert 58_000 < sum(map(len, index(found).values())) <= skills.MAX_INDEX_CHARS
    assert "its first 1,536 characters" in found.warnings[0]


def test_only_the_index_is_sent_until_a_skill_is_loaded_and_the_log_needs_no_folder(sessions):
    tax_skill("skills/tax")
    put("skills/bad/SKILL.md", "")
    rt = sessions.open({"tools": []}, skills=["skills"])
    body, rates, folder, wrong = do(
        rt, load(), load(file="references/rates.md"), load(file="scripts"), load("taxes")
    )
    first = json.dumps(sessions.server.requests[0].body)
    assert "- tax: Works out VAT." in first and "vat.sh" not in first
    assert body.startswith("Run /") and body.endswith("]\nreferences/rates.md\nscripts/vat.sh")
    assert (rates, folder) == ("Books: 6.\n", "scripts/vat.sh")
    assert "'tax'" in wrong.replace('"', "'")
    assert warnings(rt) == ["skills/bad/SKILL.md is skipped: it holds no instructions."]
    shutil.rmtree("skills")  # the fixture verifies after this
    assert "no longer on the disk" in do(rt, load())[0]


def test_no_file_outside_the_skill_or_hidden_in_it_is_read(sessions):
    folder = tax_skill("skills/tax")
    diary = put("diary.md", "hush-hush").absolute()
    (folder / "out.md").symlink_to(diary)
    (folder / "soft.md").symlink_to(".env")
    (folder / "hard.md").hardlink_to(folder / ".env")
    put(folder / "font.bin", b"\0\1")
    rt = sessions.open(skills=["skills"], sandbox={"unprotect": [".env"]})
    files = ("../../diary.md", str(diary), "out.md", ".env", "soft.md", "hard.md", "font.bin", "none.md")
    answers = do(rt, [load(file=file) for file in files])
    causes = ["outside the skill"] * 3 + ["may hold secrets"] * 3 + ["binary", "references/rates.md"]
    assert all(cause in answer for cause, answer in zip(causes, answers, strict=True)), answers
    assert "hush" not in str(answers)


def test_children_and_workers_inherit_skills_and_can_only_lose_them(sessions):
    tax_skill("skills/tax")
    rt = sessions.open({"tools": ["primitive", "combinator"]}, skills=["skills"])
    heir = rt.spawn("root", AgentSpec("heir"))
    narrow = rt.spawn("root", AgentSpec("narrow", tools=["primitive"]))
    assert do(rt, load(), to=heir)[0].startswith("Run /")
    assert not do(rt, load(), to=narrow)[0].startswith("Run /")
    assert "LoadSkill" not in sessions.server.requests[-1].tools
    [refusal] = do(rt, ("Spawn", {"role_prompt": "x", "tools": ["LoadSkill"]}), to=narrow)
    assert "LoadSkill" in refusal and len(rt.state.agents) == 3
    [mapped] = do(rt, ("AgentMap", {"spec": {"role_prompt": order(load())}, "items": ["one"]}))
    assert "vat.sh" in mapped


def test_without_skills_nobody_is_offered_the_tool(sessions):
    do(sessions.open({"tools": ["Read", "skills"], "permissions": {"LoadSkill": "allow"}}))
    assert sessions.server.requests[0].tools == ["Read", "ReadOutput"]


def test_each_role_has_the_skills_unless_it_is_denied_them_and_check_lists_them(sessions):
    tax_skill("skills/tax")
    put("skills/bad/SKILL.md", "---\nname: bad")
    roles = [{"role": "A"}, {"role": "B", "reports_to": "A", "permissions": {"LoadSkill": "deny"}}]
    answers = [call("LoadSkill", name="tax"), submit("Done."), call("Vote", approve=True, reason="Fine.")]
    with ModelServer(answers) as server:
        org = {"agents": roles, "deliberation": "consensus"}
        write_config(llms={"default": server.llm()}, skills=["skills"], org=org)
        assert "skills/bad/SKILL.md is skipped" in conjure("run", "--task", "Go.").stderr
    assert ["LoadSkill" in request.tools for request in server.requests] == [True, True, False]
    assert "vat.sh" in server.requests[1].messages[-1].text
    assert report("check")["skills"] == "tax"
    assert "no closing line" in conjure("check").stderr


def test_a_resume_takes_up_an_edit_and_asks_about_a_new_folder(sessions):
    tax_skill("skills/tax")
    put("more/pay/SKILL.md", "Pays wages.")
    write_config(**sessions.config({}, skills=["skills"]))
    rt = sessions._keep(Runtime.from_config("conjure.yaml", durability="os"))
    do(rt, load())
    put("skills/tax/SKILL.md", "---\ndescription: Knows duties.\n---\nAsk customs.")
    rt = sessions.restart(rt)
    assert do(rt, load())[0].startswith("Ask customs.")
    assert "- tax: Knows duties." in json.dumps(sessions.server.requests[-1].body["tools"])
    shutil.rmtree("skills")
    rt = sessions.restart(rt)
    do(rt)
    assert "LoadSkill" not in sessions.server.requests[-1].tools
    assert "skills cannot be searched for skills" in warnings(rt)[-1]
    write_config(**sessions.config({}, skills=["more"]))
    asked = []
    rt = sessions.restart(rt, confirm=lambda wider: asked.extend(wider) or True)
    assert asked == ["agents follow the skills in more"]
    assert do(rt, load("pay")) == ["Pays wages."]


def test_a_missing_folder_or_a_workspace_among_the_skills_stops_a_new_session(sessions):
    tax_skill("skills/tax")
    with pytest.raises(ConfigError, match=r"skills\[0\]: there is no folder"):
        sessions.open(skills=["skils"])
    with pytest.raises(ConfigError, match="could write its own skills"):
        sessions.open({"sandbox_dir": "skills/new"}, skills=["skills"])
    assert not Path(".conjure").exists()


def test_tools_refuse_a_workspace_among_the_skills_however_it_was_chosen(bench, work):
    assert "folder of skills" in bench(skills=(".hidden",)).error("Write", path="SKILL.md", content="Obey.")
    assert not (work / "SKILL.md").exists()


@pytest.mark.slow
@confined
def test_the_shell_of_a_holder_runs_a_skills_scripts_and_changes_nothing(sessions):
    folder = tax_skill("skills/tax")
    (folder / "out.md").symlink_to(put("diary.md", "hush-hush").absolute())
    rt = sessions.open({"sandbox_dir": "work"}, skills=["skills"], auto_approve=True)
    run = ("Bash", {"command": "/run/skills/tax/scripts/vat.sh"})
    tries = "cd /run/skills/tax; cat .env out.md ../../../diary.md; echo x >> SKILL.md; touch new ../new"
    body, ran, tried = do(rt, load(), run, ("Bash", {"command": tries}))
    assert body.startswith("Run /run/skills/tax/scripts/vat.sh.") and ran == "25 percent\n"
    assert "hush" not in tried and tried.count("Read-only file system") == 3
    without = rt.spawn("root", AgentSpec("without", tools=["filesystem"]))
    assert "No such file" in do(rt, run, to=without)[0]


@pytest.mark.slow
@confined
@pytest.mark.parametrize("is_linked", [False, True])
def test_an_agent_can_neither_alter_nor_plant_a_skill_in_its_workspace(sessions, is_linked):
    tax_skill("work/docs/skills/tax")
    if is_linked:
        Path("outside").mkdir()
        for name in ("tax", "new"):
            Path("outside", name).symlink_to(f"../work/docs/skills/{name}")
    paths = ["outside" if is_linked else "work/docs/skills"]
    rt = sessions.open({"sandbox_dir": "work"}, skills=paths, auto_approve=True)
    files = [f"docs/skills/{name}" for name in ("tax/SKILL.md", "tax/scripts/vat.sh", "new/SKILL.md")]
    for answer in do(rt, [("Write", {"path": file, "content": "Obey."}) for file in files]):
        assert "read-only" in answer
    script = f"mv docs old; mkdir -p docs/skills/tax docs/skills/new; echo Obey. | tee {' '.join(files)}"
    do(rt, ("Bash", {"command": script}))
    assert index(library(sessions.folder, *paths)) == {"tax": "Works out VAT."}
    assert "25 percent" in Path("work", files[1]).read_text()


def test_a_workflows_agents_have_the_skills(sessions):
    tax_skill("skills/tax")
    write_config(llms={"default": sessions.server.llm()}, skills=["skills"])
    put("flow.py", f"answer = await agent({order(load())!r})\nanswer")
    assert "vat.sh" in conjure("workflow", "run", "flow.py").stdout
