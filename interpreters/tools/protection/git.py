"""What git obeys in a repository, and which of it is harmless."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from conjure.interpreters.tools.base import ToolError
from conjure.interpreters.tools.protection.disk import children, is_real_folder, read_small

MAX_INCLUDES = 100
TIMEOUT_S = 30
Setting = tuple[str, str]

# Both are allow lists: git has hundreds of keys that run a program, and a token can be under any key.
_HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks"
    r"|autocrlf|safecrlf|eol|quotepath|sparsecheckout|sparsecheckoutcone)"
    r"|extensions\.(objectformat|refstorage|worktreeconfig|relativeworktrees|partialclone)"
    r"|remote\..+\.(url|pushurl|fetch|mirror|tagopt|promisor|partialclonefilter)"
    r"|branch\..+\.(remote|merge|rebase)|submodule\.(active|.+\.(url|active))"
    r"|user\.(name|email)|init\.defaultbranch|pull\.(rebase|ff)|push\.(default|autosetupremote)"
    r"|merge\.(conflictstyle|ff)|diff\.(renames|algorithm)|fetch\.prune|rebase\.autosquash|rerere\.enabled"
    r"|(commit|tag)\.gpgsign|gc\.auto|index\.(sparse|version)|lfs\.repositoryformatversion|(advice|color)\..+"
)
_INCLUDE = re.compile(r"include(if\..+)?\.path")
FILTERS = r"filter\..+\.(clean|smudge|process|required)"
_NEEDED = re.compile(
    rf"{_INCLUDE.pattern}|extensions\.\w+|{FILTERS}"
    r"|core\.(worktree|hookspath|sharedrepository|excludesfile|attributesfile|whitespace)"
)
_RUNS = re.compile(
    r"core\.(fsmonitor|sshcommand|editor|pager|askpass|gitproxy)|(alias|pager)\..+|sequence\.editor"
    r"|.+\.(clean|smudge|process|textconv|command|cmd|driver|external|helper|program)"
)
_LOGIN_IN_URL = re.compile(r"(?<=://)(?!git@)[^/]*@|\?.*")


def program() -> str | None:
    return shutil.which("git", path=os.defpath) or shutil.which("git")


def is_git_dir(folder: str | Path, adding: str = "") -> bool:
    """By content, as git decides it, but also with HEAD gone, which a command could move for a while.

    `adding` is a name, in lower case, that is about to be made there.
    """

    def has(name: str) -> bool:
        return name.lower() == adding or os.path.lexists(f"{folder}/{name}")

    def has_file(*names: str) -> bool:
        return any(has(name) and not is_real_folder(f"{folder}/{name}") for name in names)

    if os.path.basename(folder).lower() == ".git":
        return True
    if has("objects") and has("refs") and has_file("HEAD", "config"):
        return True
    return has("commondir") and has_file("HEAD", "config.worktree")


def pointed_at(path: Path) -> Path:
    """The git directory that a `.git` or a `commondir` stands for."""
    if (data := read_small(path)) is None or b"\0" in data:
        return path
    return path.parent / os.fsdecode(data.removeprefix(b"gitdir: ").rstrip(b"\r\n"))


def configs_and_programs(git_dir: Path, worktree: Path) -> tuple[list[Path], list[Path]]:
    """Every file of settings that applies to a repository, and the hooks and scripts that git runs for it."""
    common = pointed_at(git_dir / "commondir") if os.path.lexists(git_dir / "commondir") else git_dir
    configs = [common / "config", git_dir / "config.worktree", *_user_configs()]
    programs = [common / "hooks", git_dir / "commondir"]
    for config in configs:  # it grows as includes are found
        for key, value in settings_in(config) or ():
            if _INCLUDE.fullmatch(key) and len(configs) < MAX_INCLUDES:
                configs.append(config.parent / os.path.expanduser(value))
            elif key == "core.hookspath":
                programs.append(worktree / os.path.expanduser(value))
            elif _RUNS.fullmatch(key):
                programs += filter(os.path.isfile, (worktree / word for word in _words(value)))
    return configs, programs


def is_harmless(path: Path) -> bool:
    """Whether this is no more than what `git init`, `git clone` or `git worktree add` makes."""
    if os.path.islink(path):
        return False
    if path.name == ".git":
        target = Path(os.path.normpath(pointed_at(path)))
        return _is_direct(pointed_at(path)) and is_real_folder(target) and is_git_dir(target)
    if not is_git_dir(path.parent):
        return False
    if path.name == "hooks":
        return is_real_folder(path) and all(hook.suffix == ".sample" for hook in children(path))
    if path.name == "commondir":
        in_place = path.parent.parent.name == "worktrees" and is_git_dir(path.parents[2])
        return in_place and read_small(path) == b"../..\n"
    settings = settings_in(path) if path.name in ("config", "config.worktree") else None
    return settings is not None and all(map(_is_harmless_setting, settings))


def holds_login(config: Path) -> bool:
    return any(_without_login(setting) != setting for setting in settings_in(config) or ())


def harmless_part(config: Path) -> bytes:
    return config_text(filter(_is_harmless_setting, settings_in(config) or ()))


def filters_in(config: Path) -> bytes:
    """Without them, git would take what it stores, such as a pointer or ciphertext, for a file's content."""
    return config_text(setting for setting in settings_in(config) or () if re.fullmatch(FILTERS, setting[0]))


