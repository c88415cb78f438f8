"""Gets the model's note for each fold: when it is asked for, how it is waited for, and when a branch stops asking."""

import asyncio
import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, islice
from typing import NamedTuple

from pinfold.compiler.model_note import Frame, NoteRequest, NoteSizes, UnusableNote, read_note, usual_sizes
from pinfold.compiler.plan import DEEP, NEW_SHARE, next_fold
from pinfold.compiler.retrieval.evidence import is_unseen
from pinfold.core.context import Context
from pinfold.core.errors import ApiError
from pinfold.core.message import clean
from pinfold.core.profile import Profile
from pinfold.core.threads import compute
from pinfold.core.view import Rejected, View
from pinfold.policies.background import answer_text
from pinfold.policies.base import PolicyContext, SideCalls
from pinfold.policies.prepared_cache import NoteOutcome
from pinfold.wire.chat.reply import Reply

ACTOR = "note"
GAVE_UP = "the model could not write a note earlier"
_TOO_SLOW = NoteOutcome(None, "the note took longer than note_timeout")

# Keys of the branch's state, which outlasts a restart and reaches other replicas.
_ASKED = "note.asked"
_FAILURES = "note.failures"
_MOST_FAILURES = 2  # calls in a row. One answer that is no note counts as many

_LEAST_FOLDED = 2  # notes' lengths: to fold less is not worth a call
_NEARLY_FULL = 0.97  # of the budget
_LIKE_CALLS, _LOOK_BACK = 3, 100  # the earlier results by which a new one is guessed; messages


class _Asked(NamedTuple):
    """A note that an earlier turn of the branch asked for."""

    turn: str
    through: int
    """The last message that its writer saw."""
    key: str
    words: int
    leaving: int


class NoteTaker:
    """Gets a fold's note from the served model, by a question at the end of the prompt that it has cached."""

    waits = True
    """Whether a fold waits for its note, or goes ahead without one that is not ready."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def is_on(self, turn: PolicyContext) -> bool:
        return self.profile.note and turn.side is not None and not _has_given_up(turn)

    def is_assumed(self) -> bool:
        """Whether notes are only estimated, since the profile calls no model."""
        return self.profile.note and self.profile.mode == "observe"

    def usual_sizes(self, context: Context) -> NoteSizes:
        return usual_sizes(context.budget, self.note_scale(context))

    def start_ahead(self, turn: PolicyContext, reply: Reply) -> None:
        """Has the note written while the client runs its tools, if their results will call for a fold."""
        side = turn.side
        if not (side and self.is_on(turn) and self.is_fold_next(turn.context, reply)) or _earlier_request(turn):
            return
        if request := self._request(side, turn.context, turn.context.view):
            self._start(turn, side, request)
            asked = _Asked(side.turn, _last_number(request.context.view), _key(request), request.words, request.leaving)
            turn.state[_ASKED] = json.dumps(asked)

    def is_fold_next(self, context: Context, reply: Reply) -> bool:
        """Only a reply with calls is sure of another turn. A low guess at their results wastes no note."""
        if not reply.calls:
            return False
        results = sum(min(islice(_result_sizes(context, call.name), _LIKE_CALLS), default=0) for call in reply.calls)
        room = context.budget - context.size - max(results, (1 - _NEARLY_FULL) * context.budget)
        own = "".join([reply.text, *(call.arguments for call in reply.calls)])
        return 4 * len(own) > room and context.count(own) > room  # no character has more than four tokens

    async def take(self, turn: PolicyContext) -> NoteOutcome:
        """The note for a fold that is due now. Logs what the check found, and counts a failure."""
        side, context = turn.side, turn.context
        if not (side and self.is_on(turn)):
            return NoteOutcome(None, GAVE_UP)
        earlier = _earlier_request(turn)
        turn.state.pop(_ASKED, None)
        asked_in, request = earlier or (None, None)
        if not request and self.waits and not is_unseen(context):
            request = self._request(side, context, _before_newest_step(context))
        if not request:
            return NoteOutcome(None, "no note could stand for these messages" if self.waits else "no note was begun")
        pending = turn.prepared.notes.get(_key(request))
        if not pending and asked_in and (reply := await side.logged_note(asked_in)):
            outcome = await _read(request, reply, side.frame())
        elif pending and pending.done():
            outcome = pending.result()
        elif self.waits:
            try:
                outcome = await side.wait(self._start(turn, side, request))
            except TimeoutError:
                outcome = _TOO_SLOW
        else:
            return NoteOutcome(None, "the note was not ready")
        if not outcome.note:
            turn.prepared.notes.pop(_key(request), None)
        failures = 0 if outcome.note else int(turn.state.get(_FAILURES, 0)) + 1
        turn.state[_FAILURES] = str(_MOST_FAILURES if outcome.is_hopeless else failures)
        if outcome.finding:
            turn.reject(ACTOR, [_last_number(request.context.view)], Rejected(outcome.finding))
        return outcome

    def _request(self, side: SideCalls, context: Context, view: View) -> NoteRequest | None:
        """For the longest start of `view` that leaves room for the note. None if a note would be of little use."""
        request = NoteRequest.of(context, self.note_scale(context))
        room = self.room(side, request) - context.count(request.text)
        room -= context.size - sum(map(context.tokens, context.view))  # the pins that are carried
        steps = replace(context, view=view).steps
        fitting = sum(size <= room for size in accumulate(sum(map(context.tokens, step)) for step in steps))
        seen = tuple(item for step in steps[:fitting] for item in step)
        foldable = set(next_fold(context, DEEP))
        folded = sum(context.tokens(item) for item in seen if item.number in foldable)
        if folded < _LEAST_FOLDED * request.tokens or not _leaves_little(context, len(seen)):
            return None
        return request._replace(context=replace(context, view=seen))

    def note_scale(self, context: Context) -> int:
        """The size of view to which a note's length is fitted."""
        return context.budget

    def room(self, side: SideCalls, request: NoteRequest) -> int:
        """The most that the writer's view and the request may take."""
        return side.room_for_view(request.tokens)

    def _start(self, turn: PolicyContext, side: SideCalls, request: NoteRequest) -> asyncio.Future[NoteOutcome]:
        """The note outlasts its turn, so a client that gives up and tries again does not pay for another."""
        if pending := turn.prepared.notes.get(key := _key(request)):
            return pending
        turn.prepared.notes[key] = future = asyncio.get_running_loop().create_future()

        async def write() -> None:
            outcome = NoteOutcome(None, "the call for the note failed")
            try:
                outcome = await _read(request, await self.ask(side, request), side.frame())
            except ApiError as error:
                if error.code == "upstream_timeout":
                    outcome = _TOO_SLOW
            finally:
                future.set_result(outcome)

        side.spawn(write())
        return future

    async def ask(self, side: SideCalls, request: NoteRequest) -> Reply:
        """Calls are forbidden only at a second try, since providers then read none of the messages from their cache."""
        reply = await side.ask_for_note(request.context, request.text, request.tokens)
        if reply.calls and request.context.count(answer_text(reply)) < request.words / 4:
            return await side.ask_for_note(request.context, request.text, request.tokens, may_call=False)
        return reply


