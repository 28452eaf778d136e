"""The tools in an isolated copy: the original's protection and environments, and the copy's code."""

# ruff: noqa: F811

import os
import sys

import pytest

from conjure.interpreters.tools.sandbox import confinement
from tests.real import program
from tests.safety.protected import CANARY, git_files
from tests.tools.developer import REAL_HOME, Isolated, dev, run, write  # noqa: F401 (a fixture)

real = pytest.mark.real
both = pytest.mark.parametrize("confined", [pytest.param(True, marks=real), False])


@pytest.fixture
def project(dev):
    dev.plant({"src/shop.py": "PRICE = 7\n", "web/app/a.js": "", "web/lib/index.js": "module.exports = 7"})
    dev.plant({"tools.py": "import helper\n", "helper.py": "", "checks/pre-commit": "", "cfg/real.yaml": ""})
    dev.plant({".gitignore": ".env\n.conjure/\nnode_modules/\n__pycache__/\n.tox/\n"})
    (dev.root / "conjure.yaml").symlink_to(dev.root / "cfg/real.yaml")
    dev.commit()
    dev.git("config core.hooksPath checks")
    dev.packages = dev.venv()
    dev.venv(name=".tox/old")
    dev.plant({"web/node_modules/pad/index.js": "module.exports = 'pad'", "web/node_modules/@us/README": ""})
    (dev.root / "web/node_modules/@us/lib").symlink_to("../../lib")
    dev.plant({".env": CANARY, ".venv/.env": CANARY, ".conjure/store/sessions/s/journal.jsonl": CANARY})
    return dev


def isolated(project, confined=True, folder="."):
    box = project.shell(confined=confined, python_tools={"own": ("tools",)})
    return Isolated(box, project.copy(), folder)


@pytest.mark.slow
@both
def test_the_project_s_programs_run_the_copy_s_code(project, confined):
    child = isolated(project, confined)
    child.ok("Edit", path="src/shop.py", old_string="7", new_string="8")
    for command in ("price", ".venv/bin/price", ".tox/old/bin/price", "python .venv/bin/price"):
        price, path = child.ok("Bash", command=command).split()
        assert price == "8" and child.ok("Read", path=path) == "PRICE = 8\n"
    assert project.read("src/shop.py") == "PRICE = 7\n"
    assert child.ok("Bash", command="git status --short") == " M src/shop.py\n"


@real
@pytest.mark.parametrize("confined", [True, False])
def test_node_finds_the_original_s_packages_and_the_copy_s_own(project, confined):
    child, node = isolated(project, confined), program("node")
    child.ok("Edit", path="web/lib/index.js", old_string="7", new_string="8")
    script = "require('pad') + require('@us/lib')"
    assert child.ok("Bash", command=f'cd web/app; {node} -p "{script}"') == "pad8\n"
    assert child.ok("Read", path="web/node_modules/@us/lib/index.js") == "module.exports = 8"


def test_an_editable_install_by_a_finder_runs_the_copy_s_code_unconfined(project):
    (project.packages / "project.pth").unlink()
    write(
        project.packages, {"__editable___shop_finder.py": f"MAPPING = {{'shop': '{project.root}/src/shop'}}"}
    )
    child = isolated(project, confined=False)
    assert child.ok("Bash", command="price") == f"7 {child.copy}/src/shop.py\n"


@real
def test_pytest_on_a_real_editable_install_tests_the_copy(dev):
    dev.plant(
        {
            "shop/__init__.py": "PRICE = 7\n",
            "tests/test_a.py": "import shop\ndef test(): assert shop.PRICE == 8",
        }
    )
    dev.plant({"pyproject.toml": '[project]\nname = "shop"\nversion = "1"\n', ".gitignore": ".*/\n"})
    dev.commit()
    run(sys._base_executable, "-m", "venv", dev.root / ".venv")
    run(dev.root / ".venv/bin/pip", "install", "-q", "pytest", "-e", dev.root, HOME=str(REAL_HOME))
    write(copy := dev.copy(), {"shop/__init__.py": "PRICE = 8\n"})
    assert "1 failed" in dev.shell().error("Bash", command="pytest")
    for confined in (True, False, True):
        assert "1 passed" in Isolated(dev.shell(confined=confined), copy).ok("Bash", command="pytest")