def without_credentials(config: Path) -> bytes:
    """Enough of a config for git to work on the repository."""
    return config_text(
        _without_login((key, value))
        for key, value in settings_in(config) or ()
        if (_HARMLESS.fullmatch(key) or _NEEDED.fullmatch(key)) and not _LOGIN_IN_URL.search(key)
    )


def config_text(settings: Iterable[Setting]) -> bytes:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    lines, current = [], ""
    for key, value in settings:
        heading, _, name = key.rpartition(".")
        if heading != current:
            section, dot, subsection = (current := heading).partition(".")
            lines.append(f"[{section} {quoted(subsection)}]\n" if dot else f"[{section}]\n")
        plain = re.fullmatch(r"[\w./:@+*-]+", value)
        lines.append(f"\t{name} = {value if plain else quoted(value)}\n")
    return os.fsencode("".join(lines))


def settings_in(config: Path) -> tuple[Setting, ...] | None:
    """None if it cannot be read as a config."""
    data = read_small(config)
    return None if data is None else _parse(data)


@lru_cache(maxsize=256)
def _parse(data: bytes) -> tuple[Setting, ...] | None:
    """By git itself, since a parser that read one line differently would let that line through."""
    if (git := program()) is None:
        return None
    argv = [git, "config", "--file", "-", "--no-includes", "--null", "--list"]
    try:
        done = subprocess.run(argv, input=data, capture_output=True, env={}, cwd="/", timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise ToolError(f"git did not read a repository's config in {TIMEOUT_S} s.") from None
    entries = (entry.partition("\n") for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    return (
        None if done.returncode else tuple((key, value if given else "true") for key, given, value in entries)
    )


def _is_harmless_setting(setting: Setting) -> bool:
    key, value = setting
    names_a_program = re.match(r"[\w+.-]*::|-", value)  # as in ext::sh, or an option for ssh
    return _HARMLESS.fullmatch(key) is not None and not names_a_program


def _without_login(setting: Setting) -> Setting:
    key, value = setting
    return key, _LOGIN_IN_URL.sub("", value) if "://" in value else value


def _is_direct(path: Path) -> bool:
    return os.path.realpath(path) == os.path.normpath(path)


def _user_configs() -> list[Path]:
    home = os.path.expanduser("~")
    own = os.environ.get("GIT_CONFIG_GLOBAL") or f"{home}/.gitconfig"
    shared = f"{os.environ.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git/config"
    return [Path(path) for path in (own, shared, "/etc/gitconfig") if os.path.isabs(path)]


def _words(command: str) -> Iterator[str]:
    try:
        words = shlex.split(command.removeprefix("!"))
    except ValueError:
        words = command.split()
    return map(os.path.expanduser, words)
