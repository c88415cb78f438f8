"""Reports turns to the metrics, to the process's log and to a tracer. None holds text from a conversation."""

import json
import logging
import os
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from pinfold.core.events import Event
from pinfold.core.prices import Tariff, Tokens
from pinfold.gateway.telemetry.tracing import Tracer
from pinfold.store.commit import TurnRow

log = logging.getLogger(__name__)

# ----------------------------------------------------------------------------------------------------------------------
# The process's own log: one JSON object a line, with ids and sizes and never any text of a conversation.


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's own message may quote what it choked on.
            frames = traceback.extract_tb(error.__traceback__)
            line |= {"error": type(error).__name__, "at": [f"{frame.filename}:{frame.lineno}" for frame in frames[-8:]]}
        return json.dumps(line)


def configure_logging(level: int = logging.INFO, file: Path | None = None) -> None:
    """Without a file, it goes to standard error."""
    handler = logging.FileHandler(file) if file else logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("pinfold").setLevel(level)


# ----------------------------------------------------------------------------------------------------------------------
# Prometheus metrics. No label holds anything that a client chose.

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
# These start at zero, because Prometheus sees no increase in a series that first appears at one.
_WATCHED_EVENTS = (
    "edit.folded",
    "edit.summarized",
    "guard.blocked",
    "pin.demoted",
    "policy.failed",
    "reply.undercounted",
)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self.turns = Counter("pinfold_turns", "Turns, by how they ended.", ["profile", "status"], registry=registry)
        self.events = Counter("pinfold_events", "Events of turns, by type.", ["type"], registry=registry)
        self.tokens = Counter("pinfold_tokens", "Prompt tokens received, sent and cached.", ["kind"], registry=registry)
        self.observed_events = Counter(
            "pinfold_observed_events", "What would have happened under `observe`.", ["type"], registry=registry
        )
        billed = Counter("pinfold_billed_tokens", "Tokens of all upstream calls.", ["kind"], registry=registry)
        self.billed_tokens = [billed.labels(kind) for kind in ("input", "cache_read", "cache_write", "output")]
        self.cost = Counter(
            "pinfold_cost", "The cost of upstream calls that have a price.", ["profile"], registry=registry
        )
        self.cost_unedited = Counter(
            "pinfold_cost_unedited", "The estimate for the clients' own histories.", ["profile"], registry=registry
        )
        self.unpriced = Counter("pinfold_unpriced_calls", "Upstream calls that have no price.", registry=registry)
        self.seconds = Histogram(
            "pinfold_turn_seconds",
            "From a request to the end of its reply.",
            buckets=(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300),
            registry=registry,
        )
        self.overhead = Histogram(
            "pinfold_overhead_seconds", "From a request to its first upstream call.", registry=registry
        )
        self.replica_up = Gauge(
            "pinfold_replica_up",
            "Whether a backend's replica passed its last health check.",
            ["replica"],
            registry=registry,
            multiprocess_mode="mostrecent",
        )
        for type in _WATCHED_EVENTS:
            self.events.labels(type)

    def text(self) -> bytes:
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        every_worker = CollectorRegistry()
        multiprocess.MultiProcessCollector(every_worker)  # type: ignore[no-untyped-call]
        return generate_latest(every_worker)


# ----------------------------------------------------------------------------------------------------------------------
# Reports turns to the metrics and to the process's log, and holds the tracer.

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
