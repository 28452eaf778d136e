"""Backoff, the shared cool-down and the concurrency limit."""

import asyncio
import selectors
import threading
import time

from conjure.interpreters.models.rate_limit import Gate
from conjure.testing.server import http_error, say
from tests.providers.support import client_of


class SkippingLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer instead of waiting for it."""

    now = 0.0

    def __init__(loop):
        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                loop.now += timeout or 0
                return super().select(0)

        super().__init__(Selector())

    def time(self):
        return self.now


def entry_times(attempts, prepare=lambda gate: None):
    async def enter(gate, attempt):
        async with gate.enter(attempt):
            return asyncio.get_running_loop().time()

    async def scenario():
        gate = Gate(100)
        prepare(gate)
        return await asyncio.gather(*(enter(gate, attempt) for attempt in attempts))

    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        return runner.run(scenario())


def test_backoff_doubles_up_to_a_cap():
    first, second, third, late = entry_times([1, 2, 3, 10_000])
    assert first == 0
    assert 0.37 < second < 0.51 and 0.74 < third < 1.01 and 22 < late < 30.01


def test_a_rate_limit_with_no_hint_is_waited_out_for_over_a_minute():
    waits = entry_times([2, 3, 4, 5], lambda gate: gate.failed(overloaded=True))
    assert waits == sorted(waits) and sum(waits) >= 60


def test_one_stated_wait_holds_everybody_back_and_lets_them_in_apart():
    times = entry_times([1, 7] * 25, lambda gate: (gate.failed(20), gate.failed(1)))
    assert min(times) >= 20 and max(times) < 25.01
    assert len(set(times)) > 10


def test_retry_after_reaches_the_next_caller(server):
    arrivals = []

    def respond(request):
        arrivals.append(time.monotonic())
        return "ok" if len(arrivals) > 1 else http_error(429, headers={"retry-after": "0.2"})

    server.respond = respond
    with client_of(server.llm()) as client:
        assert client.ask().kind == "rate_limit"
        assert client.ask("another agent").text == "ok"
    assert arrivals[1] - arrivals[0] >= 0.2


def test_a_wait_of_hours_is_left_to_the_user(server):
    server.respond = lambda request: http_error(429, headers={"retry-after": "86400"})
    with client_of(server.llm()) as client:
        fault = client.ask()
    assert fault.kind == "setup"
    assert "86400 s" in fault.message


def test_the_limit_is_reached_and_never_passed(server):
    release = threading.Event()
    server.respond = lambda request: say("ok").after(release)

    async def scenario(client):
        replies = asyncio.gather(*(client.attempt(client.request()) for _ in range(12)))
        await asyncio.to_thread(server.wait_for, lambda: server.in_flight >= 3)
        release.set()
        return await replies

    with client_of(server.llm(max_concurrency=3)) as client:
        assert [reply.text for reply in client.runner.run(scenario(client))] == ["ok"] * 12
    assert server.peak_in_flight == 3
