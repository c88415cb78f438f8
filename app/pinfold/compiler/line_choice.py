"""Shrinks a text by keeping the lines that matter most for its kind of content."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from heapq import merge
from itertools import accumulate, islice
from typing import Literal

from pinfold.compiler.analysis.passages import ROUTINE, names, rarities
from pinfold.core.message import Ref, marker
from pinfold.core.text import sentence_ends

# ----------------------------------------------------------------------------------------------------------------------
# Tells what kind of content a text is, from a sample of its lines.

Kind = Literal["diff", "matches", "html", "source", "prose", "log"]

GUTTER = re.compile(r"^ {0,8}\d{1,7}(?:\t|→|:(?!\d\d\b) ?|\| ?)")
"""The line number that a file viewer puts before each line."""
MATCH = re.compile(r"(?!\[?\d{2,4}[-/.]\d\d)([^\s:]{1,300}[./][^\s:]{0,100}?)[:-]\d{1,7}[:-]")
"""A line of `grep -n`; the group is its file."""
_HUNK = re.compile(r"^@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@", re.M)
_HTML = re.compile(r"<(?:!doctype html|html|body|div|p|a|li|td|span)[\s>]", re.I)
_CODE = re.compile(
    r"[;{}]\s*$|\):\s*$|^\s*(?:def|defp|class|import|from|fn|func|function|return|const|let|var|if|for|end|#include)\b"
    r"|^\s*[\w.]+ = "
)
_PLAIN_WORD = re.compile(r"[(\"'“‘*]{0,3}[^\W\d_]+(?:[-'’、，。][^\W\d_]+)*[.,;:!?)\"'”’*。]{0,4}")
_SAMPLE = 6000


def _sample(text: str) -> str:
    if len(text) <= 3 * _SAMPLE:
        return text
    middle = len(text) // 2
    return "\n".join([text[:_SAMPLE], text[middle : middle + _SAMPLE], text[-_SAMPLE:]])


def kind_of(text: str) -> Kind:
    sample = _sample(text)
    lines = [line[:400] for line in sample.split("\n") if line.strip()]

    def share(pattern: re.Pattern[str]) -> float:
        return sum(bool(pattern.match(line)) for line in lines) / max(len(lines), 1)

    if _HUNK.search(text, 0, _SAMPLE):
        return "diff"
    if share(MATCH) > 0.6:
        return "matches"
    if share(GUTTER) > 0.6:
        return "source"
    if sample.lstrip().startswith("<") and len(_HTML.findall(sample)) >= 5:
        return "html"
    indented = sum(line[0] in " \t" for line in lines) > len(lines) / 2
    if sum(bool(_CODE.search(line)) for line in lines) > (0.12 if indented else 0.25) * len(lines):
        return "source"
    return "prose" if _reads_as_sentences(sample) else "log"


def _reads_as_sentences(sample: str) -> bool:
    words = sample.split()
    plain = sum(len(word) for word in words if _PLAIN_WORD.fullmatch(word))
    return plain > 0.8 * sum(map(len, words)) and len(list(sentence_ends(sample, wrapped=True))) * 80 >= len(words)


def is_prose(text: str) -> bool:
    """Whether a text is sentences throughout, so that dropping words from it breaks no code, data or log."""
    return "```" not in text and not text.lstrip().startswith(("{", '["', "[{")) and kind_of(text) == "prose"


# ----------------------------------------------------------------------------------------------------------------------
# How much each line of a text is worth keeping, by the text's kind. Higher goes first; 0 never stays.

FAILURE = re.compile(
    r"\b(?:FAIL(?:ED|URES?)?|ERRORS?|FATAL|CRITICAL|PANIC|Traceback|[A-Z]\w{0,40}(?:Error|Exception))\b(?![\w\]-])"
    r"|(?i:\b(?:error|fatal|panic|exception)(?:\[\w+\])?:|\b(?:failed|denied|refused|timed out|not found|segfault)\b)"
    r"|^E {2,}|^not ok\b|[✗✘]"
)
DEFINITION = re.compile(
    r"\s*(?:(?:export|default|pub|public|private|protected|static|async|abstract) )*"
    r"(?:def|defp|defmodule|class|fn|func|function|interface|type|struct|enum|impl|trait|module)\s"
    r"|#{1,4} \w|[A-Za-z_][\w *]{0,80}\(.*[){]\s*$|(?:export )?(?:const )?[A-Z_]{3,} ?[:=]"
)
_PASSED = re.compile(r"\b(?:PASS(?:ED)?|SKIP(?:PED)?|XFAIL|RUN)\b|^ok\b|\.\.\. ok\b|[✓✔]")
_VARIABLE = re.compile(r"\b[0-9a-f]{6,}\b|\d+")
_ASIDE = re.compile(r"(?<!\S)\S*(?:/|::)\S*|\[[^\]]*\]|\s+")
_TAG = re.compile(r"<[^<>]*>")
_HEADING = re.compile(r"<(?:title|h[1-4])\b", re.I)
_LOOKED_AT = 300  # characters of a line


def shape(line: str) -> str:
    """Equal for lines that differ only in their numbers."""
    return _VARIABLE.sub("0", line[:_LOOKED_AT])


def _log(lines: list[str]) -> list[float]:
    """Failures with their surroundings, then the first line of each shape, the rarest first. Repeats come last."""
    shapes = list(map(shape, lines))
    repeats, rarity = Counter(shapes), rarities(lines)
    traits = {form: (bool(_PASSED.search(form)), bool(FAILURE.search(form))) for form in repeats}
    seen: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    worth, failures = [], []
    for index, form in enumerate(shapes):
        passed, failed = traits[form]
        seen[form] += 1
        if failed and not passed:
            cause = _ASIDE.sub("", form)  # the same for the names of failed tests
            causes[cause] += 1
            worth.append(1 + 5 / causes[cause] ** 0.5 if seen[form] <= 20 else 0.5)
            failures += [index] * (causes[cause] == 1)
        elif passed or seen[form] > 1:
            worth.append(0.5 / seen[form])
        else:
            worth.append(1 + max(2 * rarity[index], repeats[form] > 20))
    for index in failures:
        for near in range(max(index - 3, 0), min(index + 4, len(lines))):
            if worth[near] >= 1:
                worth[near] = max(worth[near], 4 - abs(near - index) / 4)
    return worth


def _matches(lines: list[str]) -> list[float]:
    """The first hits in every file before the later hits in any."""
    seen: Counter[str] = Counter()
    worth = []
    for line in lines:
        file = match[1] if (match := MATCH.match(line)) else ""
        seen[file] += 1
        worth.append(1 + 3 / seen[file])
    return worth


def _diff(lines: list[str]) -> list[float]:
    """File headers, then the start of each file's changes, then unchanged lines."""
    worth, depth = [], 0
    for line in lines:
        header = line.startswith(("diff ", "+++ ", "--- "))
        depth = 0 if header else depth + 1
        worth.append(6 if header else (2 if line.startswith(("+", "-", "@@")) else 0.5) + 20 / (20 + depth))
    return worth


