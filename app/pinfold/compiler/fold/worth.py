"""All that a fold could keep, and what each piece is worth.

A piece's worth is the log of its value for each token, to a model that must carry on from the fold. Its part in the
conversation gives it one of four levels. It then loses worth with age, with depth in a long text, and by being one of
many alike, so that the tail of an old ticket can give way to a fresh failure.
"""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from msgspec import Struct

from pinfold.compiler.analysis.facts import LINE, NAME, PASSAGE, PROSE, TRAITS
from pinfold.compiler.analysis.passages import ROUTINE, Action, Part, Passage, Sign, Trait, names, rarities
from pinfold.compiler.fold.history import FoldedHistory
from pinfold.compiler.ranking.features import Candidates, Floats

BRIEF = 7.5
"""What the job is: a request, a document that it names, a proposal or a plan that the user agreed to."""
STATE = 6.5
"""How it stands: what the agent said, its calls, how each ended, and what each edit added."""
DETAIL = 5.0
"""The rest of what it wrote or was told."""
REFERENCE = 2.5
"""Code that it read."""
AGE = 0.15
DEPTH = 0.7
TRUST = 0.5
"""The ranking's odds are too sure of themselves: at face value, one likely line would outweigh a likely function."""

# In characters.
_PARAGRAPH = 600
_SHORT_RESULT = 1200  # whatever it looks like, it says how something stands
_SHORTEST_DOCUMENT = 200
_LABEL = 60
_READ_OF_A_REQUEST = 20_000

_SMALL_EDIT = 30  # lines. A longer one is kept for reference
_ROWS_OF_A_TABLE = 24  # more lines of one form are a log
_FIRST_STEPS = 3
_NAMING_REQUESTS = 12  # the newest ones, beside the first
_MOST_PASSAGES = 2**20  # of a message, for packing its number and a passage's index into one integer
_TELLING_WORD = re.compile(r"\w++(?:[-.]\w++)+|\w*\d\d\w*|\w+_\w+")
_DIRECTORY = re.compile(r"(?<![^\s/])[^\s/]*+/(?=[^\s/])")
_ONE_NAME = re.compile(r"[\w-]+: [\w:/-]+")


class Piece(Struct, frozen=True, gc=False):
    worth: float
    number: int
    what: Passage | Action
    in_story: bool = True
    """It is told in its place among the messages, rather than after them for reference."""
    reuse: float = 0
    """Grows with the odds that the agent will quote it, for its size."""


def pieces(history: FoldedHistory, offer: Candidates, odds: Floats) -> list[Piece]:
    """`odds` are the strategy's log-odds that the agent will use each line and name of `offer` again."""
    likely = np.exp(TRUST * np.clip(odds, -30, 30)) * (offer.mentions[:, NAME] < 0)  # the index holds names cheaply
    of_passage = {(number, passage.span): value for number, passage, value in by_passage(history, offer, likely)}
    is_argument = (offer.mentions[:, TRAITS] & Trait.ARGUMENT.value != 0) & (offer.mentions[:, NAME] < 0)
    places = zip(offer.numbers[is_argument].tolist(), offer.mentions[is_argument, LINE].tolist(), strict=True)
    of_argument = dict(zip(places, likely[is_argument].tolist(), strict=True))
    weigher, found = _Weigher(history), []
    for number in reversed(history.numbers):
        for piece in weigher.pieces_of(number):
            if isinstance(what := piece.what, Passage):
                value, size = of_passage.get((number, what.span), 0), what.size
            else:
                value = sum(of_argument.get((number, line), 0) for line in what.arguments)
                size = sum(map(len, what.arguments.values()))
            found.append(Piece(piece.worth, number, what, piece.in_story, value / (size + _LABEL)) if value else piece)
    return found


def best_first(pieces: Iterable[Piece]) -> list[Piece]:
    """A piece that the agent is sure to use again is worth as much as the state of the work."""
    return sorted(pieces, key=lambda piece: -math.exp(piece.worth - STATE) - piece.reuse)


def by_passage(history: FoldedHistory, offer: Candidates, values: Floats) -> Iterator[tuple[int, Passage, float]]:
    """Sums the values of lines and names over the passages that hold them. Each comes with its message's number."""
    held = offer.mentions[:, PASSAGE] >= 0
    places, groups = np.unique(
        offer.numbers[held] * _MOST_PASSAGES + offer.mentions[held, PASSAGE], return_inverse=True
    )
    for place, total in zip(places.tolist(), np.bincount(groups, values[held]).tolist(), strict=True):
        number, index = divmod(place, _MOST_PASSAGES)
        yield number, history.facts[number].passages[index], total


