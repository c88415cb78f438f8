"""The refusals that say how a backend departs from its API, so that the same prompt can be sent again in its way."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from pinfold.backends.faults import output_cap
from pinfold.core.errors import UpstreamError
from pinfold.wire.outgoing import HINTS, Habits

_OTHER_OUTPUT_FIELD = re.compile(r"max_tokens.{0,60}not supported.{0,80}max_completion_tokens", re.I)
_SYSTEM_FIRST = re.compile(
    r"system messages? (?:must|can only|should) (?:be|appear|come) (?:at the (?:beginning|start)|first)"
    r"|unexpected role \W{0,2}system|role \W{0,2}system\W{0,2} is not (?:supported|allowed)|roles must alternate"
    r"|role \W{0,2}system\W{0,2} must (?:precede|follow)",
    re.I,
)
_BOUND_THINKING = re.compile(r"bound to a different conversation", re.I)
_VOID_THINKING = re.compile(
    r"invalid `?(?:signature|data)`? in `?(?:redacted_)?thinking|thinking`? blocks in the latest assistant message"
    r"|invalid_encrypted_content|encrypted content.{0,200}could not be (?:verified|decrypted)"
    r"|was provided without its required|item with id 'rs_",
    re.I,
)
_LACKS_THINKING = re.compile(r"must start with a thinking block|expected `thinking` or `redacted_thinking`", re.I)
_REFUSES_FIELD = re.compile(
    r"unknown (?:name|field|parameter|argument)|unrecognized|unsupported|not support|not permitted|not allowed"
    r"|extra_forbidden|is deprecated|may only be set to",
    re.I,
)
_WORD = re.compile(r"[a-z_]+")
_STATUSES = (400, 404, 422, 500, 502)  # llama.cpp gives a template's refusal as 500, and an error in a stream is 502
_MOST_CHARACTERS = 20_000  # of an error, which may quote the whole request


class Remedy(NamedTuple):
    habits: Habits
    cause: str
    """For the log."""


def remedies(
    error: UpstreamError, sent: bytes, habits: Habits, signatures: Callable[[], list[str]]
) -> Iterator[Remedy]:
    """What might mend the refusal of `sent`, the likeliest first. `signatures` gives those of its signed thinking."""
    if error.status not in _STATUSES:
        return
    text = error.text[:_MOST_CHARACTERS]
    if _OTHER_OUTPUT_FIELD.search(text):
        yield Remedy(replace(habits, output_field="max_completion_tokens"), "the output limit has another name")
    if cap := output_cap(error, sent):
        yield Remedy(replace(habits, output_cap=cap), "the output limit is above the model's cap")
    if _SYSTEM_FIRST.search(text):
        yield Remedy(replace(habits, late_system=False), "a system message may only come first")
    if _BOUND_THINKING.search(text):
        yield Remedy(replace(habits, drops_void_thinking=True), "an edit has voided signed thinking")
    is_beta_unknown = habits.drops_void_thinking and ("block_binding" in text or "thinking-binding" in text)
    if (is_beta_unknown or _VOID_THINKING.search(text)) and (signed := signatures()):
        stripping = replace(habits, void_through=signed[-1], drops_void_thinking=False)
        yield Remedy(stripping, "the backend will not take back its thinking")
    if _LACKS_THINKING.search(text):
        yield Remedy(replace(habits, thinks=False), "the call that awaits its result has no thinking")
    if _REFUSES_FIELD.search(text) and (named := HINTS.intersection(_WORD.findall(text))):
        yield Remedy(replace(habits, refused=habits.refused | named), "the backend does not know a field")
