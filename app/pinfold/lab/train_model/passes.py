"""Turns a snapshot into token sequences, with the places that carry loss."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from pinfold.lab.train_model.snapshots import SnapshotRecord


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
