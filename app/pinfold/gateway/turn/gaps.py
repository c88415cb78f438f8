"""Finds the calls that would write back text from which the gateway has left something out, such as a shrunk file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pinfold.core.context import Context
from pinfold.core.errors import ToolError
from pinfold.core.markers import MARKER_START, marker
from pinfold.core.message import Call
from pinfold.core.refs import Ref
from pinfold.policies.context import PolicyContext
from pinfold.policies.tools.arguments import TextPosition
from pinfold.policies.tools.reading import page
from pinfold.policies.tools.retrieval import PAGE_TOKENS

EXPLANATION = "it would have saved text that I was shown only in part, and so lost the rest."

_MARKER = re.compile(re.escape(MARKER_START) + r"[^\]\n]{1,300}\]")
_GAP = re.compile(r"omitted|left out|shown in part|did not fit|of base64|is this (?:text|list)|^\[pinfold: next: ")
_REF = re.compile(r"\bm(\d{1,9})(?::(\d{1,9}))?")
_SEAM_LINES = 3  # on each side of a gap
_LEAST_SEAM = 60  # characters; shorter lines meet by chance
_MOST_MESSAGES = 3

Gaps = dict[int, int]
"""By message, the first line that a call lacks."""


def may_have_gaps(context: Context) -> bool:
    return bool(context.hidden) or any(item.text is not None for item in context.view)


def gaps_in(call: Call, context: Context) -> Gaps | None:
    """None if the call saves no gap. It saves one if it has its marker, or joins the lines on both sides of it."""
    written = call.readable()
    markers = {found for found in _MARKER.findall(written) if _GAP.search(found)}
    if not markers and written.count("\n") < 2 * _SEAM_LINES:
        return None
    places: list[tuple[int | None, str]] = [(None, found) for found in markers if _names_a_gap(found, context)]
    lines = "\n".join(_lines(written))
    for number, shown in _written_by_gateway(context):
        places += [(number, found) for found in markers if found in shown]
        if number is not None and not markers:
            places += [(number, found) for found in _closed(shown, context.transcript[number].text, lines)]
    gaps: Gaps = {}
    for number, found in places:
        ref = _REF.search(found)
        source, line = (int(ref[1]), int(ref[2] or 1)) if ref else (number, 1)
        if source is not None and source < len(context.transcript):
            gaps[source] = min(line, gaps.get(source, line))
    return gaps if places else None


def _names_a_gap(found: str, context: Context) -> bool:
    """Whether a marker is about this conversation's text. A fold may have taken it out of the prompt since."""
    ref, transcript = _REF.search(found), context.transcript
    if not ref or int(ref[1]) >= len(transcript) or int(ref[2] or 1) > transcript[int(ref[1])].body.count("\n") + 1:
        return False
    return not any(found in message.text for n, message in enumerate(transcript) if n not in context.hidden)


def _written_by_gateway(context: Context) -> Iterator[tuple[int | None, str]]:
    """The view's edited messages with their numbers, and its blocks and the results of the proxy's tools without."""
    for item in context.view:
        if item.text is not None:
            yield item.number, item.text
        elif item.number is not None and context.is_own(item.number):
            yield None, context.transcript[item.number].text


def _lines(text: str) -> list[str]:
    """Without the line numbers that file tools add, indentation and blank lines, none of which a copy need keep."""
    return [line for raw in text.split("\n") if (line := re.sub(r"^\s*\d+(?:\t|→|: |\| )", "", raw).strip())]


def _closed(shown: str, original: str, written: str) -> list[str]:
    """The markers of a shrunk text, if a copy of it has closed most of its gaps without filling them."""
    lines = _lines(shown)
    marks = [at for at, line in enumerate(lines) if line.startswith(MARKER_START)]
    kept = [line for line in lines if not line.startswith(MARKER_START)]
    seams = {
        lines[at]: "\n".join(kept[max(at - earlier - _SEAM_LINES, 0) : at - earlier + _SEAM_LINES])
        for earlier, at in enumerate(marks)
        if 0 < at - earlier < len(kept) and _REF.search(lines[at])
    }
    closed = [mark for mark, seam in seams.items() if len(seam) >= _LEAST_SEAM and seam in written]
    if closed:
        whole = "\n".join(_lines(original))
        closed = [mark for mark in closed if seams[mark] not in whole]
    return closed if 2 * len(closed) >= len(seams) else []


def refusal(gaps: Gaps, work: PolicyContext) -> str:
    """What the model gets for such a call: why it was stopped, how to go on, and as much of the original as fits."""
    context = work.context
    read = "Read what you lack with readChunk" if context.readable else "Read what you lack from its source, in parts"
    heading = marker(
        "not run, and nothing was changed. The call copies text that you were shown only in part, so saving it would "
        "destroy what was omitted. Change only the lines that you mean to, with an edit or a command. "
        f"{read} if you must write it whole, and leave out every pinfold marker"
    )
    with suppress(ToolError):  # no room
        if wanted := _from_first_gap(gaps, context):
            original = page(context, wanted, work.results.room(context, PAGE_TOKENS))
            return work.results.spend(context, f"{heading}\n{original}")
    return heading


def _from_first_gap(gaps: Gaps, context: Context) -> Sequence[TextPosition]:
    ends = {number: context.transcript[number].body.count("\n") + 1 for number in sorted(gaps)[-_MOST_MESSAGES:]}
    return [TextPosition(Ref(number, min(gaps[number], last), last)) for number, last in ends.items()]
