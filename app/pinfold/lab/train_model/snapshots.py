"""The file that `pinfold rollout` writes and `pinfold train model` reads.

It has one `SnapshotRecord` a line, in the conversational prompt-completion layout of Hugging Face's trainers, and
`datasets.load_dataset("json", data_files=FILE)` loads it.
"""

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
    """The episode, such as `needles/0.3`. Advantages compare snapshots within it."""
    prompt: list[dict[str, Any]]
    """The chat messages as the model first saw them in this snapshot."""
    completion: list[dict[str, Any]]
    """The messages from there to the cut: the model's replies, and what came between them."""
    tools: str = "[]"
    template_kwargs: str = "{}"
    sampled: list[Sampled]
    reward: float
    """The mean reward of the rollouts that pass through this snapshot."""
    advantage: float
    """The reward, standardised within its group."""
    rollouts: int = 1
    """How many rollouts pass through it."""

    def __post_init__(self) -> None:
        if not self.prompt or not self.sampled:
            raise ValueError("a snapshot needs a prompt and a sampled reply")
        replies = {index for index, message in enumerate(self.completion) if message.get("role") == "assistant"}
        if any(reply.index not in replies for reply in self.sampled):
            raise ValueError("each sampled index must name an assistant message of the completion")
        msgspec.json.decode(self.tools, type=list[dict[str, Any]])
        msgspec.json.decode(self.template_kwargs, type=dict[str, Any])
