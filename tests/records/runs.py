"""Real sessions for the records to read, and ways to doctor one."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

from conjure import AgentSpec, BehaviorRegistry, Runtime, tool
from conjure.interpreters.store.files import FileStore
from conjure.interpreters.store.journal import Journal
from conjure.interpreters.store.reader import JournalReader
from conjure.testing.server import ModelServer, call, calls, say
from tests.cli.shell import conjure

STORE = ".conjure/store"
ANN, BOB, INTERN = "root/1", "root/2", "root/1/1"


@tool
def measure(sample: str) -> str:
    """Weighs a sample."""
    return f"{sample} weighs 3 g"


@tool
def discard(sample: str) -> str:
    """Throws a sample away."""
    return "gone"


def script(*steps):
    """An agent's replies in order; the last one repeats."""
    return lambda request: steps[min(request.steps, len(steps) - 1)]


def cast(**roles):
    def respond(request):
        return next(play for role, play in roles.items() if f"<{role}>" in request.system)(request)

    return respond


_LAB = cast(
    boss=script(
        call("Spawn", role_prompt="<ann>", label="ann", toolkits=["lab"], phase="research", budget=2),
        call("Spawn", role_prompt="<bob>", label="bob", tools=["Send"]),
        call("Introduce", child="ann", capability="bob"),
        call("Call", to="ann", body="weigh the rock"),
        call("AgentMap", spec={"role_prompt": "<counter>", "phase": "count"}, items=[1, 2]),
        call("WaitFor", from_="bob", timeout_s=60),
        call("Revoke", child="ann", capability="bob"),
        calls(*[call("Peek", address="ann")] * 3),
        call("Write", path="report.txt", content="3 g"),
        say("It weighs 3 g.").with_usage(input=100, output=10, cache_read=9000, cache_write=900),
    ),
    ann=script(
        call("lab__measure", sample="rock"),
        call(
            "Spawn",
            role_prompt="<intern>",
            label="intern",
            capabilities=["bob"],
            toolkits=["lab__measure"],
            tools=[],
        ),
        call("Send", to="bob", body="look at this"),
        "3 g",
    ),
    bob=script(
        call("Send", to=ANN, body="seen"),
        call("Send", to=ANN, body="and again"),
        call("lab__discard", sample="rock"),
        call("Send", to="parent", body="done looking"),
        "ok",
    ),
    counter=script("counted"),
)


def run_lab(folder):
    """Grants, a right to reply, refusals, a revocation, a map, an approval and a cache hit."""
    root = {
        "role_prompt": "<boss>",
        "tools": ["primitive", "combinator", "Write"],
        "toolkits": ["lab"],
        "budget": 5,
    }
    with ModelServer(_LAB) as server:
        config = {"llms": {"default": server.llm()}, "root": root}
        options = {"store_dir": folder / STORE, "session_id": "lab", "durability": "os"}
        with Runtime.from_config(config, toolkits={"lab": [measure, discard]}, **options) as rt:
            rt.send("root", "How heavy is the rock?")
            assert rt.wait_settled(timeout_s=60) == "waiting"
            rt.approve(*rt.state.approvals, reason="looks fine")
            assert rt.wait_settled(timeout_s=60) == "done"
        return SimpleNamespace(dir=rt.session_dir, state=rt.state, events=rt.events(), server=server)


def run_model(respond, root, *, task="go", llm=(), name="run", toolkits=None, **sections):
    """A session in the store of the current folder."""
    with ModelServer(respond) as server:
        config = {"llms": {"default": server.llm(**dict(llm))}, "root": root, **sections}
        Path("conjure.yaml").write_text(json.dumps(config))
        with Runtime.from_config(
            "conjure.yaml", session_id=name, durability="os", auto_approve=True, toolkits=toolkits
        ) as rt:
            rt.send("root", task)
            rt.wait_settled(timeout_s=60)
    rt.requests = server.requests
    return rt


def scripted(name="echo", behave=lambda engine, prompt, mail: mail[-1].body, **spec):
    """A live session whose root is Python."""
    behaviors = BehaviorRegistry()
    behaviors.register("echo", behave)
    rt = Runtime(engine_factory=behaviors.factory(), store_dir=STORE, session_id=name, durability="os")
    rt.root(AgentSpec(role_prompt="echo", **spec))
    return rt


def forge(source, change, target="forged"):
    """A copy whose lines went through `change`, numbered and chained correctly."""
    target = Path(target).resolve()
    shutil.copytree(source, target)
    lines = list(JournalReader(source).lines())
    change(lines)
    disk = FileStore(target)
    disk.own()
    journal = Journal(disk, fsync=False)
    journal.append_lines([{**line, "seq": seq} for seq, line in enumerate(lines)])
    journal.close()
    manifest = json.loads((target / "manifest.json").read_text())
    if "archive" in manifest:
        manifest["archive"]["head"] = journal.head
        (target / "manifest.json").write_text(json.dumps(manifest))
    return target


def first(lines, type, **fields):
    return next(line for line in lines if line["type"] == type and fields.items() <= line.items())


def json_lines(*args):
    return [json.loads(line) for line in conjure(*args, "--json").stdout.splitlines()]
