"""What becomes of a reply's tool calls: run here, blocked by a guard, or passed to the client."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pinfold.core.edit import MODEL, Rejected
from pinfold.core.errors import ToolError
from pinfold.core.events import Event
from pinfold.core.json import Json, dump, load
from pinfold.core.markers import marker, quote
from pinfold.core.message import Call
from pinfold.core.threads import compute
from pinfold.gateway.turn import gaps
from pinfold.gateway.turn.branch import BranchEditor
from pinfold.gateway.turn.observing import forbidden_calls
from pinfold.gateway.turn.pins import RequiredPins
from pinfold.gateway.turn.policy_runner import PolicyRunner
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.policies.base import Tool
from pinfold.policies.context import PolicyContext, SideCalls
from pinfold.protect.guards import Violation, may_be_slow, violation
from pinfold.store.database import Unavailable
from pinfold.wire.chat.call_shapes import in_one_reading, readings
from pinfold.wire.chat.message import calls_of, content_of
from pinfold.wire.chat.reply import REVEALING, TEXT_FIELDS, Reply, new_call_id
from pinfold.wire.chat.request import Parser
from pinfold.wire.chat.text_calls import before_calls
from pinfold.wire.opaque import call_extras, message_extras, signed_like

log = logging.getLogger(__name__)

MOST_BLOCKED_ROUNDS = 3
_MOST_CALLS = 32
_LEAK = re.compile(
    r"""(?:<tool_call>\s*|<function=|\[TOOL_CALLS\]\s*)(\w+)"""
    r"""|"name"\s*:\s*"(\w+)"\s*,\s*"(?:arguments|parameters)"\s*:"""
)
_NO_ANSWER = (
    "The model used all of this turn's rounds on its context tools and gave no answer. Ask again to let it go on."
)


Withholds = Callable[[str], bool]
"""Says, by its tool's name, whether a streamed call must wait for the end of its round."""


class Block(NamedTuple):
    call: Call
    violation: Violation | gaps.Gaps


