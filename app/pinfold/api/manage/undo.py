"""Management routes: undo."""

from typing import Annotated

from fastapi import Path
from sqlalchemy import Connection

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.manage import schemas
from pinfold.api.manage.base import erased, management_router, not_found
from pinfold.core.errors import ApiError
from pinfold.store import undos

router = management_router("undo")


@router.post("/events/{event}/undo")
async def undo_edit(event: Annotated[int, Path(ge=0, le=2**62)], gateway: TheGateway, caller: Admin) -> schemas.Event:
    """Undoes an edit that a model made under `editor`, with the others of its batch, from the next request on."""

    def write(connection: Connection) -> schemas.Event:
        edit = undos.find_event(connection, caller.tenant, event)
        if not edit:
            raise not_found("event")
        if not (edit.type.startswith("edit.") and "batch" in edit.data):
            cause = "Only an edit that a model made with editContext can be undone. Its event has `data.batch`."
            raise ApiError(409, "not_undoable", cause)
        if edit.name is None:
            raise erased()
        return schemas.Event.of(undos.request(connection, edit))

    return await gateway.database.write(write)
