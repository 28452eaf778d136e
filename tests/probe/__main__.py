"""`make probe`: the templates on everyday tasks, through the command line, on SmolLM3-3B or any config."""

import argparse
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ruamel.yaml import YAML

from conjure.cli.commands.init import TEMPLATES
from conjure.interpreters.models import local_server
from conjure.interpreters.store.reader import JournalReader
from conjure.kernel import events as ev
from tests.probe.tasks import FILES, TASKS, Outcome
from tests.providers.local_model import SMOLLM3, gguf_path

WINDOW = 16_384
MAX_STEPS = 8


@contextmanager
def smollm3():
    """One server for all tasks, so that the prompt that they share is read once."""
    os.environ[local_server.KEY_VARIABLE] = secrets.token_hex(16)
    argv = [sys.executable, "-P", local_server.__file__, gguf_path(SMOLLM3), str(WINDOW)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            ready = next(line for line in server.stdout if line.startswith(local_server.READY))
            threading.Thread(target=server.stdout.read, daemon=True).start()
            entry = {
                "provider": "openai_compatible",
                "model": "SmolLM3-3B",
                "base_url": f"{ready.strip().removeprefix(local_server.READY)}/v1",
                "api_key_env": local_server.KEY_VARIABLE,
                "context_window": WINDOW,
                "max_tokens": 600,
                "max_concurrency": 1,
                "timeout_s": 900,
                "pricing": {"input": 0, "output": 0},
            }
            yield {"default": entry}
        finally:
            server.kill()


def run(task, llms, scratch, options):
    """The first action, and whether the outcome is right."""
    folder = scratch / task.name / "tallyho"
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    config = YAML(typ="safe").load(TEMPLATES / f"{task.template}.yaml")
    config |= {"llms": llms, "runtime": {"max_steps": 1 if options.first_only else MAX_STEPS}}
    YAML().dump(config, folder / "conjure.yaml")
    argv = [sys.executable, "-m", "conjure.cli", "run", "--task", task.text, "--session", task.name]
    flags = ["--auto-approve", "--json", "--budget", "0.50"]
    session = folder / ".conjure/store/sessions" / task.name
    with subprocess.Popen([*argv, *flags], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as cli:
        deadline = time.monotonic() + options.timeout
        while cli.poll() is None:
            if time.monotonic() > deadline or (options.first_only and first_action(session)):
                cli.terminate()
            try:
                out, err = cli.communicate(timeout=1)
            except subprocess.TimeoutExpired:
                continue
    if not out:
        sys.exit(err.decode())
    report = json.loads(out)
    replies = (e for e in JournalReader(session).events() if isinstance(e, ev.Sent) and e.kind == "reply")
    outcome = Outcome(str(report["result"]), folder, len({e.from_ for e in replies} - {"root"}))
    if options.keep:
        shutil.copytree(session, options.keep / task.name, dirs_exist_ok=True)
    return first_action(session), report["status"], report["status"] == "done" and bool(task.check(outcome))


def first_action(session):
    for event in JournalReader(session).events() if (session / "journal.jsonl").exists() else ():
        if isinstance(event, ev.CallFinished):
            return event.reply.tool_uses[0].name if event.reply.tool_uses else "an answer"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Tasks to run; all by default.")
    parser.add_argument("--config", type=Path, help="Use this file's llms, for at most $0.50 a task.")
    parser.add_argument("--first-only", action="store_true", help="Stop each task after its first action.")
    parser.add_argument("--timeout", type=float, default=600, help="Seconds for each task.")
    parser.add_argument("--keep", type=Path, help="Copy the sessions to this folder.")
    options = parser.parse_args()
    if unknown := set(options.names) - {task.name for task in TASKS}:
        parser.error(f"there is no task {min(unknown)}")
    tasks = [task for task in TASKS if task.name in options.names or not options.names]
    served = nullcontext(YAML(typ="safe").load(options.config)["llms"]) if options.config else smollm3()
    firsts = outcomes = 0
    with served as llms, tempfile.TemporaryDirectory() as scratch:
        print(
            "| Task | Template | First action | Right | Status | Outcome | Seconds |",
            "|---" * 7 + "|",
            sep="\n",
        )
        for task in tasks:
            began = time.monotonic()
            first, status, passed = run(task, llms, Path(scratch), options)
            right = first in (task.first or ("an answer",))
            firsts, outcomes = firsts + right, outcomes + passed
            cells = (
                task.name,
                task.template,
                first,
                "yes" if right else "no",
                status,
                "right" if passed else "wrong",
            )
            print("|", " | ".join(map(str, cells)), f"| {time.monotonic() - began:.0f} |", flush=True)
    print(f"\nRight first action: {firsts} of {len(tasks)}.")
    if not options.first_only:
        print(f"Right outcome: {outcomes} of {len(tasks)}.")


if __name__ == "__main__":
    main()
