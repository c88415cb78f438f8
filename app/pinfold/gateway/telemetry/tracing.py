"""Whether turns are traced, and the trace that does nothing. OpenTelemetry is imported only once it is switched on."""

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

from pinfold.backends.models import Model
from pinfold.backends.server import Failover
from pinfold.core.prices import Tokens
from pinfold.store.commit import TurnRow
from pinfold.wire.chat.reply import Reply

log = logging.getLogger(__name__)

_SWITCHES = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class CallFacts(NamedTuple):
    model: Model
    failover: Failover
    stream: bool = False
    purpose: str | None = None
    """A side call's."""


class CallTrace:
    """One upstream call."""

    @property
    def headers(self) -> Mapping[str, str]:
        """What makes the backend's own spans children of this one."""
        return {}

    def answered(self, reply: Reply, tokens: Tokens) -> None:
        pass

    def failed(self, cause: str) -> None:
        pass


class TurnTrace:
    def call(self, facts: CallFacts) -> CallTrace:
        return CallTrace()

    def ended(self, row: TurnRow, status: int | None, cause: str | None) -> None:
        """`status` is the client's HTTP status, or None if it left."""


class Tracer:
    def turn(self, row: TurnRow, headers: Mapping[str, str], seconds_ago: float) -> TurnTrace:
        """`headers` are the client's."""
        return TurnTrace()

    def close(self) -> None:
        """Sends the spans that are still waiting."""


def make_tracer() -> Tracer:
    """By OpenTelemetry's own variables. They are often set for a whole machine, so a fault in them only warns."""
    off = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if off or os.environ.get("OTEL_TRACES_EXPORTER", "").strip() == "none" or not any(map(os.environ.get, _SWITCHES)):
        return Tracer()
    try:
        from pinfold.gateway.telemetry.otel import OtelTracer

        return OtelTracer()
    except ImportError as error:
        log.warning(f"Turns are not traced, because {error.name} is missing. Install the otel extra.")
    except ValueError as error:
        log.warning(f"Turns are not traced: {error}")
    return Tracer()
