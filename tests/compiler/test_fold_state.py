"""A fold tells how the work stands, and says only what the conversation shows."""

import base64
import json
import random

import pytest

from tests.support.rig import build_log, say
from tests.support.runs import TASK, count, prompts, source, step, work


def after_work(*messages, budget=3000):
    last = prompts([TASK, *messages, *work(24)], budget)[-1]
    assert "notes on folded messages" in last
    return last


def todos(**statuses):
    return step(
        "Saved.", "plan", items=[{"title": f"Port the {page} page", "status": s} for page, s in statuses.items()]
    )


def test_only_the_newest_todo_list_is_shown_with_each_true_status():
    last = after_work(*todos(cart="in_progress", help="pending"), *work(3, 50), *todos(cart="done", help="in_progress"))
    assert "[done] Port the cart page\n[in_progress] Port the help page" in last
    assert last.count("Port the cart page") == 1


def test_items_that_are_added_and_updated_one_at_a_time_make_one_list():
    added = [m for n, t in enumerate(["Draw it", "Ship it"], 1) for m in step(f"Task #{n} made: {t}", "add", subject=t)]
    assert "[completed] Draw it\n[pending] Ship it" in after_work(
        *added, *step("ok", "set", taskId=1, status="completed")
    )


def test_a_list_that_is_too_long_loses_finished_items_first_and_says_so():
    last = after_work(*todos(**{f"number {n}": "completed" if n < 70 else "pending" for n in range(80)}))
    assert all(f"[pending] Port the number {n} page" in last for n in range(70, 80))
    assert "less 70 items" in last


def test_the_agents_conclusion_outlasts_its_announcements():
    finding = "The cache is not the cause, because the fault stays with it off."
    chatter = [
        m for n in range(60) for m in step(build_log(n), text=f"Let me look at part {n} now.", command=f"ls {n}")
    ]
    last = after_work(*step("ok", text=finding, command="true"), *chatter)
    assert finding in last
    assert "Let me look at part 0 now." not in last


@pytest.mark.parametrize(
    ("output", "line"),
    [
        (f"{build_log(90)}\nKeyError: 'region'\n{build_log(91)}", "KeyError: 'region'"),
        (f"Exit code 2\n{build_log(90)}\nscheme ftp is not one that we speak", "scheme ftp is not one that we speak"),
        (f"{build_log(90, 60)}\n212 passed in 4.1s\n{build_log(91, 8)}", "212 passed in 4.1s"),
    ],
)
def test_a_run_is_told_with_the_line_that_says_how_it_ended(output, line):
    last = after_work(*step(output, command="./try --remote"))
    assert line in last.partition("m1 shell command: ./try --remote → m2")[2].partition("\nm3 ")[0]


def test_a_command_that_changed_something_outlasts_those_that_only_looked():
    looks = [
        m for n in range(70) for m in step(source(f"f{n}", 6), command=f"cat {chr(97 + n % 26)}{'x' * (n // 26)}.py")
    ]
    last = after_work(*step("", command="tracker close SHOP-9"), *looks, budget=2000)
    assert "tracker close SHOP-9" in last
    assert "cat a.py" not in last


def test_files_written_are_listed_with_what_they_define_but_a_failed_write_is_not():
    patch = "*** Begin Patch\n*** Add File: src/rates.py\n+" + source("rate", 14).replace("\n", "\n+")
    refused = step("Error: the file is read-only.", "write", path="src/locked.py", content=source("locked", 14))
    last = after_work(*step("Success.", "patch", input=patch), *refused, budget=4000)
    written = last.partition("calls wrote to]\n")[2].partition("\n")[0]
    assert written == "src/rates.py (m1)"
    assert "def rate_0(row):" in last
    assert "Error: the file is read-only." in last


def test_the_text_of_a_failed_edit_is_kept_for_its_retry_and_marked_as_failed():
    refused = step("Error: the old text was not found.", "write", path="src/tax.py", content=source("tax", 12))
    last = after_work(*refused, budget=5000)
    assert "(tax.py; this call failed):" in last
    assert source("tax", 12).strip() in last


def test_a_passage_of_code_is_kept_whole_under_its_ref():
    edit = step("done", "edit", path="src/tax.py", old="x\ny", new="z\ny")
    last = prompts([TASK, *work(9), *step(source("tax", 12), "read", path="src/tax.py"), *edit, *work(5, 9)], 3000)[-1]
    kept = [n for n in range(12) if f"def tax_{n}(row):" in last]
    assert kept
    assert all(f"def tax_{n}(row):\n    return row.total_tax_{n}" in last for n in kept)


def test_a_hunk_stands_under_the_name_of_its_file():
    diff = "\n".join(
        f"diff --git a/{name}.py b/{name}.py\n@@ -1,2 +1,90 @@\n+" + source(name, 30).replace("\n", "\n+")
        for name in "pq"
    )
    reads = [message for n in range(12) for message in step(source(f"r{n}"), "read", path=f"r{n}.py")]
    last = prompts([TASK, *step(diff, command="git diff"), *reads], 4000)[-1]
    assert (
        last.index("diff --git a/p.py") < last.index("def p_") < last.index("diff --git a/q.py") < last.index("def q_")
    )


def test_text_wrapped_in_json_is_kept_as_text():
    text = "Refunds are due within 14 days.\n\nThey go back to the card that was used.\nA voucher is not a refund."
    assert text in after_work(*step(json.dumps({"content": [{"type": "text", "text": text}]}), "fetch", name="refunds"))


def test_base64_takes_no_room_in_a_new_result_or_in_a_fold():
    data = base64.b64encode(random.Random(1).randbytes(30_000)).decode()
    shot = step(json.dumps({"note": "Captured the cart.", "data": data}), "shoot")
    first = prompts([TASK, *shot, say("Seen.")], 3000)[-1]
    assert "Captured the cart." in first
    assert count(first) < 200
    assert data[:40] not in after_work(*shot)


def test_what_a_tool_always_writes_first_is_left_out_unless_it_reports_a_failure():
    def run(n, code):
        stage = "abcd"[n]
        return step(f"Job: {n}\nSeconds: 0.{n}\nExit code: {code}\nOutput:\nstage {stage} ran\n", "job", stage=stage)

    last = after_work(*run(0, 0), *run(1, 0), *run(2, 0), *run(3, 3))
    assert "Seconds" not in last
    assert "Exit code: 3\nstage d ran" in last


def test_an_edit_is_told_by_a_line_that_it_added():
    old = "\n".join(f"    route('/page/{n}', show_page_number_{n})" for n in range(40))
    new = old.replace("\n", "\n    route('/health', report_health_of_all)\n", 1)
    last = after_work(*step("Edited.", "edit", path="routes.py", old=old, new=new))
    assert "route('/health', report_health_of_all)" in last.partition("m1 edit")[2].partition("→ m2: Edited.")[0]


def test_records_that_differ_only_in_their_figures_keep_their_first_lines():
    records = [f"account: {n}\nbalance: {n}40\nlimit: 90{n}\nstate: open and in good standing" for n in range(4)]
    last = after_work(*(m for n, record in enumerate(records) for m in step(record, "account", owner="abcd"[n])))
    assert all(record in last for record in records)