def _deep(characters: int) -> float:
    return DEPTH * math.log1p(max(characters, 0) / _PARAGRAPH)


class _Weigher:
    def __init__(self, history: FoldedHistory) -> None:
        self.history = history
        self._later_documents = 0  # messages are weighed from the newest back

    def pieces_of(self, number: int) -> Iterable[Piece]:
        history = self.history
        if history.role(number) == "assistant":
            return self._reply(number)
        if self._is_told_elsewhere(history.asked.get(number)):
            return ()
        found = self._request(number) if number in history.typed else self._result(number)
        return filter(None, map(self._unless_routine, found))

    def _unless_routine(self, piece: Piece) -> Piece | None:
        """What a long text repeats is worth less, and nothing at all without a name, a failure or a table's figures."""
        passage, text = piece.what, self.history.facts[piece.number].text
        if not isinstance(passage, Passage) or passage.span.end < self.history.content_start(piece.number):
            return None
        if passage.rarity >= ROUTINE or len(text) <= _SHORT_RESULT or passage.signs & Sign.FAILURE:
            return piece
        said = text[passage.span.start : passage.span.end]
        if not (names(said) or (passage.rarity * _ROWS_OF_A_TABLE >= 1 and any(map(str.isdigit, said)))):
            return None
        return Piece(piece.worth + math.log(passage.rarity), piece.number, passage, piece.in_story)

    def _is_told_elsewhere(self, action: Action | None) -> bool:
        return self.history.writes_todos(action) or self.history.is_repeated(action)

    def _lost(self, number: int, action: Action | None = None) -> float:
        """The worth that a step has lost to the replies since, and to later calls like its own."""
        alike = self.history.later_alike[action.key] if action else 0
        return AGE * math.log1p(self.history.replies_since[number]) + math.log1p(alike) / 2

    def _brief(self, number: int) -> float:
        """The brief ages only with requests, however long the agent works."""
        return BRIEF - AGE * math.log1p(self.history.requests_since[number])

    def _request(self, number: int) -> Iterator[Piece]:
        """The user's own words are in the record. Once a paste is answered, it counts for no more than a result."""
        known, is_answered = self.history.facts[number], self.history.requests_since[number] > 0
        for passage in known.passages:
            is_brief = passage.signs & Sign.SENTENCES or not is_answered
            worth = self._brief(number) if is_brief else DETAIL - self._lost(number)
            yield Piece(worth - _deep(min(passage.depth, len(known.text) - passage.span.end)), number, passage)

    def _reply(self, number: int) -> Iterator[Piece]:
        history, known = self.history, self.history.facts[number]
        actions, answer = history.actions(number), history.following.get(number)
        # "B, please" means nothing without the reply that it answers.
        is_proposal = answer in history.typed and not history.requests_since[answer]
        worth = self._brief(number) if is_proposal else STATE - self._lost(number)
        for passage in known.passages:
            if passage.part is Part.THOUGHT:  # reasoning ends in its conclusion
                yield Piece(DETAIL - self._lost(number) - _deep(len(known.text) - passage.span.end), number, passage)
            elif passage.part is Part.SAID or not any(passage.span.first in action.lines for action in actions):
                rarity = self._rarity_among_replies.get((number, passage.span.start), 1)
                yield Piece(worth - _deep(passage.depth) + math.log(rarity) * (rarity < ROUTINE), number, passage)
        for action in actions:
            if not self._is_told_elsewhere(action):
                yield Piece(STATE - self._lost(number, action), number, action)
                if action.tool or action.writes:  # a fenced command of one line is all in its call's row
                    yield from self._written(number, action)

    @cached_property
    def _rarity_among_replies(self) -> dict[tuple[int, int], float]:
        """An agent announces its steps in the same words again and again, and says each finding once."""
        said = {
            (number, passage.span.start): known.text[passage.span.start : passage.span.end]
            for number, known in self.history.facts.items()
            for passage in known.passages
            if passage.part is Part.SAID
        }
        return dict(zip(said, rarities(list(said.values())), strict=True))

    def _written(self, number: int, action: Action) -> Iterator[Piece]:
        """What a call wrote or ran, where that takes several lines. Of a long edit, the story tells what it defined."""
        known, lost = self.history.facts[number], self._lost(number)
        is_plan = self.history.is_approval(self.history.result_of(action))
        worth, depth = self._brief(number) if is_plan else DETAIL - lost, 0
        for passage in known.passages:
            if passage.span.first not in action.lines:
                continue
            if passage.part is Part.UNCHANGED:
                yield Piece(REFERENCE - lost, number, passage, in_story=False)
            else:
                depth = min(depth, passage.depth)
                yield Piece(worth - _deep(depth), number, passage, is_plan or len(action.lines) < _SMALL_EDIT)
                depth += passage.size
        if action.files and not self.history.has_failed(action):
            for before, line in enumerate(line for line in known.key_lines if line.span.first in action.lines):
                yield Piece(STATE - lost - DEPTH * math.log1p(before), number, line)

    def _result(self, number: int) -> Iterator[Piece]:
        history, known = self.history, self.history.facts[number]
        lost, start = self._lost(number, history.asked.get(number)), history.content_start(number)
        is_document = known.prose > PROSE and len(known.text) >= _SHORTEST_DOCUMENT and not known.failed
        if (is_document or known.is_code) and number in history.superseded:
            return
        if self._is_asked_for(number, is_document):
            worth = self._brief(number) - math.log1p(self._later_documents) / 2
            self._later_documents += 1
            yield from (Piece(worth - _deep(each.depth), number, each) for each in known.passages)
        elif is_document or (known.is_code and (known.is_viewed or len(known.text) > _SHORT_RESULT)):
            worth = (DETAIL if is_document else REFERENCE) - lost
            yield from (Piece(worth - _deep(each.depth), number, each, in_story=False) for each in known.passages)
        else:  # it says how something went, and its ends and its failures tell most
            for passage in known.passages:
                depth = min(passage.depth - start, len(known.text) - passage.span.end)
                yield Piece(DETAIL - lost - (0 if passage.signs & Sign.FAILURE else _deep(depth)), number, passage)
        if not is_document:
            yield from (Piece(STATE - lost, number, line) for line in known.key_lines)

    def _is_asked_for(self, number: int, is_document: bool) -> bool:
        """Whether a result is a document that a request names or that was loaded like a skill.

        Any result but code counts if the agent fetches it by that name as it starts, such as a ticket in fields.
        """
        known = self.history.facts[number]
        if is_document:
            return self._is_named(number) or self._is_loaded(number)
        return not (known.is_code or known.failed) and self._is_early(number) and self._is_named(number)

    def _is_named(self, number: int) -> bool:
        """Whether an earlier request names what this result's call fetched."""
        history = self.history
        if not (action := history.asked.get(number)):
            return False
        words = " ".join(history.own_arguments(action)).split()
        subject = _DIRECTORY.sub(" ", " ".join(word for word in words if word.strip("\"'") not in self._directories))
        return any(
            history.context.rank(request) < history.context.rank(number) and any(word in subject for word in words)
            for request, words in self._request_words.items()
        )

    @cached_property
    def _directories(self) -> set[str]:
        """The paths that calls show to be directories. To work in one that a request names is not to fetch it."""
        arguments = {line for action in self.history.asked.values() for line in action.arguments.values()}
        paths = {word.strip("\"'") for line in arguments for word in line.split() if word.count("/") > 2}
        return {path[: slash.start()] for path in paths for slash in re.finditer("/", path)}

    @cached_property
    def _request_words(self) -> dict[int, list[str]]:
        """What could name a ticket or a file. Directories are left out, since most calls share them."""
        requests, found = self.history.requests, {}
        for number in {*requests[:1], *requests[-_NAMING_REQUESTS:]}:
            text = _DIRECTORY.sub(" ", self.history.facts[number].text[:_READ_OF_A_REQUEST])
            words = (word for part in text.split() if len(part) < 200 for word in _TELLING_WORD.findall(part))
            found[number] = [word for word in dict.fromkeys(words) if len(word) > 2][:100]
        return found

    def _is_loaded(self, number: int) -> bool:
        """Whether it was fetched by a bare name. Some harnesses send the text after the result, in the user's role."""
        history = self.history
        action = history.asked.get(number) or history.asked.get(history.previous.get(number, -1))
        return bool(action and not action.files and _ONE_NAME.fullmatch(next(iter(action.arguments.values()), "")))

    def _is_early(self, number: int) -> bool:
        """Whether it came in the first steps after a request, when an agent finds out what the job is."""
        history = self.history
        earlier = len(history.requests) - history.requests_since[number]
        if not earlier:
            return False
        return history.replies_since[history.requests[earlier - 1]] - history.replies_since[number] <= _FIRST_STEPS
