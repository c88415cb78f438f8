"""What admins do with held calls, and the webhook that tells them of holds and blocks."""

import logging
from datetime import UTC, datetime
from typing import Literal, Self

import httpx2
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from pinfold.backends.server import trusted_certificates, web_proxy
from pinfold.core.errors import ApiError
from pinfold.core.hold import Hold, Status
from pinfold.core.json import Json
from pinfold.gateway.services import Services
from pinfold.gateway.settings import DEFAULT_TENANT
from pinfold.store import holds
from pinfold.store.scope import Scope

log = logging.getLogger(__name__)


class HeldCallInfo(BaseModel):
    call: str = Field(description="The tool's name and arguments, as text.")
    cause: str
    pin: str
    rule: str


class HoldInfo(BaseModel):
    """A reply whose calls wait for a person."""

    id: str
    conversation: str
    action: Literal["confirm", "approve"] = Field(description="`confirm` also takes the user's yes.")
    status: Status
    calls: list[HeldCallInfo]
    created_at: datetime
    expires_at: datetime

    @classmethod
    def of(cls, hold: Hold) -> Self:
        return cls(
            id=hold.id,
            conversation=hold.conversation,
            action=hold.held.action,
            status=hold.status,
            calls=[HeldCallInfo(call=c.shown, cause=c.cause, pin=c.pin, rule=c.rule) for c in hold.held.calls],
            created_at=datetime.fromtimestamp(hold.created_at / 1e6, UTC),
            expires_at=datetime.fromtimestamp(hold.expires_at / 1e6, UTC),
        )


def _existing(hold: Hold | None) -> Hold:
    if not hold:
        raise ApiError(404, "not_found", "There is no such hold.")
    return hold


class Holds:
    """One tenant's holds, as its admin sees and decides them."""

    def __init__(self, services: Services, tenant: str = DEFAULT_TENANT) -> None:
        self._database, self._tenant = services.database, tenant

    async def page(
        self, conversation: str | None = None, *, ended: bool = False, after: str = "", limit: int | None = None
    ) -> list[HoldInfo]:
        """Those that wait for a decision, oldest first. With `ended`, all the others too."""
        key = Scope(self._tenant, conversation=conversation).keys(self._database).conversation
        if not (after.isascii() and after.isprintable()):
            raise ApiError(400, "invalid_request", "`after` must be a hold's id.", param="after")
        found = await self._database.read(
            lambda connection: holds.page(connection, self._tenant, key, ended=ended, after=after, limit=limit)
        )
        return list(map(HoldInfo.of, found))

    async def get(self, hold: str) -> HoldInfo:
        return HoldInfo.of(_existing(await self._database.read(lambda c: holds.find(c, self._tenant, hold))))

    async def approve(self, hold: str) -> HoldInfo:
        """Lets the call through once: at the user's next message, or when the model makes it again."""
        return await self._decide(hold, "approved")

    async def deny(self, hold: str) -> HoldInfo:
        """Blocks the call in its conversation, until the hold would have expired."""
        return await self._decide(hold, "denied")

    async def _decide(self, name: str, status: Status) -> HoldInfo:
        def write(connection: Connection) -> Hold | None:
            if holds.find(connection, self._tenant, name):
                holds.decide(connection, self._tenant, name, approved=status == "approved")
            return holds.find(connection, self._tenant, name)

        hold = _existing(await self._database.write(write))
        if hold.status != status:
            raise ApiError(409, "hold_ended", f"This hold cannot be {status} any more: it is {hold.status}.")
        return HoldInfo.of(hold)


# ----------------------------------------------------------------------------------------------------------------------
# The webhook.

_WEBHOOK_SECONDS = 10


def announce_hold(services: Services, tenant: str, hold: Hold) -> None:
    text = f"pinfold is holding a call, as {hold.id}. `pinfold holds` shows it."
    _announce(
        services, {"type": "held", "text": text, "tenant": tenant, "hold": HoldInfo.of(hold).model_dump(mode="json")}
    )


def announce_block(services: Services, tenant: str, conversation: str, turn: str, pin: str) -> None:
    facts = {"tenant": tenant, "conversation": conversation, "turn": turn, "pin": pin}
    _announce(services, {"type": "blocked", "text": f"pinfold blocked a call under {pin}.", **facts})


def _announce(services: Services, body: Json) -> None:
    """Posts in the background, once. `text` is for chat services, so it holds nothing that a model or a user wrote."""
    if services.settings.webhook:
        services.spawn(_post(services.settings.webhook.get_secret_value(), body), must_finish=True)


async def _post(url: str, body: Json) -> None:
    try:
        transport = httpx2.AsyncHTTPTransport(verify=trusted_certificates(), proxy=web_proxy(url))
        async with httpx2.AsyncClient(timeout=_WEBHOOK_SECONDS, transport=transport) as client:
            response = await client.post(url, json=body)
        cause = None if response.is_success else f"status {response.status_code}"
    except httpx2.HTTPError as error:
        cause = type(error).__name__  # its message may hold the URL, which is often a secret
    if cause:
        log.warning("The webhook did not take a notice.", extra={"facts": {"cause": cause}})
