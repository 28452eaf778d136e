"""The audit and the kernel are written apart. Whatever the kernel permits, the audit must accept."""

import random

import pytest

from conjure.effects.tools.catalog import BUILT_IN
from conjure.kernel import commands as cmd
from conjure.kernel.machine import Fold
from conjure.kernel.models import Fault, ModelInfo, Rates, Reply, ToolSchema, ToolUse, Usage
from conjure.kernel.rules import addresses, authority
from conjure.kernel.spec import AgentSpec, Settings
from conjure.projections.audit import audit
from conjure.projections.describe import describe
from conjure.projections.holdings import Holdings
from conjure.projections.roster import Roster
from conjure.projections.spans import Spans

RATES = (
    Rates(3 * 10**9, 15 * 10**9, 3 * 10**8, 4 * 10**9),
    Rates(6 * 10**9, 22 * 10**9, 6 * 10**8, 8 * 10**9, 900),
)
SETTINGS = Settings(
    models=(ModelInfo("a/m", "a", "m", "offline", rates=RATES),), toolkits=("lab",), tools=BUILT_IN
)
LAB = tuple(ToolSchema(f"lab__{n}", "", {}, n == 0, ("safe",) * (n < 2)) for n in range(3))
SELECTORS = ["lab", "lab/safe", "lab__0", "lab__1", "lab__2"]
TOOLS = ["Read", "Write", "Bash", "lab__0", "lab__2"]


def progress(rng, d):
    work = d.work[rng.choice(sorted(d.work))]
    if work.kind == "turn":
        return cmd.StartTurn(work.subject)
    if work.kind == "step":
        turn = d.agents[work.subject].turn
        return (
            cmd.EndTurn(work.subject, turn.number, "done")
            if turn.final
            else cmd.CallModel(work.subject, "a/m", 1, "", 900, 500)
        )
    if work.kind == "call":
        usage = rng.choice([None, Usage(*(rng.randrange(500) for _ in range(4)))])
        if rng.random() < 0.2:
            return cmd.FailCall(
                work.subject,
                work.mark,
                Fault(rng.choice(["transient", "rejected"]), "no", rng.random() < 0.5),
                usage,
            )
        uses = tuple(ToolUse("u", name, {}) for name in rng.sample(TOOLS, rng.randrange(3)))
        return cmd.FinishCall(work.subject, work.mark, Reply("hi", uses, usage=usage))
    return cmd.UseTool(work.subject) if work.kind == "use" else cmd.FinishTool(work.subject, "ok")


def act(rng, d):
    live = [address for address in sorted(d.agents) if not d.agents[address].ended]
    by, anyone = rng.choice(live + sorted(d.programs)), rng.choice(sorted(d.mailboxes))
    below = rng.choice(
        [a for a in live if a.startswith(by.partition("#")[0] + "/")] or live[1:] or ["nobody"]
    )
    spec = AgentSpec(
        "worker",
        tools=rng.choice([None, None, ["Read", "Write"]]),
        permissions=rng.choice([None, {rng.choice([*TOOLS, "lab"]): rng.choice(["allow", "ask", "deny"])}]),
        toolkits=rng.sample(SELECTORS, rng.randrange(2)),
        grants=rng.sample(SELECTORS, rng.randrange(2)),
        budget=rng.choice([None, 0.03, 0.1]),
        sandbox_dir=rng.choice([None, "sub"]),
        initial_message=rng.choice([None, "go"]),
        oneshot=rng.random() < 0.2,
    )
    granted = rng.choice(sorted(getattr(d.agents.get(below), "held", ())) or [anyone])
    options = {
        6: cmd.Spawn(by, spec),
        9: cmd.Send(by, anyone, rng.random(), ask=rng.random() < 0.3),
        7: cmd.Introduce(by, below, anyone),
        3: cmd.GrantToolkits(by, below, (rng.choice(SELECTORS),)),
        2: cmd.Revoke(by, below, granted.rpartition(":")[2]),
        2.1: cmd.Answer(
            rng.choice(sorted(d.approvals) or [""]), rng.choice(["once", "once", "session", "deny"])
        ),
        1: cmd.SetBudget(by, below, 0.05),
        0.9: cmd.StartProgram(by, "python", kind="hosted"),
        0.5: cmd.Terminate(by, below),
        0.6: cmd.Interrupt(by, below),
        0.2: cmd.Resume(),
    }
    return rng.choices(list(options.values()), list(options))[0]


@pytest.mark.parametrize("seed", range(8))
def test_the_audit_accepts_what_the_kernel_permits_and_agrees_on_who_holds_what(seed):
    rng, kernel, log = random.Random(seed), Fold(), []
    d = kernel.view

    def do(command):
        log.extend(events := kernel.attempt(command, d.now + 1)[0])
        kernel.extend(events)

    do(cmd.Configure(SETTINGS))
    do(cmd.ListToolkit("lab", LAB))
    do(
        cmd.Spawn(
            "@user", AgentSpec("root", tools=["filesystem"], toolkits=["lab"], budget=5, initial_message="go")
        )
    )
    for _ in range(500):
        do(progress(rng, d) if d.work and rng.random() < 0.5 else act(rng, d))

    found = audit(log)
    assert found["violations"] == []
    assert all(found["checked"].values())
    held, roster, spans = Holdings(), Roster(), Spans()
    for event in log:
        for projection in (held, roster, spans):
            projection.add(event)
        assert describe(event) != event.wire
    assert sum(row["priced_usd"] for row in roster.rows()) == pytest.approx(d.accounts["root"].total / 1e9)
    for agent in (agent for agent in d.agents.values() if not agent.ended):
        for address in d.mailboxes:
            assert (held.address_chain(agent.id, address) is not None) == addresses.holds(
                d, agent.id, address
            )
        for tool in TOOLS:
            assert held.has_tool(agent.id, tool) == authority.can_use(d, agent, tool)
