"""How long a backend keeps a request's prompt in its cache."""

import re
from collections.abc import Sequence

# Anthropic's `cache_control` and OpenAI's `prompt_cache_options`. Inside a message's text the quotes would be escaped.
_TTL = re.compile(rb'"ttl"\s*:\s*"(\d{1,3})([mh])"')
_UNIT_SECONDS = {b"m": 60, b"h": 3600}
_ENDS = 3


def asked_lifetime(body: Sequence[bytes]) -> int:
    """The seconds that a client's body asks for, else 0. It is cut at its messages, and clients mark its two ends."""
    found = (match for fragment in (*body[:_ENDS], *body[_ENDS:][-2 * _ENDS :]) for match in _TTL.finditer(fragment))
    return max((int(match[1]) * _UNIT_SECONDS[match[2]] for match in found), default=0)
