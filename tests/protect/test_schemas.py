"""A guard's schema holds as written or is refused, and no argument can make its check run on."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import ValidationError

from pinfold.core.guard_schema import tightened
from pinfold.core.message import Call
from pinfold.core.pin import Guard, GuardSpec, Pin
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
def test_the_verdict_is_that_of_jsonschema_on_the_schema_and_its_tightened_form(schema, arguments):
    expected = all(Draft202012Validator(each).is_valid(arguments) for each in (schema, tightened(schema)))
    assert (cause(schema, arguments) is None) == expected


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


def limit(**keywords):
    return {"properties": {"a": keywords}}


@pytest.mark.parametrize(
    ("schema", "allowed", "blocked"),
    [
        (limit(maximum=200), [{"a": 200}], [{"a": "5000"}, {"a": [5000]}, {"a": None}, {}, {"A": 5000}]),
        (limit(maximum=200) | {"required": []}, [{}, {"a": None}, {"a": 1}], [{"a": "5000"}, {"a": 201}]),
        (limit(pattern="^x$"), [{"a": "x"}], [{"a": ["y"]}, {"a": 3}, {}]),
        (limit(items={"pattern": "^x$"}), [{"a": ["x"]}], [{"a": "y"}, {"a": [["y"]]}]),
        (limit(**limit(maximum=2)), [{"a": {"a": 2}}], [{"a": '{"a": 9}'}, {"a": {}}, {}]),
        (limit(**{"not": {"pattern": "drop"}}), [{"a": "select"}], [{"a": ["drop"]}, {}]),
        ({"properties": {"bcc": False, "cc": {"maxItems": 0}}}, [{}, {"cc": []}], [{"bcc": "x"}, {"cc": "x"}]),
        ({"anyOf": [limit(maximum=2), {"required": ["approver"]}]}, [{"a": 2}, {"approver": "x"}], [{"a": "9"}, {}]),
        ({"$defs": {"x": {"maximum": 2}}} | limit(**{"$ref": "#/$defs/x"}), [{"a": 2}], [{"a": "9"}]),
        ({"$defs": {"x": {"pattern": "x"}}} | limit(**{"not": {"$ref": "#/$defs/x"}}), [{"a": "y"}], [{"a": ["x"]}]),
        ({"not": limit(type="number", minimum=200)}, [{"a": 2}], [{"a": 5000}, {"a": "5000"}, {}]),
        ({"if": limit(type="number", minimum=200), "then": False}, [{"a": 2}], [{"a": 5000}, {"a": "5000"}]),
        (limit(format="email"), [{"a": "a.b+c@example.com"}], [{"a": "all staff"}, {"a": "a@b.org, c@d.org"}]),
        (limit(format="date"), [{"a": "2024-02-29"}], [{"a": "2023-02-29"}, {"a": 20240229}]),
        (limit(format="date-time"), [{"a": "2024-02-29T10:00:00Z"}], [{"a": "tomorrow"}]),
        (limit(format="uri"), [{"a": "https://example.com/a?b"}], [{"a": "example com"}]),
        (limit(format="ipv4"), [{"a": "192.0.2.1"}], [{"a": "192.0.2.300"}]),
        (limit(pattern="^(?!.*drop)"), [{"a": "select"}], [{"a": "a drop"}]),
    ],
)
def test_a_limit_holds_whatever_the_call_puts_in_its_place(schema, allowed, blocked):
    GuardSpec(tool="write", allow=schema)
    assert [cause(schema, arguments) for arguments in allowed] == [None] * len(allowed)
    assert all(cause(schema, arguments) for arguments in blocked)


@pytest.mark.parametrize(
    ("guard", "mend"),
    [
        ({"allow": limit(max=200)}, "at properties.a, `max` is no keyword.*Write `maximum`"),
        ({"allow": limit(maxlength=2)}, "Write `maxLength`"),
        ({"allow": {"amount": {"maximum": 200}}}, "write properties.amount"),
        ({"allow": {"maximum": 200}}, "properties.NAME.maximum"),
        ({"allow": {"not": {"pattern": "drop"}}}, "properties.NAME.pattern"),
        *(({"allow": allow}, "allows every call") for allow in (True, {}, {"type": "object"}, limit(description="x"))),
        ({"allow": {"anyOf": [limit(maximum=2), {}]}}, "allows every call"),
        ({"allow": limit(type="string", maximum=200)}, "`maximum` limits only the type number"),
        ({"allow": limit(type=["number", "string"], maximum=200)}, "any string would pass"),
        ({"allow": limit(format="phone")}, "Write a `pattern`"),
        ({"allow": limit(**{"not": {"pattern": "\bdrop\b"}})}, "backspace"),
        ({"allow": limit(**{"not": {"pattern": r"\\bdrop\\b"}})}, "real backslash"),
        ({"allow": limit(**{"not": {"pattern": "/drop/i"}})}, "slashes"),
        ({"allow": limit(pattern="[a-z]*")}, r"between \^ and \$"),
        ({"allow": {"then": limit(maximum=2)}}, "without `if`"),
        ({"allow": {"if": limit(maximum=2)}}, "without `then`"),
        ({"allow": {"$schema": DRAFT_7} | limit(**{"$ref": "#", "maximum": 2})}, "beside `.ref`"),
        ({"allow": {"$schema": DRAFT_7, "dependentRequired": {"a": ["b"]}}}, "no keyword"),
        ({"allow": "false"}, "without quotes, allow = false"),
        ({}, "needs `allow`.*allow = false"),
        *(
            ({"tool": tool, "allow": False}, "with commas")
            for tool in ("a b", "^drop", "drop_.*", "{a,b}", "Bash(rm*)")
        ),
    ],
)
def test_a_guard_that_would_not_hold_is_refused_with_the_mend(guard, mend):
    with pytest.raises(ValidationError, match=mend):
        GuardSpec.model_validate({"tool": "write", **guard})
