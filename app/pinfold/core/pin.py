"""Pins: the protected items, as a prompt holds them and as operators write them."""

import json
import re
import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, get_args

from msgspec import Struct
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    StrictBool,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_serializer,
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
_SUBJECTS = ("tool", "command", "path")
Action = Literal["block", "approve", "confirm"]
ACTIONS: tuple[Action, ...] = get_args(Action)
"""The strictest first."""


class Guard(Struct, frozen=True, omit_defaults=True):
    """What a pin checks in the model's calls: a tool, a command or a path."""

    tool: str
    """Names or globs, with `,` or `|` between them. Empty for a command or a path."""
    allow: str
    """A JSON Schema for the tool's arguments, as JSON text."""
    command: str = ""
    path: str = ""
    action: Action = "block"

    @classmethod
    def of(cls, written: Mapping[str, Any]) -> "Guard":
        """From the fields of a `GuardSpec`."""
        tool, command, path = (written.get(name) or "" for name in _SUBJECTS)
        allow = json.dumps(written["allow"] if tool else False)
        return cls(tool, allow, command, path, written.get("action", "block"))

    @property
    def subject(self) -> str:
        return self.tool or self.command or self.path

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
    typed: bool = False
    """For a registry pin, whether it binds as a rule that the user typed does."""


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
_NOT_IN_A_COMMAND = re.compile(r"[|;&<>$`(){}\\^\n‘’“”–—]|,\s|^\S+ \w+,|(?:^|\s|^\S+ ?\w*)\.[*+]|^git \w+:\*")
_NOT_IN_A_PATH = re.compile(r"""[|{}\\\n,]|^[!^$"'‘“]|\$$|(?:^|/)\.\.(?:/|$)|\*\s+\S|\s\*""")


def _tool_fault(tool: str) -> str | None:
    globs = Guard(tool, "").globs
    if globs and not any(map(_NOT_IN_A_GLOB.search, globs)):
        return None
    return (
        f"`{tool[:100]}` would match no tool. Write names or globs with commas between them, such as"
        " `drop_*, send_mail`. Regular expressions do not work here, and limits on arguments go in `allow`"
    )


def _command_fault(command: str) -> str | None:
    try:
        program, *_ = shlex.split(command)
    except ValueError:
        program = ""
    if re.fullmatch(r"[\w./~*?\[\]][\w./*?\[\]+-]*", program) and not _NOT_IN_A_COMMAND.search(command):
        return None
    return (
        f"`{command[:100]}` would match no command. Write one program, with any subcommands, flags or arguments that"
        " must all be there, such as `git push --force`. A word may be a glob. Lists, pipes, variables and regular"
        " expressions do not work here"
    )


def _path_fault(path: str) -> str | None:
    if not _NOT_IN_A_PATH.search(path):
        return None
    return (
        f"`{path[:100]}` would match no file. Write one glob with forward slashes, such as `exports/**`, `*.pem` or"
        " `~/.ssh`. Lists, braces, `..`, variables and regular expressions do not work here"
    )


_FAULTS = {"tool": _tool_fault, "command": _command_fault, "path": _path_fault}


def guard_fault(guard: Guard) -> str | None:
    """Why a stored guard would be refused today, with the mend."""
    return _tool_fault(guard.tool) or schema_fault(json.loads(guard.allow)) if guard.tool else None


class GuardSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tool: Name | None = Field(default=None, description="A tool's name or a glob, or several with commas between them.")
    allow: StrictBool | dict[str, JsonValue] = Field(
        default=False, description="With `tool`, a JSON Schema for its arguments; false forbids it."
    )
    command: Name | None = Field(
        default=None, description="A program, with any subcommands, flags or arguments that must all be there."
    )
    path: Name | None = Field(default=None, description="A glob of files that may be read, but not changed.")
    action: Action = Field(
        default="block", description="`confirm` holds the call for the user's yes, and `approve` for an admin's."
    )

    @model_validator(mode="before")
    @classmethod
    def _has_allow(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        subjects = [name for name in _SUBJECTS if given.get(name) is not None]
        if len(subjects) != 1 and given.keys() <= cls.model_fields.keys():
            several = f", and this has {' and '.join(subjects)}. Make a pin for each" if subjects else ""
            raise ValueError(f"a guard needs one of `command`, `path` and `tool`{several}")
        if subjects and "tool" not in subjects and given.get("allow", False) is not False:
            raise ValueError(f"`allow` goes only with `tool`. A `{subjects[0]}` guard names what is not allowed")
        if "tool" in subjects and given.keys() <= {"tool", "action"} and given.get("action", "block") == "block":
            raise ValueError(f"a guard needs `allow` beside `tool`. Write {_HOW_TO_ALLOW}")
        if not isinstance(allow := given.get("allow", False), bool | dict):
            found = "text in quotes" if isinstance(allow, str) else "neither false nor a schema"
            raise ValueError(f"`allow` is {found}. Write, without quotes, {_HOW_TO_ALLOW}")
        return given

    @field_validator(*_SUBJECTS)
    @classmethod
    def _can_match(cls, subject: str | None, info: ValidationInfo) -> str | None:
        if subject and info.context != STORED and (fault := _FAULTS[str(info.field_name)](subject)):
            raise ValueError(fault)
        return subject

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

    @model_serializer(mode="wrap")
    def _without_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """An unnamed configured pin's id is a digest of its fields, so those that say nothing must leave no trace."""
        used = {"tool": self.tool, "allow": self.tool, "command": self.command, "path": self.path}
        return {name: value for name, value in serialize(self).items() if used.get(name, value != "block")}

    def compiled(self) -> Guard:
        return Guard.of(self.model_dump())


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
    guard: GuardSpec | None = Field(default=None, description="Stops the tool calls that break the pin.")
    name: Name | None = Field(
        default=None, description="Within its scope, the same name makes a new version of the same pin."
    )
    project: Name | None = Field(default=None, description="Applies only to this project. A run's is its root's path.")
    typed: bool = Field(default=False, description="Binds like a rule that the user typed, as after `pinfold keep`.")

    @classmethod
    def stored(cls, data: bytes) -> Self:
        """Reads a version from the registry."""
        return cls.model_validate_json(data, context=STORED)
