"""The tools that a client might take a call's name to mean, and the guards that cover them."""

import re
from fnmatch import fnmatchcase

from pinfold.core.pin import Guard

LONGEST_NAME = 1100
"""No client API allows a longer one. Reading every part of a name takes time that grows with its square."""

# Clients put a namespace or a server before a tool's name: `crm__purge`, `functions.purge`, `crm:purge`, `crm/purge`.
_SEPARATOR = re.compile(r"(?<=__)|(?<=[.:/])")
# Models can leave a template's tokens or a counter after it, which clients cut off: `purge<|channel|>`, `purge:0`.
_TRAILER = re.compile(r":\d+$|[^\w.:/-]")
_WORD_BREAK = re.compile(r"[_.:/-]+|(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def meanings(name: str) -> set[str]:
    """The name in lower case and in snake case, alone and without each prefix or trailer that a client may remove."""
    whole = name.strip()
    bare = _TRAILER.split(whole.strip("\"'`"), maxsplit=1)[0]
    spellings = {whole, bare, bare.replace("-", "_")}
    starts = {(spelling, 0) for spelling in spellings}
    starts |= {(spelling, found.end()) for spelling in spellings for found in _SEPARATOR.finditer(spelling)}
    names = {spelling[start:] for spelling, start in starts}
    return {form for name in names for form in _forms(name)}


def covers(guard: Guard, names: set[str]) -> bool:
    """Whether the guard is for a tool with these `meanings`."""
    return any(fnmatchcase(name, form) for glob in guard.globs for form in _forms(glob) for name in names)


def _forms(name: str) -> set[str]:
    """`deleteMail`, `delete-mail` and `Delete_Mail` have a form in common. A glob's `[a-z]` is no pair of words."""
    return {name.lower()} if "[" in name else {name.lower(), _WORD_BREAK.sub("_", name).lower()}
