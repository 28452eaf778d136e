"""Notes each path that a command asks to change, so that its changes can be told from anyone else's.

Linux holds each such system call (seccomp) until its path is in the note. This is no guard: nothing is
refused for its path. The process guard loads this file, so it imports little.

A note is a run of records that end in NUL. An empty note says nothing: any change may be the command's.
"""

import _thread
import ctypes
import errno
import os
import struct

BEGUN, PATH, SUBTREE = b"!", b"=", b"/"  # begin the first record, a path's, and that of all below a path
MAX_NOTE_BYTES, MAX_REMEMBERED, MAX_LINKS = 64 * 1024 * 1024, 10_000, 40
_PAGE = 4096  # and the longest path
_AT_CWD = -100
_ALLOW, _NOTIFY, _FAIL, _ON_OTHER_ARCH, _MASKED_EQ = 0x7FFF0000, 0x7FC00000, 0x50000, 2, 7
_SET_NO_NEW_PRIVS, _SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _CONTINUE = 38, 1, 8, 32, 1
_WRITING = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)

# For each call, the arguments that hold a descriptor and a path from it.
_FIRST, _SECOND, _AT_FIRST, _AT_THIRD, _DESCRIPTOR = (None, 0), (None, 1), (0, 1), (2, 3), (0, None)
_THROUGH_LINKS = {
    **dict.fromkeys((b"open", b"creat", b"truncate", b"chmod", b"setxattr"), _FIRST),
    **dict.fromkeys((b"openat", b"openat2", b"fchmodat", b"fchmodat2"), _AT_FIRST),
    **dict.fromkeys((b"fchmod", b"fsetxattr"), _DESCRIPTOR),
}
_OF_NAMES = {
    **dict.fromkeys((b"mkdir", b"rmdir", b"unlink", b"mknod", b"lsetxattr"), _FIRST),
    **dict.fromkeys((b"mkdirat", b"unlinkat", b"mknodat"), _AT_FIRST),
    **dict.fromkeys((b"link", b"symlink"), _SECOND),
    b"linkat": _AT_THIRD,
    b"symlinkat": (1, 2),
}
_RENAMES = {
    b"rename": (_FIRST, _SECOND),
    **dict.fromkeys((b"renameat", b"renameat2"), (_AT_FIRST, _AT_THIRD)),
}
_FLAGS_AT = {b"open": 1, b"openat": 2}
_NEWER_THAN_THE_LIBRARY = {b"openat2": 437, b"fchmodat2": 452}  # these have one number on every processor


class Watch:
    """Made before the command is forked, which inherits the filter. `top` is as the command sees it."""

    def __init__(self, note: str, top: str) -> None:
        self._libc, self._seccomp = ctypes.CDLL(None, use_errno=True), ctypes.CDLL("libseccomp.so.2")
        self._note = os.open(note, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._top = os.fsencode(top.rstrip("/") + "/")
        self._names = {self._number(name): name for name in (*_THROUGH_LINKS, *_OF_NAMES, *_RENAMES)}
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
        records = []
        for at, to in _RENAMES.get(name) or [_THROUGH_LINKS.get(name) or _OF_NAMES[name]]:
            path = b"" if to is None else self._read(pid, args[to]).partition(b"\0")[0]
            if not path.startswith(b"/"):
                start = _AT_CWD if at is None else ctypes.c_int(args[at]).value
                link = b"cwd" if start == _AT_CWD else b"fd/%d" % start
                path = b"%b/%b" % (os.readlink(b"/proc/%d/%b" % (pid, link)), path)
            path = _resolved(pid, path, name in _THROUGH_LINKS)
            if path.startswith(self._top):
                records.append((SUBTREE if name in _RENAMES else PATH) + path[len(self._top) :] + b"\0")
        return records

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
            self._noted.update(records)
            self._room -= len(data)
            if self._room <= 0 or os.write(self._note, data) < len(data):
                self._give_up()

    def _give_up(self) -> None:
        self._room = 0
        try:
            os.ftruncate(self._note, 0)
        except OSError:
            os._exit(1)  # the command ends with us, rather than change files that pass for another's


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
