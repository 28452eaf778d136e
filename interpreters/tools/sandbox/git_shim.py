"""`git` in the sandbox: the real one, on a private index in which what it may not touch is skipped.

A checkout, merge or stash that must change a protected file would otherwise stop halfway, and the next
commit would record the damage. With the skip-worktree bit, git refuses such a step before it begins, and
commits keep what the index holds. The repository's own index gets what git changed, and never the bits.

This file is run as a script, in the sandbox, with no more rights than the command.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

HERE = os.path.dirname(os.path.abspath(__file__))
READERS = ("status", "diff", "diff-files", "diff-index", "clean", "describe", "grep")
WRITERS = (
    *(
        "add",
        "stage",
        "am",
        "apply",
        "bisect",
        "checkout",
        "checkout-index",
        "cherry-pick",
        "commit",
        "merge",
    ),
    *("mv", "pull", "read-tree", "rebase", "reset", "restore", "revert", "rm", "stash", "switch"),
    "update-index",
)
POLL_S, LOCK_TRIES, MAX_SPANS = 0.05, 60, 20
_SPANS = {
    **dict.fromkeys(("checkout", "switch", "reset"), "HEAD..{0}"),
    **dict.fromkeys(("merge", "rebase"), "HEAD...{0}"),
    "cherry-pick": "{0}^..{0}",
    "revert": "{0}..{0}^",
}
_TAKE_A_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
_EMPTY_BLOBS = (b"e69de29bb2d1", b"473a0f4c3be8")  # also what `git add -N` records, which must stay as it is


class Index:
    """`own` is git's to work on. `base` is what it was when the repository's index last got its changes."""

    def __init__(
        self, worktree: str, git_dir: str, folder: str, workspace: str, protected: list[str]
    ) -> None:
        self.worktree, self.git_dir, self.real = worktree, git_dir, f"{git_dir}/index"
        self.own, self.base, self.next = (f"{folder}/{name}" for name in ("own", "base", "next"))
        top = f"{worktree}/"
        self._covered = [f":(literal){path.removeprefix(top)}" for path in protected if path.startswith(top)]
        self._outside = (
            [f":(exclude,literal){workspace.removeprefix(top)}"] if workspace.startswith(top) else []
        )
        self._marked: set[bytes] = set()
        self._published = (0, 0)

    def mark(self) -> bool:
        """False if there is nothing to skip."""
        if not (self._covered or self._outside) or not os.path.isfile(self.real):
            return False
        _copy(self.real, self.base)
        _copy(self.base, self.own)
        absent = self._entries(self.own, b"H", *self._outside) if self._outside else []
        self._marked = set(map(_name, self.forget_times(self.own) + absent))
        if self._marked:
            self._git(self.own, "update-index", "--skip-worktree", "-z", "--stdin", lines=list(self._marked))
            self._published = _version(self.own)
        return bool(self._marked)

    def forget_times(self, index: str) -> list[bytes]:
        """Enters the covered files afresh and returns them. Git would replace one that looks current."""
        covered = self._entries(index, b"H", *self._covered) if self._covered else []
        self._enter(index, [entry for entry in covered if not entry[7:].startswith(_EMPTY_BLOBS)])
        return covered

    def refuse_additions(self, span: str) -> None:
        """No bit can mark a file that is not there yet."""
        for paths in filter(None, (self._covered, self._outside)):
            added = b""
            with suppress(OSError):  # the word was no commit
                words = ("diff", "--name-only", "--no-renames", "--diff-filter=A", span, "--", *paths)
                added = self._git(self.real, *words)
            if added:
                name = os.fsdecode(added.splitlines()[0])
                raise OSError(f"{name} would be overwritten, and is protected or outside the workspace.")

    def publish(self) -> None:
        if (version := _version(self.own)) == self._published:
            return
        _copy(self.own, self.next)
        if ours := [name for name in map(_name, self._entries(self.next, b"S")) if name in self._marked]:
            self._git(self.next, "update-index", "--no-skip-worktree", "-z", "--stdin", lines=ours)
        if not self._replace():  # someone else has changed it meanwhile, so it gets only the difference
            before, after = (set(self._entries(index)) for index in (self.base, self.next))
            names = set(map(_name, before ^ after))
            gone = [b"0 %s\t%s" % (b"0" * len(entry.split()[1]), _name(entry)) for entry in before ^ after]
            self._enter(self.real, gone + [entry for entry in after if _name(entry) in names])
        os.replace(self.next, self.base)
        self._published = version

    def lock(self) -> str:
        """As git takes it."""
        for _ in range(LOCK_TRIES):
            with suppress(FileExistsError), open(f"{self.real}.lock", "x") as file:
                return file.name
            time.sleep(POLL_S)
        raise OSError(f"Unable to create '{self.real}.lock': File exists. Another git seems to be running.")

    def _replace(self) -> bool:
        lock = self.lock()
        try:
            if _read(self.real) == _read(self.base):
                _copy(self.next, lock)
                os.replace(lock, self.real)
                return True
        except OSError:
            os.unlink(lock)
            raise
        os.unlink(lock)
        return False

    def _entries(self, index: str, tag: bytes = b"", *paths: str) -> list[bytes]:
        listed = self._git(index, "ls-files", "-z", "-t", "--stage", "--", *paths).split(b"\0")[:-1]
        return [entry[2:] for entry in listed if entry.startswith(tag)]

    def _enter(self, index: str, entries: list[bytes]) -> None:
        if entries:
            self._git(index, "update-index", "-z", "--index-info", lines=entries)

    def _git(self, index: str, *words: str, lines: list[bytes] | None = None) -> bytes:
        env = {name: value for name, value in os.environ.items() if not name.endswith("_PATHSPECS")}
        env |= {"GIT_DIR": self.git_dir, "GIT_WORK_TREE": self.worktree, "GIT_INDEX_FILE": index}
        argv, data = ["git", "-c", "core.hooksPath=/dev/null", *words], b"\0".join([*(lines or ()), b""])
        done = subprocess.run(argv, input=data, capture_output=True, env=env, cwd=self.worktree)
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").strip().removeprefix("fatal: "))
        return done.stdout


def run(args: list[str], scratch: str, workspace: str, protected: list[str]) -> int | None:
    """The exit code, or None if git can run as it is."""
    at = 0
    while at < len(args) and args[at].startswith("-"):
        at += 2 if args[at] in _TAKE_A_VALUE else 1
    name, *rest = args[at:] or [""]
    if name not in READERS + WRITERS or "GIT_INDEX_FILE" in os.environ:
        return None
    argv = ["git", *args[:at], "rev-parse", "--show-toplevel", "--absolute-git-dir"]
    where = subprocess.run(argv, input=b"", capture_output=True)
    if where.returncode or len(lines := os.fsdecode(where.stdout).split("\n")) != 3:
        return None
    os.mkdir(folder := f"{scratch}/.conjure-index-{os.urandom(8).hex()}")
    try:
        index = Index(lines[0], lines[1], folder, workspace, protected)
        if writes := name in WRITERS:
            if not os.access(index.git_dir, os.W_OK):
                return None  # git will say so, if it needs to write there
            for span in _spans(name, rest):
                index.refuse_additions(span)
            if _runs_commands(name, rest):
                return _on_real_index(args, index)
            _wait_for_others(index.git_dir)
        return _on_own_index(args, index, writes) if index.mark() else None
    finally:
        for file in os.listdir(folder):
            os.unlink(f"{folder}/{file}")
        os.rmdir(folder)


def _spans(name: str, rest: list[str]) -> list[str]:
    """The changes that a command would bring into the worktree, if its words are commits."""
    keeps_files = name == "reset" and {"--hard", "--merge", "--keep"}.isdisjoint(rest)
    if name not in _SPANS or keeps_files or "--" in rest:
        return []
    words = ("@{-1}" if word == "-" else word for word in rest)
    return [_SPANS[name].format(word) for word in words if word[:1] != "-"][:MAX_SPANS]


def _runs_commands(name: str, rest: list[str]) -> bool:
    """The repositories that those commands use, as tests do, would be given our index."""
    if name == "rebase":
        return any(word.startswith(("-x", "--exec")) for word in rest)
    return name == "bisect" and "run" in rest


def _wait_for_others(git_dir: str) -> None:
    """Not for long: the other may be the far end of our own pipe."""
    folder = os.open(git_dir, os.O_RDONLY)
    for _ in range(LOCK_TRIES):
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(POLL_S)
        except OSError:  # this file system has no locks
            return


def _on_real_index(args: list[str], index: Index) -> int:
    """Git notes the size of a stand-in, by which the user's git would take the real file for changed."""
    index.forget_times(index.real)
    code = subprocess.call(["git", *args], close_fds=False)
    index.forget_times(index.real)
    return code