@real
@pytest.mark.parametrize("overlays", [True, False])
def test_nothing_changes_the_user_s_files_environment_or_repository(project, overlays, monkeypatch):
    if not overlays:
        monkeypatch.setattr(confinement, "_OVERLAYS_WORK", {os.stat(project.root).st_dev: False})
    child, before = isolated(project), git_files(project.root)
    assert child.ok("Bash", command="pwd; ls /proc/$$/fd; true").split() == [str(project.root), "0", "1", "2"]
    wrote = child.call("Bash", command=f"rm {project.packages}/library.py && mkdir web/node_modules/.cache")
    assert wrote.is_error == (not confinement._OVERLAYS_WORK[os.stat(project.root).st_dev])
    child.call("Bash", command=f"rm -rf {confinement.OBJECTS}/* .venv/bin {project.root}/src")
    child.ok("Bash", command="git commit -qam gone && python -c 'import library'")
    assert child.ok("Bash", command="git log --format=%an:%s") == "Ann Lee:gone\nTest:start\n"
    assert git_files(project.root) == before and project.git("status --short") == ""
    assert project.exists(".venv/bin/price") and not project.exists("web/node_modules/.cache")
    assert child.ok("Bash", command=f"grep -rIl {CANARY} {project.home}; true") == "[No output.]"


@real
def test_the_objects_are_the_original_s_whatever_the_copy_says(project):
    child = isolated(project)
    (child.copy / ".git/objects/info/alternates").write_text(f"{project.home}/.ssh\n")
    assert (
        child.ok("Bash", command=f"git log --format=%s; grep -rl {CANARY} /run {project.home}; true")
        == "start\n"
    )


@real
def test_the_copy_of_a_worktree_has_its_history(project):
    project.git("worktree add -q ../tree")
    tree = project.root.parent / "tree"
    child = Isolated(project.shell(folder=tree), project.copy(tree))
    assert (
        child.ok("Bash", command="git commit -q --allow-empty -m own; git log --format=%s") == "own\nstart\n"
    )
    assert project.git("-C ../tree log --format=%s") == "start\n"


@real
def test_a_child_in_a_subfolder_of_a_copy_sees_only_that_and_the_venv(project):
    child = isolated(project, folder="src")
    child.ok("Edit", path=f"{project.root}/src/shop.py", old_string="7", new_string="8")
    assert child.ok("Bash", command="price; ls -A ..") == f"8 {project.root}/src/shop.py\n.venv\nsrc\n"
    assert "outside your workspace" in child.error("Read", path=f"{project.root}/web/lib/index.js")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["tools.py", "helper.py", "checks/pre-commit", "cfg/real.yaml", "personas/a.md"]
)
def test_what_is_read_only_in_the_original_is_so_in_the_copy(project, name):
    child = isolated(project, confined=False)
    for path in (name, f"{project.root}/{name}"):
        assert "read-only" in child.error("Write", path=path, content="x")


@real
def test_the_shell_keeps_to_the_original_s_protection(project):
    child = isolated(project)
    names = ("tools.py", "helper.py", "checks/pre-commit", "cfg/real.yaml")
    said = child.error(
        "Bash", command=f"mkdir personas; for f in {' '.join(names)} personas/a; do echo x > $f; done"
    )
    assert "personas.blocked" in said and run("git", "diff", cwd=child.copy) == ""


@pytest.mark.slow
def test_the_file_tools_take_the_paths_that_the_shell_shows(project):
    child = isolated(project, confined=False)
    child.ok("Write", path=f"{project.root}/src/new.py", content="new")
    assert (child.copy / "src/new.py").read_text() == "new" and not project.exists("src/new.py")
    assert child.ok("Glob", pattern=f"{project.root}/src/n*") == "src/new.py"
    assert "src/new.py" in child.ok("Grep", pattern="new", path=f"{project.root}/src")
    library = str(project.packages / "library.py")
    assert child.ok("Read", path=library) == "VERSION = 1\n"
    assert "only borrows" in child.error("Edit", path=library, old_string="1", new_string="2")


@pytest.mark.parametrize(
    "path", [".venv/.env", ".env", "../../../journal.jsonl", ".venv/../../root-2/a", ".venv/out"]
)
def test_the_file_tools_reach_neither_the_original_s_secrets_nor_the_store(project, path):
    child = isolated(project, confined=False)
    write(child.copy.parent, {"root-2/a": CANARY})
    (project.root / ".venv/out").symlink_to(project.home / "notes.txt")
    for spelling in (path, f"{project.root}/{path}", os.path.normpath(child.copy / path)):
        assert CANARY not in child.error("Read", path=spelling)
