"""What is known of hosted models without calling them: their windows and their prices."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pinfold.backends.dialects import positive
from pinfold.core.json import Json
from pinfold.core.prices import Price, Tariff

# ----------------------------------------------------------------------------------------------------------------------
# The offline table of hosted models that ships in `genai-prices`.
#
# Loading it takes a quarter of a second and 8 MB. So these functions belong off the event loop, and a gateway in front
# of
# a local server never calls them.

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# Only their makers run these, so behind a hosted proxy the maker's figures hold. Anybody can run an open model.
_CLOSED_MODEL = re.compile(r"claude|gemini|grok|gpt-\d|o\d\b", re.IGNORECASE)
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home", ".home.arpa", ".svc", ".ts.net")


def may_be_hosted(url: str) -> bool:
    """Whether this is a public HTTPS address, as every service's is. Elsewhere a model has any name its owner likes."""
    address = urlsplit(url)
    host = (address.hostname or "").rstrip(".")
    is_domain = "." in host and host.rpartition(".")[2][:1].isalpha()
    return address.scheme == "https" and is_domain and not host.endswith(_PRIVATE_DOMAINS)


def find_models(url: str, name: str) -> Iterator["ModelInfo"]:
    """A model as the service at this address offers it, and then as its maker does."""
    if may_be_hosted(url):
        addresses = (url, None) if _CLOSED_MODEL.match(_bare(name)) else (url,)
        yield from filter(None, (_find_model(address, name) for address in addresses))


def _find_model(url: str | None, name: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    # The table's own search remembers every name that it is asked for, and clients choose the names.
    providers, name = get_snapshot().providers, name.lower()
    if url:
        provider = next((p for p in providers if re.match(p.api_pattern, url)), None)
        name = name.removeprefix("models/")
    else:
        name = _bare(name)
        provider = next((p for p in providers if p.model_match and p.model_match.is_match(name)), None)
    return provider.find_model(name, all_providers=providers) if provider else None


def find_tariff(url: str, name: str, *, long_cache: bool = False) -> Tariff | None:
    """Today's prices, in US dollars. With `long_cache`, a cache write is priced as one that lasts an hour."""
    model = next(find_models(url, name), None)
    if not model:
        return None
    listed = model.get_prices(datetime.now(UTC))
    rates = {
        "input": listed.input_mtok,
        "cached": listed.cache_read_mtok,
        "cache_write": (long_cache and listed.cache_write_1h_mtok) or listed.cache_write_mtok,
        "output": listed.output_mtok,
    }
    if rates["input"] is None or rates["output"] is None:
        return None

    def price_above(size: int) -> Price:
        return Price.model_validate({kind: _rate_above(size, rate) for kind, rate in rates.items()})

    starts = sorted({tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())})
    return Tariff(price_above(0), [(start, price_above(start)) for start in starts])


def _bare(name: str) -> str:
    """Without the prefix that a proxy routes by, as in `anthropic/claude-sonnet-4-5`."""
    return name.rpartition("/")[2]


def _rate_above(size: int, rate: Any) -> Any:
    """The table gives a rate as a number, or as a base with tiers."""
    if not hasattr(rate, "tiers"):
        return rate
    return next((tier.price for tier in reversed(rate.tiers) if size >= tier.start), rate.base)


# ----------------------------------------------------------------------------------------------------------------------
# The window of a model on a hosted service or behind a proxy: from its entry in the listing, or from a table.

_WINDOW_FIELDS = (
    "max_input_tokens",  # Anthropic, LiteLLM
    "context_length",  # OpenRouter, Together, Fireworks
    "context_window",  # Groq
    "max_context_length",  # Mistral
)


def listed_window(entry: Json) -> int | None:
    return next(filter(None, (positive(entry, name) for name in _WINDOW_FIELDS)), None)


def listed_output_cap(entry: Json) -> int | None:
    """Anthropic's `max_tokens` is one. Beside no `max_input_tokens`, that name may mean the whole window."""
    anthropics = positive(entry, "max_tokens") if "max_input_tokens" in entry else None
    return anthropics or positive(entry, "max_completion_tokens") or positive(entry, "max_output_tokens")


def tabled_window(url: str, name: str) -> int | None:
    """From the offline table: as the service at this address offers the model, or else as its maker does."""
    return next((model.context_window for model in find_models(url, name) if model.context_window), None)
