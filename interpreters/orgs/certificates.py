"""Which certificates still hold. A revocation is a fact in a session's log, so no crash can lose one."""

from contextlib import suppress
from pathlib import Path

from conjure.interpreters.store.files import JOURNAL
from conjure.interpreters.store.org_records import Records, Row
from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.system.clock import now
from conjure.kernel.events import Routed
from conjure.support.errors import JournalError
from conjure.support.values import digest

SLACK = 60_000_000  # microseconds by which a file's time may lag the clock


def persona_digest(persona: str) -> str:
    return digest(persona.encode())


def reviewed(store: Path, org: str | None = None) -> list[Row]:
    """Every certificate, with a `status` of valid, expired or revoked."""
    records = Records(store)
    found = records.certificates(org)
    for certificate in found:
        moment = now()
        if not certificate["revoked"] and moment < certificate["expires"]:
            certificate["revoked"] = _revoked_in(store, certificate)
            records.review(certificate["id"], moment, certificate["revoked"])
        expired = moment >= certificate["expires"]
        certificate["status"] = "revoked" if certificate["revoked"] else "expired" if expired else "valid"
    return found


def _revoked_in(store: Path, certificate: Row) -> str | None:
    for journal in sorted((store / "sessions").glob(f"*/{JOURNAL}")):
        with suppress(OSError, JournalError):  # a damaged log counts as far as it can be read
            if journal.stat().st_mtime_ns // 1000 < certificate["checked"] - SLACK:
                continue
            with journal.open("rb") as lines:
                if not any(certificate["id"].encode() in line and b"routed" in line for line in lines):
                    continue
            events = JournalReader(journal.parent).events()
            if any(isinstance(event, Routed) and event.certificate == certificate["id"] for event in events):
                return f"a check failed in session {journal.parent.name}"
    return None
