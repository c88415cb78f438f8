"""The token counts of a reply, under one set of names whichever backend gave them."""

from typing import Any, NamedTuple

from pinfold.core.json import Json

# Where backends report each figure, OpenAI's place first.
_CACHED = (("prompt_tokens_details", "cached_tokens"), ("prompt_cache_hit_tokens",), ("cache_read_input_tokens",))
_CACHE_WRITTEN = (
    ("prompt_tokens_details", "cache_write_tokens"),
    ("prompt_tokens_details", "created_cache_tokens"),  # vLLM
    ("cache_creation_input_tokens",),  # LiteLLM
)


def figure(value: Any, *path: str) -> int | None:
    """A count inside a JSON object. Absent means unknown, not zero."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, int) and 0 <= value < 2**31 else None


class Usage(NamedTuple):
    prompt: int | None
    """The whole prompt, including what was read from a cache or written to one."""
    output: int = 0
    cached: int = 0
    cache_written: int = 0
    reasoning: int = 0
    """The part of the output that was reasoning."""

    @classmethod
    def of(cls, usage: Any) -> "Usage":
        """Reads the `usage` of a chat reply."""
        cached, written = (
            next(filter(None, (figure(usage, *path) for path in paths)), 0) for paths in (_CACHED, _CACHE_WRITTEN)
        )
        reasoning = figure(usage, "completion_tokens_details", "reasoning_tokens") or 0
        return cls(figure(usage, "prompt_tokens"), figure(usage, "completion_tokens") or 0, cached, written, reasoning)

    def as_chat(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.output,
            "total_tokens": (self.prompt or 0) + self.output,
            "prompt_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": self.cache_written},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }
