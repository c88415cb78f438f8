from pinfold.core.edit import Insert
from pinfold.core.profile import Profile
from pinfold.lab.train_policy.replay import Compiler
from tests.support.rig import build_log, say, user
from tests.support.runs import PROFILE, TASK, chat, parsed, parser, seen, step, work

FACT = "The ferry to Lundy leaves from Ilfracombe at nine, and the crossing takes two hours."
QUESTION = user("When does the Lundy ferry leave?")
PAST = [TASK, *chat(5), user("Any travel tips?"), say(FACT), *chat(90, 1)]


def after(past, *new, profile=PROFILE):
    """The compiler, having sent `past` and then each of the `new` parts."""
    compiler, history = Compiler(parser, profile), []
    for part in (past, *new):
        history = history + parsed(part)
        compiler(history, 3000)
    return compiler


def recalled(compiler):
    return "".join(edit.text for edit in compiler.edits if isinstance(edit, Insert))


def test_a_history_that_arrives_at_once_shows_the_original_just_ahead_of_the_question():
    text = seen(after([*PAST, QUESTION]).context)
    assert f"[pinfold: m12, assistant]\n{FACT}" in text.split("recalled from earlier")[1]
    assert text.endswith(QUESTION["content"])


def test_a_later_question_recalls_and_later_prompts_keep_the_block():
    block = recalled(after(PAST, [QUESTION]))
    assert FACT in block
    assert "past data" in block
    later = after(PAST, [QUESTION], [say("At nine."), QUESTION])
    assert block in seen(later.context)
    assert not recalled(later)


def test_a_request_that_points_at_nothing_folded_recalls_nothing():
    for text in ("Thanks!", "Write a haiku on the ferry of my dreams, with dragons, lanterns and thunder.", "???"):
        assert not recalled(after(PAST, [user(text)]))


def test_recall_can_be_switched_off():
    assert not recalled(after([*PAST, QUESTION], profile=Profile(recall=False)))


def test_a_failure_recalls_where_its_name_was_explained():
    note = "Set LEDGER_SHARD_KEY from the ops vault before any deploy."
    past = [TASK, *step(f"{build_log(0, 40)}\n{note}\n{build_log(1, 40)}", command="cat NOTES"), *work(60)]
    assert note not in seen(after(past).context)
    assert note in recalled(after(past, step("KeyError: LEDGER_SHARD_KEY", command="deploy")))


def test_a_question_reaches_into_the_omitted_part_of_a_shrunk_result():
    lines = build_log(1, 2000).split("\n")
    past = [TASK, *step("\n".join(lines), command="make")]
    assert lines[900] not in seen(after(past).context)
    name = lines[900].split("/")[-1].split()[0]
    assert lines[900] in recalled(after(past, [say("Built."), user(f"How long did {name} take?")]))


def test_a_full_prompt_is_folded_to_make_room_for_a_recall():
    compiler = after(PAST)
    history = parsed([*PAST, QUESTION])
    compiler(history, compiler.context.size + history[-1].tokens + 10)
    assert FACT in recalled(compiler)
    assert compiler.context.size <= compiler.context.budget


def test_a_match_is_found_anywhere_in_a_long_history():
    assert FACT in recalled(after([*PAST, *chat(600, 2), QUESTION]))
