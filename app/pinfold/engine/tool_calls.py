"""What becomes of a reply's tool calls: run here, stopped, held for a person, or passed to the client."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import regex

from pinfold.compiler.retrieval.recall import MOST_SEARCHES
from pinfold.core.context import Context
from pinfold.core.errors import ToolError, Unavailable
from pinfold.core.events import Event
from pinfold.core.hold import HeldCall, HeldReply, Hold, Rule, is_no, is_yes, last_words, question
from pinfold.core.json import Json, dump, load
from pinfold.core.message import MARKER_START, Call, Message, Ref, marker, quote
from pinfold.core.pin import ACTIONS, Pin
from pinfold.core.threads import compute, is_heavy
from pinfold.core.view import MODEL, Rejected
from pinfold.engine.branch import BranchEditor
from pinfold.engine.inputs import HoldStore, TurnInputs
from pinfold.engine.pins import RequiredPins
from pinfold.engine.policy_runner import PolicyRunner
from pinfold.engine.prompt import ChatPrompt
from pinfold.policies.base import PolicyContext, SideCalls, Tool
from pinfold.policies.tools.arguments import TextPosition
from pinfold.policies.tools.retrieval import PAGE_TOKENS, page
from pinfold.protect.effects import Workplace
from pinfold.protect.guards import Violation, may_be_slow, tampering, violation, violations
from pinfold.protect.typed_rules import TypedRules
from pinfold.wire.chat.message import calls_of, content_of
from pinfold.wire.chat.reply import REVEALING, TEXT_FIELDS, Reply, in_one_reading, new_call_id, readings
from pinfold.wire.chat.request import is_constrained
from pinfold.wire.chat.text_calls import before_calls, search_line
from pinfold.wire.opaque import NATIVE_FIELDS, call_extras, message_extras, native_list, signed_like

log = logging.getLogger(__name__)

# ----------------------------------------------------------------------------------------------------------------------
# Finds the calls that would write back text from which the gateway has left something out, such as a shrunk file.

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


def refusal(gaps: Gaps, turn: PolicyContext) -> str:
    """What the model gets for such a call: why it was stopped, how to go on, and as much of the original as fits."""
    context = turn.context
    read = "Read what you lack with readChunk" if context.readable else "Read what you lack from its source, in parts"
    heading = marker(
        "not run, and nothing was changed. The call copies text that you were shown only in part, so saving it would "
        "destroy what was omitted. Change only the lines that you mean to, with an edit or a command. "
        f"{read} if you must write it whole, and leave out every pinfold marker"
    )
    with suppress(ToolError):  # no room
        if wanted := _from_first_gap(gaps, context):
            original = page(context, wanted, turn.results.room(context, PAGE_TOKENS))
            return turn.results.spend(context, f"{heading}\n{original}")
    return heading


def _from_first_gap(gaps: Gaps, context: Context) -> Sequence[TextPosition]:
    ends = {number: context.transcript[number].body.count("\n") + 1 for number in sorted(gaps)[-_MOST_MESSAGES:]}
    return [TextPosition(Ref(number, min(gaps[number], last), last)) for number, last in ends.items()]


# ----------------------------------------------------------------------------------------------------------------------
# Finds the rule that a call breaks: a guard, one that the user typed, or a run's own.

_OWN_RULE = Pin(
    "pinfold", "authority", "registry", "Only the user changes pinfold's pins, holds, config or data, or reads its key."
)


class Rules:
    """The guards and typed rules that bind one turn's calls. It is falsy if there are none."""

    def __init__(self, inputs: TurnInputs, context: Context, required: RequiredPins) -> None:
        self.guards, self._transcript = required.guards, context.transcript
        has_tools, binds = inputs.applies and bool(inputs.chat.tools.names), inputs.profile.bind_rules
        kept = (pin for pin in required.registry if pin.typed)
        typed = [*kept, *context.pins] if has_tools and binds != "none" else []
        self._typed = TypedRules(typed, context.transcript, binds_tools=binds == "all", is_user=not inputs.purpose)
        self._own = inputs.resources.own_files if has_tools else None
        self.excused: set[Rule] = set()
        """The rules that a person has allowed the reply at hand to break."""

    def __bool__(self) -> bool:
        return bool(self.guards or self._typed or self._own)

    @cached_property
    def _place(self) -> Workplace:
        return Workplace(self._transcript)

    def broken_by(self, call: Call) -> list[Violation]:
        """The strictest first. Of equals, a typed rule leads, since the model hears of it before anyone is asked."""
        found = violations(call, self.guards, self._place) if self.guards else []
        found += self._typed.violations(call, self._place) if self._typed else []
        if self._own and (cause := tampering(call, *self._own, self._place)):
            found.append(Violation(_OWN_RULE, call.name, cause, action="confirm"))
        found = [each for each in found if (each.pin.text, each.pin.guard) not in self.excused]
        return sorted(found, key=lambda each: (ACTIONS.index(each.action), not each.typed, not each.certain))


