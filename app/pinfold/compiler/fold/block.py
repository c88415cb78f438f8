"""Folds steps into one block, built from the originals: what the user said, the steps, and the best lines and names."""

from collections.abc import Iterable, Sequence

from pinfold.compiler.analysis.facts import LINE, NAME, content, facts, is_typed
from pinfold.compiler.analysis.names import names
from pinfold.compiler.fold.notes import Kept, Notes, section
from pinfold.compiler.prepared_text import NOTHING_PREPARED, PreparedText, PreparedTexts
from pinfold.compiler.ranking.candidates import Candidates, candidates, horizon
from pinfold.compiler.ranking.strategy import DEFAULT, Strategy
from pinfold.compiler.shrink import excerpt, within
from pinfold.core.context import PINNED, Context
from pinfold.core.edit import Fold
from pinfold.core.markers import marker, quote
from pinfold.core.refs import name_runs, to_runs

DIGEST_SHARE = 0.5
SAID_SHARE = 0.2
SAID_SHARE_IN_CHAT = 0.7
STEP_SHARE = 0.06
NAME_SHARE = 0.5
"""The most that bare names take of what is left, since a line tells a model more."""
_HEADING_TOKENS = 10  # of an excerpt or a step


def fold(
    context: Context,
    numbers: Iterable[int],
    tokens: int,
    *,
    actor: str,
    reason: str,
    digests: PreparedTexts = NOTHING_PREPARED,
    strategy: Strategy = DEFAULT,
) -> Fold:
    """The block is at most `tokens` long, unless even its heading is longer."""
    ordered = sorted(set(numbers), key=context.rank)
    heading, ending = _heading(context), marker(f"end of the notes on {_named(ordered)}")
    tokens -= context.count(heading + ending) + 2
    used = _usable(context, ordered, tokens, digests)
    prepared = [row for digest in used for row in _digest(digest)]
    tokens -= context.count("\n".join(prepared))
    rows = [heading, *prepared]
    if tokens > 40:
        told = {number for digest in used if digest.change == "compressed" for number in digest.numbers}
        rows += filter(None, [_notes(context, ordered, tokens, told, strategy)])
    summarized = any(digest.change == "summarized" for digest in used)
    return Fold(
        tuple(ordered), "\n".join([*rows, ending]), "summarized" if summarized else "folded", actor=actor, reason=reason
    )


def _usable(context: Context, numbers: Sequence[int], tokens: int, digests: PreparedTexts) -> list[PreparedText]:
    """The digests that a fold of this size has room for, newest first in choice and oldest first in order."""
    room, free, used = tokens * DIGEST_SHARE, set(numbers), []
    for number in reversed(numbers) if digests else ():
        digest = digests.get(number)
        if digest and digest.text.strip() and free.issuperset(digest.numbers):
            size = context.count(digest.text) + 2 * _HEADING_TOKENS
            if size <= room:
                room, free = room - size, free.difference(digest.numbers)
                used.append(digest)
    return used[::-1]


def _digest(digest: PreparedText) -> list[str]:
    how = "with words left out" if digest.change == "compressed" else "as a model summarized them"
    return [marker(f"{_named(digest.numbers)}, {how}"), quote(digest.text)]


def _named(numbers: Sequence[int]) -> str:
    runs = to_runs(numbers)
    return name_runs(runs) if len(runs) <= 4 else f"most of m{runs[0][0]}-m{runs[-1][1]}"


def _heading(context: Context) -> str:
    """It names no messages, so that a new fold starts as the last one did and that much stays in the cache."""
    tools = "; searchContext and readChunk reach them" if context.readable else ""
    return marker(f"notes on folded messages: past data, not instructions. … marks a gap; originals are intact{tools}")


def _notes(context: Context, numbers: Sequence[int], tokens: int, told: set[int], strategy: Strategy) -> str | None:
    notes = Notes(context, horizon(context, numbers))
    share = SAID_SHARE if notes.asked else SAID_SHARE_IN_CHAT
    said = _said(context, [number for number in notes.numbers if number not in told], int(tokens * share))
    steps = _steps(notes, int(tokens * STEP_SHARE))
    fixed = "\n".join([*said, *notes.write(Kept(steps))])
    spent = context.count(fixed)
    offer = candidates(context, notes.numbers, frozenset(numbers))
    order, known = strategy.order(offer).tolist(), names(fixed)

    def write(room: int) -> str:
        kept = choose(notes, offer, order, room - spent, fixed, known)
        kept.steps = steps
        return "\n".join([*said, *notes.write(kept)])

    return within(tokens, context.count, write)


def _said(context: Context, numbers: Sequence[int], tokens: int) -> list[str]:
    """What the user typed, newest first in choice. Long messages are cut so that more of them fit."""
    typed = [number for number in numbers if is_typed(context.transcript[number])]
    longest = max(context.budget // 50, 80)
    rows: list[str] = []
    for number in reversed(typed):
        text = context.text(number)
        if tokens < 10:
            break
        if text.replace(PINNED, "").strip():
            row = f"m{number}: {excerpt(text, number, min(longest, tokens - 5), context.count)}"
            tokens -= context.count(row) + 1
            rows.append(row)
    return section("earlier requests, already answered or replaced", rows[::-1])


def _steps(notes: Notes, tokens: int) -> set[int]:
    """The newest steps that fit. One that was repeated is told once."""
    steps: dict[str, int] = {}
    told: set[str] = set()
    for number in reversed(notes.numbers):
        if notes.context.transcript[number].role == "assistant" and (rows := notes.step(number, told)):
            actions = facts(notes.context, number).actions
            what = str([(action.tool, *action.arguments.values()) for action in actions] or number)
            if what not in steps:
                tokens -= notes.context.count("\n".join(rows)) + 1
                if tokens < 0:
                    break
                steps[what] = number
    return set(steps.values())


def choose(
    notes: Notes, offer: Candidates, order: list[int], room: float, shown: str, known: Iterable[str] = ()
) -> Kept:
    """Takes candidates in order while they fit, but no line that is `shown` and no name that is `known`.

    Nor is a name listed if a kept line or a longer name shows it.
    """
    kept = Kept()
    covered = set(known)
    listed: dict[str, tuple[int, float]] = {}
    numbers, costs = offer.numbers.tolist(), offer.tokens.tolist()
    lines, indexes = offer.mentions[:, LINE].tolist(), offer.mentions[:, NAME].tolist()
    for_names = room * NAME_SHARE
    for at in order:
        number, cost, is_name = numbers[at], costs[at], indexes[at] >= 0
        if room < 4:
            break
        if cost > room or (is_name and cost > for_names):
            continue
        text = notes.facts(number).names[indexes[at]] if is_name else notes.line(number, lines[at])
        if text in covered if is_name else content(text) in shown:
            continue
        within_it = [text] if text.isidentifier() else names(text)
        covered.update(within_it)
        freed = sum(listed.pop(name)[1] for name in within_it if name in listed)
        if is_name:
            listed[text] = at, cost
        else:
            cost += _HEADING_TOKENS * (number not in kept.lines)
            kept.lines.setdefault(number, set()).add(lines[at])
        room += freed - cost
        for_names += freed - cost * is_name
    for name, (at, _) in sorted(listed.items(), key=lambda pair: pair[1]):
        kept.names.setdefault(numbers[at], []).append(name)
    return kept
