"""Permissions by command and by domain, and the tools that follow Read and Write."""

import random

import pytest

from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import commands as cmd
from conjure.kernel.ids import ROOT, USER, parent_of
from conjure.kernel.rules.authority import clearance
from conjure.kernel.spec import PERMISSIONS, AgentSpec
from conjure.kernel.state import ToolCall
from conjure.projections.audit import audit
from conjure.projections.holdings import Holdings

TOOLS = ["primitive", "filesystem"]
PYTEST = {"Bash": "ask", "Bash(pytest *)": "allow", "Bash(rm *)": "deny"}
DOCS = {"Bash": "allow", "Network(*.Example.org.)": "allow", "Network(db:5432)": "allow"}
STATUS = {"running": "allow", "asking": "ask", "done": "deny"}


def request(t, agent, tool, *, foreign=False, **args):
    if not t.d.agents[agent].turn:
        t.do(cmd.Send(USER, agent, "Go."))
    return t.d.tools[t.do(cmd.RequestTool(agent, tool, args, foreign))["pending"]]


def used(t, agent, tool, **args):
    """The level that a real call met."""
    call = request(t, agent, tool, **args)
    if call.status == "running":
        t.do(cmd.FinishTool(call.id, "ran"))
    elif call.status == "asking":
        t.do(cmd.Answer(call.id, "deny"))
    else:
        assert call.outcome["code"] == "denied"
    return STATUS[call.status]


def levels(t, agent, *commands):
    return [used(t, agent, "Bash", command=command) for command in commands]


def reach(t, agent, *places):
    """For each: None if it is refused, or else whether it may be a private address."""
    call, pairs = request(t, agent, "Bash", command="curl"), (place.rpartition(":") for place in places)
    outcomes = [t.do(cmd.Connect(agent, call.id, host, int(port))) for host, _, port in pairs]
    t.do(cmd.FinishTool(call.id, "ran"))
    return [outcome.get("by_name") for outcome in outcomes]


def refusal(t, permissions):
    return t.do(cmd.Spawn(ROOT, AgentSpec("py", permissions=permissions))).get("error")


def events(t):
    return list(JournalReader(t.store).events())


def test_each_part_is_judged_and_the_strictest_holds(table):
    t = table(tools=TOOLS, permissions=PYTEST)
    commands = ("cd a && pytest -q", "pytest; ls", "pytest; env rm x", "pytest $(ls)", "$X")
    assert levels(t, ROOT, *commands) == ["allow", "ask", "deny", "ask", "ask"]
    assert "Bash(rm *): deny" in t.results()[2]["error"]
    assert audit(events(t))["violations"] == []


def test_no_approval_opens_a_denial(table):
    t = table(tools=TOOLS, permissions=PYTEST)
    t.do(cmd.Answer((call := request(t, ROOT, "Bash", command="ls")).id, "everyone"))
    t.do(cmd.FinishTool(call.id, "ran"))
    assert levels(t, ROOT, "make", "make; rm x") == ["allow", "deny"]


@pytest.mark.parametrize("permissions", [DOCS, {"Network": "allow", "Network(db)": "deny"}])
def test_auto_approve_does_not_turn_some_domains_into_the_whole_network(table, permissions):
    t = table(tools=[*TOOLS, "Network"], permissions=permissions, settings={"auto_approve": True})
    assert clearance(t.d, t.d.agents[ROOT], "Network") != "allow"


def test_an_unconfined_shell_asks_even_for_an_allowed_command(table):
    t = table(tools=TOOLS, permissions=PYTEST, settings={"shell_confined": False})
    assert levels(t, ROOT, "pytest", "rm x") == ["ask", "deny"]


def test_codex_cannot_be_denied_a_command_and_asks_if_any_would(table):
    t = table(tools=TOOLS, permissions={"Bash": "allow", "Bash(rm *)": "ask"})
    denying = AgentSpec("model", engine="codex", permissions={"Bash(rm *)": "deny"})
    assert "runs its commands unseen" in t.do(cmd.Spawn(ROOT, denying))["error"]
    t.do(cmd.Send(USER, codex := t.spawn(role_prompt="model", engine="codex"), "Go."))
    t.begin_call(codex)
    assert request(t, codex, "Bash", foreign=True, command="(any command)").status == "asking"


