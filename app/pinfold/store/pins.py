"""Pins of every source, with their versions."""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, and_, bindparam, func, insert, literal, or_, select, update

from pinfold.core.events import Event
from pinfold.core.pin import KINDS, Guard, Pin, PinSpec, Source
from pinfold.store import events, ids
from pinfold.store.conversations import Vault, find_vault
from pinfold.store.database import Database, insert_new
from pinfold.store.scope import Scope, ScopeKeys
from pinfold.store.statement import CompiledStatement
from pinfold.store.tables import conversations, installation, pin_versions, pins, turns

MAX_PINS_PER_SCOPE = 1000
_RECENT_TURNS = 200
_FULLEST_SCOPES = 10

_CURRENT = select(pins, pin_versions.c.data).join(
    pin_versions, and_(pin_versions.c.pin == pins.c.id, pin_versions.c.version == pins.c.version)
)
_UNEXPIRED = or_(pins.c.expires_at.is_(None), pins.c.expires_at > bindparam("now"))
_IN_FORCE = CompiledStatement(
    _CURRENT.where(
        pins.c.tenant == bindparam("tenant"),
        pins.c.scope.in_([literal(""), *map(bindparam, ("project", "user", "conversation"))]),
        or_(pins.c.user_key.is_(None), pins.c.user_key == bindparam("user")),
        or_(pins.c.project_key.is_(None), pins.c.project_key == bindparam("project")),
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
    within: tuple[str, ...]
    """The keys of the project and of the files whose pins apply."""


class FilePins(NamedTuple):
    """What one config file wants pinned."""

    key: str
    path: str | None
    pins: Sequence[tuple[str, PinSpec]]
    """Each with its tenant."""
    trusted: bool
    """False for a project's own file."""


def as_pin(row: Row[Any]) -> Pin:
    spec = json.loads(row.data)
    guard = spec.get("guard") and Guard.of(spec["guard"])
    placement, typed = spec.get("placement", "system"), spec.get("typed", False)
    return Pin(row.id, spec["kind"], row.source, spec["text"], row.version, placement, guard, typed=typed)


def in_force(connection: Connection, keys: ScopeKeys, files: Collection[str]) -> InForce:
    """The pins in force for a scope. Never cached, so a change holds at once. `files` are the gateway's own."""
    now = ids.now()
    found = _IN_FORCE(connection, {**keys._asdict(), "now": now})
    rows = sorted((row for row in found if not row.file_key or row.file_key in files), key=_age)
    registry = sorted((as_pin(row) for row in rows if row.source == "registry"), key=lambda pin: KINDS.index(pin.kind))
    released = frozenset(row.id for row in rows if row.source != "registry")
    within = (keys.project, *files) if keys.project else tuple(files)
    return InForce(tuple(registry), released, now, bool(keys.user), within)


def _age(row: Row[Any]) -> tuple[int, str]:
    return row.created_at, row.id


def of_conversations(
    connection: Connection, tenant: str, user_key: str | None, keys: Sequence[str], files: Collection[str]
) -> list[Pin]:
    """The registry pins in force that are for one of these conversations alone."""
    query = _CURRENT.where(pins.c.tenant == tenant, pins.c.scope.in_(keys), pins.c.source == "registry")
    query = query.where(
        pins.c.status == "active", _UNEXPIRED, or_(pins.c.user_key.is_(None), pins.c.user_key == user_key)
    )
    rows = connection.execute(query.order_by(pins.c.created_at), {"now": ids.now()})
    return [as_pin(row) for row in rows if not row.file_key or row.file_key in files]


def save_found(
    connection: Connection, tenant: str, vault: Vault, found: Sequence[Pin], left: Mapping[str, Sequence[Pin]]
) -> None:
    """Lists a branch's new marked and detected pins, so that they can be seen and released.

    `left` has the pins that are now "demoted" or "ended". One that is typed again is active again.
    """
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
    for status, changed in {"active": found, **left}.items():
        if changed:
            was = ("demoted", "ended") if status == "active" else ("active",)
            rows = update(pins).where(pins.c.id.in_([pin.id for pin in changed]), pins.c.status.in_(was))
            connection.execute(rows.values(status=status, ended_at=None if status == "active" else now))


@dataclass(frozen=True)
class Registry:
    """One tenant's pins, within a transaction if it changes them."""

    connection: Connection
    database: Database
    tenant: str
    actor: str = "api"
    files: Collection[str] = ()
    """The keys of the gateway's config files."""

    def get(self, pin: str, *, lock: bool = False) -> Row[Any] | None:
        if not (pin.isascii() and pin.isprintable()):
            return None
        if lock:
            self.connection.execute(select(pins.c.id).where(pins.c.id == pin).with_for_update())
        return self.connection.execute(_CURRENT.where(pins.c.tenant == self.tenant, pins.c.id == pin)).first()

    def versions(self, pin: str, numbers: Sequence[int] | None = None) -> Sequence[Row[Any]]:
        """A pin's versions, oldest first: all of them, or those with these numbers."""
        query = select(pin_versions).where(pin_versions.c.pin == pin).order_by(pin_versions.c.version)
        if numbers is not None:
            query = query.where(pin_versions.c.version.in_(numbers))
        return self.connection.execute(query).all()

    def page(
        self,
        user: str | None,
        conversation: str | None,
        after: int,
        limit: int | None,
        sources: Sequence[Source] = (),
        project: str | None = None,
    ) -> Sequence[Row[Any]]:
        """Active pins, oldest first: all of them, or those that apply to a user, a conversation or a project."""
        query = _CURRENT.where(pins.c.tenant == self.tenant, pins.c.status == "active", _UNEXPIRED)
        if sources:
            query = query.where(pins.c.source.in_(sources))
        if user or conversation or project:
            keys = Scope(self.tenant, project, user, conversation).keys(self.database)
            query = query.where(pins.c.scope.in_(["", keys.project, keys.user, keys.conversation]))
            if user:
                query = query.where(or_(pins.c.user_key.is_(None), pins.c.user_key == keys.user))
            if project:
                query = query.where(or_(pins.c.project_key.is_(None), pins.c.project_key == keys.project))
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
        ours = or_(pins.c.file_key.is_(None), pins.c.file_key.in_(self.files))
        return self.connection.execute(_CURRENT.where(pins.c.tenant == self.tenant, ours, *same)).first()

    def alongside(self, spec: PinSpec) -> dict[Scope, Sequence[Pin]]:
        """The registry pins in force where `spec` applies: in its own scope, and in the fullest narrower ones."""
        own = self._completed(spec)
        scopes = [own]
        for other in map(self._completed, self._of_fullest_scopes(own) if not spec.conversation else ()):
            if own.user in (None, other.user or own.user) and own.project in (None, other.project or own.project):
                scopes.append(
                    Scope(self.tenant, own.project or other.project, own.user or other.user, other.conversation)
                )
        return {scope: in_force(self.connection, scope.keys(self.database), self.files).registry for scope in scopes}

    def _completed(self, spec: PinSpec) -> Scope:
        conversation = self._keys(spec).conversation
        vault = find_vault(self.connection, conversation) if conversation else None
        return Scope(self.tenant, spec.project, spec.user, spec.conversation).completed_by(vault)

    def _of_fullest_scopes(self, within: Scope) -> list[PinSpec]:
        """One pin from each of the projects, users and conversations whose own pins have the most text."""
        keys = within.keys(self.database)
        query = _CURRENT.with_only_columns(func.min(pins.c.id)).where(pins.c.tenant == self.tenant, pins.c.scope != "")
        query = query.where(pins.c.source == "registry", pins.c.status == "active", _UNEXPIRED)
        for column, key in ((pins.c.user_key, keys.user), (pins.c.project_key, keys.project)):
            query = query.where(or_(column.is_(None), column == key)) if key else query
        query = query.group_by(pins.c.scope, pins.c.user_key, pins.c.project_key)
        query = query.order_by(func.sum(func.length(pin_versions.c.data)).desc()).limit(_FULLEST_SCOPES)
        found = self.connection.scalars(query, {"now": ids.now()}).all()
        return [PinSpec.stored(row.data) for row in map(self.get, found) if row]

    def recent_windows(self, spec: PinSpec) -> list[tuple[int, float]]:
        """The window and scale of each model in the newest turns of the pin's conversation, or else of the tenant."""
        query = select(turns.c.model, turns.c.window, turns.c.scale).where(turns.c.window.is_not(None))
        query = query.join(conversations, conversations.c.key == turns.c.conversation)
        query = query.where(conversations.c.tenant == self.tenant, turns.c.vault.is_not(None))
        query = query.order_by(turns.c.created_at.desc()).limit(_RECENT_TURNS)
        key = self._keys(spec).conversation
        own = self.connection.execute(query.where(turns.c.conversation == key)).all() if key else ()
        rows = own or self.connection.execute(query).all()
        return list({row.model: (row.window, row.scale) for row in reversed(rows)}.values())

    def lock(self) -> None:
        """Makes writers take turns until the transaction ends, so that two cannot both find a name or an id free."""
        self.connection.execute(select(installation.c.id).with_for_update())

    def create(self, spec: PinSpec, pin: str | None = None, *, file: FilePins | None = None) -> str:
        pin, columns = pin or ids.new_id("pin"), self._columns(spec)
        owner = {"file_key": file.key, "file": file.path} if file else {}
        self._check_room(columns["scope"], owner.get("file_key"))
        salt = secrets.token_bytes(16)
        columns |= {"id": pin, "tenant": self.tenant, "source": "registry", "configured": bool(file), **owner}
        self.connection.execute(insert(pins), {**columns, "version": 1, "created_at": ids.now(), "salt": salt})
        self._add_version(pin, 1, spec, salt)
        return pin

    def change(self, row: Row[Any], spec: PinSpec) -> None:
        columns = self._columns(spec)
        if columns["scope"] != row.scope:
            self._check_room(columns["scope"], row.file_key)
        self.connection.execute(update(pins).where(pins.c.id == row.id).values(**columns, version=row.version + 1))
        self._add_version(row.id, row.version + 1, spec, row.salt)

    def adopt(self, row: Row[Any], spec: PinSpec, file: FilePins) -> None:
        """Gives an old configured pin its file, and the name that 0.1.0 did not store."""
        columns = {"file_key": file.key, "file": file.path, "name_key": self._columns(spec)["name_key"]}
        self.connection.execute(update(pins).where(pins.c.id == row.id).values(columns))

    def release(self, row: Row[Any], reason: str = "released by an operator") -> None:
        self.connection.execute(update(pins).where(pins.c.id == row.id).values(status="released", ended_at=ids.now()))
        event = Event("pin.released", self.actor, reason, data={"pin": row.id, "version": row.version})
        events.append(self.connection, event, self.tenant, row.scope if row.scope.startswith("c_") else None)

    def release_all(self, file_key: str, reason: str) -> None:
        owned = _CURRENT.where(pins.c.tenant == self.tenant, pins.c.file_key == file_key, pins.c.status == "active")
        for row in self.connection.execute(owned).all():
            self.release(row, reason)

    def _keys(self, spec: PinSpec) -> ScopeKeys:
        return Scope(self.tenant, spec.project, spec.user, spec.conversation).keys(self.database)

    def _columns(self, spec: PinSpec) -> dict[str, Any]:
        keys = self._keys(spec)
        name = json.dumps([spec.user, spec.conversation, spec.name, *filter(None, [spec.project])])
        return {
            "scope": keys.narrowest,
            "user_key": keys.user,
            "project_key": keys.project,
            "name_key": self.database.key("name", self.tenant, name) if spec.name else None,
            "expires_at": round(spec.expires_at.timestamp() * 1e6) if spec.expires_at else None,
            "status": "active",
            "ended_at": None,
        }

    def _check_room(self, scope: str, file_key: str | None) -> None:
        """Refuses a pin too many. Each file has its own limit, so none can crowd out the rules of another."""
        own = pins.c.tenant == self.tenant, pins.c.scope == scope, pins.c.source == "registry"
        query = select(func.count()).where(*own, pins.c.file_key == file_key, pins.c.status == "active", _UNEXPIRED)
        if self.connection.execute(query, {"now": ids.now()}).scalar_one() >= MAX_PINS_PER_SCOPE:
            raise TooManyPins(
                f"A tenant, project, user or conversation may have at most {MAX_PINS_PER_SCOPE} active pins."
            )

    def _add_version(self, pin: str, version: int, spec: PinSpec, salt: bytes) -> None:
        data, keys = _dump(spec), self._keys(spec)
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
            **({"project": keys.project} if keys.project else {}),
        }
        type, reason = ("pin.created", "added to the registry") if version == 1 else ("pin.updated", "a new version")
        event = Event(type, self.actor, reason, data=facts)
        events.append(self.connection, event, self.tenant, keys.conversation)


def _dump(spec: PinSpec) -> bytes:
    """A pin's stored JSON. It omits newer fields that are unset, as a configured pin's id may be a digest of it."""
    absent = {name for name in ("name", "project", "typed") if not getattr(spec, name)}
    return spec.model_dump_json(include=set(PinSpec.model_fields), exclude=absent).encode()


def _says_the_same(row: Row[Any], spec: PinSpec) -> bool:
    """Whether a stored version equals `spec`. The name may be missing, since 0.1.0 did not store it."""
    return row.data in (_dump(spec), _dump(spec.model_copy(update={"name": None})))


def configured_elsewhere(connection: Connection, files: Collection[str]) -> Sequence[Row[Any]]:
    """The active configured pins that belong to none of these files, nor to any project."""
    foreign = or_(pins.c.file_key.is_(None), pins.c.file_key.not_in(files))
    query = _CURRENT.where(pins.c.configured, pins.c.status == "active", pins.c.project_key.is_(None), foreign)
    return connection.execute(query.order_by(pins.c.created_at)).all()


def configure(connection: Connection, database: Database, file: FilePins) -> list[Pin]:
    """Makes a file's active pins the ones that it has now, and returns those that it released.

    A pin with a name gets a new version when it changes. One without is known by its content. A pin from before
    schema 0003 has no file, and holds on every gateway until a trusted file that still has it takes it over.
    """
    connection.execute(select(installation.c.id).with_for_update())  # replicas that start together take turns
    own = pins.c.file_key == file.key
    query = _CURRENT.where(pins.c.source == "registry", pins.c.configured)
    known = connection.execute(query.where(or_(own, pins.c.file_key.is_(None)) if file.trusted else own))
    rows, kept = {row.id: row for row in known}, set()
    for tenant, spec in file.pins:
        pin, ownerless = (
            f"pin_{ids.spell(ids.digest(database.secret, tenant, spec.name or _dump(spec), *owner, size=10))}"
            for owner in ([file.key], [])
        )
        registry, row = Registry(connection, database, tenant, "config"), rows.get(pin) or rows.get(ownerless)
        if (pin := row.id if row else pin) in kept:
            continue
        kept.add(pin)
        if not row:
            registry.create(spec, pin, file=file)
            continue
        if not row.file_key:
            registry.adopt(row, spec, file)
        if not _says_the_same(row, spec) or row.status != "active":
            registry.change(row, spec)
    stale = [row for row in rows.values() if row.file_key and row.status == "active" and row.id not in kept]
    for row in stale:
        Registry(connection, database, row.tenant, "config").release(row, "no longer in the config file")
    return list(map(as_pin, stale))
