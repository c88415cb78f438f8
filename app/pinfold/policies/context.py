"""What a policy or a proxy tool may see and do during a turn. It has no way to set pins or to reach the database."""

from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, Protocol

from msgspec import Struct, field

from pinfold.backends.llmlingua.compressor import Compressor
from pinfold.compiler.retrieval.index.retriever import Retriever
from pinfold.core.context import Context
from pinfold.core.edit import Edit, Rejected
from pinfold.core.evidence import Evidence
from pinfold.core.json import Json
from pinfold.core.prices import Terms
from pinfold.policies.background.cache import PreparedTextCache
from pinfold.policies.result_budget import ResultBudget
from pinfold.store.user_memories import UserMemories
from pinfold.wire.chat.reply import Reply


class SideCalls(Protocol):
    """Extra model calls: logged, replayable, and counted in the turn's cost. They raise ApiError on any failure."""

    async def ask(self, purpose: str, messages: Sequence[Json], **fields: Any) -> Reply:
        """Sends these messages alone, to the profile's side model. Give it optional text only."""

    async def look_ahead(self, purpose: str, context: Context, question: str = "", **fields: Any) -> Reply:
        """Sends a view to the served model as a real round would, pins verified, with a question at its end."""

    async def window(self) -> int:
        """The side model's window, in the units of `Context.count`."""

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        """Runs a job in the background, past the end of the turn."""


class EditableBranch(Protocol):
    """The part of the turn's `BranchEditor` that is open to policies."""

    @property
    def context(self) -> Context: ...

    @property
    def state(self) -> dict[str, str]: ...

    def apply_all(self, edits: Iterable[Edit], **facts: Any) -> None: ...

    def set_evidence(self, evidence: Evidence) -> None: ...

    def reject(self, actor: str, numbers: Sequence[int], refusal: Rejected) -> None: ...

    def report_failure(self, actor: str, reason: str) -> None: ...


class PolicyContext(Struct, frozen=True, eq=False):
    """Made anew for each call to a policy, and for each reply's tool calls."""

    _branch: EditableBranch
    round: int
    """How many hidden rounds this turn has had."""
    client_tools: frozenset[str]
    tool_choice: Any
    """The client's own."""
    may_call_tools: bool
    """Whether the model is free to call a proxy tool. They may be listed, for the cache's sake, when it is not."""
    prepared: PreparedTextCache
    retriever: Retriever
    compressor: Compressor | None
    memories: UserMemories | None
    """None if the conversation has no named user."""
    terms: Terms
    frame_tokens: int
    """The size of what stands before the view: the client's tools, the system messages and the registry's pins."""
    side: SideCalls | None = None
    """None in a dry run and under `observe`, which call no model and store nothing of a policy's."""
    results: ResultBudget = field(default_factory=ResultBudget)

    @property
    def context(self) -> Context:
        """The branch with the edits made so far."""
        return self._branch.context

    @property
    def state(self) -> dict[str, str]:
        """What a policy keeps from turn to turn. It lasts for the branch, and is erased with it."""
        return self._branch.state

    def apply(self, edit: Edit, **facts: Any) -> None:
        """Changes the view, and logs that with `facts` as the event's data. A refusal is logged, then raised."""
        self._branch.apply_all([edit], **facts)

    def apply_all(self, edits: Iterable[Edit], **facts: Any) -> None:
        """As `apply`, for all of the edits or, if one is refused, none."""
        self._branch.apply_all(edits, **facts)

    def set_evidence(self, evidence: Evidence) -> None:
        """Says what every plan of this round is to recall."""
        self._branch.set_evidence(evidence)

    def reject(self, actor: str, numbers: Sequence[int], refusal: Rejected) -> None:
        """Logs an edit that was refused before it reached `apply`."""
        self._branch.reject(actor, numbers, refusal)

    def report_rejected_texts(self) -> None:
        """Logs the summaries that were refused in the background."""
        for actor, numbers, refusal in self.prepared.take_rejections(self.context):
            self.reject(actor, numbers, refusal)

    def report_failure(self, actor: str, reason: str) -> None:
        """Logs `policy.failed`. The reason must quote nothing from the conversation."""
        self._branch.report_failure(actor, reason)
