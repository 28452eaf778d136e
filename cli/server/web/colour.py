"""Syntax colours, made in a process of their own.

Some of Pygments' patterns take minutes on odd text. Meanwhile they hold the interpreter's lock, which would
freeze every session of this process, and only a signal to the main thread can stop them.
"""

import atexit
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from html import escape

FIRST_S = 0.5  # of CPU, which allows for loading the lexers of embedded languages
AGAIN_S = 0.01  # for a language that has already run out of time
PER_CHAR_S = 20e-6


class Colourer:
    """Its process starts on first use, and ends when its input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.close)

    def html(self, text: str, language: str) -> str:
        """Plain if the language is unknown, or if colouring fails or takes too long."""
        with self._lock:
            try:
                coloured = self._ask(json.dumps([text, language]).encode())
            except (OSError, ValueError):
                self.close()
                coloured = None
        return escape(text) if coloured is None else coloured

    def _ask(self, line: bytes) -> str | None:
        if self._process is None:
            pipe, argv = subprocess.PIPE, [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(
                argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(line + b"\n")
        self._process.stdin.flush()
        answer: str | None = json.loads(self._process.stdout.readline())
        return answer

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()


class _OutOfTime(BaseException):
    pass


def _serve() -> None:
    from pygments import highlight
    from pygments.formatters.html import HtmlFormatter
    from pygments.lexers import get_lexer_by_name, get_lexer_for_filename
    from pygments.util import ClassNotFound

    def stop(*_: object) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGPROF, stop)
    formatter, slow = HtmlFormatter(nowrap=True, classprefix="t-"), set[str]()
    for line in sys.stdin:
        (text, language), coloured = json.loads(line), None
        with suppress(ClassNotFound):
            lexer = (get_lexer_for_filename if "." in language else get_lexer_by_name)(
                language, stripnl=False
            )
            allowed = (AGAIN_S if lexer.name in slow else FIRST_S) + len(text) * PER_CHAR_S
            try:
                signal.setitimer(signal.ITIMER_PROF, allowed)
                coloured = highlight(text, lexer, formatter)
                signal.setitimer(signal.ITIMER_PROF, 0)
            except _OutOfTime:
                slow.add(lexer.name)
        print(json.dumps(coloured), flush=True)


if __name__ == "__main__":
    _serve()
