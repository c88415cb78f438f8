"""The window of a model on a hosted service or behind a proxy: from its entry in the listing, or from a table."""

from pinfold.backends.catalogue import find_models
from pinfold.backends.dialects.base import positive
from pinfold.core.json import Json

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
