"""Stateless agents on the official SDKs, one for each client API, that a test can drive in the same way."""

import json
import uuid
from functools import cache
from typing import NamedTuple

import anthropic
import openai

from pinfold.lab.scripted import MODEL, calling
from tests.support.rig import SYSTEM, build_log, user

NAMES = ("shell", "mail")
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def thinking(reply, thought="Let me think."):
    return reply | {"reasoning_content": f"{thought} ({uuid.uuid4().hex[:6]})"}


@cache
def _connections(sdk):
    """Shared, since making a client takes longer than a turn."""
    return sdk.DefaultHttpxClient(trust_env=False, headers={"connection": "close"})


class Outcome(NamedTuple):
    reply: object
    """What the client will send back: a message, a list of blocks or a list of items."""
    said: str
    calls: list
    """The id, name and arguments of each."""
    turn: str
    sent: list
    """What the backend accepted for it."""

    @property
    def seen(self):
        return self.sent[-1].text


class SdkAgent:
    def __init__(self, rig, task="Find out why the build fails.", key="none"):
        self.rig, self.id, self.key = rig, uuid.uuid4().hex, key
        self.headers = {"x-pinfold-conversation": self.id}
        self.history = [{"role": "user", "content": task}]

    def send(self, *replies, stream=False, **fields):
        backend = self.rig.backend
        backend.queue.clear()
        backend.queue.extend(replies)
        start = len(backend.received)
        reply, said, calls, headers = self._request(stream, fields)
        return Outcome(reply, said, calls, headers["x-pinfold-turn"], backend.received[start:])

    def step(self, output="ok", *replies, **fields):
        """Adds the reply, by default a shell call. `output` is the result of each call, or else what the user says."""
        replies = replies or [thinking(calling("shell", command=f"make part-{len(self.history)}"))]
        outcome = self.send(*replies, **fields)
        self._add(outcome.reply, [id for id, *_ in outcome.calls], output)
        return outcome

    def work(self, steps=20, **fields):
        """20 steps are about two windows. Every other one is streamed."""
        return [self.step(build_log(len(self.history)), stream=bool(n % 2), **fields) for n in range(steps)]

    def _openai(self):
        return self.rig.sdk(default_headers=self.headers, api_key=self.key, http_client=_connections(openai))

    def pin(self, words, **more):
        return self.rig.api("POST", "/pins", {"kind": "policy", "text": words, "conversation": self.id, **more})["id"]

    def events(self, type=None):
        query = {"type": type} if type else {}
        return self.rig.api("GET", f"/conversations/{self.id}/events", limit=1000, **query)["data"]

    def assert_audit_is_clean(self):
        report = self.rig.api("GET", f"/conversations/{self.id}/audit")
        assert all(report[name]["ok"] is True for name in ("presence", "attribution", "replay")), report


class ChatAgent(SdkAgent):
    def _request(self, stream, fields):
        tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in NAMES]
        request = {"model": MODEL, "messages": [SYSTEM, *self.history], "tools": tools, "max_tokens": 256} | fields
        completions = self._openai().chat.completions
        response = completions.with_raw_response.create(**request, stream=stream)
        message = _assembled(response.parse()) if stream else response.parse().choices[0].message.to_dict()
        made = [(call["id"], call["function"]) for call in message.get("tool_calls") or []]
        calls = [(id, function["name"], json.loads(function["arguments"])) for id, function in made]
        return message, message.get("content") or "", calls, response.headers

    def _add(self, reply, ids, output):
        results = [{"role": "tool", "tool_call_id": id, "content": output} for id in ids]
        self.history += [reply, *(results or [user(output)])]


def _assembled(chunks):
    """As a client does that keeps every field: strings and lists are joined, and calls go by their index."""
    message, calls = {}, {}
    for delta in (choice.delta.to_dict() for chunk in chunks for choice in chunk.choices):
        for piece in delta.pop("tool_calls", None) or []:
            call, function = calls.setdefault(piece.pop("index"), {"function": {}}), piece.pop("function", {})
            call |= piece
            for name, value in function.items():
                call["function"][name] = call["function"].get(name, "") + value
        for name, value in delta.items():
            message[name] = message[name] + value if name in message else value
    return message | ({"tool_calls": list(calls.values())} if calls else {})


class MessagesAgent(SdkAgent):
    """Its cache breakpoint moves to the newest block, as Claude Code's does."""

    def sdk(self, **options):
        options = {"api_key": self.key, **options}
        options |= {"base_url": self.rig.origin, "default_headers": self.headers, "max_retries": 0}
        return anthropic.Anthropic(http_client=_connections(anthropic), **options)

    def _request(self, stream, fields):
        *earlier, last = self.history
        blocks = [text(last["content"])] if isinstance(last["content"], str) else last["content"]
        messages = [*earlier, last | {"content": [*blocks[:-1], blocks[-1] | CACHED]}]
        tools = [{"name": name, "input_schema": {"type": "object"}} for name in NAMES]
        request = {"model": MODEL, "max_tokens": 256, "system": [text(SYSTEM["content"], **CACHED)], "tools": tools}
        request |= {"messages": messages, **fields}
        if stream:
            with self.sdk().messages.stream(**request) as events:
                headers, self.message = events.response.headers, events.get_final_message()
        else:
            response = self.sdk().messages.with_raw_response.create(**request)
            headers, self.message = response.headers, response.parse()
        content = [block.model_dump(exclude_none=True) for block in self.message.content]
        calls = [(block["id"], block["name"], block["input"]) for block in content if block["type"] == "tool_use"]
        return content, "".join(block.get("text", "") for block in content), calls, headers

    def _add(self, reply, ids, output):
        results = [{"type": "tool_result", "tool_use_id": id, "content": output} for id in ids]
        self.history += [{"role": "assistant", "content": reply}, {"role": "user", "content": results or output}]


class ResponsesAgent(SdkAgent):
    def _request(self, stream, fields):
        tools = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in NAMES]
        request = {"model": MODEL, "instructions": SYSTEM["content"], "input": self.history, "tools": tools}
        request |= {"store": False, "max_output_tokens": 256, **fields}
        responses = self._openai().responses
        response = responses.with_raw_response.create(**request, stream=stream)
        self.response = list(response.parse())[-1].response if stream else response.parse()
        items = [item.to_dict(exclude_none=True) for item in self.response.output]
        made = [item for item in items if item["type"] == "function_call"]
        calls = [(item["call_id"], item["name"], json.loads(item["arguments"])) for item in made]
        return items, self.response.output_text, calls, response.headers

    def _add(self, reply, ids, output):
        results = [{"type": "function_call_output", "call_id": id, "output": output} for id in ids]
        self.history += [*reply, *(results or [user(output)])]


AGENTS = {"chat": ChatAgent, "messages": MessagesAgent, "responses": ResponsesAgent}
