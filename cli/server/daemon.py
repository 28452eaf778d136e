"""Finding the process that serves a session, and starting one that outlives the terminal."""

import itertools
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from attrs import asdict

from conjure.cli.server.address import FILE_NAME, Address, addresses_in, read_address
from conjure.cli.server.client import Client
from conjure.interpreters.store.locations import database_at
from conjure.support.errors import ConfigError, ConjureError

LOG_NAME = "daemon.log"
START_LIMIT_S = 300
_READY = "CONJURE_READY_FD"


def find(session_dir: Path) -> Client | None:
    address = read_address(session_dir)
    return Client(session_dir, address) if address else None


def live_sessions(store: Path, *, replays: bool = False) -> list[Client]:
    """What is being served from a store, the one last started first."""
    kinds = ("sessions", "viewers") if replays else ("sessions",)
    files = ((kind, path) for kind in kinds for path in (addresses_in(store) / kind).glob(f"*/{FILE_NAME}"))
    clients = [client for kind, path in files if (client := find(store / kind / path.parent.name))]
    return sorted(clients, key=lambda client: -client.address.started)


@contextmanager
def viewer_home(store: Path, name: str) -> Iterator[Path]:
    """A folder for a replay's address, since the session's own may be read-only or in use."""
    names = (name if number == 1 else f"{name}{number}" for number in itertools.count(1))
    home = next(path for path in (store / "viewers" / each for each in names) if not read_address(path))
    made = [path for path in (home, *home.parents) if not path.exists()]
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / ".gitignore").write_text("*\n")
    except OSError:  # it still works, though `quit` will not find it
        home, made = Path(tempfile.mkdtemp(prefix="conjure-")), []
    try:
        yield home
    finally:
        shutil.rmtree(home, ignore_errors=True)
        for path in made[1:]:
            with suppress(OSError):
                path.rmdir()


def detach(args: Sequence[str], *, stdin: str = "") -> Client:
    """Runs `conjure *args` in the background, and returns once it serves its session."""
    store = next((Path(arg.partition("=")[2]) for arg in args if arg.startswith("--store=")), Path())
    variables = {}
    if database := database_at(store):  # any user can read a process's arguments
        args, variables = (
            [arg for arg in args if arg != f"--store={store}"],
            {"CONJURE_STORE": database.url.text},
        )
    reading, writing = os.pipe()
    with open(reading, "rb") as ready, tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as given:
        given.write(stdin.encode("utf-8", "replace"))
        given.seek(0)
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "conjure.cli", *args],
                stdin=given,
                stdout=subprocess.DEVNULL,
                stderr=log,
                env=os.environ | variables | {_READY: f"{writing} {os.getpid()}"},
                pass_fds=[writing],
                start_new_session=True,
            )
        finally:
            os.close(writing)
        try:
            if not select.select([ready], [], [], START_LIMIT_S)[0]:
                raise ConjureError(f"The daemon did not start within {START_LIMIT_S} s, and was stopped.")
            line = ready.readline()
        except BaseException:
            child.terminate()
            raise
        if not line:
            code = child.wait()
            log.seek(0)
            said = log.read().decode("utf-8", "replace").strip().rpartition("Error: ")[2]
            raise (ConfigError if code == 2 else ConjureError)(said or f"The daemon ended with code {code}.")
    threading.Thread(target=child.wait, daemon=True).start()  # or it would linger as our zombie
    report = json.loads(line)
    home = Path(report["home"])
    return Client(store / home.parent.name / home.name if database else home, Address(**report["address"]))


def report_ready(home: Path, address: Address) -> None:
    """In a daemon, moves stderr to the session's folder and tells `detach` where we are."""
    number, _, launcher = os.environ.pop(_READY, "").partition(" ")
    if launcher != str(os.getppid()):  # also in a daemon's own children, which may inherit the variable
        return
    sys.stderr.flush()
    with open(os.open(home / LOG_NAME, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
        with open(2, "rb", closefd=False) as so_far:
            so_far.seek(0)
            shutil.copyfileobj(so_far, log)
        log.flush()
        os.dup2(log.fileno(), 2)
    with open(int(number), "w") as ready:
        print(json.dumps({"home": str(home), "address": asdict(address)}), file=ready)
