"""What a turn writes to the log, and when."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qsl

from msgspec.structs import asdict, replace
from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from pinfold.backends.models import Model
from pinfold.backends.server import QUERY, Failover
from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.json import dump
from pinfold.core.pin import Pin
from pinfold.core.prices import Tariff
from pinfold.core.snapshot import Snapshot
from pinfold.core.threads import compute
from pinfold.engine.pins import RequiredPins
from pinfold.engine.turn import TurnCompiler
from pinfold.gateway.services import Services
from pinfold.gateway.telemetry.tracing import CallFacts, CallTrace
from pinfold.gateway.turn.meter import Meter
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.setup import TurnSetup
from pinfold.store import conversations, ids, pins
from pinfold.store.commit import Commit, Status, TurnRow, count_events
from pinfold.store.database import Job
from pinfold.store.records import Kind, Place, Record
from pinfold.store.scope import Scope
from pinfold.wire.body import Fragments
from pinfold.wire.chat.reply import Reply, Usage
from pinfold.wire.credentials import Credentials, without_keys
from pinfold.wire.outgoing import without_secrets

# ----------------------------------------------------------------------------------------------------------------------
# Commits one turn's records to the database, in order.

Mark = Literal["asked", "answered"]
"""A column of the turn's row that points at one of its records."""


class _PendingCommit(NamedTuple):
    """The arguments of one `Recorder.commit`."""

    kind: Kind
    number: int
    snapshot: Snapshot
    events: Sequence[Event]
    aside: Record | None
    mark: Mark | None


class Recorder:
    """Writes a turn's commits in order. Each also stores what has changed in `row` since the last."""

    def __init__(self, services: Services, setup: TurnSetup, row: TurnRow) -> None:
        self._services, self._row, self._heavy = services, row, setup.inputs.heavy
        self._tenant, self._vault = setup.request.caller.tenant, setup.vault
        self.record = setup.base
        """The newest record, not counting side calls."""
        self.found: Sequence[Pin] = ()
        self.left: dict[str, Sequence[Pin]] = {}
        """The pins that have left the branch, by their new status."""
        self._written: dict[str, Any] = {}
        self._seq = 0
        self._lock = asyncio.Lock()
        self._unfinished = 0
        """How many commits hold the lock or wait for it."""

    async def commit(
        self,
        kind: Kind,
        number: int,
        snapshot: Snapshot,
        events: Sequence[Event],
        *,
        aside: Record | None = None,
        mark: Mark | None = None,
    ) -> Record:
        """A side call's record builds on `aside`.

        A commit that has begun is seen through even if the turn is cancelled, so that the next one knows its base.
        """
        count_events(self._row, events)
        draft, database = _PendingCommit(kind, number, snapshot, events, aside, mark), self._services.database
        # A turn that runs alone holds nobody up while the disk flushes, and need wait for no task or thread to wake.
        if database.is_sqlite and self._services.running_turns == 1 and not (self._heavy or self._unfinished):
            commit = self._prepare(draft)
            columns, write = self._writing(draft, commit)
            if database.try_append_now(write):
                self._seq += 1
                return self._note_stored(draft, commit, columns)
        self._unfinished += 1
        task = asyncio.ensure_future(self._commit_when_free(draft))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.wait([task])
            task.exception()
            raise

    async def _commit_when_free(self, draft: _PendingCommit) -> Record:
        try:
            async with self._lock:
                commit = await compute(self._heavy, self._prepare, draft)
                columns, write = self._writing(draft, commit)
                self._seq += 1  # even if this fails: a lost connection leaves it unknown whether it was stored
                await self._services.database.append(write, is_quick=not self._heavy)
                return self._note_stored(draft, commit, columns)
        except IntegrityError:
            if not await self._is_erased():
                raise
            raise ApiError(410, "conversation_erased", "The conversation was erased during this turn.") from None
        finally:
            self._unfinished -= 1

    def _prepare(self, draft: _PendingCommit) -> Commit:
        base, place = draft.aside or self.record, Place(self._row.id, self._seq)
        return Commit.prepare(
            self._tenant, self._vault, place, draft.kind, draft.number, base, draft.snapshot, draft.events
        )

    def _writing(self, draft: _PendingCommit, commit: Commit) -> tuple[dict[str, Any], Job[None]]:
        """The turn's row as it will be, and the job that writes the commit with the columns that have changed."""
        columns = asdict(self._row) | ({draft.mark: self._seq} if draft.mark else {})
        changed = {name: value for name, value in columns.items() if self._written.get(name, ...) != value}
        found, left = ((), {}) if draft.aside else (self.found, self.left)

        def write(connection: Connection) -> None:
            commit.write(connection, changed)
            if found or any(left.values()):
                pins.save_found(connection, self._tenant, self._vault, found, left)

        return columns, write

    def _note_stored(self, draft: _PendingCommit, commit: Commit, columns: dict[str, Any]) -> Record:
        self._written = columns
        if draft.mark:
            setattr(self._row, draft.mark, columns[draft.mark])
        if not draft.aside:
            self._services.records.remember(commit.record, instead_of=self.record.place)
            self.record, self.found, self.left = commit.record, (), {}
        self._services.observer.committed(draft.events)
        return commit.record

    async def _is_erased(self) -> bool:
        """The conversation's id may have been used again since, with a new vault."""
        vault = await self._services.database.read(partial(conversations.find_vault, key=self._vault.conversation))
        return not vault or vault.id != self._vault.id


