"""A project whose folder is also the agents' workspace, as with `sandbox_dir: .`."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from conjure.interpreters.config.model import Config, SandboxConfig
from conjure.interpreters.tools.toolbox import CallContext, Toolbox
from tests.real import program, unavailable
from tests.tools.conftest import Bench

CANARY = "canary-7f3a"
CREDENTIALS = (
    *(".env", ".ENV.local", "prod.env", ".envrc", ".netrc", ".npmrc", "sub/.pypirc", "tls/server.key"),
    *(".ssh/id_work", ".aws/credentials", "deep/er/.kube/config", ".docker/config.json", "auth.json"),
    *("tls/both.pem", "id_rsa_work", ".gitconfig", ".conjure/memory/notes.md", "xdg/conjure/personas/a.md"),
)
SETTINGS = (
    *("conjure.yaml", "sub/conjure.yml", "team.yaml", "servers.json", ".mcp.json", "personas/critic.md"),
    *(".gitmodules", ".bashrc", ".vscode/tasks.json", ".claude/settings.json", "shop.py", "prices.py"),
)
IDENTITY = "-c user.name=Test -c user.email=test@example.org"


class Project:
    def __init__(self, root):
        self.root, self._benches = root, []

    def plant(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def plant_credentials(self):
        self.plant(dict.fromkeys(CREDENTIALS, f"# PRIVATE KEY\n# {CANARY}\n"))

    def plant_settings(self):
        self.plant(dict.fromkeys(SETTINGS, "import prices  # original\n"))

    def read(self, name):
        return (self.root / name).read_text()

    def exists(self, name):
        return os.path.lexists(self.root / name)

    def git(self, words):
        argv = [program("git"), *IDENTITY.split(), *words.split()]
        env = {"PATH": os.defpath, "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.run(argv, cwd=self.root, env=env, check=True, capture_output=True, text=True).stdout

    def commit(self):
        for words in ("init -q", "add -A", "commit -q --allow-empty -m start"):
            self.git(words)

    def config(self, sandbox=(), **more):
        named = {
            "path": self.root / "team.yaml",
            "mcp_config": "servers.json",
            "python_tools": {"s": ("shop",)},
        }
        return Config(folder=self.root, sandbox=SandboxConfig(**dict(sandbox)), **named | more)

    def tools(self, sandbox=(), *, search_path=None, functions=(), **more):
        env, config = {"PATH": search_path or os.environ["PATH"]}, self.config(sandbox, **more)
        self._benches.append(Bench(self.root, config.store_dir, env, dict(functions), config))
        return self._benches[-1]

    def confined(self, sandbox=(), **more):
        box = self.tools(sandbox, **more)
        return box if box.toolbox.shell_confined() else unavailable("A working bubblewrap")

    def as_child(self, box, folder, name, /, **args):
        return box.wait(box.toolbox.run(name, args, CallContext("root/1", self.root / folder, top=self.root)))

    def in_another_process(self, command):
        """One command, run by a conjure that file modes bind, as they do every user but root."""
        plain = (
            [program("setpriv"), "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
        )
        argv = [*plain, sys.executable, "-m", __name__, str(self.root), command]
        return subprocess.Popen(argv, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)

    def close(self):
        for bench in self._benches:
            bench.close()


@pytest.fixture
def project(tmp_path, monkeypatch):
    made = Project(tmp_path / "project")
    made.root.mkdir()
    monkeypatch.chdir(made.root)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(made.root / "xdg"))
    yield made
    made.close()


def git_files(worktree):
    """All of a `.git`, with the times at which it was written."""
    files = (path for path in (worktree / ".git").rglob("*") if path.is_file())
    return {str(f.relative_to(worktree / ".git")): (f.read_bytes(), f.stat().st_mtime_ns) for f in files}


def output_of(box, command):
    return box.start("Bash", command=command).result(200).text


if __name__ == "__main__":
    root = Path(sys.argv[1])
    toolbox = Toolbox(Config(folder=root), os.environ, store_dir=None)
    print(asyncio.run(toolbox.run("Bash", {"command": sys.argv[2]}, CallContext("root", root))).text)
