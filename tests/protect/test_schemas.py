"""A guard's schema means what jsonschema says it means, and no argument can make its check run on."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from pinfold.core.message import Call
from pinfold.core.pin import Guard, Pin
from pinfold.protect import schemas
from pinfold.protect.guards import violation

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
BACKTRACKING = "^(a|aa)+$"
ALMOST = "a" * 80 + "!"
PATTERNS = [r"^a+$", r"(?i)^AB", r"(?<!a)b", r"^(\w)\1", r"\d$", r"^\s*$", r"(?P<x>é)|\bb"]

words = st.text("abAé1٣ \n", max_size=4)
values = st.recursive(
    words | st.sampled_from([1, 1.0, 1.5, True, None]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def schemas_with_patterns(draw):
    pattern = st.sampled_from(PATTERNS)
    leaf = {"pattern": draw(pattern), "uniqueItems": True}
    rest = draw(st.sampled_from(["additionalProperties", "unevaluatedProperties"]))
    return {"properties": {"a": {"not": leaf}}, "patternProperties": {draw(pattern): leaf}, rest: draw(st.booleans())}


def cause(schema, arguments):
    pin = Pin("pin_1", "suppression", "Keep to the schema.", "registry", guard=Guard("*", json.dumps(schema)))
    found = violation(Call("call_1", "write", json.dumps(arguments)), [pin])
    return found and found.cause


@given(schemas_with_patterns(), st.dictionaries(words, values, max_size=3))
def test_the_verdict_is_that_of_jsonschema(schema, arguments):
    assert (cause(schema, arguments) is None) == validator_for(schema, Draft202012Validator)(schema).is_valid(arguments)


def test_an_everyday_pattern_still_decides_on_a_long_argument():
    schema = {"properties": {"text": {"not": {"pattern": ".*password.*"}}}}
    assert cause(schema, {"text": "var a=b(c,d);" * 50_000}) is None
    assert "at $.text" in cause(schema, {"text": "var a=b(c,d);" * 50_000 + "password"})


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {"a": 1}


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"a": {"not": {"pattern": BACKTRACKING}}}}, {"a": ALMOST}),
        ({"patternProperties": {BACKTRACKING: False}}, {ALMOST: 1}),
        ({"additionalProperties": True, "patternProperties": {BACKTRACKING: False}}, {ALMOST: 1}),
        ({"unevaluatedProperties": True, "allOf": [{"patternProperties": {BACKTRACKING: False}}]}, {ALMOST: 1}),
        ({"$schema": DRAFT_7, "pattern": BACKTRACKING, "properties": {"a": {"$ref": "#"}}}, {"a": ALMOST}),
        ({"allOf": [{"properties": {"a": {"$ref": "#"}}}] * 2}, nested(40)),
    ],
)
def test_a_check_that_runs_out_of_time_blocks_the_call(schema, arguments, monkeypatch):
    monkeypatch.setattr(schemas, "TIME_LIMIT_SECONDS", 0.05)
    assert "too long to check" in cause(schema, arguments)
