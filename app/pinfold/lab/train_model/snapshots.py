"""The file that `pinfold rollout` writes and `pinfold train model` reads. docs/training.md describes it."""

from typing import Any, Literal

import msgspec


class Sampled(msgspec.Struct):
    """A reply that the policy wrote. Nothing else in a completion carries loss."""

    index: int
    """Its place in the completion."""
    token_ids: list[int] = []
    """Empty if the backend does not give them."""
    logprobs: list[float] = []


class SnapshotRecord(msgspec.Struct, kw_only=True):
    """One snapshot. Free-form objects are JSON text, since columnar loaders would merge their keys across rows."""

    run: str = ""
    """A digest of the settings that it was sampled under."""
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
