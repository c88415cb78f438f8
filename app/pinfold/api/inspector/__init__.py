"""The inspector: pages rendered on the server, which work without their scripts."""

from fastapi import APIRouter

from pinfold.api.inspector import pages
from pinfold.api.inspector.routes import conversation, conversation_list, overview, pins, session, turns

router = APIRouter(prefix="/ui", include_in_schema=False)
for _module in (conversation_list, conversation, turns, overview, pins, session):
    router.include_router(_module.router)
router.include_router(pins.saving_router)
router.include_router(pages.router)  # last, as it ends in the route for unknown paths
