"""With no settings, the confined shell runs a project's own programs, and sees no more of the home folder."""

# ruff: noqa: F811

import os
import shutil
import sys
from pathlib import Path

import pytest

from conjure.interpreters.config.load import freeze, load_config
from conjure.interpreters.config.secrets import secret_values
from conjure.support.errors import ConfigError
from tests.cli.shell import conjure, report, write_config
from tests.real import conda_prefix, program, unavailable
from tests.safety.protected import CANARY, output_of
from tests.tools.developer import REAL_HOME, dev, run, write  # noqa: F401 (a fixture)

real = pytest.mark.real
MODULES = "import ssl, sqlite3, ctypes, zlib, lzma"


@pytest.fixture(scope="module")
def conda():
    return conda_prefix("python-uv", "python=3.12", "uv")


def install(prefix, place):
    """A relocatable installation, copied into the home folder."""
    place.parent.mkdir(parents=True, exist_ok=True)
    run("cp", "-a", prefix, place)
    return place


def assert_runs_the_venv(dev, box):
    dev.plant({"src/shop.py": "PRICE = 7\n"})
    assert box.ok("Bash", command=f"python -c '{MODULES}' && price") == f"7 {dev.root}/src/shop.py\n"
    assert box.ok("Bash", command="echo ${PATH%%:*}") == f"{dev.root}/.venv/bin\n"
    dev.assert_secrets_hidden(box)


@real
def test_a_venv_on_the_python_that_runs_the_tests(dev):
    dev.venv()
    assert_runs_the_venv(dev, dev.shell())


@real
def test_a_venv_on_a_conda_python_that_is_not_on_path(conda, dev):
    prefix = install(conda, dev.home / "miniforge3/envs/work")
    secrets = (
        ".condarc",
        "conda-meta/state",
        "etc/conda/activate.d/keys.sh",
        "lib/python3.12/site-packages/own.py",
    )
    write(prefix, dict.fromkeys(secrets, CANARY))
    dev.venv(prefix / "bin/python")
    assert_runs_the_venv(dev, dev.shell())


@real
def test_an_active_venv_and_conda_environment_outside_the_project(conda, dev):
    prefix = install(conda, dev.home / "miniforge3/envs/work")
    write(prefix, {"lib/python3.12/site-packages/own.py": "print('own')", "conda-meta/state": CANARY})
    run(prefix / "bin/python", "-m", "venv", "--without-pip", "--system-site-packages", dev.home / "active")
    box = dev.shell(dev.home / "active/bin", prefix / "bin")
    said = box.ok("Bash", command=f"python -c '{MODULES}, own, sys; print(sys.prefix)'")
    assert said == f"own\n{dev.home}/active\n"
    assert "Read-only" in box.error("Bash", command=f"touch {prefix}/lib/x")
    dev.assert_secrets_hidden(box)


@real
def test_a_venv_that_uv_made_on_a_python_that_it_manages(conda, dev):
    """The build is conda-forge's, in uv's folder: uv's own come from GitHub."""
    version = run(conda / "bin/python", "-c", "import platform; print(platform.python_version())").strip()
    name = f"cpython-{version}-linux-{os.uname().machine}-gnu"
    prefix = install(conda, dev.home / ".local/share/uv/python" / name)
    shutil.rmtree(prefix / "conda-meta")
    (programs := dev.home / ".local/bin").mkdir()
    uv = shutil.move(prefix / "bin/uv", programs)
    write(dev.home, {".local/bin/deploy": f"#!/bin/sh\n# {CANARY}", ".local/share/uv/credentials/a": CANARY})
    dev.plant({"pyproject.toml": '[project]\nname = "shop"\nversion = "1"\nrequires-python = ">=3.12"\n'})
    run(uv, "sync", "--offline", "--managed-python", cwd=dev.root)
    box = dev.shell(programs)
    said = box.ok("Bash", command=f"uv run --offline python -c '{MODULES}, sys; print(sys.base_prefix)'")
    assert "/.local/share/uv/python/cpython-3.12" in said
    box.ok("Bash", command="uv venv --offline --managed-python /tmp/new && /tmp/new/bin/python -V")
    dev.assert_secrets_hidden(box)


@real
def test_activation_scripts_and_a_collection_of_the_user_s_own_stay_hidden(dev):
    run(sys._base_executable, "-m", "venv", "--without-pip", venv := dev.home / ".virtualenvs/work")
    write(venv, dict.fromkeys(("bin/postactivate", "bin/activate", "bin/activate.fish"), f"KEY={CANARY}"))
    write(tools := dev.home / "tools", {"bin/deploy": f"#!/bin/sh\n# {CANARY}", "share/notes": CANARY})
    for name in ("just", "just-plugin"):
        shutil.copy("/bin/true", tools / "bin" / name)
    box = dev.shell(venv / "bin", tools / "bin")
    command = f"just && just-plugin && . {venv}/bin/activate && python -c 'import sys; print(sys.prefix)'"
    assert box.ok("Bash", command=command) == f"{venv}\n"
    dev.assert_secrets_hidden(box)


