"""Probes and metrics. They need no key, and hold nothing of any tenant's."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from pinfold.api.auth import gateway_of
from pinfold.store import erasure

router = APIRouter(include_in_schema=False)


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
async def readyz(request: Request) -> dict[str, str]:
    """Ready means that turns can be logged. A backend that is down is down for every replica, so it does not count."""
    await gateway_of(request).database.look_up(erasure.count)
    return {"status": "ready"}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(gateway_of(request).services.metrics.text(), media_type=CONTENT_TYPE_LATEST)