def _on_own_index(args: list[str], index: Index, writes: bool) -> int:
    if writes:
        os.unlink(index.lock())  # git would not begin without it
    process = subprocess.Popen(
        ["git", *args], env=os.environ | {"GIT_INDEX_FILE": index.own}, close_fds=False
    )
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, frame: process.send_signal(received))
    try:
        while writes and process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_S)
            index.publish()  # as it goes, or a kill during a slow hook would leave the index behind HEAD
    finally:
        code = process.wait()
    return code if code >= 0 else 128 - code


def _name(entry: bytes) -> bytes:
    return entry.partition(b"\t")[2]


def _version(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_ino, found.st_ctime_ns


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _copy(source: str, target: str) -> None:
    """With its time, by which git tells whether a file may have changed just after it was entered."""
    with open(source, "rb") as old, open(target, "wb") as new:
        written_ns = os.fstat(old.fileno()).st_mtime_ns
        new.write(old.read())
    os.utime(target, ns=(written_ns, written_ns))


def main() -> None:
    scratch, workspace, *protected = os.fsdecode(_read(f"{HERE}/plan")).split("\0")
    os.environ["PATH"] = os.pathsep.join(folder for folder in os.get_exec_path() if folder != f"{HERE}/bin")
    if os.environ.get("GIT_CEILING_DIRECTORIES") == os.path.dirname(workspace):
        del os.environ["GIT_CEILING_DIRECTORIES"]
    try:
        if (code := run(sys.argv[1:], scratch, workspace, protected)) is not None:
            sys.exit(code)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
            signal.signal(number, signal.SIG_DFL)
        os.execvp("git", ["git", *sys.argv[1:]])
    except OSError as error:
        print(f"fatal: {error}", file=sys.stderr)
        sys.exit(128)


if __name__ == "__main__":
    main()