class ToolCalls:
    """Decides on the calls of each reply in one turn."""

    def __init__(
        self,
        setup: TurnSetup,
        branch: BranchEditor,
        required: RequiredPins,
        policy: PolicyRunner,
        side: SideCalls,
        parser: Parser,
    ) -> None:
        self._setup, self._branch, self._guards = setup, branch, required.guards
        self._policy, self._side, self._parser = policy, side, parser
        self._blocked_rounds = 0

    @property
    def _has_gaps(self) -> bool:
        return self._setup.applies and gaps.may_have_gaps(self._branch.context)

    def withholds(self, prompt: Prompt) -> Withholds | None:
        if self._guards or self._has_gaps:
            return lambda _: True  # one blocked call takes the others in its reply with it
        return prompt.tools.__contains__ if prompt.tools else None

    async def resolve(self, reply: Reply, prompt: Prompt) -> Reply | None:
        """Returns the reply as the client may have it, or None if the model is to be asked again."""
        tools = prompt.tools
        if self._setup.profile.mode == "observe":
            slow = may_be_slow(self._setup.guards, reply)
            self._branch.log(*await compute(slow, forbidden_calls, self._setup, reply))
        if _leaks_a_call(reply, prompt):
            self._policy.withdraw_tools()
            self._branch.log(Event("reply.tool_leaked", MODEL, "the backend left a call to a proxy tool unparsed"))
            client_has_text = self._setup.request.chat.stream and reply.text.strip()
            if not client_has_text:
                return None
        if self._guards:
            reply = in_one_reading(reply)
        slow = may_be_slow(self._guards, reply) or self._setup.heavy
        blocked = [await compute(slow, self._blocked, choice, tools) for choice in reply.choices]
        has_proxy_call = any(call.name in tools for choice in reply.choices for call in calls_of(choice["message"]))
        if not any(blocked) and not has_proxy_call:
            return reply
        self._blocked_rounds += any(blocked)
        if self._may_go_on(reply) and (calls := _to_answer(reply, blocked[0])):
            for_client = not blocked[0] and any(call.name not in tools for call in calls)
            await self._add_hidden_step(reply, calls, tools, blocked[0], mixed=for_client)
            if not for_client:
                return None
        choices = [_for_client(choice, tools, found) for choice, found in zip(reply.choices, blocked, strict=True)]
        return Reply({**reply.completion, "choices": choices})

    def _may_go_on(self, reply: Reply) -> bool:
        """Half a call is never run, and several choices have no one history to continue."""
        whole = len(reply.choices) == 1 and reply.choices[0].get("finish_reason") != "length"
        return (
            whole and self._blocked_rounds < MOST_BLOCKED_ROUNDS and not self._setup.is_last_round(self._branch.round)
        )

    def _blocked(self, choice: Json, tools: Mapping[str, Tool]) -> list[Block]:
        """The calls that break a guard, however a client might read the choice, or else those that save a gap."""
        blocked: dict[tuple[str, str], tuple[Call, Violation]] = {}
        own = calls_of(choice["message"])
        for call, place in readings(choice) if self._guards else ():
            is_proxy_call = place is not None and own[place].name in tools
            if not is_proxy_call and (found := violation(call, self._guards)):
                blocked.setdefault((call.name, call.arguments), (call, found))
        for _, found in blocked.values():
            facts = {"pin": found.pin.id, "version": found.pin.version}
            self._branch.log(Event("guard.blocked", "guard", "a call broke this pin's guard", data=facts))
        return [Block(*entry) for entry in blocked.values()] or self._saving_gaps(own, tools)

    def _saving_gaps(self, calls: Sequence[Call], tools: Mapping[str, Tool]) -> list[Block]:
        checked = (call for call in calls if call.name not in tools and self._has_gaps)
        saving = [
            Block(call, found) for call in checked if (found := gaps.gaps_in(call, self._branch.context)) is not None
        ]
        if saving:
            self._branch.log(Event("reply.marker_copied", MODEL, "a call would have saved a gap, and was stopped"))
        return saving

    async def _add_hidden_step(
        self, reply: Reply, calls: Sequence[Call], tools: Mapping[str, Tool], blocked: Sequence[Block], *, mixed: bool
    ) -> None:
        """Of a `mixed` reply, the hidden step has the proxy's calls alone, and the client's half follows it."""
        work = self._policy.policy_context(self._side)
        violations = {(block.call.name, block.call.arguments): block.violation for block in blocked}
        entries = list(reply.message.get("tool_calls") or [])
        entries += [{} for _ in calls[len(entries) :]]
        written, results = [], []
        for index, call in enumerate(calls):
            if call.name in tools and index < _MOST_CALLS:
                result = await self._run(tools[call.name], call, work)
            elif call.name in tools:
                result = _error("too many calls at once")
            elif mixed:
                continue
            else:
                found = violations.get((call.name, call.arguments))
                result = gaps.refusal(found, work) if isinstance(found, dict) else _refusal(found)
            identity = call.id or new_call_id()
            name = tools[call.name].name if call.name in tools else call.name
            function = {"name": name, "arguments": call.arguments if _arguments(call) is not None else "{}"}
            written.append({**call_extras(entries[index]), "id": identity, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": identity, "content": result})
        said = [name for name in TEXT_FIELDS if not mixed or name.startswith("reasoning")]
        kept = {name: value for name in said if (value := reply.message.get(name))} | message_extras(reply.message)
        step = [{"role": "assistant", "content": None, **kept, "tool_calls": signed_like(written, entries)}, *results]
        self._branch.add_hidden([self._parser.message(dump(message)) for message in step])

    async def _run(self, tool: Tool, call: Call, work: PolicyContext) -> str:
        arguments, failed = _arguments(call) if call.arguments.strip() else {}, True
        try:
            if arguments is None:
                raise ToolError("the arguments must be a JSON object")
            value = await tool.call(work, arguments)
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


def _leaks_a_call(reply: Reply, prompt: Prompt) -> bool:
    """Whether the backend left a call to a proxy tool unparsed, in the text or the reasoning."""
    if not prompt.expects_calls or reply.calls:
        return False
    written = reply.text.strip() or reply.reasoning  # a model may think of a call, and then answer without it
    return any((tagged or quoted) in prompt.tools for tagged, quoted in _LEAK.findall(written))


def _to_answer(reply: Reply, blocked: Sequence[Block]) -> list[Call]:
    """The reply's own calls. If none of those is to blame, also the blocked ones that stood elsewhere in it."""
    own = {(call.name, call.arguments) for call in reply.calls}
    elsewhere = [block.call for block in blocked if (block.call.name, block.call.arguments) not in own]
    return [*reply.calls, *(elsewhere if len(elsewhere) == len(blocked) else ())]


def _for_client(choice: Json, tools: Mapping[str, Tool], blocked: Sequence[Block]) -> Json:
    """The choice without the proxy's calls. If any call was blocked, an explanation stands for all of them."""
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
        notes = [_explanation(*block) for block in blocked]
        notes = notes or ([] if text.strip() or finish == "length" else [_NO_ANSWER])
        message["content"] = "\n\n".join(filter(None, [text, *dict.fromkeys(notes)]))
        finish = finish if finish == "length" else "stop"
    others = {name: value for name, value in choice.items() if name not in (*REVEALING, "delta")}
    return {"index": 0, **others, "message": message, "logprobs": None, "finish_reason": finish}


def _explanation(call: Call, found: Violation | gaps.Gaps) -> str:
    if isinstance(found, dict):
        return f"I did not call {call.name[:100]}: {gaps.EXPLANATION}"
    why = "this rule forbids it" if found.certain else "the call could not be checked against this rule"
    return f"I did not call {found.tool[:100]}: {why}. {found.pin.text}"


def _refusal(found: Violation | None) -> str:
    if not found:
        return marker(
            "not run, because another call in the same reply was blocked. Make it again if it is still needed."
        )
    verb = "breaks" if found.certain else "could break"
    heading = marker(f"blocked, and not run. The call {verb} this {found.pin.kind} pin, which you cannot lift")
    return f"{heading}\n{found.pin.text}\nWhy: {quote(found.cause)}.\nMake a call that keeps to it, or tell the user."


def _arguments(call: Call) -> Json | None:
    try:
        arguments = load(call.arguments.encode())
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _error(cause: object) -> str:
    return quote(dump({"error": str(cause)}).decode())
