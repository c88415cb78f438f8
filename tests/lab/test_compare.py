import asyncio
from dataclasses import replace

import pytest
from starlette.responses import JSONResponse

from pinfold.core.errors import ApiError
from pinfold.lab.scripted import ScriptedBackend, calling
from pinfold.lab.tasks import problems
from pinfold.lab.tasks.compare import Estimate, compare, cost, share
from pinfold.lab.tasks.episode import Load
from tests.support.bench import bench_on
from tests.support.solver import solve

WINDOW = 1500


def run(bench, tasks=("document",), profiles=("default",), episodes=3, pressure=2, **options):
    chosen = problems(tasks, episodes, 0, Load(WINDOW, pressure))
    return asyncio.run(compare(bench, chosen, profiles, pressure, progress=lambda *_: None, **options))


def refusal(status, message):
    return JSONResponse({"error": {"message": message}}, status)


@pytest.fixture
def backend():
    return ScriptedBackend(WINDOW, solve)


def test_the_cost_of_an_episode_includes_its_hidden_rounds(backend):
    (result,) = run(bench_on(backend), episodes=1)
    assert (result.score, result.rounds) == (1, 3)
    assert 0 < result.tokens - sum(call.tokens for call in backend.received) < 200


def test_a_sliding_window_costs_more_prefill_than_a_history_that_only_grows(backend):
    (grown,) = run(bench_on(backend), ["needles"], ["sliding"], 1, pressure=0.5)
    assert grown.prefill == pytest.approx(backend.received[-1].tokens, rel=0.15)
    (slid,) = run(bench_on(backend), ["needles"], ["sliding"], 1, pressure=3)
    assert slid.prefill > 2 * 3 * WINDOW


def test_a_baseline_keeps_to_a_window_that_is_smaller_than_the_backends():
    backend = ScriptedBackend(100_000, solve)
    bench = bench_on(backend, window=WINDOW)
    run(bench, ["store"], ["sliding"], 1)
    assert WINDOW / 2 < max(call.tokens for call in backend.received) < WINDOW


def test_an_outage_is_no_result_and_the_run_resumes_after_it(backend, tmp_path):
    bench, out = bench_on(backend), tmp_path / "results.jsonl"
    backend.queue.extend([solve] * 4 + [refusal(503, "Restarting.")])
    with pytest.raises(ApiError, match="Restarting"):
        run(bench, out=out)
    kept = out.read_bytes()
    out.write_bytes(kept + kept[:30])  # as a kill in the middle of a write leaves it
    backend.received.clear()
    assert [result.score for result in run(bench, out=out, jobs=2)] == [1, 1, 1]
    assert len(backend.received) == 2 * 3
    assert out.read_bytes().startswith(kept)
    assert len(out.read_bytes().splitlines()) == 3


def test_results_under_other_settings_are_never_mixed_in(backend, tmp_path):
    bench, out = bench_on(backend), tmp_path / "results.jsonl"
    run(bench, episodes=1, out=out)
    for other in (replace(bench, max_tokens=9), bench_on(backend, profiles={"default": {"recall": False}})):
        with pytest.raises(ValueError, match="other settings"):
            run(other, episodes=1, out=out)


def test_a_file_of_something_else_is_left_as_it_is(backend, tmp_path):
    (tmp_path / "notes").write_text("Buy milk")
    with pytest.raises(ValueError, match="line 1"):
        run(bench_on(backend), out=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "Buy milk"


def test_an_episode_that_overflows_fails_and_says_nothing_of_violations(backend):
    (result,) = run(bench_on(backend), ["rules"], ["off"], 1)
    assert (result.score, result.violated) == (0, None)
    assert "maximum context length" in result.error


def test_a_backend_that_refuses_tools_stops_the_run_with_the_remedy(backend):
    backend.queue.append(refusal(400, '"auto" tool choice requires --enable-auto-tool-choice'))
    with pytest.raises(ValueError, match="--no-tools"):
        run(bench_on(backend))
    run(replace(bench_on(backend), tools=False), episodes=1)
    assert "tools" not in backend.received[-1].body


def test_a_call_that_was_cut_off_is_not_sent_back_as_broken_json(backend):
    early = calling("submitAnswer")
    early["tool_calls"][0]["function"]["arguments"] = '{"answer": "The bro'
    backend.queue.append(early)
    (result,) = run(bench_on(backend), ["needles"], episodes=1, pressure=0.3)
    assert result.score == 1
    assert [call.arguments for message in backend.received[-1].messages for call in message.calls] == ["{}"]


def test_a_seed_fixes_every_call(backend):
    run(bench_on(backend), episodes=2)
    run(bench_on(backend), episodes=2)
    seeds = [call.body["seed"] for call in backend.received]
    assert seeds[:6] == seeds[6:]
    assert len(set(seeds)) == 6


def test_shares_have_wilsons_interval():
    assert share([1] * 8 + [0] * 2) == Estimate(80, 49, 94.3)
    assert share([0] * 10) == Estimate(0, 0, 27.8)


def test_costs_have_an_interval_from_two_episodes_on():
    assert cost([7]) == Estimate(7)
    estimate = cost([0, 2] * 50)  # a standard error of 0.1
    assert (estimate.low, estimate.mean, estimate.high) == pytest.approx((0.8, 1, 1.2), abs=0.03)


def test_a_backend_whose_calls_could_not_be_counted_is_refused():
    with pytest.raises(ValueError, match='API is "chat"'):
        bench_on(ScriptedBackend(4096), upstream_api="messages")
