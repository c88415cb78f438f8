"""Looks up all that a turn starts from: its profile, its model, its parent and the registry's pins."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from pinfold.backends.models import Model
from pinfold.backends.server import CONVERSATION
from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.core.pin import MAX_NAME_CHARACTERS, Pin
from pinfold.core.prices import Tariff
from pinfold.core.profile import Profile
from pinfold.core.snapshot import Snapshot
from pinfold.core.threads import compute, is_heavy
from pinfold.engine.carry_forward import Parent, carry, forked
from pinfold.engine.inputs import Limits, OutsidePins, OwnFiles, Resources, TurnInputs
from pinfold.engine.rewrites import is_edit
from pinfold.gateway.admin_key import key_file
from pinfold.gateway.costs.prices import find_terms
from pinfold.gateway.holds import announce_hold
from pinfold.gateway.lineage.find_parent import HistoryKeys, Origin, ParentSearch, history_seed
from pinfold.gateway.lineage.likeness import find_lookalikes, find_quoted, guards_of, likely_purpose
from pinfold.gateway.request import ClientHints, Purpose, TurnRequest
from pinfold.gateway.services import ConversationCache, Services
from pinfold.gateway.settings import Settings, user_file
from pinfold.protect.detection.changes import outlasts_summary
from pinfold.store import conversations, events, ids, pins, relatives
from pinfold.store.conversations import Vault
from pinfold.store.database import parse_url
from pinfold.store.holds import ConversationHolds
from pinfold.store.memories import UserMemories
from pinfold.store.records import ROOT, Damaged, Erased, Place, Record
from pinfold.store.scope import Scope

_CUTTING = ("truncate_prompt_tokens", "chat_template")
# Some servers hand `chat_template_kwargs` to the tokenizer as they stand.
_CUTTING_KWARGS = ("chat_template", "messages", "truncation", "max_length")
_BELOW_TIER = 0.97  # one token too many makes the whole call dearer, and sizes are estimates


class TurnSetup(Struct, frozen=True, eq=False):
    """What is known before a turn runs. Nothing here changes during it."""

    request: TurnRequest
    profile_name: str
    model: Model
    model_name: bytes
    """As it is stored."""
    keys: HistoryKeys
    origin: Origin
    vault: Vault
    base: Record
    """The record that the turn continues."""
    in_force: pins.InForce
    lookalikes: tuple[str, ...]
    """The other conversations that this request may belong to."""
    cache: ConversationCache
    inputs: TurnInputs
    """The part that the engine gets."""


class _NotCached(Exception):
    """The search for a parent needs a record from the database, and loading one would hold up the event loop."""


class _Found(NamedTuple):
    origin: Origin
    vault: Vault | None
    in_force: pins.InForce


async def set_up(services: Services, request: TurnRequest, *, dry: bool = False) -> TurnSetup:
    """A dry run stores nothing, not even its conversation."""
    request = replace(request, user=request.caller.user or request.user)
    name, chat = _choose_profile(services, request, dry), request.chat
    profile = services.settings.profiles[name]
    _check(request, profile)
    model = await services.models.find(chat.model, request.headers, request.wire)
    window = await _window(model, request, profile)

    keys = HistoryKeys(history_seed(services.database.secret, request.caller.tenant), chat)
    size = len(chat.body.raw)
    heavy = is_heavy(scanned=size, messages=len(chat.history))
    find = partial(_find, services=services, request=request, keys=keys)
    try:
        origin, vault, in_force = await services.database.read(partial(find, may_load=heavy), is_quick=not heavy)
    except _NotCached:
        origin, vault, in_force = await services.database.read(find)
    if not (vault or request.conversation) and (purpose := likely_purpose(request)):
        origin, vault, in_force = await services.database.read(partial(find, quoting=purpose))
    base = await _load_base(services, origin)
    lookalikes, guards = await _lookalikes(services, request, keys, origin, base)
    if origin.serves == "subagent" and not base.snapshot.pins:
        origin, base = Origin(), ROOT  # with no rule to pass on, it needs nothing of the main thread
    guards = [pin for pin in in_force.registry if pin.guard] + guards
    if guards and profile.mode == "apply" and chat.options.get("functions"):
        cause = "Guards cannot check the deprecated `functions`. Use `tools`."
        raise ApiError(400, "unsupported_field", cause, param="functions")
    vault = await _own_vault(services, request, vault, dry)
    request = replace(request, headers={**request.headers, CONVERSATION: vault.conversation})
    if origin.presumed and is_edit(map(services.parser.message, base.snapshot.transcript), chat.history):
        origin, base = Origin(), ROOT
    heavy = heavy or is_heavy(analysed=size - sum(map(len, base.snapshot.request)))

    cache = ConversationCache() if dry else services.conversation_cache(vault.id)
    model_name = chat.model[:MAX_NAME_CHARACTERS].encode()
    parent, inherited = _parent(origin, base, model_name), tuple[Pin, ...]()
    if request.conversation and not (origin.base or request.sender.purpose) and keys.announces_summary:
        parent, inherited = forked(await services.database.read(partial(_forks_rules, services, request, keys)))
    carried = await compute(heavy, carry, parent, chat.history, services.parser.message, profile.mode)
    terms = await find_terms(services.prices, request, profile, model, base.snapshot.cache)
    fold_at = None if profile.budget else _early_fold(request.sender, window, terms.tariff)
    inputs = TurnInputs(
        chat,
        profile,
        parent,
        carried,
        OutsidePins(partial(_pin_id, vault.salt), in_force.registry, tuple(guards), in_force.released, inherited),
        Limits(window, request.budget, fold_at, model.dialect.cuts_silently, cache.limits),
        model,
        _resources(services, name, request, vault, cache),
        tenant=request.caller.tenant,
        client=request.sender.client,
        purpose=origin.serves or request.sender.purpose,
        notices=request.notices,
        cache_salt=_cache_salt(services, request),
        must_ask_for_usage=not model.api.streams_usage_unasked,
        terms=terms,
        heavy=heavy,
    )
    return TurnSetup(request, name, model, model_name, keys, origin, vault, base, in_force, lookalikes, cache, inputs)


def _parent(origin: Origin, base: Record, model_name: bytes) -> Parent:
    kinship = origin.trimmed, origin.proven, bool(origin.serves), origin.repeats
    return Parent(base.snapshot, *kinship, origin.model == model_name, origin.window, origin.scale)


def _pin_id(salt: bytes, text: str, releases: int) -> str:
    return f"pin_{ids.spell(ids.digest(salt, text, 'again' * releases, size=10))}"


def _resources(
    services: Services, profile: str, request: TurnRequest, vault: Vault, cache: ConversationCache
) -> Resources:
    async def undo_requests() -> dict[str, int]:
        rows = await services.database.read(lambda connection: events.requested(connection, vault.conversation))
        return {batch: row.id for batch, row in rows.items()}

    tenant, settings = request.caller.tenant, services.settings
    announce = partial(announce_hold, services, tenant)
    holds = ConversationHolds(services.database, tenant, vault, settings.hold_hours, announce)
    own_files = _own_files(settings) if request.sender.run else None
    memories = UserMemories(services.database, Scope(tenant, user=vault.user), vault.id) if vault.user else None
    shared = services.parser, services.policy(profile), services.retriever
    return Resources(*shared, cache.prepared, services.compressor, memories, undo_requests, holds, own_files)


def _own_files(settings: Settings) -> OwnFiles:
    configs = [str(path) for path in (user_file(), *(file.path for file in settings.pin_files)) if path]
    url = parse_url(settings.database)
    database = [f"{Path(url.database).absolute()}*"] if url.get_backend_name() == "sqlite" and url.database else []
    trusted = [str(file.path) for file in settings.pin_files if file.path and not file.project]
    secret = [str(key_file()), *(trusted if settings.admin_key else ())]
    return OwnFiles([*configs, *database, str(key_file().parent)], secret)


def _early_fold(sender: ClientHints, window: int, tariff: Tariff | None) -> int | None:
    """In a run, the size at which its agent would have compacted, or the price rises."""
    if not sender.run:
        return None
    dearer = [start for start, price in tariff.tiers if price.input > tariff.base.input] if tariff else []
    share = sender.fold_percent and window * sender.fold_percent // 100
    return min(filter(None, [sender.fold_at, share, *(int(start * _BELOW_TIER) for start in dearer)]), default=None)


def _cache_salt(services: Services, request: TurnRequest) -> dict[str, str]:
    """Keeps one tenant from timing another's cached prefixes. A client's own salt divides the tenant further."""
    if not request.caller.keyed:
        return {}
    own = str(request.chat.options.get("cache_salt") or "")
    return {"cache_salt": ids.digest(services.database.secret, "cache", request.caller.tenant, own).hex()}


def _choose_profile(services: Services, request: TurnRequest, dry: bool) -> str:
    settings = services.settings
    name = request.profile or settings.profile
    if name not in settings.profiles or not (dry or settings.may_choose(name)):
        allowed = ", ".join(filter(settings.may_choose, settings.profiles))
        status, code = (403, "profile_not_allowed") if name in settings.profiles else (400, "unknown_profile")
        raise ApiError(status, code, f"X-Pinfold-Profile may be one of: {allowed}. The setting is `allowed_profiles`.")
    return name


def _check(request: TurnRequest, profile: Profile) -> None:
    if profile.mode == "apply" and (field := _cutting_field(request.chat.options)):
        cause = f"`{field}` would let the backend cut or rewrite pinned text. Leave it out."
        raise ApiError(400, "unsupported_field", cause, param=field)
    if any(len(name or "") > MAX_NAME_CHARACTERS for name in (request.conversation, request.user, request.project)):
        cause = f"A conversation's, user's or project's id may have {MAX_NAME_CHARACTERS} characters."
        raise ApiError(400, "id_too_long", cause)


def _cutting_field(options: Json) -> str | None:
    found = [name for name in _CUTTING if options.get(name) is not None]
    if isinstance(kwargs := options.get("chat_template_kwargs"), dict):
        found += [f"chat_template_kwargs.{name}" for name in _CUTTING_KWARGS if kwargs.get(name)]
    return next(iter(found), None)


async def _window(model: Model, request: TurnRequest, profile: Profile) -> int:
    try:
        return await model.window(request.headers)
    except ApiError:
        if profile.mode == "apply":
            raise
        return 0


def _find(
    connection: Connection,
    services: Services,
    request: TurnRequest,
    keys: HistoryKeys,
    quoting: Purpose | None = None,
    may_load: bool = True,
) -> _Found:
    """With `quoting`, it also reads recent conversations for one that the request quotes, which takes a thread."""

    def load(place: Place) -> Snapshot:
        if record := services.records.cached(place):
            return record.snapshot
        if not may_load:
            raise _NotCached
        with suppress(Damaged):  # another conversation's damage is no reason to refuse this request
            return services.records.load(connection, place).snapshot
        return Snapshot()

    scope = Scope(request.caller.tenant, request.project, request.user, request.conversation)
    named = scope.keys(services.database).conversation
    vault = conversations.find_vault(connection, named) if named else None
    if named and not vault:
        origin = Origin()
    else:
        owner = Scope(scope.tenant, user=vault.user if vault else request.user).keys(services.database).user
        run = services.database.key("run", scope.tenant, request.sender.run) if request.sender.run else None
        reach, parse = relatives.SearchArea(vault.id if vault else None, owner, run), services.parser.message
        origin = ParentSearch(connection, keys, reach, request.sender.purpose, load, parse).origin()
        if quoting:
            origin = find_quoted(connection, request, reach, quoting, load, parse) or origin
    if not vault and origin.vault and request.project and origin.vault.project not in (None, request.project):
        origin = Origin()  # without an id, a likeness does not carry one project's words into another
    vault = vault or origin.vault
    in_force = pins.in_force(connection, scope.completed_by(vault).keys(services.database), services.file_keys)
    return _Found(origin, vault, in_force)


def _forks_rules(services: Services, request: TurnRequest, keys: HistoryKeys, connection: Connection) -> list[Pin]:
    """The rules that a user typed before a summary, if their client has since given the history a new id."""

    def load(place: Place) -> Snapshot:
        with suppress(Damaged):
            return services.records.load(connection, place).snapshot
        return Snapshot()

    scope = Scope(request.caller.tenant, user=request.user)
    run = services.database.key("run", scope.tenant, request.sender.run) if request.sender.run else None
    reach = relatives.SearchArea(None, scope.keys(services.database).user, run)
    origin = ParentSearch(connection, keys, reach, None, load, services.parser.message).forked_from()
    if not (origin and origin.vault and origin.base) or origin.vault.project not in (None, request.project):
        return []
    there = scope._replace(conversation=origin.vault.name).keys(services.database)
    released, branch = pins.in_force(connection, there, services.file_keys).released, load(origin.base)
    # The last message may be the request for the summary, whose instructions are no rules.
    own = (pin for pin in branch.pins if pin.number not in branch.history[-1:] or outlasts_summary(pin.text))
    return [pin for pin in own if pin.capped and pin.id not in released]


async def _lookalikes(
    services: Services, request: TurnRequest, keys: HistoryKeys, origin: Origin, base: Record
) -> tuple[tuple[str, ...], list[Pin]]:
    """The other conversations that this request may belong to, and their guards."""
    if not (origin.in_doubt or base.snapshot.lookalikes):
        return (), []
    tenant, user = request.caller.tenant, request.user or (origin.vault.user if origin.vault else None)
    user_key = Scope(tenant, user=user).keys(services.database).user

    def read(connection: Connection) -> tuple[tuple[str, ...], list[Pin]]:
        found = find_lookalikes(connection, tenant, user_key, keys, origin.alike) if origin.in_doubt else set()
        others = sorted(found.union(base.snapshot.lookalikes) - {origin.vault.conversation if origin.vault else ""})
        return tuple(others), guards_of(connection, tenant, user_key, others, services.file_keys) if others else []

    return await services.database.read(read)


async def _own_vault(services: Services, request: TurnRequest, vault: Vault | None, dry: bool) -> Vault:
    if dry:
        vault = vault or Vault(0, "", request.conversation or "", False, request.user, b"")
    elif not vault or (request.user and not vault.user) or (request.project and not vault.project):
        scope = Scope(
            request.caller.tenant, request.project, request.user, vault.name if vault else request.conversation
        )
        vault = await services.database.append(lambda c: conversations.ensure_vault(c, services.database, scope))
    if request.user and vault.user and vault.user != request.user:
        raise ApiError(409, "conversation_conflict", "This conversation belongs to another user.")
    if vault.user and not (request.user or dry):
        cause = "This conversation belongs to a user. Name them in each request, with X-Pinfold-User or `user`."
        raise ApiError(409, "conversation_conflict", cause)
    return vault


async def _load_base(services: Services, origin: Origin) -> Record:
    place = origin.base
    if not place:
        return ROOT
    try:
        return services.records.cached(place) or await services.database.read(lambda c: services.records.load(c, place))
    except Erased:
        raise
    except Damaged as damage:
        # Going on without it could drop a pin that only the log still holds.
        raise ApiError(
            500, "log_damaged", f"This conversation's log is damaged: {damage}. Erase it to go on."
        ) from None
