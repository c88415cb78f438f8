"""All that a fold could keep, and what each piece is worth."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from msgspec import Struct

from pinfold.compiler.analysis.facts import LINE, NAME, PASSAGE, PROSE, TRAITS
from pinfold.compiler.analysis.passages import Action, Part, Passage, Sign, Trait
from pinfold.compiler.fold.history import FoldedHistory
from pinfold.compiler.ranking.features import Candidates, Floats

# ----------------------------------------------------------------------------------------------------------------------
# What a fold chooses among, and the scale on which it compares them.
#
# A piece's worth is the log of its value for each token, to a model that must carry on from the fold. The brief starts
# at about 10, the state of the work at about 6, and passages for reference at about 3. Worth fades with age and with
# depth in a long text, so that the opening of an old ticket can still give way to a fresh failure.

FADE_BY_REPLY = 0.6
FADE_BY_REQUEST = 0.4


class Piece(Struct, frozen=True, gc=False):
    worth: float
    number: int
    what: Passage | Action
    in_story: bool = True
    """It is told in its place among the messages, rather than after them for reference."""
    reuse: float = 0
    """Grows with the odds that the agent will quote it, for its size."""


def fading(amount: float, scale: float) -> float:
    """Grows with the log of `amount`, from 0. At `scale` it is 0.7."""
    return math.log1p(amount / scale) if amount > 0 else 0


def age(history: FoldedHistory, number: int) -> float:
    """The worth that a message has lost to the replies and requests that came after it."""
    by_replies = FADE_BY_REPLY * math.log1p(history.replies_since[number] / 8)
    return by_replies + FADE_BY_REQUEST * math.log1p(history.requests_since[number])


# ----------------------------------------------------------------------------------------------------------------------
# The brief: what users asked for, and what that rests on. Each is told by its part in the conversation.

REQUEST = 10.0
REQUEST_FADE = 0.7  # with later requests
REQUEST_DEPTH = 1.0
PASTED_DEPTH = 1.5  # in a request that is mostly a log or code
NUDGE = 4.0
PROPOSAL = 2.5
"""What a reply gains when the newest request answers it."""
DOCUMENT = 4.5
DOCUMENT_ASKED_FOR = 2.5
DOCUMENT_EARLY = 0.7
DOCUMENT_IN_FIELDS = 0.7  # it is not in sentences, and may be a log
DOCUMENT_FADE = 0.9  # with later requests, and half as fast if it was asked for
DOCUMENT_DEPTH = 0.6

_TELLING_WORD = re.compile(r"\w++(?:[-.]\w++)+|\w*\d\d\w*|\w+_\w+")
_DIRECTORY = re.compile(r"(?<![^\s/])[^\s/]*+/(?=[^\s/])")
_ONE_NAME = re.compile(r"[\w-]+: [\w:/-]+")
_USERS_WORD = re.compile(
    r"\b(?:the )?user (?:has )?(?:said|answered|replied|chose|selected|rejected|denied|doesn't)", re.I
)
_APPROVAL = re.compile(r"\buser (?:has )?(?:approved|accepted|agreed)|\b(?:approved|accepted) by the user", re.I)
_NAMING_REQUESTS = 12  # the newest ones, beside the first
_FIRST_STEPS = 3
_FIRST_STAYS_OPEN = 0.75
# In characters.
_READ_OF_A_REQUEST = 20_000
_OPENING = 200
_LONGEST_ANSWER = 1500
_SHORTEST_DOCUMENT = 200


class Brief:
    def __init__(self, history: FoldedHistory) -> None:
        self.history = history

    def request(self, number: int) -> Iterator[Piece]:
        """A long message keeps its two ends, where the asking is, before what was pasted between them."""
        known = self.history.facts[number]
        worth = self._typed_worth(number) if number in self.history.requests else NUDGE - age(self.history, number)
        fade = REQUEST_DEPTH if known.prose > PROSE else PASTED_DEPTH
        for passage in known.passages:
            depth = min(passage.span.start, 2 * (len(known.text) - passage.span.end) + 300)
            yield Piece(worth - fade * fading(depth, 800), number, passage)

    def _typed_worth(self, number: int) -> float:
        is_first = self.history.requests[:1] == [number]
        return REQUEST - (0 if is_first else REQUEST_FADE * fading(self.history.requests_since[number], 1))

    def proposal(self, number: int) -> float:
        """What a reply gains because a user answered it: "B, please" means nothing without it."""
        answer = self.history.following.get(number)
        if answer is None or answer not in self.history.typed:
            return 0
        return PROPOSAL / (1 + self.history.requests_since[answer]) ** 2

    def approved(self, action: Action) -> list[Piece]:
        """A plan that the agent put in a call, if the result reports that the user agreed to it."""
        history, result = self.history, self.history.result_of(action)
        if result is None or not action.writes or not _APPROVAL.search(history.facts[result].text[:_OPENING]):
            return []
        worth = (
            DOCUMENT + DOCUMENT_ASKED_FOR + DOCUMENT_EARLY - DOCUMENT_FADE * fading(history.requests_since[result], 2)
        )
        return [
            Piece(worth - DOCUMENT_DEPTH * fading(passage.span.start, 1500), action.number, passage)
            for passage in history.facts[action.number].passages
            if passage.span.first in action.lines
        ]

    def answer(self, number: int) -> list[Piece]:
        """A short result that answers a question in its call, or reports what the user said. It stays a tool's text."""
        known, action = self.history.facts[number], self.history.asked.get(number)
        if not action or len(known.text) > _LONGEST_ANSWER or known.is_code:
            return []
        asks = any(line.endswith(("?", "？")) and line.count(" ") > 2 for line in action.arguments.values())
        if not asks and not _USERS_WORD.search(known.text[:_OPENING]):
            return []
        return [Piece(self._typed_worth(number) - 1, number, passage) for passage in known.passages]

    def document(self, number: int) -> list[Piece]:
        """A result in sentences. It is part of the brief if a request named it, or if it was loaded like a skill.

        So is any result but code that an agent fetches by that name as it starts, such as a ticket in fields.
        """
        history, known = self.history, self.history.facts[number]
        is_document = known.prose > PROSE and len(known.text) >= _SHORTEST_DOCUMENT
        if not is_document and (known.is_code or not self._is_early(number) or not self.named(number)):
            return []
        asked_for = max(self.named(number), self._is_loaded(number))
        worth = DOCUMENT + DOCUMENT_ASKED_FOR * asked_for + DOCUMENT_EARLY * self._is_early(number)
        worth -= DOCUMENT_FADE * (1 - asked_for / 2) * fading(history.requests_since[number], 1)
        worth -= 0 if is_document else DOCUMENT_IN_FIELDS
        return [
            Piece(worth - DOCUMENT_DEPTH * fading(passage.span.start, 1500), number, passage, in_story=asked_for > 0)
            for passage in known.passages
        ]

    def named(self, number: int) -> float:
        """1 if the newest request names what this result's call fetched, less for an older request, else 0."""
        history = self.history
        if not (action := history.asked.get(number)):
            return 0
        words = " ".join(history.own_arguments(action)).split()
        subject = _DIRECTORY.sub(" ", " ".join(word for word in words if word.strip("\"'") not in self._directories))
        naming = (
            request
            for request, words in self._request_words.items()
            if history.context.rank(request) < history.context.rank(number) and any(word in subject for word in words)
        )
        return max(map(self._openness, naming), default=0)

    def _openness(self, request: int) -> float:
        """How likely a request is to be still at work. Later ones often only add to the first."""
        by_age = 1 / math.sqrt(1 + self.history.requests_since[request])
        return max(by_age, _FIRST_STAYS_OPEN) if request == self.history.requests[0] else by_age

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


