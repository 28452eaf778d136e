"""Tables as spreadsheets save them, and results as spreadsheets open them."""

import csv
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conjure import ConfigError
from conjure.support.tables import MAX_ITEM_CHARS, Table, result_lines

ROWS = [{"id": "1", "text": "Zoë, of; all"}, {"id": "2", "text": 'two\n"lines"'}]
COMMAS = 'id,text\n1,"Zoë, of; all"\n2,"two\n""lines"""\n'
SEMICOLONS = 'id;text\n1;"Zoë, of; all"\n2;"two\n""lines"""\n'
TABS = 'id\ttext\n1\tZoë, of; all\n2\t"two\n""lines"""\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(data, name="t.csv"):
    return list(Table(io.BytesIO(data if isinstance(data, bytes) else data.encode()), name))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.csv", COMMAS),
        ("T.CSV", COMMAS.replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.csv", COMMAS.replace("\n", "\r")),
        ("t.csv", SEMICOLONS),
        ("t.csv", "sep=;\n" + SEMICOLONS),
        ("t.csv", TABS.encode("utf-16")),
        ("t.tsv", TABS),
        ("t.csv", "\n" + COMMAS + ",\n\n , \n"),
        ("t.csv", ' id ,text,,\n1,"Zoë, of; all",,\n2,"two\n""lines""",,'),
        ("t.csv", 'id, text\n1, "Zoë, of; all"\n2, "two\n""lines"""\n'),
        ("t.jsonl", (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.json", json.dumps(ROWS, indent=2).encode("utf-16")),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(name, data):
    assert read(data, name) == ROWS


def test_less_usual_tables():
    assert read("name;price, net\na;1,5\n") == [{"name": "a", "price, net": "1,5"}]
    assert read(",a\n0,x\n") == [{"column 1": "0", "a": "x"}]
    assert read('text\none; two\n"a, b"\nthree\n') == [{"text": t} for t in ("one; two", "a, b", "three")]
    assert read("a\n" + "x" * 500_000) == [{"a": "x" * 500_000}]
    assert read('[1, "a", null, [2]]', "t.json") == [1, "a", None, [2]]
    assert read("") == read("a,b\n") == read(" [ ] ", "t.json") == []


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("t.csv", 'a,b\n1,"x\ny"\n1,2,3\n', "t.csv, line 4: this row has 3 cells, but line 1 names 2"),
        ("t.csv", "a,b\n1\n", "line 2: this row has 1 cell,"),
        ("t.csv", "a,b,a\n", "line 1: 2 columns are named 'a'"),
        ("t.csv", "a,,c\n", "column 2 has no name"),
        ("t.csv", "Sales\nid;text\n1;x\n", "remove any title"),
        ("t.csv", "Sales,,\nid,text,n\n1,x,2\n", "remove any title"),
        ("t.csv", 'a,b\n1,2\n3,"open\n4,5\n', "line 3: a cell opens with a quote"),
        ("t.csv", "a\nx\nZoë\n".encode("cp1252"), "line 3: this is not UTF-8"),
        ("t.csv", "a\nxy\n".encode("utf-16")[:-1], "damaged or cut short"),
        ("t.csv", "name\nx\0y\n", "line 2: it holds a NUL"),
        ("t.csv", b"PK\x03\x04...", "is a workbook"),
        ("t.xlsx", b"PK\x03\x04...", "Use CSV UTF-8"),
        ("t.txt", "a", "must end in .csv"),
        ("t.jsonl", '{"a": 1}\n{"a": \n', "line 2: this is not valid JSON"),
        ("t.jsonl", '{"a": 1, "a": 2}', "the key 'a' is repeated"),
        ("t.jsonl", '{"a": NaN}', "NaN is no number"),
        ("t.jsonl", '"\\ud800"', "half of a character"),
        ("t.jsonl", "1 2", "follows the item"),
        ("t.json", LINES, "name it .jsonl"),
        ("t.json", "[1]\n[2]", "line 2: more follows"),
        ("t.json", "[1,\n2,\n", "may have been cut short"),
        ("t.json", "[1\n2]", "line 2: a comma is missing"),
        ("t.json", '[1,\n{"a":\n x}]', "line 3: this is not valid JSON"),
    ],
)
def test_damage_is_named(name, data, said):
    with pytest.raises(ConfigError, match=said):
        read(data, name)


def test_an_oversized_item_is_refused():
    long = "x" * MAX_ITEM_CHARS
    tables = [("t.csv", f"a\n{long}x"), ("t.csv", 'a\n"' + "x\n" * MAX_ITEM_CHARS), ("t.jsonl", f'"{long}"')]
    for name, data in [*tables, ("t.json", f'["{long}"]'), ("t.json", f'["{long * 4}"]')]:
        with pytest.raises(ConfigError, match="over 1,000,000 characters"):
            read(data, name)
    with pytest.raises(ConfigError, match="nested too deeply"):
        read("[" * 100_000, "t.json")


@pytest.mark.slow
def test_an_array_on_one_line_is_streamed_and_the_stream_stays_open():
    stream = io.BytesIO(json.dumps([[n, "x" * 9_999] for n in range(3000)]).encode())
    tracemalloc.start()
    try:
        assert [item[0] for item in Table(stream, "t.json")] == list(range(3000))
        assert tracemalloc.get_traced_memory()[1] < len(stream.getvalue()) / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "delimiter"), [("r.csv", ","), ("r.tsv", "\t")])
def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(name, delimiter):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\n=1", "- a point"]
    others = [-3, 2.5, "-12.5", "a;=1", True, None, {"a": [1]}]
    text = "".join(result_lines(({"=h": value} for value in formulas + others), name, ["=h"]))
    assert text.startswith("\ufeff") and '"a;=1"' in text
    cells = [row[0] for row in csv.reader(io.StringIO(text[1:], newline=""), delimiter=delimiter)]
    assert cells == [
        "'=h",
        *(f"'{one}" for one in formulas),
        "-3",
        "2.5",
        "-12.5",
        "a;=1",
        "true",
        "",
        '{"a": [1]}',
    ]


@settings(max_examples=40, deadline=None)
@given(st.lists(st.text('a,;"\n\t|é ', max_size=6).map("x{}".format), max_size=25))
def test_results_read_back_as_they_were(texts):
    for columns in (["a"], ["a", "b, c"]):
        rows = [dict.fromkeys(columns, text) for text in texts]
        for name in ("r.csv", "r.tsv", "r.json", "r.jsonl"):
            assert read("".join(result_lines(rows, name, columns)), name) == rows
