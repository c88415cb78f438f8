"""The form that adds or changes a pin: from a pin to its fields, and back."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic import ValidationError

from pinfold.core.json import load
from pinfold.core.message import Call
from pinfold.core.pin import MAX_PIN_CHARACTERS, Guard, GuardSpec, Pin, PinSpec
from pinfold.protect.guards import violation

Form = Mapping[str, str]

_PLAIN = ("kind", "text", "name", "project", "user", "conversation", "expires_at", "placement")
_LABELS = {"expires_at": "expiry", "tool": "guard's tool", "allow": "guard's schema"}
_SUBJECTS = ("tool", "command", "path")
_OUTCOMES = {"block": "Blocked", "confirm": "Held for the user's yes", "approve": "Held for an admin"}


class Invalid(Exception):
    """What is wrong with a form, for the person who filled it in."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field, self.message = field, message


def fields_of(spec: PinSpec) -> dict[str, str]:
    fields = {name: value for name in _PLAIN if isinstance(value := getattr(spec, name), str)}
    if spec.expires_at:
        fields["expires_at"] = f"{spec.expires_at:%Y-%m-%dT%H:%M}"
    if spec.guard:
        fields |= {name: value for name in _SUBJECTS if (value := getattr(spec.guard, name))}
        fields["on_breach"] = spec.guard.action  # a field called `action` would hide the form's own from scripts
    if spec.guard and spec.guard.allow is not False:
        fields |= {"guard": "schema", "allow": json.dumps(spec.guard.allow, indent=2, ensure_ascii=False)}
    return fields


def spec_of(form: Form, current: PinSpec | None = None) -> PinSpec:
    """A field that was left as it was keeps the `current` value, which a form cannot always hold exactly."""
    values: dict[str, Any] = {"text": "", "kind": "policy", "typed": bool(current and current.typed)}
    values |= {name: value for name in _PLAIN if (value := form.get(name, "").strip())}
    shown = fields_of(current) if current else {}
    unchanged = {name for name in _PLAIN if name in shown and form.get(name) == _as_a_form_returns(shown[name])}
    values |= {name: getattr(current, name) for name in unchanged}
    if len(values["text"]) > MAX_PIN_CHARACTERS:
        cause = f"The text has {len(values['text']):,} characters, and a pin may have {MAX_PIN_CHARACTERS:,}."
        raise Invalid("text", cause)
    try:
        spec = PinSpec.model_validate({**values, "guard": guard_of(form)})
    except ValidationError as error:
        raise _invalid(error) from None
    if spec.expires_at and spec.expires_at <= datetime.now(UTC):
        raise Invalid("expires_at", f"The expiry has passed. It is now {datetime.now(UTC):%Y-%m-%d %H:%M} UTC.")
    return spec


def _as_a_form_returns(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "\ufffd")


def guard_of(form: Form) -> GuardSpec | None:
    subjects = {name: value for name in _SUBJECTS if (value := form.get(name, "").strip())}
    schema, action = form.get("allow", "").strip(), form.get("on_breach", "block")
    by_schema = form.get("guard") == "schema" and not subjects.keys() & {"command", "path"}
    if len(subjects) > 1:
        raise Invalid([*subjects][-1], f"The guard has a {' and a '.join(subjects)}. Make a pin for each.")
    if not subjects:
        if by_schema and schema:
            raise Invalid("tool", "The guard has a schema but no tool. Name the tool, or clear the schema.")
        if action != "block":
            raise Invalid("command", "The guard has nothing to wait on. Name a command, a path or a tool.")
        return None
    try:
        allow = load(schema.encode()) if by_schema else False
        return GuardSpec.model_validate({**subjects, "allow": allow, "action": action})
    except ValidationError as error:
        raise _invalid(error) from None
    except ValueError as error:
        raise Invalid("allow", f"The guard's schema is not valid JSON: {error}.") from None


def _invalid(error: ValidationError) -> Invalid:
    fault = error.errors()[-1]  # of a union's faults, the last is for a schema and the first for true or false
    field = str(fault["loc"][0])
    return Invalid(field, f"The {_LABELS.get(field, field)} is invalid: {fault['msg'].removeprefix('Value error, ')}.")


class Trial(NamedTuple):
    blocked: bool
    verdict: str


def try_call(form: Form) -> Trial:
    """Judges the form's sample call as a turn would."""
    if not (guard := guard_of(form)):
        raise Invalid("tool", "Name the tool, command or path to guard first.")
    name, sample = form.get("sample_tool", "").strip() or guard.tool, form.get("sample_arguments", "").strip()
    call = Call("", name, sample) if name else Call("", "shell", json.dumps({"command": sample}))

    def cause(tried: Guard) -> str | None:
        found = violation(call, [Pin("", "policy", "registry", "", guard=tried)])
        return found.cause if found else None

    if reason := cause(guard.compiled()):
        return Trial(True, f"{_OUTCOMES[guard.action]}: {reason}.")
    if not guard.tool:
        return Trial(False, f"Allowed: it does not {'run that command' if guard.command else 'change those files'}.")
    if cause(Guard(guard.tool, "false")):
        return Trial(False, "Allowed: its arguments satisfy the schema.")
    return Trial(False, "Allowed: this guard does not cover that tool.")
