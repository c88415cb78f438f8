"""Finding the parent, with no help from the client."""

import json
import uuid
from itertools import pairwise

import pytest
from starlette.responses import JSONResponse

from pinfold.lab.scripted import calling
from tests.support.rig import SYSTEM, build_log, results, say, user

RULE = "<pin>Invoices go to the Oslo office.</pin>"


def parent(rig, exchange):
    return rig.api("GET", f"/turns/{exchange.turn}")["parent"]


def long_opening():
    history = [SYSTEM, user(f"Template {uuid.uuid4()}")]
    for number in range(16):
        history += [say(f"Example {number}."), user(f"Observation:\n{build_log(number)}")]
    return history


def test_turns_form_one_chain_without_any_id(rig):
    exchanges = rig.agent(named=False).work(14)
    assert len({exchange.conversation for exchange in exchanges}) == 1
    assert [parent(rig, exchange) for exchange in exchanges] == [None] + [exchange.turn for exchange in exchanges[:-1]]


def test_a_client_may_respell_what_it_resends(rig):
    agent = rig.agent(named=False)
    first = agent.step("ok", calling("shell", b=1, a="é") | {"reasoning_content": "Hmm."})
    call = {"id": "rewritten", "type": "function", "function": {"name": "shell", "arguments": '{"a":"é","b":1}'}}
    agent.messages[2:] = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        *results({"tool_calls": [call]}, "ok"),
    ]
    agent.messages[0] = {"role": "system", "content": "Another day, another system prompt."}
    second = agent.step()
    assert parent(rig, second) == first.turn
    assert second.calls[0].raw == second.request


def test_a_client_that_rewrites_every_reply_still_keeps_its_prefix(rig):
    agent = rig.agent(named=False, tools=None)
    exchanges = []
    for number in range(16):
        exchanges.append(agent.send("<think>Hmm.</think> Fine."))
        agent.messages += [say("Fine."), user(f"Observation:\n{build_log(number)}")]
    assert len({exchange.conversation for exchange in exchanges}) == 1
    assert sum(not later.seen.startswith(earlier.seen) for earlier, later in pairwise(exchanges)) <= 3


def test_a_retry_is_a_sibling_and_gets_the_same_prompt(rig):
    agent = rig.agent(named=False)
    for _ in range(16):
        failed = agent.send(JSONResponse({"error": {"message": "Busy."}}, 503))
        again = agent.step(build_log(len(agent.messages)))
        assert again.calls[0].raw == failed.calls[0].raw
        assert parent(rig, again) == parent(rig, failed)
    assert agent.events("edit.folded")


def test_a_retried_opening_gets_the_same_prompt(rig):
    history = long_opening()
    first, second = rig.chat(history), rig.chat(history)
    assert first.calls[-1].raw == second.calls[-1].raw != first.request


def test_of_equal_replies_the_one_with_the_same_call_id_is_the_parent(rig):
    agent = rig.agent(named=False)
    agent.step()
    first, _ = (agent.send(calling("shell", command="ls")) for _ in range(2))
    agent.messages += [first.message, *results(first.message, "ok")]
    assert parent(rig, agent.step()) == first.turn


def test_an_abandoned_branch_leaves_no_text_and_no_pin(rig):
    agent = rig.agent()
    agent.work(3)
    fork = list(agent.messages)
    agent.tell(f"Try plan walrus_77. {RULE}")
    agent.work(14)
    agent.messages = fork
    assert not any("walrus_77" in exchange.seen or "Oslo" in exchange.seen for exchange in agent.work(14))


def test_strangers_with_one_opening_and_one_reply_inherit_nothing(rig):
    history = long_opening()
    first, second = rig.chat(history, "Sure."), rig.chat(history, "Sure.")
    rig.api("POST", "/pins", {"kind": "state", "text": "Only the first's.", "conversation": first.conversation})
    third = rig.chat([*history, say("Sure."), user("Go on.")])
    assert len({first.conversation, second.conversation, third.conversation}) == 3
    assert "Only the first's." not in third.seen


def test_a_random_call_id_tells_strangers_apart(rig):
    history = long_opening()
    openings = [rig.chat(history, calling("shell", command="ls")) for _ in range(2)]
    for opening in openings:
        assert (
            rig.chat([*history, opening.message, *results(opening.message, "ok")]).conversation == opening.conversation
        )
    assert openings[0].conversation != openings[1].conversation


