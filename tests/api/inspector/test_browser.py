"""The inspector in real Chromium."""

import re
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from pinfold.api.inspector.routes import conversation
from pinfold.lab.scripted import MODEL, calling
from tests.support.rig import SYSTEM, running, user

pytestmark = pytest.mark.browser

RULE = "Never touch the exports folder."
TABLE = "\n".join(f"row {n} is {'odd' if n % 2 else 'even'}" for n in range(3000))
HOSTILE = "</pre></textarea></title>\"'><script>alert(1)</script><img src=x onerror=alert(2) class=planted>{{ 7*7 }}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Eighteen turns: a rule, a result that is cut at turn 2, folds, a hidden round at turn 17, and a retry."""
    with running(f"sqlite:///{tmp_path_factory.mktemp('run') / 'log.db'}") as rig:
        agent = rig.agent()
        agent.tell(f"<pin>{RULE}</pin>")
        agent.exchanges = [agent.step(TABLE), *agent.work(15)]
        agent.exchanges.append(agent.send(calling("readChunk", ref="m3:7"), calling("shell")))
        agent.step()
        agent.url = f"{rig.origin}/ui/conversations/{agent.id}"
        yield agent


def test_the_list_leads_to_a_conversation_with_its_verdict_counts_and_branches(page, run):
    page.goto(f"{run.rig.origin}/ui")
    page.get_by_role("link", name="Find out why build").click()
    expect(page.locator("#verdict")).to_contain_text("No. 1 pin held")
    expect(page.locator("#pins")).to_contain_text("present in turns 1–18")
    expect(page.locator("#edits tr", has_text="folded")).to_contain_text(str(len(run.events("edit.folded"))))
    expect(page.locator("#calls tr")).to_have_text([re.compile(r"readChunk hidden\s*1"), re.compile(r"shell\s*18")])
    expect(page.locator(".mark.fold")).to_have_count(len({event["turn"] for event in run.events("edit.folded")}))
    page.get_by_role("link", name="Branch 2").click()
    expect(page.locator("#turns tbody tr")).to_have_count(17)


def test_a_long_conversations_audit_follows_its_page(page, run, monkeypatch):
    monkeypatch.setattr(conversation, "_AT_ONCE", 0)
    assert "Checking 18 turns" in page.goto(run.url).text()
    expect(page.locator("#verdict")).to_contain_text("No. 1 pin held")
    expect(page.locator("main")).not_to_contain_text(re.compile("checking|counting", re.I))


def test_the_keyboard_alone_traces_a_text_to_its_event_and_its_original(page, run):
    page.goto(run.url)
    page.keyboard.press("/")
    page.keyboard.type("Row 1234 is even\n")
    expect(page.locator(".answer")).to_contain_text("It was cut as it arrived at turn 2")
    expect(page.locator(".moves")).to_contain_text(run.events("edit.offloaded")[0]["reason"])
    link = page.get_by_role("link", name="m3:1235")
    link.press("Enter")
    expect(page.locator("dialog .named")).to_have_text("row 1234 is even")
    expect(page.locator("dialog .named")).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(link).to_be_focused()


def test_the_keyboard_alone_picks_a_turn_in_the_chart_and_steps_on(page, run):
    page.goto(run.url)
    for key in ("Home", *["ArrowRight"] * 6):
        page.locator(".plot").press(key)
    expect(page.locator(".readout")).to_contain_text(f"{run.exchanges[6].calls[0].tokens:,} sent")
    page.keyboard.press("Enter")
    page.wait_for_url(f"**/{run.exchanges[6].turn}")
    page.keyboard.press("]")
    expect(page.locator("h1")).to_contain_text("Turn 8")


