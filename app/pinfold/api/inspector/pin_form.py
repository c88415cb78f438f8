"""The form that adds or changes a pin: from a pin to its fields, and back."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError

from pinfold.core.json import load
from pinfold.core.message import Call
from pinfold.core.pin import MAX_PIN_CHARACTERS, Guard, GuardSpec, Pin, PinSpec
from pinfold.protect.effects import covers, meanings
from pinfold.protect.guards import Offer, mismatch, violation

Form = Mapping[str, str]

_PLAIN = ("kind", "text", "name", "project", "user", "conversation", "expires_at", "placement")
_LABELS = {"expires_at": "expiry", "tool": "guard's tool", "allow": "guard's schema"}
_SUBJECTS = ("tool", "command", "path")
_QUOTED_CHARACTERS = 80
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


def replacement(old: PinSpec, new: PinSpec) -> str:
    """The question before a new pin takes the name, and so the place, of an old one."""
    shortened = old.text if len(old.text) <= _QUOTED_CHARACTERS else f"{old.text[:_QUOTED_CHARACTERS]}…"
    settings = {"guard": "guard", "expires_at": "expiry", "placement": "placement", "typed": "hold on calls"}
    changed = [label for name, label in settings.items() if getattr(old, name) not in (None, False, getattr(new, name))]
    also = f", which loses its {' and its '.join(changed)}" if changed else ""
    return f"The name “{old.name}” is taken by “{shortened}”. Saving replaces that pin{also}."


class Trial(NamedTuple):
    tone: Literal["good", "bad", "warning"]
    verdict: str


def try_call(form: Form, offers: Sequence[Offer]) -> Trial:
    """Judges the form's sample call as a turn would. Unless it names a tool, it calls one that clients offered."""
    if not (spec := guard_of(form)):
        raise Invalid("tool", "Name the tool, command or path to guard first.")
    guard, name, sample = spec.compiled(), form.get("sample_tool", "").strip(), form.get("sample_arguments", "").strip()
    tried = ""
    if spec.tool and not name:
        if name := next((tool for offer in offers for tool in offer if covers(guard, meanings(tool))), ""):
            tried = f" Tried with `{name}`, a tool from the log."
        elif problem := mismatch(guard, offers):
            return Trial("warning", f"It would stop nothing in the newest conversations: {problem}.")
        elif any(sign in spec.tool for sign in "*?[,|"):
            raise Invalid("sample_tool", "No client has offered a tool yet, so name the tool for the sample call.")
        else:
            name, tried = spec.tool, " No client has offered a tool yet, so check the name."
    call = Call("", name, sample) if name else Call("", "shell", json.dumps({"command": sample}))

    if found := violation(call, [Pin("", "policy", "registry", "", guard=guard)]):
        return Trial("bad", f"{_OUTCOMES[spec.action]}: {found.cause}.{tried}")
    if not spec.tool:
        return Trial("good", f"Allowed: it does not {'run that command' if spec.command else 'change those files'}.")
    if violation(call, [Pin("", "policy", "registry", "", guard=Guard(spec.tool, "false"))]):
        return Trial("good", f"Allowed: its arguments satisfy the schema.{tried}")
    return Trial("good", "Allowed: this guard does not cover that tool.")
