"""A git directory for a copy of a workspace, so that git works there and never reaches the user's."""

import os
from pathlib import Path

from conjure.interpreters.tools.protection import git as protected
from conjure.interpreters.tools.protection.disk import is_real_folder, read_small
from conjure.interpreters.trees.ignoring import common_dir
from conjure.interpreters.trees.plain_copies import copy_plainly

_SHARED = ("refs", "packed-refs", "reftable", "shallow", "info")


def make(source: Path, target: Path, top: Path, *, borrows: bool = True) -> None:
    """Gives the folder `target` the HEAD, refs and index of the worktree `source`, which lies in `top`.

    It `borrows` the objects. A copy's own are copied instead, since they go when its agent does.
    """
    git_dir = Path(os.path.realpath(protected.pointed_at(source / ".git")))
    common, made = Path(os.path.realpath(common_dir(git_dir))), target / ".git"
    if not (is_real_folder(common / "objects") and _belongs(git_dir, common, source, top)):
        return
    made.mkdir()
    own = ("HEAD", "index", "git-crypt", *(path.name for path in git_dir.glob("sharedindex.*")))
    for folder, names in ((common, _SHARED), (git_dir, own), (common, () if borrows else ("objects", "lfs"))):
        for name in names:
            copy_plainly(folder / name, made / name, with_links=False)
    for name in ("objects/info", "refs", "hooks"):
        (made / name).mkdir(parents=True, exist_ok=True)
    (made / "hooks/none.sample").touch()  # a folder that holds something is read-only, so Git LFS adds none
    if borrows:
        (made / "objects/info/alternates").write_bytes(os.fsencode(common / "objects") + b"\n")
    (config := made / "config").write_bytes(protected.without_credentials(common / "config"))
    config.write_bytes(
        protected.harmless_part(config).replace(b"\tbare = true\n", b"") + protected.filters_in(config)
    )


def _belongs(git_dir: Path, common: Path, source: Path, top: Path) -> bool:
    """An agent could have written a `.git` that names any repository. A real one elsewhere points back."""
    if git_dir.is_relative_to(top):
        return common.is_relative_to(top)
    settings = dict(protected.settings_in(git_dir / "config") or ())
    back = os.fsdecode(read_small(git_dir / "gitdir") or b"").strip() or settings.get("core.worktree", "")
    return Path(os.path.realpath(git_dir / back)) in (source, source / ".git")


def fence(folder: Path) -> None:
    """An empty repository, if git would otherwise find one further up."""
    if not os.path.lexists(made := folder / ".git") and any(
        os.path.lexists(up / ".git") for up in folder.parents
    ):
        for name in ("objects", "refs"):
            (made / name).mkdir(parents=True)
        (made / "config").write_text("[core]\n\trepositoryformatversion = 0\n")
        (made / "HEAD").write_text("ref: refs/heads/main\n")
