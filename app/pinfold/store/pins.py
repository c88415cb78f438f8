"""Pins of every source, with their versions."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, and_, bindparam, func, insert, literal, or_, select, update

from pinfold.core.events import Event
from pinfold.core.pin import KINDS, Guard, Pin, Source
from pinfold.core.registry import PinSpec
from pinfold.store import events, ids
from pinfold.store.conversations import Vault, find_vault
from pinfold.store.database import Database, insert_new
from pinfold.store.statement import Statement
from pinfold.store.tables import conversations, installation, pin_versions, pins, turns

MAX_PINS_PER_SCOPE = 1000
_RECENT_TURNS = 200

_CURRENT = select(pins, pin_versions.c.data).join(
    pin_versions, and_(pin_versions.c.pin == pins.c.id, pin_versions.c.version == pins.c.version)
)
_UNEXPIRED = or_(pins.c.expires_at.is_(None), pins.c.expires_at > bindparam("now"))
_IN_FORCE = Statement(
    _CURRENT.where(
        pins.c.tenant == bindparam("tenant"),
        pins.c.scope.in_([literal(""), bindparam("user_key"), bindparam("conversation")]),
        or_(pins.c.user_key.is_(None), pins.c.user_key == bindparam("user_key")),
        or_(
            and_(pins.c.source == "registry", pins.c.status == "active", _UNEXPIRED),
            and_(pins.c.source != "registry", pins.c.status == "released"),
        ),
    )
)


class TooManyPins(Exception):
    pass


class InForce(NamedTuple):
    registry: tuple[Pin, ...]
    released: frozenset[str]
    """The ids of marked and detected pins that an operator has released."""
    read_at: int
    owned: bool
    """Whether the conversation had a user by then, whose pins apply."""


def as_pin(row: Row[Any]) -> Pin:
    spec = json.loads(row.data)
    guard = spec.get("guard") and Guard(spec["guard"]["tool"], json.dumps(spec["guard"]["allow"]))
    return Pin(row.id, spec["kind"], row.source, spec["text"], row.version, spec.get("placement", "system"), guard)


def in_force(connection: Connection, tenant: str, user_key: str | None, conversation: str | None) -> InForce:
    """Read for every request, so that a change holds at once on every replica."""
    now = ids.now()
    values = {"tenant": tenant, "user_key": user_key, "conversation": conversation, "now": now}
    rows = sorted(_IN_FORCE(connection, values), key=lambda row: (row.created_at, row.id))
    registry = sorted((as_pin(row) for row in rows if row.source == "registry"), key=lambda pin: KINDS.index(pin.kind))
    return InForce(tuple(registry), frozenset(row.id for row in rows if row.source != "registry"), now, bool(user_key))


def of_conversations(connection: Connection, tenant: str, user_key: str | None, keys: Sequence[str]) -> list[Pin]:
    """The registry pins in force that are for one of these conversations alone."""
    query = _CURRENT.where(pins.c.tenant == tenant, pins.c.scope.in_(keys), pins.c.source == "registry")
    query = query.where(
        pins.c.status == "active", _UNEXPIRED, or_(pins.c.user_key.is_(None), pins.c.user_key == user_key)
    )
    return [as_pin(row) for row in connection.execute(query.order_by(pins.c.created_at), {"now": ids.now()})]


def save_found(connection: Connection, tenant: str, vault: Vault, found: Sequence[Pin], demoted: Sequence[Pin]) -> None:
    """Lists a branch's new marked and detected pins, so that they can be seen and released."""
    now = ids.now()
    for pin in found:
        row = {"id": pin.id, "tenant": tenant, "source": pin.source, "scope": vault.conversation, "status": "active"}
        connection.execute(
            insert_new(connection, pins),
            {**row, "configured": False, "version": 1, "created_at": ids.now(), "salt": b""},
        )
        origin = {"file": pin.file} if pin.file else {}
        data = json.dumps({"kind": pin.kind, "text": pin.text, "conversation": vault.name, **origin}).encode()
        connection.execute(
            insert_new(connection, pin_versions), {"pin": pin.id, "version": 1, "created_at": now, "data": data}
        )
    for changed, was, status, ended in ((found, "demoted", "active", None), (demoted, "active", "demoted", now)):
        if changed:
            rows = update(pins).where(pins.c.id.in_([pin.id for pin in changed]), pins.c.status == was)
            connection.execute(rows.values(status=status, ended_at=ended))


