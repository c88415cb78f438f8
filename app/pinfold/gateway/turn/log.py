"""What a turn writes down, and when."""

import asyncio
import logging
import time
from typing import Any

from pinfold.core.errors import ApiError
from pinfold.core.events import Event
from pinfold.core.json import dump
from pinfold.gateway.turn.prompt import Prompt
from pinfold.gateway.turn.recorder import Recorder
from pinfold.gateway.turn.state import TurnState
from pinfold.store import ids
from pinfold.store.records import Kind
from pinfold.wire.chat.reply import Reply

log = logging.getLogger(__name__)

_CUT = 0.6  # a backend that reports less than this share of a large estimate may have dropped messages


class Journal:
    def __init__(self, state: TurnState, began: float) -> None:
        self._state, self._began = state, began
        self._sent: tuple[bytes, ...] = ()
        self._usage: dict[str, int] = {}
        ask, origin = state.ask, state.origin
        self.row: dict[str, Any] = {
            "id": ids.new_id("turn"),
            "conversation": state.work.vault.conversation,
            "vault": state.work.vault.id,
            "parent": origin.parent,
            "follows": origin.base.turn if origin.base else None,
            "created_at": ids.now(),
            "status": "open",
            "wire": ask.wire,
            "profile": state.profile_name,
            "model": ask.request.model[:256].encode(),
            "messages": len(ask.request.system) + len(ask.request.history),
            "window": state.budget.window or None,
            "scale": state.budget.scale,
            "tokens_received": round(ask.request.tokens * state.budget.scale),
            **dict.fromkeys(("rounds", "side_calls", "cost_prompt", "cost_completion"), 0),
        }
        self.recorder = Recorder(state.parts, ask.caller.tenant, state.work.vault, state.base, self.row, state.heavy)

    async def _commit(self, kind: Kind, event: Event, reply: bytes = b"", answer: bytes = b"", *marks: str) -> None:
        work = self._state.work
        events, work.events = [*work.events, event], []
        snapshot = self._state.snapshot(sent=self._sent, reply=reply, answer=answer)
        await self.recorder.commit(kind, max(self.row["rounds"] - 1, 0), snapshot, events, marks=marks)

    def _note_sizes(self) -> None:
        budget = self._state.budget
        if budget.gauge:
            received = budget.scaled(self._state.ask.request.tokens)
            self.row.update(tokens_sent=budget.gauge.size, tokens_received=received, window=budget.window or None)

    async def sent(self, prompt: Prompt) -> None:
        """Comes before the call, so that no prompt reaches a backend unlogged."""
        state, row = self._state, self.row
        self._sent, number = prompt.fragments, row["rounds"]
        self._note_sizes()
        row.update(rounds=number + 1, history_key=state.keys.whole, frame_key=state.keys.frame)
        reason = "verified" if state.applies else "forwarded as it came"
        facts = {"round": number, "pins_read": state.in_force.read_at, "owned": state.in_force.owned}
        event = Event("turn.sent", "gateway", reason, (), row["tokens_received"], row["tokens_sent"], facts)
        await self._commit("sent", event, b"", b"", *(() if state.work.round else ("asked",)))
        if not number:
            state.parts.metrics.overhead.observe(time.monotonic() - self._began)

    def charge(self, reply: Reply) -> dict[str, int]:
        """Adds a call to the turn's cost, and returns what the backend reported of it."""
        usage = {
            "prompt_tokens": reply.usage("prompt_tokens"),
            "cached_tokens": reply.usage("prompt_tokens_details", "cached_tokens"),
            "completion_tokens": reply.usage("completion_tokens"),
        }
        self.row["cost_prompt"] += usage["prompt_tokens"] or 0
        self.row["cost_completion"] += usage["completion_tokens"] or 0
        return {name: value for name, value in usage.items() if value is not None}

    def replied(self, reply: Reply) -> None:
        state, usage = self._state, self.charge(reply)
        gauge, reported = state.budget.gauge, usage.get("prompt_tokens")
        if gauge and reported and gauge.size > 1000 and reported < gauge.counted * _CUT:
            reason = "the backend reports far fewer tokens than were sent; check the window"
            state.work.events.append(Event("reply.undercounted", "gateway", reason, (), gauge.size, reported))
        elif gauge and reported:
            state.model.learn_scale(gauge.counted, reported)
            state.budget.settle(reported)
            self._note_sizes()
        self.row["tokens_cached"] = usage.get("cached_tokens")
        self._usage = {"round": self.row["rounds"] - 1, **usage}

    async def hidden(self, reply: Reply) -> None:
        event = Event("round.completed", "gateway", "hidden from the client", data=self._usage)
        await self._commit("reply", event, reply.raw)

    async def refused(self, error: ApiError, reason: str) -> None:
        event = Event("round.refused", "backend", reason, data={"round": self.row["rounds"] - 1})
        await self._commit("reply", event, dump(error.body()))

    async def completed(self, reply: Reply, answer: Reply) -> None:
        """Comes before the client sees a finish reason, because its next request may reach another replica."""
        event = Event("turn.completed", "gateway", "answered", data=self._usage)
        if message := answer.resent():
            self.row.update(self._state.keys.with_reply(message))
        self._end("completed")
        await self._commit("reply", event, reply.raw, answer.raw, "answered")
        asyncio.get_running_loop().call_soon(self._report)  # once the reply is on its way

    async def failed(self, error: ApiError | None, partial: Reply | None) -> None:
        """Without an error, the client left."""
        self._end("failed" if error else "cancelled")
        self.row.update(dict.fromkeys(("reply_key", "call_mark", "text_mark")))
        facts = {"status": error.status} if error else {}
        event = Event("turn.failed", "gateway", error.code if error else "client_disconnected", data=facts)
        self._report(event.reason)
        await self._commit("failed", event, partial.raw if partial else b"", dump(error.body()) if error else b"")

    def _end(self, status: str) -> None:
        self.row.update(status=status, duration_ms=round((time.monotonic() - self._began) * 1000))

    def _report(self, cause: str | None = None) -> None:
        row, metrics = self.row, self._state.parts.metrics
        metrics.turns.labels(row["profile"], row["status"]).inc()
        metrics.seconds.observe(row["duration_ms"] / 1000)
        for kind in ("received", "sent", "cached"):
            metrics.tokens.labels(kind).inc(row.get(f"tokens_{kind}") or 0)
        names = ("conversation", "status", "profile", "rounds", "tokens_received", "tokens_sent", "duration_ms")
        facts = {"turn": row["id"], **{name: row.get(name) for name in names}, **({"cause": cause} if cause else {})}
        log.info("turn", extra={"facts": facts})
