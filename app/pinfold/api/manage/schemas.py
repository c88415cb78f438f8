"""The management API's types."""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field, model_validator
from sqlalchemy import Row

from pinfold.core import pin
from pinfold.core.pin import Action, GuardSpec, Kind, Moment, Name, PinSpec, PinText, Placement, Source, guard_fault

T = TypeVar("T")

Limit = Annotated[int, Query(ge=1, le=1000)]
After = Annotated[str | None, Query(max_length=256, description="The id of the last entry of the page before.")]


def moment(microseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)


def _text(stored: bytes | None) -> str | None:
    return stored.decode() if stored else None


class Page(BaseModel, Generic[T]):
    data: list[T]
    has_more: bool


def page(rows: Sequence[Any], limit: int, convert: Callable[[Any], T]) -> Page[T]:
    """A page of results, from a query for one row more than `limit`."""
    return Page(data=[convert(row) for row in rows[:limit]], has_more=len(rows) > limit)


class Fault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class Error(BaseModel):
    error: Fault


class PinChange(BaseModel):
    """A change to a pin. Only the fields that are given change, and null clears an optional one."""

    model_config = ConfigDict(extra="forbid")

    kind: Kind | None = None
    text: PinText | None = None
    user: Name | None = None
    conversation: Name | None = None
    expires_at: Moment | None = None
    placement: Placement | None = None
    guard: GuardSpec | None = None
    name: Name | None = None
    project: Name | None = None


class Guard(BaseModel):
    """A guard as it was written. Fields that it does not use are left out."""

    tool: str | None = Field(default=None, exclude_if=lambda tool: tool is None)
    allow: bool | dict[str, Any] | None = Field(default=None, exclude_if=lambda allow: allow is None)
    command: str | None = Field(default=None, exclude_if=lambda command: command is None)
    path: str | None = Field(default=None, exclude_if=lambda path: path is None)
    action: Action = Field(default="block", exclude_if=lambda action: action == "block")


class PinVersion(BaseModel):
    version: int
    created_at: datetime
    kind: Kind
    text: str
    user: str | None = None
    conversation: str | None = None
    expires_at: datetime | None = None
    placement: Placement | None = Field(default=None, description="For registry pins.")
    guard: Guard | None = None
    name: str | None = None
    project: str | None = None
    typed: bool = Field(default=False, description="It is in the registry, and binds like a rule that a user typed.")
    file: str | None = Field(default=None, description="The instruction file that a client sent it in.")

    @classmethod
    def of(cls, row: Row[Any]) -> "PinVersion":
        return cls(version=row.version, created_at=moment(row.created_at), **json.loads(row.data))


class Pin(PinVersion):
    id: str
    source: Source
    status: Literal["active", "expired", "released", "demoted", "ended"]
    configured: bool = Field(description="It comes from the config file, and can be changed only there.")
    config_file: str | None = Field(description="That file. Only a gateway that reads it sends the pin.")
    guard_fault: str | None = Field(description="Why its guard may not hold, with the mend.")

    @classmethod
    def of(cls, row: Row[Any]) -> "Pin":
        version = PinVersion.of(row)
        expired = row.status == "active" and version.expires_at and version.expires_at <= datetime.now(UTC)
        status: Any = "expired" if expired else row.status
        owner = {"configured": bool(row.file_key), "config_file": row.file}
        fault = guard_fault(pin.Guard.of(version.guard.model_dump())) if version.guard else None
        return cls(id=row.id, source=row.source, status=status, guard_fault=fault, **owner, **dict(version))


class PinWithVersions(Pin):
    versions: list[PinVersion]


class SavedPin(Pin):
    warning: str | None = Field(description="Set if the pin takes much of the window, or does not fit it.")


class CallToCheck(BaseModel):
    """Either `command`, or `tool` with its `arguments`."""

    model_config = ConfigDict(extra="forbid")

    command: str | None = Field(default=None, description="A shell's command line.")
    tool: Name | None = None
    arguments: dict[str, Any] | str = Field(default={}, description="An object, or its JSON text.")
    project: Name | None = None
    user: Name | None = None
    conversation: Name | None = None
    folder: str = Field(default="", max_length=4096, description="Where the agent works.")
    pins: list[PinSpec] = Field(default=[], max_length=1000, description="Unsaved pins to check against as well.")
    rules: list[PinText] = Field(default=[], max_length=20, description="Sentences to read as if a user typed them.")

    @model_validator(mode="after")
    def _is_one_call(self) -> Self:
        if (self.command is None) == (self.tool is None):
            raise ValueError("give either `command`, or `tool` with its `arguments`")
        return self


