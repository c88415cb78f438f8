"""What is certain about folded messages: the user's own words, what was done, and what is still in force or running."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile

from pinfold.compiler.analysis.passages import ROUTINE, Action, Passage, Sign, is_typed
from pinfold.compiler.analysis.timeline import horizon
from pinfold.compiler.fold.history import FoldedHistory
from pinfold.compiler.fold.worth import Piece
from pinfold.core import languages
from pinfold.core.context import Context
from pinfold.core.message import Call

_CHANGES_COURSE = re.compile(
    r"\b(?:scrap|scratch that|cancel\w*|never ?mind|forget|abandon|abort|stop|drop|skip|undo|revert|instead|actually"
    r"|(?:is|are|it|that|this|called) off|on hold|no longer|any ?more|after all|change of plans?|changed my|i meant"
    r"|correction|no need|not needed|don['’]?t|do not|from (?:now|here) on)\b",
    re.I,
)
_ACTS = (
    "send|post|publish|reply|forward|comment|submit|invite|notify|pay|charge|refund|transfer|book|cancel|approve|create"
    "|update|modify|delete|remove|move|archive|close|drop|commit|push|merge|rebase|reset|revert|clean|deploy|release"
    "|migrate|destroy|upload|install|uninstall|kill|restart|rm|mv"
)
_ACTING_TOOL = re.compile(rf"(?:^|[_.-]|(?<=[a-z])(?=[A-Z]))(?i:{_ACTS})(?![a-z])")
_READING_TOOL = re.compile(r"(?:^|[_.-])(?i:get|list|read|search|find|fetch|show|view)(?![a-z])")
_COMMAND_KEY = re.compile(r'"(?:cmd|command)"')
# The verb is the program or one of its subcommands, and not a word that is searched for.
_ACTING_COMMAND = re.compile(
    rf"(?:\b(?:cmd|command): |^|&& |; )(?!(?:e?grep|rg|echo|cat|man|which|ls)\b)"
    rf"(?:[\w./-]+ ){{0,3}}(?:{_ACTS})(?!\S)(?! --help)"
    r"|-X ?(?:POST|PUT|PATCH|DELETE)\b",
    re.M,
)
_ACKNOWLEDGES = re.compile(r"\b(?:sent|created|deleted|removed|changed|updated|moved|booked|paid|posted)\b\W*\Z", re.I)
_RUNS_ON = re.compile(r"\b(?:background|running|spawned|launched|started|queued)\b", re.I)
_HANDLE = re.compile(r"(?:\b|_)(?:p?id|ID|PID|job|task)\b[\"':= #]+((?=[\w-]*\d)[\w-]+)|[a-z]Id\b[\"':= ]+([\w-]+)")
_ENDED = re.compile(r"\b(?:exited|exit code|finished|completed|ended|done|killed|stopped|terminated|failed)\b", re.I)
_WORD = re.compile(r"[\w-]+")
_MODE = re.compile(r"\b(?:mode|read-only)\b", re.I)
_REPORTS_THE_USER = re.compile(
    r"\buser (?:has )?(?:said|answered|replied|chose|selected|rejected|denied|doesn't)", re.I
)

# In characters.
_TYPED_AT_ONCE = 1500
"""People seldom type more. What lies deeper in a message is taken as pasted."""
_REPORT = 600
"""How far into a result it says how its call went."""

_MOST_OLDER, _LOOKED_BACK = 100, 5000  # messages, before the horizon
_MOST_RUNNING = 8
_DEEDS_WITH_A_REQUEST = 3


def history_of(context: Context, numbers: Sequence[int]) -> FoldedHistory:
    """The newest of these messages, and those requests and deeds among the older ones that a record may still tell."""
    recent = horizon(context, numbers)
    older, lasting = numbers[: len(numbers) - len(recent)][-_LOOKED_BACK:], list[int]()
    for at in reversed(range(len(older))):
        message = context.transcript[older[at]]
        if is_typed(message) or any(map(_acts, message.calls)):
            lasting[:0] = older[at : at + 1 + len(message.calls)]
        if len(lasting) >= _MOST_OLDER:
            break
    return FoldedHistory(context, [*lasting, *recent], context.outside(numbers), numbers)


def _acts(call: Call) -> bool:
    if _ACTING_TOOL.search(call.name):
        return not _READING_TOOL.search(call.name)
    return bool(_COMMAND_KEY.search(call.arguments) and _ACTING_COMMAND.search(call.readable()[:_REPORT]))


class FoldRecord:
    """What a fold keeps first and unranked: the user's words, the calls that had an effect, and what still runs."""

    def __init__(self, history: FoldedHistory) -> None:
        self.history = history
        self._folded = set(history.numbers)

    def pieces(self) -> list[Piece]:
        """In the order in which they get room. What ends or fulfils a request comes before the request itself."""
        history = self.history
        words = {number: self._own_words(number) for number in reversed(history.requests) if number in self._folded}
        found = self._mode()
        found += [piece for own in words.values() for piece in own if self._changes_course(piece)]
        deeds = self.deeds
        for request in reversed(history.requests):
            own = [deed for deed in deeds if history.requests_since[deed.number] == history.requests_since[request]]
            own.sort(key=lambda deed: history.later_alike[deed.key])
            found += [*map(_told, own[:_DEEDS_WITH_A_REQUEST]), *words.get(request, [])[:1]]
        found += [piece for number in reversed(history.numbers) for piece in self._answer(number)]
        found += [piece for own in words.values() for piece in own]
        return list({(piece.number, id(piece.what)): piece for piece in [*found, *map(_told, deeds)]}.values())

    def _own_words(self, number: int) -> list[Piece]:
        """What a user typed before and after a paste, and any rule within it."""
        known = self.history.facts[number]
        own = known.passages
        if len(known.text) > _TYPED_AT_ONCE:
            before = takewhile(lambda each: _is_spoken(each) and each.span.end < _TYPED_AT_ONCE, own[1:])
            near_end = len(known.text) - _TYPED_AT_ONCE / 2
            after = takewhile(lambda each: _is_spoken(each) and each.span.start > near_end, reversed(own))
            own = [*own[:1], *after, *filter(lambda each: self._has_rule(number, each), own), *before]
        return [Piece(0, number, passage) for passage in own]

    def _answer(self, number: int) -> list[Piece]:
        """A short result that answers a question in its call, or reports what the user said. It stays a tool's text."""
        known, action = self.history.facts[number], self.history.asked.get(number)
        if not action or len(known.text) > _TYPED_AT_ONCE or known.is_code:
            return []
        asks = any(line.endswith(("?", "？")) and line.count(" ") > 2 for line in action.arguments.values())
        is_answer = asks or _REPORTS_THE_USER.search(known.text, 0, 200)
        return [Piece(0, number, passage) for passage in known.passages if is_answer]

    def _has_rule(self, number: int, passage: Passage) -> bool:
        text = self.history.facts[number].text[passage.span.start : passage.span.end]
        return any(pin.number == number and pin.text in text for pin in self.history.context.pins)

    def _changes_course(self, piece: Piece) -> bool:
        """The task stays above every fold, so words that may call it off or change it must not fade with age."""
        assert isinstance(piece.what, Passage)
        text = self.history.facts[piece.number].text[piece.what.span.start : piece.what.span.end]
        return bool(_CHANGES_COURSE.search(text)) or languages.withdraws(languages.fold(text))

    @cached_property
    def deeds(self) -> list[Action]:
        """The calls that had an effect beyond the files that they wrote, newest first."""
        history, found = self.history, []
        for number, action in reversed(history.asked.items()):
            if number not in self._folded or history.has_failed(action) or history.writes_todos(action):
                continue
            calls = history.context.transcript[action.number].calls
            if action.writes and action.files and not _ACTING_COMMAND.search(next(iter(action.arguments.values()), "")):
                continue
            acts = any(_acts(call) for call in calls if call.id == action.call_id and call.name == action.tool)
            ran = not action.tool and any(map(_ACTING_COMMAND.search, action.arguments.values()))
            report = history.facts[number].text
            if acts or ran or (len(report) < 80 and _ACKNOWLEDGES.search(report)):
                found.append(action)
        return found

    def _mode(self) -> list[Piece]:
        """The harness's newest notice of a mode, such as planning, unless the user has since accepted the plan."""
        history = self.history
        for number in reversed(history.ordered):
            known = history.facts[number]
            if history.is_approval(number):
                break
            if history.role(number) == "user" and number not in history.asked:
                for start in _notices(known.text):
                    own = [
                        each for each in known.passages if start < each.span.end and each.span.start < start + _REPORT
                    ]
                    return [Piece(0, number, passage) for passage in own if number in self._folded]
        return []

    def running(self) -> list[tuple[Action, str]]:
        """The calls that started something which no later result reports the end of, each with its id."""
        history, found = self.history, dict[str, Action]()
        for number in history.ordered:
            known, action = history.facts[number], history.asked.get(number)
            if history.role(number) == "assistant" or number in history.typed:
                continue
            report = known.text[:_REPORT]
            about = " ".join([report, *(action.arguments.values() if action else ())])
            spoken_of = found.keys() & set(_WORD.findall(about))
            if spoken_of and _ENDED.search(report):
                found = {handle: started for handle, started in found.items() if handle not in spoken_of}
            elif action and not (spoken_of or known.failed or known.is_viewed) and (handle := _started(report)):
                found[handle] = action
        return [(action, handle) for handle, action in found.items() if action.number in self._folded][-_MOST_RUNNING:]


def _told(deed: Action) -> Piece:
    return Piece(0, deed.number, deed)


def _is_spoken(passage: Passage) -> bool:
    return bool(passage.signs & Sign.SENTENCES) and passage.rarity >= ROUTINE


def _notices(text: str) -> Iterator[int]:
    """Where each of a harness's reminders starts that opens by speaking of a mode, the last first."""
    starts = [found.end() for found in islice(re.finditer(r"<system[-_]reminder>\s*", text), 20)]
    return (start for start in reversed(starts) if _MODE.search(text, start, start + 80))


def _started(report: str) -> str | None:
    """The id of what a result says that it started. A tool says so at once, unlike a log that it shows."""
    opening = "\n".join(report.split("\n")[:4])
    handle = _HANDLE.search(opening) if _RUNS_ON.search(opening) else None
    return handle and (handle[1] or handle[2])
