"""Takes secrets, local paths and the user's name out of text and JSON."""

import base64
import getpass
import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote

from attrs import fields, has

from conjure.kernel import commands, events, models, spec

FRAGMENT_CHARS = 16  # of a long secret that was cut short

# Keys that we were never told of, known by their shape. Group 1, where there is one, is kept.
_SHAPES = tuple(
    re.compile(pattern)
    for pattern in (
        r"()-----BEGIN (?>[A-Z ]*?PRIVATE KEY)[A-Z ]*-----(?:[\w\s+/=:,\\]|-(?!-))*+"
        r"(?:-----END [A-Z ]*-----)?",
        r"((?<![A-Za-z0-9])|(?<=\\[nrt]))"
        r"(?:sk-(?=[\w-]{0,60}[\dA-Z])|gsk_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AIza|[sr]k_live_)[\w-]{16,}",
        r"()\b(?:hf_[A-Za-z0-9]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b"
        r"|eyJ(?:(?!-eyJ)[\w-]){10,}+\.eyJ[\w-]{10,}+\.[\w-]+)",  # each scan ends where the next could start
        r"(\b[Bb]earer )(?=[\w.~+/=-]{0,60}\d)[\w.~+/=-]{16,}",
        r"(://[^/\s:@\[]{0,100}:)[^/\s@\[$]{1,200}(?=@)",
        r"((?:KEY|TOKEN|SECRET|PASSWORD|api_?[kK]ey|password)\\?[\"']? ?[=:] ?\\?[\"']?)"
        r"(?=[\w.+/=-]{0,60}\d)[\w.+/=-]{12,}",
    )
)
_ANY_SHAPE = re.compile(
    r"-----BEGIN|sk-|k_|gh[pousr]_|_pat_|glpat-|xox|AIza|hf_|A[KS]IA|eyJ|earer |://|KEY|TOKEN|SECRET|PASSWORD"
    r"|api_?[kK]ey|password"
)
# A path starts where no name runs into it. Text that holds JSON has a literal \n before one.
_START = r"(?:(?<![\w.~\]/-])|(?<=\\[nrt])|(?<=://))"
_ANY_HOME = re.compile(rf"{_START}/(?:home|Users)/[\w-]+(?:\.[\w-]+)*")

# Names of accounts rather than of people, and words that the log's own structure is made of.
_WORDS = """
seq cmd same more error omitted handle offset
root user admin administrator ubuntu debian runner vagrant docker guest nobody default test dev app conjure
self parent caller api auto local offline scripted managed codex openai google anthropic type text code
result address item items value path content command string object array number request note reply failure
step end allow ask deny once session pure script secret home tmp project workspace
"""


@cache
def _common_words() -> frozenset[str]:
    """A user called max must not cost the log its `max_tokens`."""
    names = [_WORDS, *events.EVENTS, *commands.COMMANDS]
    for module in (events, commands, models, spec):
        for value in vars(module).values():
            if isinstance(value, type) and has(value):
                names += [field.name for field in fields(value)]
            names += [word for word in get_args(value) if isinstance(word, str)]
    return frozenset(re.split(r"[\s_]+", " ".join(names)))


