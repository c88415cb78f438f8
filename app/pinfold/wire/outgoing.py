"""A chat prompt on its way to a backend: what an encoder for any API is given, and what they all do alike."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from pinfold.core.caches import Cache, Caches
from pinfold.core.json import Json, dump, load
from pinfold.wire.api import Api
from pinfold.wire.body import Body, Fragments, Payload, assemble, invalid
from pinfold.wire.chat.message import in_user_role

# Fields that only tune or label a call, so that the reply has the same shape without them.
HINTS = frozenset(
    {
        *("cache_salt", "stream_options", "chat_template_kwargs", "continue_final_message", "add_generation_prompt"),
        *("temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty", "parallel_tool_calls"),
        *("reasoning", "reasoning_content", "reasoning_effort", "output_config", "verbosity", "prediction", "include"),
        *("user", "safety_identifier", "metadata", "store", "service_tier", "request_id", "session_id"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }
)
# Chat's fields that ask for a kind of reply which no other API gives, each with the values that ask for nothing.
_CHAT_ONLY: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    **dict.fromkeys(("audio", "functions", "function_call", "structured_outputs", "web_search_options"), ()),
}


class Change(NamedTuple):
    """A difference from the client's request that is no edit. It is logged as `request.<name>`."""

    name: str
    reason: str
    data: dict[str, Any]


TOOLS_KEPT_LOADED = Change("tools_kept_loaded", "the result that loaded them has left the prompt", {})


class Habits(Struct, frozen=True):
    """How a backend departs from its API, as its dialect says or its refusals have shown."""

    refused: frozenset[str] = frozenset()
    """The fields that it does not know. They are left out where the gateway wrote them."""
    output_field: str = "max_tokens"
    """Chat has two names for the output limit. Ollama knows only this one, and OpenAI's reasoning models the other."""
    output_cap: int | None = None
    late_system: bool | None = None
    """Whether it takes a system message after the start. None if that is not known."""
    drops_void_thinking: bool = False
    """Whether to ask it to drop thinking that an edit has parted from its signed prefix, instead of refusing."""
    thinks: bool = True
    """False for one turn whose waiting call has lost its thinking, which older models refuse unless thinking is off."""
    void_through: str = ""
    """The `fingerprint` of the newest thinking that it will not take back. That and all before it are left out."""
    codex_only: bool = False
    """Whether it takes only requests like Codex's: streamed, and with `instructions` unless in their lite form."""


class NativeRequest(NamedTuple):
    """A client's request in the backend's own API."""

    fields: Mapping[str, bytes]
    """Its top-level values, to build on."""
    verbatim: Payload | None = None
    """Its bytes, unless they hold something that only the gateway understands."""
    items: Sequence[bytes] = ()
    """The entries of its history, as they stand in `verbatim`."""
    secrets: Sequence[bytes] = ()
    """Members of its objects, as `"name":value`, that hold the keys to a hosted tool. They are sent but not stored."""
    moved_up: Mapping[str, bytes] = {}
    """Top-level values that replace its own when the history is written anew, without the entries that set them."""
    opening: Sequence[Json] = ()
    """The entries that lead its history, and that chat form merges into one system message."""
    tools_entry: Json | None = None
    """The first entry of its history, if that lists its tools and it has no `tools`, as in Codex's Responses Lite."""


