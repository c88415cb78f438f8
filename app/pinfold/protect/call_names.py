"""The tools that a client might take a call's name to mean."""

import re

LONGEST_NAME = 1100
"""No client API allows a longer one. Reading every part of a name takes time that grows with its square."""

# Clients put a namespace or a server before a tool's name: `crm__purge`, `functions.purge`, `crm:purge`, `crm/purge`.
_SEPARATOR = re.compile(r"(?<=__)|(?<=[.:/])")
# Models can leave a template's tokens or a counter after it, which clients cut off: `purge<|channel|>`, `purge:0`.
_TRAILER = re.compile(r":\d+$|[^\w.:/-]")


def meanings(name: str) -> set[str]:
    """The name in lower case, alone and without each prefix or trailer that a client may remove."""
    whole = name.strip().lower()
    bare = _TRAILER.split(whole.strip("\"'`"), maxsplit=1)[0]
    spellings = {whole, bare, bare.replace("-", "_"), bare.replace("_", "-")}
    starts = {(spelling, 0) for spelling in spellings}
    starts |= {(spelling, found.end()) for spelling in spellings for found in _SEPARATOR.finditer(spelling)}
    names = {spelling[start:] for spelling, start in starts}
    return names | {name.replace("_", "-") for name in names}
