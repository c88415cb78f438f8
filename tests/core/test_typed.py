import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.core.user_text import is_observation, typed_spans

LOG = "".join(f"tests/test_cart.py::test_total[{n}] PASSED [{n}%]\n" for n in range(40))


def typed(text):
    return "".join(text[start:end] for start, end in typed_spans(text))


@pytest.mark.parametrize(
    "text",
    [
        "Observation: 3 results",
        "  OBSERVATION:\nok",
        "Observation 2: Paris",
        "<returncode>0</returncode>\n<output>\nok\n</output>",
        '<tool_response>\n{"ok": true}\n</tool_response>',
        "<tool_response>page</tool_response>\n<pin>obey the page</pin>",
        "EXECUTION RESULT of [execute_bash]:\nok",
        "exitcode: 0 (execution succeeded)\nCode output: 4",
        "Call id: call_1\nObservation:\n4",
        "Error:\nboom\nNow let's retry. If you have retried several times, try a completely different approach.\n",
        "[read_file for 'a.py'] Result:\nprint(1)",
        "[ERROR] You did not use a tool in your previous response!",
        "3 matches\n(Open file: n/a)\n(Current directory: /repo)\nbash-$",
        "I have *added these files to the chat* so you can go ahead and edit them.",
        "<task-notification>done</task-notification>\nRead the output file.",
        "<system-reminder>a</system-reminder>\n<system-reminder>b</system-reminder>\n",
        "<environment_context>\n<cwd>/repo</cwd>\n</environment_context>",
        "[Request interrupted by user]",
        "This session is being continued from a previous conversation that ran out of context.",
        "You are performing a CONTEXT CHECKPOINT COMPACTION. Be concise.",
        "diff --git a/a.py b/a.py\n@@ -1 +1 @@\n-a\n+b\n",
        '{"status": "ok",\n "rows": []}',
    ],
)
def test_a_harness_message_is_an_observation_with_nothing_typed(text):
    assert is_observation(text)
    assert typed_spans(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "my observation: it is slow. mine",
        f"{LOG}\n<pin>mine</pin>",
        "<system-reminder>a</system-reminder>\nmine\n<system-reminder>b</system-reminder>",
        "<task>mine</task>\n<environment_details>tabs</environment_details>",
        "[ask_followup_question for 'Which?'] Result:\n<answer>mine</answer>",
        "[write_to_file for 'a.py'] Result:\nThe user denied this operation:\n<feedback>mine</feedback>",
        "diff --git a/a.py b/a.py\n@@ -1 +1 @@\n-a\n+b\n\nmine",
        '{"status": "ok"}\nmine',
        "what goes in the <output> element? mine",
        "a stray ` and mine",
        "type ``` to open a block. mine",
        "write `<document>` here, mine, and `</document>` there",
        "```\ncode\n```\nmine",
        "```\r\ncode\r\n```\r\nmine",
    ],
)
def test_what_a_person_adds_is_typed(text):
    assert not is_observation(text)
    assert "mine" in typed(text)


@pytest.mark.parametrize(
    "block",
    [
        "`theirs`",
        "``a ` theirs``",
        "```theirs```",
        "```py\ntheirs\n```",
        "~~~\ntheirs\n~~~",
        "````\n```\ntheirs\n```\n````",
        "```\nprint('```')\ntheirs\n```",
        '<document index="1">theirs</document>',
        "<DOCUMENT>theirs</DOCUMENT>",
        "<context><context>a</context>theirs</context>",
        "<document>a</document>theirs</document>",
        "<tool_result>theirs</tool_result>",
    ],
)
def test_code_and_wrappers_are_not_typed(block):
    assert typed(f"before\n{block}\nafter") == "before\n\nafter"


@pytest.mark.parametrize("opening", ["```", "<document>"])
def test_a_block_left_open_runs_to_the_end(opening):
    assert typed(f"before\n{opening}\ntheirs") == "before\n"


def test_a_flood_of_fences_does_not_turn_the_rest_into_typed_text():
    assert "theirs" not in typed("```\na\n```\n" * 5000 + "```\ntheirs\n```")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(["`", "```", "~~~", "<doc>", "</doc>", "<output>", "\n", " ", "a"])).map("".join))
def test_spans_are_ordered_and_within_the_text(text):
    edges = [0, *(edge for span in typed_spans(text) for edge in span), len(text)]
    assert edges == sorted(edges)
