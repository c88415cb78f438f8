"""What a model's tokens cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

CACHE_SECONDS = 300
"""How long hosted APIs keep a prompt in their cache, unless a request asks for longer."""

_Rate = Annotated[float, Field(ge=0, le=10**9, allow_inf_nan=False)]


class Tokens(NamedTuple):
    """The tokens of one call, or the sum over many."""

    prompt: int = 0
    """The whole prompt, including what was read from a cache or written to one."""
    cached: int = 0
    written: int = 0
    output: int = 0


class Price(BaseModel):
    """The prices of a million tokens of each kind."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    input: _Rate = Field(description="For prompt tokens that were neither read from the cache nor written to it.")
    cached: _Rate | None = Field(default=None, description="For tokens read from the cache. Default: as `input`.")
    cache_write: _Rate | None = Field(default=None, description="For tokens written to the cache. Default: as `input`.")
    output: _Rate = Field(description="For the reply's tokens, reasoning included.")

    @property
    def hit(self) -> float:
        return self.input if self.cached is None else self.cached

    @property
    def miss(self) -> float:
        """The price of input that is not in the cache, and is put there."""
        return self.input if self.cache_write is None else self.cache_write

    def charge(self, tokens: Tokens) -> float:
        plain = tokens.prompt - tokens.cached - tokens.written
        prompt = plain * self.input + tokens.cached * self.hit + tokens.written * self.miss
        return (prompt + tokens.output * self.output) / 10**6


USUAL_PRICE = Price(input=1, cached=0.1, cache_write=1.25, output=5)
"""The ratios that hosted APIs commonly charge, for weighing prompts where no price is known. It is never a bill."""


@dataclass(frozen=True)
class Tariff:
    """A model's prices. Some providers charge more for all of a call once its prompt passes a size."""

    base: Price
    tiers: Sequence[tuple[int, Price]] = ()
    """Each size and the price above it, smallest first."""

    def at(self, prompt_tokens: int) -> Price:
        return next((price for start, price in reversed(self.tiers) if prompt_tokens > start), self.base)

    def charge(self, tokens: Tokens) -> float:
        return self.at(tokens.prompt).charge(tokens)


class Terms(NamedTuple):
    """How a turn's calls are billed."""

    tariff: Tariff | None = None
    cache_expired: bool = False
    """Whether the branch has been idle for longer than the backend keeps a prompt."""
