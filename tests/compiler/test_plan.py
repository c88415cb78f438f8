import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest

from pinfold.compiler.plan import compact, next_fold, plan
from pinfold.compiler.prepared_text import PreparedText
from pinfold.core.view import Fold, Replace
from pinfold.lab.train_policy.replay import EngineRun
from tests.support.rig import build_log, say, together, user
from tests.support.runs import PROFILE, TASK, applied, chat, context_of, parsed, parser, seen, source, step, work


def planned(messages, budget, **fields):
    context = context_of(messages, budget, **fields)
    edits = plan(context, PROFILE)
    return edits, applied(context, edits)


def at(share, messages):
    """The edits for a view that takes this share of its budget."""
    return planned(messages, int(context_of(messages, 1).size / share))[0]


def test_a_conversation_that_fits_gets_no_edit():
    assert at(0.9, [TASK, *step(build_log(1, 300), command="make"), user("And now?")]) == []


@pytest.mark.parametrize("sizes", [[300], [80] * 4])
def test_new_results_that_no_fold_could_fit_are_shrunk_without_touching_what_was_sent(sizes):
    past = [TASK, *work(9)]
    steps = [step(build_log(n, lines), command="make") for n, lines in enumerate(sizes)]
    edits, after = planned([*past, together(*(s[0] for s in steps)), *(s[1] for s in steps)], 4400, arrived=len(past))
    assert [edit.number for edit in edits] == [len(past) + 1 + n for n in range(len(sizes))]
    assert after.size <= after.budget


@pytest.mark.parametrize("sizes", [[230], [56] * 4])
def test_new_results_that_fit_after_a_fold_are_seen_whole(sizes):
    past, logs = [TASK, *work(9)], [build_log(n, lines) for n, lines in enumerate(sizes)]
    steps = [step(log, command="make") for log in logs]
    edits, after = planned([*past, together(*(s[0] for s in steps)), *(s[1] for s in steps)], 4400, arrived=len(past))
    assert [type(edit) for edit in edits] == [Fold]
    assert after.size <= after.budget and all(log in seen(after) for log in logs)


