"""Notes each path that a command asks to change, so that its changes can be told from anyone else's.

Linux holds each such system call (seccomp) until its path is in the note. This is no guard: nothing is
refused for its path. The process guard loads this file, so it imports little.

A note is a run of records, each a kind, a path and a NUL. If it is empty, any change may be the command's.
"""

import _thread
import ctypes
import errno
import os
import stat
import struct

BEGUN, WRITTEN, REMOVED, MODE = b"!", b"=", b"-", b"%"
MOVED_FROM, MOVED_TO = b"<", b">"  # the second follows the first
BROUGHT_IN = b"/"  # all that is below the path came from somewhere else
LINKED = b"#"  # has no path, but a kind, and the device and inode of a file with several names
MAX_NOTE_BYTES, MAX_REMEMBERED, MAX_LINKS = 64 * 1024 * 1024, 10_000, 40
_PAGE = 4096  # and the longest path
_AT_CWD = -100
_ALLOW, _NOTIFY, _FAIL, _ON_OTHER_ARCH, _MASKED_EQ = 0x7FFF0000, 0x7FC00000, 0x50000, 2, 7
_SET_NO_NEW_PRIVS, _SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _CONTINUE = 38, 1, 8, 32, 1
_WRITING = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)

_NO_REPLACE, _EXCHANGE = 1, 2

# For each call: its kind, whether it follows a last link, and the arguments with a descriptor and a path.
_FIRST, _SECOND, _AT_FIRST, _AT_THIRD, _DESCRIPTOR = (None, 0), (None, 1), (0, 1), (2, 3), (0, None)
_CALLS = {
    name: (kind, follows, places)
    for names, kind, follows, *places in (
        (b"open creat truncate", WRITTEN, True, _FIRST),
        (b"openat openat2", WRITTEN, True, _AT_FIRST),
        (b"mkdir mknod", WRITTEN, False, _FIRST),
        (b"mkdirat mknodat", WRITTEN, False, _AT_FIRST),
        (b"link symlink", WRITTEN, False, _SECOND),
        (b"linkat", WRITTEN, False, _AT_THIRD),
        (b"symlinkat", WRITTEN, False, (1, 2)),
        (b"rmdir unlink", REMOVED, False, _FIRST),
        (b"unlinkat", REMOVED, False, _AT_FIRST),
        (b"chmod setxattr lsetxattr", MODE, True, _FIRST),
        (b"fchmodat fchmodat2", MODE, True, _AT_FIRST),
        (b"fchmod fsetxattr", MODE, True, _DESCRIPTOR),
        (b"rename", MOVED_TO, False, _FIRST, _SECOND),
        (b"renameat renameat2", MOVED_TO, False, _AT_FIRST, _AT_THIRD),
    )
    for name in names.split()
}
_FLAGS_AT = {b"open": 1, b"openat": 2}
_NEWER_THAN_THE_LIBRARY = {b"openat2": 437, b"fchmodat2": 452}  # these have one number on every processor


def begin(note: os.PathLike[str], *written: str) -> None:
    """From here on, the call has changed only what the note lists."""
    with open(note, "wb") as file:
        file.write(b"\0".join([BEGUN, *(WRITTEN + os.fsencode(path) for path in written), b""]))