class Outgoing(Struct, frozen=True, dict=True):
    prompt: Body
    """In chat form."""
    request: Body | None = None
    """The client's request in chat form. None for a question of the gateway's own."""
    original: NativeRequest | None = None
    client_api: Api | None = None
    habits: Habits = field(default_factory=Habits)
    protects: bool = True
    """False under a profile that adds no pins, which leaves the provider's own compaction alone."""
    is_side_call: bool = False
    has_late_system: bool = False
    """Whether a system message follows the start of the conversation."""
    tail: str = ""
    """The block of pins that ends the prompt. It moves on with every turn, so no cache may include it."""
    output_room: int = 4096
    """The output limit for an API that requires one, where the client set none."""
    cache: Cache[bytes, Any] = field(default_factory=lambda: Caches(0).new())
    """For an encoder to keep what it made of each message in."""

    @cached_property
    def options(self) -> Json:
        return _options(self.prompt)

    def rewritten(self) -> "Outgoing":
        """This prompt, marked so that its history is written anew and not sent as it came."""
        if not (self.original and self.original.moved_up):
            return self
        fields = {**self.original.fields, **self.original.moved_up}
        return replace(self, original=self.original._replace(fields=fields, verbatim=None, moved_up={}))

    def messages(self, changes: list[Change], *, presume_late_system: bool = True) -> list[bytes]:
        """The prompt's messages, in roles that the backend takes."""
        takes_late_system = presume_late_system if self.habits.late_system is None else self.habits.late_system
        if takes_late_system or not self.has_late_system or (self.original and not self.protects):
            return self.prompt.items
        changes.append(Change("system_as_user", "the backend takes a system message only at the start", {}))
        return in_user_role(self.prompt.items)

    def fields(self, translate: Callable[[Json], Json]) -> dict[str, bytes]:
        """The top-level values in the backend's API, but for the messages and tools.

        `translate` writes chat's options in that API. A client that speaks it too keeps its own values, except where
        the gateway's changes to the chat form translate differently.
        """
        ours = translate(self.options)
        if not (self.original and self.request):
            return {name: dump(value) for name, value in ours.items()}
        theirs, fields = translate(_options(self.request)), dict(self.original.fields)
        fields |= {name: dump(value) for name, value in ours.items() if theirs.get(name) != value}
        return {name: value for name, value in fields.items() if name in ours or name not in theirs}

    def tools(self, translate: Callable[[Json, str], Json], name_of: Callable[[Json], str]) -> bytes | None:
        """The tools in the backend's API. A client that speaks it too keeps its own definitions."""
        prompt = self.prompt.fields.get("tools", b"null")
        if self.original and self.request and prompt == self.request.fields.get("tools", b"null"):
            return self.original.fields.get("tools")
        wanted = {_chat_name(tool): (tool, f"tools[{index}]") for index, tool in enumerate(load(prompt) or [])}
        kept, declared = [], set()
        if self.original and self.request:
            declared = set(map(_chat_name, load(self.request.fields.get("tools", b"null")) or []))
            own = load(self.original.fields.get("tools", b"null")) or []
            deferred = declared - wanted.keys()
            # A tool that the provider defers itself costs nothing, and the history may refer to it.
            kept = [tool for tool in own if name_of(tool) not in deferred or tool.get("defer_loading")]
        tools = kept + [translate(*found) for name, found in wanted.items() if name not in declared]
        return dump(tools) if tools else None

    @property
    def tool_names(self) -> set[str]:
        """The names, in chat form, of the tools that the model is to see."""
        return set(map(_chat_name, load(self.prompt.fields.get("tools", b"null")) or []))

    @property
    def deferred_tools(self) -> set[str]:
        """The names, in chat form, of the client's tools that the prompt leaves out."""
        sent = self.prompt.fields.get("tools", b"null")
        declared = self.request.fields.get("tools", b"null") if self.request else sent
        if sent.startswith(declared[:-1]):
            return set()
        return set(map(_chat_name, load(declared) or [])) - self.tool_names

    def check_translatable(self, api: str, translated: Collection[str] = ()) -> None:
        """Refuses a client's field that only chat can honour. A side call goes on without such fields."""
        for name, harmless in _CHAT_ONLY.items():
            asks = name not in translated and self.options.get(name) not in (None, *harmless)
            if asks and not (self.is_side_call or self.original):
                raise invalid(name, f"cannot be translated for a backend that speaks {api}.", "unsupported")

    def void_thinking(self, fingerprints: list[str]) -> set[str]:
        """The fingerprints of the prompt's signed thinking that the backend will not take back."""
        newest = self.habits.void_through
        return set(fingerprints[: fingerprints.index(newest) + 1] if newest in fingerprints else ())

    def as_it_came(self, fields: dict[str, bytes], changes: list[Change], history: str) -> Payload | None:
        """The client's own bytes, with these top-level values. None if the history has to be written anew."""
        original, rewritten = self.original, any(change.name == "system_as_user" for change in changes)
        if not (original and original.verbatim and self.request) or rewritten or self.habits.void_through:
            return None
        if self.prompt.items != self.request.items:
            return None
        if fields == original.fields:
            return original.verbatim
        return Payload.joined(assemble(fields, original.items, history if original.items else ""))

    def stored(self, encoded: "Encoded") -> Fragments:
        """The bytes that were sent, as the log may hold them."""
        return without_secrets(encoded.body.fragments, self.original.secrets if self.original else ())


