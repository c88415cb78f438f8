"""The terms on which a turn's calls are billed: the model's prices, and the state of the backend's cache."""

import re
import time
from collections.abc import Sequence

from pinfold.backends.models import Model
from pinfold.core.prices import Terms
from pinfold.core.profile import Profile
from pinfold.core.snapshot import CacheState
from pinfold.gateway.costs.price_list import PriceList
from pinfold.gateway.request import TurnRequest

# Anthropic's `cache_control` and OpenAI's `prompt_cache_options`. Inside a message's text the quotes would be escaped.
_TTL = re.compile(rb'"ttl"\s*:\s*"(\d{1,3})([mh])"')
_UNIT_SECONDS = {b"m": 60, b"h": 3600}
_END_FRAGMENTS = 4
_LONG_CACHE_SECONDS = 3600  # from here on, Anthropic charges more for a write


async def find_terms(
    prices: PriceList, request: TurnRequest, profile: Profile, model: Model, before: CacheState | None
) -> Terms:
    asked = _asked_lifetime(request.received or request.chat.fragments)
    tariff = await prices.of(model, long_cache=asked >= _LONG_CACHE_SECONDS)
    expired = before is not None and time.time() - before.used_at > max(asked, profile.cache_seconds)
    return Terms(tariff, expired)


def _asked_lifetime(body: Sequence[bytes]) -> int:
    """The seconds that a body asks the cache to last, else 0. It is cut at its messages, and clients mark its ends."""
    ends = (*body[:_END_FRAGMENTS], *body[_END_FRAGMENTS:][-_END_FRAGMENTS:])
    found = (match for fragment in ends if b'"ttl"' in fragment for match in _TTL.finditer(fragment))
    return max((int(match[1]) * _UNIT_SECONDS[match[2]] for match in found), default=0)
