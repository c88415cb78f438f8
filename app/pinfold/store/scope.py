"""Whom a request, a pin, a memory or an erasure is for, and the keys that stand for those names in the tables."""

from typing import TYPE_CHECKING, NamedTuple

from pinfold.store.database import Database

if TYPE_CHECKING:
    from pinfold.store.conversations import Vault


class ScopeKeys(NamedTuple):
    """A scope as the tables know it. All but the tenant are keyed digests, which may outlive an erasure."""

    tenant: str
    project: str | None = None
    user: str | None = None
    conversation: str | None = None

    @property
    def narrowest(self) -> str:
        """What a pin with this scope is filed under. It is empty for the whole tenant."""
        return self.conversation or self.user or self.project or ""


class Scope(NamedTuple):
    """A tenant, narrowed by each name that is given."""

    tenant: str
    project: str | None = None
    user: str | None = None
    conversation: str | None = None

    def completed_by(self, vault: "Vault | None") -> "Scope":
        """This scope with its conversation's names added, so that a request sheds no rule by leaving one out."""
        if not vault:
            return self
        return Scope(self.tenant, self.project or vault.project, self.user or vault.user, vault.name)

    def keys(self, database: Database) -> ScopeKeys:
        def key(kind: str, name: str | None) -> str | None:
            return database.key(kind, self.tenant, name) if name else None

        return ScopeKeys(
            self.tenant, key("project", self.project), key("user", self.user), key("conversation", self.conversation)
        )
