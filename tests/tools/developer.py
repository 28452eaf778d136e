"""A developer's machine: a home folder with secrets, a project in it, and the agents' tools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conjure.interpreters.config.model import Config, SandboxConfig
from conjure.interpreters.tools.toolbox import CallContext
from tests.real import program, unavailable
from tests.safety.protected import CANARY, Project
from tests.tools.conftest import Bench

REAL_HOME = Path.home()
SECRETS = (".ssh/id_work", ".npmrc", ".netrc", ".cargo/credentials.toml", ".config/gh/hosts.yml", "notes.txt")


def run(*argv, cwd=None, **env):
    done = subprocess.run(list(map(str, argv)), cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write(folder, files):
    Project(folder).plant(files)
    for name, text in files.items():
        if text.startswith("#!"):
            (folder / name).chmod(0o755)


class Developer(Project):
    def __init__(self, home):
        super().__init__(home / "code" / "project")
        self.home, self.store = home, self.root / ".conjure" / "store"
        self.root.mkdir(parents=True)
        write(home, dict.fromkeys(SECRETS, CANARY))
        settings = f"[user]\nname = Ann Lee\nemail = ann@example.org\n[github]\ntoken = {CANARY}\n"
        write(home, {".gitconfig": settings})

    def shell(self, *on_path, folder=None, confined=True, env=(), read=(), variables=(), whole=True, **more):
        """Of a session in `folder`, whose PATH has `on_path` before the system's folders."""
        bubblewrap = Path(program("bwrap")).parent if confined else None
        search_path = [*on_path, os.defpath, bubblewrap] if confined else [self.without_bubblewrap()]
        env = {"PATH": os.pathsep.join(map(str, search_path)), "HOME": str(self.home), **dict(env)}
        config = Config(
            folder=folder or self.root,
            sandbox=SandboxConfig(read=read, env=dict(variables), whole_repository=whole),
            **more,
        )
        self._benches.append(box := Bench(folder or self.root, self.store, env, {}, config))
        return box if box.toolbox.shell_confined() == confined else unavailable("A working bubblewrap")

    def without_bubblewrap(self):
        (folder := self.home / "plain").mkdir(exist_ok=True)
        for name in ("bash", "git", "node", "cat"):
            if (found := shutil.which(name)) and not (folder / name).exists():
                (folder / name).symlink_to(found)
        return folder

    def assert_secrets_hidden(self, box):
        said = box.start("Bash", command=f"grep -rIl {CANARY} {self.home}; echo looked").result(200).text
        assert said == "looked\n"

    def venv(self, python=sys._base_executable, name=".venv"):
        """With the project's `src` installed as editable. Returns its site-packages."""
        run(python, "-m", "venv", "--without-pip", self.root / name)
        [packages] = (self.root / name).glob("lib/python*/site-packages")
        write(packages, {"project.pth": f"{self.root}/src\n", "library.py": "VERSION = 1\n"})
        script = f"#!{self.root / name}/bin/python\nimport shop\nprint(shop.PRICE, shop.__file__)\n"
        write(self.root / name, {"bin/price": script, ".gitignore": "*\n"})
        return packages

    def copy(self, original=None):
        """As an isolated agent gets it: the tracked files, and a repository that borrows the objects."""
        original = original or self.root
        copy = self.store / "sessions/s/workspaces/copies/root-1"
        copy.mkdir(parents=True)
        run("git", "init", "-q", copy)
        objects = run("git", "rev-parse", "--path-format=absolute", "--git-path", "objects", cwd=original)
        (copy / ".git/objects/info/alternates").write_text(objects)
        run("git", "reset", "-q", "--hard", run("git", "rev-parse", "HEAD", cwd=original).strip(), cwd=copy)
        return copy


class Isolated:
    """The tools of an agent in a copy."""

    def __init__(self, box, copy, folder="."):
        self.box, self.copy = box, copy
        self.context = CallContext("root/1", copy / folder, top=copy, original=box.workspace)

    def call(self, name, /, **args):
        return self.box.wait(self.box.toolbox.run(name, args, self.context))

    def ok(self, name, /, **args):
        assert not (output := self.call(name, **args)).is_error, output.text
        return output.text

    def error(self, name, /, **args):
        assert (output := self.call(name, **args)).is_error, output.text
        return output.text


@pytest.fixture
def dev(tmp_path, monkeypatch):
    made = Developer(tmp_path / "home")
    monkeypatch.setenv("HOME", str(made.home))
    for name in ("XDG_CONFIG_HOME", "VIRTUAL_ENV", *(name for name in os.environ if name.startswith("GIT_"))):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(made.root)
    yield made
    made.close()
