"""Input that is odd but honest is read right, or refused with its place."""

import codecs

import orjson
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from conjure.interpreters.benchmarks.tasks import Task, read_tasks
from conjure.interpreters.config.personas import library
from conjure.interpreters.tools.text import decode
from conjure.kernel import commands as cmd
from conjure.kernel.spec import Limits
from conjure.support.errors import ConfigError, RefusedError
from conjure.support.values import admit
from tests.kernel.conftest import table  # noqa: F401 (a fixture)
from tests.tools.conftest import bench, box, work  # noqa: F401 (fixtures)

BODIES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


def test_a_body_of_nuls_is_counted_as_the_log_would_hold_it(table):  # noqa: F811
    with pytest.raises(RefusedError, match="max_body_bytes"):
        admit("\0" * 15_000_000, Limits())
    t = table(limits=Limits(max_body_bytes=1000))
    child = t.spawn()
    with pytest.raises(RefusedError, match="max_body_bytes"):
        t.do(cmd.Send("root", child, "\0" * 200))
    assert t.do(cmd.Send("root", child, "a" * 998))["ok"]


@pytest.mark.slow
@given(st.lists(BODIES))
def test_the_limit_on_a_body_is_exactly_its_encoded_size(body):
    size = len(orjson.dumps(body))
    assert admit(body, Limits(max_body_bytes=size)) == body
    with pytest.raises(RefusedError, match="max_body_bytes"):
        admit(body, Limits(max_body_bytes=size - 1))


@pytest.mark.parametrize(("name", "form"), [("tasks.yaml", "- {}\n"), ("tasks.jsonl", "{}\n")])
@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ('{"expect": 5}', "add 'task'"),
        ("{}", "add 'task'"),
        ("null", "add 'task'"),
        ('{"task": null}', "add 'task'"),
        ('""', "cannot be empty"),
        ('["a"]', "not a list"),
        ('{"task": {"a": 1}}', "not a mapping"),
        ('{"task": "a", "task": "b"}', "Keep one"),
        ('{"task": "a", "expct": 5}', "Did you mean 'expect'"),
        ('{"task": "a"', "is not"),
    ],
)
def test_a_malformed_benchmark_entry_is_named_with_its_line(tmp_path, name, form, entry, expected):
    (path := tmp_path / name).write_text(form.format('"Fine"') + form.format(entry))
    with pytest.raises(ConfigError, match=f"line 2: .*{expected}"):
        read_tasks(path)


def test_an_expected_number_stays_as_typed(tmp_path):
    (path := tmp_path / "tasks.jsonl").write_text('{"task": "Which Python?", "expect": 3.10}\n')
    assert read_tasks(path) == [Task("Which Python?", "3.10")]


def persona(folder, data):
    (folder / "personas").mkdir()
    (folder / "personas" / "host.md").write_bytes(data)
    return library(folder)["host"].text


