"""The process that holds V8. It reads one JSON line and writes one, until its input ends.

V8's own memory limit misses typed arrays, so the operating system caps the process as well.
This file runs by its path and imports nothing of conjure.
"""

import json
import os
import resource
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn


def say(message: str) -> None:
    sys.stdout.buffer.write(message.encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def stop(**why: Any) -> NoReturn:
    say(json.dumps({"done": True, **why}))
    os._exit(0)


class Watchdog(threading.Thread):
    """Watches CPU time and memory while the script runs, and sleeps while it waits."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(daemon=True)
        self.settings = settings
        self.running = threading.Event()
        self.deadline = 0.0
        self.most_bytes = self.peak_bytes() + 2 * settings["memory"]

    @staticmethod
    def peak_bytes() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def arm(self) -> None:
        self.deadline = min(time.process_time() + self.settings["cpu"], self.settings["total_cpu"])
        self.running.set()

    def run(self) -> None:
        while self.running.wait():
            if time.process_time() > self.deadline:
                stop(limit="time")
            if self.peak_bytes() > self.most_bytes:  # for systems that ignore RLIMIT_DATA
                stop(limit="memory")
            time.sleep(0.02)


def cap_memory(extra: int) -> None:
    """V8 reserves a terabyte of addresses, so the cap is on writable pages, on top of those it has now."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (held + extra, held + extra))


def main() -> None:
    import py_mini_racer as racer

    settings = json.loads(sys.stdin.buffer.readline())
    source = settings.pop("source")
    v8 = racer.MiniRacer()
    v8.eval(Path(__file__).with_name("prelude.js").read_text().replace("SETTINGS", json.dumps(settings)))
    watchdog = Watchdog(settings)
    watchdog.start()
    v8.set_hard_memory_limit(settings["memory"])
    cap_memory(2 * settings["memory"])

    def run(code: str) -> Any:
        watchdog.arm()
        try:
            return v8.eval(code)
        except (racer.JSOOMException, MemoryError):
            stop(limit="memory")
        except racer.JSEvalException as error:
            stop(thrown=str(error))
        finally:
            watchdog.running.clear()

    # The script begins on line 1, so V8's line numbers are its own.
    run(f"void (__conjure.script = async () => {{'use strict'; {source}\n}})\n//# sourceURL=script.js")
    say("{}")
    for line in sys.stdin.buffer:
        run(f"__conjure.give({json.dumps(line.decode())})")
        say(run("__conjure.take()"))
    os._exit(0)


if __name__ == "__main__":
    main()