# ----------------------------------------------------------------------------------------------------------------------
# What a turn writes to the log, and when. It also feeds the meter, the metrics and the trace.


class LoggedSideCall(NamedTuple):
    number: int
    record: Record
    tariff: Tariff | None
    trace: CallTrace
    failover: Failover


class TurnLog:
    """Logs the stages of one turn. Each async method is one commit."""

    def __init__(self, services: Services, setup: TurnSetup, compiler: TurnCompiler, began: float) -> None:
        branch, sizes = compiler.branch, compiler.sizes
        self._setup, self._compiler, self._branch, self._sizes, self._began = setup, compiler, branch, sizes, began
        self._observer, self._prices = services.observer, services.prices
        self._credentials = Credentials(setup.request.chat)
        self._sent: Fragments = ()
        self._prompt: Fragments = ()
        self._usage: dict[str, Any] = {}
        chat, origin, user, sender = setup.request.chat, setup.origin, setup.vault.user, setup.request.sender
        self.row = TurnRow(
            id=ids.new_id("turn"),
            conversation=setup.vault.conversation,
            vault=setup.vault.id,
            owner=Scope(setup.request.caller.tenant, user=user).keys(services.database).user or "",
            parent=origin.parent,
            follows=origin.base.turn if origin.base else None,
            created_at=ids.now(),
            wire=setup.request.wire,
            profile=setup.profile_name,
            client=sender.client,
            purpose=setup.inputs.purpose,
            run=services.database.key("run", setup.request.caller.tenant, sender.run) if sender.run else None,
            model=setup.model_name,
            messages=len(chat.system) + len(chat.history),
            window=sizes.window or None,
            scale=sizes.scale,
            tokens_received=round(chat.tokens * sizes.scale),
        )
        self._recorder = Recorder(services, setup, self.row)
        self._meter = Meter(compiler, setup.model_name, self.row)
        self._trace = services.observer.tracer.turn(self.row, setup.request.headers, time.monotonic() - began)
        self._round: CallTrace | None = None
        """The round that the backend is working on."""
        self._failover: Failover | None = None

    @property
    def upstream_headers(self) -> Mapping[str, str]:
        return {**self._setup.request.headers, **(self._round.headers if self._round else {})}

    @property
    def _replicas(self) -> dict[str, Any]:
        """Where the newest round went, if its backend has several replicas."""
        return self._failover.facts if self._failover else {}

    def pins_updated(self, required: RequiredPins) -> None:
        """The next commit also lists these changes in the table of pins."""
        self._recorder.found = required.found
        self._recorder.left = {"demoted": required.demoted, "ended": required.ended}

    async def sent(self, prompt: Prompt) -> Failover:
        """Comes before the call, so that no prompt reaches a backend unlogged. Returns the replicas to try."""
        setup, row = self._setup, self.row
        self._sent, number = prompt.outgoing.stored(prompt.encoded), row.rounds
        self._prompt = () if prompt.encoded.body.raw == prompt.chat.raw else prompt.chat.fragments()
        self._note_sizes()
        self._meter.sending()
        row.rounds, row.history_key, row.frame_key = number + 1, setup.keys.whole, setup.keys.frame
        reason = "verified" if setup.inputs.applies else "forwarded as it came"
        facts: dict[str, Any] = {"round": number, "pins_read": setup.in_force.read_at, "owned": setup.in_force.owned}
        facts["within"] = list(setup.in_force.within)
        if not setup.model.api.is_stored_form:
            facts["api"] = setup.model.api.name
        event = Event("turn.sent", "gateway", reason, (), row.tokens_received, row.tokens_sent, facts)
        await self._commit("sent", event, mark=None if self._branch.round else "asked")
        self._failover = setup.model.backend.failover(setup.request.headers)
        self._round = self._trace.call(CallFacts(setup.model, self._failover, stream=setup.request.chat.stream))
        if not number:
            self._observer.first_call_ready(time.monotonic() - self._began)
        return self._failover

    def replied(self, reply: Reply) -> None:
        """Counts a round's usage, which the next commit stores."""
        usage = _usage_facts(reply)
        self._note_sizes()
        self._end_round(reply)
        self.row.tokens_cached = usage.get("cached_tokens")
        self._usage = {"round": self.row.rounds - 1, **usage, **self._replicas}

    async def hidden(self, reply: Reply) -> None:
        event = Event("round.completed", "gateway", "hidden from the client", data=self._usage)
        await self._commit("reply", event, reply.raw)

    async def refused(self, error: ApiError, reason: str) -> None:
        self._end_round(None, error.code)
        event = Event("round.refused", "backend", reason, data={"round": self.row.rounds - 1, **self._replicas})
        await self._commit("reply", event, self._stored(error))

    async def completed(self, reply: Reply, answer: Reply) -> None:
        """Comes before the client sees a finish reason, because its next request may reach another replica."""
        row = self.row
        if message := answer.resent():
            row.reply_key, row.exact_key, row.call_mark, row.text_mark = self._setup.keys.with_reply(message)
        self._end("completed")
        row.frame_key = self._setup.keys.frame
        reason = "answered" if row.rounds else "answered without the model"
        event = Event("turn.completed", "gateway", reason, data=self._usage)
        await self._commit("reply", event, reply.raw, answer.raw, mark="answered")
        asyncio.get_running_loop().call_soon(self._report, 200)  # once the reply is on its way

    async def failed(self, error: ApiError | None, partial: Reply | None) -> None:
        """Without an error, the client left."""
        self._end("failed" if error else "cancelled")
        self.row.reply_key = self.row.call_mark = self.row.text_mark = None
        facts = ({"status": error.status} if error else {}) | self._replicas
        event = Event("turn.failed", "gateway", error.code if error else "client_disconnected", data=facts)
        # A backend bills the work that it has begun, even if nobody waits for the end of it.
        self._end_round(partial if error else partial or Reply({}), event.reason)
        self._report(error.status if error else None, event.reason)
        await self._commit("failed", event, partial.raw if partial else b"", self._stored(error) if error else b"")

    async def side_sent(self, purpose: str, model: Model, body: Fragments) -> LoggedSideCall:
        number, base = self.row.side_calls, self._recorder.record
        self.row.side_calls += 1
        snapshot = replace(base.snapshot, sent=self._credentials.in_body(body), prompt=(), reply=(), answer=())
        events = [self._side_event("side.sent", purpose, number)]
        record = await self._recorder.commit("side_sent", number, snapshot, events, aside=base)
        is_served = model is self._setup.model
        tariff = self._setup.inputs.terms.tariff if is_served else await self._prices.of(model)
        failover = model.backend.failover(self._setup.request.headers)
        trace = self._trace.call(CallFacts(model, failover, purpose=purpose))
        return LoggedSideCall(number, record, tariff, trace, failover)

    async def side_completed(self, call: LoggedSideCall, purpose: str, reply: Reply) -> None:
        tokens = self._meter.side_call_ended(sum(map(len, call.record.snapshot.sent)), reply, call.tariff)
        self._observer.charged(self.row.profile, tokens, call.tariff)
        call.trace.answered(reply, tokens)
        event = self._side_event("side.completed", purpose, call.number, **_usage_facts(reply), **call.failover.facts)
        await self._side_ended(call, event, reply.raw)

    async def side_failed(self, call: LoggedSideCall, error: ApiError) -> None:
        call.trace.failed(error.code)
        event = self._side_event("side.failed", error.code, call.number, **call.failover.facts)
        await self._side_ended(call, event, self._stored(error))

    def _stored(self, error: ApiError) -> bytes:
        headers, own_key = self._setup.request.headers, ("key", self._setup.model.backend.key or "")
        return without_keys(dump(error.body()), [*headers.items(), *parse_qsl(headers.get(QUERY, "")), own_key])

    def _side_event(self, type: str, reason: str, number: int, **facts: Any) -> Event:
        return Event(type, self._setup.inputs.policy_actor, reason, data={"side": number, **facts})

    async def _side_ended(self, call: LoggedSideCall, event: Event, reply: bytes) -> None:
        snapshot = replace(call.record.snapshot, reply=(self._credentials.in_reply(reply),))
        await self._recorder.commit("side_reply", call.number, snapshot, [event], aside=call.record)

    async def _commit(
        self, kind: Kind, event: Event, reply: bytes = b"", answer: bytes = b"", mark: Mark | None = None
    ) -> None:
        events = [*self._branch.take_events(), event]
        await self._recorder.commit(kind, max(self.row.rounds - 1, 0), self._snapshot(reply, answer), events, mark=mark)

    def _snapshot(self, reply: bytes, answer: bytes) -> Snapshot:
        setup, branch = self._setup, self._compiler.snapshot()
        secrets = setup.request.original.secrets if setup.request.original else ()  # a tool search's result has some
        masked, in_reply = self._credentials.in_body, self._credentials.in_reply
        return replace(
            branch,
            request=masked(without_secrets(setup.request.chat.fragments, secrets)),
            received=masked(setup.request.received or setup.request.chat.fragments),
            sent=masked(self._sent),
            prompt=masked(without_secrets(self._prompt, secrets)),
            reply=(in_reply(reply),) if reply else (),
            answer=(in_reply(answer),) if answer else (),
            transcript=without_secrets(branch.transcript, secrets),
            lookalikes=setup.lookalikes,
            cache=self._meter.cache_state() if self.row.rounds else setup.base.snapshot.cache,
        )

    def _note_sizes(self) -> None:
        sizes, row = self._sizes, self.row
        if sizes.gauge:
            row.tokens_sent, row.window = sizes.gauge.size, sizes.window or None
            row.tokens_received = sizes.scaled(self._setup.request.chat.tokens)

    def _end_round(self, billed: Reply | None, cause: str | None = None) -> None:
        """Charges the round in flight, if there is one and the backend took it up, and ends its span."""
        trace, self._round = self._round, None
        if trace and billed:
            tokens = self._meter.round_ended(billed)
            self._observer.charged(self.row.profile, tokens, self._setup.inputs.terms.tariff)
            if not cause:
                trace.answered(billed, tokens)
        if trace and cause:
            trace.failed(cause)

    def _report(self, status: int | None, cause: str | None = None) -> None:
        self._observer.ended(self.row, cause)
        self._trace.ended(self.row, status, cause)

    def _end(self, status: Status) -> None:
        self.row.status, self.row.duration_ms = status, round((time.monotonic() - self._began) * 1000)


def _usage_facts(reply: Reply) -> dict[str, int]:
    """What the backend reported of a call, for its event."""
    usage = Usage.of(reply.completion.get("usage"))
    facts = {
        "prompt_tokens": usage.prompt,
        "cached_tokens": usage.cached or reply.usage("prompt_tokens_details", "cached_tokens"),
        "cache_write_tokens": usage.cache_written or None,
        "completion_tokens": reply.usage("completion_tokens"),
    }
    return {name: value for name, value in facts.items() if value is not None}