async def _read(request: NoteRequest, reply: Reply, frame: Frame) -> NoteOutcome:
    text = answer_text(reply)
    if reply.choices[0].get("finish_reason") == "length":
        text = text.rpartition("\n")[0]  # a line that was cut short could say the opposite of the whole
    try:
        note, finding = await compute(True, read_note, request, text, frame)
    except UnusableNote as fault:
        return NoteOutcome(None, str(fault), is_hopeless=True)
    return NoteOutcome(note, finding)


def _has_given_up(turn: PolicyContext) -> bool:
    return int(turn.state.get(_FAILURES, 0)) >= _MOST_FAILURES


def _earlier_request(turn: PolicyContext) -> tuple[str, NoteRequest] | None:
    """The turn that asked for a note and its request, if the view still starts with what the writer saw."""
    if _ASKED not in turn.state:
        return None
    asked, context = _Asked(*json.loads(turn.state[_ASKED])), turn.context
    end = next((at + 1 for at, item in enumerate(context.view) if item.number == asked.through), 0)
    request = NoteRequest(replace(context, view=context.view[:end]), asked.words, asked.leaving)
    return (asked.turn, request) if _key(request) == asked.key and _leaves_little(context, end) else None


def _key(request: NoteRequest) -> str:
    """Equal for views with the same messages and folds. Recalled blocks come and go, so they do not count."""
    hasher, transcript = hashlib.blake2b(digest_size=16), request.context.transcript
    for item in request.context.view:
        if item.number is not None:
            hasher.update(b"%d %s" % (item.number, transcript[item.number].key))
        elif item.covers:
            hasher.update(clean(item.text or "").encode())
    return hasher.hexdigest()


def _last_number(view: View) -> int:
    return next(item.number for item in reversed(view) if item.number is not None)


def _before_newest_step(context: Context) -> View:
    """The last prompt, and its reply if that made no call. What came since will stand whole after the fold."""
    for at, item in reversed(list(enumerate(context.view))):
        if item.number is not None and context.role(item) == "assistant":
            is_answer = not context.transcript[item.number].calls and at + 1 < len(context.view)
            return context.view[: at + is_answer]
    return context.view[:-1]


def _leaves_little(context: Context, seen: int) -> bool:
    """Whether the older steps past the first `seen` items are few enough to stand after the fold."""
    unseen = context.view[seen : len(_before_newest_step(context))]
    return sum(map(context.tokens, unseen)) <= NEW_SHARE * context.budget


def _result_sizes(context: Context, tool: str) -> Iterator[int]:
    """The sizes of a tool's recent results, newest first."""
    sizes: dict[str, int] = {}
    for message in islice(reversed(context.transcript), _LOOK_BACK):
        sizes[message.call_id] = message.tokens
        yield from (sizes[call.id] for call in message.calls if call.name == tool and call.id in sizes)
