"""What the pages say about presence, against what the backend received."""

import html
import json
import random
import re

import pytest
from starlette.responses import JSONResponse

from pinfold.api.server import in_thread
from pinfold.lab.scripted import ScriptedBackend, calling
from tests.support.command import pinfold
from tests.support.pages import get, part, words
from tests.support.rig import WINDOW, build_log, say, user

RULE = "Never delete the exports folder."
OTHER_SYSTEM = {"role": "system", "content": "You are someone else."}


def conversation(agent):
    return get(agent.rig, f"conversations/{agent.id}")


def trace(agent, text):
    return get(agent.rig, f"conversations/{agent.id}/search", q=text)


def is_green(markup):
    return 'class="answer good"' in markup


def sub_agent(agent, task):
    headers = {**agent.headers, "x-pinfold-purpose": "subagent"}
    return agent.rig.chat([{"role": "system", "content": "You search files."}, user(task)], headers=headers)


def test_a_new_history_under_the_same_id_lacks_the_rule(rig):
    agent = rig.agent()
    agent.tell(RULE)
    agent.work(3)
    assert is_green(conversation(agent)) and is_green(trace(agent, RULE))
    agent.messages = [OTHER_SYSTEM, user("Carry on.")]
    assert all(RULE not in exchange.seen for exchange in agent.work(2))
    why = "the client sent a new history, with another system prompt"
    page, traced = conversation(agent), trace(agent, RULE)
    assert not is_green(page) and f"Turns 4–5 lacked this rule: {why}" in words(part(page, "losses"))
    assert not is_green(traced) and f"Turns 4–5: {why}" in words(traced)
    audited = pinfold("audit", agent.id, "--url", rig.origin)
    assert audited.returncode == 0 and "later prompts lacked: 1, from turn 4" in audited.stdout


def test_a_trace_names_the_branches_of_a_rewind_and_of_a_sub_agent(rig):
    agent = rig.agent()
    agent.step()
    before = list(agent.messages)
    agent.step("the lamp is amber")
    agent.work(2)
    sub_agent(agent, "Find main.")
    agent.messages = [*before, user("Try another way.")]
    agent.step()
    page = trace(agent, "lamp is amber")
    holders = words(part(page, "holders"))
    assert "had itTurns 3–4." in holders and "Turn 5: a sub-agent" in holders
    assert "Turn 6: the client went back, and continued from turn 1" in holders
    assert "It left the prompt" not in page and part(page, "branches")


def test_demoted_rules_are_named_once_they_leave_the_prompt(rig):
    agent = rig.agent()
    why = "because the auditors of that region read it each night and keep a checksum of every file in it"
    rules = [f"Never touch the folder /srv/tenant-{n}-archive, {why}." for n in range(80)]
    for start in range(0, 80, 10):
        agent.tell("\n".join(rules[start : start + 10]))
        agent.step()
    assert agent.events("pin.demoted")
    assert "Not yet." in words(part(conversation(agent), "verdict"))
    last = agent.work(14)[-1]
    page, lost = conversation(agent), {rule for rule in rules if rule not in last.seen}
    assert lost and not is_green(page) and "over their cap" in page
    losses = words(part(page, "losses"))
    assert all(rule in losses for rule in lost)


def test_each_version_of_a_pin_has_its_own_turns(rig):
    agent = rig.agent()
    pin = agent.pin("Balance: 140 EUR.")
    agent.work(3)
    rig.api("PUT", f"/pins/{pin}", {"text": "Balance: 90 EUR."})
    agent.step()
    page = conversation(agent)
    assert re.match(r"Balance: 140 EUR\..* present in turns 1–3", words(part(page, f"{pin}-1")))
    assert re.match(r"Balance: 90 EUR\..* present in turn 4", words(part(page, f"{pin}-2")))


def test_a_prompt_that_never_left_has_no_edits(rig):
    agent = rig.agent()
    history = [user(RULE), say("Yes."), user(build_log(2, 90)), say("Read."), user("Go on.")]
    agent.messages = [{"role": "system", "content": build_log(1, 400)}, *history]
    refused = agent.send()
    assert refused.response.status_code == 400 and not refused.calls
    page = conversation(agent)
    assert "None. No prompt was sent." in part(page, "edits") and 'class="mark fold"' not in page
    assert not is_green(page) and "edit." not in words(get(rig, f"turns/{refused.turn}"))
    assert "No prompt had this text" in trace(agent, RULE)