class Encoded(NamedTuple):
    body: Payload
    changes: list[Change]
    features: Mapping[str, str] = {}
    """What the body needs switched on: for a header that holds a list, the entry to add to it."""


def fingerprint(signature: object) -> str:
    return hashlib.sha256(dump(signature)).hexdigest()[:16]


def passed_options(options: Json, translated: Collection[str], hints: Collection[str] = ()) -> Json:
    """The options that chat does not define, which pass as themselves, and those `hints` that the other API shares."""
    chat_own = {*HINTS, *_CHAT_ONLY, *translated} - {*hints}
    return {name: value for name, value in options.items() if name not in chat_own and value is not None}


def lost_options(outgoing: Outgoing, translated: Collection[str], hints: Collection[str]) -> set[str]:
    """The options that `passed_options` leaves out and nothing translates. A client of the same API loses none."""
    kept = {*translated, *passed_options(outgoing.options, translated, hints)}
    lost = {name for name, value in outgoing.options.items() if name not in kept and value is not None}
    return set() if outgoing.original else lost


def untranslated(names: Collection[str]) -> list[Change]:
    """`names` must be the API's own words, since events outlive erasure."""
    change = Change("untranslated", "the backend's API has no place for these", {"fields": sorted(names)})
    return [change] if names else []


def adapt_fields(fields: dict[str, bytes], outgoing: Outgoing, limits: Collection[str]) -> list[Change]:
    """Removes the fields that the backend refuses and lowers an output limit that is above its cap, in place."""
    habits, changes = outgoing.habits, []
    clients = outgoing.original.fields if outgoing.original else {}
    if refused := sorted(name for name in habits.refused & fields.keys() if clients.get(name) != fields[name]):
        for name in refused:
            del fields[name]
        fields |= {name: clients[name] for name in refused if name in clients}
        changes.append(Change("withheld", "the backend refuses these fields", {"fields": refused}))
    cap = habits.output_cap if outgoing.protects else None
    if cap and (high := [name for name in limits if isinstance(v := load(fields.get(name, b"0")), int) and v > cap]):
        fields |= dict.fromkeys(high, dump(cap))
        changes.append(Change("output_capped", "the model writes no more than this", {"fields": high, "sent": cap}))
    return changes


def without_secrets(fragments: Fragments, secrets: Sequence[bytes]) -> Fragments:
    for secret in secrets:
        for member in (b"," + secret, secret + b",", secret):  # the last, first or only one of its object
            fragments = tuple(fragment.replace(member, b"") for fragment in fragments)
    return fragments


def secrets_in(entries: object, names: Collection[str]) -> list[bytes]:
    """These members of each object in a list, for `NativeRequest.secrets`."""
    objects = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    return [dump({name: entry[name]})[1:-1] for entry in objects for name in names if entry.get(name)]


def merged(changes: Iterable[Change]) -> list[Change]:
    """One change for each name. Both sides of a translation may have fields to name."""
    by_name: dict[str, Change] = {}
    for change in changes:
        if (earlier := by_name.get(change.name)) and "fields" in change.data:
            change = change._replace(data={"fields": sorted({*earlier.data["fields"], *change.data["fields"]})})
        by_name[change.name] = change
    return list(by_name.values())


def compaction_off(names: list[str]) -> list[Change]:
    reason = "the provider's own compaction or truncation could swallow a pin"
    return [Change("compaction_off", reason, {"fields": names})] if names else []


def thinking_removed(count: int) -> list[Change]:
    reason = "the provider would refuse this thinking, which an edit has parted from its place"
    return [Change("thinking_removed", reason, {"blocks": count})] if count else []


def _options(body: Body) -> Json:
    return {name: load(raw) for name, raw in body.fields.items() if name not in ("messages", "tools")}


def _chat_name(tool: Json) -> str:
    function = tool.get("function") or tool.get("custom")
    return str(function.get("name") if isinstance(function, dict) else tool.get("type"))
