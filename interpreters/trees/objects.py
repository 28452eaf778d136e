"""A session's own store of git objects. Each checkpoint is one pack, and so costs one trip to the disk.

Our trees hold more than git's own would: exact modes, empty folders, and an entry for whatever is left out.
So any two trees tell a file that was deleted from one that merely went out of sight.
"""

import os
import re
import shutil
import stat
import struct
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from hashlib import sha1
from pathlib import Path
from subprocess import DEVNULL
from typing import IO, Any, NamedTuple, Self

from conjure.interpreters.store.files import sync_folder
from conjure.interpreters.trees import git
from conjure.interpreters.trees.git import FilesError

TREES = "trees"  # below the session's folder
EMPTY = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
FOLDER, LINK, _LEFT_OUT = stat.S_IFDIR | 0o755, stat.S_IFLNK, 0o160000
SALT = ".conjure-salt"  # in every top tree, so that its name in the log cannot test guesses at a password
MAX_PACKS = 32
MAX_CACHED_ENTRIES = 1_000_000
_ENTRY = re.compile(rb"(\d+) ([^\0]+)\0(.{20})", re.DOTALL)
_NAME = re.compile("[0-9a-f]{40}")


class Why(Enum):
    """A reason to leave something out. Trees store its position, so add only at the end."""

    LARGE = "too large"
    UNREADABLE = "unreadable"
    SPECIAL = "not a plain file"
    HIDDEN = "protected, and hidden"
    READ_ONLY = "protected"
    IGNORED = "ignored"
    GIT = "git's own"
    ENVIRONMENT = "installed packages"
    CACHE = "a cache"
    UNEXPORTED = "not exported"


_REASONS = {f"{number:08x}": why for number, why in enumerate(Why, 1)}


class Entry(NamedTuple):
    mode: int
    oid: str

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        """Or a link."""
        return not self.is_folder and self.mode != _LEFT_OUT

    @property
    def why(self) -> Why | None:
        """Why it is left out, if it is."""
        return _REASONS.get(self.oid[-8:]) if self.mode == _LEFT_OUT else None


LEFT_OUT = {why: Entry(_LEFT_OUT, code.zfill(40)) for code, why in _REASONS.items()}
Folder = Mapping[str, Entry]


def left_out_file(why: Why, size: int, mtime_ns: int) -> Entry:
    """Its entry differs once it has been written to, so that a change which is not recorded can be named."""
    return Entry(_LEFT_OUT, f"{size:016x}{mtime_ns % 2**64:016x}{LEFT_OUT[why].oid[-8:]}")


def name_of(data: bytes, kind: bytes = b"blob") -> str:
    return sha1(b"%b %d\0%b" % (kind, len(data), data), usedforsecurity=False).hexdigest()