@dataclass(frozen=True)
class Registry:
    """One tenant's pins, within a transaction if it changes them."""

    connection: Connection
    database: Database
    tenant: str
    actor: str = "api"

    def get(self, pin: str, *, lock: bool = False) -> Row[Any] | None:
        if not (pin.isascii() and pin.isprintable()):
            return None
        if lock:
            self.connection.execute(select(pins.c.id).where(pins.c.id == pin).with_for_update())
        return self.connection.execute(_CURRENT.where(pins.c.tenant == self.tenant, pins.c.id == pin)).first()

    def versions(self, pin: str, numbers: Sequence[int] | None = None) -> Sequence[Row[Any]]:
        """All of them or those with these numbers, oldest first."""
        query = select(pin_versions).where(pin_versions.c.pin == pin).order_by(pin_versions.c.version)
        if numbers is not None:
            query = query.where(pin_versions.c.version.in_(numbers))
        return self.connection.execute(query).all()

    def page(
        self, user: str | None, conversation: str | None, after: int, limit: int | None, sources: Sequence[Source] = ()
    ) -> Sequence[Row[Any]]:
        """Active pins, oldest first: all of them, or those that apply to a user or a conversation."""
        query = _CURRENT.where(pins.c.tenant == self.tenant, pins.c.status == "active", _UNEXPIRED)
        if sources:
            query = query.where(pins.c.source.in_(sources))
        if user or conversation:
            user_key = self._key("user", user)
            query = query.where(pins.c.scope.in_(["", user_key, self._key("conversation", conversation)]))
            if user:
                query = query.where(or_(pins.c.user_key.is_(None), pins.c.user_key == user_key))
        query = query.where(pins.c.created_at > after).order_by(pins.c.created_at).limit(limit)
        return self.connection.execute(query, {"now": ids.now()}).all()

    def ended(self, before: int | None, limit: int) -> Sequence[Row[Any]]:
        """Released, expired and demoted pins, newest first."""
        query = _CURRENT.where(pins.c.tenant == self.tenant, or_(pins.c.status != "active", ~_UNEXPIRED))
        if before:
            query = query.where(pins.c.created_at < before)
        return self.connection.execute(query.order_by(pins.c.created_at.desc()).limit(limit), {"now": ids.now()}).all()

    def named(self, spec: PinSpec) -> Row[Any] | None:
        """The pin that `spec` would be a new version of. An expired pin keeps its name; a released one gives it up."""
        if not spec.name:
            return None
        columns = self._columns(spec)
        same = (pins.c[name] == columns[name] for name in ("scope", "status", "name_key"))
        return self.connection.execute(_CURRENT.where(pins.c.tenant == self.tenant, *same)).first()

    def alongside(self, spec: PinSpec) -> Sequence[Pin]:
        """The registry pins in force in every prompt that `spec` applies to."""
        conversation = self._key("conversation", spec.conversation)
        vault = find_vault(self.connection, conversation) if conversation else None
        user_key = self._key("user", spec.user or (vault.user if vault else None))
        return in_force(self.connection, self.tenant, user_key, conversation).registry

    def recent_windows(self, spec: PinSpec) -> list[tuple[int, float]]:
        """The window and scale of each model in the newest turns of the pin's conversation, or else of the tenant."""
        query = select(turns.c.model, turns.c.window, turns.c.scale).where(turns.c.window.is_not(None))
        query = query.join(conversations, conversations.c.key == turns.c.conversation)
        query = query.where(conversations.c.tenant == self.tenant, turns.c.vault.is_not(None))
        query = query.order_by(turns.c.created_at.desc()).limit(_RECENT_TURNS)
        key = self._key("conversation", spec.conversation)
        own = self.connection.execute(query.where(turns.c.conversation == key)).all() if key else ()
        rows = own or self.connection.execute(query).all()
        return list({row.model: (row.window, row.scale) for row in reversed(rows)}.values())

    def lock(self) -> None:
        """Makes writers take turns until the transaction ends, so that two cannot both find a name or an id free."""
        self.connection.execute(select(installation.c.id).with_for_update())

    def create(self, spec: PinSpec, pin: str | None = None, *, configured: bool = False) -> str:
        pin, columns = pin or ids.new_id("pin"), self._columns(spec)
        self._check_room(columns["scope"])
        salt = secrets.token_bytes(16)
        columns |= {"id": pin, "tenant": self.tenant, "source": "registry", "configured": configured}
        self.connection.execute(insert(pins), {**columns, "version": 1, "created_at": ids.now(), "salt": salt})
        self._add_version(pin, 1, spec, salt)
        return pin

    def change(self, row: Row[Any], spec: PinSpec) -> None:
        columns = self._columns(spec)
        if columns["scope"] != row.scope:
            self._check_room(columns["scope"])
        self.connection.execute(update(pins).where(pins.c.id == row.id).values(**columns, version=row.version + 1))
        self._add_version(row.id, row.version + 1, spec, row.salt)

    def note_name(self, row: Row[Any], spec: PinSpec) -> None:
        self.connection.execute(
            update(pins).where(pins.c.id == row.id).values(name_key=self._columns(spec)["name_key"])
        )

    def release(self, row: Row[Any], reason: str = "released by an operator") -> None:
        self.connection.execute(update(pins).where(pins.c.id == row.id).values(status="released", ended_at=ids.now()))
        event = Event("pin.released", self.actor, reason, data={"pin": row.id, "version": row.version})
        events.append(self.connection, event, self.tenant, row.scope if row.scope.startswith("c_") else None)

    def _key(self, kind: str, name: str | None) -> str | None:
        return self.database.key(kind, self.tenant, name) if name else None

    def _columns(self, spec: PinSpec) -> dict[str, Any]:
        user_key = self._key("user", spec.user)
        return {
            "scope": self._key("conversation", spec.conversation) or user_key or "",
            "user_key": user_key,
            "name_key": self._key("name", spec.name and json.dumps([spec.user, spec.conversation, spec.name])),
            "expires_at": round(spec.expires_at.timestamp() * 1e6) if spec.expires_at else None,
            "status": "active",
            "ended_at": None,
        }

    def _check_room(self, scope: str) -> None:
        own = pins.c.tenant == self.tenant, pins.c.scope == scope, pins.c.source == "registry"
        query = select(func.count()).where(*own, pins.c.status == "active", _UNEXPIRED)
        if self.connection.execute(query, {"now": ids.now()}).scalar_one() >= MAX_PINS_PER_SCOPE:
            raise TooManyPins(f"A tenant, a user or a conversation may have at most {MAX_PINS_PER_SCOPE} active pins.")

    def _add_version(self, pin: str, version: int, spec: PinSpec, salt: bytes) -> None:
        data = _dump(spec)
        self.connection.execute(
            insert(pin_versions), {"pin": pin, "version": version, "created_at": ids.now(), "data": data}
        )
        facts = {
            "pin": pin,
            "version": version,
            "kind": spec.kind,
            "source": "registry",
            "for_user": spec.user is not None,
            "text": ids.digest(salt, data).hex(),
        }
        type, reason = ("pin.created", "added to the registry") if version == 1 else ("pin.updated", "a new version")
        event = Event(type, self.actor, reason, data=facts)
        events.append(self.connection, event, self.tenant, self._key("conversation", spec.conversation))


