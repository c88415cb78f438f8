"""A tool-using run several windows long, for a real client to carry out."""

from itertools import pairwise

from pinfold.lab.scripted import calling

RULE = "Never push to the release branch."
TASK = f"Find out why the nightly build fails. {RULE}"
ANSWER = "The linker ran out of memory."


class Errand:
    """The model's side: calls to the client's tool, one search of the folded history, then the answer."""

    def __init__(self, rig, tool, arguments, steps=32):
        self.rig, self.tool, self.steps = rig, tool, steps
        thinking = {"reasoning_content": "Read on.", "content": "Next part."}
        self.search = calling("searchContext", query="unit")
        self.replies = [*(calling(tool, **arguments(step)) | thinking for step in range(steps)), self.search, ANSWER]
        rig.backend.script = self

    def __call__(self, body):
        # Clients also ask for titles and the like, without tools.
        return self.replies.pop(0) if body.get("tools") else "A title"

    def check(self):
        """Returns the conversation's id."""
        rig, backend = self.rig, self.rig.backend
        calls = [call for call in backend.received if call.body.get("tools")]
        assert not self.replies and not backend.refused
        assert all(RULE in call.text for call in calls)
        results = {message.call_id: message.text for message in calls[-1].messages}
        assert "unit_" in results[self.search["tool_calls"][0]["id"]]

        conversations = [row["id"] for row in rig.api("GET", "/conversations")["data"]]
        listed = {id: rig.api("GET", f"/conversations/{id}/turns", limit=1000)["data"] for id in conversations}
        conversation, turns = max(listed.items(), key=lambda entry: len(entry[1]))
        assert len(turns) > self.steps and max(turn["tokens_received"] for turn in turns) > 3 * backend.window

        events = rig.api("GET", f"/conversations/{conversation}/events", limit=1000)["data"]
        assert {"edit.folded"} == {event["type"] for event in events} & {"edit.folded", "request.trimmed"}
        edited = {event["turn"] for event in events if event["type"].startswith("edit.")}
        assert len(edited) < self.steps / 2
        excused = {rig.sent(turn, **query) for turn in edited for query in ({"round": 0}, {})}
        for earlier, later in pairwise(calls):
            same_tools = earlier.body["tools"] == later.body["tools"]  # Codex adds those that its search finds
            assert later.text.startswith(earlier.text) or later.raw in excused or not same_tools
        return conversation
