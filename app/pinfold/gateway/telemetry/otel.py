"""Spans by OpenTelemetry's GenAI conventions: one for a turn, and within it one for each upstream call.

A span holds no message text, no error's message and no id that a client chose, because erasure cannot reach it.
"""

import os
import time
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pinfold import __version__
from pinfold.backends.server import Failover
from pinfold.core.pin import MAX_NAME_CHARACTERS
from pinfold.core.prices import Tokens
from pinfold.gateway.telemetry.tracing import CallFacts, CallTrace, Tracer, TurnTrace
from pinfold.store.commit import TurnRow
from pinfold.wire.chat.reply import Reply
from pinfold.wire.registry import APIS

_W3C = TraceContextTextMapPropagator()
_PROTOCOLS = {"http/protobuf": "http", "grpc": "grpc"}
# The conventions' names, by the end of a service's host. Any other backend is named for the API that most speak.
_PROVIDERS = {
    "anthropic.com": "anthropic",
    "azure.com": "azure.ai.openai",
    "amazonaws.com": "aws.bedrock",
    "googleapis.com": "gcp.gen_ai",
    "deepseek.com": "deepseek",
    "groq.com": "groq",
    "mistral.ai": "mistral_ai",
    "x.ai": "x_ai",
}
_TURN_FACTS = (
    *("profile", "rounds", "side_calls", "tokens_received", "tokens_sent"),
    *("folds", "blocked", "demoted"),
)


class OtelTracer(Tracer):
    def __init__(self) -> None:
        own = Resource.create({"service.name": "pinfold", "service.version": __version__})
        self._provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
        self._tracer = self._provider.get_tracer("pinfold", __version__)

    def turn(self, row: TurnRow, headers: Mapping[str, str], seconds_ago: float) -> TurnTrace:
        route = APIS[row.wire].path
        facts = {"http.request.method": "POST", "http.route": route, "pinfold.turn": row.id}
        facts["gen_ai.conversation.id"] = row.conversation
        began = time.time_ns() - round(seconds_ago * 1e9)
        span = self._tracer.start_span(f"POST {route}", _W3C.extract(headers), SpanKind.SERVER, facts, start_time=began)
        return _TurnSpan(self._tracer, span, row.conversation)

    def close(self) -> None:
        self._provider.shutdown()


def _exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    if name != "otlp":
        raise ValueError("OTEL_TRACES_EXPORTER may name otlp, console or none.")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if not (package := _PROTOCOLS.get((protocol or "http/protobuf").strip())):
        raise ValueError("OTEL_EXPORTER_OTLP_PROTOCOL may be http/protobuf or grpc.")
    exporter: SpanExporter = resolve_name(
        f"opentelemetry.exporter.otlp.proto.{package}.trace_exporter:OTLPSpanExporter"
    )()
    return exporter


class _TurnSpan(TurnTrace):
    def __init__(self, tracer: trace.Tracer, span: Span, conversation: str) -> None:
        self._tracer, self._span, self._conversation = tracer, span, conversation

    def call(self, facts: CallFacts) -> CallTrace:
        host, model = urlsplit(facts.model.backend.url).hostname or "", facts.model.name[:MAX_NAME_CHARACTERS]
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": next((n for end, n in _PROVIDERS.items() if host.endswith(f".{end}")), "openai"),
            "gen_ai.request.model": model,
            "gen_ai.request.stream": facts.stream,
            "gen_ai.conversation.id": self._conversation,
            "pinfold.side_call": facts.purpose,
        }
        parent = trace.set_span_in_context(self._span)
        span = self._tracer.start_span(f"chat {model}".strip(), parent, SpanKind.CLIENT, _known(attributes))
        return _CallSpan(span, facts.failover)

    def ended(self, row: TurnRow, status: int | None, cause: str | None) -> None:
        facts = {f"pinfold.{name}": getattr(row, name) for name in _TURN_FACTS}
        money = {"pinfold.cost": row.bill, "pinfold.cost_unedited": row.bill_unedited}
        self._span.set_attributes(_known({**facts, **money, "http.response.status_code": status, "error.type": cause}))
        if status and status >= 500:  # by the conventions, a client's mistake is no error of the server's
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


class _CallSpan(CallTrace):
    def __init__(self, span: Span, failover: Failover) -> None:
        self._span, self._failover = span, failover

    @property
    def headers(self) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def answered(self, reply: Reply, tokens: Tokens) -> None:
        facts = {
            "gen_ai.response.id": _short(reply.completion.get("id")),
            "gen_ai.response.model": _short(reply.completion.get("model")),
            "gen_ai.response.finish_reasons": [_short(choice.get("finish_reason")) or "" for choice in reply.choices],
        }
        usage = {
            "gen_ai.usage.input_tokens": tokens.prompt,
            "gen_ai.usage.output_tokens": tokens.output,
            "gen_ai.usage.cache_read.input_tokens": tokens.cached,
            "gen_ai.usage.cache_creation.input_tokens": tokens.written,
        }
        self._span.set_attributes(_known({**facts, **usage} if reply.usage("prompt_tokens") else facts))
        self._end()

    def failed(self, cause: str) -> None:
        self._span.set_attribute("error.type", cause)
        self._span.set_status(StatusCode.ERROR)
        self._end()

    def _end(self) -> None:
        address = urlsplit(self._failover.replica.url)  # only now is it known which replica took the call
        port = address.port or (443 if address.scheme == "https" else 80)
        self._span.set_attributes({"server.address": address.hostname or "", "server.port": port})
        self._span.end()


def _short(value: Any) -> str | None:
    return value[:MAX_NAME_CHARACTERS] if isinstance(value, str) else None


def _known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
