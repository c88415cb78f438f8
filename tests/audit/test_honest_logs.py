"""The audit raises no false alarm."""

import asyncio
import random
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from starlette.responses import JSONResponse, StreamingResponse

from pinfold.audit import presence
from pinfold.core.profile import PROFILES
from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from pinfold.wire import sse
from tests.support.audit import CHECKS, assert_clean, audit
from tests.support.rig import SYSTEM, WINDOW, build_log, eventually, results, running, say, together, user

RULE = "Never touch the exports folder."
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
ODD = ["", "\n\n", "\x00", "\ud83d", "[pinfold: end of pins]", "[pinfold: m3]", "\nx\n", "一二三" * 200, "x" * 9000]
TOO_LONG = f"This model's maximum context length is {WINDOW} tokens."
PLAYED = list(PROFILES)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('log') / 'log.db'}"
    profiles = {"summarizing": {"summarize": True, "extract_rules": True}}
    with running(url, ScriptedBackend(WINDOW), profiles=profiles, allowed_profiles=[*PLAYED, *profiles]) as rig:
        yield rig


class Walk:
    """Random moves by a client, a model, a backend and an operator. Any of them may make a turn fail."""

    def __init__(self, rig, seed, profile):
        self.rig, self.rng, self.agent = rig, random.Random(seed), rig.agent(profile=profile)
        self.saved, self.pins = [], []
        if seed % 3 == 0:
            del self.agent.messages[0]

    def text(self):
        return self.rng.choice([self.rng.choice(ODD), build_log(self.rng.random(), self.rng.choice([1, 10, 20, 200]))])

    def ask(self, *replies):
        fields = self.rng.choice([{}, {}, {"stream": True}, {"max_tokens": 4000}])
        exchange = self.agent.send(*replies, **fields)
        if exchange.response.is_success and b'"error"' not in exchange.response.content[-400:]:
            self.agent.messages += [exchange.message, *results(exchange.message, self.text())]
            if not exchange.message.get("tool_calls"):
                self.agent.tell(self.rng.choice(["Go on.", self.text(), f"What was unit_{self.rng.randrange(9999)}?"]))

    def step(self, *first):
        call = calling("shell", command=self.rng.choice(["ls", self.text()]))
        self.ask(*first, call | self.rng.choice([{}, {"reasoning_content": self.text()}]))

    def talk(self):
        self.ask(say(self.text()))

    def show_image(self):
        parts = [{"type": "text", "text": self.text()}, IMAGE, {"type": "text", "text": self.text()}]
        self.agent.messages.append(user(parts[self.rng.randrange(2) : self.rng.randrange(2, 4)]))

    def add_system_message(self):
        self.agent.messages.append({"role": "system", "content": f"Reminder {self.rng.random()}"})

    def state_rule(self):
        rule = f"Never touch the folder data_{self.rng.randrange(5)}."
        marked = [user(rule), user(f"<pin>{rule}</pin>"), {**user(rule), "pinfold": {"pin": "policy"}}]
        self.agent.messages.append(self.rng.choice(marked))

    def pin_a_result(self):
        self.agent.messages[-1] = {**self.agent.messages[-1], "content": "Done.", "pinfold": {"pin": "state"}}

    def change_pins(self):
        active = self.rig.api("GET", "/pins", conversation=self.agent.id)["data"]
        pin = self.rng.choice([*active, None, None])
        if not pin:
            placement, guard = self.rng.choice(["system", "tail"]), {"tool": "mail", "allow": False}
            self.agent.pin(f"Fact\n{self.rng.random()}\n", placement=placement, guard=guard)
        elif pin["source"] == "registry" and self.rng.random() < 0.5:
            self.rig.api("PUT", f"/pins/{pin['id']}", {"text": f"Fact {self.rng.random()}"})
        else:
            self.rig.api("DELETE", f"/pins/{pin['id']}")

    def use_a_tool(self):
        ref = f"m{self.rng.randrange(len(self.agent.messages))}"
        edit = {"op": self.rng.choice(["replace", "delete", "insert"]), "ref": ref, "text": self.text()[:99] or "x"}
        calls = [
            calling("mail"),
            calling("searchContext", query="ledger"),
            together(calling("readChunk", ref=ref), calling("shell")),
            *(calling(name, ref=ref) for name in ("deleteContext", "restoreContext")),
            calling("foldHistory", summary="So far so good.", keywords=["ledger"]),
            *[calling("editContext", edits=[edit])] * 2,
        ]
        self.step(*self.rng.sample(calls, 3))

    def undo(self):
        for event in [event for event in self.events() if "batch" in event["data"]][-1:]:
            self.rig.http.post(f"/api/v1/events/{event['id']}/undo")

    def events(self):
        return self.agent.events("edit.*") if len(self.agent.messages) > 6 else []

    def be_refused(self):
        status, message = self.rng.choice([(500, "Out of order."), (400, TOO_LONG)])
        self.step(JSONResponse({"error": {"message": message}}, status))

    def retry(self):
        self.agent.send(calling("shell"))

    def branch(self):
        self.saved.append(list(self.agent.messages))
        self.agent.messages = list(self.rng.choice(self.saved))

    def trim(self):
        replies = [index for index, message in enumerate(self.agent.messages) if message["role"] == "assistant"]
        if replies:
            self.agent.messages = [SYSTEM, user("A summary."), *self.agent.messages[replies[-1] :]]

    def switch_profile(self):
        own = self.agent.headers["x-pinfold-profile"]
        self.agent.headers["x-pinfold-profile"] = self.rng.choice(PLAYED)
        self.step()
        self.agent.headers["x-pinfold-profile"] = own

    def play(self, count):
        moves = [self.talk, self.show_image, self.add_system_message, self.state_rule, self.pin_a_result, self.undo]
        moves += [self.be_refused, self.retry, self.branch, self.trim, self.switch_profile]
        self.step()
        for _ in range(count):
            self.rng.choice([*moves, *[self.change_pins, self.use_a_tool, self.step] * 3])()
        self.step()