def _dump(spec: PinSpec) -> bytes:
    """An absent name is left out, since the id of a configured pin without one is a digest of these bytes."""
    return spec.model_dump_json(include=set(PinSpec.model_fields), exclude=None if spec.name else {"name"}).encode()


def _says_the_same(row: Row[Any], spec: PinSpec) -> bool:
    """0.1.0 did not store a configured pin's name, and an upgrade makes no new version."""
    return row.data in (_dump(spec), _dump(spec.model_copy(update={"name": None})))


def count_configured(connection: Connection) -> int:
    return connection.execute(select(func.count()).where(pins.c.configured, pins.c.status == "active")).scalar_one()


def configure(connection: Connection, database: Database, wanted: Sequence[tuple[str, str | None, PinSpec]]) -> None:
    """Makes the config file's pins, given as tenant, name and pin, the only configured ones that are active.

    A pin with a name gets a new version when it changes. One without is known by its content.
    """
    connection.execute(select(installation.c.id).with_for_update())  # replicas that start together take turns
    stale = {row.id: row for row in connection.execute(_CURRENT.where(pins.c.configured))}
    done = set()
    for tenant, name, spec in wanted:
        pin = f"pin_{ids.spell(ids.digest(database.secret, tenant, name or _dump(spec), size=10))}"
        registry, row = Registry(connection, database, tenant, "config"), stale.pop(pin, None)
        if row is None and pin not in done:
            registry.create(spec, pin, configured=True)
        elif row and (not _says_the_same(row, spec) or row.status != "active"):
            registry.change(row, spec)
        elif row and name and not row.name_key:
            registry.note_name(row, spec)
        done.add(pin)
    for row in stale.values():
        if row.status == "active":
            Registry(connection, database, row.tenant, "config").release(row, "no longer in the config file")
