"""Pins: the protected items, as a prompt holds them and as operators write them."""

import json
import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, get_args

from msgspec import Struct
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pinfold.core.guard_schema import schema_fault

# ----------------------------------------------------------------------------------------------------------------------
# Protected items.

Kind = Literal["authority", "policy", "state", "suppression", "commitment", "incident"]
Source = Literal["registry", "marked", "detected"]
Placement = Literal["system", "tail", "project"]
"""`project` is before the first message and in the user role, with no more authority than an instruction file."""
KINDS: tuple[Kind, ...] = get_args(Kind)
PLACEMENTS: tuple[Placement, ...] = get_args(Placement)


class Guard(Struct, frozen=True):
    tool: str
    """Names or globs, with `,` or `|` between them."""
    allow: str
    """A JSON Schema, as JSON text."""

    @property
    def globs(self) -> list[str]:
        return [glob for part in self.tool.replace("|", ",").split(",") if (glob := part.strip())]


class Pin(Struct, frozen=True, omit_defaults=True):
    id: str
    kind: Kind
    source: Source
    text: str
    version: int = 1
    placement: Placement = "system"
    guard: Guard | None = None
    number: int | None = None
    """For a marked or detected pin, the message that it came from."""
    role: str = "user"
    """That message's role."""
    capped: bool = False
    """Found in a message's text, so it counts against its source's share of the budget."""
    file: str = ""
    """For an instruction file, its path. Files keep no order among rules, since a client may resend one anywhere."""


# ----------------------------------------------------------------------------------------------------------------------
# A registry pin as operators write it, in the config file and over REST.

MAX_PIN_CHARACTERS = 100_000
MAX_NAME_CHARACTERS = 256

# Stripped, as the ids in a request are, or the pin would never apply.
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_CHARACTERS)]


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("a pin needs some text")
    return text


def _in_utc(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise ValueError("the year must be from 1970 to 9998")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


PinText = Annotated[str, Field(max_length=MAX_PIN_CHARACTERS), AfterValidator(_not_blank)]
Moment = Annotated[datetime, AfterValidator(_in_utc)]


STORED = {"stored": True}
"""The validation context for a pin that is already in the registry, whose guard must load even if it is unsound."""

_HOW_TO_ALLOW = "allow = false to forbid the tool, or a schema such as allow.properties.amount.maximum = 200"
_NOT_IN_A_GLOB = re.compile(r"[^\w.:/@*?\[\]!-]|^[.!]|[_-]\.\*")


def _tool_fault(tool: str) -> str | None:
    globs = Guard(tool, "").globs
    if globs and not any(map(_NOT_IN_A_GLOB.search, globs)):
        return None
    return (
        f"`{tool[:100]}` would match no tool. Write names or globs with commas between them, such as"
        " `drop_*, send_mail`. Regular expressions do not work here, and limits on arguments go in `allow`"
    )


def guard_fault(tool: str, allow: Any) -> str | None:
    """Why a stored guard would be refused today, with the mend."""
    return _tool_fault(tool) or schema_fault(allow)


class GuardSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tool: Name = Field(description="A tool's name or a glob, or several with commas between them.")
    allow: StrictBool | dict[str, JsonValue] = Field(description="A JSON Schema for its arguments; false forbids it.")

    @model_validator(mode="before")
    @classmethod
    def _has_allow(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.keys() == {"tool"}:
            raise ValueError(f"a guard needs `allow` beside `tool`. Write {_HOW_TO_ALLOW}")
        if not isinstance(allow := given.get("allow", False), bool | dict):
            found = "text in quotes" if isinstance(allow, str) else "neither false nor a schema"
            raise ValueError(f"`allow` is {found}. Write, without quotes, {_HOW_TO_ALLOW}")
        return given

    @field_validator("tool")
    @classmethod
    def _can_match(cls, tool: str, info: ValidationInfo) -> str:
        if info.context != STORED and (fault := _tool_fault(tool)):
            raise ValueError(fault)
        return tool

    @field_validator("allow")
    @classmethod
    def _is_schema(cls, allow: Any, info: ValidationInfo) -> Any:
        if info.context == STORED:
            return allow
        from jsonschema import Draft202012Validator, SchemaError  # slow to import, and most gateways have no guard
        from jsonschema.validators import validator_for

        try:
            text = json.dumps(allow, allow_nan=False, ensure_ascii=False).encode()
            if len(text) > MAX_PIN_CHARACTERS:
                raise ValueError(f"the schema is longer than {MAX_PIN_CHARACTERS} bytes")
            if isinstance(allow, dict) and not isinstance(allow.get("$schema", ""), str):
                raise ValueError("its `$schema` must be a string")
            validator_for(allow, Draft202012Validator).check_schema(allow)
            if fault := schema_fault(allow):
                raise ValueError(fault)
        except SchemaError as error:
            raise ValueError(f"it is not a JSON Schema: {error.message}") from None
        except (RecursionError, OverflowError):
            raise ValueError("the schema is too complex") from None
        return allow

    def compiled(self) -> Guard:
        return Guard(self.tool, json.dumps(self.allow))


class PinSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: Kind = Field(description="Labels and orders the pin. All kinds are protected alike.")
    text: PinText = Field(description="What every prompt must hold.")
    user: Name | None = Field(default=None, description="Applies only to this user.")
    conversation: Name | None = Field(default=None, description="Applies only to this conversation.")
    expires_at: Moment | None = Field(default=None, description="Without a time zone, UTC.")
    placement: Placement = Field(
        default="system",
        description="`tail` puts it last, so that a change costs no cache miss. `project` puts it in the user role.",
    )
    guard: GuardSpec | None = Field(default=None, description="Blocks the tool calls that break the pin.")
    name: Name | None = Field(
        default=None, description="Within its scope, the same name makes a new version of the same pin."
    )
    project: Name | None = Field(default=None, description="Applies only to this project. A run's is its root's path.")

    @classmethod
    def stored(cls, data: bytes) -> Self:
        """Reads a version from the registry."""
        return cls.model_validate_json(data, context=STORED)
