"""The file that `pinfold rollout` writes and `pinfold train model` reads. docs/training.md describes it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

T = TypeVar("T")


class Sampled(msgspec.Struct):
    """A reply that the policy wrote. Nothing else in a completion carries loss."""

    index: int
    """Its place in the completion."""
    token_ids: list[int] = []
    """Empty if the backend does not give them."""
    logprobs: list[float] = []


class Record(msgspec.Struct, kw_only=True):
    """One snapshot. Free-form objects are JSON text, since columnar loaders would merge their keys across rows."""

    format: Literal[1] = 1
    group: str
    prompt: list[dict[str, Any]]
    completion: list[dict[str, Any]]
    tools: str = "[]"
    template_kwargs: str = "{}"
    sampled: list[Sampled]
    reward: float
    advantage: float
    rollouts: int = 1

    def __post_init__(self) -> None:
        if not self.prompt or not self.sampled:
            raise ValueError("a snapshot needs a prompt and a sampled reply")
        replies = {index for index, message in enumerate(self.completion) if message.get("role") == "assistant"}
        if any(reply.index not in replies for reply in self.sampled):
            raise ValueError("each sampled index must name an assistant message of the completion")
        msgspec.json.decode(self.tools, type=list[dict[str, Any]])
        msgspec.json.decode(self.template_kwargs, type=dict[str, Any])


def read_lines(path: Path, kind: type[T]) -> Iterator[T]:
    """A JSON Lines file, with errors that name the line."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        yield msgspec.json.decode(line, type=kind)
                except (msgspec.DecodeError, RecursionError) as error:
                    raise ValueError(f"{path}, line {number}: {error}") from error
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
