"""How much of the window a registry pin takes. One that does not fit fails every request that it applies to."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection

from pinfold.api.manage.schemas import PinSize
from pinfold.backends.models import USUAL_SCALE
from pinfold.backends.tokens import counter
from pinfold.compiler.render import pin_block
from pinfold.core.errors import ApiError
from pinfold.core.pin import PLACEMENTS, Pin
from pinfold.core.registry import PinSpec
from pinfold.gateway.gateway import Gateway
from pinfold.store import pins

_FULL_SHARE = 0.9  # the rest is too little for a question and its reply
_LARGE_SHARE = 0.5
_BACKEND_PATIENCE = 2  # seconds


class _Room(NamedTuple):
    window: int
    scale: float = USUAL_SCALE


async def measure(gateway: Gateway, tenant: str, spec: PinSpec, replaces: str | None = None) -> PinSize:
    """`replaces` is the pin that `spec` would be a new version of."""

    def read(connection: Connection) -> tuple[list[Pin], list[_Room]]:
        registry = pins.Registry(connection, gateway.database, tenant, files=gateway.services.file_keys)
        namesake = registry.named(spec)
        replaced = {replaces, namesake.id if namesake else None}
        others = [pin for pin in registry.alongside(spec) if pin.id not in replaced]
        return others, [_Room(*row) for row in registry.recent_windows(spec)]

    others, rooms = await gateway.database.read(read)
    room = min(rooms, default=None) or await _reported_room(gateway)
    scale = room.scale if room else USUAL_SCALE
    draft = Pin("", spec.kind, "registry", spec.text, placement=spec.placement)
    own, together = await asyncio.to_thread(lambda: (counter()(spec.text), _block_tokens([*others, draft])))
    budget = gateway.settings.profiles[gateway.settings.profile].budget
    window = min(filter(None, [room and room.window, budget]), default=None)
    return _judged(round(own * scale), round(together * scale), window)


def _block_tokens(together: Sequence[Pin]) -> int:
    return sum(counter()(pin_block(together, placement)) for placement in PLACEMENTS)


async def _reported_room(gateway: Gateway) -> _Room | None:
    """Before the tenant's first turn, only the settings or the backend can say."""
    if configured := [backend.window for backend in gateway.settings.all_backends() if backend.window]:
        return _Room(min(configured))
    with suppress(ApiError, TimeoutError):
        async with asyncio.timeout(_BACKEND_PATIENCE):
            model = await gateway.services.models.find("", {})
            return _Room(await model.window({}))
    return None


def _judged(tokens: int, together: int, window: int | None) -> PinSize:
    if not window or together <= window * _LARGE_SHARE:
        return PinSize(tokens=tokens, together=together, window=window, fits=True if window else None, warning=None)
    fits = together <= window * _FULL_SHARE
    effect = "Little is left for the conversation." if fits else "Every request that it applies to would be refused."
    warning = (
        f"This pin takes about {tokens:,} tokens, and {together:,} with all else that is pinned beside it. "
        f"The window has {window:,}. {effect}"
    )
    return PinSize(tokens=tokens, together=together, window=window, fits=fits, warning=warning)
