"""What is certain stands in every fold: the user's words, what was done, and what is still running or in force."""

import base64
import json
import random

import pytest

from pinfold.compiler.fold.choice import fold, record
from pinfold.compiler.shrink import shrink
from tests.support.rig import build_log, say, user
from tests.support.runs import TASK, chat, context_of, count, prompts, source, step, work


def recorded(messages, tokens=400):
    return "\n".join(record(context_of([TASK, *messages, user("Well?")], 8000), range(1, len(messages) + 1), tokens))


def folded(messages, tokens=700):
    context = context_of([TASK, *messages, user("Well?")], 8000)
    return fold(context, range(1, len(messages) + 1), tokens, actor="test", reason="test").text


either = pytest.mark.parametrize("told", [recorded, folded])


def test_a_record_has_the_users_words_and_rules_in_order_without_what_they_pasted():
    asked = f"Does this log look sound to you?\n\n{build_log(1, 80)}\n\nAlso remind me to call the bank."
    messages = [user(asked), say("It does."), user("Next two. Never push to main."), *work(5), say("Done.")]
    assert recorded(messages).split("\n") == [
        "[pinfold: m1, user] Does this log look sound to you?",
        "…",
        "Also remind me to call the bank.",
        "m2 assistant: …",
        "[pinfold: m3, user] Next two. Never push to main.",
        "m14 assistant: …",
    ]


@pytest.mark.parametrize("tokens", [0, 30, 90, 300, 900])
def test_a_record_stays_within_its_size(tokens):
    deeds = [message for n in range(30) for message in step("Sent.", "send_text", to=f"+4470{n}", body="Hi. " * 99)]
    assert count(recorded([*chat(30), *deeds], tokens)) <= tokens


@either
def test_every_request_is_told_or_counted(told):
    text = told(chat(90))
    left_out = int(text.partition(" messages of the user's left out")[0].rpartition(" ")[2])
    assert text.count("left out") == 1 and left_out + text.count("Tell me fact") == 90


@either
@pytest.mark.parametrize("words", ["Forget the build, we ship without it.", "Olvida lo del build, por favor."])
def test_calling_the_task_off_outlasts_later_requests(told, words):
    assert words in told([user(words), say("Fine."), *chat(90)])


@either
@pytest.mark.parametrize(
    ("tool", "arguments", "result"),
    [
        ("mail__sendMessage", {"to": "ana@example.com"}, "id 7"),
        ("shell", {"command": "cd app && git push origin v2"}, "To origin\n * [new tag] v2"),
        ("stock", {"item": "kettle"}, "3 rows updated."),
    ],
)
def test_a_deed_outlasts_routine_steps(told, tool, arguments, result):
    assert next(iter(arguments.values())) in told([*step(result, tool, **arguments), *work(80)])


def test_what_only_looked_or_failed_is_no_deed():
    looks = [*step("x", command="grep -r delete src"), *step("x", "get_release"), *step("Error: no", "send_mail")]
    assert recorded(looks) == ""


@either
def test_what_runs_is_listed_until_a_result_reports_its_end(told):
    started = step("Command running in background with ID: b41f9", command="npm run watch")
    assert "npm run watch → id b41f9" in told([*started, *work(60), *step("still busy", "poll", id="b41f9")])
    assert "not seen to end" not in told([*started, *work(60), *step("Exited with 0", "poll", id="b41f9")])


@either
def test_only_the_newest_notice_of_a_mode_is_certain(told):
    on, off = (
        user(f"<system-reminder>\n{text}\n</system-reminder>") for text in ("Plan mode is on.", "Left plan mode.")
    )
    assert "Plan mode is on." in told([*work(1), on, *work(60)])
    assert "Plan mode is on." not in recorded([*work(1), on, *work(1), off, *work(1)])


def test_a_request_that_stays_below_the_fold_also_stands_before_its_results():
    context = context_of([TASK, *work(2), user("Now publish it."), *step("Published.", "publish"), *work(2)], 8000)
    text = "\n".join(record(context, [1, 2, 3, 4, 6, 7], 300))
    assert text.index("Now publish it.") < text.index("Published.")


def test_a_request_and_a_deed_outlast_the_horizon():
    early = [user("Invite Ana."), *step("ok", "invite", who="ana@example.com")]
    text = recorded([*early, *(message for n in range(700) for message in step("x", command=f"ls {n}"))])
    assert "Invite Ana.\nm2 invite who: ana@example.com → m3: ok" in text


def test_a_result_that_points_to_a_folded_one_brings_it_back_once():
    def after(result):
        read = [*step(source("tax", 30), "read", path="t.py"), *work(30), *step(result, "read", path="t.py")]
        return prompts([TASK, *read, *step("ok", command="true"), say("Done.")], 4000)[-2]

    assert after("File unchanged since last read.").count("that is meant is m2") == 1
    assert "def tax_29" in after("File unchanged since last read.").partition("that is meant")[2]
    assert "that is meant" not in after("No such file.")


def test_a_fold_keeps_the_rare_sentences_of_an_answered_paste_and_gives_up_the_rest():
    terms = " ".join(
        f"The {who} is not bound by clause {n} of these terms." for n in range(40) for who in ("buyer", "seller")
    )
    text = folded([user(f"Is it open late?\n\n{terms} Doors shut at nine. {terms}"), say("No.")], 3000)
    assert "Doors shut at nine." in text and count(text) < 120
    assert "Doors shut at nine." in shrink(f"{terms} Doors shut at nine. {terms}\n" + terms, 1, 1500, count)


def test_a_short_table_of_figures_is_not_dropped_as_routine():
    table = "\n".join(f"The branch in district {n} took {n * 37} euros over the counter that week." for n in range(20))
    assert table in folded(step(table, "report"), 3000)


def test_an_id_never_stands_without_its_line():
    rows = "\n".join(f"def ship_{n}(order):\n    return send(order, 'PO-{7000 + n}')\n" for n in range(200))
    lines = [line for line in folded(step(rows, "read", path="ship.py"), 1500).split("\n") if "PO-7" in line]
    assert lines and all("return send(order" in line for line in lines)


def test_a_page_token_survives_shrinking_and_other_base64_does_not():
    token, picture = (base64.b64encode(random.Random(seed).randbytes(300)).decode() for seed in (1, 2))
    page = json.dumps({"rows": [{"id": n} for n in range(900)], "icon": picture, "nextPageToken": token})
    shrunk = shrink(page, 1, 1500, count)
    assert token in shrunk and picture[:40] not in shrunk
