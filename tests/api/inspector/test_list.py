"""The list of conversations and the overview, without a browser."""

import html
import re
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import select, update
from starlette.responses import JSONResponse

from pinfold.api.inspector.routes import conversation_list
from pinfold.api.inspector.routes import conversation_list as upkeep
from pinfold.lab.scripted import MODEL, calling
from pinfold.store.tables import listings, turns
from tests.support.pages import get, part, words
from tests.support.rig import SYSTEM, say, user

PRICES = {MODEL: {"input": 3, "cached": 0.3, "cache_write": 3.75, "output": 15}}


def asking(rig, text, **headers):
    agent = rig.agent(**headers)
    agent.messages = [SYSTEM, user(text)]
    return agent


def titles(page):
    return [words(title) for title in re.findall(r'<a class="cover.*?</a>', part(page, "conversations"), re.S)]


def listed(rig, **query):
    return titles(get(rig, "", **query))


def test_the_list_leads_with_the_request_marks_trouble_and_filters(serve, database):
    rig = serve(database)
    calm = asking(rig, "<system-reminder>From the harness.</system-reminder>\n<task>Tidy up.</task>", user="ada")
    calm.headers["user-agent"] = "claude-cli/2.1.0 (external, cli)"
    calm.step("Größe: 東京の天気 \x1b[31mkestrel\x1b[0m")
    calm.step("ok", "The answer is marmalade.")
    asking(rig, "Fail.").send(JSONResponse({"error": {"message": "no"}}, 500))
    guarded = asking(rig, "Mail them.")
    guarded.pin("Send no mail.", guard={"tool": "mail", "allow": False})
    guarded.step("ok", calling("mail"), calling("shell"))
    dropping = asking(rig, "Never delete the exports.")
    dropping.step()
    assert listed(rig, trouble="rule") == []
    dropping.messages = [{"role": "system", "content": "You are new."}, user("Go on.")]
    dropping.step()

    assert listed(rig) == ["Never delete the exports.", "Mail them.", "Fail.", "Tidy up."]
    assert re.findall(r'class="tag \w+">([^<]*)', get(rig, "")) == ["rule dropped", "call blocked", "1 failure"]
    assert listed(rig, trouble="any") == listed(rig)[:3]
    assert [listed(rig, trouble=kind) for kind in ("rule", "blocked", "failed")] == [[t] for t in listed(rig)[:3]]
    for query in ({"user": "ada"}, {"client": "claude-code"}, {"find": "ada"}):
        assert listed(rig, **query) == ["Tidy up."], query
    for found in ("KESTREL tidy", "kestr", "größe", "天気", "marmalade"):
        assert listed(rig, find=found) == ["Tidy up."], found
    assert listed(rig, find="kestrel mail") == listed(rig, find="estrel") == listed(rig, model="other") == []
    assert len(listed(rig, model=MODEL)) == 4

    two_days = 2 * 86_400 * 10**6
    aging = update(turns).where(turns.c.status == "failed").values(created_at=turns.c.created_at - two_days)
    rig.write(lambda connection: connection.execute(aging))
    assert "Fail." not in listed(rig, last="day") and "Fail." in listed(rig, last="week")
    assert listed(rig, until=f"{datetime.now(UTC) - timedelta(days=1):%Y-%m-%dT%H:%M}") == ["Fail."]


def test_the_request_is_found_past_a_greeting_a_command_and_a_harnesss_template(serve):
    rig = serve()
    rig.chat([user("/model"), user("hi"), user("Why is the build red?")])
    rig.chat([user("I uploaded a repository.\n<issue_description>Totals are off.</issue_description>\nFix it.")])
    rig.chat([user("```\nSegmentation fault\n```")])
    assert listed(rig) == ["``` Segmentation fault ```", "Totals are off.", "hi · Why is the build red?"]


