"""The keys between two lines of `---` at the top of a skill's or an agent's file. They are often not YAML."""

import re
import textwrap

from conjure.support.errors import ConfigError
from conjure.support.values import repair

MAX_ENTRY_CHARS = 20_000
_OPENING = re.compile(r"\s*---[^\S\n]*\n")
_CLOSING = re.compile(r"^(---|\.\.\.)[^\S\n]*$", re.M)
_KEY = re.compile(r"""^["']?([A-Za-z][\w-]*)["']?[^\S\n]*:""", re.M)


def split(text: str) -> tuple[dict[str, str], str] | None:
    """Each key with what is written after it, and the body. One bad entry so spoils no other."""
    if not (opening := _OPENING.match(text)):
        return None
    if not (closing := _CLOSING.search(text, opening.end())):
        raise ConfigError("its front matter has no closing line of ---")
    parts = _KEY.split(textwrap.dedent(text[opening.end() : closing.start()].replace("\xa0", " ")))
    return dict(zip(parts[1::2], parts[2::2], strict=True)), text[closing.end() :]


def as_line(written: str) -> str:
    """As YAML reads it, or else as it was typed: a description often holds an unquoted `: `."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    written = written[:MAX_ENTRY_CHARS]
    try:
        node = YAML(typ="base", pure=True).compose(f"key: {written}").value[0][1]
    except (YAMLError, RecursionError, ValueError, OverflowError):
        node = None
    text = repair(node.value) if node and node.id == "scalar" else re.sub(r"^\s*[|>][+-]?\s", "", written)
    return " ".join(text.split())


def as_words(written: str) -> str:
    """A list of names in any of its spellings, without its comments and punctuation."""
    return " ".join(re.sub(r"""(?m)(?:^|(?<=\s))(?:#.*|-(?=\s))|[]["',]""", " ", written).split())
