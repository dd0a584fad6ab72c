import math

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from hf_optim.tuning.arm_sampler import ArmSampler, expected_improvement


def study(seed=0, direction="minimize"):
    return optuna.create_study(sampler=ArmSampler(seed), direction=direction)


def test_the_expected_improvement_is_that_of_scikit_learns_gaussian_process():
    rng = np.random.default_rng(0)
    tried, candidates = 3 * rng.random((4, 2)), 3 * rng.random((20, 2))
    targets = norm.ppf(np.array([1.5, 0.5, 3.5, 2.5]) / 4)
    peer = GaussianProcessRegressor(Matern(nu=2.5), alpha=0.01, optimizer=None).fit(tried, targets)
    mean, deviation = peer.predict(candidates, return_std=True)
    lead = mean - targets.max()
    expected = lead * norm.cdf(lead / deviation) + deviation * norm.pdf(lead / deviation)
    assert expected_improvement(tried, np.array([0.1, -math.inf, 50, 0.2]), candidates) == pytest.approx(expected)


@pytest.mark.parametrize("are_told", [True, False])
def test_the_first_trials_lie_far_apart_also_while_they_run(are_told):
    for seed in range(5):
        search, points = study(seed), []
        for _ in range(3):
            trial = search.ask()
            points.append(trial.suggest_float("x", 0, 1))
            if are_told:
                search.tell(trial, points[-1])
        assert np.diff(sorted(points)).min() > 0.24


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_it_finds_a_rate_beside_a_cliff_of_failures(direction, sign):
    def objective(trial):
        exponent = math.log10(trial.suggest_float("rate", 1e-7, 1e-1, log=True))
        loss = (exponent + 3.4) ** 2 + (trial.suggest_categorical("kind", ["a", "b", "c"]) != "b")
        return sign * loss if exponent < -2.5 else math.nan

    search = study(direction=direction)
    search.optimize(objective, 25)
    assert abs(search.best_value) < 0.01


def test_no_point_of_a_grid_comes_twice():
    space = {
        "rank": IntDistribution(1, 4, log=True),
        "dropout": FloatDistribution(0, 0.3, step=0.1),
        "bias": CategoricalDistribution([None, "all"]),
        "fixed": IntDistribution(7, 7),
    }
    search = study()
    for _ in range(32):
        search.tell(search.ask(space), 1.0)
    assert len({(t.params["rank"], round(t.params["dropout"], 3), t.params["bias"]) for t in search.trials}) == 32


def test_a_widened_range_is_searched():
    search = study(direction="maximize")
    search.optimize(lambda trial: trial.suggest_float("x", 0, 1), 4)
    search.optimize(lambda trial: trial.suggest_float("x", 0, 10), 5)
    assert search.best_value > 2
