import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from hf_optim.tuning import FreezeThaw, Utility
from hf_optim.tuning.features import Pool, Runs
from hf_optim.tuning.past import curve_sampler
from hf_optim.tuning.pretrained import horizons, improvement_chances, is_worth_more, reservation_values, shipped_weights
from tests.processes import ROOT
from tests.tuning.test_freeze_thaw import run


@pytest.fixture
def pretraining(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("pretrain_curves")


def test_horizons_reach_from_the_next_segment_to_the_last():
    assert horizons(np.array([0, 31]), 32).tolist() == [[0, 2, 7, 15, 31], [31] * 5]


def test_the_reservation_value_solves_its_equation():
    chances, gains = np.random.default_rng(0).dirichlet([9, 2, 1, 0.3], (3, 2)), np.array([0, 0.01, 0.1, 0.4])
    charges, spare = np.array([[0.001, 0.02], [0.002, np.inf], [0.3, 0.4]]), np.array([250, 50, 0])

    def root(chance, first, whole, tries):
        def surplus(value):
            rest = whole - first
            return chance @ np.maximum(gains - 0.9 * rest - value, 0) - first - 0.1 * rest - value / tries

        return brentq(surplus, -9, 9)

    expected = [
        max(root(chances[n, h], charges[n, 0], charges[n, h], tries) for h in range(2) if charges[n, h] < np.inf)
        for n, tries in enumerate([10, 2, 1])
    ]
    assert reservation_values(chances, gains, charges, spare) == pytest.approx(expected)
    assert expected[2] < 0 < expected[0]


def test_the_order_of_the_hyperparameters_does_not_matter():
    rng = np.random.default_rng(0)
    configs, scores = rng.random((9, 3)), np.where(np.arange(4) < np.arange(9)[:, None] % 4, rng.random((9, 4)), np.nan)
    first, second = (
        Runs(Pool(pool), scores, scores[~np.isnan(scores)], None).features(np.arange(9))
        for pool in (configs, 1 - configs[:, ::-1])
    )
    np.testing.assert_allclose(first, second, atol=1e-3)


def test_the_shipped_weights_fit_the_features_on_new_tasks(pretraining):
    """This fails if the features change and the model is not trained again."""
    examples = pretraining.new_examples(30, shipped_weights(), np.random.default_rng(123))
    chances, bins = improvement_chances(examples["features"], shipped_weights()), examples["bins"]
    loss = -np.log(np.take_along_axis(chances, bins[..., None], -1)).mean()
    frequencies = np.bincount(bins.ravel()) / bins.size
    assert loss < -0.85 * np.log(frequencies[bins]).mean()
    assert chances[..., 0].mean() == pytest.approx(frequencies[0], abs=0.06)


def test_pretraining_gives_the_network_that_the_package_runs_and_resumes(pretraining, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["pretrain_curves.py", "--output", str(tmp_path), "--tasks", "3", "3"])
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)  # it would outlast the test
    pretraining.main()
    file = tmp_path / "weights_seed0_3_3.safetensors"
    whole = file.read_bytes()
    file.unlink()
    pretraining.main()
    assert file.read_bytes() == whole

    network, features = pretraining.new_network(7), torch.randn(4, 7)
    expected = network(features).view(4, 5, -1).softmax(-1).detach()
    np.testing.assert_allclose(improvement_chances(features.numpy(), pretraining.weights_of(network)), expected, 1e-4)


def test_a_run_that_still_rises_goes_before_a_higher_one_that_is_flat():
    search = FreezeThaw([[0.2], [0.8]], 20, 100, initial_score=0.3)
    for flat, rising in zip([0.5, 0.51, 0.51, 0.509, 0.51], [0.34, 0.38, 0.42, 0.46, 0.49], strict=True):
        search.tell(0, flat)
        search.tell(1, rising)
    assert search.ask() == 1
    assert search.ask(running=[1]) == 0


def test_it_finds_the_few_runs_that_learn_and_then_stops():
    rng = np.random.default_rng(0)
    configs = rng.random((200, 3))
    gain = 0.3 * np.exp(-(((configs[:, :1] - 0.7) / 0.06) ** 2)) * (1 - 0.5 * configs[:, 1:2])
    table = 0.37 + gain * (1 - 0.7 ** np.arange(1, 21)) + rng.normal(0, 0.001, (200, 20))
    search = run(FreezeThaw(configs, 20, 300, utility=Utility(0.25), initial_score=0.37), table)
    assert search.best.score > table.max() - 0.03 and search.spent < 150
    assert search.stop_reason == "more training is unlikely to be worth its cost"


@pytest.mark.parametrize(
    ("peaks", "least_gain"),
    [
        ([0.551, 0.56, 0.57, 0.58, 0.6], 8 * 0.002),  # a gain of four times the spread
        ([0.4, 0.4, 0.4, 0.4, 0.6], 0.002),
        ([0.4] * 5, 0.002),  # runs that learnt nothing are alike, but are no flat top
    ],
)
def test_a_flat_top_raises_the_gain_that_is_worth_going_on_for(peaks, least_gain):
    scores, charges = np.array([*([0.4, peak, np.nan] for peak in peaks), [np.nan] * 3]), [[0.001, 0.011, np.inf]]
    answers = [is_worth_more(scores, np.array([[0, k * least_gain, 1]]), np.array(charges)) for k in (0.99, 1.01)]
    assert answers == [False, True]


@pytest.mark.parametrize(("penalty", "goes_on"), [(0, True), (0.01, False)])
def test_a_flat_top_stops_the_search_unless_the_next_segment_is_free(penalty, goes_on):
    search = FreezeThaw(np.linspace(0, 1, 9)[:, None], 9, 99, utility=Utility(penalty, stairs=[(0.05, 0.1)]))
    for index in range(5):
        for score in (0.4, 0.6, 0.6):
            search.tell(index, score)
    assert (search.ask() is not None) is goes_on


def test_a_pool_of_one_rising_run_is_no_flat_top():
    table = [0.9 * (1 - 0.8 ** np.arange(1, 11))]
    assert run(FreezeThaw([[0.5]], 10, 10, utility=Utility(0.02)), table).spent == 10


def test_a_high_price_does_not_stop_it_before_five_runs():
    search = run(FreezeThaw(np.linspace(0, 1, 9)[:, None], 2, 12, utility=Utility(1)), np.full((9, 2), 0.9))
    assert len({entry.index for entry in search.history}) == 5


def test_it_can_be_named_but_takes_no_past(tmp_path):
    assert curve_sampler("pretrained", [], tmp_path) is None
    with pytest.raises(ValueError, match="`past`"):
        curve_sampler("pretrained", [FreezeThaw([[0.5]], 2, 5).curves], tmp_path)
