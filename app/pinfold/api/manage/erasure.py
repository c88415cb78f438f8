"""Management routes that erase text."""

from functools import partial

from sqlalchemy import Connection

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.manage import schemas
from pinfold.api.manage.base import find_conversation, management_router, path_id
from pinfold.gateway.lineage.lookalikes import abandoned_openings
from pinfold.store import erasure

router = management_router("erasure")

_BATCH = 5  # conversations to a transaction


@router.delete("/conversations/{conversation}")
async def erase_conversation(conversation: str, gateway: TheGateway, caller: Admin) -> schemas.Conversation:
    """Erases its text, its own pins and the memories written in it. Its events remain, and replay answers 410.

    Without an id, a retry of its opening began another conversation. That is erased too, unless it went on.
    """

    def write(connection: Connection) -> schemas.Conversation:
        key = find_conversation(connection, gateway.database, caller, conversation).key
        for copy in abandoned_openings(connection, gateway.services, caller.tenant, key):
            erasure.erase_conversation(connection, caller.tenant, copy, "api", "it held an erased one's opening")
        erasure.erase_conversation(connection, caller.tenant, key, "api", "erased by an operator")
        return schemas.Conversation.of(find_conversation(connection, gateway.database, caller, key))

    result = await gateway.database.write(write)
    await gateway.after_erasure()
    return result


@router.delete("/users/{user}")
async def erase_user(user: str, gateway: TheGateway, caller: Admin) -> schemas.ErasedUser:
    """Erases a user's conversations, memories and pins, and revokes the keys bound to them."""
    user, database, tenant = path_id(user), gateway.database, caller.tenant
    user_key, erased = database.key("user", tenant, user), 0
    erase_some = partial(erasure.erase_conversations_of, tenant=tenant, user_key=user_key, actor="api", limit=_BATCH)
    try:
        # A few at a time and through the turns' own queue, since one long transaction would hold every turn up.
        while count := await database.append(erase_some):
            erased += count
        erased = await database.write(lambda c: erasure.erase_user(c, tenant, user, user_key, "api", erased))
    finally:
        await gateway.after_erasure()
    return schemas.ErasedUser(conversations=erased)