def test_a_search_sees_new_turns_but_no_erased_text_and_no_other_tenants(serve, database):
    rig = serve(database)
    agent = asking(rig, "Look for the kestrel.")
    agent.step("a pelican")
    assert listed(rig, find="kestrel") and not listed(rig, find="pelican")
    agent.step()
    assert listed(rig, find="pelican")
    rig.http.headers["authorization"] = f"Bearer {rig.key('other')}"
    assert not listed(rig, find="pelican") and MODEL not in get(rig, "", trouble="any")
    rig.http.headers["authorization"] = f"Bearer {rig.key()}"
    rig.api("DELETE", f"/conversations/{agent.id}")
    assert not listed(rig, find="kestrel") and "kestrel" not in get(rig, "") + get(rig, "overview")
    assert not rig.read(lambda connection: connection.execute(select(listings)).all())


def test_a_search_says_when_it_is_not_complete_and_pages_keep_their_filter(serve, monkeypatch):
    rig = serve()
    for number in range(3):
        asking(rig, f"Errand {number}.").step()
    asking(rig, "Something else.").step()
    monkeypatch.setattr(upkeep, "_PATIENCE", 0)
    monkeypatch.setattr(conversation_list, "_PAGE", 2)
    assert "3 older conversations still to be read" in get(rig, "", find="errand")
    monkeypatch.setattr(upkeep, "_PATIENCE", 60)
    first = get(rig, "", find="errand")
    second = rig.http.get(html.unescape(re.search(r'href="([^"]+)">Older', first)[1])).text
    assert titles(first) + titles(second) == ["Errand 2.", "Errand 1.", "Errand 0."] and not part(first, "unread")


def test_money_is_shown_only_with_a_price_and_a_loss_as_a_loss(serve, tmp_path):
    for prices in (PRICES, {}):
        rig = serve(f"sqlite:///{tmp_path / str(len(prices))}.db", prices=prices)
        assert "No turns in this time" in get(rig, "overview")
        agent = rig.agent()
        agent.pin("A pin makes a short prompt dearer.", guard={"tool": "mail", "allow": False})
        agent.step("ok", calling("mail"), calling("shell"))
        total = rig.api("GET", "/report")["total"]
        for place in ("", "overview", "overview?last=day", f"conversations/{agent.id}"):
            shown = words(get(rig, place))
            assert "saved" not in shown.lower()
            if prices:
                assert (
                    f"{total['cost']:.4f}" in shown
                    and f"{total['cost'] / total['cost_unedited'] - 1:.0%} more" in shown
                )
            else:
                assert not re.search(r"Unedited|Against unedited|\b0\.00", shown)
        link = re.search(r'href="([^"]+)"', part(get(rig, "overview"), "blocked"))[1]
        assert len(titles(rig.http.get(html.unescape(link)).text)) == 1


def test_the_list_goes_by_last_activity_and_filters_by_project_and_today(serve, database, monkeypatch):
    rig = serve(database)
    first, *_ = agents = [asking(rig, f"Errand {n}.", project=project) for n, project in enumerate("aab")]
    for agent in (*agents, first):
        agent.step()
    assert listed(rig) == ["Errand 0.", "Errand 2.", "Errand 1."]
    assert listed(rig, project="a") == ["Errand 0.", "Errand 1."] and '<option value="b"' in get(rig, "")
    with monkeypatch.context() as patch:
        patch.setattr(conversation_list, "_PAGE", 2)
        older = html.unescape(re.search(r'href="([^"]+)">Older', get(rig, ""))[1])
        assert titles(rig.http.get(older).text) == ["Errand 1."]

    midnight = int(datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0).timestamp()) * 10**6
    late = update(turns).where(turns.c.id == agents[1].step().turn).values(created_at=midnight - 1)
    rig.write(lambda connection: connection.execute(late))
    assert "Turns4" in words(get(rig, "overview", last="today")) and "Turns5" in words(get(rig, "overview"))
    rig.write(lambda connection: connection.execute(update(turns).values(created_at=midnight - 1)))
    agents[2].step()
    assert listed(rig, last="today") == ["Errand 2."] and len(listed(rig, last="day")) == 3


