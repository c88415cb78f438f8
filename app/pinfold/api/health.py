"""Probes and metrics. They need no key, and hold nothing of any tenant's."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from pinfold.api.auth import gateway_of
from pinfold.gateway.admin_key import admin_key, proof

router = APIRouter(include_in_schema=False)


@router.get("/healthz")
async def healthz(request: Request, challenge: Annotated[str, Query(max_length=64)] = "") -> dict[str, str]:
    """A command sends a challenge before it sends the admin key, since any account can listen at the usual port."""
    if not challenge:
        return {"status": "ok"}
    gateway = gateway_of(request)
    facts = {"port": request.scope["server"][1], "database": gateway.database.url}  # the port, against a relay
    return {"status": "ok"} | {
        name: proof(admin_key(gateway.settings), challenge, fact) for name, fact in facts.items()
    }


@router.get("/readyz")
async def readyz(request: Request) -> dict[str, str]:
    """Ready means that turns can be logged. A backend that is down is down for every replica, so it does not count."""
    await gateway_of(request).database.check_writable()
    return {"status": "ready"}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(gateway_of(request).services.metrics.text(), media_type=CONTENT_TYPE_LATEST)
