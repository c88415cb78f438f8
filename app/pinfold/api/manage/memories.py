"""Management routes for memories."""

from datetime import datetime
from typing import Annotated

import msgspec
from fastapi import Query
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.manage import schemas
from pinfold.api.manage.base import management_router, not_found
from pinfold.api.manage.schemas import After, Limit, Page
from pinfold.core.registry import MAX_NAME_CHARACTERS
from pinfold.store.memories import Memories, Stored

router = management_router("memories")


class Episode(BaseModel):
    time: str
    event: str


class Relation(BaseModel):
    source: str
    relation: str
    target: str


class Memory(BaseModel):
    id: str
    user: str
    conversation: str = Field(description="Where it was last written.")
    updated_at: datetime
    key: str
    summary: str = ""
    content: str = ""
    entities: list[str] = []
    episodes: list[Episode] = []
    relations: list[Relation] = []

    @classmethod
    def of(cls, stored: Stored) -> "Memory":
        facts = stored._asdict() | {"updated_at": schemas.moment(stored.updated_at)}
        return cls.model_validate(facts | msgspec.to_builtins(stored.memory))


@router.get("/memories")
async def list_memories(
    gateway: TheGateway,
    caller: Admin,
    user: Annotated[str | None, Query(max_length=MAX_NAME_CHARACTERS)] = None,
    limit: Limit = 100,
    after: After = None,
) -> Page[Memory]:
    """What the model keeps about named users: all of it, or one user's. In order of id."""
    if after and not (after.isascii() and after.isprintable()):
        raise not_found("memory")

    def read(connection: Connection) -> Page[Memory]:
        found = Memories(connection, gateway.database, caller.tenant, user).page(after or "", limit + 1)
        return schemas.page(found, limit, Memory.of)

    return await gateway.database.read(read)


@router.delete("/memories/{memory}")
async def delete_memory(memory: str, gateway: TheGateway, caller: Admin) -> Memory:
    """Conversations that wrote or read it keep its text in their own logs until they are erased."""

    def write(connection: Connection) -> Memory:
        memories = Memories(connection, gateway.database, caller.tenant)
        if not (stored := memories.get(memory)):
            raise not_found("memory")
        memories.erase(memory, "api")
        return Memory.of(stored)

    return await gateway.database.write(write)