def test_a_turn_shows_all_that_was_sent_and_downloads_each_round_exactly(page, run):
    page.goto(run.url)
    page.get_by_role("spinbutton").fill("17")
    page.get_by_role("button", name="Open").click()
    page.wait_for_load_state()
    page.get_by_role("button", name="Expand all").click()
    calls = run.exchanges[16].calls
    shown = " ".join(page.locator(".to pre").all_inner_texts())
    assert all(line in shown for message in calls[-1].messages for line in message.text.split("\n"))
    expect(page.locator(".pair.hidden")).to_have_count(2)
    page.locator(".folded-line", has_text="row 0").click()
    expect(page.locator("dialog li")).to_have_count(3000)
    page.get_by_role("button", name="Close").click()
    for number, call in enumerate(calls):
        page.get_by_role("link", name=f"Round {number}").click()
        page.wait_for_url(f"**round={number}")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download exact bytes").click()
        assert Path(download.value.path()).read_bytes() == call.raw


def test_a_models_edit_is_undone(page, rig):
    agent = rig.agent(profile="editor")
    agent.step("the lamp is amber")
    edit = calling("editContext", edits=[{"op": "delete", "ref": "m2"}])
    exchange = agent.step("ok", edit, calling("shell"))
    assert "amber" not in exchange.seen
    page.goto(f"{rig.origin}/ui/turns/{exchange.turn}")
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#events")).to_contain_text("undo requested")
    assert "amber" in agent.step().seen


def test_a_rule_that_the_client_dropped_is_shown_as_lost(page, serve):
    rig = serve(profile="observe")
    agent = rig.agent()
    agent.tell(f"<pin>{RULE}</pin>")
    agent.work(2)
    agent.messages = [SYSTEM, user("A summary."), *agent.messages[-2:]]
    agent.step()
    page.goto(f"{rig.origin}/ui/conversations/{agent.id}")
    expect(page.locator("#verdict")).to_contain_text("Yes. First at turn 3, by the client itself")
    expect(page.locator("#pins")).to_contain_text("missing in 1 of 3 turns")


def test_hostile_text_stays_text_on_every_page(page, serve):
    rig = serve()
    tools = [{"type": "function", "function": {"name": HOSTILE}}]
    agent = rig.agent(tools=tools, user=HOSTILE)
    agent.id = agent.headers["x-pinfold-conversation"] = HOSTILE
    agent.messages = [{"role": "system", "content": HOSTILE}, user(f"{HOSTILE}\u202e\x00\ud83d <pin>{HOSTILE}!</pin>")]
    pin = agent.pin(HOSTILE, name=HOSTILE, guard={"tool": "?img?class?planted?", "allow": False})
    agent.step(f"{HOSTILE}\n{TABLE}", calling(HOSTILE, text=HOSTILE))
    blocked = calling("<img class=planted>", text=HOSTILE)
    turn = agent.step("ok", blocked, calling(HOSTILE), **{HOSTILE: HOSTILE}).turn
    own, query = f"conversations/{quote(HOSTILE, safe='')}", quote(HOSTILE)
    places = ["", "pins", own, f"{own}/search?q={query}", f"turns/{turn}?q={query}", f"turns/{turn}/messages/m0"]
    for place in [f"pins/{pin}", "overview", f"?user={query}&model={MODEL}", *places]:
        assert page.goto(f"{rig.origin}/ui/{place}").ok
        assert HOSTILE in page.locator("main").inner_text(), place
        assert page.locator(".planted, body script").count() == 0
    expect(page.locator(".lines")).to_contain_text("\\u202e\\x00")
    page.goto(f"{rig.origin}/ui/turns/{turn}")
    page.get_by_role("link", name="Open the original").click()
    expect(page.locator("dialog li").first).to_have_text(HOSTILE)


def test_signing_in_returns_to_the_page_and_erased_and_empty_logs_say_so(page, serve):
    rig = serve()
    page.goto(f"{rig.origin}/ui/")
    expect(page.locator(".empty")).to_contain_text(f"OPENAI_BASE_URL={rig.origin}/v1")
    agent = rig.agent()
    turn = agent.step().turn
    rig.api("DELETE", f"/conversations/{agent.id}")
    key = rig.key()
    page.context.set_extra_http_headers({})
    page.goto(f"{rig.origin}/ui/turns/{turn}")
    for typed in ("pf-wrong", key):
        page.get_by_label("Admin key").fill(typed)
        page.get_by_role("button", name="Sign in").click()
    expect(page.locator(".empty")).to_contain_text("text was erased")
    assert page.evaluate("document.cookie") == ""
    page.locator(".crumbs a").click()
    expect(page.locator("#verdict")).to_contain_text("Unknown. The text is erased.")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Admin key")).to_be_visible()


