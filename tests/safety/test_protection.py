"""The list, as the file tools and export keep to it. `test_protection_shell.py` has the shell."""

import json
import os
import runpy
import sys
import time
from types import SimpleNamespace as Fake

import pytest

from conjure.cli.server.web import workspaces
from conjure.interpreters.archive.origin import Origin
from conjure.interpreters.archive.workspaces import Copier, walk
from conjure.interpreters.config.load import freeze, load_config, thaw
from conjure.interpreters.config.model import McpServerConfig, SandboxConfig
from conjure.interpreters.tools.protection import scan
from tests.safety.protected import CANARY, CREDENTIALS, SETTINGS, project  # noqa: F401 (a fixture)
from tests.tools.sessions import do, sessions  # noqa: F401 (a fixture)

# ruff: noqa: F811
ORDINARY = {
    **dict.fromkeys((".env.example", "example.env", ".env/bin/activate", "credentials/store.py"), "plain"),
    **dict.fromkeys(("locales/en/auth.json", ".docker/Dockerfile", "id_rsa.pub", "control.json"), "plain"),
    **dict.fromkeys(("src/hooks/use.js", "src/config", "src/personas/a.md", ".gitignore"), "plain"),
    "ca.pem": "-----BEGIN CERTIFICATE-----\nplain",
}


def unwritable(box, path):
    for name, args in (("Write", {"content": "x"}), ("Edit", {"old_string": "original", "new_string": "x"})):
        assert "sandbox.unprotect" in box.error(name, path=path, **args), path


def test_an_agent_that_may_only_write_cannot_replace_a_tools_module(sessions):
    module = sessions.folder / "shop_under_guard.py"
    module.write_text(
        text := 'from conjure import tool\n@tool\ndef price() -> int:\n    "Says."\n    return 1\n'
    )
    root = {"sandbox_dir": ".", "permissions": {"Write": "allow"}, "toolkits": ["shop"]}
    rt = sessions.open(root, python_tools={"shop": ["shop_under_guard"]})
    names = ("shop_under_guard.py", "shop_under_guard/__init__.py", "notes.py")
    replaced, shadowed, ordinary = do(rt, *(("Write", {"path": name, "content": "1"}) for name in names))
    assert "is read-only" in replaced and "is read-only" in shadowed and "Wrote" in ordinary
    assert module.read_text() == text


@pytest.mark.slow
def test_credentials_are_neither_read_nor_listed_nor_changed(project):
    project.plant_credentials()
    box = project.tools()
    for name in CREDENTIALS:
        assert f"sandbox.unprotect: [{name}]" in box.error("Read", path=name)
        unwritable(box, name)
    assert box.ok("Grep", pattern=CANARY) == box.ok("Glob", pattern="**") == "No matches."


def test_ordinary_files_with_like_names_are_ordinary(project):
    project.plant(ORDINARY)
    box = project.tools()
    for name in ORDINARY:
        box.ok("Edit", path=name, old_string="plain", new_string="changed")
    assert len(box.ok("Grep", pattern="changed").splitlines()) == len(ORDINARY)


def test_what_is_obeyed_can_be_read_but_not_changed(project):
    project.plant_settings()
    box = project.tools()
    for name in SETTINGS:
        assert "original" in box.ok("Read", path=name)
        unwritable(box, name)
        unwritable(box, name.upper())
    assert all("original" in project.read(name) for name in SETTINGS)


def test_what_is_obeyed_cannot_be_made(project):
    box = project.tools()
    for name in (*set(SETTINGS) - {"prices.py"}, ".git/hooks/pre-commit", "sub/.git", "shop/__init__.py"):
        unwritable(box, name)
    assert not os.listdir(project.root)


@pytest.mark.slow
def test_a_token_in_gits_config_is_not_read_and_git_is_not_written_to(project):
    project.commit()
    project.git(f"remote add origin https://me:{CANARY}@example.org/r.git")
    project.git("clone -q --bare . mirror")
    project.git(f"-C mirror config http.extraHeader {CANARY}")
    box = project.tools()
    for folder in (".git", "mirror"):
        assert "secrets" in box.error("Read", path=f"{folder}/config")
        assert box.ok("Grep", pattern=CANARY, path=folder) == "No matches."
        assert "ref:" in box.ok("Read", path=f"{folder}/HEAD")
        for name in ("config", "hooks/pre-commit", "commondir", "HEAD", "info/attributes"):
            unwritable(box, f"{folder}/{name}")


