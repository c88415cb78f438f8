"""The snapshots that `pinfold rollout` writes, and the token sequences that training makes of them."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from jinja2 import TemplateError

# ----------------------------------------------------------------------------------------------------------------------
# The file that `pinfold rollout` writes and `pinfold train model` reads.
#
# It has one `SnapshotRecord` a line, in the conversational prompt-completion layout of Hugging Face's trainers, and
# `datasets.load_dataset("json", data_files=FILE)` loads it.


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


# ----------------------------------------------------------------------------------------------------------------------
# Turns a snapshot into token sequences, with the places that carry loss.


@dataclass
class Pass:
    """The input of one forward pass."""

    ids: list[int]
    targets: list[int] = field(default_factory=list)
    """The places in `ids` of the tokens that the policy sampled."""
    recorded: dict[int, float] = field(default_factory=dict)
    """The backend's log-probabilities, by index into `targets`."""


def passes(record: SnapshotRecord, tokenizer: Any) -> list[Pass]:
    """Every reply is scored after exactly the prompt that it was sampled from.

    Replies share a pass while each prompt's tokens extend the last. Templates break that when they drop old reasoning
    or write a call differently from the model.
    """
    messages = [_for_template(message) for message in (*record.prompt, *record.completion)]
    options = {**json.loads(record.template_kwargs), "tools": json.loads(record.tools) or None, "tokenize": False}

    def render(end: int, opened: bool) -> str:
        try:
            return str(tokenizer.apply_chat_template(messages[:end], **{**options, "add_generation_prompt": opened}))
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses a snapshot of {record.group}: {error}") from error

    found: list[Pass] = []
    for reply in record.sampled:
        place = len(record.prompt) + reply.index
        text = render(place, True)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        ids = reply.token_ids or tokenizer.encode(_after(text, render(place + 1, False)), add_special_tokens=False)
        if not all(0 <= token < len(tokenizer) for token in ids):
            raise ValueError(f"a snapshot of {record.group} was sampled with another model's vocabulary")
        if not found or prompt[: len(found[-1].ids)] != found[-1].ids:
            found.append(Pass([]))
        current = found[-1]
        if reply.token_ids and len(reply.logprobs) == len(ids):
            current.recorded.update(enumerate(reply.logprobs, len(current.targets)))
        current.targets += range(len(prompt), len(prompt) + len(ids))
        current.ids = [*prompt, *ids]
    return found


def _after(prompt: str, whole: str) -> str:
    if not whole.startswith(prompt) or not whole[len(prompt) :].strip():
        raise ValueError("the snapshots have no token ids, and this chat template does not show where a reply starts")
    return whole[len(prompt) :].rstrip()


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """As a server prepares it: templates expect text for content and an object for a call's arguments."""
    calls = []
    for call in message.get("tool_calls") or []:
        function = dict(call.get("function") or {})
        with suppress(ValueError, TypeError):
            function["arguments"] = json.loads(function.get("arguments") or "{}")
        calls.append({**call, "function": function})
    present = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    return {"content": "", **present, **({"tool_calls": calls} if calls else {})}
