"""From a request to a turn that is ready to run."""

from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Connection

from pinfold.backends.models import Model
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.json import Json
from pinfold.core.profile import Profile
from pinfold.core.registry import MAX_NAME_CHARACTERS
from pinfold.core.threads import compute
from pinfold.gateway.lineage import carry_forward as branches
from pinfold.gateway.lineage.client_summaries import is_edit
from pinfold.gateway.lineage.find_parent import Origin, ParentSearch
from pinfold.gateway.lineage.history_keys import HistoryKeys
from pinfold.gateway.request import TurnRequest
from pinfold.gateway.services import Services
from pinfold.gateway.turn.sizes import Budget
from pinfold.gateway.turn.state import TurnState
from pinfold.policies.context import PolicyContext
from pinfold.store import conversations, ids, pins
from pinfold.store.conversations import Vault
from pinfold.store.records import ROOT, Damaged, Record
from pinfold.store.relatives import Scope
from pinfold.wire.chat.request import is_constrained

_CUTTING = ("truncate_prompt_tokens", "chat_template")
# Some servers hand `chat_template_kwargs` to the tokenizer as they stand.
_CUTTING_KWARGS = ("chat_template", "messages", "truncation", "max_length")
_HEAVY_BYTES = 1_500_000
_HEAVY_MESSAGES = 1500
_HEAVY_NEW_BYTES = 100_000


class _Found(NamedTuple):
    origin: Origin
    vault: Vault | None
    in_force: pins.InForce


async def open_turn(parts: Services, ask: TurnRequest, *, dry: bool = False) -> TurnState:
    """A dry run stores nothing, not even its conversation."""
    ask = replace(ask, user=ask.caller.user or ask.user)
    name, request = _choose_profile(parts, ask, dry), ask.request
    profile = parts.settings.profiles[name]
    _check(ask, profile)
    model = await parts.models.find(request.model, ask.headers)
    window = await _window(model, ask, profile)

    keys = HistoryKeys(ids.digest(parts.database.secret, "history", ask.caller.tenant), request)
    heavy = len(request.body.raw) > _HEAVY_BYTES or len(request.history) > _HEAVY_MESSAGES
    look_up = parts.database.read if heavy else parts.database.look_up
    origin, vault, in_force = await look_up(lambda connection: _find(connection, parts, ask, keys))
    if profile.mode == "apply" and request.options.get("functions") and any(pin.guard for pin in in_force.registry):
        raise ApiError(
            400, "unsupported_field", "Guards cannot check the deprecated `functions`. Use `tools`.", param="functions"
        )
    vault = await _own_vault(parts, ask, vault, dry)
    base = await _load_base(parts, origin)
    if origin.presumed and is_edit(map(parts.parser.message, base.snapshot.transcript), request.history):
        origin, base = Origin(), ROOT
    heavy = heavy or len(request.body.raw) - sum(map(len, base.snapshot.request)) > _HEAVY_NEW_BYTES

    carry = branches.rebase if origin.trimmed else branches.extend
    branch = await compute(heavy, carry, base.snapshot, request.history, parts.parser.message, profile.mode)
    context = Context(
        branch.transcript,
        branch.view,
        window,
        parts.parser.count,
        base.snapshot.pins,
        branch.arrived,
        held=branch.held,
        hidden=branch.hidden,
        order=branch.order,
    )
    work = PolicyContext(
        context=context,
        state=dict(base.snapshot.state),
        scratch={} if dry else parts.scratch(vault.id),
        options=request.options,
        client_tools=request.tools.names,
        tenant=ask.caller.tenant,
        vault=vault,
        database=parts.database,
        compressor=parts.compressor,
        tools_possible=_tools_possible(ask, model, profile),
        events=[*ask.notices, *branch.events],
    )
    sizes_hold = profile.mode == "apply" and not branch.events and origin.model == request.model[:256].encode()
    budget = Budget(
        window=min(window, work.scratch.get(Budget, window)),
        reply_tokens=profile.reply_tokens,
        output_limit=request.output_limit,
        ceiling=min(filter(None, [ask.budget, profile.budget]), default=None),
        scale=origin.scale or model.scale,
        gauge=base.snapshot.gauge if sizes_hold else None,
    )
    standing = dict(base.snapshot.standing)
    return TurnState(parts, ask, name, model, keys, origin, base, in_force, branch, work, budget, heavy, standing)


