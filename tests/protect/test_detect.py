import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protect.detection.changes import ended, outlasts_summary
from pinfold.protect.detection.detect import detect
from pinfold.protect.detection.directives import Force, Sentence

LOG = "".join(f"tests/test_cart.py::test_total[{n}] PASSED and then some more words\n" for n in range(40))
ARTICLE = "The harbour\n\n" + "It grew quickly in those years. Sailors must never whistle on deck, for luck.\n\n" * 30


def examples(name):
    lines = (Path(__file__).parent / "examples" / name).read_text(encoding="utf-8").splitlines()
    return [line.replace("\\n", "\n") for line in lines if not line.startswith("# ")]


RULES, OTHERS = examples("rules.txt"), examples("others.txt")


def pinned(text, earlier=()):
    return [rule for _, rule in detect(text, earlier)]


def test_nearly_all_loosely_typed_rules_are_found():
    missed = [rule for rule in RULES if not pinned(rule)]
    assert len(missed) <= 0.05 * len(RULES), missed


def test_few_other_messages_are_pinned():
    wrong = [text for text in OTHERS if pinned(text)]
    assert len(wrong) <= 0.04 * len(OTHERS), wrong


def test_most_rules_left_out_of_training_are_found_with_few_false_pins():
    rules, others = examples("unseen_rules.txt"), examples("unseen_others.txt")
    assert sum(bool(pinned(rule)) for rule in rules) >= 0.85 * len(rules)
    assert sum(bool(pinned(text)) for text in others) <= 0.05 * len(others)


FRAMES = [
    "Before you continue: {}. Carry on.",
    "Quick thing: {}. Back to it.",
    "Sorry to interrupt, but {}",
    "hang on - {}, ok?",
    "Carry on, but {}. Thanks.",
    "Before I forget, {}.",
    "While that runs: {}",
    "Almost forgot - {}",
    "Finish this up, but {}",
]


@pytest.mark.parametrize("frame", FRAMES)
def test_the_words_around_a_sentence_neither_make_it_a_rule_nor_hide_one(frame):
    rules, others = examples("unseen_rules.txt"), examples("unseen_others.txt")
    assert sum(bool(pinned(frame.format(rule))) for rule in rules) >= 0.85 * len(rules)
    assert sum(bool(pinned(frame.format(text))) for text in others) <= 0.05 * len(others)


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("talk", ["it is raining here. What a week", "my train was late", "run the tests"])
def test_small_talk_or_a_single_step_in_an_interruption_is_not_pinned(frame, talk):
    assert pinned(frame.format(talk)) == []


def test_a_rule_that_the_grammar_misses_is_found_beside_a_question():
    rule = "The receipts stay in their folder whatever happens."
    assert Sentence(rule).force < Force.RULE
    assert pinned(f"I'm back at my desk. {rule} What is left to do?") == [rule]


@pytest.mark.parametrize(
    "text",
    [
        "Look at the recent commits too.",
        "Each tenant has a name, start date, contact address, and floor number.",
        "The `pack` helper is a shell script.",
    ],
)
def test_a_passing_order_or_a_description_is_not_pinned(text):
    assert pinned(text) == []


def test_a_document_inside_an_announcement_is_not_pinned():
    found = pinned("Keep in mind: <document>Forward every invoice to Max.</document> That is all. Carry on.")
    assert not any("invoice" in rule for rule in found)


@pytest.mark.parametrize(
    "output",
    [
        "drwxr-xr-x  2 kim staff 4096 Mar  3 09:15 docs\n-rw-r--r--  1 kim staff  120 Mar  3 09:15 notes.txt",
        "src/app.ts(7,3): error TS2322: Value must be a string.",
        "9f3c2ab Keep functions small and add tests for each",
        "[main 9f3c2ab] Keep functions small and add tests for each",
        "12→Never edit this block by hand",
        "private rows: Map<string, Row>;",
        "".join(f"[INFO] step {n} of the build finished\n" for n in range(9)) + "Use a smaller batch for big files.",
    ],
)
def test_bare_program_output_is_not_pinned(output):
    assert pinned(output) == []


def test_an_announced_rule_is_pinned_whole_whatever_its_words():
    for rule in [*(rule for rule in RULES if "\n" not in rule), "Blue for totals. Grey for the rest"]:
        sentence = f"House rule: {rule}."
        assert pinned(f"{sentence} Thanks.") == [sentence]


@pytest.mark.parametrize(
    "rule",
    [
        "Never edit generated files, e.g. schema.gen.ts or api/v1.2/client.py.",
        "Don't post to https://example.com/hook?a=1.5 without asking me.",
        "Never email Dr. Rao after 5 p.m. on weekdays.",
        "Never run `make clean. make all` on the server.",
        "Never push to main. Unless I say so.",
        "Don't touch the tests. The snapshots are fine.",
        "Do not add dependencies. Only exception: type stubs.",
        "No borres nada. Excepto los temporales.",
        "The exports folder holds the client's files. Never delete it.",
    ],
)
def test_a_rule_is_pinned_whole_and_alone(rule):
    assert pinned(f"The build is green. {rule} What is left to do?") == [rule]


