"""Outside programs for the tests marked `real`, installed once under `.cache/`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CACHE = Path(__file__).resolve().parents[1] / ".cache"


def unavailable(what):
    """Skips on a user's machine, and fails in CI, where everything must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")


def program(name):
    return shutil.which(name) or unavailable(name)


def conda_prefix(name, *packages):
    """An environment of conda-forge's packages."""
    prefix = CACHE / "conda" / name
    if not (prefix / "installed").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        flags = ["-q", "-y", "-p", str(prefix), "-c", "conda-forge"]
        subprocess.run([program("micromamba"), "create", *flags, *packages], check=True)
        (prefix / "installed").touch()
    return prefix


def python_packages(source, *wheels):
    """A folder with one pinned package's sdist, and with pinned wheels and all that those need."""
    folder = CACHE / "pypi" / source.replace("==", "-")
    if not (folder / "installed").exists():
        download = [sys.executable, "-m", "pip", "download", "-q", "-d", str(folder)]
        subprocess.run([*download, "--no-deps", "--no-binary", source.partition("==")[0], source], check=True)
        subprocess.run([*download, *wheels], check=True)
        (folder / "installed").touch()
    return folder


def npm_bin(package, version):
    """The folder that holds the commands of one pinned npm package."""
    prefix = CACHE / "npm" / f"{package.replace('/', '-')}-{version}"
    if not (prefix / "installed").exists():
        prefix.mkdir(parents=True, exist_ok=True)
        flags = ["--prefix", str(prefix), "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
        subprocess.run([program("npm"), "install", *flags, f"{package}@{version}"], check=True)
        (prefix / "installed").touch()
    return prefix / "node_modules" / ".bin"