# ----------------------------------------------------------------------------------------------------------------------
# The state of the work: what the agent concluded, what it did, and how that went.

SAID = 6.5
SAID_LAST = 1.0  # a reply that ends the agent's turn reports on it
SAID_CONCLUDES = 1.0
SAID_ANNOUNCES = -1.0
SAID_DEPTH = 0.7
THOUGHT = 3.5

CALL = 6.0
CALL_CHANGES = 1.0  # it wrote a file, or changed something else
CALL_READS = -0.3
CALL_ROUTINE = 0.8  # with later calls like it
CALL_LENGTH = 0.6

WRITTEN = 5.0
WRITTEN_SCRIPT = 0.5
WRITTEN_OPENS = 0.6  # it starts a definition, or stands under none
WRITTEN_DEPTH = 0.8
DEFINED = 6.3  # a line that stands for what an edit added
DEFINED_LATER = 0.6  # with each such line before it
UNCHANGED = 1.5

OUTCOME = 5.8
OUTCOME_FAILS = 1.0
OUTCOME_DEPTH = 0.8
OUTCOME_LENGTH = 0.5
KEY_LINE = 6.3
KEY_LINE_FAILED = 1.0  # its call failed, so this is a dead end
KEY_LINE_NEWEST = 0.7  # no later call was the same, so this is how things stand

_SMALL_EDIT = 30  # lines. A longer one is kept for reference
_CHANGES = re.compile(
    r"(?<![a-z-])(?:add|commit|push|merge|rebase|reset|restore|checkout|switch|stash|install|migrate|deploy|rm|mv|cp"
    r"|kill|create|update|modify|delete|remove|close|cancel|book|send|post|sed -i)(?![a-z./-])"
    r"|(?<![\d=&-])>>? ?(?!/dev|&)[\w/]"
)
_COMMAND_CHARACTERS = 300