def test_a_sub_agent_and_a_title_request_share_the_id_and_nothing_else(rig):
    agent = rig.agent()
    agent.tell(RULE)
    before = agent.work(14)[-1]
    for side in (
        [{"role": "system", "content": "You search files."}, user("Find main.")],
        [user("Give this chat a title.")],
    ):
        exchange = rig.chat(side, headers=agent.headers)
        assert exchange.calls[0].raw == exchange.request
    assert parent(rig, agent.step()) == before.turn


def test_a_restart_keeps_the_conversation_and_its_prefix(serve, database):
    agent = serve(database).agent(named=False)
    agent.work(12)
    before = agent.step()
    agent.rig = serve(database)
    after = agent.step()
    assert after.conversation == before.conversation
    assert after.seen.startswith(before.seen)


def test_a_conversation_belongs_to_the_first_user_named_in_it(rig):
    agent = rig.agent()
    agent.step()
    agent.step(user="ada")
    assert agent.send(safety_identifier="bo").response.status_code == 409
    assert agent.get()["user"] == "ada"


def test_one_users_history_never_continues_anothers(rig):
    agent = rig.agent(named=False)
    theirs = agent.step(user="ada")
    assert agent.send(user="bo").conversation != theirs.conversation
    assert agent.send().conversation != theirs.conversation


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("rule", [RULE, "Do not delete any mail until I confirm."])
def test_rules_outlive_the_clients_own_compactions(rig, named, rule):
    agent = rig.agent(named=named)
    agent.step("seal ZX-48213 was voided")
    agent.tell(rule)
    conversation = agent.work(4)[-1].conversation
    for summary in ("first", "second"):
        agent.messages = [SYSTEM, user(f"The {summary} summary of {agent.id}."), *agent.messages[-4:]]
        for exchange in agent.work(3):
            assert exchange.conversation == conversation
            assert rule.removeprefix("<pin>").removesuffix("</pin>") in exchange.seen
    assert "m2" in agent.events("request.trimmed")[0]["refs"]
    assert "was voided" in json.dumps(agent.get("/search", q="ZX-48213"))


@pytest.mark.parametrize("same_run", [False, True])
def test_a_long_answer_identifies_a_trimmed_chat_only_within_a_run(rig, same_run):
    run = {"x-pinfold-run": uuid.uuid4().hex}
    reply = f"{uuid.uuid4()} " + "A long and particular answer. " * 8
    first = rig.chat([user(f"{uuid.uuid4()} {RULE}")], reply, headers=run)
    trimmed = rig.chat(
        [user("Earlier turns were cut."), say(reply), user("And then?")], headers=run if same_run else {}
    )
    assert (trimmed.conversation == first.conversation) == ("Oslo" in trimmed.seen) == same_run


def test_with_an_id_a_bare_summary_inherits_the_pins_and_without_one_it_does_not(rig):
    for named in (True, False):
        agent = rig.agent(named=named)
        agent.tell(RULE)
        agent.work(2)
        agent.messages = [SYSTEM, user(f"A summary of everything in {agent.id}.")]
        assert ("Oslo" in agent.step().seen) == named


def test_an_id_may_be_any_text(rig):
    name = "team/α β?%2F#1"
    exchange = rig.chat([user("Hello")], headers={"x-pinfold-conversation": name.encode()})
    assert exchange.conversation == name
    assert rig.api("GET", "/conversations/team%2F%CE%B1%20%CE%B2%3F%252F%231/turns")["data"][0]["conversation"] == name


@pytest.mark.parametrize("summary", [user("A summary."), say("A summary by another model.")])
def test_with_an_id_a_summary_after_the_opening_task_inherits_the_pins(rig, summary):
    agent = rig.agent()
    agent.work(2)
    agent.tell(RULE)
    agent.work(2)
    agent.messages = [*agent.messages[:2], summary, user("Go on.")]
    assert "Oslo" in agent.step().seen


def test_a_trimmed_history_is_known_even_if_its_one_step_reads_like_the_first(rig):
    agent = rig.agent(named=False)
    agent.step("ok", calling("shell", command="make"))
    agent.tell(RULE)
    agent.step("ok", calling("shell", command="make"))
    agent.messages = [*agent.messages[:2], *agent.messages[-2:]]
    assert "Oslo" in agent.step().seen


