"""The benchmarks that use private names, at a small size, so that a rename cannot break them unseen."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import seek


@pytest.mark.slow
def test_the_scrubbers_benchmark_runs(capsys):
    seek.main(2000)
    assert "slowest seek" in capsys.readouterr().out


@pytest.mark.slow
def test_the_streams_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.streams"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert done.stdout.count("ours") == 6
