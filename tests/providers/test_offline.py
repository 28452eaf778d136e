import json

import jsonschema
import pytest

from conjure.interpreters.models.offline import LABEL
from conjure.kernel.models import ToolSchema
from tests.providers.support import client_of, step

TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["kids"],
}
CHAIN = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
    "required": ["next"],
}
SCHEMAS = [
    {},
    TREE,
    CHAIN,
    {"type": "boolean"},
    {"type": ["integer", "null"], "minimum": 7, "multipleOf": 5},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    {"type": "integer", "exclusiveMaximum": -3},
    {"type": "string", "minLength": 80},
    {"type": "string", "maxLength": 3},
    {"type": "array", "items": {"type": "string"}, "minItems": 3, "uniqueItems": True},
    {"type": "array", "prefixItems": [{"const": 1}, {"enum": ["a"]}], "items": False},
    {"allOf": [{"properties": {"a": {"type": "null"}}}, {"type": "object", "required": ["a", "b"]}]},
]


@pytest.fixture
def offline():
    with client_of({"provider": "offline", "model": "any"}) as client:
        yield client


def test_it_says_what_it_is_and_repeats_itself(offline):
    reply = offline.ask("Plan a trip.")
    assert reply.text.startswith(LABEL) and "Plan a trip." in reply.text
    assert offline.deltas == [reply.text]
    assert offline.ask("Plan a trip.") == reply


@pytest.mark.parametrize("schema", SCHEMAS)
def test_structured_output_fits_its_schema(offline, schema):
    jsonschema.validate(json.loads(offline.ask(output_schema=schema).text), schema)


def test_a_role_votes_when_asked_to_and_otherwise_submits(offline):
    tools = tuple(ToolSchema(name, "", {}) for name in ("Vote", "Submit"))
    (vote,) = offline.ask("[proposal root#1:2 from root#1 to you, root/1]\nA plan.", tools=tools).tool_uses
    assert (vote.name, vote.args["approve"]) == ("Vote", True)
    reply = offline.ask("Plan the staff vote.", tools=tools)
    assert [use.name for use in reply.tool_uses] == ["Submit"]
    assert offline.ask("Plan the staff vote.", step(reply), tools=tools).tool_uses == ()
