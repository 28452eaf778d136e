"""Which files an agent may touch, and opening them so that a symlink swapped in later cannot redirect us."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from conjure.interpreters.journal.disk import sync_file
from conjure.interpreters.tools.base import ToolError
from conjure.interpreters.tools.protection.policy import Protection

MAX_FILE_BYTES = 64 * 1024 * 1024
BULKY_FOLDERS = frozenset({".git", ".hg", ".venv", "node_modules", "__pycache__"})
ENV_EXAMPLES = (".example", ".sample", ".template", ".dist")
# O_PATH passes through a folder that we may enter but not list.
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


def is_env_file(name: str) -> bool:
    name = name.lower()
    return name == ".env" or (name.startswith(".env.") and not name.endswith(ENV_EXAMPLES))


def _within(path: Path, folder: Path) -> bool:
    """Ignores case, as the default file system of macOS does."""
    return Path(str(path).lower()).is_relative_to(str(folder).lower())


class Workspace:
    def __init__(self, root: Path, protection: Protection, top: Path | None = None) -> None:
        store = protection.store
        self.root = Path(os.path.abspath(root))
        self.store = Path(os.path.realpath(store)) if store else None
        if Path(os.path.realpath(self.root)) != self.root:
            raise ToolError("Your workspace is reached through a symlink. It must be a real folder.")
        if self.store and _within(self.root, self.store):
            # Only a tree that began in a session's workspaces may be there. No child can move in.
            parts = (top or self.root).parts[len(self.store.parts) :]
            in_session = parts[2:] if parts[:1] == ("sessions",) else parts
            if in_session[:1] != ("workspaces",) or not _within(top or self.root, self.store):
                raise ToolError("Your workspace lies in conjure's store, which is out of reach.")
            self.store = None  # the rest of it is outside the workspace anyway
        with self.folder(self.root, create=True):
            pass

    def resolve(self, written: str, *, write: bool = False) -> Path:
        """The real path, if the agent may touch it."""
        if "\0" in written:
            raise ToolError("A path cannot hold a NUL character.")
        path = Path(os.path.realpath(self.root / written))
        if not path.is_relative_to(self.root):
            raise ToolError(f"{written} is outside your workspace. Use a path inside it, such as notes.txt.")
        if self.store and _within(path, self.store):
            raise ToolError(f"{written} is in conjure's store, which is out of reach.")
        if (is_env_file(path.name) or is_env_file(Path(written).name)) and not path.is_dir():
            raise ToolError(f"{written} is out of reach: .env files hold secrets.")
        return path

    def hides(self, path: Path) -> bool:
        if is_env_file(path.name) and not path.is_dir():
            return True
        return self.store is not None and _within(path, self.store)

    def show(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    @contextmanager
    def folder(self, path: Path, *, create: bool = False) -> Iterator[int]:
        """A descriptor of a real path, reached one step at a time without following any link."""
        current = os.open("/", _FOLDER)
        try:
            for part in path.parts[1:]:
                try:
                    below = os.open(part, _FOLDER, dir_fd=current)
                except FileNotFoundError:
                    if not create:
                        raise
                    with suppress(FileExistsError):
                        os.mkdir(part, dir_fd=current)
                    below = os.open(part, _FOLDER, dir_fd=current)
                os.close(current)
                current = below
            yield current
        finally:
            os.close(current)

    def read(self, path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
        with self.folder(path.parent) as folder:
            self._require_file(path, os.stat(path.name, dir_fd=folder, follow_symlinks=False))
            descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        with open(descriptor, "rb") as file:
            size = os.fstat(descriptor).st_size
            if size > limit:
                raise ToolError(f"{self.show(path)} has {size} bytes; the limit is {limit}. Try Bash.")
            return file.read(size) or b""

    def write(self, path: Path, data: bytes) -> None:
        """Replaces the file in one step, so a crash or a full disk leaves the old one whole."""
        with self.folder(path.parent, create=True) as folder:
            try:
                old = os.stat(path.name, dir_fd=folder, follow_symlinks=False)
            except FileNotFoundError:
                old = None
            if old:
                self._require_file(path, old)
                if not old.st_mode & 0o222:
                    raise ToolError(f"{self.show(path)} is read-only.")
            draft = f".conjure-{os.urandom(8).hex()}"
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
            try:
                with open(descriptor, "wb") as file:
                    if old:
                        with suppress(PermissionError):
                            os.fchown(descriptor, old.st_uid, old.st_gid)
                        os.fchmod(descriptor, old.st_mode & 0o777)
                    file.write(data)
                    file.flush()
                    sync_file(descriptor)
                os.replace(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(draft, dir_fd=folder)
                raise

    def _require_file(self, path: Path, status: os.stat_result) -> None:
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(f"{self.show(path)} is a folder. List it with Glob.")
        if not stat.S_ISREG(status.st_mode):
            raise ToolError(f"{self.show(path)} is not a regular file.")
