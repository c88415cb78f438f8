"""The check that every prompt must pass before it is sent."""

from pinfold.core.errors import ApiError
from pinfold.core.json import load
from pinfold.core.message import SYSTEM_ROLES
from pinfold.gateway.turn.pins import RequiredPins
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.protect.verify import verify, verify_translation
from pinfold.wire.body import Body, assemble
from pinfold.wire.chat.request import ChatRequest


def verify_prompt(setup: TurnSetup, prompt: Prompt, required: RequiredPins) -> None:
    """Raises ApiError if the bytes that would leave lack any protected text."""
    if setup.applies and (faults := _faults(setup, prompt, required)):
        cause = f"Nothing was sent, because the prompt failed verification: {'; '.join(faults[:5])}."
        raise ApiError(500, "verification_failed", cause)


def _faults(setup: TurnSetup, prompt: Prompt, required: RequiredPins) -> list[str]:
    request, api, sent = setup.request, setup.model.upstream.api, prompt.encoded.body.raw
    if api == "chat":
        received = sent if sent == request.chat.body.raw else _protected_part(request.chat)
        return verify(sent, received, required.all, prompt.deferred)
    clients_own = request.original.verbatim if request.original else None
    if clients_own and sent == clients_own.raw and not required.all:
        return []
    received, chat = _protected_part(request.chat), _protected_part_of_prompt(prompt.chat, request.chat)
    return verify_translation(api, sent, chat, received, required.all, prompt.deferred, same_api=request.wire == api)


def _protected_part(chat: ChatRequest) -> bytes:
    """The request's system messages and tools. The verifier has no use for the history, which may be far larger."""
    first, *rest = chat.system + chat.history
    return _with_tools(chat.body, [first.raw, *[message.raw for message in rest if message.role in SYSTEM_ROLES]])


def _protected_part_of_prompt(prompt: Body, request: ChatRequest) -> bytes:
    """The same for a prompt in chat form, whose pins are looked for in its translation."""
    clients = {message.raw: message.role for message in request.system + request.history}
    first, *rest = prompt.items
    kept = [raw for raw in rest if (clients.get(raw) or load(raw)["role"]) in SYSTEM_ROLES]
    return _with_tools(prompt, [first, *kept])


def _with_tools(body: Body, messages: list[bytes]) -> bytes:
    return b"".join(assemble({"tools": body.fields.get("tools", b"null"), "messages": b""}, messages))
