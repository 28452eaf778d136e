"""Every store passes this suite."""

import random

import pytest

from conjure import JournalError
from conjure.interpreters.store.folders import free_folder, make_parts
from conjure.interpreters.store.locations import root_of, store_at
from conjure.interpreters.store.memory import MemoryStore


@pytest.fixture(params=["files", "memory", pytest.param("postgres", marks=pytest.mark.real)])
def handle(request, tmp_path):
    """Each call gives another handle on the same session."""
    memory, opened = MemoryStore(), []
    root = root_of(request.getfixturevalue("database") if request.param == "postgres" else tmp_path)
    make_parts(folder := free_folder(root, "one"))

    def another():
        opened.append(memory if request.param == "memory" else store_at(folder))
        return opened[-1]

    yield another
    for store in opened:
        store.close()


@pytest.fixture
def store(handle):
    owned = handle()
    owned.own()
    owned.truncate(0)
    return owned


def line(seq, size=10):
    return b'{"seq":%d,"text":"%b"}\n' % (seq, b"x" * size)


def test_a_reader_gets_what_follows_any_line(store, handle):
    rng = random.Random(0)
    lines = [line(seq, rng.choice([0, 100, 100, 60_000])) for seq in range(120)]
    store.append(0, lines[:7])
    store.append(7, lines[7:])
    store.sync()
    for after in range(len(lines) + 1):
        assert list(handle().read(after)) == lines[after:]


@pytest.mark.parametrize("expected", [0, 2])
def test_an_append_at_the_wrong_place_is_refused(store, expected):
    store.append(0, [line(0)])
    with pytest.raises(JournalError, match="does not end at"):
        store.append(expected, [line(expected)])
    assert list(store.read()) == [line(0)]


def test_there_is_one_owner_at_a_time(store, handle):
    with pytest.raises(JournalError) as refusal:
        handle().own()
    assert refusal.value.code == "locked"
    store.close()
    handle().own()


@pytest.mark.parametrize("torn", [1, 8, 20])
def test_the_next_owner_cuts_off_a_torn_end(store, handle, torn):
    store.append(0, [line(0), line(1), line(2), line(3)[:torn]])
    store.close()
    assert list(handle().read(3)) == [line(3)[:torn]]
    heir = handle()
    heir.own()
    heir.truncate(2)
    heir.append(2, [line(2, 5)])
    assert list(heir.read()) == [line(0), line(1), line(2, 5)]


def test_blobs_and_snapshots_are_kept_by_name(store, handle):
    for _ in range(2):
        store.put_blob("a" * 64, b"\0data")
    for name, data in (("one", b"1"), ("two", b"2"), ("two", b"22"), ("one", None), ("never", None)):
        store.put_snapshot(name, data)
    other = handle()
    assert (other.blob("a" * 64), other.snapshot_names(), other.snapshot("two")) == (
        b"\0data",
        ["two"],
        b"22",
    )
    for read in (other.blob, other.snapshot):
        with pytest.raises(OSError):
            read("one")


def test_the_manifest_is_merged(store, handle):
    assert store.manifest() == {}
    store.update_manifest(a=1, b={"c": 2})
    store.update_manifest(a=None, d="é")
    assert handle().manifest() == {"b": {"c": 2}, "d": "é"}


def test_a_reader_can_tell_its_size_its_blobs_and_whether_it_has_an_owner(store, handle):
    store.append(0, [line(0), line(1)])
    store.put_blob("a" * 64, b"")
    store.sync()
    other = handle().for_reading()
    assert (other.extent().size, other.blob_names()) == (2 * len(line(0)), ["a" * 64])
    assert store.is_owned and other.is_being_written()
    store.close()
    assert not other.is_being_written()