class Trees:
    """For any thread. Nothing is made on the disk until an object is added."""

    def __init__(self, session_dir: Path, *, fsync: bool = True) -> None:
        self.path, self.fsync = session_dir / TREES, fsync
        self._packs = self.path / "objects/pack"
        self._folders: dict[str, Folder] = {}
        self._cached = 0
        self._reader: Any = None
        self._lock, self._packing = threading.RLock(), threading.Lock()
        self._written: dict[str, dict[str, str]] = {}  # by pack, the objects that we added, with their paths
        self._known: set[str] = set()
        self._salt = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the git that reads for us. A later read starts another."""
        with self._lock:
            if reader := self._reader:
                self._reader = None
                reader.kill()
                reader.communicate()

    def read(self, oid: str) -> bytes:
        with self._lock:
            heading = []
            if _NAME.fullmatch(oid) and (self.path / "HEAD").exists():
                self._reader = self._reader or git.start(self.path, "cat-file", "--batch", stderr=DEVNULL)
                with suppress(BrokenPipeError):
                    os.write(self._reader.stdin.fileno(), f"{oid}\n".encode())
                    heading = self._reader.stdout.readline().split()
            data: bytes = self._reader.stdout.read(int(heading[2]) + 1)[:-1] if len(heading) == 3 else b""
            if len(heading) != 3 or name_of(data, heading[1]) != oid:
                self.close()
                raise FilesError(f"The record of files, in the session's {TREES}/, has lost {oid[:12]!r}.")
        return data

    def has(self, tree: str) -> bool:
        with suppress(FilesError):
            self.folder(tree)
            return True
        return False

    def folder(self, oid: str) -> Folder:
        if (found := self._folders.get(oid)) is None:
            entries = {}
            for mode, raw, name in _ENTRY.findall(b"" if oid == EMPTY else self.read(oid)):
                if raw in (b".", b"..") or b"/" in raw:
                    raise FilesError(f"The record of files is damaged: it holds the name {raw!r}.")
                entries[os.fsdecode(raw)] = Entry(FOLDER if mode == b"40000" else int(mode, 8), name.hex())
            entries.pop(SALT, None)
            self._remember(oid, found := entries)
        return found

    def inside(self, entry: Entry | None) -> Folder:
        return self.folder(entry.oid) if entry and entry.is_folder else {}

    def _remember(self, oid: str, entries: Folder) -> None:
        if self._cached > MAX_CACHED_ENTRIES:
            self._folders, self._cached = {}, 0
        self._folders[oid] = entries
        self._cached += len(entries) + 1

    def create(self) -> None:
        with self._lock:
            if not self._salt and not (self.path / "salt").exists():
                git.program()
                self.path.mkdir(mode=0o700, exist_ok=True)
                git.initialise(self.path)
                (self.path / "salt.new").write_bytes(os.urandom(20))
                self._sync(*(self.path / name for name in ("HEAD", "config", "salt.new")))
                (self.path / "salt.new").rename(self.path / "salt")
                self._sync(self._packs.parent, self.path, self.path.parent)
            self._salt = self._salt or name_of((self.path / "salt").read_bytes())

    def _sync(self, *paths: Path) -> None:
        for path in paths if self.fsync else ():
            sync_folder(path)  # or a file

    @contextmanager
    def adding(self) -> Iterator["Pack"]:
        """Its objects can be read, and are safe, once the block has ended."""
        self.create()
        with tempfile.SpooledTemporaryFile(1 << 20, dir=str(self.path)) as file:
            yield (pack := Pack(file, self._known, self._salt))
            if pack.paths:
                unsynced = () if self.fsync else ("-c", "core.fsync=none")
                with self._clearing_up():
                    output, _ = git.run(self.path, *unsynced, "index-pack", "--stdin", data=pack.sealed())
                self._sync(self._packs)
                self._written[output.split()[1].decode()] = pack.paths
                self._known.update(pack.paths)
        for oid, entries in pack.folders.items():
            self._remember(oid, entries)

    @contextmanager
    def _clearing_up(self) -> Iterator[None]:
        """What git had written when the disk filled would keep it full. Another writer would fail anyway."""
        try:
            yield
        except FilesError:
            for partial in self._packs.glob("tmp_*"):
                partial.unlink(missing_ok=True)
            raise

    @property
    def wants_packing(self) -> bool:
        return len(self._written) >= MAX_PACKS and not self._packing.locked()

    def repack(self) -> None:
        """Stores the small packs that we wrote as one, in which versions of a path are differences.

        A large pack joins in only once the rest is worth a fair part of the cost of writing it again.
        """
        with self._packing, suppress(FilesError, OSError):  # they can as well stay as they are
            sizes = {name: (self._packs / f"pack-{name}.pack").stat().st_size for name in list(self._written)}
            chosen, total = list[str](), 0
            for name in sorted(sizes, key=sizes.__getitem__):
                if sizes[name] > max(16 * total, 1 << 16) and len(sizes) - len(chosen) < MAX_PACKS // 2:
                    break
                chosen.append(name)
                total += sizes[name]
            if len(chosen) < 2:
                return
            paths = {oid: path for name in chosen for oid, path in self._written[name].items()}
            # Git groups objects by the last letters of their names, which many paths share.
            lines = "".join(f"{oid} {zlib.crc32(os.fsencode(path)):x}\n" for oid, path in paths.items())
            words = ("pack-objects", "-q", "--delta-base-offset", str(self._packs / "pack"))
            with self._clearing_up():
                joined = git.run(self.path, *words, data=lines.encode())[0].decode().strip()
            self._sync(self._packs)
            self._written[joined] = paths
            for name in set(chosen) - {joined}:
                del self._written[name]
                for ending in ("idx", "pack"):
                    (self._packs / f"pack-{name}.{ending}").unlink()

    def adopt(self, other: "Trees") -> None:
        """Takes in all the objects of another store, whose session may be live and repacking."""
        self.create()
        for _ in range(100):
            names = {path.stem for path in other._packs.glob("pack-*.idx")}
            with suppress(FileNotFoundError):
                for name in (f"{stem}.{ending}" for stem in names for ending in ("pack", "idx")):
                    _link_or_copy(other._packs / name, self._packs / name)
                if names == {path.stem for path in other._packs.glob("pack-*.idx")}:
                    return self._sync(*self._packs.glob("pack-*"), self._packs)
        raise FilesError(f"{other._packs} is damaged, or does not stop changing.")

    @contextmanager
    def scratch(self) -> Iterator["Trees"]:
        """A store that reads this one too, for objects that need not last."""
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="conjure-git-"))
            made = stack.enter_context(Trees(Path(folder), fsync=False))
            made.create()
            (made.path / "objects/info/alternates").write_bytes(os.fsencode(self._packs.parent.absolute()))
            yield made


class Pack:
    """Objects on their way into a store. A `path` tells which are versions of one another."""

    def __init__(self, file: IO[bytes], known: set[str], salt: str) -> None:
        self._file, self._known, self._salt = file, known, salt
        self.paths: dict[str, str] = {}
        self.folders: dict[str, Folder] = {}
        file.write(bytes(12))

    def blob(self, data: bytes, path: str, was: Entry | None = None) -> str:
        return self._add(b"blob", 3, data, path, was)

    def folder(self, entries: Folder, path: str, was: Entry | None = None) -> str:
        named = {**entries, SALT: Entry(_LEFT_OUT, self._salt)} if not path else entries
        lines = {}
        for name, (mode, oid) in named.items():
            raw = os.fsencode(name)
            line = b"%o %b\0%b" % (stat.S_IFDIR if mode == FOLDER else mode, raw, bytes.fromhex(oid))
            lines[raw + b"/" if stat.S_ISDIR(mode) else raw] = line
        oid = self._add(b"tree", 2, b"".join(map(lines.__getitem__, sorted(lines))), path, was)
        self.folders[oid] = entries
        return oid

    def _add(self, kind: bytes, code: int, data: bytes, path: str, was: Entry | None) -> str:
        oid = name_of(data, kind)
        if not (oid in self._known or oid in self.paths or (was and was.oid == oid)):
            heading, size = [code << 4 | len(data) & 15], len(data) >> 4
            while size:
                heading[-1] |= 128
                heading.append(size & 127)
                size >>= 7
            self._file.write(bytes(heading) + zlib.compress(data, 1))
            self.paths[oid] = path
        return oid

    def sealed(self) -> bytes | IO[bytes]:
        file, checksum = self._file, sha1(usedforsecurity=False)
        file.seek(0)
        file.write(b"PACK" + struct.pack(">II", 2, len(self.paths)))
        file.seek(0)
        while part := file.read(1 << 20):
            checksum.update(part)
        size = file.tell() + file.write(checksum.digest())
        file.seek(0)
        return file.read() if size < 1 << 20 else file


def _link_or_copy(source: Path, target: Path) -> None:
    if not target.exists():
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, partial := target.with_name(f"tmp_{target.name}"))
            partial.rename(target)
