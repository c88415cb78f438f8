"""What the pages list, without a browser."""

import html
import re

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
    assert re.findall(r"Found (\d+)\.", first + second) == list(map(str, range(130)))
