import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pinfold.backends.compressor import WordCompressor
from tests.support.lingua import stand_in

PROSE = (
    "The team agreed that the invoice of $1,204.50 was really quite wrong, and that the script "
    "in /srv/billing/run_daily.py is not to be started before the audit ends. (pinned)\n"
    "It was a very long meeting and the notes never reached the wider group [pinfold: the rest is in m7]."
)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return stand_in(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def compressor(weights):
    return WordCompressor(weights)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("pinfold")]


def test_nothing_heavy_is_imported_before_the_first_use():
    code = (
        "import sys; from pinfold.backends.compressor import WordCompressor; WordCompressor('any').available;"
        "sys.exit(bool({'torch', 'llmlingua', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_missing_extra_is_reported_once(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "llmlingua", None)
    compressor = WordCompressor("any")
    assert not compressor.available
    assert compressor.compress(PROSE, 0.5) is None
    assert warnings(caplog) == ["Prose will not be compressed: the llmlingua extra is not installed."]


@pytest.mark.torch
@pytest.mark.usefixtures("weights")
def test_missing_weights_are_reported_once(tmp_path, caplog):
    compressor = WordCompressor(str(tmp_path))
    assert [compressor.compress(PROSE, 0.5) for _ in range(2)] == [None, None]
    assert not compressor.available
    [line] = warnings(caplog)
    assert f"{tmp_path} did not load" in line and "\n" not in line


@pytest.mark.torch
def test_a_model_of_another_kind_is_refused(weights, tmp_path, caplog):
    config = json.loads(Path(weights, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    assert WordCompressor(str(tmp_path)).compress(PROSE, 0.5) is None
    assert "not an LLMLingua-2 token classifier" in warnings(caplog)[0]


@pytest.mark.torch
def test_the_words_that_the_model_rates_lowest_are_cut_from_the_original(compressor):
    assert compressor.compress("It was a very long meeting about the yearly budget.", 0.6) == (
        "It long meeting about yearly budget."
    )


@pytest.mark.torch
def test_numbers_paths_negations_and_markers_survive_the_lowest_rate(compressor):
    short = compressor.compress(PROSE, 0.05)
    assert len(short) < 0.6 * len(PROSE)
    for kept in [
        "$1,204.50",
        "/srv/billing/run_daily.py",
        " not ",
        "never ",
        "(pinned)\n",
        "[pinfold: the rest is in m7]",
    ]:
        assert kept in short


@pytest.mark.torch
def test_a_lower_rate_keeps_less(compressor):
    assert len(compressor.compress(PROSE, 0.2)) < len(compressor.compress(PROSE, 0.8)) < len(PROSE)


@pytest.mark.torch
@pytest.mark.parametrize("odd", ["<|endoftext|>", "[PAD] [SEP]", "\ud83d", "\x00", "🦀" * 30, "x" * 300, "数据库"])
def test_odd_text_stays_and_the_prose_around_it_is_cut(compressor, odd):
    short = compressor.compress(f"{PROSE} {odd} {PROSE}", 0.3)
    assert odd in short
    assert "really" not in short


@pytest.mark.torch
def test_text_longer_than_the_models_window_is_cut_to_its_end(compressor):
    short = compressor.compress("\n".join([PROSE] * 40), 0.5)
    assert short.count("$1,204.50") == 40
    assert "really" not in short


@pytest.mark.torch
@pytest.mark.parametrize(
    ("text", "rate"), [("", 0.5), (" \n", 0.5), ("🦀", 0.5), ("(pinned)", 0.5), (PROSE, 1), (PROSE, 0)]
)
def test_there_is_no_result_when_nothing_can_be_cut(compressor, text, rate):
    assert compressor.compress(text, rate) is None
    assert compressor.available


@pytest.mark.torch
def test_loading_leaves_the_random_generators_alone(weights):
    import numpy

    before = random.getstate(), numpy.random.get_state()[1].tolist()
    assert WordCompressor(weights).compress(PROSE, 0.5)
    assert (random.getstate(), numpy.random.get_state()[1].tolist()) == before


@pytest.mark.torch
def test_threads_that_share_a_compressor_agree(weights, compressor):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(WordCompressor(weights).compress, [PROSE] * 8, [0.5] * 8)) == {
            compressor.compress(PROSE, 0.5)
        }