def said(history: FoldedHistory, number: int, passage: Passage) -> float:
    """The worth of some of the agent's own words."""
    if passage.part is Part.THOUGHT:  # reasoning ends in its conclusion
        return THOUGHT - age(history, number) - fading(len(history.facts[number].text) - passage.span.end, 300)
    is_last = history.following.get(number) in history.typed
    worth = SAID + SAID_LAST * is_last - age(history, number) - SAID_DEPTH * fading(passage.span.start, 600)
    if passage.signs & Sign.CONCLUDES:
        return worth + SAID_CONCLUDES
    return worth + SAID_ANNOUNCES if passage.signs & Sign.ANNOUNCES and not is_last else worth


def call(history: FoldedHistory, number: int, action: Action) -> Piece:
    result, arguments = history.result_of(action), history.own_arguments(action)
    worth = (
        CALL - age(history, number) - CALL_LENGTH * fading(sum(map(len, arguments)), 120) - _routine(history, action)
    )
    if action.writes:
        worth += CALL_CHANGES
    elif result is not None and history.facts[result].is_code:
        worth += CALL_READS
    elif _CHANGES.search(" ".join([action.tool, *arguments[:1]])[:_COMMAND_CHARACTERS]):
        worth += CALL_CHANGES
    return Piece(worth, number, action)


def _routine(history: FoldedHistory, action: Action) -> float:
    return CALL_ROUTINE * fading(history.later_alike[action.key], 2)


def written(history: FoldedHistory, number: int, action: Action) -> Iterator[Piece]:
    """What a call wrote or ran, where that takes several lines. Of a long edit, the story tells what it defined."""
    known, lost, depth = history.facts[number], age(history, number), 0
    worth, is_small = WRITTEN + WRITTEN_SCRIPT * (not action.files) - lost, len(action.lines) < _SMALL_EDIT
    scale = 1000 if known.prose > PROSE else 300  # a plan or a report tells more of the work than code does
    for passage in known.passages:
        if passage.span.first not in action.lines:
            continue
        if passage.part is Part.UNCHANGED:
            yield Piece(UNCHANGED - lost, number, passage, in_story=False)
        else:
            depth = min(depth, passage.depth)
            own = worth + WRITTEN_OPENS * (passage.under is None) - WRITTEN_DEPTH * fading(depth, scale)
            yield Piece(own, number, passage, in_story=is_small)
            depth += passage.size
    if action.files and not history.has_failed(action):
        for before, line in enumerate(line for line in known.key_lines if line.span.first in action.lines):
            yield Piece(DEFINED - lost - DEFINED_LATER * fading(before, 2), number, line)


def outcome(history: FoldedHistory, number: int) -> Iterator[Piece]:
    """A result that says how something went. Its ends and its failures tell most."""
    known, start = history.facts[number], history.content_start(number)
    base = OUTCOME - _staleness(history, number) - OUTCOME_LENGTH * fading(len(known.text) - start, 200)
    failures = 0
    for passage in known.passages:
        worth = base - OUTCOME_DEPTH * fading(min(passage.span.start - start, len(known.text) - passage.span.end), 300)
        if passage.signs & Sign.FAILURE:
            failures += 1
            worth = max(worth, base - 1) + OUTCOME_FAILS * (1 + known.failed) / failures**0.5
        yield Piece(worth, number, passage)


def key_lines(history: FoldedHistory, number: int) -> Iterator[Piece]:
    """The lines that say how a call ended, so that no call is told without that for the sake of a few tokens."""
    known, action = history.facts[number], history.asked.get(number)
    is_newest = action is None or (not action.writes and history.is_newest(action))
    worth = KEY_LINE + KEY_LINE_FAILED * known.failed + KEY_LINE_NEWEST * is_newest - _staleness(history, number)
    return (Piece(worth, number, line) for line in known.key_lines)


def _staleness(history: FoldedHistory, number: int) -> float:
    action = history.asked.get(number)
    return age(history, number) + (_routine(history, action) if action else 0)


# ----------------------------------------------------------------------------------------------------------------------
# Lists all that a fold could keep: the brief, the state of the work, and passages for reference.

# Code that a result shows.
CODE = 2.5
CODE_NAMED = 1.5  # a request names it
CODE_EXPLAINED = 0.8
CODE_ADDED = 1.0  # the new lines of a diff
CODE_DEPTH = 0.3
CODE_AGE = 0.5

TRUST = 0.5
"""The ranking's odds are too sure of themselves: at face value, one likely line would outweigh a likely function."""
NAME_IN_A_PASSAGE = 0.03
"""A name counts for little there, since the index can hold it more cheaply."""

_LABEL_CHARACTERS = 60
_SHORT_RESULT = 1200  # characters. Whatever it looks like, it says how something stands
_MOST_PASSAGES = 2**20  # of a message, for packing its number and a passage's index into one integer