@real
def test_the_real_pyenv(dev):
    shims = Path(shutil.which("pyenv") or unavailable("pyenv")).resolve().parents[1] / "shims"
    version = run(shims / "python3", "-V")
    assert (
        dev.shell(shims).ok("Bash", command="command -v python3; python3 -V") == f"{shims}/python3\n{version}"
    )


@real
def test_node_and_npm_as_nvm_installs_them(dev):
    prefix = install(conda_prefix("node", "nodejs=22"), dev.home / ".nvm/versions/node/v22")
    shutil.rmtree(prefix / "conda-meta")
    write(
        dev.home / ".nvm",
        dict.fromkeys((".npmrc", "versions/node/v22/etc/npmrc", "versions/node/v22/lib/.npmrc"), CANARY),
    )
    dev.plant({"package.json": '{"scripts": {"test": "node -p process.execPath"}}'})
    box = dev.shell(prefix / "bin")
    assert box.ok("Bash", command="npm test --silent") == f"{prefix}/bin/node\n"
    dev.assert_secrets_hidden(box)


@real
def test_cargo_through_rustup(dev):
    programs = dev.home / ".cargo/bin"
    write(
        dev.home,
        {".cargo/config.toml": f'[registry]\ntoken = "{CANARY}"\n', ".cargo/registry/CACHEDIR.TAG": ""},
    )
    programs.mkdir()
    shutil.copy(program("rustup"), programs)
    for name in ("cargo", "rustc", "rustdoc"):
        (programs / name).symlink_to("rustup")
    (dev.home / ".rustup").symlink_to(os.environ.get("RUSTUP_HOME") or REAL_HOME / ".rustup")
    dev.plant(
        {"Cargo.toml": '[package]\nname = "a"\nversion = "0.1.0"\n', "src/lib.rs": "#[test]\nfn t() {}"}
    )
    box = dev.shell(programs)
    assert "1 passed" in box.ok("Bash", command="cargo test")
    box.ok("Bash", command="touch $CARGO_HOME/registry/downloaded", network=True)
    assert not (dev.home / ".cargo/registry/downloaded").exists()
    dev.assert_secrets_hidden(box)


@real
@pytest.mark.parametrize(
    "plant",
    [
        "mkdir -p .venv/bin; touch .venv/pyvenv.cfg; ln -s {home}/private/bin/python .venv/bin/python",
        "mkdir -p .venv/bin; touch .venv/pyvenv.cfg; ln -s {home}/notes.txt .venv/bin/python",
        "mkdir .venv; echo 'home = {home}/private/bin' > .venv/pyvenv.cfg",
        "mkdir .venv; echo 'home = {home}/.ssh' > .venv/pyvenv.cfg",
        "ln -s {home}/private .venv; ln -s {home}/private node_modules",
        "ln -s {home}/private/bin tools; ln -s {home}/private data",
        "mkdir tools; ln -s {home}/private/bin/python tools/node",
    ],
)
def test_what_an_agent_plants_shows_no_more_even_to_the_next_session(dev, plant):
    program = f"#!/bin/sh\n# {CANARY}"
    write(dev.home / "private", {"bin/python": program, "lib/data": CANARY, "pyvenv.cfg": CANARY})
    settings = {"read": ("data",)}
    (first := dev.shell(dev.root / "tools", **settings)).ok("Bash", command=plant.format(home=dev.home))
    dev.assert_secrets_hidden(first)
    dev.assert_secrets_hidden(dev.shell(dev.root / "tools", **settings))


@real
def test_a_link_to_a_real_python_shows_only_the_interpreter(dev):
    prefix = dev.home / ".local"
    write(prefix, {"bin/python3": "#!/bin/sh\necho ran", "lib/python3.11/os.py": ""})
    write(
        prefix,
        dict.fromkeys(("bin/deploy", "lib/keys", "share/a", "lib/python3.11/site-packages/a.py"), CANARY),
    )
    dev.plant({".venv/pyvenv.cfg": f"home = {prefix}/bin\n"})
    assert (box := dev.shell()).ok("Bash", command=f"{prefix}/bin/python3") == "ran\n"
    dev.assert_secrets_hidden(box)


@real
def test_a_child_in_a_subfolder_reads_the_project_s_venv_and_nothing_beside_it(dev):
    packages = dev.venv()
    dev.plant({"other/a": CANARY, ".venv/.env": CANARY, "sub/a": ""})
    dev.commit()
    command = f"python -c 'import library; print(1)'; touch {packages}/x; ls -A ..; grep -rIl {CANARY} .."
    said = dev.as_child(dev.shell(), "sub", "Bash", command=command).text.splitlines()
    assert said[0] == "1" and "Read-only" in said[1] and said[2:] == [".venv", "sub", "[Exit code 1.]"]


