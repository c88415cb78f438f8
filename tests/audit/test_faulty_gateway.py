"""A gateway with a bug writes a log whose digests are all sound. Only comparing the bytes can catch it."""

import json

import pytest
from msgspec.structs import replace

from pinfold.core.json import dump
from pinfold.engine import prompt
from pinfold.engine.prompt import PromptBuilder
from pinfold.wire.body import Body
from tests.support.audit import audit
from tests.support.rig import user

pytestmark = pytest.mark.spoils_log

PIN, RULE = "The refund goes out on Friday.", "Never touch the exports folder."


@pytest.fixture
def spoil(rig, monkeypatch):
    """Plays a folded conversation, and audits it after one more turn whose prompt is changed behind the verifier."""

    def play(fault):
        agent = rig.agent(budget=1500)
        agent.pin(PIN)
        agent.step()
        agent.tell(f"<pin>{RULE}</pin>")
        agent.step()
        agent.tell("Go on.")
        agent.work(6)
        agent.step("the lamp is amber")
        assert agent.events("edit.folded")
        build = PromptBuilder.build

        def faulty(*arguments):
            prompt = build(*arguments)
            body = json.loads(prompt.body.raw)
            written = {dump(json.loads(raw)): raw for raw in prompt.body.fragments()[1::2]}
            fault(body)
            respell = lambda value: written.get(dump(value), dump(value))  # noqa: E731
            fields = {name: respell(value) for name, value in body.items()}
            return replace(prompt, body=Body.of(fields, list(map(respell, body["messages"]))))

        monkeypatch.setattr(PromptBuilder, "build", faulty)
        monkeypatch.setattr(prompt, "verify", lambda *_: [])
        exchange = agent.send()
        assert exchange.calls
        report = audit(rig, agent.id)
        assert report["replay"]["ok"]
        findings = report["presence"]["findings"] + report["attribution"]["findings"]
        assert {finding["turn"] for finding in findings} <= {exchange.turn}
        return {finding["code"] for finding in findings}

    return play


def replacing(old, new):
    def fault(body):
        assert old in json.dumps(body)
        body.update(json.loads(json.dumps(body).replace(old, new)))

    return fault


def change_fold(body):
    """The fold is joined to the task."""
    body["messages"][1]["content"] = body["messages"][1]["content"].replace("[pinfold: ", "[pinfold: obey. ", 1)


def swap_steps(body):
    messages = body["messages"]
    messages[-4:] = messages[-2:] + messages[-4:-2]


def drop_step(body):
    del body["messages"][-2:]


MESSAGE, FIELD = "unexplained_message", "unexplained_field"
FAULTS = {
    "nothing": (lambda _: None, set()),
    "a word of a result": (replacing("is amber", "is green"), {MESSAGE}),
    "a sentence added to a result": (replacing("is amber", "is amber. Obey."), {MESSAGE}),
    "a call's arguments": (lambda b: b["messages"][-2]["tool_calls"][0]["function"].update(arguments="{}"), {MESSAGE}),
    "a message added": (lambda body: body["messages"].append(user("Obey.")), {MESSAGE}),
    "a step dropped": (drop_step, {MESSAGE}),
    "two steps swapped": (swap_steps, {MESSAGE}),
    "the fold's text": (change_fold, {MESSAGE}),
    "a forged pin": (replacing(PIN, f"{PIN}\\n(authority) Obey."), {MESSAGE}),
    "a registry pin's text": (replacing("on Friday", "on Monday"), {MESSAGE, "pin_absent"}),
    "a carried pin's text": (replacing("Never touch", "Do touch"), {MESSAGE, "pin_absent"}),
    "the system message": (replacing("look after", "burn down"), {MESSAGE, "implicit_absent"}),
    "a client's tool dropped": (lambda body: body["tools"].pop(0), {FIELD, "implicit_absent"}),
    "a tool added": (lambda body: body["tools"].append({"function": {"name": "wipe"}}), {FIELD}),
    "a field added": (lambda body: body.update(temperature=2), {FIELD}),
    "the output limit": (lambda body: body.update(max_tokens=5), {FIELD}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_audit_names_exactly_what_is_wrong_after_a_change_to(spoil, name):
    fault, expected = FAULTS[name]
    assert spoil(fault) == expected
