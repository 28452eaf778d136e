"""The status of every entry of a folder. As a program, it lists many folders for a scan.

A thread that did so would give up the GIL at each file, and beside a busy one wait 5 ms to get it back.
It imports nothing of ours, so that it starts at once.
"""

import marshal
import os
import stat
import sys

MAX_ENTRIES = 200_000

Status = tuple[int, int, int, int, int]  # mode, size, ctime, mtime and inode; of a folder, only its mode
Listing = dict[str, Status]


def status_of(found: os.stat_result) -> Status:
    if stat.S_ISDIR(mode := found.st_mode):
        return mode, 0, 0, 0, 0
    return mode, found.st_size, found.st_ctime_ns, found.st_mtime_ns, found.st_ino


def listing(folder: str, names: set[str] | None = None) -> Listing | None:
    """None if it may not be listed. `names`, in lower case, are the only ones of interest."""
    found: Listing = {}
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):
        return found
    except OSError:
        return None
    try:
        for name in os.listdir(descriptor)[: MAX_ENTRIES + 1]:
            try:
                if names is None or name.lower() in names or not name.isascii():
                    found[name] = status_of(os.lstat(name, dir_fd=descriptor))
            except FileNotFoundError:
                continue
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return found


def packed(folder: str, names: set[str] | None = None) -> bytes:
    """As bytes, which are quick to pass on and to compare."""
    return marshal.dumps(listing(folder, names), 2)  # later versions mark what is shared, and so vary


def main() -> None:
    answers, size = {}, 0
    for folder in marshal.loads(sys.stdin.buffer.read()):
        answers[folder] = data = packed(folder)
        if (size := size + len(data)) > 200 * MAX_ENTRIES:
            break
    sys.stdout.buffer.write(marshal.dumps(answers))


if __name__ == "__main__":
    main()
