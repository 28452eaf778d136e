"""Reading a SKILL.md. Real ones often break the format's rules, so only the keys that we use count."""

import re

from attrs import frozen

from conjure.interpreters.config import front_matter
from conjure.support.errors import ConfigError

_USED = ("name", "description", "when-to-use", "disable-model-invocation")


@frozen
class SkillFile:
    name: str  # empty if it gives none
    description: str
    body: str
    is_for_models: bool


def parse(text: str) -> SkillFile:
    """Raises a `ConfigError` whose message is the cause."""
    if "\0" in text:
        raise ConfigError("it is not text")
    keys, body = dict[str, str](), text
    if parts := front_matter.split(text):
        entries, body = {key.lower().replace("_", "-"): one for key, one in parts[0].items()}, parts[1]
        keys = {key: front_matter.as_line(entries[key]) for key in _USED if key in entries}
    elif re.search(r"(?mi)^(name|description):", text.lstrip()[:1000].partition("\n#")[0]):
        raise ConfigError("its name and description must stand between two lines of ---, at the very top")
    if not (body := body.strip()):
        raise ConfigError("it holds no instructions")
    description = " ".join(filter(None, (keys.get("description"), keys.get("when-to-use"))))
    is_for_models = keys.get("disable-model-invocation", "").lower() not in ("true", "yes", "on")
    return SkillFile(keys.get("name", ""), description or _first_paragraph(body), body, is_for_models)


def _first_paragraph(body: str) -> str:
    prose = re.sub(r"(?m)^#.*", "", body).strip() or body.lstrip("# ")
    return " ".join(prose.partition("\n\n")[0].split())
