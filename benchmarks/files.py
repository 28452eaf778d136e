"""conjure's side of the rows on files: the host's own checkpoints and copies, in a session with fsync on."""

import asyncio
import random
import statistics
import subprocess
from concurrent.futures import Future
from contextlib import ExitStack

from benchmarks.meter import Timer, check
from conjure import AgentSpec, Runtime
from conjure.interpreters.trees import reading
from conjure.kernel import events as ev

EDITS, COMMANDS, COPIES = 1000, 20, 3
# That an edit replaces. The larger come first, since the second thousand gain from the first's packing.
LINES = {"function": 20, "line": 1}
WORDS = ["value", "return", "self", "index", "result", "items", "if", "for", "name", "None", "=", "(", ")"]


def line(rng):
    return f"    {' '.join(rng.choices(WORDS, k=5))} {rng.getrandbits(32):x}\n"


def project(top, size, rng):
    """A repository of files of about 2 KB. A fifth are in folders of 500, and the rest in folders of 20."""
    folders = (f"wide/{n // 500}" if n < size // 5 else f"src/{n // 400}/{n // 20}" for n in range(size))
    names = [f"{folder}/module_{number}.py" for number, folder in enumerate(folders)]
    lines = [line(rng) for _ in range(20_000)]
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("".join(rng.choices(lines, k=50)))
    (top / ".gitignore").write_text("*.log\n")
    for words in (["init", "-q"], ["update-index", "--add", "--info-only", "--stdin"]):
        subprocess.run(["git", *words], cwd=top, input="\n".join(names).encode(), check=True)
    return names


class Bench:
    def __init__(self, rt, top, names, rng):
        self.rt, self.top, self.names, self.rng = rt, top, names, rng
        self.files, self.typed = rt._host.executor._tools.files, 0

    def on_loop(self, work, *args):
        done = Future()

        async def run():
            done.set_result(await work(*args))

        self.rt._host.loop.launch(run)
        return done.result(600)

    async def change(self, call, is_edit, count=1):
        """Changes some lines, between the checkpoints that an Edit or a Bash would have. Times the second."""
        path, after = self.top / (name := self.rng.choice(self.names)), Timer()
        lines = path.read_text().splitlines(keepends=True)
        first, new = self.rng.randrange(len(lines) - count + 1), [line(self.rng) for _ in range(count)]
        lines[first : first + count] = new
        with (both := Timer()).timing(), ExitStack() as timed:
            async with self.files.changing("@user", call, name if is_edit else None):
                path.write_text("".join(lines))
                timed.enter_context(after.timing())
        self.typed += sum(map(len, new))
        await asyncio.sleep(0 if is_edit else 0.03)
        return after.figures | {"both": both.figures["wall"]}

    def copy(self):
        with (meter := Timer()).timing():
            address = self.rt.spawn("root", AgentSpec("Work.", workspace="isolated"))
            self.on_loop(self.files.prepare, address)
        top = self.rt.session_dir / "workspaces/copies" / address.replace("/", "-")
        check((top / self.names[-1]).read_bytes(), (self.top / self.names[-1]).read_bytes())
        return meter.figures

    def stored(self):
        return sum(path.stat().st_size for path in self.files.trees.path.rglob("*") if path.is_file())


def files(meter, size):
    names = project(top := meter.folder / "project", size, rng := random.Random(0))
    llm = {"provider": "openai_compatible", "model": "unused", "base_url": "http://127.0.0.1:9/v1"}
    root = {"role_prompt": "Work.", "sandbox_dir": str(top), "tools": ["filesystem"]}
    config = {"llms": {"default": llm | {"pricing": {"input": 0, "output": 0}}}, "root": root}
    with Runtime.from_config(config, store_dir=top / ".conjure/store") as rt:
        bench = Bench(rt, top, names, rng)
        with meter.timing():
            bench.on_loop(bench.files.checkpoint)
        samples, edits = {"edit": []}, min(EDITS, size)
        for kind, count in LINES.items():
            stored, bench.typed = bench.stored(), 0
            calls = (f"root@1.{count}.{n}" for n in range(edits))
            samples["edit"] += [bench.on_loop(bench.change, call, True, count) for call in calls]
            bench.files.trees.repack()  # as at the end of a session
            meter.figures |= {f"{kind}_grown": (bench.stored() - stored) / edits, kind: bench.typed / edits}
        meter.figures["file"] = statistics.mean((top / name).stat().st_size for name in names)
        samples["bash"] = [bench.on_loop(bench.change, f"root@2.1.{n}", False) for n in range(COMMANDS)]
        samples["copy"] = [bench.copy() for _ in range(COPIES)]
        logged = [event for event in rt.events() if isinstance(event, ev.FilesRecorded)]
        check(
            [len(event.paths) for event in logged if event.cause == "changed"],
            [1] * (len(LINES) * edits + COMMANDS),
        )
        check(len(reading.files(bench.files.trees, logged[-1].tree)), size + 1)
    for kind, found in samples.items():
        meter.figures |= {f"{kind}_{key}": statistics.median(one[key] for one in found) for key in found[0]}