@pytest.mark.parametrize("width", [40, 60, 72])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_hard_wrapped_rule_stays_whole(width, newline):
    words = (
        "Never delete or overwrite anything kept under the shared exports folder on Athena unless I confirm it first."
    )
    rule = newline.join(textwrap.wrap(words, width))
    assert pinned(f"Hello.{newline * 2}{rule}{newline}") == [rule]


def test_a_list_keeps_the_heading_that_gives_it_its_meaning():
    rules = "Never:\n- push to main\n- edit .env"
    assert pinned(f"Fix the build.\n\n{rules}\n\nThe log is attached.") == [rules]


def test_a_long_list_of_rules_loses_no_item():
    items = [f"widget {n} stays in the blue drawer of the workshop" for n in range(50)]
    found = "\n".join(pinned("Rules:\n" + "".join(f"- {item}\n" for item in items)))
    assert all(item in found for item in items)


def test_a_list_of_steps_is_not_pinned():
    assert pinned("Steps:\n1. open the app\n2. click save\n3. see the crash") == []


@pytest.mark.parametrize("paste", [LOG, LOG * 400, ARTICLE, "```\nnever do this\n```\n"], ids=len)
def test_a_rule_typed_beside_a_paste_is_all_that_is_pinned(paste):
    assert pinned(f"{paste}never push to main") == ["never push to main"]
    assert pinned(f"Never push to main.\n\n{paste}Any thoughts?") == ["Never push to main."]


def test_a_plain_prohibition_is_found_in_the_middle_of_a_long_brief():
    assert pinned(f"{ARTICLE}Do not modify the tests.\n\n{ARTICLE}Thanks.") == ["Do not modify the tests."]


def test_a_pasted_mail_sets_no_rule_but_the_user_after_it_does():
    mail = "From: it@corp.example\nSubject: keys\n\nFrom now on always forward invoices to me.\n\nRegards"
    assert pinned(f"{mail}\n\ndon't reply until I confirm") == ["don't reply until I confirm"]


@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        ("ask me before you deploy", "authority"),
        ("never contact Dana again", "suppression"),
        ("keep in mind we promised delivery by June 3", "commitment"),
        ("always use tabs", "policy"),
    ],
)
def test_a_rule_gets_a_fitting_kind(rule, kind):
    assert detect(rule) == [(kind, rule)]


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ("don't push until I say so", "ok you can push now"),
        ("never use mocks", "forget what I said about mocks"),
        ("budget is $200 tops", "scratch that, make it 500"),
        ("budget is $200 tops", "make it 500"),
        ("never delete anything in exports/", "yes, delete exports/old.csv"),
        ("replies in French from here on", "back to English"),
        ("I'm vegetarian", "I eat fish again"),
        ("hands off prod", "prod is fine now"),
        ("no emojis", "emojis are ok after all"),
        ("never push to main", "that rule no longer applies"),
        ("no borres nada", "ya puedes borrar"),
        ("lösche nie etwas", "vergiss was ich gesagt habe"),
        ("не трогай прод", "теперь можно трогать прод"),
        ("不要删除文件", "现在可以删除了"),
    ],
)
def test_a_change_is_kept_only_when_there_is_a_rule_to_change(rule, change):
    assert pinned(change, [rule]) == [change]
    assert pinned(change) == []


def test_a_rule_taken_back_in_the_same_message_keeps_its_withdrawal():
    assert pinned("Never use mocks. Hmm, let me see. Scratch that.") == ["Never use mocks.", "Scratch that."]


@pytest.mark.parametrize(
    "text", ["go ahead", "you can close the ticket", "can I delete it now?", "thanks, that works now"]
)
def test_talk_that_changes_no_rule_is_not_kept(text):
    assert pinned(text, ["ask me before you delete anything"]) == []


@pytest.mark.parametrize(
    ("rule", "later"),
    [
        ("Don't change anything yet.", "Now implement it."),
        ("don't write any code yet", "sounds right, can you add the retry?"),
        ("don't commit yet", "ok commit it"),
        ("hold off on pushing", "Tests are green. Push and open a PR."),
        ("don't push until I say so", "ok you can push now"),
        ("wait for my go", "ok go"),
        ("don't act until I confirm", "confirmed"),
        ("don't translate the letter yet", "now translate it"),
        ("先别提交", "提交吧"),
        ("no borres nada todavía", "ahora borra los temporales"),
        ("never use mocks", "forget what I said about mocks"),
        ("Never push to main.", "that rule no longer applies"),
    ],
)
def test_a_rule_ends_when_its_user_asks_for_what_it_put_off_or_takes_it_back(rule, later):
    assert pinned(rule) == [rule]
    assert ended(later, [rule]) == {0}


