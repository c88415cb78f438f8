import json
import sys

import pytest
import typer
from typer.testing import CliRunner

from pinfold.api.server import in_thread
from pinfold.cli.lab import eval, train
from pinfold.lab import lines
from pinfold.lab.scripted import ScriptedBackend
from pinfold.lab.train_model.snapshots import SnapshotRecord
from tests.support.bench import with_logprobs
from tests.support.solver import solve

app = typer.Typer()
app.command("eval")(eval.command)
app.command("rollout")(train.rollout_command)
app.add_typer(train.command, name="train")

SMALL = "--tasks document --episodes 2 --pressure 4"


@pytest.fixture(scope="module")
def upstream():
    with in_thread(ScriptedBackend(2048, lambda body: with_logprobs(body, solve(body))).app) as origin:
        yield origin


@pytest.fixture
def pinfold(upstream, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PINFOLD_UPSTREAM", upstream)
    return lambda line: CliRunner().invoke(app, line, catch_exceptions=False)


def test_eval_gives_the_same_scores_as_a_table_as_json_and_as_a_plot(pinfold, tmp_path):
    line = f"eval {SMALL} --profile default,sliding --out results.jsonl"
    table = pinfold(f"{line} --plot plots/scores.svg")
    rows = [row.split()[:6] for row in table.stdout.splitlines() if row.startswith("document")]
    assert rows == [
        ["document", "default", "2", "0", "100", "(34.2-100)"],
        ["document", "sliding", "2", "0", "0", "(0-65.8)"],
    ]
    assert "Episodes: 4/4" in table.stderr
    assert all(word in (tmp_path / "plots/scores.svg").read_text() for word in ("document", "sliding", "Accuracy"))
    report = json.loads(pinfold(f"{line} --json").stdout)
    assert (report["model"], report["window"]) == ("scripted", 2048)
    assert [row["accuracy"]["mean"] for row in report["rows"]] == [100, 0]


def test_rollout_writes_snapshots_and_says_when_they_teach_nothing(pinfold, tmp_path):
    line = f"rollout {SMALL} --profile default --rollouts 2 --out s.jsonl"
    assert "which alone teach: 0 of 2" in pinfold(line).stdout
    assert {record.reward for record in lines.read(tmp_path / "s.jsonl", SnapshotRecord)} == {1}
    assert "already holds every group" in pinfold(line).stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"eval {SMALL} --profile slidin", "Choose from default"),
        (f"eval {SMALL} --plot scores.txt", ".svg"),
        (f"eval {SMALL} --extra-body [1]", "a JSON object"),
        (f"eval {SMALL} --max-tokens 2000", "half of the window"),
        ("eval --tasks rules --no-tools", "cannot run without tools"),
        ("eval --tasks needles --pressure nan", "--pressure"),
        ("rollout --out s.jsonl --profile sliding", "no profile 'sliding'"),
        ("train model absent.jsonl --model m --out o", "absent.jsonl"),
    ],
)
def test_bad_input_is_refused_with_its_cause(pinfold, line, cause):
    result = pinfold(line)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_training_without_the_extra_says_how_to_install_it(pinfold, monkeypatch):
    pinfold(f"rollout {SMALL} --profile default --rollouts 2 --out s.jsonl")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "which the train extra installs" in pinfold("train model s.jsonl --model m --out o").stderr
