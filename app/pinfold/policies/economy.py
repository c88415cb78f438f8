"""The `economy` profile, which edits a prompt when that lowers the bill, long before the window is full."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import takewhile

from pinfold.compiler.analysis.facts import facts
from pinfold.compiler.edits import apply
from pinfold.compiler.line_choice import kind_of
from pinfold.compiler.model_note import Note, NoteSizes
from pinfold.compiler.offload import offload
from pinfold.compiler.plan import WATCH_MARK, compact
from pinfold.compiler.prepared_text import NOTHING_PREPARED, PreparedTexts
from pinfold.compiler.ranking.strategy import FoldShape
from pinfold.core.context import Context
from pinfold.core.json import dump
from pinfold.core.message import Ref, marker
from pinfold.core.prices import USUAL_PRICE
from pinfold.core.profile import Profile
from pinfold.core.threads import compute
from pinfold.core.view import Edit, Fold, Item, Replace, Restore
from pinfold.policies.base import Offer, PolicyContext
from pinfold.policies.default import DefaultPolicy
from pinfold.policies.note_taking import GAVE_UP, NoteTaker
from pinfold.policies.prepared_cache import NoteOutcome
from pinfold.policies.tools.retrieval import RETRIEVAL

# ----------------------------------------------------------------------------------------------------------------------
# Leaves out of a new tool result the passages that an earlier result still shows. The prompt loses no text by it.

_HEADING = marker("lines that repeat an earlier result are left out of this one")
_LEAST_CHARACTERS = 400  # a shorter passage saves too little to be worth a look back
_MOST_CHARACTERS = 400_000  # of results to search, newest first. It bounds a turn's time and memory.


def is_repeat(item: Item) -> bool:
    return item.text is not None and item.text.startswith(_HEADING)


def cut_repeats(context: Context, numbers: Sequence[int], actor: str) -> list[Replace]:
    """Edits for these new results. Each passage keeps its first and last line, so that the model can find it above."""
    texts = {n: context.text(n) for n in numbers if len(context.transcript[n].text) > _LEAST_CHARACTERS}
    if not texts or sum(map(len, texts.values())) > _MOST_CHARACTERS:
        return []
    earlier, edits = _EarlierResults(context), []
    for number, text in texts.items():
        shorter = "\n".join([_HEADING, *_without_repeats(number, text.split("\n"), earlier)])
        if len(shorter) < len(text):
            edits.append(
                Replace(number, shorter, actor=actor, reason="an earlier result in the prompt has these lines")
            )
    return edits


def with_repeats_restored(context: Context, actor: str, plan: Callable[[Context], list[Edit]]) -> list[Edit]:
    """Plans a fold as if no repeat had been cut, because it may take the results that they point to."""
    reason = "a fold may take the earlier result that has its lines"
    restores = [Restore(item.numbers[0], actor=actor, reason=reason) for item in context.view if is_repeat(item)]
    edits = plan(reduce(apply, restores, context))
    folded = {number for edit in edits if isinstance(edit, Fold) for number in edit.numbers}
    return [*(restore for restore in restores if restore.number not in folded), *edits]


class _EarlierResults:
    """The tool results that were sent before and stand whole in the view, by their lines."""

    def __init__(self, context: Context) -> None:
        self._lines: dict[int, list[str]] = {}
        self._places: dict[str, tuple[int, int]] = {}
        room = _MOST_CHARACTERS
        for item in reversed(context.view):
            number = item.number
            if number is None or number >= context.arrived or item.text is not None or context.role(item) != "tool":
                continue
            if number not in context.hidden and len(context.transcript[number].text) <= room:
                room -= len(context.transcript[number].text)
                self._lines[number] = lines = context.text(number).split("\n")
                for index, line in enumerate(lines):
                    self._places.setdefault(line, (number, index))

    def match(self, lines: Sequence[str], start: int) -> tuple[int, int, int]:
        """A result, an index into its lines, and how many of them equal `lines` from `start` on."""
        if not (place := self._places.get(lines[start])):
            return 0, 0, 0
        number, index = place
        theirs, length = self._lines[number], 1
        most = min(len(lines) - start, len(theirs) - index)
        while length < most and lines[start + length] == theirs[index + length]:
            length += 1
        return number, index, length


def _without_repeats(number: int, lines: Sequence[str], earlier: _EarlierResults) -> Iterator[str]:
    start = 0
    while start < len(lines):
        source, index, length = earlier.match(lines, start)
        passage = lines[start : start + max(length, 1)]
        if sum(map(len, passage[1:-1])) >= _LEAST_CHARACTERS:
            # Refs count from 1, and these leave out the passage's two ends.
            own, theirs = Ref(number, start + 2, start + length - 1), Ref(source, index + 2, index + length - 1)
            yield from (passage[0], marker(f"{own} omitted: the same as {theirs}"), passage[-1])
        else:
            yield from passage
        start += len(passage)


# ----------------------------------------------------------------------------------------------------------------------
# Prices the prompts that a round might send, and keeps a branch's bill beside that of its unedited history.
#
# It goes by our own token counts, since many backends do not report their cache. Only the ratios of its figures matter.

RISK = 0.028
"""How far an edit may take a branch's bill above the unedited one. Any turn could be the last, with nothing repaid."""
_STATE = "economy"


