"""`make evidence`: each study through `conjure benchmark`. After a stop, the same command goes on."""

import argparse
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.evidence import arms, server
from benchmarks.evidence.studies import STUDIES, Study
from conjure.interpreters.benchmarks.folder import read_report
from conjure.interpreters.benchmarks.matching import answer_in
from conjure.interpreters.benchmarks.tasks import Task
from tests.providers.local_model import SMOLLM2, SMOLLM3, gguf_path
from tests.real import CACHE

WINDOW = 1024
BENCHMARK = (sys.executable, "-m", "conjure.cli", "benchmark", "--concurrency", str(server.SLOTS))


@contextmanager
def serving(recipe: Any, threads: int) -> Iterator[str]:
    argv = [sys.executable, "-P", server.__file__, str(gguf_path(recipe)), str(WINDOW), str(threads)]
    with subprocess.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as child:
        try:
            assert child.stdout
            ready = next(line for line in child.stdout if line.startswith(server.READY))
            threading.Thread(target=child.stdout.read, daemon=True).start()
            yield f"{ready.removeprefix(server.READY).strip()}/v1"
        finally:
            child.kill()


def llm(model: str, variable: str, billions: float) -> dict[str, Any]:
    """A million tokens cost a dollar for each billion parameters, whether read, cached or written."""
    return {
        "provider": "openai_compatible",
        "model": model,
        "base_url": f"${{{variable}}}",
        "pricing": dict.fromkeys(("input", "cached_input", "output"), billions),
        "context_window": WINDOW,
        "max_concurrency": server.SLOTS,
        "timeout_s": 3600,
        "temperature": 0.7,
        "extra_body": {"top_k": 40},  # the files themselves say greedy, under which all voters agree
    }


def config_for(study: Study) -> dict[str, Any]:
    llms, runtime = {"default": llm("SmolLM3-3B", "STRONG_URL", 3.0)}, {"max_steps": 8, "store_dir": "store"}
    if study.arms:
        return {"llms": llms, "runtime": runtime, "workflow": {"tools": []}}
    root = {"role_prompt": arms.SOLVER, "tools": [], "routing": {"cheap": "small", "strong": "default"}}
    return {"llms": llms | {"small": llm("SmolLM2-1.7B", "CHEAP_URL", 1.7)}, "runtime": runtime, "root": root}


def run(name: str, folder: Path, seed: int, size: int | None, only: list[str], env: dict[str, str]) -> None:
    study = STUDIES[name]
    entries = study.entries(seed, size or study.size)
    tasks = [
        {"task": e["question"].strip(), "equals": e["answer"], "extract": study.extract} for _, e in entries
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    (folder / "conjure.yaml").write_text(json.dumps(config_for(study), indent=1))
    chosen = [f"{arms.__file__}:{arm}" for arm in study.arms if not only or arm in only]
    subprocess.run([*BENCHMARK, "tasks.jsonl", *chosen, "--session", name], cwd=folder, env=env, check=True)
    runs, agreed = read_report(folder / "store/benchmarks" / name)["runs"], 0
    for trial in runs:
        (dataset, entry), task = entries[trial["task"] - 1], Task(**tasks[trial["task"] - 1])
        answer = answer_in(task, trial["result"]) if trial["status"] == "done" else None
        agreed += (dataset.score_answer(answer, entry) == 1) == trial["passed"]
    print(f"reasoning-gym's own checker agrees with {agreed} of {len(runs)} verdicts.\n", flush=True)


def judge(name: str, folder: Path, size: int, env: dict[str, str]) -> None:
    """Scores the first tasks' trials again, by a model that is not told the answers."""
    exact = {
        (t["task"], t["arm"]): t["passed"] for t in read_report(folder / "store/benchmarks" / name)["runs"]
    }
    tasks = map(json.loads, (folder / "tasks.jsonl").read_text().splitlines()[:size])
    judged = [{"task": task["task"], "judge": "The final answer is correct."} for task in tasks]
    (folder / "judged.json").write_text(json.dumps(judged))
    argv = [*BENCHMARK, "judged.json", "--score", name, "--json"]
    runs = json.loads(subprocess.check_output(argv, cwd=folder, env=env))["runs"]
    counts = Counter((exact[trial["task"], trial["arm"]], trial["passed"]) for trial in runs)
    for is_right, kind in ((True, "right"), (False, "wrong")):
        passed, failed = counts[is_right, True], counts[is_right, False]
        print(f"The judge passed {passed} of {passed + failed} {kind} answers.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(STUDIES), help=", ".join(STUDIES))
    parser.add_argument("--seed", type=int, default=2000)
    parser.add_argument("--tasks", type=int, help="How many, for a pilot.")
    parser.add_argument("--arm", action="append", default=[], help="Only this one, for a pilot.")
    parser.add_argument("--judge", type=int, help="Then have a model judge the trials of this many tasks.")
    parser.add_argument("--cores", type=int, default=os.cpu_count() or 1)
    options = parser.parse_args()
    for name in options.studies:
        models = {"STRONG_URL": SMOLLM3} | ({} if STUDIES[name].arms else {"CHEAP_URL": SMOLLM2})
        threads = max(options.cores // len(models), 1)  # servers that share a core only spin
        with ExitStack() as stack:
            urls = {key: stack.enter_context(serving(recipe, threads)) for key, recipe in models.items()}
            folder, env = CACHE / "evidence" / f"{name}-{options.seed}", os.environ | urls
            run(name, folder, options.seed, options.tasks, options.arm, env)
            if options.judge:
                judge(name, folder, options.judge, env)


main()
