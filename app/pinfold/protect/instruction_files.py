"""Finds the instruction files, such as CLAUDE.md and AGENTS.md, that a client has put in a user message.

Only a wrapper that opens a part of the message counts, so one that is quoted or stands in a tool's output does not.
"""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from pinfold.core import user_text
from pinfold.core.user_text import after_context, leading_context

CODEX_HEADING = "# AGENTS.md instructions"
MOST_FILES = 200
SIGNS = ("reminder>", "_instructions", CODEX_HEADING, "--- Context from: ")
"""A text with none of these holds no wrapper, which is quicker to see than to parse its parts."""

_NAME = (
    r"(?:(?:CLAUDE|AGENTS?|QWEN|GEMINI|CONVENTIONS|MEMORY)(?:\.\w{1,20})?|copilot-instructions)\.md"
    r"|rules[/\\][^\n]{1,200}\.mdc?|\.(?:cursor|cline|windsurf)rules"
)
_INSTRUCTION_NAME = re.compile(rf"(?:^|[/\\.])(?:{_NAME})\Z", re.I)
_REMINDER = re.compile(r"<system[-_]reminder>\s*")
_PREAMBLES = (
    "Codebase and user instructions are shown below",
    "As you answer the user's questions, you can use the following context",
    "Instruction files were re-read",
)
_CHANGES = "These instruction files changed"
# These reminders quote a file or a tool, which could close the reminder and open a false one.
_QUOTING = re.compile(r"Result of calling|The user selected|Note: [^\n]{1,500}? (?:was modified|changed on disk)")
_HARMLESS_BLOCKS = ("<environment_context", "<local-command-caveat", "<recommended_plugins")
_HEADING = re.compile(
    r"^(?:Contents of (?P<claude>[^\n]{1,500}?)(?: \([^\n()]{1,200}\))?:"
    r"|Instructions from: (?P<opencode>[^\n]{1,500}?)"
    r"|--- (?:Context|Rule) from: (?P<qwen>[^\n]{1,500}) ---"
    r"|Instructions no longer present: (?P<gone>[^\n]{1,4000}?))\r?$",
    re.M,
)
_PATH = re.compile(r"[^\s\"'`]{1,500}\.md\b")
_WRAPPERS = re.compile(
    rf"{CODEX_HEADING}(?: for (?P<folder>[^\n]{{1,500}}?))?\s+<(?P<codex>INSTRUCTIONS)>"
    r"|<(?P<tag>user_instructions|project_instructions)(?: path=\"(?P<path>[^\n\"]{1,500})\")?>"
    r"|--- Context from: (?P<qwen>[^\n]{1,500}) ---"
)
_CODEX_REPLACES_ALL = ("replace all previously provided AGENTS.md", "AGENTS.md instructions no longer apply")
_NOTICE_CHARACTERS = 800  # in which Codex says that its earlier files are void
_AIDER_OPENING = "Here are some READ ONLY files"
_AIDER_FILE = re.compile(r"^([^\n]{1,500})\n(`{3,4})\r?\n", re.M)


class InstructionFile(NamedTuple):
    path: str
    text: str
    """With the client's heading, which names it."""
    amends: bool = False
    """It lists changes to the last whole copy, which still holds."""

    def replaces(self, path: str, text: str) -> bool:
        """Whether an earlier file is void now."""
        notice = self.text[:_NOTICE_CHARACTERS]
        voids_all = notice.startswith(CODEX_HEADING) and any(words in notice for words in _CODEX_REPLACES_ALL)
        return not self.amends and (path == self.path or (voids_all and text.startswith(CODEX_HEADING)))


def instruction_files(part: str) -> Iterator[InstructionFile]:
    """The instruction files that open one text part of a message."""
    position = 0
    for _ in range(MOST_FILES):
        for start, end in leading_context(part, position):
            reminder = _REMINDER.match(part, start)
            if reminder and _QUOTING.match(part, reminder.end()):
                return
            if reminder:
                yield from _in_reminder(part[reminder.end() : part.rfind("<", start, end)])
            elif file := _wrapped(part[start:end], 0):
                yield file
            elif not part.startswith(_HARMLESS_BLOCKS, start):
                return
        position = after_context(part, position)
        if file := _wrapped(part, position):
            yield file
            position += len(file.text)
        elif passage := user_text.passage_at(part, position):
            position = passage.end(part)
        else:
            return


def read_only_files(text: str) -> Iterator[InstructionFile]:
    """aider's `--read` files that are named as instructions. It picks a fence that none of the files holds."""
    position = 0
    for _ in range(MOST_FILES if text.startswith(_AIDER_OPENING) else 0):
        opening = _AIDER_FILE.search(text, position)
        closing = text.find(f"{opening[2]}\n", opening.end()) if opening else -1
        if not opening or closing < 0:
            return
        position = closing + len(opening[2])
        if _INSTRUCTION_NAME.search(opening[1]):
            yield InstructionFile(opening[1], text[opening.start() : position])


def _in_reminder(text: str) -> Iterator[InstructionFile]:
    """One reminder may hold several files, and the files that they import, which may have any name."""
    if text.startswith(_CHANGES):
        named = _PATH.search(text[: _NOTICE_CHARACTERS * 4])
        yield InstructionFile(named[0] if named else _CHANGES, text.strip(), amends=True)
        return
    first = _HEADING.match(text)
    if not (text.startswith(_PREAMBLES) or (first and (first["gone"] or _INSTRUCTION_NAME.search(_path(first))))):
        return
    headings = list(islice(_HEADING.finditer(text), MOST_FILES))
    bounds = pairwise([*(heading.start() for heading in headings), len(text)])
    for heading, (start, end) in zip(headings, bounds, strict=True):
        # The notice that a file is gone stands as its newest copy.
        paths = heading["gone"].split(", ") if heading["gone"] else [_path(heading)]
        yield from (InstructionFile(path, text[start:end].strip()) for path in paths)


def _path(heading: re.Match[str]) -> str:
    return heading["claude"] or heading["opencode"] or heading["qwen"]


def _wrapped(text: str, start: int) -> InstructionFile | None:
    if not (opening := _WRAPPERS.match(text, start)):
        return None
    tag, named = opening["codex"] or opening["tag"], opening["qwen"] or opening["path"]
    closing = f"</{tag}>" if tag else f"--- End of Context from: {named} ---"
    end = text.find(closing, opening.end())
    path = named or "/".join(filter(None, [opening["folder"], "AGENTS.md"]))
    return InstructionFile(path, text[start : end + len(closing)]) if end >= 0 else None