class Verdict(BaseModel):
    verdict: Literal["allow"] | Action
    reason: str
    certain: bool = Field(default=True, description="False if the call cannot be read, and might break the guard.")
    pin: str | None = Field(default=None, description="The id of the saved pin that decides.")
    text: str | None = Field(default=None, description="The text of the pin or rule that decides.")


class PinSize(BaseModel):
    tokens: int = Field(description="An estimate, in the served model's tokens.")
    together: int = Field(description="With the other registry pins of the same prompts, and their heading.")
    window: int | None = Field(description="The smallest in recent use, or the profile's budget; null if unknown.")
    fits: bool | None
    warning: str | None


class Conversation(BaseModel):
    id: str = Field(description="Once it is erased, a digest that stands for the id.")
    user: str | None
    project: str | None
    created_at: datetime
    updated_at: datetime
    erased: bool
    turns: int
    tokens_received: int
    tokens_sent: int

    @classmethod
    def of(cls, row: Row[Any]) -> "Conversation":
        return cls(
            id=_text(row.name) or row.key,
            user=_text(row.user),
            project=_text(row.project),
            created_at=moment(row.created_at),
            updated_at=moment(row.updated_at or row.created_at),
            erased=row.vault is None,
            turns=row.turns,
            tokens_received=row.tokens_received or 0,
            tokens_sent=row.tokens_sent or 0,
        )


class Turn(BaseModel):
    id: str
    conversation: str
    parent: str | None
    created_at: datetime
    status: Literal["open", "completed", "failed", "cancelled"]
    erased: bool
    wire: str
    client: str | None = Field(description="The coding agent that sent it, if it is one that pinfold knows.")
    purpose: str | None = Field(
        description="`subagent`, `summary` or `aside`, such as for a title. Null on the main thread."
    )
    profile: str
    model: str | None
    messages: int
    rounds: int
    side_calls: int
    window: int | None
    tokens_received: int
    tokens_sent: int | None = Field(description="In the last round.")
    tokens_cached: int | None = Field(description="In the last round; null if the backend does not say.")
    cost_prompt: int = Field(description="Prompt tokens over all rounds and side calls.")
    cost_completion: int
    cost: float | None = Field(description="For all those calls. Null if the model had no price when the turn ran.")
    cost_unedited: float | None = Field(description="The estimate for the client's own history, with its own cache.")
    duration_ms: int | None

    @classmethod
    def of(cls, row: Row[Any]) -> "Turn":
        own = {"conversation": _text(row.name) or row.conversation, "created_at": moment(row.created_at)}
        own |= {"cost": row.bill, "cost_unedited": row.bill_unedited}
        return cls(**{**row._asdict(), **own, "erased": row.vault is None, "model": _text(row.model)})


class Event(BaseModel):
    id: int
    type: str
    created_at: datetime
    conversation: str | None
    turn: str | None
    actor: str
    reason: str
    refs: list[str]
    tokens_before: int | None
    tokens_after: int | None
    data: dict[str, Any]
    previous: str = Field(description="The digest of the event before it in its turn's ancestry.")
    digest: str

    @classmethod
    def of(cls, row: Row[Any]) -> "Event":
        own = {"conversation": _text(row.name) or row.conversation, "created_at": moment(row.created_at)}
        return cls(**{**row._asdict(), **own, "previous": row.previous.hex(), "digest": row.digest.hex()})


class Line(BaseModel):
    number: int
    text: str


class Hit(BaseModel):
    id: str = Field(description="Its place in the results, for `after`.")
    ref: str
    turn: str = Field(description="The turn in which the message first appeared.")
    role: str
    lines: list[Line]


class Original(BaseModel):
    ref: str
    turn: str
    role: str
    text: str = Field(description="The lines that the ref names, of the message's text, calls and reasoning.")
    message: dict[str, Any]


class ActivePin(BaseModel):
    id: str
    source: Source
    kind: Kind
    text: str
    version: int
    ref: str | None


class PlannedEdit(BaseModel):
    type: str
    actor: str
    reason: str
    refs: list[str]
    tokens_before: int | None
    tokens_after: int | None


class Tokens(BaseModel):
    received: int
    sent: int
    limit: int | None
    window: int | None


class Compiled(BaseModel):
    messages: list[dict[str, Any]]
    pins: list[ActivePin]
    edits: list[PlannedEdit]
    tokens: Tokens


class ErasedUser(BaseModel):
    conversations: int
