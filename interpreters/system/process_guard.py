"""Runs a command so that none of its descendants outlives it, or the process that asked for it.

    owner -> front -> keeper -> command

The front is what the owner sees: it passes signals on and exits as the command did. The keeper, in a
session of its own, does the killing. They are two because SIGKILL may hit the front or its whole group;
the keeper then sees their pipe close. Given a note, the keeper also lists there what the command writes.

This file is run as a script, and imports little to start quickly.
"""

import os
import select
import signal
import sys
import time

GRACE_S = 2.0  # between SIGTERM and SIGKILL
POLL_S = 0.2
KILL_NOW = signal.SIGUSR2
SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, KILL_NOW}
PR_SET_CHILD_SUBREAPER = 36


def main(owner: int, note: str, top: str, argv: list[str]) -> None:
    # A signal that comes while we fork waits until each side has its own handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    parent = os.getppid()
    lifeline, held = os.pipe()
    keeper = os.fork()
    if keeper == 0:
        os.close(held)
        os._exit(keep(argv, lifeline, note, top))
    os.close(lifeline)
    signals = listen()
    while True:
        if select.select([signals], [], [], POLL_S)[0]:
            for number in set(os.read(signals, 256)) - {signal.SIGCHLD}:
                os.kill(keeper, number)
        ended, status = os.waitpid(keeper, os.WNOHANG)
        if ended:
            os._exit(exit_code(status))
        if os.getppid() != parent or not send(owner, 0):
            os._exit(1)


def keep(argv: list[str], lifeline: int, note: str, top: str) -> int:
    os.setsid()
    adopt_orphans()
    sys.path.append(os.path.dirname(__file__))
    writes = __import__("write_watch").Watch(note, top) if note else None
    command = os.fork()
    if command == 0:
        execute(argv)
    try:
        if writes:
            writes.start()
        return watch(command, lifeline)
    finally:
        kill_descendants(command)


def execute(argv: list[str]) -> None:
    os.setsid()
    for number in (*SIGNALS, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        os.write(2, os.fsencode(f"cannot run {argv[0]}: {error.strerror}\n"))
    os._exit(127)


def watch(command: int, lifeline: int) -> int:
    """Returns when the command has exited, or must be killed."""
    signals = listen()
    deadline = None
    while True:
        left = None if deadline is None else max(0.0, deadline - time.monotonic())
        ready = select.select([signals, lifeline], [], [], left)[0]
        received = set(os.read(signals, 256)) if signals in ready else set()
        if not ready or lifeline in ready or KILL_NOW in received:
            return 128 + signal.SIGKILL
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == command:
                return exit_code(child[1])
        if signal.SIGINT in received:
            send(command, signal.SIGINT)
        if received & {signal.SIGTERM, signal.SIGHUP} and deadline is None:
            deadline = time.monotonic() + GRACE_S
            if not send(-command, signal.SIGTERM):  # it has not made its group yet
                send(command, signal.SIGTERM)


def kill_descendants(command: int) -> None:
    """Each round orphans the next generation, which makes it our children."""
    send(-command, signal.SIGKILL)
    try:
        if os.waitpid(command, os.WNOHANG)[0] == 0:
            send(command, signal.SIGKILL)
            send(-command, signal.SIGKILL)
    except ChildProcessError:
        pass  # already reaped
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for child in children():
                    send(child, signal.SIGKILL)
                time.sleep(0.005)
    except ChildProcessError:
        return


def children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def adopt_orphans() -> None:
    """Linux only. Elsewhere a descendant that leaves the command's process group is not found."""
    if sys.platform == "linux":
        try:
            import ctypes
        except ImportError:
            return
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def listen() -> int:
    """A pipe that yields signal numbers. Also lets go of the standard streams, so that EOF passes."""
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    return reader


def send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:])
