"""Signs in a passage or a result of what it tells: a failure, a verdict, a conclusion. They are English only."""

import re

from pinfold.compiler.analysis.passages import Line, Part, Passage, Sign, Span
from pinfold.compiler.shrink.priority import FAILURE

_VERDICT = re.compile(
    r"\b\d+ (?:pass|fail|error|issue|problem|test|example|warning|files? changed)"
    r"|^\s*(?:ok|pass|fail|done)\b|\bsuccess|\b(?:completed|finished|migrated|built) in\b",
    re.M | re.I,
)
_CONCLUDES = re.compile(
    r"\b(?:because|cause|since|so|but|instead|however|means?|found|confirm\w*|issue|problem|bug|fail\w*|should|must"
    r"|needs?|decid\w+|plan|not|pass\w*|clean\w*|works?|fixed|succe\w+)\b|n['’]t\b",
    re.I,
)
_ANNOUNCES = re.compile(r"\b(?:let me|let's|i['’](?:ll|m going to)|i will|now i)\b[^.!?]*[.:]?\s*\Z", re.I)
_EXPLAINED = re.compile(r"(?://|#|\*|\"\"\") ?[A-Za-z]+ \w+ \w+ \w+")
_ADDED = re.compile(r"^\+(?!\+\+)", re.M)
BAD_EXIT = re.compile(r"(?i)(?:exit|return)[\w ]{0,16}(?:code|status)\W{0,3}-?[1-9]|\bis_?error\W{1,4}true")
_REFUSED = re.compile(
    r"(?i)\A\s*[^\n]{0,120}\b(?:error|failed|rejected|refused|denied|timed out|could not|nothing was)\b(?![./_-]\w)"
)
_FIGURE = re.compile(r"\b[0-9a-f]{6,}\b|\d+")
_WORDS = re.compile(r"[^\W\d_]{2}\W{1,3}[^\W\d_]{2}")
# In characters.
_RESULT_ENDS = 300
_LONGEST_KEY_LINE = 300
_SHORT_LINE = 20
_ANNOUNCEMENT = 200

_OPENING_LINES = 6
_CLOSING_LINES = 30
_MOST_DEFINITIONS = 40


def signs_of(text: str, part: Part, is_code: bool) -> int:
    """The `Sign`s of a passage's text."""
    if part is Part.SAID:
        if _CONCLUDES.search(text):
            return Sign.CONCLUDES
        return Sign.ANNOUNCES if _ANNOUNCES.search(text[-_ANNOUNCEMENT:]) else 0
    if part is Part.RESULT and is_code:
        return (Sign.EXPLAINED if _EXPLAINED.search(text) else 0) | (Sign.ADDS if _ADDED.search(text) else 0)
    return 0


def reports_failure(text: str, is_content: bool) -> bool:
    """Whether a result says that its call failed. The `is_content` of a file may open with any words."""
    exits_badly = BAD_EXIT.search(text[:_RESULT_ENDS]) or BAD_EXIT.search(text[-_RESULT_ENDS:])
    return bool(exits_badly or (not is_content and _REFUSED.match(text[:_RESULT_ENDS])))


def key_lines(lines: list[Line], failed: bool) -> list[Passage]:
    """The few lines of a result that say how it went: its first and last failure, and its last verdict."""
    failures = [line for line in lines if line.fails]
    if failed and not failures:  # a program that fails says why as it ends
        failures = [line for line in lines[-3:] if _WORDS.search(line.text[:_LONGEST_KEY_LINE])][-1:]
    verdict = next(
        (line for line in reversed(lines[-_CLOSING_LINES:]) if _VERDICT.search(line.text[:_LONGEST_KEY_LINE])), None
    )
    found = {verdict: Sign.VERDICT} if verdict else {}
    found |= dict.fromkeys([*failures[:1], *failures[-1:]], Sign.FAILURE)
    return [_alone(line, sign) for line, sign in found.items()]


def key_changes(new_lines: list[Line]) -> list[Passage]:
    """Of the lines that an edit adds, those that open a function, a class or a section, or else the first long one."""
    found = [line for line in new_lines if line.defines][:_MOST_DEFINITIONS]
    found = found or [line for line in new_lines if len(line.text.strip()) > _SHORT_LINE][:1]
    return [_alone(line, 0) for line in found]


def _alone(line: Line, signs: int) -> Passage:
    end = min(line.end, line.start + _LONGEST_KEY_LINE)
    return Passage(
        Span(line.start, end, line.number, line.number), line.part, end - line.start, None, signs | Sign.KEY_LINE
    )


def without_figures(text: str) -> str:
    """Equal for texts that differ only in their numbers and hashes."""
    return _FIGURE.sub("0", text)


def opening_shapes(text: str) -> tuple[str, ...]:
    """A result's first lines without their figures, as far as they could be what its tool always writes."""
    lines = text[: 2 * _RESULT_ENDS].split("\n")[:_OPENING_LINES]
    shapes = []
    for line in lines[:-1] if len(lines) > 2 else ():
        if not line.strip() or FAILURE.search(line) or _VERDICT.search(line):
            break
        shapes.append(without_figures(line))
    return tuple(shapes)
