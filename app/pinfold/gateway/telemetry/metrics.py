"""Prometheus metrics. No label holds anything that a client chose."""

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
# These start at zero, because Prometheus sees no increase in a series that first appears at one.
_WATCHED_EVENTS = ("edit.folded", "guard.blocked", "pin.demoted", "policy.failed", "reply.undercounted")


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
        for type in _WATCHED_EVENTS:
            self.events.labels(type)

    def text(self) -> bytes:
        if SHARED_FOLDER not in os.environ:
            return generate_latest(self._registry)
        every_worker = CollectorRegistry()
        multiprocess.MultiProcessCollector(every_worker)  # type: ignore[no-untyped-call]
        return generate_latest(every_worker)
