"""Plain HTTP clients, which hide nothing by retrying."""

import json
from contextlib import contextmanager
from typing import NamedTuple

CHAT = "/v1/chat/completions"


def user(text):
    return {"role": "user", "content": text}


def body(text="Hello.", **fields):
    return {"model": "m", "messages": [user(text)], **fields}


def events(response):
    return (
        json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:") and line != "data: [DONE]"
    )


class Outcome(NamedTuple):
    text: str
    finish_reason: str | None
    error: dict | None


def outcome(chunks):
    text, finish_reason, error = "", None, None
    for chunk in chunks:
        error = chunk.get("error", error)
        for choice in chunk.get("choices", []):
            text += choice["delta"].get("content") or ""
            finish_reason = choice["finish_reason"] or finish_reason
    return Outcome(text, finish_reason, error)


@contextmanager
def half_read(http, text="Hello."):
    """A stream of `Backend.hold_streams`, read up to where it is held. Gives its turn and its other chunks."""
    with http.stream("POST", CHAT, json=body(text, stream=True)) as response:
        chunks = events(response.raise_for_status())
        assert outcome([next(chunks)]).text == "Half"
        yield response.headers["x-pinfold-turn"], chunks


class Chat:
    """A conversation that resends its history, and sends no id."""

    def __init__(self, name, stream=False):
        self.name, self.stream, self.messages = name, stream, []
        self.replies = {}
        """The text of each turn that was seen to finish."""

    def say(self, http, words=5):
        messages = [*self.messages, user(f"Part {len(self.messages)} from {self.name}: " + "grain " * words)]
        with http.stream("POST", CHAT, json={"model": "m", "messages": messages, "stream": self.stream}) as response:
            turn = response.raise_for_status().headers["x-pinfold-turn"]
            if self.stream:
                self._follow(turn, response)
            else:
                self.replies[turn] = json.loads(response.read())["choices"][0]["message"]["content"]
        self.messages = [*messages, {"role": "assistant", "content": self.replies[turn]}]
        return response

    def _follow(self, turn, response):
        """A reply counts from its finish reason on, even if the connection then breaks."""
        chunks = []
        for chunk in events(response):
            chunks.append(chunk)
            if (so_far := outcome(chunks)).finish_reason:
                self.replies[turn] = so_far.text