def lacks_text(context: Context) -> bool:
    """Whether text has left the prompt. From then on the model needs the tools that fetch it."""
    return any(item.change != "kept" and not is_repeat(item) for item in context.view)


class Ledger:
    """Make it before the round's first edit, and `close` it after the last."""

    def __init__(self, turn: PolicyContext, note: NoteSizes | None) -> None:
        """`note` is what a fold's note would take, if one would be asked for."""
        context, tariff = turn.context, turn.terms.tariff
        price = tariff.at(turn.frame_tokens + context.size) if tariff else USUAL_PRICE
        self.hit, self.miss = price.hit, price.miss
        self._turn, self._frame = turn, turn.frame_tokens
        definitions = dump([tool.definition for tool in RETRIEVAL]).decode()
        self._tool_tokens = context.count(definitions) if turn.client_tools else 0
        self._had_tools = self._tools(context)
        self.is_warm = bool(turn.round) or (context.arrived > 0 and not turn.terms.cache_expired)
        self._last_view = tuple(takewhile(lambda item: (item.number or 0) < context.arrived, context.view))
        last = self._frame + self._had_tools + sum(map(context.tokens, self._last_view))
        self._asking = self._charge(last + note.request, last * self.is_warm) if note else 0
        self._writing = price.output * note.note if note else 0
        self._paid, self._unedited = json.loads(turn.state.get(_STATE, "[0, 0]"))
        if not turn.round:  # the unedited history has no hidden rounds
            self._unedited += self._unedited_bill(context)

    def bill(self, context: Context) -> float:
        """For this round's prompt, if it had this view."""
        tools, last = self._tools(context), self._last_view
        if not self.is_warm or tools != self._had_tools:
            cached = 0  # the tools come first in a prompt
        elif context.view[: len(last)] == last:
            cached = self._frame + tools + sum(map(context.tokens, last))
        else:
            cached = self._frame + tools  # a hosted cache may have no entry between that and the last prompt's end
        return self._charge(self._frame + tools + context.size, cached)

    def pays(self, before: Context, after: Context, turns: int, *, with_note: bool = False) -> bool:
        """Whether an edit saves more over so many further turns than it costs now, and the branch can bear that."""
        bill = self.bill(after) + (self._asking + self._writing) * with_note
        extra = bill - self.bill(before)
        freed = before.size + self._tools(before) - after.size - self._tools(after)
        return freed > 0 and extra < self.hit * freed * turns and (extra < 0 or bill <= self._spare)

    def most_kept(self, context: Context, turns: int) -> int:
        """The largest view that a fold could leave and still pay. It solves `pays`, so that no fold is made in vain."""
        bare = self._frame + self._tool_tokens
        keeps_frame = self.is_warm and self._had_tools == self._tool_tokens
        least, now = self._charge(bare, bare if keeps_frame else 0), self.bill(context)
        if not self.miss:
            return 0
        bearable = (max(self._spare, now) - least) / self.miss
        repaid = (now - least + self.hit * turns * context.size) / (self.miss + self.hit * turns)
        return int(min(bearable, repaid))

    def close(self, note: NoteOutcome | None) -> None:
        """`note` is how the round's request for one ended, if there was one."""
        paid = self.bill(self._turn.context)
        if note:  # an answer that is no note has cost next to no output
            paid += self._asking + self._writing * (not note.is_hopeless)
        totals = self._paid + paid, self._unedited
        self._turn.state[_STATE] = json.dumps([round(total, 1) for total in totals])

    @property
    def _spare(self) -> float:
        """The most that this round may cost."""
        return float(self._unedited * (1 + RISK) - self._paid)

    def _tools(self, context: Context) -> int:
        return self._tool_tokens if lacks_text(context) else 0

    def _unedited_bill(self, context: Context) -> float:
        sizes = {number: context.transcript[number].tokens for number in context.order if number not in context.hidden}
        known = sum(size for number, size in sizes.items() if number < context.arrived)
        return self._charge(self._frame + sum(sizes.values()), self._frame + known if self.is_warm else 0)

    def _charge(self, tokens: int, cached: int) -> float:
        return self.hit * cached + self.miss * (tokens - cached)