# ----------------------------------------------------------------------------------------------------------------------
# What becomes of a reply's tool calls: run here, blocked, held, or passed to the client.

MOST_BLOCKED_ROUNDS = 3
_MOST_CALLS = 32
_LEAK = re.compile(
    r"""(?:<tool_call>\s*|<function=|\[TOOL_CALLS\]\s*)(\w+)"""
    r"""|"name"\s*:\s*"(\w+)"\s*,\s*"(?:arguments|parameters)"\s*:"""
)
NOT_FOUND = "I could not find that in the earlier part of this conversation. Could you give it to me again?"
_NO_ANSWER = (
    "The model used all of this turn's rounds on its context tools and gave no answer. Ask again to let it go on."
)
_ASKED, _AWAITED = "hold.asked", "hold.awaited"
"""Keys of a branch's state: the hold that its last reply asked the user about, and those that wait for an admin."""
_MOST_AWAITED = 20
_ENDINGS = {"denied": "an admin denied this call", "expired": "no admin approved this call in time"}


Withholds = Callable[[str], bool]
"""Says, by its tool's name, whether a streamed call must wait for the end of its round."""


class BlockedCall(NamedTuple):
    """A call that may not reach the client now: it breaks a rule, or would save text with a gap in it."""

    call: Call
    violation: Violation | Gaps
    others: Sequence[Violation] = ()
    """The further rules that it breaks."""

    @property
    def waits(self) -> bool:
        """Whether a person could let it through."""
        return isinstance(self.violation, Violation) and self.violation.action != "block"


