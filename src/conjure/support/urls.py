"""One reading of a URL, so that the host which is permitted is the host which is reached."""

import re
from ipaddress import ip_address
from urllib.parse import urlsplit

PORTS = {"http": 80, "https": 443}
HOST = re.compile(r"[a-z0-9._:-]{1,253}")
MAX_URL = 8192
LOOPBACK = ("localhost", "127.0.0.1", "::1")


def host_and_port(url: object) -> tuple[str, int]:
    """The host in lower-case ASCII. Raises ValueError, in words for whoever wrote the URL."""
    if not isinstance(url, str) or len(url) > MAX_URL:
        raise ValueError(f"A URL is text of at most {MAX_URL:,} characters.")
    if any(c < " " or c == "\x7f" for c in url) or url != url.strip():
        raise ValueError("A URL cannot hold control characters, nor begin or end with a space.")
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").encode("idna").decode().lower().rstrip("."), parts.port
    except ValueError:
        raise ValueError("The URL's host or port is not valid.") from None
    if parts.scheme not in PORTS:
        raise ValueError("Give a whole URL that begins with https:// or http://.")
    if "@" in parts.netloc:
        raise ValueError("A URL cannot hold a user name or password.")
    if not HOST.fullmatch(host) or port == 0:
        raise ValueError("The URL's host or port is not valid.")
    return host, port or PORTS[parts.scheme]


def domain(host: str, port: int) -> str:
    """What an approval covers. A site's two usual ports are one domain."""
    return host if port in PORTS.values() else f"{host}:{port}"


def domain_of(url: object) -> str | None:
    try:
        return domain(*host_and_port(url))
    except ValueError:
        return None


def shows_its_address(host: str) -> bool:
    """Whether a reader can tell where it leads. Any other name may be pointed anywhere by its owner."""
    try:
        ip_address(host)
    except ValueError:
        return host == "localhost"
    return True


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in LOOPBACK