# ----------------------------------------------------------------------------------------------------------------------
# The default policy, after the edits that lower the bill: first to new results, which miss no cache, then a fold.

ACTOR = "policy:economy"

# Sizes, as shares of the profile's `keep_tokens`. They were tuned on recorded runs of coding agents.
SHORT = 0.5
"""A view below this is left alone."""
LEAST_KEPT = 0.3
"""A fold keeps less than it would like where the branch cannot bear the miss of more, but never less than this."""
LEAST_FREED = 1
"""More frequent folds save little more, and each hides something."""
MOST_WHILE_WRITING = 2.5
"""An agent that is changing files copies from the code that it read, so a fold waits for a view of this size."""
RECENT_SHARE = 0.4
"""Of what a fold keeps. The rest goes to its notes."""
SKIMMED_RESULT, STUDIED_RESULT = 0.1, 0.2
"""A new result above this is shrunk. Code and prose get more room, because an agent often needs every line of them."""

_STUDIED_KINDS = ("source", "diff", "prose")
_RESULT_BASE, _RESULT_SLOPE = 0.75, 0.2  # a shrunk result has this much of its threshold, and of what lay above it
_MOST_OF_ROOM = 0.5  # in a window so small that a fold would keep more, the default's folds are as cheap
_LEAST_TURNS = 5
_WRITING_REPLIES = 8  # an agent that wrote in one of so many replies is still at it


class _ShortNoteTaker(NoteTaker):
    def note_scale(self, context: Context) -> int:
        return min(context.budget, self.profile.keep_tokens)