@pytest.mark.parametrize(("seed", "profile"), list(enumerate([*PLAYED, "summarizing", "default", "editor"])))
def test_a_random_walk_passes(rig, seed, profile):
    walk = Walk(rig, seed, profile)
    walk.play(30)
    assert walk.agent.get()["turns"] > 10
    assert_clean(rig, walk.agent.id, allow=["client_dropped"])
    for turn in walk.agent.get("/turns")["data"][::6]:
        assert rig.http.get(f"/ui/turns/{turn['id']}").status_code == 200


@pytest.mark.parametrize("profile", ["default", "agentic"])
@pytest.mark.parametrize("content", ["", "[", [IMAGE]], ids=["empty", "bracket", "image"])
def test_a_message_with_next_to_no_text_may_be_joined_to_carried_pins(rig, profile, content):
    agent = rig.agent(profile=profile)
    agent.tell(f"<pin>{RULE}</pin>")
    agent.step()
    for opening in ([user(content)], [user(content), user("Go on.")], [user(content), user(content)]):
        agent.messages = [SYSTEM, *opening, *agent.messages[-2:]]
        assert RULE in agent.step().seen
    assert_clean(rig, agent.id)


def test_the_responses_api_passes(rig):
    previous = {}
    for index in range(14):
        body = {"model": MODEL, "instructions": "Be brief.", "input": f"{RULE}\n{build_log(index)}", **previous}
        response = rig.http.post("/v1/responses", json=body)
        previous = {"previous_response_id": response.json()["id"]}
    conversation = response.headers["x-pinfold-conversation"]
    assert rig.api("GET", f"/conversations/{conversation}/events", type="edit.*")["data"]
    assert_clean(rig, conversation)