def _source(lines: list[str]) -> list[float]:
    """The outline, then the text from the top in one piece."""
    return [4 if DEFINITION.match(GUTTER.sub("", line[:_LOOKED_AT], 1)) else 1 for line in lines]


def _html(lines: list[str]) -> list[float]:
    """Headings, then lines by their share of visible text. Scripts and styles go."""
    worth, hidden = [], False
    for line in lines:
        lower = line.lower()
        opened = max(lower.rfind("<script"), lower.rfind("<style"))
        closed = max(lower.rfind("</script"), lower.rfind("</style"))
        visible = 0 if hidden or opened >= 0 else len(_TAG.sub("", line).strip())
        worth.append(5 if _HEADING.search(line) else 3 * visible / (len(line) + 20))
        hidden = opened > closed or (hidden and closed < 0)
    return worth


def _prose(lines: list[str]) -> list[float]:
    """Headings, then what is rare: the start of each paragraph and sentences with figures before the rest."""
    worth: list[float] = []
    for index, (line, rarity) in enumerate(zip(lines, rarities(lines), strict=True)):
        opens = index == 0 or not lines[index - 1].strip()
        telling = 1 + opens + any(map(str.isdigit, line[:_LOOKED_AT]))
        worth.append(4 if line.startswith("#") else rarity if rarity < ROUTINE and line.strip() else telling)
    return worth


