"""The console for pins, in real Chromium."""

import pytest
from playwright.sync_api import expect

from pinfold.lab.scripted import calling
from tests.support.rig import build_log, user

pytestmark = pytest.mark.browser


def pins(rig):
    return rig.api("GET", "/pins")["data"]


def press(page, name):
    page.get_by_role("button", name=name).click()


def test_a_double_click_adds_one_pin_and_release_says_whom_it_affects(page, serve):
    rig, questions = serve(), []
    page.on("dialog", lambda dialog: questions.append(dialog.message))
    rig.api("POST", "/pins", {"kind": "policy", "text": "Be brief."})
    agent = rig.agent()
    agent.step()
    page.goto(f"{rig.origin}/ui/conversations/{agent.id}")
    page.get_by_text("Add a pin to this conversation").click()
    page.get_by_label("Text to keep").fill("Première ligne.\n第二行。")
    page.get_by_role("button", name="Add pin").dblclick()
    expect(page.locator("#pins")).to_contain_text("no turn has had it yet")
    assert agent.step().seen.count("Première ligne.\n第二行。") == 1
    for name, ended in (("Release", 1), ("Release for everyone", 2)):
        page.get_by_role("button", name=name, exact=True).click()
        expect(page.locator("#pins .tag.ended")).to_have_count(ended)
    assert f"only the conversation “{agent.id}”" in questions[0] and "EVERY conversation" in questions[1]
    assert "Première" not in agent.step().seen
    page.goto(f"{rig.origin}/ui/pins")
    page.get_by_role("link", name="Ended").click()
    expect(page.locator(".pin-row")).to_have_count(2)


def test_the_keyboard_alone_makes_a_guard_tries_it_and_changes_it(page, serve):
    rig = serve()
    page.goto(f"{rig.origin}/ui/pins")

    def tab_to(target):
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"Tab never reaches {target}")

    def enter(label, text):
        tab_to(page.get_by_label(label))
        page.keyboard.press("Control+A")
        page.keyboard.insert_text(text)

    def activate(target):
        tab_to(target)
        page.keyboard.press("Enter")

    enter("Text to keep", "Small refunds only.")
    activate(page.get_by_text("Name, expiry and placement"))
    page.get_by_label("Expires").fill("2099-01-02T03:04")  # the order of its keys depends on the locale
    tab_to(page.get_by_label("Placement"))
    page.keyboard.press("ArrowDown")
    activate(page.get_by_text("Guard a command"))
    enter("Tool, or a pattern", "refund")
    tab_to(page.get_by_label("Forbid this tool"))
    page.keyboard.press("ArrowDown")
    enter("JSON Schema", '{"properties": {"amount": {"maximum": 100}}}')
    enter("Sample arguments", '{"amount": 250}')
    activate(page.get_by_role("button", name="Try the call"))
    expect(page.locator("#trial")).to_contain_text("Blocked: at $.amount, 250 is greater")
    assert not pins(rig)
    activate(page.get_by_role("button", name="Add pin"))
    expect(page.locator(".pin-row")).to_contain_text("until 2099-01-02 03:04")
    assert pins(rig)[0]["placement"] == "tail"

    rig.agent().step("ok", calling("refund", amount=999), calling("shell"))
    activate(page.get_by_role("link", name="guards refund"))
    expect(page.locator("#blocked")).to_contain_text('{"amount": 999}')
    enter("Text to keep", "No refunds.")
    tab_to(page.get_by_label("Allow what fits"))
    page.keyboard.press("ArrowUp")
    activate(page.get_by_role("button", name="Save a new version"))
    expect(page.locator("#versions .pin-text")).to_have_text(["No refunds.", "Small refunds only."])
    assert pins(rig)[0]["guard"] == {"tool": "refund", "allow": False}


