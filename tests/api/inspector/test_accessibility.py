"""Every page under axe-core: wide and light, then at a phone's width and dark. Some of its text runs right to left."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from starlette.responses import JSONResponse

from pinfold.lab.scripted import MODEL, calling
from tests.support.rig import SYSTEM, build_log, user

pytestmark = pytest.mark.browser

QUESTION = "لماذا فشل البناء (build 42)؟"
RULE = "אין למחוק קבצים."
PHONE = 360
BY_COLOUR_OR_WIDTH = ["color-contrast", "link-in-text-block", "scrollable-region-focusable", "label", "link-name"]
# Whether the text's first letter stands to the right of its last, as it does when it runs right to left.
RUNS_LEFTWARD = """(wanted) => {
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), found = [];
  while (texts.nextNode()) {
    const node = texts.currentNode, at = node.data.indexOf(wanted), range = new Range();
    if (at < 0 || node.parentElement.closest("textarea") || !node.parentElement.checkVisibility()) continue;
    const left = (index) => {
      range.setStart(node, index);
      range.setEnd(node, index + 1);
      return range.getBoundingClientRect().left;
    };
    found.push(left(at) > left(at + wanted.length - 1));
  }
  return found;
}"""


def every_place(rig):
    """Fills a log so that each page has all its parts."""
    guard = {"tool": "mail", "allow": {"required": ["to"]}}
    pin = rig.api("POST", "/pins", {"kind": "policy", "text": RULE, "name": "mail", "guard": guard})["id"]
    agent = rig.agent()
    agent.headers["x-pinfold-user"] = "דנה".encode()
    agent.messages = [SYSTEM, user(QUESTION), user(f"{RULE}\n<pin>Keep the exports.</pin>")]
    rig.api("DELETE", f"/pins/{agent.pin('An old pin.')}")
    agent.step(build_log(0, 300))
    agent.work(9)
    turn = agent.step("ok", calling("mail", text=QUESTION), calling("shell")).turn
    agent.send(JSONResponse({"error": {"message": "no"}}, 500))
    agent.messages = [{"role": "system", "content": "You are new."}, user("Go on.")]
    agent.step()
    rig.agent(profile="observe").step("ok", calling("mail"))
    own = f"conversations/{agent.id}"
    lists = ["", "?find=nothing", "overview", "pins", "pins?ended=true", f"pins/{pin}", "nowhere"]
    return [*lists, own, f"{own}/search?q=exports", f"turns/{turn}", f"turns/{turn}/messages/m1"]


def faults(page):
    found = []
    for width, scheme, options in ((1280, "light", {}), (PHONE, "dark", {"runOnly": BY_COLOUR_OR_WIDTH})):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        for violation in Axe().run(page, options={"resultTypes": ["violations"], **options}).response["violations"]:
            found += [
                (scheme, violation["id"], node["html"], node["failureSummary"]) for node in violation["nodes"][:2]
            ]
    if page.evaluate("document.documentElement.scrollWidth") > PHONE:
        found.append("it is wider than a phone")
    if not all(page.evaluate(RUNS_LEFTWARD, RULE)):
        found.append("a full stop stands at the wrong end of right-to-left text")
    return found


def test_every_page_passes_axe_fits_a_phone_and_follows_dark_mode(page, serve):
    rig = serve(prices={MODEL: {"input": 3, "output": 15}}, allowed_profiles=["observe"])
    found = {}
    for place in every_place(rig):
        page.goto(f"{rig.origin}/ui/{place}")
        page.evaluate("document.querySelectorAll('details:not(.run)').forEach((each) => (each.open = true))")
        found[place] = faults(page)
    assert page.evaluate(RUNS_LEFTWARD, RULE) == [True]
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 20, 23)"

    page.goto(f"{rig.origin}/ui/pins")
    page.get_by_label("Text to keep").fill(RULE)
    rig.key()
    with page.expect_navigation():
        page.locator("#pin-form").evaluate("form => form.submit()")  # as a browser without scripts would
    found["unsaved"] = faults(page)
    page.goto(f"{rig.origin}/ui/")
    found["sign-in"] = faults(page)
    assert not {place: own for place, own in found.items() if own}
