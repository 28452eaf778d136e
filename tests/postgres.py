"""A real PostgreSQL on loopback, with a password, in a folder of its own."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import psycopg

from tests.real import CACHE, conda_prefix, program

PASSWORD = "made-up-8c1f:x"
VERSION = "18"


class Postgres:
    def __init__(self, folder):
        self.bin, self.data = (
            conda_prefix(f"postgresql-{VERSION}", f"postgresql={VERSION}") / "bin",
            folder / "data",
        )
        # It refuses to run as root. As another user of a namespace, it can still read what root installed.
        self._as_user = [program("unshare"), "--map-user=1000", "--map-group=1000"] * (os.geteuid() == 0)
        self._log, self._numbers, self._process = folder / "log", count(), None
        (folder / "password").write_text(PASSWORD)
        flags = [
            "-U",
            "desk",
            "-A",
            "scram-sha-256",
            f"--pwfile={folder / 'password'}",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        self._run("initdb", "-D", self.data, *flags, "--locale=C").wait()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def _run(self, name, *args):
        with self._log.open("ab") as log:
            words = [*self._as_user, self.bin / name, *args]
            return subprocess.Popen(words, stdout=log, stderr=log, env={"PATH": os.defpath})

    def url(self, name="postgres", port=None):
        return f"postgresql://desk:{PASSWORD}@127.0.0.1:{port or self.port}/{name}"

    def start(self):
        flags = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._process, give_up = self._run("postgres", "-D", self.data, *flags), time.monotonic() + 120
        while True:
            with suppress(psycopg.OperationalError):
                return psycopg.connect(self.url()).close()
            assert self._process.poll() is None and time.monotonic() < give_up, self._log.read_text()[-3000:]
            time.sleep(0.05)

    def stop(self, *, crash=False):
        """After a crash it recovers from its own log, as it would after a power cut."""
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(120)

    @contextmanager
    def away(self):
        self.stop(crash=True)
        try:
            yield
        finally:
            self.start()

    def cpu(self):
        """Seconds, of all its processes."""
        server = psutil.Process(self._process.pid)
        for _ in range(100):
            with suppress(psutil.NoSuchProcess):  # one has just ended, and its time is now the server's
                return sum(sum(one.cpu_times()[:4]) for one in (*server.children(), server))
        raise AssertionError("PostgreSQL's processes keep ending.")

    def new_database(self):
        query(self.url(), f"CREATE DATABASE {(name := f'store_{next(self._numbers)}')}")
        return self.url(name)


def query(url, statement, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def running_postgres():
    CACHE.mkdir(exist_ok=True)
    with TemporaryDirectory(
        prefix="postgres-", dir=CACHE
    ) as folder:  # on a disk, where a sync costs something
        server = Postgres(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop(crash=True)
