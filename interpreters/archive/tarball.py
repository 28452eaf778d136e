"""Packs a folder into a .tar.gz that is the same every time, and unpacks one that nobody vouches for."""

import gzip
import os
import shutil
import tarfile
import zlib
from pathlib import Path

from conjure.support.errors import ConfigError, JournalError

LIMIT_VARIABLE = "CONJURE_ARCHIVE_MAX_MB"
DEFAULT_MAX_MB = 2048
MAX_ENTRIES = 200_000
MAX_DEPTH = 100
_MB = 1024 * 1024


def pack(folder: Path, target: Path, root: str) -> None:
    """Headers carry no owner and no time."""
    with (
        target.open("wb") as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.PAX_FORMAT) as tar,
    ):
        for path in [folder, *sorted(folder.rglob("*"))]:
            entry = tarfile.TarInfo(str(root / path.relative_to(folder)))
            if path.is_dir():
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                tar.addfile(entry)
            else:
                entry.size = path.stat().st_size
                with path.open("rb") as content:
                    tar.addfile(entry, content)


def unpack(archive: Path, into: Path) -> Path:
    """Returns the archive's one top folder. Only plain files and folders under it are written."""
    limit = _limit()
    try:
        with _Bounded(archive, limit) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            root = _extract(tar, stream, into, limit)
            stream.expect(limit + _MB)
            while stream.read(_MB):  # the checksum is at the very end
                pass
    except _Refusal as refusal:
        raise JournalError(f"{archive.name} was refused: {refusal}.", code="archive") from None
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError) as error:
        raise JournalError(
            f"{archive.name} is damaged, or is not a .tar.gz ({error}). Ask for a new copy.", code="archive"
        ) from None
    return into / root


class _Refusal(Exception):
    pass


class _Bounded(gzip.GzipFile):
    """tarfile reads an extended header whole, whatever size it claims, before we see its entry."""

    def __init__(self, path: Path, limit: int) -> None:
        super().__init__(path, "rb")
        self._limit, self._allowed = limit, _MB

    def expect(self, size: int) -> None:
        """So much content may be read next, and then one entry's headers."""
        self._allowed = size + _MB

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self._allowed:
            raise _Refusal("it has a header of more than 1 MB")
        self._allowed -= size
        _check_size(self.tell(), self._limit)
        return super().read(size)


def _extract(tar: tarfile.TarFile, stream: _Bounded, into: Path, limit: int) -> str:
    root = None
    for number, entry in enumerate(tar, 1):
        stream.expect(0)
        parts = [part for part in entry.name.split("/") if part not in ("", ".")]
        name = ascii(entry.name[:200])
        if number > MAX_ENTRIES:
            raise _Refusal(f"it has more than {MAX_ENTRIES:,} entries")
        if entry.isdir() and not parts:
            continue
        if entry.isfile() and len(parts) == 1 and parts[0].startswith("._"):
            continue  # what macOS adds when someone packs an export again
        root = root or "".join(parts[:1])
        if entry.name.startswith("/") or ".." in parts or parts[:1] != [root]:
            raise _Refusal(f"its entry {name} lies outside the archive's own folder")
        if not (entry.isdir() or entry.isfile()) or entry.issparse():
            raise _Refusal(f"its entry {name} is a link or a special file")
        if len(parts) > MAX_DEPTH:
            raise _Refusal(f"its entry {name} is more than {MAX_DEPTH} folders deep")
        _check_size(entry.offset_data + entry.size, limit)
        path = into.joinpath(*parts)
        try:
            (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if content := tar.extractfile(entry):
                stream.expect(entry.size)
                with path.open("xb") as file:
                    shutil.copyfileobj(content, file)
        except (FileExistsError, NotADirectoryError):
            raise _Refusal(f"its entry {name} clashes with an earlier one") from None
        except gzip.BadGzipFile:
            raise
        except OSError as error:
            raise _Refusal(f"its entry {name} cannot be unpacked ({error.strerror})") from None
    if root is None:
        raise _Refusal("it is empty")
    return root


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise _Refusal(
            f"it unpacks to more than {limit // _MB:,} MB. If you trust it, raise {LIMIT_VARIABLE}"
        )


def _limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_MAX_MB)
    if not text.isdecimal():
        raise ConfigError(f"{LIMIT_VARIABLE} must be a whole number of megabytes, not {text!r}.")
    return int(text) * _MB