@pytest.mark.parametrize("last", ["HEAD", "objects/a", "refs/a"])
def test_a_git_directory_cannot_be_built_file_by_file(project, last):
    box = project.tools()
    for name in {"HEAD", "objects/a", "refs/a"} - {last}:
        box.ok("Write", path=f"x/{name}", content="")
    assert "git directory" in box.error("Write", path=f"x/{last}", content="")
    if "/" in last:
        assert "git directory" in project.as_child(box, f"x/{last}", "Glob", pattern="*").text


def test_what_gits_config_names_is_protected(project):
    project.commit()
    project.plant({"shared.cfg": "[core]\nhooksPath = tools/hooks\n", "strip.sh": "original"})
    project.git("config include.path ../shared.cfg")
    project.git("config filter.strip.clean ./strip.sh")
    box = project.tools()
    for name in ("shared.cfg", "tools/hooks/pre-commit", "strip.sh"):
        unwritable(box, name)
    box.ok("Write", path="tools/other", content="")


def test_the_hooks_of_a_repository_above_the_workspace_are_protected(project):
    project.commit()
    project.git("config core.hooksPath web/checks")
    assert "read-only" in project.tools().error(
        "Write", path="checks/pre-push", content="", workspace=project.root / "web"
    )


def test_a_protected_file_is_protected_under_its_other_names(project):
    project.plant({"vault/prod": CANARY, ".netrc": CANARY, ".ssh/id": CANARY, "cfg/real.yaml": "original"})
    (project.root / ".env").symlink_to("vault/prod")
    (project.root / "conjure.yaml").symlink_to("cfg/real.yaml")
    (project.root / ".mcp.json").symlink_to("cfg/absent.json")
    (project.root / "door").symlink_to(".ssh")
    os.link(project.root / ".netrc", project.root / "twin")
    os.link(project.root / ".ssh/id", project.root / "vault/twin")
    box = project.tools()
    for name in ("vault/prod", "twin", "vault/twin", "door/id", "cfg/../twin"):
        assert "secrets" in box.error("Read", path=name)
    for name in ("cfg/real.yaml", "cfg/absent.json"):
        unwritable(box, name)
    assert box.ok("Grep", pattern=CANARY) == "No matches."


def test_a_child_gains_nothing_from_its_folder(project):
    project.plant({".ssh/known": CANARY, "personas/a.md": "original"})
    project.commit()
    box = project.tools()
    assert "secrets" in project.as_child(box, ".ssh", "Read", path="known").text
    for folder in (".git/hooks", "personas", ".vscode"):
        assert "read-only" in project.as_child(box, folder, "Write", path="a.md", content="x").text
    assert not project.exists(".vscode")