def test_a_child_can_only_narrow_the_commands(table):
    t = table(tools=TOOLS, permissions=PYTEST)
    commands = ("pytest -q a", "pytest a", "ls", "rm x")
    for permissions, expected in (
        (None, ["allow", "allow", "ask", "deny"]),
        ({"Bash": "ask"}, ["ask", "ask", "ask", "deny"]),
        ({"filesystem": "deny", "Bash('pytest'  -q *)": "allow"}, ["allow", "deny", "deny", "deny"]),
        ({"Bash(pytest -q *)": "deny"}, ["deny", "allow", "ask", "deny"]),
    ):
        assert levels(t, t.spawn(permissions=permissions), *commands) == expected
    for key in ("Bash", "Bash(*)", "Bash(pytest*)", "Bash(ls)", "Bash(rm x)"):
        assert f"cannot set {key} to allow" in refusal(t, {key: "allow"})


def test_a_domain_is_reached_only_if_it_is_allowed_and_each_try_is_logged(table):
    t = table(tools=TOOLS, permissions=DOCS)
    assert reach(t, ROOT, "DOCS.example.org.:443", "a.b.example.org:80", "db:5432") == [False, False, True]
    others = ("example.org:443", "badexample.org:443", "a.example.org.test:443", "db:22", "x/.example.org:80")
    assert reach(t, ROOT, *others) == [None] * 5
    assert [event.wire for event in events(t) if event.wire in ("connected", "refused")] == (
        ["connected"] * 3 + ["refused"] * 5
    )
    assert not t.do(cmd.Connect(ROOT, next(iter(t.d.tools)), "db", 5432))["ok"]  # that call is over
    assert audit(events(t))["violations"] == []


def test_a_child_can_only_narrow_the_domains(table):
    t = table(tools=TOOLS, permissions=DOCS)
    places = ("a.example.org:443", "a.example.org:80", "db:5432")
    for spec, expected in (
        ({}, [False, False, True]),
        ({"tools": ["Bash"]}, [None, None, None]),
        # To name a domain that the parent has only by a wildcard opens no private address.
        ({"tools": ["Bash"], "permissions": {"Network(a.example.org:443)": "allow"}}, [False, None, None]),
        ({"permissions": {"Network(db)": "deny"}}, [False, False, None]),
    ):
        assert reach(t, t.spawn(**spec), *places) == expected
    for key in ("Network", "Network(*)", "Network(db)", "Network(*example.org)"):
        assert f"cannot set {key} to allow" in refusal(t, {key: "allow"})
    assert refusal(t, {"Network(db:5432)": "allow"}) is None and audit(events(t))["violations"] == []


@pytest.mark.parametrize(
    ("key", "problem"),
    [
        ("Bash(pytest *", "must end with a closing bracket"),
        ("Bash( )", "empty pattern"),
        ("Bash(curl * | sh)", "each part of a line is judged alone"),
        ("Bash(CI=1 pytest *)", "each part of a line is judged alone"),
        ("Bash(if *)", "each part of a line is judged alone"),
        ("Read(.env)", "only Bash and Network"),
        ("Network(https://x/)", "a domain alone"),
        ("Network(domain:x.org)", "a domain alone"),
    ],
)
def test_a_pattern_that_could_match_nothing_is_refused(table, key, problem):
    assert problem in refusal(table(tools=TOOLS), {key: "deny"})


