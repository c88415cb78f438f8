"""Text crosses into another history only on proof, and what a client took back or keeps secret stays out."""

import json
import uuid

import pytest
from starlette.responses import JSONResponse

from pinfold.core.user_text import SUMMARIES
from pinfold.lab.scripted import MODEL, calling
from tests.support.audit import assert_clean
from tests.support.hidden import result_of
from tests.support.rig import SYSTEM, TOOLS, Exchange, build_log, say, user

PRIVATE = "Never phone me at work, my boss does not know about the clinic."
SECRET = "sk_48213otter"
PASTED = f"Observation:\n{build_log(1, 400)}"
"""More than the window holds, so that the model gets the tools to search with."""


@pytest.fixture
def rig(serve, database):
    return serve(database)


def shop():
    return SYSTEM | {"content": f"You are the support bot of shop {uuid.uuid4().hex}."}


def play(rig, system, *said, **options):
    """Sends each of the user's texts in turn, with the reply that follows it. Returns the last exchange."""
    history = [system]
    for request, reply in zip(said[::2], said[1::2], strict=True):
        exchange = rig.chat([*history, user(request)], reply, **options)
        history += [user(request), say(reply)]
    return exchange


def answer(seed=None):
    return build_log(seed or uuid.uuid4().hex, 8)


@pytest.mark.parametrize("greets", [False, True])
@pytest.mark.parametrize("question", ["What is your returns policy?", "Can I send things back?"])
def test_answers_that_an_application_cached_join_no_strangers(rig, greets, question):
    system, hours, returns, hello = shop(), answer(), answer(), f"Hello {uuid.uuid4().hex}."
    said = [hello, "Hi.", PRIVATE, "Understood.", "When are you open?", hours, "What is your returns policy?", returns]
    play(rig, system, *said)
    start = [system, user(hello), say("Hi.")] if greets else [system]
    history = [*start, user("When are you open?"), say(hours), user(question), say(returns), user(PASTED)]
    exchange = rig.chat(history, calling("searchContext", query="phone boss"), "Bye.", tools=TOOLS)
    assert len(exchange.calls) == 2 and "clinic" not in exchange.seen


def test_a_stranger_who_differs_in_one_message_gets_nothing_of_it(rig):
    system, returns, hello = shop(), answer(), f"Hello {uuid.uuid4().hex}."
    play(rig, system, hello, "Hi.", "I live at Heron Lane. What is your returns policy?", returns)
    history = [system, user(hello), say("Hi."), user("Returns?"), say(returns), user(PASTED)]
    calls = calling("searchContext", query="live"), calling("readChunk", ref="m0-m9")
    exchange = rig.chat(history, *calls, "Bye.", tools=TOOLS)
    assert len(exchange.calls) == 3 and "Heron" not in exchange.seen


@pytest.mark.parametrize("opening", ["Summary: my parcel is late.", "Summary: {}"])
@pytest.mark.parametrize("greets", [False, True])
def test_a_message_that_calls_itself_a_summary_is_no_proof(rig, opening, greets):
    system, returns, hello = shop(), answer(), f"Hello {uuid.uuid4().hex}."
    play(rig, system, hello, "Hi.", PRIVATE, "Understood.", "Can you summarise your returns policy?", returns)
    start = [system, user(hello), say("Hi.")] if greets else [system]
    exchange = rig.chat([*start, user(opening.format(returns))])
    assert exchange.calls[0].raw == exchange.request


@pytest.mark.parametrize("same_run", [False, True])
def test_a_request_to_summarise_a_similar_chat_joins_it_only_within_a_run(rig, same_run):
    question, reply = f"When is branch {uuid.uuid4().hex} open?", "We are open from nine to five on Saturdays."
    run = {"x-pinfold-run": uuid.uuid4().hex}
    play(rig, shop(), question, reply, PRIVATE, "Understood.", headers=run)
    request = user(f"Summarize this support chat.\n\nUser: {question}\nAssistant: {reply}")
    assert ("clinic" in rig.chat([request], headers=run if same_run else {}).seen) == same_run


def test_a_likeness_carries_an_admins_guard_for_as_long_as_a_chat_slides_on(rig):
    system, reply = shop(), answer()
    first = rig.chat([system, user(PRIVATE)], reply, tools=TOOLS)
    pin = {"kind": "policy", "text": "No mail to Ada.", "guard": {"tool": "mail", "allow": False}}
    rig.api("POST", "/pins", pin | {"conversation": first.conversation})
    for number in range(3):
        history, reply = [system, user(f"Go on, {number}."), say(reply), user("Mail it.")], answer()
        exchange = rig.chat(history, calling("mail"), reply, tools=TOOLS)
        assert exchange.message["content"] == reply
        assert "clinic" not in exchange.seen and "Ada" not in exchange.seen