@pytest.mark.parametrize(
    "front",
    [
        "--- \nname: host\n---\n",
        "---\nname: host\n--- \t\n",
        "---\xa0\nname: host\n---\n",
        "\n\n---\n# A comment\nname: host\ntools:\n  - Read\n---\n\n",
        "---\r\nname: host\r\n---\r\n",
        "---\rname: host\r---\r",
        "---\nname: host\n...\n",
        "----\nname: host\n----\n",
        "---\n---\n",
        '+++\nname = "host"\n+++\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_personas_front_matter_is_left_out(tmp_path, front, encoding):
    text = "You run a café.\n---\nBe brief."
    assert persona(tmp_path, (front + text).encode(encoding)) == text


def test_prose_between_two_rules_is_part_of_a_persona(tmp_path):
    text = "---\nYou run a café.\n---\nBe brief."
    assert persona(tmp_path, text.encode()) == text


@pytest.mark.parametrize(("text", "encoding"), [("Вы хозяин кафе.", "cp1251"), ("You run a café.", "cp1252")])
def test_a_persona_that_cannot_be_read_is_named(tmp_path, text, encoding):
    with pytest.raises(ConfigError, match=r"host.md, line 2: .*Save the file as UTF-8"):
        persona(tmp_path, f"Host\n{text}".encode(encoding))


DAMAGED = {
    "one stray byte": "café\n".encode() + b"\xff\n",
    "more strays than accents": "café\n".encode() + b"na\xefve r\xe9sum\xe9\n",
    "a character cut short": "café 日本語\n".encode() + "語".encode()[:2],
    "beside an accent": "café".encode() + b"\xff\n",
    "a mark spelt out": "café ⟦not UTF-8: e9⟧ ".encode() + b"\xe9\n",
    "with a BOM": codecs.BOM_UTF8 + "café\r\n".encode() + b"\xff\xfe\xfd\xfc\r\n",
}


@pytest.mark.parametrize("name", DAMAGED)
def test_stray_bytes_survive_and_garble_nothing(box, work, name):  # noqa: F811
    (file := work / "f").write_bytes(data := DAMAGED[name])
    shown = box.ok("Read", path="f")
    assert shown.startswith("café") and "⟦not UTF-8: " in shown
    assert "f:1:café" in box.ok("Grep", pattern="café")
    box.ok("Write", path="f", content=shown.replace("café", "thé 茶"))
    assert file.read_bytes() == data.replace("café".encode(), "thé 茶".encode())
    box.ok("Edit", path="f", old_string="thé 茶", new_string="café")
    assert file.read_bytes() == data


def test_a_stray_byte_is_edited_whole_or_not_at_all(box, work):  # noqa: F811
    (file := work / "f").write_bytes("é e9 ".encode() + b"caf\xe9")
    box.ok("Edit", path="f", old_string="e9", new_string="00", replace_all=True)
    assert file.read_bytes() == "é 00 ".encode() + b"caf\xe9"
    box.ok("Edit", path="f", old_string="caf⟦not UTF-8: e9⟧", new_string="café")
    assert file.read_bytes() == "é 00 café".encode()


@pytest.mark.parametrize("text", ["café – 5 €", "„groß“", "«\xa0Un café\xa0» à Noël", "ação, não", "¿Qué?"])
def test_windows_1252_is_read_and_kept(box, work, text):  # noqa: F811
    (file := work / "f").write_bytes(f"x {text}".encode("cp1252"))
    assert box.ok("Read", path="f") == f"x {text}"
    box.ok("Edit", path="f", old_string="x", new_string="ü")
    assert file.read_bytes() == f"ü {text}".encode("cp1252")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("shift_jis", "設定ファイルのテスト"),
        ("gbk", "请读取配置并保存结果"),
        ("euc_kr", "설정을 읽고 저장"),
        ("cp1251", "Прочитайте настройки"),
        ("cp1250", "mały błąd"),
    ],
)
def test_another_encoding_is_neither_guessed_at_nor_mixed(box, work, encoding, text):  # noqa: F811
    (file := work / "f").write_bytes(data := f"# {text}\nx = 1\n".encode(encoding))
    shown = box.ok("Read", path="f")
    assert "⟦not UTF-8: " in shown and set(shown) - set("⟦⟧") <= set(map(chr, range(128)))
    assert "Convert it first" in box.error("Edit", path="f", old_string="x = 1", new_string=text)
    assert "Convert it first" in box.error("Write", path="f", content=shown + "é")
    box.ok("Write", path="f", content=shown.replace("x = 1", "x = 2"))
    assert file.read_bytes() == data.replace(b"x = 1", b"x = 2")
    box.ok("Write", path="f", content=text)
    assert file.read_bytes() == text.encode()


@given(st.lists(st.binary(max_size=4) | st.sampled_from(["é", "⟦not UTF-8: ", "e9⟧"]).map(str.encode)))
@example([codecs.BOM_UTF8, b"\xe9"])
def test_what_is_shown_can_be_logged_and_is_stored_as_it_was(pieces):
    if file := decode(data := b"".join(pieces)):
        assert file.encode(orjson.loads(orjson.dumps(file.text))) == data
