"""The brief: what users asked for, and what that rests on. Each is told by its part in the conversation."""

import math
import re
from collections.abc import Iterator
from functools import cached_property

from pinfold.compiler.analysis.facts import PROSE
from pinfold.compiler.analysis.layout import Action
from pinfold.compiler.fold.history import History
from pinfold.compiler.fold.pieces import Piece, age, fading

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
    def __init__(self, history: History) -> None:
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