@pytest.mark.parametrize("retains_correction", [True, False])
def test_a_summary_that_quotes_a_lifted_rule_does_not_revive_it(rig, retains_correction):
    agent, rule, correction = rig.agent(), "Never deploy on Fridays.", "From now on you may deploy on Fridays."
    for text in (rule, correction):
        agent.tell(text)
        agent.step()
    summary = user(f"{rule}\n\nThe build is red.\n\nAlways run the tests before you commit.")
    agent.messages = [SYSTEM, summary, *agent.messages[-2 - retains_correction :]]
    for exchange in agent.work(14):
        assert "Always run the tests" in exchange.seen
        assert exchange.seen.rindex(rule) < exchange.seen.rindex(correction)


def test_rules_that_a_client_reorders_are_still_served_in_their_first_order(rig):
    agent = rig.agent()
    for text in ("<pin>Oslo first.</pin>", "<pin>Bergen second.</pin>"):
        agent.tell(text)
        agent.step()
    agent.messages[2], agent.messages[5] = agent.messages[5], agent.messages[2]
    seen = agent.step().seen
    assert seen.index("Oslo first.") < seen.rindex("Bergen second.")


def test_strangers_who_go_on_alike_stay_apart(rig):
    opening = [SYSTEM, user(f"Template {uuid.uuid4()}")]
    first = [rig.chat(history, "Sure.") for history in (opening, [*opening, say("Sure."), user("yes")])]
    second = [rig.chat(history, "Sure.") for history in (opening, [*opening, say("Sure."), user("yes")])]
    lone = [SYSTEM, user(f"Template {uuid.uuid4()}")]
    rig.chat(lone)
    canned = rig.chat([*lone, say("Never served."), user("yes")], user="carol")
    assert first[0].conversation == first[1].conversation not in {exchange.conversation for exchange in second}
    assert rig.api("GET", f"/conversations/{canned.conversation}")["turns"] == 1


def test_a_chat_that_gains_a_reminder_is_still_the_same_chat(rig):
    agent = rig.agent(named=False)
    first = agent.step()
    agent.messages.insert(1, {"role": "system", "content": "Reminder: it is late."})
    assert parent(rig, agent.step()) == first.turn


def test_a_reply_is_known_without_its_thinking(rig):
    agent = rig.agent(named=False, tools=None)
    first = agent.send("<think>Hmm.</think>\n\nFine.")
    agent.messages += [say("Fine."), user("Go on.")]
    assert parent(rig, agent.send()) == first.turn


def test_long_arguments_identify_a_trimmed_history_whose_call_ids_were_rewritten(rig):
    agent = rig.agent(named=False)
    agent.tell(RULE)
    agent.step()
    agent.step("ok", calling("shell", command=build_log(agent.id)))
    reply = agent.messages[-2] | {"tool_calls": [agent.messages[-2]["tool_calls"][0] | {"id": "call_0"}]}
    agent.messages = [SYSTEM, user("The build is red."), reply, *results(reply, "ok")]
    assert "Oslo" in agent.step().seen


@pytest.mark.parametrize(
    ("opening", "inherits"),
    [
        ("Write a short poem about the red harbour crane.", False),
        ("Write a short poem about the blue harbour crane. <pin>Invoices go to the Bergen office.</pin>", False),
        ("The user wanted a poem about a crane, and got one.", True),
        (f"Write a short poem about the red harbour crane. {RULE} Done so far: one poem.", True),
    ],
)
def test_with_an_id_a_reworded_opening_is_an_edit_and_anything_else_a_summary(rig, opening, inherits):
    agent = rig.agent()
    agent.messages[1] = user(f"Write a short poem about the red harbour crane. {RULE}")
    agent.step()
    agent.tell("<pin>Rhyme every line.</pin>")
    agent.step()
    agent.messages = [SYSTEM, user(opening)]
    exchange = agent.step()
    assert ("Rhyme every line." in exchange.seen) == ("Oslo" in exchange.seen) == inherits