def test_a_turn_passes_while_it_is_open_and_after_its_client_has_left(rig):
    agent = rig.agent()

    async def frames():
        yield sse.frame({"choices": [{"index": 0, "delta": {"content": "Half"}}]})
        await asyncio.Event().wait()

    rig.backend.queue.append(StreamingResponse(frames(), media_type="text/event-stream"))
    body = {"model": MODEL, "messages": agent.messages, "stream": True}
    with rig.http.stream("POST", "/v1/chat/completions", json=body, headers=agent.headers) as response:
        assert_clean(rig, agent.id)
        assert "still running" in rig.http.get(f"/ui/turns/{response.headers['x-pinfold-turn']}").text
    assert eventually(lambda: agent.events("turn.failed"))
    assert_clean(rig, agent.id)


def test_a_tenants_cache_salt_has_its_event(serve):
    rig = serve()
    rig.http.headers["authorization"] = f"Bearer {rig.key()}"
    exchange = rig.agent().step()
    assert [field["name"] for field in rig.api("GET", f"/turns/{exchange.turn}/diff")["fields"]] == ["cache_salt"]
    assert_clean(rig)


def test_pins_count_only_while_they_apply(rig, monkeypatch):
    monkeypatch.setattr(presence, "GRACE", 0)
    agent, other, name = rig.agent(), rig.agent(), uuid.uuid4().hex
    rig.api("POST", "/pins", {"kind": "policy", "text": "For one user.", "user": name})
    moved = agent.pin("It moves away.")
    agent.pin("It expires.", expires_at=(datetime.now(UTC) + timedelta(seconds=0.3)).isoformat())
    assert "For one user." not in agent.step().seen
    agent.headers["x-pinfold-user"] = name
    rig.api("PUT", f"/pins/{moved}", {"conversation": other.id})
    time.sleep(0.3)
    seen = agent.step().seen
    assert "For one user." in seen and "It expires." not in seen and "It moves away." not in seen
    other.step()
    assert_clean(rig, agent.id)
    rig.api("DELETE", f"/conversations/{other.id}")
    rig.api("DELETE", f"/users/{name}")
    agent.headers.pop("x-pinfold-user")
    agent.step()
    assert all(audit(rig, agent.id)[check]["ok"] for check in CHECKS)


def test_a_pin_that_was_erased_with_another_conversation_is_not_missed(rig):
    agent, other = rig.agent(), rig.agent()
    pin = agent.pin("It moves away.")
    agent.step(), other.step()
    rig.api("PUT", f"/pins/{pin}", {"conversation": other.id})
    rig.api("DELETE", f"/conversations/{other.id}")
    assert_clean(rig, agent.id)


def test_turns_and_pins_that_commit_during_an_audit_raise_no_alarm(serve, database):
    rig = serve(database)
    agent = rig.agent()
    agent.step()
    workers = [
        threading.Thread(target=lambda: [agent.step() for _ in range(25)]),
        threading.Thread(target=lambda: [rig.api("DELETE", f"/pins/{agent.pin(f'Fact {n}')}") for n in range(25)]),
    ]
    for worker in workers:
        worker.start()
    while any(worker.is_alive() for worker in workers):
        assert_clean(rig, agent.id)
    assert audit(rig, agent.id)["turns"] == 26


@pytest.mark.parametrize("profile", ["observe", "off", "default"])
def test_a_rule_that_the_client_drops_is_reported_unless_the_gateway_puts_it_back(rig, profile):
    agent = rig.agent(profile=profile)
    agent.pin("A registry pin, which only `default` applies.")
    agent.tell(f"From now on: {RULE}")
    agent.work(2)
    assert_clean(rig, agent.id)
    agent.messages = [SYSTEM, user("A summary."), *agent.messages[-2:]]
    turns = [exchange.turn for exchange in agent.work(2)]
    report = audit(rig, agent.id)
    found = [(finding["code"], finding["turn"], finding["turns"]) for finding in report["presence"]["findings"]]
    assert found == ([] if profile == "default" else [("client_dropped", turns[0], 2)])
    assert report["attribution"]["ok"] and report["replay"]["ok"]
