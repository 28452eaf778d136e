"""The demo's first part: a real process is killed, and its session is resumed and then forked."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from conjure import Delta, Runtime
from conjure.cli.common.output import note
from conjure.cli.common.sessions import as_argument
from conjure.effects.programs.workflow_requests import Script
from conjure.interpreters.config.load import load_config
from conjure.interpreters.records.fork import fork
from conjure.interpreters.runtime.workflows import begin_script, resume_workflow
from conjure.interpreters.session.setup import Setup
from conjure.interpreters.store.folders import read_manifest
from conjure.kernel import events as ev
from conjure.projections.text import count
from conjure.support.errors import ConjureError

PATIENCE_S = 120
TOPICS, OTHER_TOPICS = ["tides", "comets", "geysers", "auroras"], ["tides", "glaciers"]
CONFIG = {
    "llms": {"default": {"provider": "offline"}},
    "workflow": {"tools": ["Write"], "permissions": {"Write": "allow"}},
}
SCRIPT = """\
import asyncio

for topic in args:
    await tool("Write", path=f"{topic}.md", content=await agent(f"Explain {topic}.", tools=[]))
    if topic == "comets":
        await asyncio.sleep(1)  # the demo's kill comes here
return f"Explained {', '.join(args)}."
"""


def show(store: Path, name: str) -> list[tuple[str, str]]:
    """All that it says is read from the logs and the disk. Returns commands to try, each with its purpose."""
    job = store / "sessions" / f"{name}-job"
    note("1. A job survives a kill", "bold")
    note(f"A script has {count(len(TOPICS), 'agent')} explain a topic each, and saves their answers.")
    note("An offline stand-in plays the model.")
    argv = [sys.executable, "-P", "-m", __name__, str(store), job.name]
    child = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE_S)
    if child.returncode != -signal.SIGKILL:
        raise ConjureError(f"The demo's job did not run: {child.stderr.strip()[-500:]}")
    note(f"  kill -9: {_progress(Runtime.replay(job))}")
    with Runtime.resume(job) as rt:
        rt.wait_quiet(timeout_s=PATIENCE_S)
    note(f"  resume:  {_progress(rt)}")

    note("\n2. A fork goes back in time, with its files", "bold")
    source, forked = as_argument(job), fork(job, _after_first_file(rt.events()), name=f"{name}-fork")
    if not read_manifest(forked)["forked_from"]["has_old_files"]:
        note("  That needs git, which keeps the record of the files. Install it, and run the demo again.\n")
        return [(f"conjure workflow status {source}", "the job that was killed")]
    note(f"  fork, after the first file:  {_files(Runtime.replay(forked))}")
    with resume_workflow(forked, _script(OTHER_TOPICS)) as other:
        other.wait_quiet(timeout_s=PATIENCE_S)
    note(f"  go on with {OTHER_TOPICS[-1]} instead: {_files(other)}")
    note(f"  the original is untouched:   {_files(rt)}\n")
    return [
        (f"conjure changes {source}", "what the job wrote, as a patch"),
        (f"conjure diff {source} {as_argument(forked)}", "where the fork parts from it"),
        (f"conjure apply {as_argument(forked)}", "bring the fork's file over"),
    ]


def _after_first_file(events: list[ev.Event]) -> int:
    """The last event before the script hears that it is written."""
    written = next(event.seq for event in events if isinstance(event, ev.ToolFinished))
    return next(event.seq for event in events[written:] if isinstance(event, ev.ExecutionStepped)) - 1


def _files(rt: Runtime) -> str:
    return " ".join(sorted(path.name for path in rt.workspace.glob("*.md")))


def _progress(rt: Runtime) -> str:
    calls = sum(isinstance(event, ev.CallStarted) for event in rt.events())
    return f"{count(calls, 'model call')} in all, and the files are {_files(rt)}"


def _script(topics: list[str]) -> Script:
    return Script(SCRIPT, "explain.py", topics)


def _run_until_killed(store: Path, name: str) -> None:
    def kill_in_its_sleep(event: ev.Event | Delta) -> None:
        if isinstance(event, ev.TimerSet):
            os.kill(os.getpid(), signal.SIGKILL)

    config = load_config(CONFIG)
    rt = Runtime._begin(Setup(name, has_workspace=True), config, store, None)
    rt.subscribe(kill_in_its_sleep)
    begin_script(rt, config, _script(TOPICS))
    rt.wait_settled()
    sys.exit(rt.status()[1])


if __name__ == "__main__":
    _run_until_killed(Path(sys.argv[1]), sys.argv[2])