class Watch:
    """Made before the command is forked, which inherits the filter. `top` is as the command sees it."""

    def __init__(self, note: str, top: str) -> None:
        self._libc, self._seccomp = ctypes.CDLL(None, use_errno=True), ctypes.CDLL("libseccomp.so.2")
        self._note = os.open(note, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._top = os.fsencode(top.rstrip("/") + "/")
        self._names = {self._number(name): name for name in _CALLS}
        self._noted, self._room = set[bytes](), MAX_NOTE_BYTES
        self._listener = self._install(self._program())

    def start(self) -> None:
        _thread.start_new_thread(self._serve, ())

    def _number(self, name: bytes) -> int:
        return _NEWER_THAN_THE_LIBRARY.get(name) or self._seccomp.seccomp_syscall_resolve_name(name)

    def _program(self) -> bytes:
        library, (reader, writer) = self._seccomp, os.pipe()
        library.seccomp_init.restype = ctypes.c_void_p
        rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))
        codes = [library.seccomp_attr_set(rules, _ON_OTHER_ARCH, _ALLOW)]
        for number, name in self._names.items():
            tests = [b""]
            if name in _FLAGS_AT:
                tests = [struct.pack("IIQQ", _FLAGS_AT[name], _MASKED_EQ, flag, flag) for flag in _WRITING]
            codes += (library.seccomp_rule_add_array(rules, _NOTIFY, number, bool(t), t) for t in tests)
        # It would write with no system call. Programs do without, as they must in a container.
        codes.append(
            library.seccomp_rule_add(rules, _FAIL | errno.ENOSYS, self._number(b"io_uring_setup"), 0)
        )
        codes.append(library.seccomp_export_bpf(rules, writer))
        os.close(writer)
        with open(reader, "rb") as file:
            if any(codes):
                raise OSError(-min(codes), "libseccomp refused a rule")
            return file.read()

    def _install(self, program: bytes) -> int:
        """Not by the library, whose older versions cannot keep a signal from interrupting a held call."""
        code = ctypes.create_string_buffer(program)
        heading = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
        self._libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):
            listener: int = self._libc.syscall(self._number(b"seccomp"), _SET_FILTER, flags, heading)
            if listener >= 0:
                return listener
        raise OSError(ctypes.get_errno(), "seccomp cannot hold calls here")

    def _serve(self) -> None:
        while True:
            asked = ctypes.create_string_buffer(256)
            if self._seccomp.seccomp_notify_receive(self._listener, asked):
                continue  # the caller has gone
            key, pid, _, number, _, _, *args = struct.unpack_from("QIIiIQ6Q", asked)
            try:
                if self._room:
                    self._write(self._records(pid, self._names[number], args))
            except (FileNotFoundError, ProcessLookupError):
                pass  # the call names nothing, or its process has gone
            except Exception:  # whatever it is, the command must go on
                self._give_up()
            self._seccomp.seccomp_notify_respond(self._listener, struct.pack("QqiI", key, 0, 0, _CONTINUE))

    def _records(self, pid: int, name: bytes, args: list[int]) -> list[bytes]:
        if name == b"openat2" and not struct.unpack_from("Q", self._read(pid, args[2]))[0] & sum(_WRITING):
            return []
        kind, follows, places = _CALLS[name]
        paths = [_resolved(pid, self._path(pid, args, *place), follows) for place in places]
        if kind == MOVED_TO:
            return self._of_move(pid, paths[0], paths[1], args[4] if name == b"renameat2" else 0)
        records = self._record(kind, paths[0])
        found = _status(pid, paths[0]) if follows else None
        if found and stat.S_ISREG(found.st_mode) and found.st_nlink > 1:
            records.append(LINKED + kind + b"%d %d\0" % (found.st_dev, found.st_ino))
        return records

    def _of_move(self, pid: int, source: bytes, target: bytes, flags: int) -> list[bytes]:
        if flags & _EXCHANGE:
            return self._record(BROUGHT_IN, source) + self._record(BROUGHT_IN, target)
        if not (found := _status(pid, source)) or not _can_move(pid, found, source, target, flags):
            return []
        if left := self._record(MOVED_FROM, source):
            return left + self._record(MOVED_TO, target)
        return self._record(BROUGHT_IN if stat.S_ISDIR(found.st_mode) else WRITTEN, target)

    def _record(self, kind: bytes, path: bytes) -> list[bytes]:
        return [kind + path[len(self._top) :] + b"\0"] if path.startswith(self._top) else []

    def _path(self, pid: int, args: list[int], at: int | None, to: int | None) -> bytes:
        path = b"" if to is None else self._read(pid, args[to]).partition(b"\0")[0]
        if path.startswith(b"/"):
            return path
        start = _AT_CWD if at is None else ctypes.c_int(args[at]).value
        link = b"cwd" if start == _AT_CWD else b"fd/%d" % start
        return b"%b/%b" % (os.readlink(b"/proc/%d/%b" % (pid, link)), path)

    def _read(self, pid: int, address: int) -> bytes:
        """In two parts, since the second page may not be there."""
        into, first = ctypes.create_string_buffer(_PAGE), _PAGE - address % _PAGE
        ours = struct.pack("PN", ctypes.addressof(into), _PAGE)
        theirs = struct.pack("PNPN", address, first, (address + first) % 2**64, _PAGE - first)
        one, two, none = map(ctypes.c_ulong, (1, 2, 0))
        is_read = self._libc.process_vm_readv(pid, ours, one, theirs, two, none) >= 0
        if not is_read and ctypes.get_errno() != errno.EFAULT:  # the call itself will fail on that
            raise OSError(ctypes.get_errno(), "cannot read the call's path")
        return into.raw

    def _write(self, records: list[bytes]) -> None:
        if data := b"".join(record for record in records if record not in self._noted):
            if len(self._noted) > MAX_REMEMBERED:
                self._noted.clear()
            self._noted.update(record for record in records if record[:1] not in (MOVED_FROM, MOVED_TO))
            self._room -= len(data)
            if self._room <= 0 or os.write(self._note, data) < len(data):
                self._give_up()

    def _give_up(self) -> None:
        self._room = 0
        try:
            os.ftruncate(self._note, 0)
        except OSError:
            os._exit(1)  # the command ends with us, rather than change files that pass for another's


def _can_move(pid: int, moved: os.stat_result, source: bytes, target: bytes, flags: int) -> bool:
    """Failures are common: given a folder to move into, `mv` first tries to take its name."""
    if target.startswith(source + b"/") or not _status(pid, target.rpartition(b"/")[0]):
        return False
    if not (there := _status(pid, target)):
        return True
    if flags & _NO_REPLACE or stat.S_ISDIR(there.st_mode) != stat.S_ISDIR(moved.st_mode):
        return False
    return not (stat.S_ISDIR(there.st_mode) and os.listdir(b"/proc/%d/root%b" % (pid, target)))


def _status(pid: int, path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(b"/proc/%d/root%b" % (pid, path))
    except OSError:
        return None


def _resolved(pid: int, path: bytes, through_last: bool) -> bytes:
    """`realpath` among the mounts of that process. The system's own would follow a link into ours."""
    process, done, left, links = b"/proc/%d" % pid, b"", path.rstrip(b"/").split(b"/")[::-1], 0
    while left and links <= MAX_LINKS:
        if (name := left.pop()) in (b"", b".", b".."):
            done = done.rpartition(b"/")[0] if name == b".." else done
            continue
        place = b"%b/%b" % (done, name)
        if place in (b"/proc/self", b"/proc/thread-self") or not (left or through_last):
            done = b"/proc/self" if place == b"/proc/thread-self" else place
            continue
        is_own = place.startswith(b"/proc/self/")
        try:
            target = os.readlink(process + (place[len(b"/proc/self") :] if is_own else b"/root" + place))
        except OSError:
            done = place
        else:
            done, links = b"" if target.startswith(b"/") else done, links + 1
            left += target.split(b"/")[::-1]
    return done
