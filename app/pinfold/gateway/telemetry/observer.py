"""Reports turns to the metrics and to the process's log, and holds the tracer."""

import logging
from collections.abc import Sequence

from pinfold.core.events import Event
from pinfold.core.prices import Tariff, Tokens
from pinfold.gateway.telemetry.metrics import Metrics
from pinfold.gateway.telemetry.tracing import Tracer
from pinfold.store.turn_row import TurnRow

log = logging.getLogger(__name__)

_LOGGED = ("conversation", "status", "profile", "rounds", "tokens_received", "tokens_sent", "duration_ms")


class TurnObserver:
    def __init__(self, metrics: Metrics, tracer: Tracer) -> None:
        self._metrics, self.tracer = metrics, tracer

    def first_call_ready(self, seconds: float) -> None:
        self._metrics.overhead.observe(seconds)

    def committed(self, events: Sequence[Event]) -> None:
        for event in events:
            counter = self._metrics.observed_events if "observed" in event.data else self._metrics.events
            counter.labels(event.type).inc()

    def charged(self, profile: str, tokens: Tokens, tariff: Tariff | None) -> None:
        """For each upstream call, since a side call may outlast its turn."""
        metrics = self._metrics
        fresh = tokens.prompt - tokens.cached - tokens.written
        counts = fresh, tokens.cached, tokens.written, tokens.output
        for counter, count in zip(metrics.billed_tokens, counts, strict=True):
            counter.inc(count)
        if tariff:
            metrics.cost.labels(profile).inc(tariff.charge(tokens))
        else:
            metrics.unpriced.inc()

    def ended(self, row: TurnRow, cause: str | None = None) -> None:
        metrics = self._metrics
        metrics.turns.labels(row.profile, row.status).inc()
        metrics.seconds.observe((row.duration_ms or 0) / 1000)
        tokens = {"received": row.tokens_received, "sent": row.tokens_sent, "cached": row.tokens_cached}
        for kind, count in tokens.items():
            metrics.tokens.labels(kind).inc(count or 0)
        if row.bill_unedited is not None:
            metrics.cost_unedited.labels(row.profile).inc(row.bill_unedited)
        facts = {"turn": row.id} | {name: getattr(row, name) for name in _LOGGED}
        if cause:
            facts["cause"] = cause
        log.info("turn", extra={"facts": facts})