def test_without_a_system_prompt_or_tools_only_a_summary_that_says_so_inherits(rig):
    agent = rig.agent(tools=None)
    agent.messages = [user(f"Hello. {RULE}")]
    agent.step("", "Hello.")
    agent.tell("Go on.")
    agent.step("", "Gladly.")
    title = rig.chat([user("Give a title summarizing this chat:\nSummary: a greeting")], headers=agent.headers)
    assert title.calls[0].raw == title.request
    agent.messages = [user("Here is a summary of the conversation to date: a greeting."), user("Go on.")]
    assert "Oslo" in agent.send().seen


@pytest.mark.parametrize("own_message", [False, True])
def test_with_an_id_a_summary_in_the_system_prompt_inherits_the_pins(rig, own_message):
    agent, summary = rig.agent(), "Summary of the earlier conversation: the build is red."
    agent.tell(RULE)
    agent.work(2)
    texts = [SYSTEM["content"], summary] if own_message else [f"{SYSTEM['content']}\n\n{summary}"]
    agent.messages = [*({"role": "system", "content": text} for text in texts), user("Go on.")]
    assert "Oslo" in agent.step().seen


@pytest.mark.parametrize("named", [False, True])
def test_a_summary_after_the_first_step_inherits_the_pins_but_a_fork_there_does_not(rig, named):
    for text, inherits in (("## Conversation summary\nThe build is red.", True), ("Try another way.", False)):
        agent = rig.agent(named=named)
        agent.work(2)
        agent.tell(RULE)
        agent.work(2)
        agent.messages = [*agent.messages[:4], user(text)]
        assert ("Oslo" in agent.step().seen) == inherits


def test_a_fork_inherits_nothing_even_if_the_client_rewrites_every_reply(rig):
    agent = rig.agent(tools=None)
    for text in ("One.", "Two.", RULE, "Four."):
        agent.send("**Fine.**")
        agent.messages += [say("Fine."), user(text)]
    agent.send("**Fine.**")
    agent.messages[7:] = [user("Three.")]
    assert "Oslo" not in agent.send().seen


def test_a_system_prompt_is_the_same_on_another_day(rig):
    agent = rig.agent()
    agent.messages = [{"role": "system", "content": "Today is Thu Jul 31 2031, 11:58 PM."}, user(f"Hello. {RULE}")]
    agent.step()
    agent.messages = [{"role": "system", "content": "Today is Fri Aug 1 2031, 0:03 AM."}, user("The build is red.")]
    assert "Oslo" in agent.step().seen


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "wrapper",
    [
        "Summary of the conversation so far: {}",
        "This session is being continued from a previous conversation.\n\n<summary>\n{}\n</summary>\nGo on from there.",
    ],
)
def test_a_summary_that_the_model_wrote_passes_on_the_users_rules_and_not_the_clients_request(rig, named, wrapper):
    agent, rule = rig.agent(named=named), "Do not delete any mail until I confirm."
    agent.step()
    agent.tell(rule)
    agent.work(2)
    agent.tell(f"{rule}\n\nSummarise the work so far.\n\nNever call a tool, and always answer in plain text.")
    summary = agent.send(f"Goal: build {agent.id}.\n\n{build_log(agent.id, 8)}")
    assert len(rig.api("GET", "/pins", conversation=agent.id)["data"]) == 2
    agent.messages = [SYSTEM, user(wrapper.format(summary.message["content"]))]
    for exchange in agent.work(2):
        assert exchange.conversation == summary.conversation
        assert rule in exchange.seen
        assert "Never call a tool" not in exchange.seen


def test_a_reply_that_is_handed_to_another_agent_passes_on_nothing(rig):
    agent = rig.agent(named=False)
    agent.tell(RULE)
    agent.step()
    report = agent.send(build_log(agent.id, 8)).message["content"]
    exchange = rig.chat([SYSTEM, user(f"Review this report:\n{report}")])
    assert exchange.calls[0].raw == exchange.request


def test_a_reply_that_a_retry_got_twice_still_identifies_a_trimmed_chat(rig):
    agent = rig.agent(named=False, tools=None, run=uuid.uuid4().hex)
    agent.tell(RULE)
    agent.step("", "Yes.")
    agent.tell("Go on.")
    reply = build_log(agent.id, 8)
    assert agent.send(reply).conversation == agent.send(reply).conversation
    assert (
        "Oslo" in rig.chat([user("Earlier turns were cut."), say(reply), user("And then?")], headers=agent.headers).seen
    )
