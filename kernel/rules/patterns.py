"""Permissions for some of a tool's calls, such as `Bash(pytest *)` or `Network(*.example.org)`.

Of the patterns that match, the strictest holds. Where none does, the tool's own permission holds.
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from conjure.kernel.spec import PERMISSIONS
from conjure.support.shell_commands import read_command

Patterns = dict[str, str]  # pattern -> level


def split_key(key: str) -> tuple[str, str | None]:
    """A permission's tool, and its pattern if it has one."""
    tool, bracket, rest = key.partition("(")
    return (tool, rest[:-1]) if bracket and rest.endswith(")") else (key, None)


def patterns_of(permissions: Mapping[str, str], tool: str) -> Patterns:
    keys = ((split_key(key), level) for key, level in permissions.items() if "(" in key)
    return {pattern: level for (name, pattern), level in keys if name == tool and pattern is not None}


def strictest(levels: Iterable[str]) -> str:
    return min(levels, key=PERMISSIONS.index)


def _forms(pattern: str) -> tuple[str, ...]:
    """`pytest *` also stands for `pytest` alone. Claude Code writes the same as `pytest:*`."""
    return (f"{pattern[:-2]} *", pattern[:-2]) if pattern.endswith((" *", ":*")) else (pattern,)


def _matching(patterns: Patterns, *texts: str) -> list[str]:
    """Only `*` is special."""
    return [
        level
        for pattern, level in patterns.items()
        for form in _forms(pattern.replace("[", "[[]").replace("?", "[?]"))
        if any(fnmatchcase(text, form) for text in texts)
    ]


def level_for_pattern(patterns: Patterns, base: str, pattern: str) -> str:
    """What holds for all that `pattern` matches, unless a stricter pattern matches some of it."""
    return strictest(strictest(_matching(patterns, form) or [base]) for form in _forms(pattern))


def level_for_command(patterns: Patterns, base: str, command: object) -> str:
    """Each part of a compound command needs its own permission."""
    line = read_command(command if isinstance(command, str) else "$unknown")
    limits = {pattern: level for pattern, level in patterns.items() if level != "allow"}
    levels = [level for part in line.parts for level in _matching(patterns, part) or [base]]
    levels += _matching(limits, *line.wrapped)
    if line.is_opaque:  # it may run anything, including what a pattern was meant to stop
        levels += [base, "ask"] if limits else [base]
    return strictest(levels or [base])


def level_for_domain(patterns: Patterns, base: str, host: str, port: int) -> str:
    lower = {pattern.lower(): level for pattern, level in sorted(patterns.items(), key=_laxest_first)}
    return strictest(_matching(lower, host, f"{host}:{port}") or [base])


def names_domain(patterns: Patterns, host: str, port: int) -> bool:
    """Whether it is allowed by its own name, and not only by a wildcard."""
    return any(
        level == "allow" and key.lower() in (host, f"{host}:{port}") for key, level in patterns.items()
    )


def _laxest_first(entry: tuple[str, str]) -> int:
    return -PERMISSIONS.index(entry[1])
