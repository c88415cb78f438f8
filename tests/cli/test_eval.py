import json
import time
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from pinfold.backends import tokens
from pinfold.cli import running
from pinfold.cli.lab import eval, train
from pinfold.compiler.ranking.weights import load_weights
from tests.support.runs import editing

app = typer.Typer()
app.command("eval")(eval.command)
app.add_typer(train.command, name="train")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def rows(*arguments):
    result = run("eval", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return {row["profile"]: row for row in json.loads(result.stdout)["rows"]}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs.jsonl").write_text("\n".join(json.dumps({"messages": editing(seed, 30)}) for seed in (1, 2)))
    return "runs.jsonl"


def test_profiles_and_baselines_stand_side_by_side(file):
    result = run("eval", file, "--window", 2500)
    for word in ("default", "learned", "sliding", "halving", "masking", "tokens sent", "prefill", "blind turns"):
        assert word in result.stdout
    assert "Turns: " in result.stderr


def test_json_has_totals_and_each_conversation(file):
    found = rows(file, "--window", 2500, "--profile", "default,off")
    default = found["default"]
    assert default["turns"] == sum(each["turns"] for each in default["conversations"]) == 60
    assert default["unfit_turns"] == 0 < found["off"]["unfit_turns"]
    assert default["tokens_sent"] < found["off"]["tokens_sent"]
    assert found["off"]["cost"] == found["off"]["worst_cost"] == 1 != default["cost"]
    assert default["worst_cost"] == max(each["cost"] for each in default["conversations"])


def test_figures_wait_for_a_slow_vocabulary_and_say_when_there_is_none(file, monkeypatch):
    def slowly(_):
        time.sleep(0.3)
        return SimpleNamespace(name="words", encode_ordinary=str.split)

    def unreachable(_):
        raise OSError

    for load, counted_by in ((slowly, "tiktoken"), (unreachable, "bytes")):
        with monkeypatch.context() as patch:
            patch.setattr(tokens.tiktoken, "get_encoding", load)
            count = tokens.TokenCounter()
            count.settle(0)
            for module in (eval, running):
                patch.setattr(module, "counter", lambda count=count: count)
            result = run("eval", file, "--profile", "halving", "--json")
        assert json.loads(result.stdout)["counted_by"] == counted_by
        assert ("estimated from bytes, so these figures" in result.stderr) == (counted_by == "bytes")


def test_a_conversation_is_read_from_the_log_and_sized_as_the_gateway_sized_it(rig):
    agent = rig.agent(tools=None)
    for _ in range(4):
        # Plain words, which the backend's tokenizer and ours count about alike. They differ on digits and paths.
        agent.step("The build ran to its end and all the tests in it have passed. " * 20)
    default = rows("--conversation", agent.id, "--url", rig.origin)["default"]
    assert default["turns"] == 4
    assert default["tokens_sent"] == pytest.approx(agent.get()["tokens_received"], rel=0.35)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("eval", "Give recorded conversations"),
        ("eval absent.json", "pinfold: absent.json: No such file"),
        ("eval runs.jsonl --model mine", "without a model"),
        ("eval runs.jsonl --profile nope", "no profile 'nope'"),
        ("eval runs.jsonl --profile agentic", "needs a model"),
        ("train policy runs.jsonl --window 99999", "No conversation outgrows"),
        ("train policy runs.jsonl --out runs.jsonl", "something other than weights"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(file, arguments, cause):
    result = run(*arguments.split())
    assert result.exit_code == 2
    assert cause in result.stderr


def test_training_is_reproducible_reports_held_out_figures_and_gives_a_usable_profile(file, tmp_path):
    first = run("train", "policy", file, "--window", 2500, "--out", "a.json")
    again = json.loads(run("train", "policy", file, "--window", 2500, "--out", "b.json", "--json").stdout)
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    assert again["version"] == load_weights(tmp_path / "a.json").version
    assert [row["variant"] for row in again["rows"]] == ["default", "ranking", "foresight", "branching"]
    assert "part1x" not in (tmp_path / "a.json").read_text()
    (tmp_path / "pinfold.toml").write_text(first.stdout[first.stdout.index("[profiles") :])
    assert rows(file, "--window", 2500, "--profile", "learned")["learned"]["over_window_turns"]
