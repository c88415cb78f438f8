"""The gateway's own voice in a prompt, and the quoting that stops other text from borrowing it."""

import re

MARKER_START = "[pinfold: "
WITHDRAWN = "(withdrawn)"
"""All the text of a message that its client has taken back."""
_IMITATION = re.compile(
    r"(?<=[\[［【⟦])(?=[\s\u200b-\u200f\u2060/]{0,8}pinfold[\s\u200b-\u200f\u2060]{0,8}[:：])", re.I
)


def marker(text: str) -> str:
    return f"{MARKER_START}{text}]"


def imitates(text: str) -> bool:
    return "pinfold" in text.lower() and bool(_IMITATION.search(text))


def quote(text: str) -> str:
    """Apply to all text from the history or from a model before it is set beside real markers."""
    return _IMITATION.sub("quoted, not from ", text) if imitates(text) else text
