"""Scripted answers to side calls, and an agent whose own replies do not get mixed up with them."""

import re
import time
from inspect import isfunction

from starlette.responses import JSONResponse

from pinfold.lab.scripted import calling
from tests.support.rig import build_log, results

RULE = "Never delete anything under the exports folder unless I confirm it first."
BUSY = JSONResponse({"error": {"message": "Slow down."}}, 429)
_KINDS = {
    "summary": "Summarize the record below",
    "rubric": "CLOSED: is your last step",
    "merge": "MERGE: none, or",
    "choice": "which is the most promising?",
}


def last_text(body):
    return body["messages"][-1]["content"] or ""


def kind_of(body):
    """Only the client's own rounds carry its seed."""
    if "seed" in body:
        return "round"
    return next((kind for kind, words in _KINDS.items() if words in last_text(body)), "continuation")


def faithful_summary(body):
    name = next(iter(re.findall(r"unit_\d+", last_text(body))), "the farm")
    return f"In short, the work went well, and it touched {name} among others."


class Session:
    """One agent on one rig. Keywords are the answers, or scripts, for each kind of call."""

    def __init__(self, rig, profile="default", **answers):
        self.rig, self.agent = rig, rig.agent(profile=profile)
        self.answers = {
            "round": lambda _: calling("shell", command=f"make part-{len(self.agent.messages)}"),
            "continuation": "I would go on.",
            "summary": faithful_summary,
            **answers,
        }
        rig.backend.script = self._answer
        rig.backend.note = answers.get("note", rig.backend.note)

    def _answer(self, body):
        answer = self.answers[kind_of(body)]
        return answer(body) if isfunction(answer) else answer

    def calls(self, kind):
        if kind == "note":
            return self.rig.backend.note_requests
        return [call for call in self.rig.backend.received if kind_of(call.body) == kind]

    def step(self, output=None, *, settle=True):
        """Returns the turn's last real prompt."""
        self.last = self.agent.send(seed=1)
        reply = self.last.message
        self.agent.messages += [reply, *results(reply, output or build_log(len(self.agent.messages)))]
        if settle:
            self.settle()
        return self.calls("round")[-1]

    def work(self, steps=20):
        return [self.step() for _ in range(steps)]

    def until(self, type, output=lambda _: None):
        """Works until an event of this type is logged, and returns the prompt of that turn."""
        for index in range(30):
            prompt = self.step(output(index))
            if self.agent.events(type):
                return prompt
        raise AssertionError(f"no {type} in 30 steps")

    def settle(self):
        """Waits for background work. One job, the gateway's own housekeeping, never ends."""
        deadline = time.monotonic() + 80
        while len(self.rig.gateway.services._jobs) > 1:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    def reasons(self, type):
        return [event["reason"] for event in self.agent.events(type)]