class Scrubber:
    """`places` maps folders to the word that stands for each. `counts` says how much was replaced."""

    def __init__(self, secrets: Iterable[str], places: Mapping[str, str], users: Iterable[str] = ()) -> None:
        self.counts: Counter[str] = Counter()
        self._secrets = _any_of(pattern for secret in secrets for pattern in _secret_patterns(secret))
        self._places = {
            spelling: word
            for path, word in places.items()
            if len(path) > 1
            for spelling in (path, *(_spellings(path) if path.count("/") > 1 else ()))
        }
        self._paths = _any_of(
            # A short path such as /root could also be the end of a longer one, or part of an agent's id.
            rf"{_START}{re.escape(path)}(?![\w-])"
            if path.count("/") == 1 == path.startswith("/")
            else re.escape(path) + r"(?![\w-])"
            for path in self._places
        )
        names = {name for name in users if len(name) > 2 and name.casefold() not in _common_words()}
        self.skips_user_name = bool(set(users) - names - {"root", "user"})  # those name nobody
        words = "|".join(map(re.escape, sorted(names)))
        self._users = re.compile(rf"(?i)(?:(?<![^\W_])|(?<=\\[nrt]))(?:{words})(?![^\W_])") if names else None
        self._clean: set[str] = set()

    def text(self, text: str) -> str:
        if text in self._clean:
            return text
        scrubbed = self._replace("secrets", self._secrets, "[secret]", text)
        if _ANY_SHAPE.search(scrubbed):
            for shape in _SHAPES:
                scrubbed = self._replace("secrets", shape, r"\1[secret]", scrubbed)
        if "/" in scrubbed or "%2F" in scrubbed:
            scrubbed = self._replace("paths", self._paths, lambda m: f"[{self._places[m[0]]}]", scrubbed)
            scrubbed = self._replace("paths", _ANY_HOME, "[home]", scrubbed)
        scrubbed = self._replace("user_names", self._users, "[user]", scrubbed)
        if len(text) < 64 and scrubbed == text:  # keys and ids come again and again
            if len(self._clean) > 20_000:
                self._clean.clear()
            self._clean.add(text)
        return scrubbed

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if not isinstance(value, dict):
            return value
        scrubbed, clashes = {}, 0
        for key, item in value.items():
            name = plain = self.text(key)
            while name != key and (name in scrubbed or name in value):  # two secrets must stay two keys
                clashes += 1
                name = f"{plain}'{clashes if clashes > 1 else ''}"
            scrubbed[name] = self.value(item)
        return scrubbed

    def finds_in(self, data: bytes) -> bool:
        """Whether a binary file shows a secret or a local path, which cannot be cut out of it safely."""
        texts = [data.decode(errors="replace"), data.replace(b"\0", b"").decode(errors="replace")]
        patterns = [self._secrets, self._paths, _ANY_HOME, *_SHAPES[:3]]
        return any(pattern.search(text) for pattern in patterns if pattern for text in texts)

    def _replace(self, kind: str, pattern: re.Pattern[str] | None, by: Any, text: str) -> str:
        if pattern is None:
            return text
        text, number = pattern.subn(by, text)
        if number:
            self.counts[kind] += number
        return text


def local_scrubber(secrets: Iterable[str], places: Mapping[Path, str]) -> Scrubber:
    """A scrubber that also knows this machine's home and temporary folders, and who is logged in."""
    known: dict[str, str] = {}
    for path, word in [*places.items(), (Path(tempfile.gettempdir()), "tmp"), (Path.home(), "home")]:
        known |= dict.fromkeys((str(path.absolute()), str(path.resolve())), word)
    known.pop("/tmp", None)  # it says nothing about this machine
    users = {Path.home().name} if Path.home().parent.name in ("home", "Users") else set()
    with suppress(KeyError, OSError):  # a container's user may have no name
        users.add(getpass.getuser())
    return Scrubber(secrets, known, users)


def _spellings(text: str) -> set[str]:
    """As it is, inside JSON, and inside a URL."""
    in_json = json.dumps(text)[1:-1]
    escaped = text.encode(errors="replace")
    return {text, in_json, in_json.replace("/", "\\/"), quote(escaped), quote(escaped, safe="")}


def _secret_patterns(secret: str) -> list[str]:
    encoded = base64.b64encode(secret.encode(errors="replace")).decode().rstrip("=")[:-1]
    patterns = [re.escape(spelling) for spelling in _spellings(secret)] + [re.escape(encoded) + r"\w?=*"]
    if len(secret) >= FRAGMENT_CHARS * 3 // 2:
        patterns += [re.escape(secret[:FRAGMENT_CHARS]) + r"[\w-]*", re.escape(secret[-FRAGMENT_CHARS:])]
    return patterns


def _any_of(patterns: Iterable[str]) -> re.Pattern[str] | None:
    """Longest first, so that nothing is left half replaced by something shorter."""
    ordered = sorted(set(patterns), key=lambda pattern: (-len(pattern.removeprefix(_START)), pattern))
    return re.compile("|".join(ordered)) if ordered else None