class EconomyPolicy(DefaultPolicy):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.notes = _ShortNoteTaker(profile)

    def offer(self, turn: PolicyContext) -> Offer:
        # Adding the tools misses the whole cache, and they are not needed while only repeats have been cut.
        return Offer() if _has_only_repeats_cut(turn.context) else super().offer(turn)

    async def propose(self, turn: PolicyContext) -> None:
        has_notes = self.notes.is_on(turn) or self.notes.is_assumed()
        ledger, asked = Ledger(turn, self.notes.usual_sizes(turn.context) if has_notes else None), None
        if turn.context.size > SHORT * self.profile.keep_tokens:
            can_read = bool(turn.client_tools) and turn.may_call_tools
            context = turn.context.budgeted(turn.context.budget, can_read)
            edits, fold, noted_shape = await compute(True, self._paying_edits, context, ledger)
            if noted_shape and has_notes:
                asked = await self.notes.take(turn)
                if self.notes.is_assumed():
                    turn.assume_note(self.notes.usual_sizes(context))
                elif asked.note:
                    fold = await compute(True, self._fold, _applied(context, edits), noted_shape, asked.note)
            unasked = NoteOutcome(None, "a note would not have paid" if has_notes else GAVE_UP)
            self.apply(turn, [*edits, *fold], asked or unasked)
        # Otherwise recall would fetch what the prompt still shows.
        if not _has_only_repeats_cut(turn.context) or turn.context.size > WATCH_MARK * turn.context.budget:
            await super().propose(turn)
        ledger.close(asked)

    def plan(
        self, context: Context, prepared: PreparedTexts, note: Note | None = None, shape: FoldShape | None = None
    ) -> list[Edit]:
        default_plan = partial(super().plan, prepared=prepared, note=note, shape=shape)
        edits = default_plan(context)
        if any(isinstance(edit, Fold | Replace) for edit in edits) and any(map(is_repeat, context.view)):
            return with_repeats_restored(context, ACTOR, default_plan)
        return edits

    def plan_without_fold(self, context: Context) -> list[Edit] | None:
        """A result may not be shrunk while others point at its lines."""
        edits = super().plan_without_fold(context)
        if edits and any(isinstance(edit, Replace) for edit in edits) and any(map(is_repeat, context.view)):
            return self.plan(context, NOTHING_PREPARED)
        return edits

    def _paying_edits(self, context: Context, ledger: Ledger) -> tuple[list[Edit], list[Edit], FoldShape | None]:
        """The edits to new results. Then a fold with no model if that pays, and its shape if a note would pay too."""
        # A branch is expected to go on for as long again as it has since its last fold.
        turns = max(sum(context.role(item) == "assistant" for item in context.view), _LEAST_TURNS)
        results = _new_results(context)
        edits = cut_repeats(context, results, ACTOR)
        draft = _applied(context, edits)
        if (shrinks := self._shrinks(draft, results)) and ledger.pays(draft, _applied(draft, shrinks), turns):
            edits = list({edit.number: edit for edit in (*edits, *shrinks)}.values())
            draft = _applied(context, edits)
        may_wait = ledger.is_warm and draft.size < MOST_WHILE_WRITING * self.profile.keep_tokens
        shape = None if may_wait and _is_writing(draft) else self._shape(draft, ledger.most_kept(draft, turns))
        fold = self._fold(draft, shape) if shape else []
        folded = _applied(draft, fold)
        if not (fold and ledger.pays(draft, folded, turns)):
            return [*edits], [], None
        return [*edits], fold, shape if ledger.pays(draft, folded, turns, with_note=True) else None

    def _shrinks(self, context: Context, results: Sequence[int]) -> list[Replace]:
        """Only where the model can read the rest. A result that the agent has fetched again stays whole."""
        edits, keep = [], self.profile.keep_tokens
        sizes = {item.number: context.tokens(item) for item in context.view}
        for number in results if context.readable else ():
            if sizes[number] <= SKIMMED_RESULT * keep or _came_before(context, number):
                continue
            is_studied = kind_of(context.transcript[number].text) in _STUDIED_KINDS
            most = keep * (STUDIED_RESULT if is_studied else SKIMMED_RESULT)
            if sizes[number] > most:
                tokens = int(_RESULT_BASE * most + _RESULT_SLOPE * (sizes[number] - most))
                edits += offload(context, [number], tokens, ACTOR, "a large new result would be paid for on every turn")
        return edits

    def _shape(self, context: Context, most_kept: int) -> FoldShape | None:
        """A fold that leaves a view of at most `most_kept`, or none if that would be too small or free too little."""
        keep = self.profile.keep_tokens
        largest = min(most_kept, context.size - LEAST_FREED * keep)
        if largest < LEAST_KEPT * keep:
            return None
        standing = sum(context.tokens(item) for item in context.view if item.number in context.unfoldable)
        standing += context.carried_tokens(context.pins)
        # The newest step stays whole, even where it is larger than the recent steps' share.
        excess = max(sum(map(context.tokens, context.steps[-1])) - RECENT_SHARE * keep, 0)
        kept, room = min(keep, largest - standing - excess), context.budget - standing
        if not LEAST_KEPT * keep <= kept <= _MOST_OF_ROOM * room:
            return None
        return FoldShape(recent=RECENT_SHARE * kept / room, notes=(1 - RECENT_SHARE) * kept / room)

    def _fold(self, context: Context, shape: FoldShape, note: Note | None = None) -> list[Edit]:
        reason = "a fold saves more than its cache miss costs"
        fold = partial(compact, profile=self.profile, actor=ACTOR, reason=reason, move=shape, note=note)
        return with_repeats_restored(context, ACTOR, fold)


def _applied(context: Context, edits: Sequence[Edit]) -> Context:
    return reduce(apply, edits, context)


def _has_only_repeats_cut(context: Context) -> bool:
    return any(map(is_repeat, context.view)) and not lacks_text(context)


def _new_results(context: Context) -> list[int]:
    """The client's tool results that have not been sent yet, and may be edited."""
    last = context.steps[-1]
    whole = [item.numbers[0] for item in last if item.change == "kept" and context.role(item) == "tool"]
    spared = context.fixed | context.held | context.hidden
    return [number for number in whole if number >= context.arrived and number not in spared]


def _came_before(context: Context, number: int) -> bool:
    text = context.transcript[number].text
    return any(message.text == text for message in context.transcript[: context.arrived])


def _is_writing(context: Context) -> bool:
    """Whether the agent is in the middle of changing files. A user's new request ends that."""
    replies = [item.numbers[0] for item in context.view if context.role(item) == "assistant"]
    actions = (action for number in replies[-_WRITING_REPLIES:] for action in facts(context, number).actions)
    return context.view[-1].number != context.request and any(action.writes for action in actions)
