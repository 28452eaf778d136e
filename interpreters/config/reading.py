"""What has only one meaning is understood before it is checked: `"$5"`, `Max-Tokens`, `Read, Grep`."""

import re
from collections.abc import Collection
from typing import Any

from conjure.interpreters.config.source import Node
from conjure.interpreters.config.spelling import fold, quoted, spelt

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def text(node: Node) -> str:
    if node.value is None:
        raise ValueError("a value is missing.")
    if node.text is None:
        found = "a mapping" if isinstance(node.value, dict) else "a list"
        raise ValueError(f"this takes a single value, not {found}. If it is text, put it in quotes.")
    if "\0" in node.text:
        raise ValueError("remove the NUL character.")
    return node.text


def quoted_text(node: Node) -> str:
    if isinstance(node.value, int | float):
        raise ValueError("this takes text. Put it in quotes.")
    return text(node)


def word(node: Node) -> str:
    return text(node).strip()


def choice(options: Collection[str], node: Node) -> str:
    return spelt(text(node), options) or text(node)


def flag(node: Node) -> bool | str:
    return _FLAGS.get(fold(text(node)), text(node))


def number(node: Node, unit: str = "", kind: str = "a number") -> float:
    digits = re.sub(unit, "", word(node))
    if re.fullmatch(r"\d+(,\d+)+(\.\d+)?", digits):
        readings = [digits.replace(",", "")]
        readings += [digits.replace(",", ".")] if re.fullmatch(r"\d+,\d+", digits) else []
        raise ValueError(f"a comma makes {quoted(text(node))} unclear. Write {' or '.join(readings)}.")
    try:
        return float(digits)
    except ValueError:
        raise ValueError(f"{quoted(text(node))} is not {kind}.") from None


def usd(node: Node) -> float:
    return number(node, r"(?i)^(us\$|usd|\$)\s*|\s*(usd|\$|dollars?)$", "an amount in USD, such as 2.50")


def items(node: Node) -> Any:
    return node.value if isinstance(node.value, list) else None


def names(node: Node) -> Any:
    if not isinstance(node.value, str):
        return items(node)
    return [Node(name, node.line, name) for name in map(str.strip, node.value.split(",")) if name]


def mapping(node: Node) -> Any:
    return {} if node.value is None else node.value


def section(known: Collection[str], node: Node) -> Any:
    """Keys are respelt in the node itself, so that a line is found by the key's proper name."""
    if not isinstance(entries := mapping(node), dict):
        return entries
    for written in list(entries):
        if (key := spelt(written, known)) and key not in entries:
            entries[key] = entries.pop(written)
    # A known key with no value is as good as absent.
    return {key: child for key, child in entries.items() if child.value is not None or key not in known}
