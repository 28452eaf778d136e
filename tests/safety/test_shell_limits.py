"""Small limits and bounded loops: no test here could hurt the machine if its limit failed."""

import sys

import pytest

from tests.safety.protected import output_of, project  # noqa: F401 (a fixture)
from tests.tools.watch import Witness, path_without_bubblewrap, until

# ruff: noqa: F811
real = pytest.mark.real


@pytest.fixture(params=[pytest.param("confined", marks=real), "unconfined"])
def limited(request, project, tmp_path):
    """Makes a toolbox with these limits, and names a Python that its shell can run."""
    if request.param == "confined":
        return lambda **limits: (project.confined(limits), "python3")
    path = path_without_bubblewrap(tmp_path)
    return lambda **limits: (project.tools(limits, search_path=path), sys.executable)


@real
def test_there_are_limits_by_default(project):
    said = project.confined().ok("Bash", command="ulimit -Hd; ulimit -Hu; df -m --output=size /tmp /dev/shm")
    assert said.split() == [str(4096 * 1024), "512", "1M-blocks", "1024", "1024"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_one_process_cannot_allocate_past_the_limit(limited):
    box, python = limited(memory_mb=100)
    box.ok("Bash", command=f"{python} -c 'bytearray(20 << 20)'")
    said = box.error("Bash", command=f"ulimit -d unlimited; {python} -c 'bytearray(300 << 20)'")
    assert "MemoryError" in said and "sandbox.memory_mb, 100" in said


@pytest.mark.parametrize(
    "script",
    [
        "os.fork(); os.fork(); kept = b'x' * (50 << 20)",
        "kept = mmap.mmap(-1, 200 << 20); [kept.write(b'x' * 2**20) for _ in range(200)]",
    ],
    ids=["among processes", "shared"],
)
def test_the_memory_of_the_whole_command_is_limited(limited, script):
    box, python = limited(memory_mb=120)
    said = box.error("Bash", command=f'{python} -c "import mmap, os, time; {script}; time.sleep(100)"')
    assert "Killed: it used over 120 MB of memory (sandbox.memory_mb)" in said


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how much is shared")
def test_pages_that_processes_share_count_once(limited):
    box, python = limited(memory_mb=150)
    script = "import os, time; kept = b'x' * (60 << 20); os.fork(); os.fork(); time.sleep(1)"
    box.ok("Bash", command=f'{python} -c "{script}"')


@pytest.mark.slow
def test_forking_is_stopped_and_leaves_nothing(limited, project):
    box, _ = limited(max_processes=20)
    box.ok("Bash", command="for n in {1..10}; do sleep 0.5 & done; wait")
    witness = Witness(project.root / "pipe")
    said = box.error("Bash", command="exec 3>pipe; for n in {1..60}; do sleep 100 & done; wait")
    assert "sandbox.max_processes" in said and "Killed after" not in said
    until(witness.all_gone)


@real
@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
def test_temporary_space_is_limited(project, folder):
    box = project.confined({"tmp_mb": 4})
    box.ok("Bash", command=f"head -c 3000000 /dev/zero > {folder}/a")
    assert "sandbox.tmp_mb, 4" in box.error("Bash", command=f"head -c 9000000 /dev/zero > {folder}/a")


@real
def test_no_other_memory_can_be_filled_with_files(project):
    project.plant({".ssh/id": "", ".conjure/store/log": ""})
    each = "test -d $place && touch $place/new 2>/dev/null && echo $place"
    said = output_of(project.confined(), f"for place in $(cut -d' ' -f2 /proc/mounts); do {each}; done; true")
    assert set(said.split()) == {"/tmp", "/dev/shm", str(project.root)}