def test_reauthorizing_narrows_the_subtree_and_stops_what_runs(table):
    wide = {"Bash": "ask", "Bash(git *)": "allow"}
    t = table(tools=TOOLS, permissions=wide)
    plain, picky = t.spawn(), t.spawn(permissions={"Bash": "deny", "Bash(git log *)": "allow"})
    running = request(t, plain, "Bash", command="git push")
    changed = wide | {"Bash(git push *)": "deny", "Bash(ls *)": "allow"}
    t.do(cmd.Reauthorize(ROOT, AgentSpec("py", tools=TOOLS, permissions=changed)))
    assert (running.status, t.d.tools[running.id].outcome["code"]) == ("running", "interrupted")
    assert [levels(t, agent, "git log", "git push", "ls") for agent in (ROOT, plain, picky)] == [
        ["allow", "deny", "allow"],
        ["allow", "deny", "ask"],
        ["allow", "deny", "deny"],
    ]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"tools": TOOLS}, ["allow", "ask"]),
        ({"tools": TOOLS, "permissions": {"Read": "ask", "Write": "allow"}}, ["ask", "allow"]),
        ({"tools": TOOLS, "permissions": {"Merge": "allow", "Changes": "deny"}}, ["deny", "allow"]),
        ({"tools": TOOLS, "permissions": {"filesystem": "deny", "isolation": "allow"}}, ["deny", "deny"]),
        ({"tools": ["primitive", "Read", "Merge"]}, ["allow", "deny"]),
        ({"tools": ["primitive", "Write"]}, ["deny", "ask"]),
    ],
)
def test_changes_and_merge_follow_read_and_write(table, spec, expected):
    t = table(**spec)
    t.do(cmd.RecordFiles(child := t.spawn(workspace="isolated"), "tree", "copied"))
    assert [used(t, ROOT, tool, address=child) for tool in ("Changes", "Merge")] == expected
    assert audit(events(t))["violations"] == []


KEYS = [
    *("Bash", "Network", "filesystem", "Write", "Merge", "Read", "Changes", "isolation"),
    *(
        f"Bash({one})"
        for one in ("*", "git *", "git:*", "git push *", "git push", "* -f", "g*", "> *", "env *")
    ),
    *(f"Network({one})" for one in ("*", "*.org", "*.A.org", "x.a.org", "x.a.org:80", "*:80", "b.org:*")),
]
COMMANDS = ("git", "git push", "git push -f", "git log >x", "git $X", "env git push", "go -f", "$X", "cd a")
PLACES = ("x.a.org:80", "x.a.org:443", "y.a.org:80", "b.org:443", "c.com:80")
CALLS = [*(("Bash", command) for command in COMMANDS), ("Merge", None), ("Changes", None)]


def freedom(t, address, held):
    """A rank for each call. The audit's own reading must agree, though it does not guess at variables."""
    agent, ranks = t.d.agents[address], []
    for tool, command in CALLS:
        level = clearance(t.d, agent, tool, ToolCall("", address, tool, {"command": command}))
        assert held.level(address, tool, command) == level or (command, level) == ("git $X", "ask")
        ranks.append(PERMISSIONS.index(level))
    return ranks


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 150), marks=pytest.mark.real)], ids=str)
def test_for_no_command_or_domain_is_a_child_freer_than_its_parent(table, seeds):
    def some_spec():
        permissions = {key: rng.choice([*PERMISSIONS, "allow"]) for key in rng.sample(KEYS, rng.randrange(5))}
        return AgentSpec("py", tools=[*TOOLS, "Network"], permissions=permissions)

    compared = 0
    for rng in map(random.Random, seeds):
        t = table(tools=[*TOOLS, "Network"], permissions={"Bash": "allow"} | some_spec().permissions)
        for _ in range(10):
            t.do(rng.choice([cmd.Spawn, cmd.Spawn, cmd.Reauthorize])(rng.choice(t.live), some_spec()))
        held = Holdings()
        for event in events(t):
            held.add(event)
        ranks = {address: freedom(t, address, held) for address in t.live}
        for address in t.live:
            if (call := request(t, address, "Bash", command="curl")).status == "asking":
                t.do(cmd.Answer(call.id, "once"))
            for host, port in (place.split(":") for place in PLACES) if call.status != "done" else ():
                outcome = t.do(cmd.Connect(address, call.id, host, int(port)))
                ranks[address].append(outcome["ok"] + outcome.get("by_name", 0))
        for address in t.live[1:]:
            compared += 1
            pairs = zip(ranks[address], ranks[parent_of(address)], strict=False)
            assert all(own <= most for own, most in pairs), "\n".join(t.lines)
        assert audit(events(t))["violations"] == []
    assert compared > 2 * len(seeds)