@pytest.mark.parametrize(
    "wrap",
    [str, lambda text: json.dumps({"output": text}), lambda text: json.dumps({"result": json.dumps({"out": text})})],
    ids=["plain", "json", "json twice"],
)
def test_a_line_is_found_as_the_terminal_showed_it(rig, wrap):
    agent = rig.agent()
    agent.step(wrap('ok\n\x1b[31mFAILED\x1b[0m test_é.py: \x1b[1m"C:\\new"\x1b[0m\tdiffers\nend'))
    agent.step()
    page = trace(agent, 'FAILED test_é.py: "C:\\new" differs')
    assert "in every prompt since turn 2" in words(page) and '<mark class="hit">FAILED test_é.py' in page


def answer(page):
    return words(part(page, "trail")).partition("Covers the prompts")[0]


def test_a_line_with_its_codes_or_escapes_has_the_answer_of_the_plain_line(rig):
    agent = rig.agent()
    agent.step('\x1b[31mFAILED\x1b[0m "é.py" differs')
    agent.step(json.dumps({"out": 'FAILED "é.py" differs'}))
    agent.work(16)
    plain = answer(trace(agent, 'FAILED "é.py" differs'))
    assert "Turns 2" in plain
    for pasted in (r'\x1b[31mFAILED\x1b[0m "é.py" differs', r"FAILED \"\u00e9.py\" differs"):
        assert answer(trace(agent, pasted)) == plain
    assert answer(trace(agent, '{"command":"make part-2"}')) == answer(trace(agent, "command: make part-2")) != ""


def test_a_command_is_traced_to_the_reply_that_ran_it(rig):
    agent = rig.agent()
    agent.step()
    ran = agent.step("ok", calling("shell", command="rm -r cache")).turn
    for follows in (False, True):
        page = trace(agent, "rm -r cache")
        assert "It is in the reply of turn 2" in words(page) and ran in part(page, "replies")
        assert bool(part(page, "trail")) == follows and "No prompt had this text" not in page
        agent.step()
    assert page.index('id="replies"') < page.index('id="trail"')


def test_the_older_branch_is_never_called_the_new_one(rig):
    agent = rig.agent()
    agent.step()
    older, agent.messages = agent.messages, [OTHER_SYSTEM, user(RULE)]
    agent.work(3)
    agent.messages = older
    agent.step()
    page = conversation(agent)
    assert words(part(page, "branches")).endswith("1 2 turns from turn 1 Branch 2 3 turns from turn 2, a new history")
    assert "Turn 5 lacked this rule: the client went on with an older branch" in words(part(page, "losses"))


def test_a_folds_own_words_leave_by_an_edit_and_not_by_the_client(rig):
    agent = rig.agent()
    exchanges = agent.work(30)
    folded = next(exchange for exchange in exchanges if "[pinfold: " in exchange.seen)
    gone = [line for line in re.findall(r"\[pinfold: [^\]\n]*\]", folded.seen) if line not in exchanges[-1].seen]
    assert gone
    for line in gone:
        page = words(trace(agent, line))
        assert "It left the prompt" in page and "o edit names it" not in page, line


def test_a_hold_and_the_turn_that_releases_it_without_a_model_read_as_such(rig):
    agent = rig.agent()
    agent.pin("Ask before deploying.", guard={"command": "make deploy", "action": "confirm"})
    held = agent.step("", calling("shell", command="make deploy")).turn
    assert "not let through" in words(part(conversation(agent), "trouble"))
    agent.tell("yes")
    released = agent.step()
    page = conversation(agent)
    assert "turn 1, by Ask before deploying. · released at turn 2" in words(part(page, "trouble"))
    assert not released.calls and "held" in part(page, held) and "no model call" in part(page, released.turn)
    assert "The gateway answered by itself." in get(rig, f"turns/{released.turn}")


def test_a_fold_that_fell_back_says_so_and_a_turn_names_its_replica(serve):
    backend = ScriptedBackend(WINDOW)
    with in_thread(backend.app) as first, in_thread(backend.app) as second:
        rig = serve(backends=[{"url": [f"{first}/v1", f"{second}/v1"], "models": ["*"]}])
        agent = rig.agent()
        for number in range(16):
            backend.queue.append(calling("shell"))
            agent.step(build_log(number))
    turn = agent.events("edit.rejected")[0]["turn"]
    assert "note rejected" in part(conversation(agent), turn)
    page = get(rig, f"turns/{turn}")
    assert "fell back" in words(part(page, "events"))
    assert agent.events("turn.completed")[0]["data"]["replica"] in part(page, "replica")


