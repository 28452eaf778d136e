"""Sessions that the release of format 1 (commit 04d22a2) left unfinished. All later code must finish them.

That release's own command line recorded them. `at-approval` exited by itself, and the others got SIGKILL
while a model call was in flight. Only their `control.json` was removed, since it names a port and a process.
They are never regenerated, and these tests use only the command line, so that they outlive any rewrite.
"""

import re
import shutil
from pathlib import Path

import pytest

from conjure.testing.server import ModelServer, call, say
from tests.cli.shell import conjure, report, write_config
from tests.config.place import place  # noqa: F401

SESSIONS = Path(__file__).with_name("format-1") / "sessions"


@pytest.fixture
def unpack(place):  # noqa: F811
    return lambda name: shutil.copytree(SESSIONS / name, place / ".conjure/store/sessions" / name)


def finish(name, respond, **sections):
    """Resumes under the recorded config, at a new address. Gives the result and the server's requests."""
    with ModelServer(respond) as server:
        write_config(llms={"default": server.llm(max_tokens=1000)}, **sections)
        resumed = report("resume", name, "--config", "conjure.yaml")
    assert resumed["status"] == "done" and not server.rejected
    assert report("audit", name)["ok"]
    assert report("replay", name)["result"] == resumed["result"]
    return resumed["result"], server.requests


def animal(request):
    return re.search(r"Shout (\w+)\.", request.system + request.last_user)[1]


def test_a_map_asks_only_the_workers_that_had_not_answered(unpack):
    """Two at a time: ant and cat had answered, bee and dog were in flight, and eel was not yet spawned."""

    def respond(request):
        return request.results[0].text if request.results else animal(request).upper()

    unpack("mid-map")
    root = {"role_prompt": "Lead the work.", "tools": ["AgentMap"]}
    result, (*workers, lead) = finish("mid-map", respond, root=root)
    assert re.findall("[A-Z]{3}", result) == ["ANT", "BEE", "CAT", "DOG", "EEL"]
    assert sorted(map(animal, workers)) == ["bee", "dog", "eel"]
    assert "Lead the work." in lead.system and lead.steps == 1


def test_a_critic_goes_on_with_the_second_draft(unpack):
    """The first draft was turned down, the second was written, and its review was in flight."""

    def respond(request):
        return request.results[0].text if request.results else say({"ok": True, "notes": ""})

    unpack("mid-critic")
    root = {"role_prompt": "Lead the work.", "tools": ["AgentCritic"]}
    result, (critic, lead) = finish("mid-critic", respond, root=root)
    assert "Judge the slogan." in critic.system and "Tea, please." in critic.last_user
    assert lead.results[0].json["result"] == {"output": "Tea, please.", "converged": True, "iters": 2}
    assert result == lead.results[0].text


def test_a_workflow_makes_only_the_calls_that_had_not_finished(unpack):
    """ant and cat had answered, bee was in flight, and the script had not reached dog and eel."""
    unpack("mid-workflow")
    result, requests = finish("mid-workflow", lambda request: animal(request).upper())
    assert result == ["ANT", "BEE", "CAT", "DOG", "EEL"]
    assert sorted(map(animal, requests)) == ["bee", "dog", "eel"]


def test_a_vote_keeps_the_ballots_that_were_cast(unpack):
    """The lead had proposed, the tester and the writer had approved, and the buyer's call was in flight."""
    voters = {"Tester": "Looks for what breaks.", "Buyer": "Counts the cost.", "Writer": "Minds the words."}
    roles = [{"role": role, "persona": persona, "reports_to": "Lead"} for role, persona in voters.items()]
    lead = {"role": "Lead", "persona": "Sets the scope."}
    org = {"name": "Team", "deliberation": "consensus", "agents": [lead, *roles]}
    folder = unpack("mid-vote")
    result, (buyer,) = finish("mid-vote", [call("Vote", approve=True, reason="It is cheap.")], org=org)
    assert "Counts the cost." in buyer.system and "Serve tea." in buyer.last_user
    assert "Serve tea." in str(result)
    assert (folder / "workspaces/root/artifacts/plan.md").read_text().strip() == "Serve tea."
    trail = conjure("trail", "mid-vote").stdout
    assert sorted(re.findall(r"(\w+) -> coordinator +\[vote]", trail)) == sorted(voters)


@pytest.mark.parametrize(("answer", "written"), [("approve", ["Buy tea.\n"]), ("deny", [])])
def test_a_write_that_awaited_approval_obeys_the_answer(unpack, answer, written):
    folder = unpack("at-approval")
    conjure(answer, "at-approval")
    root = {"role_prompt": "Keep notes.", "tools": ["Write"]}
    result, (request,) = finish("at-approval", ["Noted."], root=root)
    assert result == "Noted." and [found.name for found in request.results] == ["Write"]
    assert ("denied" in request.results[0].text) == (answer == "deny")
    assert [path.read_text() for path in folder.glob("workspaces/root/note.txt")] == written


def test_a_task_that_is_stored_as_a_blob_reaches_the_model_whole(unpack):
    """The first model call and its tool call had finished, and the second was in flight."""
    assert any((unpack("with-blob") / "blobs").iterdir())
    root = {"role_prompt": "Name the last word.", "tools": ["ListInbox"]}
    result, (request,) = finish("with-blob", lambda request: request.last_user.split()[-1], root=root)
    assert result == "ebb" and request.last_user == "tide " * 13_200 + "ebb"
    assert [found.name for found in request.results] == ["ListInbox"]
