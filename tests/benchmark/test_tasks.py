from pathlib import Path

import pytest

from conjure.interpreters.benchmarks.matching import answer_in, holds, is_equal, mismatch_of
from conjure.interpreters.benchmarks.tasks import Task, read_tasks
from conjure.support.errors import ConfigError


def read(name, text):
    Path(name).write_text(text, "utf-8")
    return read_tasks(Path(name))


def test_every_kind_of_file_gives_the_same_tasks():
    wanted = [Task("Just text"), Task("Add", "3.10", "007")]
    assert read("a.yaml", "tasks:\n  - Just text\n  - {task: Add, expect: 3.10, equals: 007}\n") == wanted
    assert read("a.jsonl", '"Just text"\n\n{"task": "Add", "expect": 3.10, "equals": "007"}\n') == wanted
    assert read("a.csv", "\ufeffTask;Expect;Equals\r\nJust text;;\r\nAdd;3.10;007\r\n;;\r\n") == wanted
    assert read("pasted.yaml", "- task:\xa0Add\n  expect:\xa05\n") == [Task("Add", "5")]


@pytest.mark.parametrize(
    "entry, told",
    [
        ("expects: 1", "line 3.*'expect'"),
        ("expect:", "line 3.*no value"),
        ("equals: null", "line 3.*no value"),
        ("extract: '('", "line 3.*regular expression"),
        ("schema: {type: text}", "line 3.*JSON Schema"),
        ("folder: absent", "line 3.*no folder"),
        ("tests: .", "line 3.*for a command"),
    ],
)
def test_a_mistake_is_named_with_its_line(entry, told):
    with pytest.raises(ConfigError, match=told):
        read("a.yaml", f"- Fine\n- task: Add\n  {entry}\n")


@pytest.mark.parametrize(
    "expected, right, wrong",
    [
        (
            "42",
            ["It is 42.", "42", "$42.00", "(42)", "142 or 42"],
            ["142", "42.5", "42.05", "-42", "\u221242", "1,42"],
        ),
        ("5", ["5%"], [".5", "-$5", "1/5", "5/8", "5²", "5th"]),
        ("1024", ["1,024", "１０２４"], ["11,024", "102⁴"]),
        ("1,024.0", ["1024"], ["1024.5"]),
        ("3.10", ["Python 3.10."], ["3.1", "3.10.2"]),
        ("東京", ["首都は東京です"], ["京都"]),
        ("cafe\u0301", ["A Café."], ["cafés"]),
        ("нет", ["Нет."], ["нетрудно"]),
        ("It's Paris", ["It’s  Paris", {"a": "x\nIt's\nParis"}], ["It's Parisian"]),
    ],
)
def test_expected_words_must_stand_whole(expected, right, wrong):
    assert [result for result in (*right, *wrong) if holds(result, expected)] == right


@pytest.mark.parametrize(
    "expected, right, wrong",
    [
        ("42", ["42", " **42**. ", "42.0", 42], ["42 or 43", "-42", "042", "4,2", ".42", [42], ""]),
        ("1200", ["1,200", "1.2E+3"], ["1.200", "12,00", "120⁰"]),
        ("北京", ["北京。", "“北京”"], ["北京市"]),
        ("[1, 2]", [[1, 2], "[1,2]"], [[2, 1]]),
        ("Paris", ["paris.", '"Paris"'], ["Not Paris", "Paris, Texas"]),
        ("true", [True, "True"], [1, "not true"]),
        ({"a": [1]}, [{"a": [1]}, '```json\n{"a": [1]}\n```'], [{"a": [True]}, {"a": [1], "b": 2}, "a: 1"]),
    ],
)
def test_equality_forgives_only_the_form(expected, right, wrong):
    assert all(is_equal(answer, expected) for answer in right)
    assert not any(is_equal(answer, expected) for answer in wrong)


def test_the_last_match_is_the_answer():
    assert answer_in(Task("?", extract=r"-?\d+"), "3 + 4 = 7, less 9 is \u22122.") == "-2"
    assert answer_in(Task("?", extract=r"Answer: (\w+)"), "Answer: a. No. Answer: b") == "b"
    assert answer_in(Task("?", extract=r"\d"), "None") is None
    assert answer_in(Task("?", extract="(?s).+"), "print('x²…')") == "print('x²…')"


def test_a_schema_checks_text_and_values():
    task = Task("?", schema={"type": "object", "required": ["n"]})
    assert mismatch_of(task, '{"n": 1}') is None and mismatch_of(task, {"n": 1}) is None
    assert "'n'" in mismatch_of(task, "{}")
