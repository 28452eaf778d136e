"""The persona library: ours, then the user's, then those beside the config. A later one takes the name."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from attrs import frozen

from conjure.interpreters.config.secrets import user_env_file
from conjure.interpreters.system.text import read_text
from conjure.support.errors import ConfigError
from conjure.support.values import clip

MAX_BYTES = 50_000
MAX_FILES = 1000
CLONE_S = 120
# YAML or TOML between two rules. Prose between them is part of the persona.
_FRONT_MATTER = re.compile(
    r"\A\s*+(?:-{3,}+(?:ya?ml)?|\+\+\+)[^\S\n]*+(?=(?:\s*+#.*+)*+\s*+(?:[\w\"'. \xa0-]++[:=]|---))"
    r"(?:\n.*+)*?\n(?:-{3,}+|\.\.\.|\+\+\+)[^\S\n]*+(?:\n|\Z)"
)
_URL = re.compile(r"(https?|ssh|git|file)://|[\w.-]+@[\w.-]+:")
_NOT_PERSONAS = ("readme", "license", "licence", "changelog", "contributing", "code_of_conduct", "security")


@frozen
class Persona:
    name: str
    text: str
    source: str


def user_folder() -> Path:
    return user_env_file().parent / "personas"


def library(project: Path) -> dict[str, Persona]:
    sections = re.split(r"(?m)^## (.+)\n", Path(__file__).with_name("personas.md").read_text("utf-8"))[1:]
    found = [
        Persona(name, " ".join(text.split()), "built in")
        for name, text in zip(sections[::2], sections[1::2], strict=True)
    ]
    found += [*_personas_in(user_folder(), "yours"), *_personas_in(project / "personas", "this project")]
    return {persona.name: persona for persona in found}


def _personas_in(folder: Path, source: str) -> Iterator[Persona]:
    """Links are passed over: one in a stranger's repository could put any file of ours in a prompt."""
    count = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            name = "-".join(path.stem.lower().split())
            if path.suffix.lower() not in (".md", ".txt") or name in _NOT_PERSONAS:
                continue
            if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_BYTES:
                continue
            if (count := count + 1) > MAX_FILES:
                raise ConfigError(f"{folder} holds over {MAX_FILES:,} personas. Keep only those you need.")
            if text := _FRONT_MATTER.sub("", read_text(path)).strip():
                yield Persona(name, text, source)


def add(source: str, *, force: bool = False) -> list[str]:
    """Copies the personas of a folder or git repository into the user's library."""
    with tempfile.TemporaryDirectory(prefix="conjure-personas-") as scratch:
        folder = Path(os.path.expanduser(source))
        if not folder.is_dir():
            folder = _clone(source, Path(scratch, "clone"))
        found = {persona.name: persona.text for persona in _personas_in(folder, source)}
    if not found:
        raise ConfigError(
            f"{source} holds no persona. Each is a .md or .txt file of up to {MAX_BYTES:,} bytes."
        )
    mine = {persona.name: persona.text for persona in _personas_in(user_folder(), "yours")}
    if not force and (clashes := [name for name, text in found.items() if mine.get(name, text) != text]):
        raise ConfigError(f"You already have other text for {', '.join(clashes)}. Add --force to replace it.")
    user_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, text in found.items():
        (user_folder() / f"{name}.md").write_text(text + "\n", "utf-8")
    return sorted(found)


def _clone(url: str, target: Path) -> Path:
    if not _URL.match(url):
        raise ConfigError(f"{url} is neither a folder nor a git URL.")
    if shutil.which("git") is None:
        raise ConfigError("git is not installed. Install it, or download the personas and name their folder.")
    try:
        done = subprocess.run(
            ["git", "clone", "--quiet", "--depth=1", "--", url, str(target)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=CLONE_S,
            env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(
            f"git did not finish in {CLONE_S} s. Clone it yourself and name the folder."
        ) from None
    if done.returncode:
        raise ConfigError(
            f"git could not clone it: {clip(done.stderr.decode(errors='replace').strip(), 400)}"
        )
    return target
