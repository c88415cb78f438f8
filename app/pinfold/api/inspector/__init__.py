"""The inspector: pages rendered on the server, which work without their one small script."""

from fastapi import APIRouter

from pinfold.api.inspector import conversations, pages, pins, session, turns

router = APIRouter(prefix="/ui", include_in_schema=False)
for _module in (conversations, turns, pins, session, pages):  # `pages` ends in the route for unknown paths
    router.include_router(_module.router)