def test_a_running_conversation_and_the_list_grow_without_moving_the_reader(page, serve):
    rig = serve()
    agent = rig.agent()
    oldest, *_ = [agent.step().turn for _ in range(25)]
    page.goto(f"{rig.origin}/ui/conversations/{agent.id}")
    page.get_by_label("Text to follow").fill("half a thou")
    page.get_by_text("Add a pin to this conversation").click()
    page.get_by_label("Text to keep").fill("Half a ru")
    expect(page.locator("#size")).to_contain_text("tokens")  # it takes room, which is no doing of a new turn
    link = page.locator(f"#{oldest} a")
    link.focus()
    place = link.bounding_box()["y"]
    agent.tell(f"<pin>{RULE}</pin>")
    agent.work(3)
    expect(page.locator("#turns tbody tr")).to_have_count(28)
    expect(page.locator("#coverage")).to_contain_text("turns 1–28")
    expect(page.locator("#pins")).to_contain_text(RULE)
    expect(link).to_be_focused()
    assert link.bounding_box()["y"] == pytest.approx(place, abs=2)
    expect(page.get_by_label("Text to follow")).to_have_value("half a thou")
    expect(page.get_by_label("Text to keep")).to_have_value("Half a ru")

    page.goto(f"{rig.origin}/ui/")
    page.get_by_role("searchbox").fill("half a")
    rig.agent().step()
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.context.set_extra_http_headers({})
    expect(page.locator("#live")).to_have_text("Not updating")
    expect(page.locator("tbody tr")).to_have_count(2)


def test_the_keyboard_alone_goes_from_a_plot_to_that_days_conversations(page, run):
    page.goto(f"{run.rig.origin}/ui/overview")
    page.locator("#folds .plot").press("End")
    expect(page.locator("#folds .readout")).to_contain_text(f"Folds: {len(run.events('edit.folded'))}")
    page.keyboard.press("Enter")
    expect(page.locator("#conversations")).to_contain_text("Find out why build")
    expect(page.get_by_label("From (UTC)")).not_to_be_empty()


def test_a_clamped_fold_is_one_stop_for_the_tab_key(page, run):
    page.goto(f"{run.rig.origin}/ui/turns/{run.exchanges[-1].turn}")
    fold = page.locator(".pair:has(.folded-line):has([data-expands])").first
    stops = (
        "pair => [...pair.querySelectorAll('*')].filter(each => each.tabIndex >= 0 && each.checkVisibility()).length"
    )
    assert fold.evaluate(stops) == 1
    fold.get_by_role("button").press("Enter")
    assert fold.evaluate(stops) > 10


def test_back_keeps_the_readers_place_and_a_phone_shows_each_command(page, rig):
    agent = rig.agent()
    oldest, *_, newest = [exchange.turn for exchange in agent.work(25)]
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(f"{rig.origin}/ui/conversations/{agent.id}")
    row = page.locator(f"#{oldest}")
    expect(row.get_by_text("make part-2")).to_be_visible()
    row.scroll_into_view_if_needed()
    place = row.bounding_box()["y"]
    row.get_by_role("link").click()
    page.wait_for_url(f"**/{oldest}")
    agent.work(3)  # they would push the row off the page
    page.go_back()
    page.wait_for_function(
        f"() => Math.abs(document.getElementById('{oldest}')?.getBoundingClientRect().y - {place}) < 2"
    )

    page.goto(f"{rig.origin}/ui/turns/{newest}")
    page.get_by_role("button", name="Expand all").click()
    page.evaluate("scrollTo(0, 2500)")
    page.keyboard.press("]")
    expect(page.locator("h1")).to_contain_text("Turn 26")
    page.go_back()
    page.wait_for_function("() => Math.abs(scrollY - 2500) < 2 && !document.querySelector('.to .long')")
