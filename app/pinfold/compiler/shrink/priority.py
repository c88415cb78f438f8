"""How much each line of a text is worth keeping, by the text's kind. Higher goes first; 0 never stays."""

import re
from collections import Counter
from collections.abc import Callable

from pinfold.compiler.shrink.kinds import GUTTER, MATCH, Kind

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
_VARIABLE = re.compile(r"\b[0-9a-f]{8,}\b|\d+")
_ASIDE = re.compile(r"(?<!\S)\S*(?:/|::)\S*|\[[^\]]*\]|\s+")
_TAG = re.compile(r"<[^<>]*>")
_HEADING = re.compile(r"<(?:title|h[1-4])\b", re.I)
_LOOKED_AT = 300  # characters of a line


def shape(line: str) -> str:
    """Equal for lines that differ only in their numbers."""
    return _VARIABLE.sub("0", line[:_LOOKED_AT])


def _log(lines: list[str]) -> list[float]:
    """Failures with their surroundings, then the first line of each shape. Repeats come last."""
    shapes = list(map(shape, lines))
    openings = [" ".join(form.split()[:2]) for form in shapes]
    repeats, alike = Counter(shapes), Counter(openings)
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
            worth.append(1 + 2 / alike[openings[index]] ** 0.5 + (repeats[form] > 20))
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
    """Headings and the start of each paragraph, then sentences with figures."""
    worth: list[float] = []
    for index, line in enumerate(lines):
        opens = index == 0 or not lines[index - 1].strip()
        worth.append(4 if line.startswith("#") else 1 + opens + any(map(str.isdigit, line[:_LOOKED_AT])))
    return worth


PRIORITIES: dict[Kind, Callable[[list[str]], list[float]]] = {
    "log": _log,
    "matches": _matches,
    "diff": _diff,
    "source": _source,
    "html": _html,
    "prose": _prose,
}
