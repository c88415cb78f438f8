import asyncio
from statistics import fmean

import httpx2
import pytest

from pinfold.gateway.settings import Settings
from pinfold.lab.tasks import problems
from pinfold.lab.tasks.episode import Load
from pinfold.lab.tasks.play import Bench
from pinfold.lab.train_model.rollouts import Sampler
from tests.support.llama import TEMPLATE, Llama

pytestmark = [pytest.mark.live, pytest.mark.torch]


async def sample(llama):
    async with httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_keepalive_connections=0)) as network:
        bench = await Bench(Settings(upstream=llama.url), network, max_tokens=48, tools=False).ready()
        (problem,) = problems(["needles"], 1, 0, Load(bench.window, 0.1))
        return await Sampler(bench, "selfcompact", rollouts=6, budget=0, run="").sample(problem)


def test_an_update_on_real_rollouts_favours_the_better_ones(tmp_path):
    pytest.importorskip("peft", reason="Install the train extra.")
    from pinfold.lab.train_model import grpo

    with Llama(window=1024) as llama:
        records = asyncio.run(sample(llama)).records
    recipe = grpo.Recipe(llama.model, chat_template=TEMPLATE.read_text(), learning_rate=1e-4)
    report = grpo.train(records, recipe, tmp_path, progress=lambda *_: None)
    better, worse = ([m.after - m.before for m in report.snapshots if m.advantage * sign > 0] for sign in (1, -1))
    assert fmean(worse) < 0 < fmean(better)
    assert report.gap < 0.25  # the trainer scores the tokens that llama.cpp sampled, after the same prompt