@pytest.mark.parametrize("rest", [[], [say("Gladly."), user("Thanks.")]])
def test_a_few_common_words_do_not_reach_a_past_that_was_summarised_in_the_system_prompt(rig, rest):
    system, summary = shop(), answer()
    play(rig, system, PRIVATE, "Understood.", "Summarise our chat so far.", summary)
    compacted = system | {"content": f"{system['content']}\n\nSummary of the earlier conversation: {summary}"}
    assert "clinic" in rig.chat([compacted, user("Go on.")], "Gladly.").seen
    assert "clinic" not in rig.chat([system, user("Go on."), *rest], "No.").seen
    assert "clinic" in rig.chat([compacted, user("Go on."), *rest]).seen


def test_a_request_that_names_no_user_does_not_continue_a_named_users_conversation(rig):
    agent = rig.agent()
    agent.tell(PRIVATE)
    agent.step(user="ada")
    agent.messages = [SYSTEM, user("Hello.")]
    refused = agent.send()
    assert (refused.response.status_code, refused.calls) == (409, [])
    assert "X-Pinfold-User" in refused.error["message"]


def looked_up(agent):
    """All that the model can find of the secret."""
    agent.step(PASTED)
    calls = calling("searchContext", query="STRIPE_KEY"), calling("readChunk", ref="m5-m9")
    exchange = agent.send(*calls, "Done.")
    assert len(exchange.calls) == 3
    return "".join(call.text for call in exchange.calls)


def redact(messages):
    return json.loads(json.dumps(messages).replace(SECRET, "[redacted]"))


CHANGES = {
    "redacted": redact,
    "redacted and trimmed": lambda messages: redact([SYSTEM, user("Summary: the build is red."), *messages[6:]]),
    "deleted": lambda messages: [*messages[:6], *messages[9:]],
}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_what_a_client_took_back_is_not_found_again(rig, named, change):
    agent = rig.agent(named=named)
    agent.step(PASTED)
    agent.step()
    agent.tell(f"Is STRIPE_KEY={SECRET} the one that the test shop rejects?")
    agent.step(f"STRIPE_KEY={SECRET}\nDEBUG=1", calling("shell", command=f"login {SECRET}"))
    search = calling("searchContext", query="STRIPE_KEY")
    assert SECRET in result_of(agent.step("ok", search, calling("shell")), search)
    before = agent.step()
    agent.messages = CHANGES[change](agent.messages)
    assert SECRET not in looked_up(agent)
    assert agent.work(14)[-1].conversation == before.conversation
    agent.tell("What was the STRIPE_KEY?")
    assert SECRET not in looked_up(agent)
    assert rig.sent(before.turn) == before.calls[-1].raw
    assert_clean(rig, agent.id)


def test_a_first_message_that_was_rewritten_from_scratch_is_not_found_again(rig):
    agent = rig.agent()
    agent.messages[1] = user(f"Why is STRIPE_KEY={SECRET} rejected?")
    agent.step(f"STRIPE_KEY={SECRET} has expired")
    agent.work(2)
    agent.messages[1:] = [user("Payments fail. Have a look.")]
    assert SECRET not in looked_up(agent)


@pytest.mark.parametrize("cleared", [False, True])
def test_what_a_client_only_made_room_of_is_still_found(rig, cleared):
    agent = rig.agent()
    agent.step(f"STRIPE_KEY={SECRET}")
    agent.work(3)
    if cleared:
        agent.messages[3]["content"] = "[Old tool result content cleared]"
    else:
        del agent.messages[2:6]
    assert SECRET in looked_up(agent)


@pytest.mark.parametrize("change", ["redacted", "redacted and trimmed"])
def test_a_rule_that_was_redacted_is_sent_in_its_new_wording_only(rig, change):
    agent = rig.agent()
    agent.work(2)
    agent.tell(f"Never use the key {SECRET} in production.")
    agent.work(2)
    agent.messages = CHANGES[change](agent.messages)
    seen = agent.work(14)[-1].seen
    assert "Never use the key [redacted] in production." in seen and SECRET not in seen


