import asyncio
import signal
import subprocess
import sys

import pytest

from conjure.interpreters.system.processes import child_process, guarded, start_process, stop_process
from tests.tools.watch import STUBBORN, Witness, until


@pytest.fixture
def witness(tmp_path):
    return Witness(tmp_path / "pipe")


def stubborn(witness):
    return [sys.executable, "-S", "-c", STUBBORN, str(witness.path)]


def test_streams_and_the_exit_code_pass_through():
    done = subprocess.run(guarded(["sh", "-c", "cat; echo e >&2; exit 3"]), input=b"o", capture_output=True)
    assert (done.stdout, done.stderr, done.returncode) == (b"o", b"e\n", 3)


def test_sigint_reaches_the_command():
    script = "trap 'exit 7' INT; echo up; while :; do sleep 0.05; done"
    with subprocess.Popen(guarded(["sh", "-c", script]), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 7


def test_a_missing_program_is_named():
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        asyncio.run(start_process(["no-such-program"]))


@pytest.mark.slow
@pytest.mark.parametrize("gently", [False, True])
def test_nothing_remains_after_cancellation(witness, gently):
    async def hold():
        async with child_process(stubborn(witness), gently=gently) as process:
            await process.wait()

    async def scenario():
        task = asyncio.create_task(hold())
        await asyncio.to_thread(witness.wait_started)
        assert not witness.all_gone()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(scenario())
    until(witness.all_gone)


def test_nothing_remains_when_the_guard_is_killed(witness):
    with subprocess.Popen(guarded(stubborn(witness))) as process:
        witness.wait_started()
        process.kill()
    until(witness.all_gone)


@pytest.mark.slow
def test_nothing_remains_when_the_owner_is_killed(witness):
    owner = (
        "import subprocess, sys; from conjure.interpreters.system.processes import guarded;"
        "subprocess.run(guarded(sys.argv[1:]))"
    )
    with subprocess.Popen([sys.executable, "-c", owner, *stubborn(witness)]) as process:
        witness.wait_started()
        process.kill()
        until(witness.all_gone)


@pytest.mark.slow
def test_a_stop_at_any_moment_of_the_start_leaves_nothing():
    async def scenario():
        for delay_ms in range(0, 60, 6):
            process = await start_process(["sleep", "200"])
            await asyncio.sleep(delay_ms / 1000)
            process.send_signal(signal.SIGTERM)
            # EOF comes only when no process holds the pipe.
            assert await asyncio.wait_for(process.stdout.read(), 60) == b""
            await stop_process(process)

    asyncio.run(scenario())


def test_a_flood_that_nobody_reads_does_not_block_the_stop():
    async def scenario():
        async with child_process(["yes"]) as process:
            await process.stdout.read(1)
        return process.returncode

    assert asyncio.run(scenario()) == 128 + signal.SIGKILL