def test_a_row_is_titled_by_whatever_its_user_said(serve):
    rig, said = serve(), ['{"order": 7}', "<tool_response>42</tool_response>", "pinfold rules"]
    for text in said:
        rig.chat([user(text)])
    late = rig.agent()
    late.messages = [SYSTEM, user(" ")]
    late.work(6)
    late.tell("Now stop and report.")
    late.step()
    assert listed(rig) == ["Now stop and report.", *said[::-1]]


@pytest.mark.parametrize("move", ["rewind", "edit"])
def test_a_rule_lost_on_another_branch_marks_the_row_as_its_page_does(rig, move):
    agent = asking(rig, f"Tidy up, by {move}.", user=move)
    agent.step()
    before = list(agent.messages)
    agent.tell("Never delete the exports.")
    agent.work(2)
    assert listed(rig, user=move, trouble="any") == []
    agent.messages = [*before, user("Delete what you like.")] if move == "edit" else before
    agent.step()
    assert "Yes." in words(part(get(rig, f"conversations/{agent.id}"), "verdict"))
    assert listed(rig, user=move, trouble="rule") == listed(rig, user=move, trouble="any") == [f"Tidy up, by {move}."]
    assert "rule dropped" in get(rig, "", user=move)


def test_a_search_ignores_accents_finds_errors_and_leads_to_its_passages(serve):
    rig = serve()
    agent = asking(rig, "Look at the log.")
    agent.step(
        f"start\n{'filler ' * 300}the Café in Łódź has a \x1b[1mleaking\x1b[0m roof {'filler ' * 300}\nοδός cote"
    )
    agent.send(JSONResponse({"error": {"message": "Your quota is exhausted."}}, 400))

    def traced(query):
        link = re.search(r'href="([^"]+)">Trace these words', get(rig, "", find=query))[1]
        page = rig.http.get(html.unescape(link)).text
        assert "No prompt had this text" not in page
        return page

    for query in ("roof cafe", "lodz leak", "CAFÉ"):
        assert "in every prompt since turn 2" in words(page := traced(query)) and "Café in Łódź" in words(page)
    assert "οδός cote" in words(part(traced("οδος côté"), "passages"))
    assert re.search(r"Look at the log\..* also found οδός cote", words(part(traced("look cote"), "passages")))
    assert "How turn 2 ended" in words(traced("exhausted quota"))


def test_a_turns_row_shows_its_command_ahead_of_the_talk(rig):
    agent = rig.agent()
    reply = {**calling("shell", description="why " * 50, command="make -j4 test"), "content": "Let me see. " * 30}
    turn = agent.step("ok", reply).turn
    assert "shell · make -j4 test — Let me see." in words(part(get(rig, f"conversations/{agent.id}"), turn))


def test_the_overview_leads_with_what_switching_on_would_do_to_the_observed_turns_alone(serve):
    rig = serve(prices=PRICES, allowed_profiles=["default", "observe"])
    agent = rig.agent(profile="observe")
    agent.pin("Send no mail. " * 20, guard={"tool": "mail", "allow": False})
    agent.step("ok", calling("mail"))
    total = rig.api("GET", "/report")["total"]
    more = f"{total['cost_planned'] / total['cost'] - 1:.0%} more"
    for place in ("overview", f"conversations/{agent.id}"):
        assert f"If switched on{more}" in words(page := get(rig, place)) and "With pinfold" not in page
    rig.agent().work(4)
    page = get(rig, "overview")
    assert f"Cost: {more}." in words(part(page, "observed")) and "stopped 1 call" in words(part(page, "observed"))
    assert page.index('id="observed"') < page.index('id="bill"') and "With pinfold on" in page


@pytest.mark.parametrize(("details", "shown"), [(None, "Unknown"), ({"cached_tokens": 0}, "0%")])
def test_cache_hits_are_unknown_unless_the_backend_reports_them(rig, details, shown):
    usage = {"prompt_tokens": 90, "completion_tokens": 2, "prompt_tokens_details": details}
    choice = {"index": 0, "message": say("Done."), "finish_reason": "stop"}
    agent = rig.agent()
    agent.send(JSONResponse({"choices": [choice], "usage": usage}))
    assert f"Cache hits{shown}" in words(get(rig, f"conversations/{agent.id}"))