PRIORITIES: dict[Kind, Callable[[list[str]], list[float]]] = {
    "log": _log,
    "matches": _matches,
    "diff": _diff,
    "source": _source,
    "html": _html,
    "prose": _prose,
}


# ----------------------------------------------------------------------------------------------------------------------
# Shrinks a text by keeping whole lines, and says which are missing.

_GAP = 50  # characters that an omission note costs, roughly
_HEAD, _END = 0.15, 0.15  # shares kept for a text's two ends, as far as they are not routine
# Each line that is weighed takes some hundred bytes, so their number is bounded.
_END_LINES = 8000
_MOST_FAILURES = 1000
_AROUND_A_FAILURE = 3
_HUGE_LINE, _RUN = 200_000, 80  # characters
_BETWEEN_TAGS = re.compile(r">(?=<)")


class Lines:
    """A text in parts: its lines, with those too long or mostly routine cut at sentence ends or between tags."""

    def __init__(self, text: str, number: int | None, longest: int, wanted: Collection[str] = ()) -> None:
        self.number = number
        self.parts: list[str] = []
        self.places: list[tuple[int, int]] = []  # line and column
        self.kind = kind_of(text)
        lines = list(_worth_reading(text.split("\n"), number))
        cut_finer = self.kind in ("prose", "log") and _hides_rare_sentences([line for _, line in lines])
        for line_number, line in lines:
            is_whole = len(line) <= (min(longest, _LOOKED_AT) if cut_finer else longest)
            pieces = [line] if is_whole else _pieces(line, min(longest // 4, 400))
            self.parts += pieces
            self.places += [(line_number, column) for column in accumulate(map(len, pieces[:-1]), initial=0)]
        worth = PRIORITIES[self.kind](self.parts)
        if wanted:
            _favour(self.parts, worth, wanted)
        self._worth = worth
        self.order = sorted((at for at, value in enumerate(worth) if value), key=lambda at: -worth[at])

    def cut(self, characters: int) -> str:
        kept = self._choose(characters)
        out, start = [], 0
        for at in [*sorted(kept), len(self.parts)]:
            if at > start:
                out.append("\n" * (start > 0) + self._gap(start, at - 1))
            if at < len(self.parts):
                continues = at == start and self.places[at][1] > 0
                out.append("\n" * (at > 0 and not continues) + self.parts[at])
            start = at + 1
        return "".join(out)

    def _choose(self, characters: int) -> set[int]:
        count = len(self.parts)
        kept: set[int] = set()
        spent = _GAP

        def take(at: int, limit: float) -> bool:
            nonlocal spent
            gaps = 1 - (at == 0 or at - 1 in kept) - (at == count - 1 or at + 1 in kept)
            cost = 0 if at in kept else len(self.parts[at]) + 1 + _GAP * gaps
            if spent + cost > limit:
                return False
            kept.add(at)
            spent += cost
            return True

        scale = 0.1 if self.kind == "html" else 1  # a page's ends are mostly markup
        for side, share in ((range(count), _HEAD), (range(count - 1, -1, -1), _END)):
            limit = spent + share * scale * characters
            for position, at in enumerate(side):
                if position > 1 and 0 < self._worth[at] < ROUTINE:
                    break
                if not take(at, limit if position else max(limit, spent + (characters - spent) * scale / 2)):
                    break
        for at in self.order:
            if not take(at, characters) and characters - spent < _GAP:
                break
        return kept

    def _gap(self, first: int, last: int) -> str:
        (line, column), (last_line, last_column) = self.places[first], self.places[last]
        if last + 1 < len(self.places):  # the last part may stand for several lines
            last_line = max(last_line, self.places[last + 1][0] - 1)
        where = _where(self.number, line, last_line)
        if column or (last + 1 < len(self.places) and self.places[last + 1][1]):
            if line == last_line:
                return marker(f"characters {column + 1}-{last_column + len(self.parts[last])} of {where} omitted")
            return marker(f"part of {where} omitted")
        if self.kind == "log" and first and last - first >= 2:
            repeats = Counter(map(shape, self.parts[first : last + 1]))[shape(self.parts[first - 1])]
            if repeats > 2 and self.parts[first - 1].strip():
                return marker(f"{where} omitted, {repeats} of them like the line above")
        return marker(f"{where} omitted")


def _where(number: int | None, first: int, last: int) -> str:
    return f"lines {first}-{last}" if number is None else str(Ref(number, first, last))


def _worth_reading(lines: list[str], number: int | None) -> Iterator[tuple[int, str]]:
    """Lines with their numbers. In the middle of a huge text, a note stands for those that are far from a failure."""
    if len(lines) <= 3 * _END_LINES:
        yield from enumerate(lines, 1)
        return
    middle = range(_END_LINES, len(lines) - _END_LINES)
    failures = islice((at for at in middle if FAILURE.search(lines[at], 0, _LOOKED_AT)), _MOST_FAILURES)
    around = {near for at in failures for near in range(at - _AROUND_A_FAILURE, at + _AROUND_A_FAILURE + 1)}
    previous = -1
    for at in sorted({*range(middle.start), *around, *range(middle.stop, len(lines))}):
        if at > previous + 1:
            yield previous + 2, marker(f"{_where(number, previous + 2, at)} omitted")
        yield at + 1, lines[at]
        previous = at


def _hides_rare_sentences(lines: list[str]) -> bool:
    """Whether long lines are mostly boilerplate, so that what they do say is better kept without the rest."""
    said = list(islice((each for line in lines if len(line) > _LOOKED_AT for each in _sentences(line)), _END_LINES))
    return 2 * sum(rarity < ROUTINE for rarity in rarities(said)) > len(said)


def _pieces(line: str, longest: int) -> list[str]:
    longest = max(longest, 20)
    pieces: list[str] = []
    for sentence in _sentences(line):
        start = 0
        while start < len(sentence):
            end = start + longest
            if end < len(sentence):
                end = sentence.rfind(" ", start + longest // 2, end) + 1 or end
            pieces.append(sentence[start:end])
            start = end
    return pieces


def _sentences(line: str) -> Iterator[str]:
    """A line's sentences. In a huge line, short ones come in runs, to bound their number."""
    least = _RUN if len(line) > _HUGE_LINE else 1
    start = 0
    for stop in merge(sentence_ends(line), (tag.end() for tag in _BETWEEN_TAGS.finditer(line))):
        if start + least <= (end := stop + line.startswith(" ", stop)) < len(line):
            yield line[start:end]
            start = end
    yield line[start:]


def _favour(parts: list[str], worth: list[float], wanted: Collection[str]) -> None:
    """Raises the lines that hold a wanted name, by its rarity, and the lines just after them."""
    held = [[name for name in names(part) if name in wanted] for part in parts]
    spread = Counter(name for found in held for name in found)
    glow = 0.0
    for at, found in enumerate(held):
        glow = max([glow * 0.85, *(5 / spread[name] ** 0.5 for name in found)])
        worth[at] += glow if glow > 0.5 else 0
