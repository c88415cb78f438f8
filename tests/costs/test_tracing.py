"""Traces, as an OTLP receiver gets them."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
from starlette.responses import JSONResponse

from pinfold.lab.scripted import MODEL, calling
from tests.support.bills import PRICES, total
from tests.support.otlp import Receiver, attributes
from tests.support.rig import running, say, user

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SERVER, CLIENT, ERROR = 2, 3, 2  # OTLP's numbers


@pytest.fixture
def traced(monkeypatch, tmp_path):
    """Gives a rig and a receiver. Leaving the block stops the gateway, which sends its last spans."""

    @contextmanager
    def start(protocol="http/protobuf", **settings):
        receiver = Receiver()
        with receiver.listening(protocol) as endpoint:
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            with running(f"sqlite:///{tmp_path}/log.db", prices=PRICES, **settings) as rig:
                yield rig, receiver

    return start


@pytest.mark.parametrize(("protocol", "stream"), [("http/protobuf", False), ("grpc", True)])
def test_a_turn_joins_the_clients_trace_with_a_span_for_each_call_and_no_text(traced, monkeypatch, protocol, stream):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "gateway-7")
    with traced(protocol, profiles={"default": {"extract_rules": True}}) as (rig, receiver):
        agent = rig.agent(user="secret-user")
        agent.messages[1:] = [user("A secret task.")]
        agent.pin("A secret rule.", guard={"tool": "mail", "allow": False})
        agent.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
        exchange = agent.send("NONE", calling("mail", to="secret"), say("A secret reply."), stream=stream)
        cost = total(rig)["cost"]

    turn, *calls = receiver.spans
    assert (turn.kind, turn.trace_id.hex(), turn.parent_span_id.hex()) == (SERVER, TRACE, PARENT)
    assert attributes(turn)["pinfold.turn"] == exchange.turn and attributes(turn)["pinfold.cost"] == pytest.approx(cost)
    assert [attributes(span).get("pinfold.side_call") for span in calls] == ["extract rules", None, None]
    for span, call in zip(calls, exchange.calls, strict=True):
        facts = attributes(span)
        assert (span.name, span.kind, span.parent_span_id) == (f"chat {MODEL}", CLIENT, turn.span_id)
        assert (facts["gen_ai.operation.name"], facts["gen_ai.provider.name"]) == ("chat", "openai")
        assert facts["gen_ai.usage.input_tokens"] == call.tokens
        assert call.headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
    assert attributes(calls[-1])["gen_ai.response.finish_reasons"] == ["stop"]
    assert attributes(receiver.resources[0].resource)["service.name"] == "gateway-7"
    everything = b"".join(request.SerializeToString() for request in receiver.requests)
    assert b"secret" not in everything and agent.id.encode() not in everything


def test_a_failure_is_named_but_not_quoted_and_an_unsampled_trace_is_left_out(traced):
    with traced() as (rig, receiver):
        rig.chat([user("Hello.")], headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        refusal = JSONResponse({"error": {"message": "A secret cause.", "code": "secret_code"}}, 500)
        rig.chat([user("Again.")], refusal, headers={"traceparent": "nonsense"})
    assert [(span.kind, span.status.code) for span in receiver.spans] == [(SERVER, ERROR), (CLIENT, ERROR)]
    assert all(attributes(span)["error.type"] for span in receiver.spans)
    assert b"secret" not in receiver.requests[0].SerializeToString()


def test_without_the_variables_neither_the_sdk_nor_the_price_table_is_loaded():
    check = "import sys, pinfold.api.server; print([m for m in sys.modules if 'telemetry.sdk' in m or 'genai_pr' in m])"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "[]"
