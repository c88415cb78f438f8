"""Hosted services, known by their addresses. What is not stated here is learnt from a service's first refusal."""

from pinfold.backends.dialects.base import Dialect
from pinfold.wire.outgoing import Habits

_NO_SALT = frozenset({"cache_salt"})
_OPENAI = Habits(refused=_NO_SALT, output_field="max_completion_tokens", late_system=True)

HOSTED = (
    Dialect("Anthropic", hosts=["api.anthropic.com"], habits=Habits(refused=_NO_SALT), key_header="x-api-key"),
    Dialect("OpenAI", hosts=["api.openai.com", "*.api.openai.com"], habits=_OPENAI),
    Dialect("Azure", hosts=["*.openai.azure.com", "*.cognitiveservices.azure.com", "*.ai.azure.com"], habits=_OPENAI),
    Dialect("Gemini", hosts=["generativelanguage.googleapis.com"], habits=Habits(refused=_NO_SALT)),
    Dialect("OpenRouter", hosts=["openrouter.ai"], keeps_breakpoints=True),
    Dialect("DeepSeek", hosts=["api.deepseek.com"]),
)
