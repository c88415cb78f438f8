"""The pin form as the server takes it, which is all that a browser without scripts has."""

import html
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.lab.scripted import calling
from tests.support.pages import get, part, words
from tests.support.rig import build_log, together, user

LIMIT = {"properties": {"amount": {"maximum": 100}}}


def post(rig, path="", **form):
    return rig.http.post(f"/ui/pins{path}", data={"kind": "policy", **form})


def typed(response):
    return html.unescape(re.search(r'name="text"[^>]*>\n(.*?)</textarea>', response.text, re.S)[1])


def pins(rig):
    return rig.api("GET", "/pins")["data"]


def test_a_form_sent_twice_adds_one_pin_or_one_version(serve, database):
    rig = serve(database)

    def twice(path="", **form):
        with ThreadPoolExecutor(2) as pool:
            assert [r.status_code for r in pool.map(lambda _: post(rig, path, **form), range(2))] == [303, 303]

    twice(text="One.", token="a")
    twice(text="Two.", token="b", name="named")
    twice(f"/{pins(rig)[0]['id']}", text="One, changed.", version="1")
    assert [(pin["text"], pin["version"]) for pin in pins(rig)] == [("One, changed.", 2), ("Two.", 1)]


def test_a_change_keeps_what_a_form_cannot_hold_and_does_not_overwrite_anothers_unasked(serve):
    rig = serve()
    exact = {"text": " A\r\nB \u202bא\u202c\n", "expires_at": "2099-01-02T03:04:05Z"}
    pin = rig.api("POST", "/pins", {"kind": "policy", **exact})["id"]
    text = typed(rig.http.get(f"/ui/pins/{pin}"))
    form = {"text": text, "expires_at": "2099-01-02T03:04", "version": "1"}
    assert post(rig, f"/{pin}", **form, placement="tail").status_code == 303
    assert pins(rig)[0].items() >= {**exact, "placement": "tail"}.items()
    late = post(rig, f"/{pin}", text="Mine.", version="1")
    assert late.status_code == 409 and typed(late) == "Mine." and 'id="version" value="2"' in late.text


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"text": "é" * 400_000}, "400,000 characters"),
        ({"expires_at": "2001-01-01T00:00"}, "has passed"),
        ({"expires_at": "soon"}, "The expiry is invalid"),
        ({"guard": "schema", "allow": "{}"}, "no tool"),
        ({"guard": "schema", "tool": "pay", "allow": "{'a': 1}"}, "not valid JSON"),
        ({"guard": "schema", "tool": "pay", "allow": '{"type": "money"}'}, "not a JSON Schema"),
        ({"text": build_log(1, 400)}, "would be refused"),
        ({"tenant": "other"}, "opened under the tenant “other”"),
    ],
)
def test_a_refused_form_names_the_cause_and_comes_back_whole(rig, form, cause):
    form = {"text": "Keep this.", "user": "nobody", **form}
    response = post(rig, **form)
    assert response.is_client_error and cause in words(response.text) and typed(response) == form["text"]
    assert not [pin for pin in pins(rig) if pin["user"] == "nobody"]


def test_a_form_outlasts_its_sign_in_and_stays_with_its_tenant(serve):
    rig = serve()
    own, other = rig.key("shop"), rig.key("other")
    form = {"text": "Keep this.", "tenant": "shop"}
    for given, status in (({}, 401), ({"key": "pf-wrong"}, 401), ({"key": other}, 409)):
        response = post(rig, **form, **given)
        assert (response.status_code, typed(response)) == (status, "Keep this.")
        assert 'name="key"' in response.text and 'name="tenant" value="shop"' in response.text
        assert other not in response.text
    assert "Keep this." not in get(rig, "pins")
    assert post(rig, **form, key=own).status_code == 303 and "Keep this." in get(rig, "pins")
    assert post(rig, "/any/release", tenant="other").status_code == 409


