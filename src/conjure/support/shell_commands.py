"""A shell command line, taken apart so that permissions can judge each part."""

import re

from attrs import frozen


@frozen
class CommandLine:
    parts: tuple[str, ...]  # all must be allowed: each simple command, assignment and write to a file
    wrapped: tuple[str, ...] = ()  # what those may run in turn, as `env rm x` runs `rm x`. None may be denied
    is_opaque: bool = False  # what it runs cannot be told from its text


def read_command(text: str) -> CommandLine:
    if re.fullmatch(r"[\w./ -]*", text):
        return CommandLine((" ".join(text.split()),))
    return CommandLine((), is_opaque=True)
