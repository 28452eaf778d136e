"""Tries the programs that a project's files call for, in the shell that its agents will get."""

import asyncio
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from attrs import Factory, define

from conjure.interpreters.config.model import Config
from conjure.interpreters.tools.environments import USUAL_NAMES, is_python_environment
from conjure.interpreters.tools.toolbox import CallContext, Toolbox, ToolOutput

_NEEDS = {
    **dict.fromkeys(("*.py", "pyproject.toml", "setup.py", "requirements.txt"), ("python3 -c ''",)),
    "uv.lock": ("uv --version",),
    "package.json": ("node --version",),
    "package-lock.json": ("npm --version",),
    "pnpm-lock.yaml": ("pnpm --version",),
    "yarn.lock": ("yarn --version",),
    "Cargo.toml": ("cargo --version", "rustc --version"),
    "go.mod": ("go version",),
    "Makefile": ("make --version",),
}
_NO_IDENTITY = (
    "git does not know your name, so agents cannot commit. Set user.name and user.email with git config."
)


@define
class Trial:
    working: list[str] = Factory(list)
    problems: list[str] = Factory(list)
    warnings: list[str] = Factory(list)


def try_programs(config: Config, env: Mapping[str, str], folder: Path) -> Trial:
    """An unconfined shell only looks for them, since an agent may have written what is in the folder."""
    toolbox, trial = Toolbox(config, env, store_dir=None), Trial()
    is_confined = toolbox.shell_confined()

    def run(command: str) -> ToolOutput:
        return asyncio.run(toolbox.run("Bash", {"command": command}, CallContext("check", folder)))

    if (start := run("true")).is_error:
        return Trial(problems=[f"The shell cannot start. {start.text}"])
    for command, cause in dict(_commands(folder)).items():
        program = shlex.split(command)[0]
        if (output := run(command if is_confined else f"command -v {program}")).is_error:
            said = " ".join(output.text.split())[-300:]
            advice = _advice(program, folder, env.get("PATH", os.defpath))
            trial.problems.append(
                f"{program} does not work in the shell, and {cause} needs it: {said} {advice}"
            )
        else:
            trial.working.append(program)
    if (
        is_confined
        and "git" in trial.working
        and run("git -c user.useConfigOnly var GIT_AUTHOR_IDENT").is_error
    ):
        trial.warnings.append(_NO_IDENTITY)
    return trial


def _commands(folder: Path) -> Iterator[tuple[str, str]]:
    """Each with the file that calls for it."""
    venvs = [name for name in USUAL_NAMES if is_python_environment(folder / name)]
    for name in venvs:
        yield f"{name}/bin/python -c ''", name
        if (folder / name / "bin/pytest").exists():
            yield f"{name}/bin/pytest --version", name
    for pattern, commands in _NEEDS.items():
        if file := min(filter(Path.is_file, folder.glob(pattern)), default=None):
            yield from ((one, file.name) for one in commands if not (venvs and one.startswith("python")))
    if (folder / ".git").exists():
        yield "git rev-parse --git-dir", "the repository"


def _advice(program: str, folder: Path, search_path: str) -> str:
    found = shutil.which(folder / program if "/" in program else program, path=search_path)
    if found is None:
        return "Install it, or put it on PATH."
    return (
        f"Outside the shell it is {os.path.realpath(found)}. Add the folders that it needs to sandbox.read."
    )