@real
def test_sandbox_read_shows_a_folder_without_its_credentials_or_the_store(dev):
    write(dev.home / "code", {"tools/run": "#!/bin/sh\necho ran", "tools/a/b/.env": CANARY, ".aws/x": CANARY})
    write(dev.store, {"sessions/s/journal.jsonl": CANARY})
    dev.plant({"work/a": ""})
    for read, folder in (("~/code", "work"), ("../tools", ".")):
        box = dev.shell(read=(read, "~/absent"))
        assert box.ok("Bash", command=f"{dev.home}/code/tools/run", workspace=dev.root / folder) == "ran\n"
        assert "Read-only" in box.error("Bash", command=f"touch {dev.home}/code/tools/x")
    command = f"grep -rIl {CANARY} {dev.home}; true"
    assert (
        dev.shell(read=("~/code",)).ok("Bash", command=command, workspace=dev.root / "work") == "[No output.]"
    )


@pytest.mark.parametrize("confined", [pytest.param(True, marks=real), False])
def test_sandbox_env_reaches_commands(dev, confined):
    dev.venv()
    box = dev.shell(confined=confined, env={"MINE": "a b"}, variables={"CI": "1", "X": "${MINE}"})
    assert box.ok("Bash", command='echo "$CI $X ${MINE:-} ${PATH%%:*}"') == f"1 a b  {dev.root}/.venv/bin\n"
    box = dev.shell(confined=confined, variables={"X": "${ABSENT}"})
    assert "ABSENT is not set" in box.error("Bash", command="true")


@real
def test_sandbox_env_is_on_no_command_line(dev):
    box = dev.shell(variables={"API_TOKEN": CANARY})
    assert CANARY not in output_of(box, "cat /proc/1/cmdline") and CANARY in output_of(box, "env")


def test_a_secret_in_sandbox_env_is_masked_and_not_stored(dev):
    env = {"DB_PASSWORD": "typed-9fK2x81L", "NPM_TOKEN": "${CORP}", "CI": "continuous-integration"}
    config = load_config({"sandbox": {"env": env, "read": [str(dev.home / "tools")]}}, {})
    secrets = secret_values(config, {"CORP": "named-7Hq0z55M"})
    assert {"typed-9fK2x81L", "named-7Hq0z55M"} <= set(secrets) and env["CI"] not in secrets
    assert freeze(config)["sandbox"] == {"env": env | {"DB_PASSWORD": "[withheld]"}, "read": ["~/tools"]}
    with pytest.raises(ConfigError, match="sandbox.env"):
        load_config({"sandbox": {"env": {"A=B": "1"}}}, {})


def checked(dev, monkeypatch, search_path, **sections):
    monkeypatch.setenv("PATH", str(search_path))
    root = {"role_prompt": "x", "tools": ["filesystem"], "sandbox_dir": "."}
    write_config(llms={"default": {"provider": "offline"}}, root=root, **sections)


@real
def test_check_names_the_programs_that_work_and_those_that_do_not(dev, monkeypatch):
    dev.venv()
    dev.plant({"Cargo.toml": ""})
    dev.commit()
    write(dev.home / "bin", dict.fromkeys(("cargo", "rustc"), "#!/bin/sh\n"))
    (dev.home / ".gitconfig").unlink()
    search_path = f"{dev.home}/bin:{dev.without_bubblewrap()}:{dev.home}/sandbox"
    (dev.home / "sandbox").mkdir()
    (dev.home / "sandbox/bwrap").symlink_to(program("bwrap"))
    checked(dev, monkeypatch, search_path)
    result = conjure("check", code=2)
    assert ".venv/bin/python, git" in result.stdout and "cannot commit" in result.stderr
    assert "rustc does not work in the shell, and Cargo.toml needs it" in " ".join(result.stderr.split())
    checked(dev, monkeypatch, search_path, sandbox={"read": ["~/bin"]})
    assert report("check")["programs"] == ".venv/bin/python, cargo, rustc, git"


@real
def test_check_tries_python_for_a_folder_of_scripts_with_no_project_file(dev, monkeypatch):
    write(dev.root, {"tally.py": ""})
    checked(dev, monkeypatch, os.environ["PATH"])
    assert "python3" in report("check")["programs"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has bubblewrap")
def test_check_gives_the_remedy_for_apparmor_and_runs_nothing_unconfined(dev, monkeypatch):
    folder = dev.without_bubblewrap()
    write(folder, {"bwrap": "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"})
    write(dev.root, {".venv/pyvenv.cfg": "", ".venv/bin/python": "#!/bin/sh\n: > ran", "go.mod": ""})
    checked(dev, monkeypatch, folder)
    said = " ".join(conjure("check", code=2).stderr.split())
    assert "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict" in said
    assert "go does not work in the shell" in said and "Install it" in said and not dev.exists("ran")
