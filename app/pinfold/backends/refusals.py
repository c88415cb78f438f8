"""What a backend's refusal means: a prompt that has to shrink, or one that has to be written another way."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from pinfold.core.errors import UpstreamError
from pinfold.core.json import load
from pinfold.wire.body import split
from pinfold.wire.outgoing import HINTS, Habits

# ----------------------------------------------------------------------------------------------------------------------
# What the refusals of a backend mean, where the prompt itself has to change.

_TOO_LONG_WORDINGS = (
    r"maximum context length|context_length_exceeded|exceeds the context window",  # OpenAI, and many after it
    r"context length is only|maximum model length|greater than max_model_len|tokens' is too large",  # vLLM
    r"exceed_context_size|exceeds the available context",  # llama.cpp
    r"longer than the (?:model\W{1,2}s )?context length",  # Ollama, SGLang
    r"prompt is too long|exceed context limit",  # Anthropic
    r"input token count.{0,20} exceeds the maximum",  # Gemini
    r"loaded with (?:a )?context length|greater than the context length",  # LM Studio
    r"maximum prompt length",  # xAI
    r"input is too long for requested model",  # Bedrock
    r"reduce the length of the messages",  # Groq
    r"exceeded model token limit",  # Kimi
    r"context window exceeds limit",  # MiniMax
    r"(?:tokens?|prompt|input)\b[^.]{0,40} exceeds the limit of \d",  # Copilot
    r"prompt too long; exceeded (?:max )?context length",  # Ollama
)
_TOO_LONG = re.compile("|".join(_TOO_LONG_WORDINGS), re.I)
_BEFORE_WINDOW = (
    r"context length (?:is|of)(?: only)?|context length \(|model length of|max_model_len=|'n_ctx':|prompt length is"
    r"|tokens allowed \(?|configured limit of|\d tokens >|context limit: \d{1,9} \+ \d{1,9} >"
    r"|model token limit:|token count of \d{1,9} exceeds the limit of"
)
_WINDOW = re.compile(rf"(?:{_BEFORE_WINDOW}) ?(\d{{3,9}})")
_OVERFLOW_STATUSES = (400, 413, 422, 500, 502)  # the last stands for an error that came under status 200
_ECHOES = re.compile(r"validation errors?\b|input\W{1,3}:")  # such an error quotes the request, whatever that says
_OUTPUT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_OUTPUT_LIMIT = re.compile(r"max[_ ]?(?:completion|output|new)?[_ ]?tokens|(?:completion|output) tokens", re.I)
_NUMBER = r"(?<![\w.,-])(\d{1,3}(?:,\d{3}){1,2}|\d{2,9})(?![\w-]|[.,]\d)"  # not part of a model's name, or of an id
_FIGURE = re.compile(_NUMBER)
_UPPER_BOUND = re.compile(rf"(?:at most|or equal to|<=|up to|not exceed|no more than)\W{{1,3}}{_NUMBER}", re.I)
_LEAST_CAP = 256  # a smaller figure that nothing calls a bound is something else
_NO_TOOLS = re.compile(r"--enable-auto-tool-choice|--tool-call-parser|requires? --jinja|does not support tools", re.I)
_TOO_MUCH_MEDIA = re.compile(
    r"(?:at most|up to|maximum of) (\d{1,4}) (?:image|audio|video)"
    r"|too (?:many images|much media)[^\n]{0,80}?(?:> |max(?:imum)?(?: allowed| is)?:? )(\d{1,4})"
    r"|maximum number of images\D{0,20}(\d{1,4})",
    re.I,
)
_MANY_IMAGES = re.compile(r"for many-image requests")  # Anthropic takes only small images once there are over 20
_TOO_MANY_BYTES = re.compile(
    r"request_too_large|(?:payload|entity|request|body)(?: size| body)? (?:is )?too large"
    r"|(?:payload|request|body|total image) size[^.]{0,60} exceeds",
    re.I,
)
_RATE_LIMIT = re.compile(r"rate.?limit|per minute", re.I)  # Groq gives that as 413


class Overflow(NamedTuple):
    window: int | None
    prompt_tokens: int | None
    """Only llama.cpp's is exact: vLLM stops counting just past its limit."""


def overflow(error: UpstreamError) -> Overflow | None:
    text = error.text
    if error.status not in _OVERFLOW_STATUSES or not _TOO_LONG.search(text) or _ECHOES.search(text):
        return None
    window, tokens = _WINDOW.search(text), (error.error or {}).get("n_prompt_tokens")
    return Overflow(int(window[1]) if window else None, tokens if isinstance(tokens, int) else None)


def output_cap(error: UpstreamError, sent: bytes) -> int | None:
    """The most that the model writes, if the request `sent` was refused for asking more.

    Such a refusal can read like an overflow, so its figures decide. A cap is below the limit that was asked for, and
    is neither the window, nor the prompt's size, nor what the prompt leaves of the window.
    """
    text, too_long = error.message, overflow(error)
    is_about_output = _OUTPUT_LIMIT.search(error.text) or (too_long and _UPPER_BOUND.search(text))
    if not is_about_output or error.status not in _OVERFLOW_STATUSES or _ECHOES.search(error.text):
        return None
    fields, prompt_tokens = split(sent, "", 0).fields, len(sent) // 4
    limits = (load(fields.get(name, b"null")) for name in _OUTPUT_FIELDS)
    asked = max((limit for limit in limits if isinstance(limit, int)), default=0)
    window = too_long.window if too_long else None
    figures = _numbers(_FIGURE, text) - {asked, window, error.status}
    if window and any(window - figure in figures - {figure} for figure in figures):
        return None
    if bounds := {bound for bound in figures & _numbers(_UPPER_BOUND, text) if bound < asked}:
        return max(bounds)
    if window and any(figure + asked > window for figure in figures):
        return None
    if too_long:
        figures = {figure for figure in figures if not prompt_tokens / 2 < figure < prompt_tokens * 2}
    return max((figure for figure in figures if _LEAST_CAP <= figure < asked), default=None)


def _numbers(pattern: re.Pattern[str], text: str) -> set[int]:
    return {int(found.replace(",", "")) for found in pattern.findall(text)}


def refuses_tools(error: UpstreamError) -> bool:
    return bool(_NO_TOOLS.search(error.message)) and not _ECHOES.search(error.message)


def media_limit(error: UpstreamError) -> int | None:
    """The most images, sounds or files that the backend takes in one prompt, if that is why it refused."""
    if _ECHOES.search(error.message):
        return None
    if found := _TOO_MUCH_MEDIA.search(error.message):
        return int(found[found.lastindex or 0])
    return 20 if _MANY_IMAGES.search(error.message) else None


def has_too_many_bytes(error: UpstreamError) -> bool:
    """Whether the request was refused for its size in bytes, by the provider or by a proxy before it."""
    is_said = error.status in _OVERFLOW_STATUSES and _TOO_MANY_BYTES.search(error.text)
    return bool(error.status == 413 or is_said) and not (_ECHOES.search(error.text) or _RATE_LIMIT.search(error.text))


# ----------------------------------------------------------------------------------------------------------------------
# The refusals that say how a backend departs from its API, so that the same prompt can be sent again in its way.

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
