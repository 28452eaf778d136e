"""DBOS on SQLite. It does a share of each row's work, so its start and its migrations are not timed."""

from contextlib import contextmanager

from dbos import DBOS, SetWorkflowID

from benchmarks.meter import check

# On SQLite a message is found by polling, by default once a second. Polling faster than this costs CPU.
POLL_S = 0.01


@contextmanager
def launched(meter):
    config = {
        "name": "bench",
        "system_database_url": f"sqlite:///{meter.folder / 'dbos.db'}",
        "notification_listener_polling_interval_sec": POLL_S,
        "log_level": "ERROR",
    }
    DBOS(config=config)
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


@DBOS.workflow()
def square(number):
    return number**2


@DBOS.workflow()
def boss(size):
    children = [DBOS.start_workflow(square, number) for number in range(size)]
    return [child.get_result() for child in children]


@DBOS.workflow()
def player(partner, serves, size):
    seen = []
    if serves:
        DBOS.send(partner, 1)
    for _ in range(2 if serves else 1, size + 1, 2):
        seen.append(ball := DBOS.recv())
        if ball < size:
            DBOS.send(partner, ball + 1)
    return seen


@DBOS.step()
def double(number):
    return number * 2


@DBOS.workflow()
def stepping(size):
    return [double(number) for number in range(size)]


def steps(meter, size):
    with launched(meter), meter.timing():
        doubles = stepping(size)
    check(doubles, list(range(0, 2 * size, 2)))


def spawn(meter, size):
    with launched(meter), meter.timing():
        squares = boss(size)
    check(squares, [number**2 for number in range(size)])


def messages(meter, size):
    with launched(meter), meter.timing():
        with SetWorkflowID("pong"):
            pong = DBOS.start_workflow(player, "ping", False, size)
        with SetWorkflowID("ping"):
            seen = player("pong", True, size) + pong.get_result()
    check(sorted(seen), list(range(1, size + 1)))