def stored(rig, exchange):
    return "".join(rig.http.get(f"/api/v1/turns/{exchange.turn}/{part}").text for part in ("received", "sent", "reply"))


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"data_sources": [{"parameters": {"index_name": "hr", "authentication": {"type": "api_key", "key": SECRET}}}]},
        {"api_key": SECRET},
        {"api_key": SECRET * 20},
        {"extra_headers": {"X-Team": f"é/{SECRET}"}},
        {"provider": {"awsSecretAccessKey": SECRET}},
        {"tools": [*TOOLS, {"type": "mcp", "server_label": "hr", "headers": {"Authorization": f"Bearer {SECRET}"}}]},
    ],
)
def test_credentials_in_a_chat_bodys_fields_are_sent_but_not_stored(rig, fields, edited):
    agent = rig.agent(tools=None)
    agent.step("", "Hello.")
    if edited:
        agent.pin("Be brief.")
    agent.tell("Look up our leave policy.")
    exchange = agent.send("Done.", **fields)
    assert SECRET.encode() in exchange.calls[0].raw
    assert edited or "tools" in fields or exchange.calls[0].raw == exchange.request
    assert "leave policy" in stored(rig, exchange) and SECRET not in stored(rig, exchange)
    assert_clean(rig, agent.id)


def test_a_credential_that_an_error_repeats_is_not_stored_and_a_schema_is_stored_whole(rig):
    error = JSONResponse({"error": {"message": f"Extra inputs are not permitted: {{'api_key': '{SECRET}'}}"}}, 422)
    schema = {"type": "object", "properties": {"password": {"type": "string", "description": "Their new one."}}}
    form = {"type": "json_schema", "json_schema": {"name": "form", "schema": schema}}
    text = stored(rig, rig.chat([shop(), user("Hello.")], error, api_key=SECRET, response_format=form))
    assert "not permitted" in text and "Their new one." in text and SECRET not in text


def is_erased(rig, exchange):
    return rig.http.get(f"/api/v1/turns/{exchange.turn}/received").status_code == 410


@pytest.mark.parametrize("first_reply", ["Oh.", "I am sorry.", JSONResponse({"error": {"message": "Busy."}}, 503)])
@pytest.mark.parametrize("who", [{}, {"user": "ada"}])
def test_erasure_takes_a_regenerated_opening_along(rig, first_reply, who):
    opening = [shop(), user("My diagnosis is the quokka fever.")]
    others = [rig.chat(opening, user="bo"), rig.chat([shop(), opening[1]])]
    own = [rig.chat(opening, reply, **who) for reply in (first_reply, "I am sorry.")]
    own.append(rig.chat([*opening, say("I am sorry."), user("What now?")], **who))
    rig.api("DELETE", f"/conversations/{own[-1].conversation}")
    assert all(is_erased(rig, exchange) for exchange in own)
    assert not any(is_erased(rig, exchange) for exchange in others)


def test_erasure_spares_strangers_who_share_a_common_opening(rig):
    system = shop()
    waiting = play(rig, system, "Hello.", "Hi.")
    erased, other = (play(rig, system, "Hello.", reply, "Help.", "Yes.") for reply in ("Good day.", "Welcome."))
    rig.api("DELETE", f"/conversations/{erased.conversation}")
    assert [is_erased(rig, exchange) for exchange in (erased, other, waiting)] == [True, False, False]


KEY_RULE = f"Never use the key {SECRET} in production."
LOOK = "Have a look at the payments of the test shop, and at its refunds."


def distinct():
    return build_log(uuid.uuid4().int, 6)


def chatting(rig, text, **options):
    """Three exchanges, then this message at index 7, then two more."""
    agent = rig.agent(**options)
    for said in ("Who broke it?", "And when?", text, "Is it green now?", "Any news?"):
        agent.step("ok", distinct())
        agent.tell(said)
    agent.step("ok", distinct())
    agent.tell("Carry on.")
    assert agent.messages[7] == user(text)
    return agent


@pytest.mark.parametrize(
    ("end", "instead"), [(9, []), (8, [user("[redacted]")]), (8, [user(LOOK)]), (8, [user(f"{LOOK} ████")])]
)
@pytest.mark.parametrize("named", [False, True])
def test_a_rule_ends_when_its_user_deletes_it_or_edits_it_out(rig, named, end, instead):
    agent = chatting(rig, f"{LOOK} {KEY_RULE}", named=named)
    agent.step()  # a call's id is proof
    assert [pin["text"] for pin in rig.api("GET", "/pins")["data"]] == [KEY_RULE]
    agent.messages[7:end] = instead
    assert SECRET not in "".join(exchange.seen for exchange in agent.work(12))
    assert rig.backend.note_requests and SECRET not in "".join(call.text for call in rig.backend.note_requests)
    assert rig.api("GET", "/pins")["data"] == []
    assert rig.api("GET", "/search", q=SECRET)["data"] == []
    assert_clean(rig, agent.id)