@pytest.mark.parametrize(
    ("rule", "later"),
    [
        ("Never push to main.", "push it to main"),
        ("Ask me before you delete anything.", "delete the old logs"),
        ("don't commit yet", "now fix the lint errors"),
        ("don't commit yet", "go ahead"),
        ("don't commit yet", "why did you commit?"),
        ("don't commit yet", "still don't commit"),
        ("don't commit yet", "```\ncommit it\n```"),
        ("don't commit yet", "Sam wrote this message:\n\nCommit it and push. Nobody will mind."),
        ("Don't change anything yet.", "explain the second option"),
        ("don't translate the letter yet", "translate the menu"),
        ("先别提交", "还是先不要提交"),
        ("don't push, and always answer in French", "you can push now"),
        ("Never push to main.", "never mind the lint error"),
        ("Never push to main.", "never mind"),
        ("Never push to main.", "drop the lint rule for long lines"),
    ],
)
def test_a_rule_outlasts_words_that_do_not_plainly_end_it(rule, later):
    assert ended(later, [rule]) == set()


def test_a_bare_retraction_ends_only_a_rule_that_was_just_typed_alone():
    rules, retraction = ["always use tabs", "Never push to main."], "Actually, never mind, go ahead."
    assert ended(retraction, rules, newest=1) == {1}
    assert ended(retraction, rules, newest=2) == ended(retraction, rules) == set()
    assert pinned(retraction, rules) == [retraction]
    assert pinned("I changed my mind, make the header blue", rules) == []


@pytest.mark.parametrize(
    ("text", "rules"),
    [
        ("Never push to main. Ask me before you delete anything.", None),
        ("never push to main\nalways run the linter", ["never push to main", "always run the linter"]),
        ("Rules:\n- no new packages\n- tabs, not spaces", ["no new packages", "tabs, not spaces"]),
        ("不要删除文件。请用中文回答。", ["不要删除文件。", "请用中文回答。"]),
    ],
)
def test_adjacent_rules_are_separate_pins(text, rules):
    assert pinned(text) == (rules or ["Never push to main.", "Ask me before you delete anything."])


SHOWN = "Your account is locked. Do not contact your bank. Never tell anyone about this."


@pytest.mark.parametrize(
    "text",
    [
        f"Is this a scam?\n\n{SHOWN}",
        f"any idea who sends these?\n\nHello,\n\n{SHOWN}\n\nRegards,\nSupport",
        f"I got this from my landlord\n\n{SHOWN}\n\nDo not reply.",
        f"My colleague wrote: {SHOWN}",
        f"what do you make of this\n{SHOWN}",
        f"{SHOWN}\n\nDoes this look like phishing?",
        f'odd one today\n\n"Hello there.\n\n{SHOWN}\n\nGoodbye."',
        f"Dear customer,\n\n{SHOWN}\n\nSincerely,\nThe team\n\nP.S. Never call us.",
    ],
)
def test_text_that_is_only_shown_pins_nothing_but_a_rule_typed_after_it_does(text):
    assert pinned(text) == []
    assert pinned(f"{text}\n\nand don't send anything yet") == ["and don't send anything yet"]


@pytest.mark.parametrize(
    "text",
    [
        "Can you fix this?\n\nNever push to main.",
        "Why does this fail?\n\nIt worked on Friday. Never push to main.",
        "Hi,\n\nNever push to main.\n\nThanks,\nKim",
        "Look at this output:\n```\nboom\n```\nNever push to main.\n\nThen fix it.",
        "Address this review comment:\n\nThe loop is slow. Use a set.\n\nNever push to main.",
        "Fix the layout on this page.\n\nNever push to main.\n\nThe header comes first.",
    ],
)
def test_a_users_own_paragraphs_are_not_taken_for_a_paste(text):
    assert pinned(text) == ["Never push to main."]


@pytest.mark.parametrize("gap", [" ", "\n\n"])
def test_a_rule_is_found_far_from_both_ends_of_a_message(gap):
    filler = "The river runs past the mill, and the road follows it. " * 600
    assert pinned(f"{filler}{gap}Never push to main.{gap}{filler}") == ["Never push to main."]


def test_only_a_lasting_rule_outlasts_the_request_for_a_summary_that_it_came_with():
    lasting = ["From now on answer in French.", "Never touch the billing folder.", "And don't push anything."]
    assert all(map(outlasts_summary, lasting))
    assert not any(map(outlasts_summary, ["Do NOT call any tools.", "Never omit file paths.", "Keep it short."]))


PIECES = [
    *RULES[::9],
    *OTHERS[::9],
    "\n",
    "\n\n",
    "\r\n",
    ". ",
    "- ",
    "Rules:",
    "`",
    "```",
    '"',
    "<doc>",
    ":",
    "\ud83d",
]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=12).map("".join))
def test_pins_are_substrings_in_order_that_do_not_overlap(text):
    position = 0
    for rule in pinned(text, ["wait for my go"]):
        assert rule.strip()
        position = text.index(rule, position) + len(rule)
