"""Scripts as Claude Code writes them, through the command line."""

import json
import os
from pathlib import Path

import pytest

from conjure.effects.programs.workflow_requests import Script
from conjure.interpreters.config.claude_code import saved_for
from conjure.testing.server import ModelServer
from tests.cli.shell import conjure, report, write_config
from tests.files.support import put
from tests.tools.sessions import obey, order

META = "// export const meta\nexport const meta = {name: 'w', description: 'd', phases: [{title: 'A'}]}\n"
SAVED = {
    ".claude/workflows/file.js": "export const meta = {\n  name: 'kid', description: 'd' }\n"
    "return [args ?? 'none']",
    "elsewhere/far.mjs": "export const meta = {name: 'far', description: 'd'}\nreturn await agent('far')",
}
# test_real_clis.py runs this on Claude Code itself, and expects the same.
WAYS = """export const meta = {name: 'ways', description: 'How the API behaves at its edges'}
const bug = () => { throw new Error('a bug') }
return {
  args: typeof args,
  afterNull: await pipeline([1], () => null, () => 'reached'),
  afterNothing: await pipeline([1], () => {}, () => 'reached'),
  ofNull: await pipeline([null], () => 'reached'),
  stageThrew: await pipeline([1, 2], (n) => (n === 1 ? bug() : n), (n, item, index) => [n, item, index]),
  taskThrew: await parallel([bug, async () => bug(), () => 1]),
  budget: [budget.total, budget.remaining() > 50000, typeof budget.spent()],
  options: await agent('hi', {label: 5, phase: '', model: 'inherit', agentType: 'general-purpose', odd: 1}),
  byName: await workflow('kid', {n: 2}),
  byPath: await workflow({scriptPath: '.claude/workflows/file.js'}),
  far: await workflow({scriptPath: 'elsewhere/far.mjs'}),
  missing: await workflow('nowhere').catch(() => 'threw'),
  notJson: [NaN, new Set([1])],
}"""
EXPECTED = {
    "args": "undefined",
    "afterNull": [None],
    "afterNothing": ["reached"],
    "ofNull": [None],
    "stageThrew": [None, [2, 2, 1]],
    "taskThrew": [None, None, 1],
    "budget": [None, True, "number"],
    "options": "ok",
    "byName": [{"n": 2}],
    "byPath": ["none"],
    "far": "ok",
    "missing": "threw",
    "notJson": [None, {}],
}


@pytest.fixture
def server(place):
    with ModelServer() as server:
        write_config(llms={"default": server.llm()})
        yield server
    if Path(".conjure").exists():
        conjure("replay", "s", "--verify")


def run(source, code=0):
    """The report, and the warnings."""
    put(".", {".claude/workflows/w.js": source})
    ran = conjure("workflow", "run", ".claude/workflows/w.js", "--session", "s", code=code)
    warnings = [line for line in ran.stderr.splitlines() if line.startswith("Warning")]
    return report("workflow", "result", "s", code=code), warnings


def once(warnings, *words):
    return [sum(word in line for line in warnings) for word in words] == [1] * len(words)


@pytest.mark.slow
def test_the_api_behaves_as_it_does_there_and_nothing_is_lost_silently(server):
    put(".", SAVED)
    done, warnings = run(WAYS)
    assert done["result"] == EXPECTED
    assert "3 of its tasks threw, and gave null. The first: line 2: Error: a bug" in done["reason"]
    assert once(
        warnings, "option odd", "`budget` counts tokens", "NaN", "a Set", "hold only Glob, Grep, Read"
    )
    conjure("workflow", "check", ".claude/workflows/w.js")


@pytest.mark.slow
def test_a_run_in_which_every_task_threw_has_failed(server):
    done, _ = run(META + "return await parallel([() => agnet('a')])", code=1)
    assert "line 3: ReferenceError: agnet" in done["reason"]


@pytest.mark.slow
def test_an_error_in_a_saved_workflow_names_both_places(server):
    put(".", {".claude/workflows/kid.js": META.replace("'w'", "'kid'") + "await agent('a')\nnull.x"})
    reason = run(META + "await workflow('kid')", code=1)[0]["reason"]
    assert "w.js, line 3" in reason and "kid.js, line 4" in reason


CALLS = META + (
    "for (const model of ['sonnet', 'haiku', 'opus', 'inherit', 'sonnet', 'claude-haiku-4-5'])\n"
    "  await agent(model, {model, effort: 'low', stallMs: 1})\n"
    "return budget.spent()"
)