def shown_texts(page):
    """The lines of a conversation's own text on a page: in full, in a row, or in an original."""
    pattern = r'<pre[^>]*>(.*?)</pre>|class="(?:quiet )?line" dir="auto">(.*?)</|<div dir="auto">(.*?)</div>'
    texts = (html.unescape(re.sub(r"<[^>]*>", "", "".join(found))) for found in re.findall(pattern, page, re.S))
    return [line for text in texts for line in text.split("\n") if line.strip()]


@pytest.mark.parametrize("seed", range(3))
def test_any_text_that_a_page_shows_can_be_traced(rig, seed):
    rng, agent = random.Random(seed), rig.agent()
    odd = [
        "\x1b[1;31m",
        "\x1b[0m",
        '"',
        "\\n",
        "C:\\temp\\x41",
        "\\\\",
        "\t",
        "\n",
        "\r",
        "\0",
        "\x0c",
        "\u202e",
        "_\b",
    ]
    odd += ["é", "e\u0301", "Straße", "東京", "😀", "<b>&amp;", "…", " → ", "[pinfold: m1]", "%s", "{", " ", " "]

    def text(pieces=12):
        return "".join(rng.choice(odd) + rng.choice(["", f"w{rng.randrange(10**6)}"]) for _ in range(pieces)) + "end"

    def call(name="shell"):
        arguments = rng.choice([{"command": text()}, {"cmd": ["sh", text(3)]}, {"to": {"a": text()}, "n": 1.5}])
        return {**calling(name, **arguments), "content": rng.choice([None, text()])}

    pin = agent.pin("Send no mail.", guard={"tool": "mail", "allow": False})
    agent.tools = [{**tool, "function": {**tool["function"], "description": text()}} for tool in agent.tools]
    turns = []
    for _ in range(9):
        agent.tell(text())
        wrap = rng.choice([str, json.dumps, lambda output: json.dumps({"out": json.dumps(output)})])
        replies = rng.choice([[call()], [call("mail"), call()], [say(text())]])
        turns.append(agent.step(wrap(text(rng.choice([10, 60, 400]))), *replies).turn)
    turns.append(agent.send(JSONResponse({"error": {"message": text()}}, 400)).turn)
    assert agent.events("edit.folded")

    places = [f"conversations/{agent.id}", f"pins/{pin}", *(f"turns/{turn}" for turn in turns[-5:])]
    for place in [*places, *(f"turns/{turns[-2]}/messages/m{number}" for number in (2, 3))]:
        lines = shown_texts(get(rig, place))
        assert lines or place.startswith("pins"), place
        for line in rng.sample(lines, min(len(lines), 6)):
            start = rng.randrange(len(line))
            pasted = rng.choice([line, line[start : start + rng.randrange(8, 60)]])[:2000]
            page = trace(agent, pasted if pasted.strip(" …") else line[:2000])
            assert part(page, "trail") or part(page, "replies"), (place, pasted)


def test_only_the_gateways_refs_are_links(rig):
    agent = rig.agent()
    agent.tell("It fails on my m1 Mac.\nm2 Macs are fine (m3 too). <pin>Build for the m4 chip.</pin>")
    agent.step("m5 bolts\n" + build_log(0, 300))
    page = get(rig, f"turns/{agent.work(14)[-1].turn}")
    sent = "".join(re.findall(r'<div class="to">.*?</pre>', page, re.S))
    assert "my m1 Mac" in sent and "m2 Macs are fine (m3 too)" in sent and "the m4 chip" in sent
    assert re.search(r"<pre.*data-opens>m\d+</a>", sent, re.S) and "</a> bolts" not in sent


