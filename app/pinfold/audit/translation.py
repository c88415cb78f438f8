"""Whether the bytes that left say what the prompt in chat form says, where a backend needed them written otherwise."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pinfold.audit.causes import fact
from pinfold.audit.commits import LoggedCommit
from pinfold.audit.findings import Findings
from pinfold.core.json import Json, dump, load
from pinfold.protect.readers import Reading, read
from pinfold.store.records import Damaged

_FIELD_CHARACTERS = 40
_SYSTEM_AS_USER = re.compile(r"\[pinfold: (?:a system message from the application[^\]]*|end of the system message)\]")
_MEDIA_AS_USER = re.compile(r"\[pinfold: (?:attachments of th[^\]]*|end of the attachments)\]")
_TEXT_RESULTS = (None, "function_call_output", "custom_tool_call_output", "local_shell_call_output")


def check(commit: LoggedCommit, findings: Findings) -> None:
    snapshot = commit.snapshot
    if not snapshot.prompt or (snapshot.sent == snapshot.received and snapshot.prompt == snapshot.request):
        return
    try:
        sent_bytes, chat = b"".join(snapshot.sent), load(b"".join(snapshot.prompt))
        sent, prompt = read(commit.api, sent_bytes), read("chat", dump(chat))
        plain = read("chat", dump({"messages": list(_plain_messages(chat["messages"]))}))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Damaged(f"a stored body is not a {commit.api} request") from None
    texts = [text for _, text in sent.messages]
    if "system_as_user" in commit.causes.standing:
        texts = [piece for text in texts for piece in _SYSTEM_AS_USER.split(text)]
    if "media_as_user" in commit.causes.standing:
        texts = [piece for text in texts for piece in _MEDIA_AS_USER.split(text)]
    is_within = _in_any_order if "reordered" in commit.causes.standing else _in_order
    if not is_within(texts, [text for _, text in prompt.messages]):
        findings.add("unexplained_message", "The bytes that were sent hold text that the prompt lacks.", commit.turn)
    if not is_within([text for _, text in plain.messages], texts):
        findings.add("unexplained_message", "Text of the prompt is not in the bytes that were sent.", commit.turn)
    if _arguments(sent) != _arguments(plain):
        findings.add("unexplained_message", "The calls that were sent are not those of the prompt.", commit.turn)
    for name in _changed_fields(commit, chat, json.loads(sent_bytes)):
        findings.add(
            "unexplained_field",
            f"The field `{name[:_FIELD_CHARACTERS]}` was changed, and no event says so.",
            commit.turn,
        )


def _plain_messages(messages: list[Json]) -> Iterator[Json]:
    """Without what goes back to its own API as a structure, and is text only in chat form: documents, shell runs."""
    for message in messages:
        own = message.get("native_responses")
        if isinstance(own, dict) and own.get("type") not in _TEXT_RESULTS:
            continue
        content = message.get("content")
        if isinstance(content, list):
            content = [part for part in content if not (isinstance(part, dict) and "native_messages" in part)]
        calls = message.get("tool_calls") or []
        functions = [call for call in calls if call.get("native_responses", {}).get("type") in (None, "function_call")]
        yield {**message, "content": content or message.get("refusal"), "tool_calls": functions}


def _in_order(texts: Iterable[str], among: Iterable[str]) -> bool:
    """Line breaks and spaces are left out, since APIs differ in how they join the parts of a message."""
    whole, at = "".join("".join(among).split()), 0
    for text in texts:
        wanted = "".join(text.split())
        if (at := whole.find(wanted, at)) < 0:
            return False
        at += len(wanted)
    return True


def _in_any_order(texts: Iterable[str], among: Iterable[str]) -> bool:
    """Whether each word of `texts` is there, as many times."""
    return not Counter(" ".join(texts).split()) - Counter(" ".join(among).split())


def _arguments(reading: Reading) -> list[Any]:
    """Of each call, as a value. Names are left out, as chat joins a namespace to them."""

    def value(arguments: Any) -> Any:
        try:
            parsed = json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
        except (ValueError, RecursionError):
            parsed = None
        return parsed if isinstance(parsed, dict) else {"invalid_json": arguments}

    return [value(arguments) for _, arguments in reading.calls]


def _changed_fields(commit: LoggedCommit, chat: Json, sent: Json) -> list[str]:
    """Those without an event. Only fields that have one name on both sides can be compared."""
    named = {name for event in commit.causes.standing.values() for name in fact(event, "fields") or ()}
    shared = chat.keys() | sent.keys() if commit.api == "chat" else chat.keys() & {"model", "temperature", "top_p"}
    return sorted(name for name in shared - named - {"messages"} if chat.get(name) != sent.get(name))
