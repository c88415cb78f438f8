"""The programs in `examples/`, run as they stand against a scripted model."""

import io
import runpy
import shutil
from pathlib import Path

import agents
import pytest

from pinfold.api.server import in_thread
from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from tests.support.auditing import watch_for_this_test
from tests.support.rig import WINDOW

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"

agents.set_tracing_disabled(True)


@pytest.fixture
def backend():
    return ScriptedBackend(WINDOW)


@pytest.fixture
def run(backend, tmp_path, _migrated_file, monkeypatch, capsys):
    """Runs an example, with the model's `replies` and what its user types, and gives what it printed."""
    database = f"sqlite:///{shutil.copy(_migrated_file, tmp_path / 'log.db')}"
    watch_for_this_test(database)
    with in_thread(backend.app) as origin:
        variables = {"OPENAI_BASE_URL": f"{origin}/v1", "ANTHROPIC_BASE_URL": origin, "PINFOLD_DATABASE": database}
        variables |= {"OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": "k", "MODEL": MODEL, "LANGSMITH_TRACING": "false"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

        def run(name, *replies, typed=""):
            backend.queue.extend(replies)
            monkeypatch.setattr("sys.stdin", io.StringIO(typed))
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
            assert not backend.queue and not backend.refused
            return capsys.readouterr().out

        yield run


def test_the_chat_streams_each_reply_under_its_pin(run, backend):
    assert run("openai_chat", "Ten euros.", "Twenty euros.", typed="One?\nTwo?\n").endswith("euros.\nTwenty euros.\n")
    assert "without its currency" in backend.received[1].text and "Ten euros." in backend.received[1].text


def test_the_support_bot_is_given_its_customers_state(run, backend):
    assert run("anthropic_support", "That is done already.") == "That is done already.\n"
    assert backend.received[0].api == "messages" and "refunded in full" in backend.received[0].text


def test_a_refund_over_the_limit_never_runs(run):
    refunds = [calling("refund", order=1042, amount=amount) for amount in (900, 200)]
    assert run("langchain_refunds", *refunds, "I gave 200.") == "Refunded 200 euros on order 1042.\nI gave 200.\n"


def test_the_log_reader_goes_through_several_windows(run, backend):
    reads = [calling("read_log", day=day) for day in range(1, 13)]
    assert run("pydantic_ai_logs", *reads, "Day 7, host-23.") == "Day 7, host-23.\n"
    assert all("of every failure" in call.text for call in backend.received)
    assert backend.received[-1].text.count("copied and checked") < 12 * 59


@pytest.mark.parametrize("answer", ["yes", "No, keep it."])
def test_the_mail_agent_asks_before_it_deletes(run, answer):
    replies = calling("list_mail"), calling("delete_mail", number=2), "As you wish."
    before, asked, after = run("openai_agents_mail", *replies, typed=f"Clear out the spam.\n{answer}\n").rpartition(
        "delete_mail"
    )
    assert asked and "Deleted:" not in before
    assert ("Deleted: You have won a cruise!" in after) == (answer == "yes")