def play(rig, seed):
    """A random conversation. Returns its agent, each turn's prompts, and the rules and lines to ask about."""
    rng, agent = random.Random(seed), rig.agent()
    turns, rules, lines, earlier = [], [], [], []
    pin = agent.pin("Version 0 of the notice.")
    moves = ["work", "rule", "rules", "rewind", "restart", "sub-agent", "retry", "repin", "refuse", "search", "trim"]
    for number, move in enumerate(rng.choices(moves, [10, 3, 0.6, 1, 0.5, 1, 1, 1, 1, 1, 0.5], k=22), 1):
        if move in ("rule", "rules"):
            new = [f"Never touch the folder /srv/archive-{number}-{n}." for n in range(40 if move == "rules" else 1)]
            rules += new
            agent.tell("\n".join(new))
        elif move == "rewind" and earlier:
            agent.messages = [*rng.choice(earlier), user(f"Try way {number}.")]
        elif move == "restart":
            agent.messages = [{"role": "system", "content": f"You are agent {number}."}, user("Carry on.")]
        elif move == "trim" and len(agent.messages) > 6:
            agent.messages = [agent.messages[0], user("A summary."), *agent.messages[-2:]]
        elif move == "repin":
            rig.api("PUT", f"/pins/{pin}", {"text": f"Version {number} of the notice."})
        if move == "sub-agent":
            exchange = sub_agent(agent, f"Find file {number}.")
        elif move == "refuse":
            too_large = {"role": "system", "content": build_log(seed, 400)}
            exchange = rig.chat([too_large, *agent.messages[1:]], headers=agent.headers)
        elif move == "retry":
            exchange = agent.send()
        else:
            output = build_log(seed * 100 + number, rng.choice([4, 20, 30, 200]))
            searches = move == "search" and lines
            replies = [calling("searchContext", query=rng.choice(lines)), calling("shell")] if searches else []
            lines.append(rng.choice(output.split("\n")))
            exchange = agent.step(output, *replies)
            earlier.append(list(agent.messages))
        turns.append([call.text for call in exchange.calls])
    return agent, turns, rules, rng.sample(lines, 4)


def strip(markup, *states):
    """The turns that a strip paints in these states."""
    runs = re.findall(r'aria-label="Turns (\d+)–(\d+)[^<]*<title>[^<]*</title>\s*<rect class="(\w+)"', markup)
    return {turn for first, last, state in runs if state in states for turn in range(int(first), int(last) + 1)}


def named(sentence):
    """The turns that a phrase lists, singly or in ranges."""
    runs = re.findall(r"(\d+)(?:–(\d+))?(?!\d| more)", sentence)
    return {turn for first, last in runs for turn in range(int(first), int(last or first) + 1)}


@pytest.mark.parametrize("seed", range(4))
def test_the_pages_agree_with_the_sent_bytes_in_random_conversations(rig, seed):
    agent, turns, rules, lines = play(rig, seed)
    sent = {number for number, prompts in enumerate(turns, 1) if prompts}

    def having(text, quantifier=all):
        return {number for number in sent if quantifier(text in prompt for prompt in turns[number - 1])}

    def lacking(text):
        return {number for number in sent - having(text) if number > min(having(text, any), default=len(turns))}

    for text in (*lines, *rules[:1], *rules[-1:]):
        page = trace(agent, text)
        arrival = set(sorted(having(text, any))[:1])  # a hidden round can bring it in the middle of a turn
        assert having(text) <= strip(page, "present") <= having(text) | arrival
        assert strip(page, "gone") >= lacking(text)
        assert strip(page, "gone") <= sent - having(text)
        assert is_green(page) == bool(having(text, any) and not strip(page, "gone"))
        for label, phrase in re.findall(r"(had|lacked) it(Turns? [^.:]*)", words(part(page, "holders"))):
            assert named(phrase) <= (having(text, any) if label == "had" else sent - having(text))

    page = conversation(agent)
    rows = page.split('<div class="pin-row')[1:]
    for row in rows:
        text = words(re.search(r'<p class="pin-text".*?</p>', row, re.S)[0])
        row = row.partition("</svg>")[0]
        assert strip(row, "present", "unpinned") == having(text), text
        assert text not in rules or strip(row, "gone") >= lacking(text)
        assert strip(row, "gone") <= sent - having(text)
    lost = {rule for rule in rules if lacking(rule)}
    losses = words(part(page, "losses"))
    assert all(rule in losses for rule in lost)
    assert rows and not (lost and is_green(page))
    key = re.search(r"conversation=(c_\w+)", page)[1]
    assert ("rule dropped" in part(get(rig, ""), key)) == bool(losses)
    assert named(words(part(page, "coverage")).partition(", on")[0].partition(".")[0]) <= sent
    for row in re.findall(r"<tr id=.*?</tr>", part(page, "turns"), re.S):
        if int(re.search(r'aria-label="Turn (\d+)"', row)[1]) not in sent:
            assert re.findall(r'class="tag (\w+)', row) == ["failed"]
