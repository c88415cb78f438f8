"""The window of a model on a hosted service or behind a proxy: from its entry in the listing, or from a table."""

from pinfold.backends.catalogue import find_model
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
    models = (find_model(address, name) for address in (url, None))
    return next((model.context_window for model in models if model and model.context_window), None)
