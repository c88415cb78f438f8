"""What the refusals of vLLM, llama.cpp and Ollama mean."""

import re
from typing import NamedTuple

from pinfold.core.errors import UpstreamError

_TOO_LONG = re.compile(
    r"maximum context length|context length is only|maximum model length|greater than max_model_len"
    r"|context_length_exceeded|exceed_context_size|exceeds the available context|longer than the context length"
    r"|tokens'? is too large",
    re.I,
)
_WINDOW = re.compile(
    r"(?:context length is(?: only)?|context length \(|model length of|max_model_len=|'n_ctx':) ?(\d{3,9})"
)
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
    text = str(error.error or error.message)
    if error.status not in (400, 413, 422, 500) or not _TOO_LONG.search(text) or _ECHOES.search(text):
        return None
    window, tokens = _WINDOW.search(text), (error.error or {}).get("n_prompt_tokens")
    return Overflow(int(window[1]) if window else None, tokens if isinstance(tokens, int) else None)


def refuses_tools(error: UpstreamError) -> bool:
    return bool(_NO_TOOLS.search(error.message)) and not _ECHOES.search(error.message)


def media_limit(error: UpstreamError) -> int | None:
    """The most images, sounds or files that the backend takes in one prompt, if that is why it refused."""
    found = None if _ECHOES.search(error.message) else _TOO_MUCH_MEDIA.search(error.message)
    return int(found[found.lastindex or 0]) if found else None
