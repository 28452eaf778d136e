"""A database's URL, which is never shown with its password."""

import re
from urllib.parse import unquote

from attrs import field, frozen

from conjure.support.errors import ConfigError

_ANY_URL = re.compile(r"\s*([A-Za-z][\w+.-]+)://")
_OURS = re.compile(r"(?i)postgres(ql)?(\+\w+)?")  # SQLAlchemy's URLs name a driver too
_BEFORE_HOST = re.compile(r"(?s)(?<=://)([^:/?]*):(.*)@")
_SCHEME = "postgresql://"
_QUERY = re.compile(r"/[^/?@]*\?\w+=")
_IN_QUERY = re.compile(r"(?i)([?&]\w*(?:password|secret)=)([^&]*)")
_QUOTED = re.compile(r"(?i)(postgres[\w+]*:/+[^:/@\s]*:)\S*@")
_FLATTENED = re.compile(r"(?i)\s*postgres(ql)?(\+\w+)?:/|.*\b(dbname|password)=")


@frozen
class DatabaseUrl:
    text: str = field(repr=False)
    shown: str
    passwords: tuple[str, ...] = field(repr=False)

    def mask(self, text: str) -> str:
        for password in self.passwords:
            text = re.sub(rf"(?<!\w){re.escape(password)}(?!\w)", "***", text)
        return text


def parse(text: str) -> DatabaseUrl | None:
    """None if it names a folder. No error quotes it, since a URL that is wrong may still hold a password."""
    if (scheme := _ANY_URL.match(text)) is None:
        if _FLATTENED.match(text):
            raise ConfigError("Give a database as text, in the form postgresql://USER:PASSWORD@HOST/NAME.")
        return None
    if not _OURS.fullmatch(scheme[1]):
        raise ConfigError(f"A store is a folder or a postgresql:// URL, and not a {scheme[1]}:// URL.")
    text = _SCHEME + text[scheme.end() :].strip()
    passwords = [found[2] for found in _IN_QUERY.finditer(text)]
    shown = _IN_QUERY.sub(r"\1***", text)
    place = shown[: query.start()] if (query := _QUERY.search(shown, len(_SCHEME))) else shown
    if login := _BEFORE_HOST.search(place):
        if re.search(
            "[@/]", login[1] + login[2]
        ):  # libpq would take the rest of it for the host, and look that up
            raise ConfigError("In the store's URL, write an @ in the user or password as %40, and / as %2F.")
        passwords.append(login[2])
        shown = f"{_SCHEME}{login[1]}:***@{shown[login.end() :]}"
    forms = {form for password in passwords for form in (password, unquote(password)) if form}
    return DatabaseUrl(text, shown, tuple(sorted(forms, key=len, reverse=True)))


def without_passwords(text: str) -> str:
    """For a message that may quote a URL which was given in the wrong place, perhaps as a path."""
    return _IN_QUERY.sub(r"\1***", _QUOTED.sub(r"\1***@", text)) if "postgres" in text.lower() else text
