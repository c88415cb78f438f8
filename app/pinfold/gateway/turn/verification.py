"""The check that every prompt must pass before it is sent."""

from pinfold.core.errors import ApiError
from pinfold.core.message import SYSTEM_ROLES
from pinfold.gateway.turn.pins import RequiredPins
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.protect.verify import verify, verify_translation
from pinfold.wire.body import assemble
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
    received, same_api = _protected_part(request.chat), request.wire == api
    return verify_translation(api, sent, prompt.chat.raw, received, required.all, prompt.deferred, same_api=same_api)


def _protected_part(chat: ChatRequest) -> bytes:
    """The request's system messages and tools. The verifier has no use for the history, which may be far larger."""
    first, *rest = chat.system + chat.history
    kept = [first.raw, *[message.raw for message in rest if message.role in SYSTEM_ROLES]]
    return b"".join(assemble({"tools": chat.body.fields.get("tools", b"null"), "messages": b""}, kept))