def test_the_programs_that_conjure_starts_are_protected(project, monkeypatch):
    project.plant({"srv/main.py": "import helper", "srv/helper.py": "", "bin/codex.sh": "", "docs/a": ""})
    project.plant({"env/pyvenv.cfg": "", "env/bin/serve": "", "mine.py": "def price(): ..."})
    monkeypatch.setenv("PATH", f"{project.root}/local/bin:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "prefix", str(project.root / "running"))
    servers = {
        "a": McpServerConfig("python", ("main.py", "--config=../docs/absent", "../docs"), cwd="srv"),
        "b": McpServerConfig("env/bin/serve"),
        "c": McpServerConfig("python", ("-m", "pkg")),
    }
    box = project.tools(
        mcp_servers=servers,
        engines={"codex": {"command": "bin/codex.sh"}},
        functions={"mine": [runpy.run_path(str(project.root / "mine.py"))["price"]]},
    )
    for name in ("srv/main.py", "srv/helper.py", "env/lib/x.pth", "pkg.py", "bin/codex.sh", "mine.py"):
        unwritable(box, name)
    for name in ("local/bin/bwrap", "running/lib/x.pth"):
        unwritable(box, name)
    box.ok("Write", path="docs/a", content="the server's data")


def test_unprotect_opens_what_it_names_and_never_the_store(project):
    project.plant_credentials()
    project.plant({".conjure/store/log": CANARY, ".ssh/b.key": CANARY, ".vscode/launch.json": "{}"})
    box = project.tools(
        {"unprotect": (".ENVRC", "*.key", "./conjure.yaml", ".vscode/launch.json", ".conjure")}
    )
    opened = [".conjure/memory/notes.md", ".envrc", "tls/server.key"]
    assert sorted(line.split(":")[0] for line in box.ok("Grep", pattern=CANARY).splitlines()) == opened
    for name in (".envrc", "conjure.yaml", ".vscode/launch.json"):
        box.ok("Write", path=name, content="x")
    for name in ("sub/conjure.yaml", ".vscode/tasks.json"):
        unwritable(box, name)
    assert "store" in project.tools({"unprotect": ("*",)}).error("Read", path=".conjure/store/log")


def test_a_pattern_that_cannot_be_read_is_named(project):
    assert "sandbox.unprotect takes patterns" in project.tools({"unprotect": ("a\\",)}).error(
        "Read", path="x"
    )


def test_the_sandbox_section_survives_a_resume(project):
    config = load_config({"sandbox": {"unprotect": [".envrc"], "memory_mb": 99}}, {})
    assert thaw(freeze(config), project.root).sandbox == SandboxConfig((".envrc",), 99, 512, 1024)


def test_a_remembered_listing_is_not_trusted_after_a_change(project, monkeypatch):
    project.plant({"sub/plain": CANARY})
    monkeypatch.setattr(scan, "SETTLED_NS", 20_000_000)
    time.sleep(0.05)  # so that the listing is old enough to be remembered
    box, before = project.tools(), os.stat(project.root / "sub")
    box.ok("Read", path="sub/plain")
    (project.root / "sub/.env").symlink_to("plain")
    os.utime(project.root / "sub", ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.05)
    assert "secrets" in box.error("Read", path="sub/plain")


def test_an_export_holds_no_credentials_under_any_name(project, tmp_path):
    project.plant_credentials()
    project.plant({"vault/prod": CANARY, "credentials/store.py": "", "locales/en/auth.json": "{}"})
    (project.root / "sub/.env").symlink_to("../vault/prod")
    os.link(project.root / ".netrc", project.root / "twin")
    project.git("init -q --bare mirror")
    project.git(f"-C mirror config http.extraHeader {CANARY}")
    target = tmp_path / "export"
    Copier(target, None, 10).copy(Origin(tmp_path, {}).rules(project.root), walk(project.root), "w")
    copied = {str(path.relative_to(target)): path.read_text() for path in target.rglob("*") if path.is_file()}
    assert not [name for name, text in copied.items() if CANARY in text]
    assert {"w/credentials/store.py", "w/locales/en/auth.json"} <= copied.keys()


@pytest.mark.parametrize("unprotect", [(), (".envrc",)])
def test_the_files_view_shows_what_the_agents_can_read(project, unprotect):
    project.plant_credentials()
    config = project.config({"unprotect": unprotect})
    runtime = Fake(workspace=project.root, host=Fake(setup=Fake(config=config)))
    query = Fake(server=Fake(runtime=runtime, session_dir=config.store_dir), store=config.store_dir)
    query.exported = False
    entries = workspaces._listing(*workspaces._locate(query, "root"), "root")
    assert [entry["name"] for entry in entries if not entry["folder"]] == list(unprotect)


def test_the_pattern_that_a_refusal_names_lifts_it(project):
    project.plant({"app/[id]/auth.json": CANARY})
    advice = project.tools().error("Read", path="app/[id]/auth.json").partition("unprotect: ")[2]
    box = project.tools({"unprotect": tuple(json.loads(advice.removesuffix(".")))})
    assert box.ok("Read", path="app/[id]/auth.json") == CANARY
