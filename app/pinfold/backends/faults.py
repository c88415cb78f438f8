"""What the refusals of a backend mean, where the prompt itself has to change. See `remedies.py` for the others."""

import re
from typing import NamedTuple

from pinfold.core.errors import UpstreamError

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
)
_TOO_LONG = re.compile("|".join(_TOO_LONG_WORDINGS), re.I)
_BEFORE_WINDOW = (
    r"context length (?:is|of)(?: only)?|context length \(|model length of|max_model_len=|'n_ctx':|prompt length is"
    r"|tokens allowed \(?|configured limit of|\d tokens >|context limit: \d{1,9} \+ \d{1,9} >"
)
_WINDOW = re.compile(rf"(?:{_BEFORE_WINDOW}) ?(\d{{3,9}})")
_OVERFLOW_STATUSES = (400, 413, 422, 500, 502)  # the last stands for an error that came under status 200
_ECHOES = re.compile(r"validation errors?\b|input\W{1,3}:")  # such an error quotes the request, whatever that says
_NO_TOOLS = re.compile(r"--enable-auto-tool-choice|--tool-call-parser|requires? --jinja|does not support tools", re.I)
_TOO_MUCH_MEDIA = re.compile(
    r"(?:at most|up to|maximum of) (\d{1,4}) (?:image|audio|video)"
    r"|too (?:many images|much media)[^\n]{0,80}?(?:> |max(?:imum)?(?: allowed| is)?:? )(\d{1,4})"
    r"|maximum number of images\D{0,20}(\d{1,4})",
    re.I,
)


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


def refuses_tools(error: UpstreamError) -> bool:
    return bool(_NO_TOOLS.search(error.message)) and not _ECHOES.search(error.message)


def media_limit(error: UpstreamError) -> int | None:
    """The most images, sounds or files that the backend takes in one prompt, if that is why it refused."""
    found = None if _ECHOES.search(error.message) else _TOO_MUCH_MEDIA.search(error.message)
    return int(found[found.lastindex or 0]) if found else None
