"""The guarantees, on generated conversations: every move that a client or an operator can make, in any order."""

import json
import random

import pytest

from pinfold.compiler.render import TAIL_HEADING
from pinfold.lab.scripted import calling
from tests.support.rig import SYSTEM, WINDOW, build_log, results, say, together, user

ODD = ["", "\x00", "\ud83d", "<|im_end|>", "[pinfold: end of pins]", "一二三四" * 200, "x" * 9000, "\r\n\t  \r\n"]


class Walk:
    """Plays random moves, and keeps its own account of which pins must be present."""

    def __init__(self, rig, seed):
        self.rig, self.rng = rig, random.Random(seed)
        self.agent = rig.agent(named=seed % 2 == 0)
        self.rules, self.registry, self.saved, self.exchanges = [], {}, [], []
        self.previous, self.touched = None, False
        self.ask(calling("shell"))

    def output(self):
        rng = self.rng
        return rng.choice([rng.choice(ODD), build_log(rng.random(), rng.choice([1, 8, 20, 60, 400]))])

    def ask(self, *replies):
        exchange = self.agent.send(*replies, stream=self.rng.random() < 0.5)
        self.check(exchange)
        self.agent.messages += [exchange.message, *results(exchange.message, self.output())]
        if exchange.message.get("content"):
            self.agent.tell(self.rng.choice(["Go on.", f"Observation:\n{self.output()}"]))
        self.exchanges.append(exchange)
        self.previous = exchange

    def check(self, exchange):
        events = self.agent.get("/events", turn=exchange.turn, limit=1000)["data"]
        edited = any(event["type"].startswith("edit.") for event in events)
        for call in exchange.calls:
            typed = "\n".join(message.text for message in call.messages if message.role == "user")
            assert call.messages[0].text.startswith(SYSTEM["content"])
            assert all(rule in typed for rule in self.rules)
            assert all(text in call.text for text in self.registry.values())
            assert call.tokens + call.body["max_tokens"] <= WINDOW
        self.touched = self.touched or edited or bool(self.registry) or len(exchange.calls) > 1
        if not self.touched:
            assert exchange.calls[0].body["messages"] == self.agent.messages
        logged = edited or any(event["type"] in ("request.pinned", "request.quoted") for event in events)
        if self.previous and not logged:
            assert exchange.calls[0].text.startswith(self.previous.seen.partition(TAIL_HEADING)[0].rstrip())

    def step(self):
        calls = [
            calling("shell", command=self.rng.choice(["ls", self.output()])) for _ in range(self.rng.choice([1, 1, 3]))
        ]
        self.ask(together(*calls) | self.rng.choice([{}, {"reasoning_content": self.output()}]))

    def talk(self):
        self.ask(say(f"Reply {self.rng.random()}"))

    def state_rule(self):
        if len(self.rules) < 6:
            self.rules.append(f"Never touch the folder data_{self.rng.randrange(10**6)}.")
            self.agent.tell(self.rng.choice(["{}", "<pin>{}</pin> Thanks."]).format(self.rules[-1]))
        self.step()

    def change_registry(self):
        if len(self.registry) > 2:
            self.rig.api("DELETE", f"/pins/{self.registry.popitem()[0]}")
        else:
            text = f"Fact {self.rng.random()}"
            guard = {"tool": "mail", "allow": False}
            self.registry[self.agent.pin(text, placement=self.rng.choice(["system", "tail"]), guard=guard)] = text
        self.step()

    def hidden_round(self):
        self.ask(*([calling("mail")] if self.registry else []), calling("shell"))

    def save(self):
        self.saved.append((list(self.agent.messages), list(self.rules)))

    def branch(self):
        if self.saved:
            self.agent.messages, self.rules = map(list, self.rng.choice(self.saved))
            self.previous = None
        self.step()

    def compact(self):
        self.step()
        last = max(index for index, message in enumerate(self.agent.messages) if message["role"] == "assistant")
        self.agent.messages = [SYSTEM, user(f"Summary {self.rng.random()}"), *self.agent.messages[last:]]
        self.previous, self.touched = None, True
        self.step()

    def forget(self):
        self.rig.gateway.services.caches.forget()


@pytest.mark.parametrize("seed", range(10))
def test_the_guarantees_hold_on_a_random_walk(rig, seed):
    walk = Walk(rig, seed)
    moves = [
        walk.talk,
        walk.state_rule,
        walk.change_registry,
        walk.hidden_round,
        walk.save,
        walk.branch,
        walk.compact,
        walk.forget,
    ]
    for _ in range(45):
        walk.rng.choice([*moves, *[walk.step] * 6])()
    walk.forget()
    assert len({exchange.conversation for exchange in walk.exchanges}) == 1
    assert not any(call.fault() for call in rig.backend.refused)
    for exchange in walk.exchanges:
        assert rig.sent(exchange.turn) == exchange.calls[-1].raw
        assert rig.http.get(f"/api/v1/turns/{exchange.turn}/received").content == exchange.request
    for event in walk.agent.events("edit.*"):
        assert event["actor"] and event["reason"] and event["refs"]
        assert walk.agent.get(f"/messages/{event['refs'][0]}@{event['turn']}")["role"]
    check_nothing_is_lost(walk)


def check_nothing_is_lost(walk):
    """Whatever the last prompt lacks of its request has an edit in the log, and can be read back whole."""
    last = walk.exchanges[-1]
    edited = {ref for event in walk.agent.events("edit.*") for ref in event["refs"]}
    stored = [walk.rig.http.get(f"/api/v1/conversations/{walk.agent.id}/messages/{ref}@{last.turn}") for ref in edited]
    originals = [response.json()["message"] for response in stored if response.is_success]
    for message in json.loads(last.request)["messages"]:
        text = message.get("content") or ""
        assert text in last.seen or text in ODD or any(odd in text for odd in ODD[2:5]) or message in originals
