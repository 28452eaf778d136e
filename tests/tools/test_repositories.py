"""Git in the confined shell, wherever the workspace's repository is kept."""

# ruff: noqa: F811

import pytest

from conjure.interpreters.config.model import SandboxConfig
from tests.safety.protected import CANARY, Project, git_files, output_of
from tests.tools.developer import dev, write  # noqa: F401 (a fixture)

pytestmark = pytest.mark.real
FILES = {"a.py": "1\n", ".env.test": "TEST=1\n"}


def plain(dev):
    return dev.root, dev.root / ".git"


def worktree(dev):
    dev.git("worktree add -q ../tree")
    return dev.root.parent / "tree", dev.root / ".git"


def worktree_in_a_bare_clone(dev):
    dev.git("clone -q --bare . ../bare.git")
    for name in ("tree", "other"):
        dev.git(f"-C ../bare.git worktree add -q {name}")
    write(dev.root.parent / "bare.git/other", {"private": CANARY})
    return dev.root.parent / "bare.git/tree", dev.root.parent / "bare.git"


def submodule(dev):
    dev.git("init -q ../outer")
    dev.git(f"-C ../outer -c protocol.file.allow=always submodule -q add {dev.root} inner")
    return dev.root.parent / "outer/inner", dev.root.parent / "outer/.git/modules/inner"


def subfolder(dev):
    return dev.root / "apps/web", dev.root / ".git"


def subfolder_of_a_worktree(dev):
    return worktree(dev)[0] / "apps/web", dev.root / ".git"


LAYOUTS = (plain, worktree, worktree_in_a_bare_clone, submodule, subfolder, subfolder_of_a_worktree)


@pytest.fixture
def repository(dev):
    dev.plant({**FILES, **{f"apps/web/{name}": text for name, text in FILES.items()}})
    dev.plant({"apps/api/b.py": "1\n", ".gitignore": "*.log\n"})
    dev.commit()
    return dev


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_agent_commits_its_own_change_in_the_user_s_name(repository, layout):
    folder, git_dir = layout(repository)
    user = Project(folder)
    user.git(f"config http.extraHeader {CANARY}")
    if layout is not plain:
        repository.plant({"untracked": CANARY, "apps/api/untracked": CANARY})
    box, status = repository.shell(folder=folder), user.git("status --short")
    assert box.ok("Bash", command="git status --short; git diff") == "[No output.]"
    box.ok("Bash", command="echo 2 > a.py; git stash -q && git checkout -qb work && git stash pop -q")
    box.ok("Bash", command="touch new.py a.log; git add -A && git commit -qam change")
    shown = user.git("show --name-only --relative --format=%an,%ae").split("\n")
    assert shown == ["Ann Lee,ann@example.org", "", "a.py", "new.py", ""]
    assert (
        user.git("show --shortstat --format=").startswith(" 2 files") and user.git("status --short") == status
    )
    assert box.ok("Bash", command="ls /proc/$$/fd; true").split() == ["0", "1", "2"]
    repository.assert_secrets_hidden(box)

    config = (git_dir / "config").read_text()
    output_of(box, f"cd {git_dir}; echo x > hooks/pre-commit; echo x >> config; echo x > config.worktree")
    assert (git_dir / "config").read_text() == config
    assert not (git_dir / "hooks/pre-commit").exists() and not (git_dir / "config.worktree").exists()


@pytest.mark.parametrize("name", ["a.py", "apps/api/b.py", "apps/api/new.py", "new.py"])
@pytest.mark.parametrize("step", ["checkout", "merge", "reset --hard", "cherry-pick"])
def test_in_a_subfolder_a_step_that_would_change_the_rest_is_refused_whole(repository, name, step):
    repository.git("checkout -qb other")
    repository.plant({name: "2\n", "apps/web/a.py": "2\n"})
    for words in ("add -A", "commit -qm other", "checkout -q -"):
        repository.git(words)
    head = repository.git("rev-parse HEAD")
    repository.shell(folder=repository.root / "apps/web").error("Bash", command=f"git {step} other")
    assert (repository.git("rev-parse HEAD"), repository.git("status --short")) == (head, "")


def test_in_a_subfolder_a_git_that_is_started_by_its_path_commits_no_deletion(repository):
    box = repository.shell(folder=repository.root / "apps/web")
    assert "not a git repository" in box.error("Bash", command="command -p git commit -am all")


def test_by_default_a_subfolder_gets_nothing_of_the_repository_above_it(repository):
    box = repository.shell(folder=repository.root / "apps/web", whole=SandboxConfig().whole_repository)
    assert "not a git repository" in box.error("Bash", command="git show HEAD:apps/api/b.py")
    box.error("Bash", command=f"ls {repository.root}/.git/objects")


def test_a_subfolder_gets_the_repository_s_venv(repository):
    repository.venv()
    box = repository.shell(folder=repository.root / "apps/web")
    assert box.ok("Bash", command="python -c 'import library'; git status --short") == "[No output.]"


def test_the_records_of_other_worktrees_are_not_pruned(repository):
    folder, _ = worktree(repository)
    repository.git("worktree add -q ../second")
    output_of(repository.shell(folder=folder), "git worktree prune")
    assert repository.git("-C ../second status --short") == ""


@pytest.mark.parametrize("target", [".git", ".git/worktrees/tree", "../outer/.git/modules/inner"])
def test_a_git_file_that_the_repository_does_not_know_shows_nothing(repository, target):
    worktree(repository), submodule(repository)
    write(folder := repository.home / "other", {".git": f"gitdir: {repository.root / target}\n"})
    assert "No such file" in repository.shell(folder=folder).error(
        "Bash", command=f"ls {repository.home}/code"
    )


def test_a_folder_that_the_repository_does_not_track_gets_no_git(repository):
    (folder := repository.root / "work").mkdir()
    assert "not a git repository" in repository.shell(folder=folder).error("Bash", command="git log")


def test_a_repository_of_the_whole_home_folder_is_not_shown(dev):
    dev.plant(FILES)
    Project(dev.home).commit()
    assert "not a git repository" in dev.shell().error("Bash", command="git log")


def test_reading_leaves_the_main_repository_as_it_was(repository):
    box, before = repository.shell(folder=worktree(repository)[0]), git_files(repository.root)
    box.ok("Bash", command="touch a.py; git status && git diff && git log")
    assert git_files(repository.root) == before