def test_the_form_keeps_a_guards_command_and_action_and_a_typed_rule_says_what_it_stops(page, serve):
    rig = serve()
    guard = {"command": "git push", "action": "confirm"}
    made = rig.api("POST", "/pins", {"kind": "policy", "text": "Ask first.", "guard": guard})
    page.goto(f"{rig.origin}/ui/pins/{made['id']}")
    page.get_by_label("Sample arguments").fill("cd api && git push")
    press(page, "Try the call")
    expect(page.locator("#trial")).to_contain_text("Held for the user's yes: it runs `git push`")
    page.get_by_label("Text to keep").fill("Ask before pushing.")
    press(page, "Save a new version")
    expect(page.locator("#versions")).to_contain_text("Ask before pushing.")
    assert pins(rig)[0]["guard"] == guard
    page.get_by_label("Files that may not change").fill("exports/**")
    press(page, "Save a new version")
    expect(page.locator("#problem")).to_contain_text("has a command and a path")
    page.get_by_label("Command", exact=True).fill("")
    press(page, "Save a new version")
    expect(page.locator("#versions")).to_contain_text("asks the user about changes to exports/**")

    rig.chat([user("Never push to main."), user("Always answer in French.")])
    page.goto(f"{rig.origin}/ui/pins?found=1")
    expect(page.locator(".reading")).to_have_text(
        ["Stops pushes to main.", "Only shown to the model. It stops no call."]
    )


def test_a_large_pin_is_saved_only_after_its_warning(page, serve):
    rig = serve()
    page.goto(f"{rig.origin}/ui/pins")
    page.get_by_label("Text to keep").fill("Be brief.")
    expect(page.locator("#size")).to_contain_text("of a window of 4,096")
    page.get_by_label("Text to keep").fill(build_log(1, 400))
    expect(page.locator("#size")).to_contain_text("would be refused")
    press(page, "Add pin")
    expect(page.get_by_role("button", name="Save anyway")).to_be_visible()
    assert not pins(rig)
    press(page, "Save anyway")
    expect(page.locator(".pin-row")).to_have_count(1)


def test_nothing_typed_is_lost(page, serve):
    rig = serve()
    page.context.set_extra_http_headers({})
    own, other = rig.key("shop"), rig.key("other")
    text, problem = page.get_by_label("Text to keep"), page.get_by_role("alert")

    def sign_in(key):
        page.request.post(f"{rig.origin}/ui/sign-in", form={"key": key})

    sign_in(own)
    page.goto(f"{rig.origin}/ui/pins")
    page.get_by_label("Only for user").fill("someone")
    for typed, cause in (
        ("  ", "a pin needs some text"),
        ("long line\n" * 3 + "x" * 110_000, "a pin may have 100,000"),
    ):
        text.fill(typed)
        press(page, "Add pin")
        expect(problem).to_contain_text(cause)
        assert text.input_value() == typed
    text.fill("Keep this.")
    page.reload()
    sign_in(other)
    press(page, "Add pin")
    expect(problem).to_contain_text("opened under the tenant “shop”")
    page.context.clear_cookies()
    page.get_by_label("Admin key").fill("pf-wrong")
    press(page, "Add pin")
    expect(problem).to_contain_text("unknown or revoked")
    page.get_by_label("Admin key").fill(own)
    press(page, "Add pin")
    expect(page.locator(".pin-row")).to_contain_text("Keep this.")
    expect(page.locator(".pin-row")).to_contain_text("for someone")
    expect(page.get_by_text("Saved:")).to_be_visible()
    expect(text).to_be_empty()


def test_discard_loads_the_newest_version_and_a_slow_save_keeps_later_typing(page, rig):
    pin = rig.agent().pin("First.")
    page.goto(f"{rig.origin}/ui/pins/{pin}")
    text, problem = page.get_by_label("Text to keep"), page.get_by_role("alert")
    rig.api("PUT", f"/pins/{pin}", {"text": "A colleague's."})
    text.fill("Mine.")
    press(page, "Save a new version")
    expect(problem).to_contain_text("Version 2 was saved")
    press(page, "Discard")
    expect(text).to_have_value("A colleague's.")
    page.wait_for_load_state()

    waiting = []
    page.route(lambda url: url.endswith(pin), lambda route: (
        waiting.append(route) if "intent=save" in (route.request.post_data or "") and not waiting else route.continue_()
    ))  # fmt: skip
    text.fill("Saved.")
    press(page, "Save a new version")
    expect(page.get_by_role("button", name="Saving…")).to_be_visible()
    text.fill("Saved, and more.")
    waiting[0].continue_()
    expect(problem).to_contain_text("What you typed since is not saved yet")
    expect(text).to_have_value("Saved, and more.")
    press(page, "Save a new version")
    expect(page.locator("#versions .pin-text")).to_have_text(["Saved, and more.", "Saved.", "A colleague's.", "First."])