def pieces(history: FoldedHistory, offer: Candidates, odds: Floats) -> list[Piece]:
    """`odds` are the strategy's log-odds that the agent will use each line and name of `offer` again."""
    likely = np.exp(TRUST * np.clip(odds, -30, 30)) * np.where(offer.mentions[:, NAME] < 0, 1, NAME_IN_A_PASSAGE)
    of_passage = {(number, passage.span): value for number, passage, value in by_passage(history, offer, likely)}
    is_argument = (offer.mentions[:, TRAITS] & Trait.ARGUMENT.value != 0) & (offer.mentions[:, NAME] < 0)
    places = zip(offer.numbers[is_argument].tolist(), offer.mentions[is_argument, LINE].tolist(), strict=True)
    of_argument = dict(zip(places, likely[is_argument].tolist(), strict=True))
    brief, found = Brief(history), []
    for number in reversed(history.numbers):
        for piece in _pieces_of(history, brief, number):
            if isinstance(what := piece.what, Passage):
                value, size = of_passage.get((number, what.span), 0), what.size
            else:
                value = sum(of_argument.get((number, line), 0) for line in what.arguments)
                size = sum(map(len, what.arguments.values()))
            reuse = value / (size + _LABEL_CHARACTERS)
            found.append(Piece(piece.worth, number, what, piece.in_story, reuse) if value else piece)
    return found


def best_first(pieces: Iterable[Piece], for_reuse: float) -> list[Piece]:
    """`for_reuse` is the worth of a piece that the agent is sure to use again."""
    weight = math.exp(for_reuse)
    return sorted(pieces, key=lambda piece: -math.exp(piece.worth) - weight * piece.reuse)


def by_passage(history: FoldedHistory, offer: Candidates, values: Floats) -> Iterator[tuple[int, Passage, float]]:
    """Sums the values of lines and names over the passages that hold them. Each comes with its message's number."""
    held = offer.mentions[:, PASSAGE] >= 0
    places, groups = np.unique(
        offer.numbers[held] * _MOST_PASSAGES + offer.mentions[held, PASSAGE], return_inverse=True
    )
    for place, total in zip(places.tolist(), np.bincount(groups, values[held]).tolist(), strict=True):
        number, index = divmod(place, _MOST_PASSAGES)
        yield number, history.facts[number].passages[index], total


def _pieces_of(history: FoldedHistory, brief: Brief, number: int) -> Iterator[Piece]:
    if number in history.typed:
        yield from brief.request(number)
    elif history.role(number) == "assistant":
        yield from _reply(history, brief, number)
    elif not _is_told_elsewhere(history, history.asked.get(number)):
        start = history.content_start(number)
        found = _result(history, brief, number)
        yield from (each for each in found if isinstance(each.what, Passage) and each.what.span.end >= start)


def _result(history: FoldedHistory, brief: Brief, number: int) -> list[Piece]:
    known = history.facts[number]
    if answer := brief.answer(number):
        return answer
    if known.failed:
        content = []
    else:
        content = brief.document(number) or list(_code(history, brief, number) if known.is_code else ())
    if not content:
        return [*outcome(history, number), *key_lines(history, number)]
    if number in history.superseded:
        return []
    if known.is_viewed or len(known.text) > _SHORT_RESULT:
        return content if known.prose > PROSE else [*content, *key_lines(history, number)]
    as_outcome = outcome(history, number)
    return [max(pair, key=lambda piece: piece.worth) for pair in zip(content, as_outcome, strict=True)]


def _is_told_elsewhere(history: FoldedHistory, action: Action | None) -> bool:
    return history.writes_todos(action) or history.is_repeated(action)


def _reply(history: FoldedHistory, brief: Brief, number: int) -> Iterator[Piece]:
    actions = history.actions(number)
    for passage in history.facts[number].passages:
        if not any(passage.span.first in action.lines for action in actions):
            yield Piece(said(history, number, passage) + brief.proposal(number), number, passage)
    for action in actions:
        if not _is_told_elsewhere(history, action):
            yield call(history, number, action)
            if action.tool or action.writes:  # a fenced command of one line is all in its call's row
                yield from brief.approved(action) or written(history, number, action)


def _code(history: FoldedHistory, brief: Brief, number: int) -> Iterator[Piece]:
    known = history.facts[number]
    base = CODE + CODE_NAMED * brief.named(number) - CODE_AGE * age(history, number)
    for passage in known.passages:
        worth = base - CODE_DEPTH * fading(passage.depth, 1000)
        worth += CODE_EXPLAINED * bool(passage.signs & Sign.EXPLAINED) + CODE_ADDED * bool(passage.signs & Sign.ADDS)
        yield Piece(worth, number, passage, in_story=False)
