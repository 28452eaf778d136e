"""One rule for every tool's arguments, and values that pass exactly or not at all."""

import asyncio
import json
from pathlib import Path

import pytest
from pydantic import BaseModel

from conjure import RefusedError
from conjure.effects.arguments import checked_args
from conjure.interpreters.tools.base import ToolError
from conjure.interpreters.tools.functions import FunctionToolkit


class Line(BaseModel):
    tags: list[str]
    note: str = ""


def order(
    lines: list[Line], extra: dict | None = None, label: str | list = "", count: int = 1, anything=None
):
    """Takes an order."""


def toolkit(function):
    return FunctionToolkit("kit", [function], (), Path())


def checked(**args):
    (schema,) = asyncio.run(toolkit(order).listing()).tools
    return checked_args({"lines": [], **args}, schema.parameters, "order", closed=False)


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("lines", '[{"tags": ["a"]}]', [{"tags": ["a"]}]),
        ("lines", json.dumps([{"tags": '["a"]', "note": "[1]"}]), [{"tags": ["a"], "note": "[1]"}]),
        ("extra", '{"a": "[1]"}', {"a": "[1]"}),
        ("count", "3", 3),
        ("count", 2**63 - 1, 2**63 - 1),
        ("label", "[1]", "[1]"),
        ("anything", '{"a": 1}', '{"a": 1}'),
    ],
)
def test_json_sent_as_text_is_decoded_only_where_text_will_not_do(name, given, meant):
    assert checked(**{name: given})[name] == meant


def test_null_stands_for_an_argument_left_out():
    assert checked(count=None, extra=None) == {"lines": [], "extra": None}


@pytest.mark.parametrize(
    ("args", "why"),
    [
        ({"lines": "see [1]"}, "not of type 'array'"),
        ({"count": "1" + "0" * 30}, "past 64 bits"),
        ({"extra": '{"a": 1, "a": 2}'}, "two values"),
        ({"extra": '{"a": 0.12345678901234567890123}'}, "cannot be held exactly"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(args, why):
    with pytest.raises(RefusedError, match=why):
        checked(**args)


def result_of(value):
    def give():
        """Gives."""
        return value

    return asyncio.run(toolkit(give).call("kit__give", {})).text


def test_a_result_is_whole_or_an_error():
    class Array:
        def __str__(self):
            return "[0 1 ... 9]"

        def tolist(self):
            return list(range(10))

    assert json.loads(result_of({"n": 10**30, "all": Array()})) == {"n": 10**30, "all": list(range(10))}
    with pytest.raises(ToolError, match="give ran, but .*no JSON form"):
        result_of([object()])
