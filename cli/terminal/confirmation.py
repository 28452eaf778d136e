"""Asking the person at the terminal whether a resumed session may have a wider config."""

import sys
import termios
from collections.abc import Sequence

from conjure.cli.common.output import note
from conjure.cli.terminal.approval_prompt import can_ask


def confirm_wider(widenings: Sequence[str]) -> bool:
    if not can_ask():
        return False
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the list was shown is no answer
    note("The config now allows more than this session did:", "bold")
    for line in widenings:
        note(f"  {line}")
    print("Resume with these? y or n: ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
