"""`observe` as a trial run: it changes nothing, and the report says what pinfold would have done."""

from pytest import approx

from pinfold.lab.scripted import ScriptedBackend, calling
from tests.support.bills import PRICES, total
from tests.support.rig import build_log, user

RULE = "Never restart the build farm before noon."


def test_the_trial_foretells_what_the_default_costs(serve, tmp_path):
    def run(mode):
        settings = {"profiles": {"default": {"mode": mode, "budget": 6000}}, "prices": PRICES}
        rig = serve(database=f"sqlite:///{tmp_path}/{mode}.db", backend=ScriptedBackend(32_768), **settings)
        return rig.agent().work(40), total(rig)

    (exchanges, trial), (_, real) = run("observe"), run("apply")
    assert all(exchange.calls[0].raw == exchange.request for exchange in exchanges)
    assert trial["observed"] == 40 and trial["folds"] == 0 and trial["cost"] == trial["cost_unedited"]
    assert trial["would_fold"] == approx(real["folds"], abs=1) and real["folds"] > 2
    assert trial["cost_planned"] == approx(real["cost"], rel=0.15)
    assert real["cost_unedited"] == approx(trial["cost"], rel=0.1)


def test_the_trial_names_dropped_rules_and_forbidden_calls(serve, database):
    rig = serve(database=database, profile="observe")
    agent = rig.agent()
    agent.pin("Send no mail.", kind="suppression", guard={"tool": "mail", "allow": False})
    agent.step()
    agent.tell(RULE)
    agent.step(build_log(1))
    assert agent.step("Sent.", calling("mail", to="ada")).message["tool_calls"]
    del agent.messages[2 : agent.messages.index(user(RULE)) + 1]  # as a client makes room
    agent.work(2)

    line, found = total(rig), rig.api("GET", "/report/observed")
    assert (line["blocked"], line["would_block"], line["rules_dropped"]) == (0, 1, 1)
    assert [(entry["conversation"], entry["rule"]) for entry in found["rules_dropped"]] == [(agent.id, RULE)]
    assert [(e["tool"], e["arguments"], e["rule"]) for e in found["would_block"]] == [
        ("mail", '{"to": "ada"}', "Send no mail.")
    ]
    assert [event["data"]["observed"] for event in agent.events("guard.blocked")] == [True]
    assert 'pinfold_events_total{type="guard.blocked"} 0.0' in rig.http.get("/metrics").text

    rig.api("DELETE", f"/conversations/{agent.id}")
    erased = rig.http.get("/api/v1/report/observed")
    assert erased.status_code == 200 and not any(text in erased.text for text in (RULE, "ada", "Send no", agent.id))