def test_a_fold_frees_enough_that_the_next_is_several_turns_away():
    history, compiler, folds = parsed([TASK, *work(60)]), EngineRun(parser, PROFILE), []
    for end in range(1, len(history) + 1, 2):
        compiler(history[:end], 4000)
        folds += [end // 2] * any(isinstance(edit, Fold) for edit in compiler.edits)
        assert all(edit.actor == "default" for edit in compiler.edits)
    assert len(folds) > 3
    assert min(later - earlier for earlier, later in pairwise(folds)) >= 5


def test_planning_again_changes_nothing():
    _, after = planned([TASK, *chat(80), user("What was fact 3 about?")], 3000)
    assert plan(after, PROFILE) == []


def test_a_nearly_full_prompt_is_folded_at_a_break_but_not_mid_edit():
    past = [TASK, *work(12)]
    assert at(0.97, [*past, say("Done."), user("Now the docs.")])
    assert at(0.97, [*past, *step("31 passed in 2s", command="pytest")])
    assert not at(0.97, [*past, *step("ok", "edit", path="a.py", new="a\nb")])
    assert not at(0.97, [*past, *step("31 passed in 2s", command="pytest") * 2])


def test_the_newest_request_stays_verbatim_after_the_fold():
    text = seen(planned([TASK, *work(9), user("Stop that. Write the changelog."), *work(20, 9)], 3000)[1])
    assert text.index(TASK["content"]) < text.index("end of the notes") < text.rindex("Stop that. Write the changelog.")


def test_a_pasted_document_keeps_its_head_and_its_closing_question():
    _, after = planned([user(f"Read this.\n{build_log(1, 2000)}\nWhich unit was slowest?")], 2000)
    assert after.size <= 2000
    assert "Read this." in seen(after)
    assert "Which unit was slowest?" in seen(after)


def test_huge_arguments_are_folded_and_never_given_a_marker():
    edits, after = planned([TASK, *work(2), *step("written", "write", path="a.py", content=source("big", 400))], 2000)
    assert after.size <= 2000
    assert [type(edit) for edit in edits] == [Fold]
    assert "write path: a.py" in seen(after)


def test_superseded_output_and_old_reasoning_go_from_the_recent_steps():
    thought = {**say("Looking."), "reasoning_content": "Let me ponder."}
    reads = [*step(source("old", 9), "read", path="a.py"), *step(source("new", 9), "read", path="a.py")]
    context = context_of([TASK, *work(40), thought, user("Go on."), *reads], 10_000)
    text = seen(applied(context, compact(context, PROFILE)))
    assert source("new", 9) in text
    assert "m84 omitted; m86 repeats or supersedes it" in text
    assert "Let me ponder." not in text


def test_a_held_result_is_neither_shrunk_nor_folded():
    messages = [TASK, *work(9), *step(build_log(1, 100), "readChunk", ref="m2"), *step("no hit", "searchContext")]
    _, after = planned(messages, 4000, held=frozenset({20, 22}))
    assert after.size <= 4000
    assert build_log(1, 100) in seen(after)


def test_compressed_text_enters_the_next_fold_under_its_makers_name():
    context = context_of([TASK, *chat(30), user("Go on.")], 3000, arrived=61)
    assert 2 in next_fold(context)
    digests = {2: PreparedText((2,), "People study note point.", "compressed", "llmlingua")}
    edits = plan(context, PROFILE, digests)
    assert [(edit.change, edit.actor) for edit in edits] == [("compressed", "llmlingua"), ("folded", "default")]
    assert "People study note point." in seen(applied(context, edits))
    late = applied(context, plan(context, PROFILE))
    assert "People study note point." not in seen(applied(late, compact(late, PROFILE, digests)))


def test_when_little_can_be_freed_no_edit_makes_the_prompt_larger():
    pinned = {**user("Keep this. " * 230), "pinfold": {"pin": "policy"}}
    context = context_of([pinned, *step("ok", command="a"), *step("ok", command="b"), *step("ok", command="c")], 1)
    context = replace(context, budget=context.size - 5)
    assert applied(context, plan(context, PROFILE)).size <= context.size


def random_history(rng):
    messages = [TASK]
    for n in range(rng.randrange(5, 40)):
        lines = rng.choice([0, 1, 5, 20, 300])
        output = rng.choice([build_log(n, lines), source(f"f{n}", lines), json.dumps([{"n": n}] * lines * 9)])
        messages += rng.choice(
            [
                step(output, command=f"secret_{n}"),
                step("ok", "write", path="a.py", content=output),
                [say(output), user(f"What about secret_{n // 2}?")],
                [say(f"```\nsecret_{n}\n```"), user(f"<returncode>0</returncode>\n{output}")],
                [user(f"<pin>Rule {n} holds.</pin> {output}")],
                [{"role": "tool", "tool_call_id": "lost", "content": output}],
                [{"role": "system", "content": f"Reminder {n}."}],
            ]
        )
    return messages


@pytest.mark.parametrize("seed", range(25))
def test_any_history_is_fitted_with_its_pins_and_without_its_text_in_a_reason(seed):
    rng = random.Random(seed)
    history, compiler, budget = parsed(random_history(rng)), EngineRun(parser, PROFILE), rng.choice([1500, 4000])
    for end in [*range(1, len(history), rng.choice([2, 9])), len(history)]:
        prompt = "\n".join(message.body for message in compiler(history[:end], budget))
        assert compiler.context.size <= budget
        assert all(pin.text in prompt for pin in compiler.context.pins)
        assert not any("secret" in edit.reason for edit in compiler.edits)
        assert all(history[edit.number].role != "system" for edit in compiler.edits if isinstance(edit, Replace))


def test_the_plan_is_the_same_in_every_process():
    code = (
        "from tests.support.runs import *; from pinfold.compiler.plan import plan;"
        "from pinfold.backends.tokens import counter; counter().settle(60);"
        "history = [*editing(1), *chat(9), user('Which RATE_3 did part1x0 use?')];"
        "print(plan(with_evidence(context_of(history, 3000)), PROFILE))"
    )
    runs = [
        subprocess.run(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, check=True
        )
        for seed in "12"
    ]
    assert b"Fold(" in runs[0].stdout
    assert b"Insert(" in runs[0].stdout
    assert runs[0].stdout == runs[1].stdout


def test_a_large_pin_in_the_task_is_counted_once_and_leaves_the_fold_its_room():
    rules = "\n".join(f"Rule {n}: keep module number {n} free of global state." for n in range(110))
    task = user(f"Fix the build. <pin>{rules}</pin>")
    _, after = planned([task, *work(20)], 3400)
    assert after.carried_tokens(after.pins) > 1400 and after.size <= 3400
    assert "make part-15" in seen(after)
