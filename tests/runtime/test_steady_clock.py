"""The session's clock, which is compared with the times of files."""

from types import SimpleNamespace

import pytest

from conjure.interpreters.system import clock


@pytest.mark.parametrize("stalled", range(3))
def test_a_stall_while_it_is_set_does_not_leave_it_behind(monkeypatch, stalled):
    machine = SimpleNamespace(ns=0, readings=0)

    def steady_ns(kind):
        machine.ns += 3_000_000 * (machine.readings == stalled)
        machine.readings += 1
        return machine.ns

    fake = SimpleNamespace(time_ns=lambda: 10**18 + machine.ns, clock_gettime_ns=steady_ns)
    monkeypatch.setattr(clock, "time", fake)
    assert clock.steady_clock(0)() == clock.now()
