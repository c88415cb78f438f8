"""The one way from a prompt to bytes that may be sent."""

from pinfold.core.errors import ApiError
from pinfold.core.message import SYSTEM_ROLES
from pinfold.gateway.turn.pins import RequiredPins
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.protect.verify import verify
from pinfold.wire.body import Payload, assemble
from pinfold.wire.chat.request import ChatRequest


def encode_and_verify(setup: TurnSetup, prompt: Prompt, required: RequiredPins) -> Payload:
    """Encodes a prompt for the backend. Raises ApiError if those bytes lack any protected text."""
    body, chat = setup.model.upstream.encode(prompt.chat), setup.request.chat
    if setup.applies:
        received = chat.body.raw if body.raw == chat.body.raw else _protected_part(chat)
        if faults := verify(body.raw, received, required.all):
            cause = f"Nothing was sent, because the prompt failed verification: {'; '.join(faults[:5])}."
            raise ApiError(500, "verification_failed", cause)
    return body


def _protected_part(chat: ChatRequest) -> bytes:
    """The request's system messages and tools. The verifier has no use for the history, which may be far larger."""
    first, *rest = chat.system + chat.history
    kept = [first.raw, *[message.raw for message in rest if message.role in SYSTEM_ROLES]]
    return b"".join(assemble({"tools": chat.body.fields.get("tools", b"null"), "messages": b""}, kept))
