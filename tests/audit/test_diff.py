import json

import pytest

from pinfold.audit.commits import read_body
from pinfold.lab.scripted import calling
from pinfold.wire.body import split


def test_every_received_message_has_one_row_and_every_change_its_event(rig):
    agent = rig.agent()
    agent.pin("The refund goes out on Friday.")
    agent.work(16)
    agent.step("a long line\n" * 3000)
    exchange = agent.step(stream=True)
    diff = rig.api("GET", f"/turns/{exchange.turn}/diff")
    rows, events = diff["data"], {event["id"]: event for event in agent.events()}
    received, sent = json.loads(exchange.request)["messages"], exchange.calls[0].messages
    assert sorted(row["received"] for row in rows if row["role"]) == list(range(len(received)))
    assert {row["sent"] for row in rows} - {None} == set(range(len(sent)))
    assert {"kept", "pinned", "folded", "offloaded"} <= {row["change"] for row in rows}
    for row in rows:
        assert (row["event"] is None) == (row["change"] == "kept")
        assert not row["text"] or row["text"] in sent[row["sent"]].text
        if row["role"] and row["change"] != "kept":
            assert (
                events[row["event"]]["type"] == f"edit.{row['change']}" and row["ref"] in events[row["event"]]["refs"]
            )
            assert row["characters_sent"] < row["characters_received"]
    types = {field["name"]: events[field["event"]]["type"] for field in diff["fields"]}
    assert types == {"tools": "request.tools_added", "stream_options": "request.usage_asked"}
    page = rig.api("GET", f"/turns/{exchange.turn}/diff", after=2, limit=3)
    assert page["data"] == rows[2:5] and page["has_more"]


def test_a_hidden_round_shows_in_the_round_after_it(rig):
    agent = rig.agent()
    agent.pin("Send no mail.", guard={"tool": "mail", "allow": False})
    path = f"/turns/{agent.step('ok', calling('mail'), calling('shell')).turn}/diff"
    first, last = ([row["change"] for row in rig.api("GET", path, **q)["data"]] for q in ({"round": 0}, {}))
    assert last == [*first, "hidden", "hidden"]
    assert rig.http.get(f"/api/v1{path}?round=2").status_code == 404
    rig.api("DELETE", f"/conversations/{agent.id}")
    assert rig.http.get(f"/api/v1{path}").status_code == 410


MESSAGE, LARGE = '{"role":"user","content":"x"}', json.dumps("y" * 200)


@pytest.mark.parametrize(
    "text",
    [
        f'{{ "a": {LARGE},\n "messages": [ {MESSAGE} , {MESSAGE} ], "b": 1, "c": {LARGE} }}',
        f'{{"metadata":{{"copy":{MESSAGE}}},"messages":[{MESSAGE}]}}',
        f'{{"a":1,"messages":[{MESSAGE}],"a":{LARGE}}}',
    ],
)
def test_a_body_reads_the_same_from_its_fragments_as_from_its_bytes(text):
    body = split(text.encode(), "messages", 10)
    assert read_body(body.fragments())[:2] == (body.fields, body.items)
