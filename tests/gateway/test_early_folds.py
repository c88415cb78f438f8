"""A run folds where its agent would have compacted, and before a dearer price, even if the window has room."""

import pytest

from pinfold.core.prices import USUAL_PRICE, Price, Tariff
from pinfold.lab.scripted import ScriptedBackend
from tests.support.rig import build_log

POINT = 4000


@pytest.fixture
def roomy(serve, database):
    return serve(database, backend=ScriptedBackend(20 * POINT))


def largest_prompt(agent):
    return max(call.tokens for exchange in agent.work(14) for call in exchange.calls)


@pytest.mark.parametrize("told", [f"other-*=900, script*={POINT}, 90%", "70000, 5%"])
def test_a_run_folds_where_its_agent_would_have_compacted(roomy, told):
    assert POINT / 2 < largest_prompt(roomy.agent(run="r", **{"fold-at": told})) <= POINT


def test_only_a_run_folds_before_a_dearer_price(roomy):
    roomy.gateway.services.prices._configured["*"] = Tariff(USUAL_PRICE, [(POINT, Price(input=2, output=7))])
    assert largest_prompt(roomy.agent(run="r")) <= POINT < largest_prompt(roomy.agent())


def test_a_profiles_budget_overrides_the_agents_own_point(serve, database):
    rig = serve(database, backend=ScriptedBackend(20 * POINT), profiles={"default": {"budget": 10 * POINT}})
    assert largest_prompt(rig.agent(run="r", **{"fold-at": POINT})) > POINT


def test_an_early_fold_refuses_no_turn_that_fits_the_window(roomy):
    agent = roomy.agent(run="r", **{"fold-at": POINT})
    agent.messages[0] = {"role": "system", "content": build_log(0, 300)}
    assert largest_prompt(agent) > POINT
