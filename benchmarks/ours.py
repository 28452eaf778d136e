"""conjure's side of each row: the public API, blocking behaviours, the log on disk, fsync on."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil

from benchmarks.long_sessions import copied, doubling, long_log, many_requests, staff_size
from benchmarks.meter import check, counted_syncs, memory, question
from benchmarks.model_server import model_server
from conjure import AgentSpec, BehaviorRegistry, Limits, Runtime, agent_map, durable
from conjure.kernel import events as ev
from conjure.tools.primitives import send_impl, spawn_impl

CONJURE = Path(sys.executable).with_name("conjure")


def scripted(meter, agents, **behaviors):
    registry = BehaviorRegistry()
    for name, behavior in behaviors.items():
        registry.register(name, behavior)
    limits = Limits(max_agents=agents, max_workflow_calls=10**9)
    return Runtime(engine_factory=registry.factory(), store_dir=meter.folder, limits=limits)


def model_backed(meter, url, agents):
    llm = {
        "provider": "openai_compatible",
        "model": "echo",
        "base_url": url,
        "max_tokens": 256,
        "max_concurrency": 16,
        "context_window": 128_000,
        "pricing": {"input": 3, "output": 15},
    }
    config = {"llms": {"default": llm}, "root": {"role_prompt": "Name the number.", "tools": []}}
    return Runtime.from_config(config, store_dir=meter.folder, limits=Limits(max_agents=agents))


def fan_out(meter, size, square):
    with meter.timing(), scripted(meter, size + 1, boss=lambda *args: None, square=square) as rt:
        boss = rt.root(AgentSpec("boss"))
        squares = agent_map(rt, boss, lambda number: AgentSpec("square"), range(size))
    check(squares, [number**2 for number in range(size)])
    check(sum(len(event.agents) for event in rt.events() if isinstance(event, ev.Terminated)), size)


def spawn(meter, size):
    fan_out(meter, size, lambda engine, prompt, envelopes: envelopes[0].body["item"] ** 2)


def send(meter, size):
    def square(engine, prompt, envelopes):
        send_impl(token=engine.token, to="caller", body=envelopes[0].body["item"] ** 2)

    fan_out(meter, size, square)


def double(number):
    return number * 2


def steps(meter, size):
    @durable
    async def stepping(ctx):
        return [await ctx.step(double, number) for number in range(size)]

    with meter.timing(), scripted(meter, 1) as rt:
        doubles = rt.run(stepping)
    check(doubles, list(range(0, 2 * size, 2)))


def children(meter, size):
    @durable
    async def boss(ctx):
        return await asyncio.gather(*(ctx.agent(str(number)) for number in range(size)))

    with meter.timing(), scripted(meter, 1000, You=lambda engine, prompt, mail: int(prompt) ** 2) as rt:
        squares = rt.run(boss)
    check(squares, [number**2 for number in range(size)])


def messages(meter, size):
    seen, marks = [], []

    def player(engine, prompt, envelopes):
        for mail in envelopes:
            seen.append(ball := mail.body)
            if ball in (0, size):
                marks.append(len(syncs))
            if ball < size:
                send_impl(token=engine.token, to="parent" if ball % 2 else "partner", body=ball + 1)

    with counted_syncs() as syncs, meter.timing(), scripted(meter, 2, player=player) as rt:
        first = rt.root(AgentSpec("player"))
        rt.spawn(first, AgentSpec("player", label="partner"))
        rt.send(first, 0)
        rt.wait_quiet()
    check(seen, list(range(size + 1)))
    meter.figures["syncs"] = marks[1] - marks[0]  # from the serve to the last message's arrival


def idle(meter, size):
    def boss(engine, prompt, envelopes):
        return sum(spawn_impl(token=engine.token, role_prompt="sleeper")["ok"] for _ in range(size))

    with scripted(meter, size + 1, boss=boss, sleeper=lambda *args: "awake") as rt:
        root = rt.root(AgentSpec("boss"))
        threads = set(threading.enumerate())  # not a count, as the warm-up's last thread may yet end
        with meter.timing():
            check(rt.ask(root, "Spawn them."), size)
        tasks = sum(isinstance(thing, asyncio.Task) for thing in gc.get_objects())
        time.sleep(1.5)  # the thread that ran the boss lingers for a second
        began = time.process_time()
        time.sleep(0.5)
        meter.figures |= {
            "resting": (time.process_time() - began) / 0.5,
            "held": meter.grown(),
            "threads": len(set(threading.enumerate()) - threads),
            "tasks": tasks,
        }
        check(rt.ask(f"{root}/{size}", "Are you there?"), "awake")


def turns(meter, size):
    with model_server() as url, meter.timing(), model_backed(meter, url, 1) as rt:
        answers = [rt.ask("root", question(number)) for number in range(size)]
    check(answers, [f"The number is {number}" for number in range(size)])
    meter.figures["stored"] = meter.stored()


def fold(meter, size):
    folder = long_log(size)
    with meter.timing():
        rt = Runtime.replay(folder, until=size - 1)
        state = rt.state
    check(state.seq, size)
    check(f"root/{staff_size(size)}" in state.agents, True)
    sent = (event for event in rt.events() if isinstance(event, ev.Sent))
    replies = [mail.body for mail in sent if mail.kind == "reply" and mail.to != "@user"]
    check({reply["answer"] - reply["question"] for reply in replies}, {1})


def resume(meter, size):
    folder = copied(many_requests(size), meter.folder)
    with ExitStack() as stack, meter.timing():  # closing is not timed
        rt = stack.enter_context(Runtime.resume(folder, engine_factory=doubling()))
        check(rt.ask("root", size), size * 2)
        meter.figures["process_peak"] = memory("VmHWM")


def opening(meter, size):
    """Each command is a whole process, imports included, and is the first to open its copy of the session."""
    session, last = long_log(size), f"root/{staff_size(size)}"
    for name, expected in (("tree", last), ("cost", "$0.00")):
        folder, before = copied(session, meter.folder / name), meter.figures["cpu"]
        with meter.timing():
            text = subprocess.check_output([CONJURE, name, folder], text=True)
        meter.figures[name] = meter.figures["cpu"] - before
        check(expected in text, True)

    folder = copied(session, store := meter.folder / "web")
    command = [CONJURE, "web", "--replay", folder, "--store", store, "--no-browser"]
    began = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = urlsplit(server.stdout.readline().strip())
            overview = view(address, "overview?seen=-1")  # all that the page asks for before it paints
            meter.figures["web"] = sum(server.cpu_times()[:4])
            meter.figures["cpu"] += meter.figures["web"]
            meter.figures["wall"] += time.perf_counter() - began
        finally:
            server.terminate()
    check((overview["status"], any(row["address"] == last for row in overview["tree"])), ("done", True))


def view(address, name):
    (token,) = parse_qs(address.query)["token"]
    with closing(HTTPConnection(address.netloc)) as connection:
        connection.request("GET", f"/api/{name}", headers={"Authorization": f"Bearer {token}"})
        return json.load(connection.getresponse())


def models(meter, size):
    with model_server() as url, meter.timing(), model_backed(meter, url, size + 1) as rt:
        items = [f"N={number}" for number in range(size)]
        answers = agent_map(rt, "root", lambda item: AgentSpec("Name the number."), items)
    check(answers, [f"The number is {number}" for number in range(size)])


def start(meter, size):
    with meter.timing():
        text = subprocess.check_output([CONJURE, "--help"], text=True)
    check("resume" in text, True)