def test_a_guard_leads_to_the_calls_that_it_blocked_until_they_are_erased(serve, database):
    rig = serve(database)
    guard = {"kind": "policy", "text": "Small refunds only.", "guard": {"tool": "refund", "allow": LIMIT}}
    pin, agent = rig.api("POST", "/pins", guard)["id"], rig.agent()
    calls = together(*(calling("refund", amount=amount) for amount in (250, 7, 300)))
    turn = agent.step("ok", calls, calling("shell")).turn
    rig.api("PUT", f"/pins/{pin}", {"guard": {"tool": "refund", "allow": False}})
    for place in (f"pins/{pin}", f"turns/{turn}"):
        assert re.findall(r'"amount": (\d+)', words(part(get(rig, place), "blocked"))) == ["250", "300"]
    rig.api("DELETE", f"/conversations/{agent.id}")
    assert "amount" not in part(get(rig, f"pins/{pin}"), "blocked")


def test_a_typed_or_kept_rule_says_what_it_stops_and_leads_to_those_calls(serve):
    rig = serve()
    kept = rig.api("POST", "/pins", {"kind": "policy", "text": "Never use sudo.", "typed": True})["id"]
    assert "Stops `sudo`." in words(get(rig, "pins")) and "Stops `sudo`." in words(get(rig, f"pins/{kept}"))
    assert rig.api("POST", "/check", {"command": "sudo ls"})["pin"] == kept
    agent = rig.agent()
    agent.messages.append(user("Never push to main."))
    turn = agent.step("ok", calling("shell", command="git push origin main"), calling("shell")).turn
    assert "it runs `git push origin main`" in words(part(get(rig, f"turns/{turn}"), "blocked")).lower()
    assert "Stops pushes to main." in words(get(rig, f"conversations/{agent.id}"))


def test_a_taken_name_is_replaced_only_after_a_question(serve):
    rig = serve()
    kept = {"guard": {"tool": "mail", "allow": False}, "expires_at": "2099-01-02T03:04:05Z"}
    rig.api("POST", "/pins", {"kind": "policy", "text": "Send no mail.", "name": "mail", **kept})
    asked = post(rig, text="Send little mail.", name="mail")
    assert "replaces that pin, which loses its guard and its expiry" in words(asked.text) and "Replace it" in asked.text
    assert typed(asked) == "Send little mail." and pins(rig)[0].items() >= kept.items()
    assert post(rig, text="Send little mail.", name="mail", intent="force").status_code == 303
    assert [(pin["version"], pin["guard"]) for pin in pins(rig)] == [(2, None)]


def test_the_default_sample_calls_a_tool_from_the_log(serve):
    rig = serve()

    def tried(tool):
        page = post(rig, intent="try", tool=tool).text
        return words(part(page, "trial") + part(page, "problem"))

    assert "name the tool for the sample call" in tried("send_*")
    rig.agent().step()
    assert re.match("Blocked: .* Tried with `mail`", tried("ma*"))
    for idle in ("send_*", "send_mail"):
        assert re.match("It would stop nothing.* It offered `mail`, `shell`", tried(idle))


def test_under_observe_the_pages_say_that_nothing_is_applied(serve):
    rig = serve(profile="observe")
    saved = rig.http.get(post(rig, text="Be brief.").headers["location"]).text
    for page in (saved, get(rig, f"pins/{pins(rig)[0]['id']}")):
        assert "Nothing is applied" in page and "next request on" not in page


def test_a_wide_pin_is_measured_beside_the_narrower_pins_that_it_would_join(serve, database):
    rig = serve(database)
    rig.api("POST", "/pins", {"kind": "policy", "text": build_log(1, 190), "user": "ada"})
    text = build_log(2, 120)
    for scope in ({}, {"project": "shop"}):
        warning = words(part(post(rig, text=text, **scope).text, "size"))
        assert "the user “ada”" in warning and "Those requests would be refused" in warning
    assert post(rig, text=text, user="bob").status_code == 303
    assert rig.api("POST", "/pins", {"kind": "policy", "text": text})["warning"]
    assert rig.agent(user="ada").send().response.status_code == 400
    assert rig.agent(user="eve").send().response.status_code == 200


def test_an_action_under_an_expired_sign_in_says_that_it_was_not_done(serve):
    rig = serve()
    pin = rig.api("POST", "/pins", {"kind": "policy", "text": "Be brief."})["id"]
    key = rig.key()
    refused = rig.http.post(f"/ui/pins/{pin}/release", headers={"referer": f"{rig.origin}/ui/pins?found=true"})
    assert refused.status_code == 401 and "that was not done" in refused.text
    assert 'name="back" value="/ui/pins?found=true"' in refused.text
    rig.http.headers["authorization"] = f"Bearer {key}"
    assert len(pins(rig)) == 1