class ToolCalls:
    """Decides on the calls of each reply in one turn."""

    def __init__(
        self,
        inputs: TurnInputs,
        branch: BranchEditor,
        required: RequiredPins,
        policy: PolicyRunner,
        side: SideCalls | None,
    ) -> None:
        self._inputs, self._branch, self.rules = inputs, branch, Rules(inputs, branch.context, required)
        self._policy, self._side, self._parser = policy, side, inputs.resources.parser
        self._blocked_rounds = 0
        self._told: set[tuple[str, bool]] = set()
        """The typed rules that the model has been told of in this turn, and whether it surely broke them."""
        self.marks: dict[str, str] = {}
        """For programs, if the answer stands in for calls: `blocked` with a pin's id, or `held` with a hold's."""

    @property
    def _has_gaps(self) -> bool:
        return self._inputs.applies and may_have_gaps(self._branch.context)

    def withholds(self, prompt: ChatPrompt) -> Withholds | None:
        """Which calls a stream must keep back until they have been judged. None if all may pass at once."""
        if self.rules or self._has_gaps:
            return lambda _: True  # one blocked call takes the others in its reply with it
        return prompt.tools.__contains__ if prompt.tools else None

    async def resolve(self, reply: Reply, prompt: ChatPrompt) -> Reply | None:
        """Returns the reply as the client may have it, or None if the model is to be asked again."""
        tools = prompt.tools
        if self._inputs.profile.mode == "observe":
            slow = may_be_slow(self._inputs.pins.guards, reply)
            self._branch.log(*await compute(slow, _forbidden_calls, self._inputs, reply))
        if _leaks_a_call(reply, prompt):
            self._policy.withdraw_tools()
            self._branch.log(Event("reply.tool_leaked", MODEL, "the backend left a call to a proxy tool unparsed"))
            client_has_text = self._inputs.chat.stream and reply.text.strip()
            if not client_has_text:
                return None
        if self._has_gaps and not is_constrained(self._inputs.chat.options) and any(map(_search_in, reply.choices)):
            context, found = self._branch.context, _search_in(reply.choices[0])
            if found and context.may_ask and len(context.sought) < MOST_SEARCHES and self._may_go_on(reply):
                self._branch.seek(found["words"])
                return None
            reply = Reply({**reply.completion, "choices": [_without_search(choice) for choice in reply.choices]})
        if self.rules.guards or (self.rules and len(reply.calls) > 1):
            reply = in_one_reading(reply)
        self.rules.excused = set()
        blocked = await self._judge(reply, tools)
        if (holds := self._holds_for(reply, blocked[0])) and (
            decided := await holds.of_calls(_calls_key(reply, tools))
        ):
            blocked = await self._as_decided(holds, decided, reply, tools, blocked)
        has_proxy_call = any(call.name in tools for choice in reply.choices for call in calls_of(choice["message"]))
        if not any(blocked) and not has_proxy_call:
            return reply
        self._blocked_rounds += any(blocked)
        if self._may_go_on(reply) and not self._must_ask(blocked[0]) and (calls := _to_answer(reply, blocked[0])):
            self._log_blocked(blocked[0])
            for_client = not blocked[0] and any(call.name not in tools for call in calls)
            await self._add_hidden_step(reply, calls, tools, blocked[0], mixed=for_client)
            if not for_client:
                return None
        return await self._answer(reply, tools, blocked)

    async def answer_hold(self) -> Reply | None:
        """Settles the branch's holds by the user's new message. Returns a reply that needs no model, if one is due."""
        inputs, state = self._inputs, self._branch.state
        holds, awaited = inputs.resources.holds, state.get(_AWAITED, "").split()
        if not (holds and (_ASKED in state or awaited)) or inputs.purpose or not inputs.applies:
            return None
        asked, words = state.pop(_ASKED, ""), last_words(inputs.chat.history)
        for hold in reversed(await holds.get([*awaited, asked])):
            is_asked, is_open = hold.id == asked, hold.status in ("waiting", "approved")
            says_yes = is_asked and is_yes(words or "", hold.held.calls) and self._follows_question(hold)
            says_no = is_no(words or "")
            is_withdrawn = self._is_withdrawn(hold)
            if not (is_asked or is_withdrawn) and (words is None or (hold.status == "waiting" and not says_no)):
                continue
            state[_AWAITED] = " ".join(awaited := [name for name in awaited if name != hold.id])
            is_allowed = says_yes or (hold.status == "approved" and words and not says_no)
            if is_open and is_allowed and not is_withdrawn:
                if await self._release(holds, hold):
                    reply = Reply(hold.held.completion)
                    return await self._answer(reply, {}, await self._judge(reply, {}))
            elif is_open and await holds.end(hold, "declined"):
                self._branch.log(Event("hold.declined", "user", "the user did not allow it", data={"hold": hold.id}))
            elif hold.status in _ENDINGS and not (is_asked or is_withdrawn):
                self._tell_of_ending(hold)
        return None

    def _follows_question(self, hold: Hold) -> bool:
        """Whether the client's history shows the question as the last reply, so that a yes is about nothing else."""
        shown = next((message for message in reversed(self._inputs.chat.history) if message.role == "assistant"), None)
        return bool(shown and _shows(shown, hold))

    def _is_withdrawn(self, hold: Hold) -> bool:
        """Whether the client has just redacted or deleted the reply that showed the call, which must not come back."""
        was_shown = any(_shows(message, hold) for message in self._inputs.carried.taken_back)
        return was_shown and not any(_shows(message, hold) for message in self._inputs.chat.history)

    async def _release(self, holds: HoldStore, hold: Hold) -> bool:
        if not await holds.end(hold, "released"):
            return False
        self.rules.excused = set(hold.held.excused)
        actor, reason = ("operator", "an admin approved it") if hold.status == "approved" else ("user", "a plain yes")
        self._branch.log(Event("hold.released", actor, reason, data={"hold": hold.id}))
        return True

    def _tell_of_ending(self, hold: Hold) -> None:
        """Gives the model the result of a call that it last saw waiting, or it would say for ever that it waits."""
        message = Reply(hold.held.completion).message
        result = marker(f"not run: {_ENDINGS[hold.status]}. Tell the user")
        results = [{"role": "tool", "tool_call_id": call.id, "content": result} for call in calls_of(message)]
        if results:
            self._branch.add_hidden([self._parser.message(dump(each)) for each in (message, *results)])

    async def _judge(self, reply: Reply, tools: Mapping[str, Tool]) -> list[list[BlockedCall]]:
        """For each choice, the calls that may not pass."""
        is_long = bool(self.rules) and is_heavy(code=len(reply.raw))
        slow = is_long or may_be_slow(self.rules.guards, reply) or self._inputs.heavy
        return [await compute(slow, self._blocked, choice, tools) for choice in reply.choices]

    def _holds_for(self, reply: Reply, blocked: Sequence[BlockedCall]) -> HoldStore | None:
        """Where the reply can wait, if a person could let all of it through."""
        may_wait = blocked and all(block.waits for block in blocked) and _is_whole(reply)
        return self._inputs.resources.holds if may_wait else None

    async def _as_decided(
        self, holds: HoldStore, hold: Hold, reply: Reply, tools: Mapping[str, Tool], blocked: list[list[BlockedCall]]
    ) -> list[list[BlockedCall]]:
        """The verdicts on calls that have been held before. A client may retry a request instead of answering."""
        if hold.status == "approved" and await self._release(holds, hold):
            return await self._judge(reply, tools)
        if hold.status == "denied":
            denial = _ENDINGS["denied"]
            found = ((call, each) for call, each, _ in blocked[0] if isinstance(each, Violation))
            return [[BlockedCall(call, each._replace(action="block", cause=denial)) for call, each in found]]
        return blocked

    def _must_ask(self, blocked: Sequence[BlockedCall]) -> bool:
        """Whether it is time to ask a person. The model hears of a typed rule first, so that work can go on."""
        if not (blocked and all(block.waits for block in blocked)):
            return False
        typed = {(found.pin.id, found.certain) for found in _violations(blocked) if found.typed}
        is_news = not typed <= self._told
        self._told |= typed
        return not is_news

    def _log_blocked(self, blocked: Sequence[BlockedCall]) -> None:
        for found in _violations(blocked):
            facts = {"pin": found.pin.id, "version": found.pin.version}
            reason = "a call broke this typed rule" if found.typed else "a call broke this pin's guard"
            self._branch.log(Event("guard.blocked", "guard", reason, data=facts))

    async def _answer(self, reply: Reply, tools: Mapping[str, Tool], blocked: list[list[BlockedCall]]) -> Reply:
        """The turn's last reply as the client may have it. Calls that cannot pass give way to the reason."""
        notes = [[_explanation(call, found) for call, found, _ in each] for each in blocked]
        if holds := self._holds_for(reply, blocked[0]):
            hold = await self._hold(holds, reply, tools, blocked[0])
            notes = [[_question(hold, not self._inputs.purpose)]]
        elif found := [each for choice in blocked for each in _violations(choice)]:
            self._log_blocked([block for choice in blocked for block in choice])
            self.marks = {"blocked": min(found, key=lambda each: ACTIONS.index(each.action)).pin.id}
        refuses = is_constrained(self._inputs.chat.options)
        choices = [_for_client(choice, tools, own, refuses) for choice, own in zip(reply.choices, notes, strict=True)]
        return Reply({**reply.completion, "choices": choices})

    async def _hold(
        self, holds: HoldStore, reply: Reply, tools: Mapping[str, Tool], blocked: Sequence[BlockedCall]
    ) -> Hold:
        """Holds a reply for an admin if any rule needs one. The rules that need the user are put to them after that."""
        broken = [(block.call, found) for block in blocked for found in (*_violations([block]), *block.others)]
        for_admin = [(call, found) for call, found in broken if found.action == "approve"]
        asked = for_admin or broken
        calls = tuple(HeldCall(call.readable(), found.cause, found.pin.id, found.pin.text) for call, found in asked)
        excused = frozenset(self.rules.excused.union((found.pin.text, found.pin.guard) for _, found in asked))
        held = HeldReply("approve" if for_admin else "confirm", calls, excused, _to_release(reply, tools))
        hold, state = await holds.put(_calls_key(reply, tools), held), self._branch.state
        if for_admin:
            awaited = dict.fromkeys([*state.get(_AWAITED, "").split()[-_MOST_AWAITED:], hold.id])
            state[_AWAITED] = " ".join(awaited)
        elif not self._inputs.purpose:
            state[_ASKED] = hold.id
        for pin, version in dict.fromkeys((found.pin.id, found.pin.version) for _, found in asked):
            facts = {"hold": hold.id, "pin": pin, "version": version, "action": held.action}
            self._branch.log(Event("guard.held", "guard", "a call waits for a person", data=facts))
        self.marks = {"held": hold.id}
        return hold

    def _may_go_on(self, reply: Reply) -> bool:
        has_rounds = self._blocked_rounds < MOST_BLOCKED_ROUNDS and not self._inputs.is_last_round(self._branch.round)
        return has_rounds and _is_whole(reply)

    def _blocked(self, choice: Json, tools: Mapping[str, Tool]) -> list[BlockedCall]:
        """The calls that break a rule, however a client might read the choice, and those that save a gap."""
        blocked: dict[tuple[str, str], BlockedCall] = {}
        own = calls_of(choice["message"])
        for call, place in readings(choice) if self.rules else ():
            is_proxy_call = place is not None and own[place].name in tools
            if not is_proxy_call and (found := self.rules.broken_by(call)):
                blocked.setdefault((call.name, call.arguments), BlockedCall(call, found[0], found[1:]))
        if all(block.waits for block in blocked.values()):  # nobody is asked to allow a call that would lose text
            blocked |= {(block.call.name, block.call.arguments): block for block in self._saving_gaps(own, tools)}
        return list(blocked.values())

    def _saving_gaps(self, calls: Sequence[Call], tools: Mapping[str, Tool]) -> list[BlockedCall]:
        checked = (call for call in calls if call.name not in tools and self._has_gaps)
        saving = [
            BlockedCall(call, found) for call in checked if (found := gaps_in(call, self._branch.context)) is not None
        ]
        if saving:
            self._branch.log(Event("reply.marker_copied", MODEL, "a call would have saved a gap, and was stopped"))
        return saving

    async def _add_hidden_step(
        self,
        reply: Reply,
        calls: Sequence[Call],
        tools: Mapping[str, Tool],
        blocked: Sequence[BlockedCall],
        *,
        mixed: bool,
    ) -> None:
        """Of a `mixed` reply, the hidden step has the proxy's calls alone, and the client's half follows it."""
        turn = self._policy.policy_context(self._side)
        stopped = {(block.call.name, block.call.arguments): block.violation for block in blocked}
        entries = list(reply.message.get("tool_calls") or [])
        entries += [{} for _ in calls[len(entries) :]]
        written, results = [], []
        for index, call in enumerate(calls):
            if call.name in tools and index < _MOST_CALLS:
                result = await self._run(tools[call.name], call, turn)
            elif call.name in tools:
                result = _error("too many calls at once")
            elif mixed:
                continue
            else:
                found = stopped.get((call.name, call.arguments))
                result = refusal(found, turn) if isinstance(found, dict) else _refusal(found)
            identity = call.id or new_call_id()
            name = tools[call.name].name if call.name in tools else call.name
            function = {"name": name, "arguments": call.arguments if _arguments(call) is not None else "{}"}
            written.append({**call_extras(entries[index]), "id": identity, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": identity, "content": result})
        said = [name for name in TEXT_FIELDS if not mixed or name.startswith("reasoning")]
        kept = {name: value for name in said if (value := reply.message.get(name))} | message_extras(reply.message)
        step = [{"role": "assistant", "content": None, **kept, "tool_calls": signed_like(written, entries)}, *results]
        self._branch.add_hidden([self._parser.message(dump(message)) for message in step])

    async def _run(self, tool: Tool, call: Call, turn: PolicyContext) -> str:
        arguments, failed = _arguments(call) if call.arguments.strip() else {}, True
        try:
            if arguments is None:
                raise ToolError("the arguments must be a JSON object")
            value = await tool.call(turn, arguments)
            result, failed = value if isinstance(value, str) else quote(dump(value).decode()), False
        except (ToolError, Rejected) as error:
            result = _error(error)
        except Unavailable:
            raise
        except Exception as error:
            log.error("A proxy tool failed.", exc_info=error)
            result = _error("this tool failed; go on without it")
        facts = {"tool": tool.name, "failed": failed}
        self._branch.log(Event("tool.called", MODEL, "the gateway ran a proxy tool", data=facts))
        return result


def _is_whole(reply: Reply) -> bool:
    """Half a call is never run, and several choices have no one history to continue."""
    return len(reply.choices) == 1 and reply.choices[0].get("finish_reason") != "length"


def _violations(blocked: Sequence[BlockedCall]) -> list[Violation]:
    return [block.violation for block in blocked if isinstance(block.violation, Violation)]


def _question(hold: Hold, to_user: bool) -> str:
    """A call's arguments may spell out another call, which some clients would run from the text that shows them."""
    shown = question(hold, to_user=to_user)
    while (start := len(before_calls(shown))) < len(shown):
        shown = f"{shown[:start]}…{shown[start + 1 :]}"
    return shown


def _shows(message: Message, hold: Hold) -> bool:
    """Whether a message is a reply that ends with the hold's question."""
    question = "".join(_question(hold, True).split())
    return message.role == "assistant" and "".join(message.text.split()).endswith(question)


def _calls_key(reply: Reply, tools: Mapping[str, Tool]) -> bytes:
    """What a reply would have the client do, whatever its ids and its words."""
    calls = (call for call, _ in readings(reply.choices[0]) if call.name not in tools)
    return dump([[call.name, call.arguments] for call in calls])


def _to_release(reply: Reply, tools: Mapping[str, Tool]) -> Json:
    """A held reply without its text, which the client gets at once. Its calls' ids and all that is signed stay."""
    choice = _for_client(in_one_reading(reply).choices[0], tools)
    message = dict(choice["message"])
    if isinstance(text := message.get("content"), str):
        message["content"] = text[len(before_calls(text)) :] or None
        for name in message.keys() & NATIVE_FIELDS:
            message[name] = [entry for entry in native_list(message, name) if "length" not in entry]
    others = {name: value for name, value in choice.items() if name not in REVEALING}
    return {**reply.completion, "choices": [{**others, "message": message}]}


def _forbidden_calls(inputs: TurnInputs, reply: Reply) -> list[Event]:
    """An event for each call that a guard would have blocked. It names the call by its place among the readings."""
    guards = inputs.pins.guards
    events: dict[tuple[int, str, str], Event] = {}
    for number, choice in enumerate(reply.choices if guards else ()):
        for place, (call, _) in enumerate(readings(choice)):
            if found := violation(call, guards):
                facts = {"pin": found.pin.id, "version": found.pin.version, "choice": number, "call": place}
                event = Event("guard.blocked", "guard", "a call broke this pin's guard", data=facts)
                events.setdefault((number, call.name, call.arguments), event.observed())
    return list(events.values())


def _leaks_a_call(reply: Reply, prompt: ChatPrompt) -> bool:
    """Whether the backend left a call to a proxy tool unparsed, in the text or the reasoning."""
    if not prompt.expects_calls or reply.calls:
        return False
    written = reply.text.strip() or reply.reasoning  # a model may think of a call, and then answer without it
    return any((tagged or quoted) in prompt.tools for tagged, quoted in _LEAK.findall(written))


def _search_in(choice: Json) -> regex.Match[str] | None:
    """The marked line with which a reply that makes no call searches."""
    text = choice["message"].get("content")
    return search_line(text) if isinstance(text, str) and not calls_of(choice["message"]) else None


def _without_search(choice: Json) -> Json:
    """The choice with an admission in the place of a search that cannot be run."""
    if not (found := _search_in(choice)):
        return choice
    message = {**choice["message"], "content": found.string[: found.start()] + NOT_FOUND}
    return {**{name: value for name, value in choice.items() if name not in REVEALING}, "message": message}


def _to_answer(reply: Reply, blocked: Sequence[BlockedCall]) -> list[Call]:
    """The reply's own calls. If none of those is to blame, also the blocked ones that stood elsewhere in it."""
    own = {(call.name, call.arguments) for call in reply.calls}
    elsewhere = [block.call for block in blocked if (block.call.name, block.call.arguments) not in own]
    return [*reply.calls, *(elsewhere if len(elsewhere) == len(blocked) else ())]


def _for_client(choice: Json, tools: Mapping[str, Tool], blocked: Sequence[str] = (), refuses: bool = False) -> Json:
    """The choice without the proxy's calls. If any was `blocked`, those explanations stand for all of them.

    It `refuses` where the client expects structured output, and would fail to parse an explanation.
    """
    message = dict(choice["message"])
    calls, written = calls_of(message), message.pop("tool_calls", None) or []
    own = [entry for entry, call in zip(written, calls, strict=True) if call.name not in tools]
    if len(own) == len(calls) and not blocked:
        return choice
    message.pop("function_call", None)
    finish = choice.get("finish_reason")
    if own and not blocked:
        message["tool_calls"] = signed_like(own, written)
    else:
        text, _ = content_of(message.get("content"))
        text = before_calls(text) if blocked else text
        notes = blocked or ([] if text.strip() or finish == "length" else [_NO_ANSWER])
        message["content"] = "\n\n".join(filter(None, [text, *dict.fromkeys(notes)]))
        if blocked and refuses:
            message |= {"content": None, "refusal": "\n\n".join(dict.fromkeys(notes))}
        finish = finish if finish == "length" else "stop"
    others = {name: value for name, value in choice.items() if name not in (*REVEALING, "delta")}
    return {"index": 0, **others, "message": message, "logprobs": None, "finish_reason": finish}


def _explanation(call: Call, found: Violation | Gaps) -> str:
    if isinstance(found, dict):
        return f"I did not call {call.name[:100]}: {EXPLANATION}"
    why = "this rule forbids it" if found.certain else "the call could not be checked against this rule"
    why = f"{found.cause}, under this rule" if found.cause == _ENDINGS["denied"] else why
    return f"I did not call {found.tool[:100]}: {why}. {found.pin.text}"


def _refusal(found: Violation | None) -> str:
    if not found:
        return marker(
            "not run, because another call in the same reply was blocked. Make it again if it is still needed."
        )
    verb = "breaks" if found.certain else "could break"
    rule = "rule of the user's" if found.typed else f"{found.pin.kind} pin"
    heading = marker(f"blocked, and not run. The call {verb} this {rule}, which you cannot lift")
    advice = "Make a call that keeps to it, or tell the user."
    if found.action != "block":
        advice = (
            "Go on in a way that keeps to it. Do not reach the same end by other means. "
            "If the work needs this very call, make it again, and a person will be asked to allow it."
        )
    return f"{heading}\n{found.pin.text}\nWhy: {quote(found.cause)}.\n{advice}"


def _arguments(call: Call) -> Json | None:
    try:
        arguments = load(call.arguments.encode())
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _error(cause: object) -> str:
    return quote(dump({"error": str(cause)}).decode())
