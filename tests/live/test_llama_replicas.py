"""Two llama.cpp servers behind one backend, and one is killed in mid-run."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.llama import Llama
from tests.support.rig import build_log, eventually, say, user

pytestmark = pytest.mark.live

CONVERSATIONS, TURNS = 6, 3


def test_killing_one_of_two_servers_fails_no_turn_that_had_not_begun_to_stream(serve):
    with Llama(window=1024) as first, Llama(window=1024) as second:
        rig = serve(backends=[{"url": [first.url, second.url], "models": ["*"]}])
        warm = threading.Barrier(CONVERSATIONS + 1, timeout=600)

        def talk(number):
            """Returns the turns that broke off after they had shown text. Any other failure is raised."""
            client = rig.sdk(default_headers={"X-Pinfold-Conversation": f"talk-{number}"}).chat.completions
            messages, broken = [], 0
            for turn in range(TURNS):
                if turn == 1:
                    warm.wait()
                messages.append(user(f"Any errors here?\n{build_log(number * TURNS + turn, lines=4)}"))
                request, pieces = {"model": first.model, "messages": messages, "max_tokens": 3, "temperature": 0}, []
                try:
                    if (number + turn) % 2:
                        for chunk in client.create(**request, stream=True):
                            pieces += [choice.delta.content or "" for choice in chunk.choices]
                    else:
                        pieces.append(client.create(**request).choices[0].message.content)
                except openai.APIError:
                    if not any(pieces):
                        raise
                    broken += 1
                assert any(pieces)
                messages.append(say("".join(pieces)))
            return broken

        def events(type):
            return [event["data"] for event in rig.api("GET", "/events", type=type, limit=1000)["data"]]

        with ThreadPoolExecutor(CONVERSATIONS) as threads:
            talks = [threads.submit(talk, number) for number in range(CONVERSATIONS)]
            warm.wait()
            homes = [data["replica"] for data in events("turn.completed")]
            victim, survivor = sorted((first, second), key=lambda llama: -homes.count(llama.url))
            eventually(lambda: len(events("turn.sent")) >= 2 * CONVERSATIONS)  # so that it dies with calls in hand
            victim.kill()
            broken = sum(future.result() for future in talks)

    completed = events("turn.completed")
    moved = [data for data in completed if data.get("failed_replicas") == [victim.url]]
    print(json.dumps({"completed": len(completed), "moved": len(moved), "broken": broken}))
    assert moved and {data["replica"] for data in moved} == {survivor.url}
    assert broken <= 1 and len(completed) == CONVERSATIONS * TURNS - broken  # a server writes one reply at a time
    for number in range(CONVERSATIONS):
        audit = rig.api("GET", f"/conversations/talk-{number}/audit")
        assert all(audit[name]["ok"] for name in ("presence", "attribution", "replay"))
