"""What the pages list, without a browser."""

import html
import re
from collections import Counter
from types import SimpleNamespace

from pinfold.api.inspector.display.chart import Chart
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
