"""Orgs on the loopback model server. Every finished session is also verified and audited."""

import json
import re

from conjure import Runtime
from conjure.cli.common.sessions import resolve_session
from conjure.interpreters.records.verify import verify
from conjure.projections.org import OrgView
from conjure.testing.server import call
from tests.cli.shell import conjure, report, write_config

TEAM = [
    {"role": "Lead", "persona": "Sets the scope."},
    {"role": "Tester", "persona": "Looks for what breaks.", "reports_to": "Lead"},
    {"role": "Writer", "persona": "Writes it down.", "reports_to": "Lead"},
]
CHEAP = {"input": 0.1, "output": 0.5}


def role_of(request):
    return found[1] if (found := re.search(r"(?m)^You are (.+?), a role", request.system)) else None


def heard(request):
    """The tag of the latest mail."""
    return re.findall(r"(?m)^\[(\w+) \S+ from ", request.last_user)[-1]


def submit(content, **more):
    return call("Submit", content=content, **more)


def delegate(to, task):
    return call("Delegate", to=to, task=task, why=f"{to} knows best.")


def vote(approve, reason="Fine."):
    return call("Vote", approve=approve, reason=reason)


def write_org(server, agents=TEAM, runtime=None, **org):
    runtime = {"durability": "os", **(runtime or {})}
    write_config(
        llms={"default": server.llm()}, runtime=runtime, org={"name": "Team", "agents": agents, **org}
    )


def tiers(server):
    return {
        "default": server.llm(model="strong"),
        "small": server.llm(model="cheap", pricing=CHEAP),
        "large": server.llm(model="last-resort"),
    }


def run(task="Ship it.", *flags, code=0):
    outcome = report("run", "--task", task, *flags, code=code)
    return outcome, looked_at(outcome["session"])


def looked_at(session):
    folder = resolve_session(session)
    assert verify(folder).divergence is None
    conjure("audit", session)
    return org_view(Runtime.replay(folder).events())


def trail(session="latest"):
    return [json.loads(line) for line in conjure("trail", session, "--json").stdout.splitlines()]


def moves(rows):
    return [(row["from"], row["to"], row["type"]) for row in rows]


def artifacts(session="latest"):
    folder = resolve_session(session) / "workspaces/root/artifacts"
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def org_view(events):
    view = OrgView()
    for event in events:
        view.add(event)
    return view.report()