@pytest.mark.parametrize(
    "cuts",
    [
        [(7, 8, [user(f"{LOOK} … (truncated)")])],
        [(7, 8, [user(f"{LOOK} Never use")])],
        [(7, 8, [user("(cleared)")])],
        [(5, 9, [])],
        [(5, 7, []), (5, 7, [])],
    ],
)
def test_a_rule_outlasts_a_client_that_makes_room_in_the_middle(rig, cuts):
    agent = chatting(rig, f"{LOOK} {KEY_RULE}")
    for start, end, instead in cuts:
        agent.messages[start:end] = instead
        assert KEY_RULE in agent.step().seen


def test_a_rule_outlasts_a_compaction_whose_next_message_has_the_same_reminders(rig):
    reminders = f"<system-reminder>\n{build_log(7, 30)}\n</system-reminder>\n"
    agent = rig.agent()
    agent.work(3)
    agent.tell(reminders + KEY_RULE)
    agent.step()
    summary = f"{SUMMARIES[0]}. The build was looked into."
    agent.messages = [
        agent.messages[0],
        user(summary),
        say("Done."),
        user(reminders + "Now the logs."),
        *agent.messages[-2:],
    ]
    assert KEY_RULE in agent.step().seen
    assert [pin["text"] for pin in rig.api("GET", "/pins", conversation=agent.id)["data"]] == [KEY_RULE]


def test_a_rule_that_was_typed_twice_outlasts_the_deletion_of_one_telling(rig):
    agent = chatting(rig, KEY_RULE)
    agent.messages[13] = user(f"{KEY_RULE} Thanks.")
    for text in ("Go on.", "And on."):
        agent.step("ok", distinct())
        agent.tell(text)
    del agent.messages[13:15]
    agent.step()
    assert [pin["text"] for pin in rig.api("GET", "/pins")["data"]] == [KEY_RULE]


def test_a_blocked_call_does_not_bring_back_what_was_redacted(rig):
    agent = rig.agent()
    agent.pin("No mail.", guard={"tool": "mail", "allow": False})
    agent.tell(f"Send Bo the key {SECRET} for the test shop.")
    agent.step("ok", calling("mail", body=SECRET), calling("shell"))
    assert agent.step().calls[-1].raw.count(SECRET.encode()) == 2
    agent.messages = redact(agent.messages)
    assert SECRET.encode() not in agent.step().calls[-1].raw
    assert_clean(rig, agent.id)


@pytest.mark.parametrize("decision", ["approve", "deny"])
def test_a_held_call_does_not_bring_back_what_was_redacted(rig, decision):
    agent = rig.agent()
    agent.pin("Mail needs approval.", guard={"tool": "mail", "allow": False, "action": "approve"})
    agent.tell(f"Send Bo the key {SECRET} for the test shop.")
    hold = agent.step("ok", calling("mail", body=SECRET)).response.headers["x-pinfold-held"]
    agent.tell("Meanwhile, mend the build.")
    agent.work(2)
    rig.api("POST", f"/holds/{hold}/{decision}")
    agent.messages = redact(agent.messages)
    agent.tell("Any news?")
    exchange = agent.step()
    assert SECRET not in exchange.response.text and SECRET.encode() not in exchange.calls[-1].raw
    assert_clean(rig, agent.id)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("headers", "query"),
    [
        ({"authorization": f"Bearer {SECRET}"}, ""),
        ({"x-portkey-api-key": SECRET}, ""),
        ({}, f"?api-version=2026-01-01&key={SECRET}"),
    ],
)
def test_a_key_in_a_header_or_query_is_not_stored_when_an_error_repeats_it(rig, headers, query, stream):
    refusal = JSONResponse({"error": {"message": f"The key {SECRET} is wrong for 2026-01-01."}}, 401)
    rig.backend.queue.append(refusal)
    body = {"model": MODEL, "messages": [shop(), user("Hello.")], "stream": stream}
    response = rig.http.post(f"/v1/chat/completions{query}", json=body, headers=headers)
    assert response.status_code == 401
    text = stored(rig, Exchange(b"", response, []))
    assert "is wrong for 2026-01-01" in text and SECRET not in text
