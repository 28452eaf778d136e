"""Everything in a folder, unpacked, so that a search for a secret can fail."""

import os
import subprocess
from pathlib import Path

from conjure.interpreters.store.reader import JournalReader
from conjure.interpreters.trees import reading
from conjure.interpreters.trees.objects import Trees
from conjure.projections.files import FileHistory


def objects(git_dir):
    """By name: all that git holds there, whether or not anything leads to it."""
    argv = ["git", f"--git-dir={git_dir}", "cat-file", "--batch-all-objects", "--batch"]
    rest, found = subprocess.check_output(argv, env={"PATH": os.defpath}), {}
    while rest:
        heading, _, rest = rest.partition(b"\n")
        name, _, size = heading.decode().split()
        found[name], rest = rest[: int(size)], rest[int(size) + 1 :]
    return found


def everything_in(folder, holders=()):
    """As text, but for the versions and copies of `holders`: workspace files with a secret in them."""
    copies = {path for one in holders for path in Path(folder).rglob(f"workspaces/copies/*/{one}")}
    found = [path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path not in copies]
    for head in Path(folder).resolve().rglob("trees/HEAD"):
        held, session = objects(head.parent), head.parents[1]
        with Trees(session) as trees:
            for step in FileHistory(JournalReader(session).events()).steps:
                for entry in filter(None, (reading.entry_at(trees, step.event.tree, one) for one in holders)):
                    held.pop(entry.oid, None)
        found += held.values()
    return [data.decode("latin-1") for data in found]