@pytest.mark.slow
def test_an_alias_takes_the_newest_of_its_family(server):
    names = {
        "default": "claude-opus-5-5",
        "a": "claude-sonnet-4-6",
        "b": "claude-sonnet-5-5",
        "c": "claude-haiku-4-5",
    }
    write_config(llms={llm: server.llm("anthropic", model=model) for llm, model in names.items()})
    done, warnings = run(CALLS)
    sent = [(one.model, one.body.get("output_config", {}).get("effort")) for one in server.requests]
    sonnet, haiku, opus = (names["b"], "low"), (names["c"], None), (names["default"], "low")
    assert sent == [sonnet, haiku, opus, opus, sonnet, haiku]
    assert once(warnings, "stallMs", "does not take effort") and not any("No " in one for one in warnings)
    assert done["result"] == server.usage.output


@pytest.mark.slow
def test_with_another_vendor_it_runs_on_the_default_and_says_so(server):
    write_config(llms={"default": server.llm("openai", model="gpt-4.1")})
    _, warnings = run(CALLS)
    assert [one.model for one in server.requests] == ["gpt-4.1"] * 6
    assert once(warnings, "No sonnet model", "No haiku model", "No opus model", "effort: low")


CRITIC = """---
name: critic
description: Use it when: a change needs review. Example: "look at this"
tools: Read, Bash(git diff:*), Write
effort: high
memory: project
---
You find fault.
"""


@pytest.mark.slow
@pytest.mark.parametrize("saved", [CRITIC, "\ufeff" + CRITIC.replace("\n", "\r\n")])
def test_an_agent_type_gives_its_prompt_and_only_narrows_the_tools(server, saved):
    write_config(llms={"default": server.llm()}, workflow={"tools": ["Read", "Grep", "Write", "Edit"]})
    put(".", {".claude/agents/team/x.md": saved.encode(), ".claude/agents/README.md": "Notes."})
    put(Path.home(), {".claude/agents/unrelated.md": CRITIC.replace("critic", "private")})
    kinds = (
        "[{agentType: 'critic'}, {agentType: 'Explore'}, {agentType: 'nobody'}, {disallowedTools: ['Grep']}]"
    )
    source = META + f"for (const options of {kinds}) await agent('a', options)"
    _, warnings = run(source)
    assert [set(one.tools) - {"ReadOutput"} for one in server.requests] == [
        *({"Read", "Write"}, {"Read", "Grep"}),
        *({"Read", "Grep", "Write", "Edit"}, {"Read", "Write", "Edit"}),
    ]
    critic = server.requests[0]
    assert "You find fault." in critic.system and critic.body["reasoning_effort"] == "high"
    assert once(warnings, "names Bash", "field memory", "agentType nobody")
    assert "private" not in Path(".conjure/store/sessions/s/journal.jsonl").read_text()
    put(".", {".claude/agents/team/x.md": CRITIC.replace("find fault", "are kind")})
    run(source)
    assert len(server.requests) == 5 and "You are kind." in server.requests[4].system


@pytest.mark.parametrize(
    ("header", "tools"),
    [
        ("tools: Read, Grep  # not Write", ["Grep", "Read"]),
        ("tools:\n  - Read\n# - Write\n- 'Grep'", ["Grep", "Read"]),
        ('"tools" : ["Read"]', ["Read"]),
        ("  name: a\n  tools: Read", ["Read"]),
        ("tools: []", []),
        ("tools: ['*']", None),
        ("tools:", None),
    ],
)
def test_an_agents_tools_are_read_however_they_are_written(header, tools):
    put(".", {".claude/agents/a.md": f"---\n{header}\n---\nWork.", ".claude/agents/notes.md": "---\nNotes."})
    saved = saved_for(Script("agent('x', {agentType: 'a'})", "s.js", path="s.js"))
    assert saved["agents"].keys() == {"a"} and saved["agents"]["a"].get("tools") == tools


@pytest.mark.slow
def test_a_worktree_is_an_isolated_copy(server, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    write_config(
        llms={"default": server.llm()}, workflow={"tools": ["Write"], "permissions": {"Write": "allow"}}
    )
    server.respond = obey
    prompt = json.dumps(order(("Write", {"path": "new.txt", "content": "made apart\n"})))
    _, warnings = run(META + f"await agent({prompt}, {{isolation: 'worktree', label: 'apart'}})")
    assert not Path("new.txt").exists() and once(warnings, "conjure changes")
    assert "+made apart" in conjure("changes", "s", "apart").stdout


@pytest.mark.slow
def test_other_scripts_keep_their_errors(server):
    assert "no option 'odd'" in run("await agent('a', {odd: 1})", code=1)[0]["reason"]
    assert "a bug" in run("await parallel([() => { throw new Error('a bug') }])", code=1)[0]["reason"]
    assert "claude-opus-9" in run("await agent('a', {model: 'claude-opus-9'})", code=1)[0]["reason"]
