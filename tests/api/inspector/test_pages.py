"""What the pages list, without a browser."""

import html
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from pinfold.api.inspector.display.charts import Chart
from pinfold.api.inspector.display.outline import Outline
from tests.support.old_log import restore
from tests.support.rig import user


def test_the_gateways_own_address_leads_to_the_inspector(rig):
    assert rig.http.get("/", follow_redirects=True).url.path == "/ui/"


def test_pins_found_in_conversations_do_not_bury_the_registrys(serve):
    rig = serve(window=100_000)
    rig.backend.window = 100_000
    rig.chat([user("\n".join(f"<pin>Found {number}.</pin>" for number in range(130)))])
    added = rig.http.post("/ui/pins", data={"kind": "policy", "text": "Just added.", "back": "/ui/pins"})
    registry = rig.http.get(added.headers["location"]).text
    assert "Just added." in registry and "Found 0." not in registry

    first = rig.http.get("/ui/pins?found=true").text
    second = rig.http.get(html.unescape(re.search(r'href="([^"]+)">Newer pins', first)[1])).text
    assert re.findall(r">Found (\d+)\.", first + second) == list(map(str, range(130)))


def test_size_notes_are_not_counted_as_rewrites(rig):
    agent = rig.agent(profile="editor")
    assert "context at" in agent.work(3)[-1].seen
    assert "Nothing had to leave the prompt" in rig.http.get(f"/ui/conversations/{agent.id}").text


def test_no_other_mark_covers_a_folds_in_the_chart():
    turns = [SimpleNamespace(id=name) for name in "abcd"]
    chart = Chart(turns, {}, {"b": Counter(folded=1, recalled=1), "d": Counter(offloaded=1)})
    assert chart.marks == [(37.5, "fold"), (87.5, "edit")]


def test_a_log_of_the_first_release_is_listed_searched_and_linked(serve, database):
    restore(Path(__file__).parents[2] / "store/old_logs/0.1.0.sql", database)
    rig = serve(database)
    places = ["/ui/?find=unit", "/ui/pins", "/ui/pins?found=true", "/ui/pins?ended=true"]
    for place in places:  # grows as it is read
        response = rig.http.get(place)
        assert response.status_code == 200, place
        links = re.findall(r'href="(/ui/(?:conversations|pins)/[\w/]+(?:\?q=\w+)?)["#]', response.text)
        links += re.findall(r'href="(/ui/turns/\w+)"', response.text)[:1] if "/turns/" not in place else []
        places += [link for link in dict.fromkeys(links) if link not in places]
    assert {"conversations", "pins", "turns"} <= {place.split("/")[2] for place in places}


def test_a_failed_turns_edits_count_only_up_to_its_last_prompt():
    """0.1.0 logged the edits with which it tried to fit a request that it then refused."""
    types = ["edit.folded", "turn.sent", "edit.offloaded", "turn.failed"]
    events = [SimpleNamespace(id=id, turn="a", type=type, data={}) for id, type in enumerate(types)]
    assert Outline(None, [], events).edit_counts == [("folded", 1)]
    assert Outline(None, [], events[2:]).edit_counts == []