def _choose_profile(parts: Services, ask: TurnRequest, dry: bool) -> str:
    settings = parts.settings
    name = ask.profile or settings.profile
    if name not in settings.profiles or not (dry or settings.may_choose(name)):
        allowed = ", ".join(filter(settings.may_choose, settings.profiles))
        status, code = (403, "profile_not_allowed") if name in settings.profiles else (400, "unknown_profile")
        raise ApiError(status, code, f"X-Pinfold-Profile may be one of: {allowed}. The setting is `allowed_profiles`.")
    return name


def _check(ask: TurnRequest, profile: Profile) -> None:
    if profile.mode == "apply" and (field := _cutting_field(ask.request.options)):
        cause = f"`{field}` would let the backend cut or rewrite pinned text. Leave it out."
        raise ApiError(400, "unsupported_field", cause, param=field)
    if max(len(ask.conversation or ""), len(ask.user or "")) > MAX_NAME_CHARACTERS:
        raise ApiError(400, "id_too_long", f"A conversation's or user's id may have {MAX_NAME_CHARACTERS} characters.")


def _cutting_field(options: Json) -> str | None:
    found = [name for name in _CUTTING if options.get(name) is not None]
    if isinstance(kwargs := options.get("chat_template_kwargs"), dict):
        found += [f"chat_template_kwargs.{name}" for name in _CUTTING_KWARGS if kwargs.get(name)]
    return next(iter(found), None)


async def _window(model: Model, ask: TurnRequest, profile: Profile) -> int:
    """0 where it is unknown and nothing depends on it."""
    try:
        return await model.window(ask.headers)
    except ApiError:
        if profile.mode == "apply":
            raise
        return 0


def _find(connection: Connection, parts: Services, ask: TurnRequest, keys: HistoryKeys) -> _Found:
    def key(kind: str, name: str | None) -> str | None:
        return parts.database.key(kind, ask.caller.tenant, name) if name else None

    named = key("conversation", ask.conversation)
    vault = conversations.find_vault(connection, named) if named else None
    if named and not vault:
        origin = Origin()
    else:
        origin = ParentSearch(connection, keys, Scope(vault.id if vault else None, key("user", ask.user))).origin()
    vault = vault or origin.vault
    user_key = key("user", ask.user or (vault.user if vault else None))
    return _Found(
        origin, vault, pins.in_force(connection, ask.caller.tenant, user_key, vault.conversation if vault else named)
    )


async def _own_vault(parts: Services, ask: TurnRequest, vault: Vault | None, dry: bool) -> Vault:
    if dry:
        vault = vault or Vault(0, "", ask.conversation or "", False, ask.user, b"")
    elif not vault or (ask.user and not vault.user):
        name, database = vault.name if vault else ask.conversation, parts.database
        vault = await database.append(
            lambda c: conversations.ensure_vault(c, database, ask.caller.tenant, name, ask.user)
        )
    if ask.user and vault.user and vault.user != ask.user:
        raise ApiError(409, "conversation_conflict", "This conversation belongs to another user.")
    return vault


async def _load_base(parts: Services, origin: Origin) -> Record:
    place = origin.base
    if not place:
        return ROOT
    try:
        return parts.records.cached(place) or await parts.database.read(lambda c: parts.records.load(c, place))
    except Damaged as damage:
        # Going on without it could drop a pin that only the log still holds.
        raise ApiError(
            500, "log_damaged", f"This conversation's log is damaged: {damage}. Erase it to go on."
        ) from None


def _tools_possible(ask: TurnRequest, model: Model, profile: Profile) -> bool:
    """Several choices have no one hidden round, and a reply that is continued or constrained cannot make a call."""
    options = ask.request.options
    constrained = is_constrained(options) or options.get("functions")
    return (
        profile.proxy_tools
        and profile.max_rounds > 1
        and model.parses_tools(ask.caller.tenant)
        and (options.get("n") or 1) == 1
        and not options.get("continue_final_message")
        and (bool(ask.request.tools.raw) or not constrained)
    )
