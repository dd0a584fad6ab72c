import json
import math
from dataclasses import astuple

import numpy as np
import pytest

from hf_optim.tuning.curves import Curves
from hf_optim.tuning.freeze_thaw import FreezeThaw, acquisition, estimated_regret, segment_charges, stopping_threshold
from hf_optim.tuning.gaussian_process import GaussianProcessSampler
from hf_optim.tuning.utility import Utility


class Known:
    """A sampler whose futures are `table`, or with chance 1 − `chance` all 0."""

    def __init__(self, table, chance=1.0):
        self.table, self.chance = np.array(table, dtype=float), chance

    def forecast(self, curves, order):
        return self

    def moments(self):
        return self.table, np.zeros_like(self.table)

    def sample(self, indices, count, rng):
        return self.table[indices, :, None] * (np.arange(count) < self.chance * count)


def known(table, budget, chance=1.0, **options):
    count, segments = np.shape(table)
    return FreezeThaw(np.linspace(0, 1, count)[:, None], segments, budget, sampler=Known(table, chance), **options)


def study(count=16, segments=5, seed=0, low=0.37, span=0.03):
    rng = np.random.default_rng(seed)
    configs = rng.random((count, 2))
    quality = np.exp(-8 * (configs[:, :1] - 0.6) ** 2) * (0.7 + 0.3 * configs[:, 1:])
    rise = 1 - np.exp(-2.5 * np.arange(1, segments + 1) / segments)
    return configs, low + span * (quality * rise + rng.normal(0, 0.01, (count, segments)))


def run(search, table, costs=None):
    while (index := search.ask()) is not None:
        segment = sum(entry.index == index for entry in search.history)
        search.tell(index, table[index][segment], 1.0 if costs is None else costs[index])
    return search


def test_the_threshold_has_the_worked_values_and_limits():
    thresholds = [stopping_threshold(p) for p in (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1)]
    assert thresholds == pytest.approx([0, 0.04095, 0.09595, 0.2, 0.34913, 0.50871, 1], abs=1e-5)
    assert [stopping_threshold(p, beta=1e-7) for p in (0.01, 0.99)] == pytest.approx([0.2, 0.2], abs=1e-5)
    assert [stopping_threshold(p, beta=1e5) for p in (0.49, 0.51)] == pytest.approx([0, 1], abs=1e-5)


def test_the_worked_example_of_the_acquisition():
    charges = segment_charges(Utility(0.5), 2, 10, np.zeros(2, int), np.ones(2), 3)
    gains, chances = acquisition(np.array([[0.52, 0.70, 0.71], [0.60, 0.61, 0.62]])[..., None], 0.5, charges)
    assert gains == pytest.approx([0.10, 0.05])
    assert chances.tolist() == [1, 1]
    assert estimated_regret(0.4, 0.45, 0.0) == pytest.approx(1 / 9)


@pytest.mark.parametrize(("chance", "choice"), [(0.25, None), (0.5, 1)])
def test_the_worked_example_of_the_stopping_rule(chance, choice):
    search = known([[0.5, 0.4, 0], [0.52, 0.70, 0.71], [0.60, 0.61, 0.62]], 10, chance, utility=Utility(0.5))
    search.tell(0, 0.5)
    search.tell(0, 0.4)
    assert [entry.utility for entry in search.history] == pytest.approx([0.45, 0.4])
    assert search.ask() == choice
    assert search.stop_reason == (None if choice else "more training is unlikely to be worth its cost")


@pytest.mark.parametrize(
    "utility", [Utility(0.3, power=0.5), Utility(0.2, power=2), Utility(stairs=[(0.7, 0.1)]), Utility()]
)
def test_the_acquisition_matches_a_transcription_of_the_formula(utility):
    futures = np.random.default_rng(0).random((4, 6, 40))
    done, costs, spent, budget, best = np.array([0, 2, 5, 1]), np.array([1, 0.5, 1, 3]), 8, 12, 0.7
    gains, chances = acquisition(futures, best, segment_charges(utility, spent, budget, done, costs, 6))
    for n in range(4):
        changes = [
            utility((spent + ahead * costs[n]) / budget, futures[n, done[n] : done[n] + ahead].max(0, initial=best))
            - utility(spent / budget, best)
            for ahead in range(1, 7 - done[n])
        ]
        assert gains[n] == pytest.approx(max(np.maximum(change, 0).mean() for change in changes))
        assert chances[n] == pytest.approx(max((change >= 0).mean() for change in changes))


@pytest.mark.parametrize(("budget", "choice"), [(2, 0), (3, 1)])
def test_horizons_beyond_the_budget_add_nothing(budget, choice):
    assert known([[0.3, 0.3, 0.3], [0.1, 0.1, 0.9]], budget).ask() == choice


def test_without_a_penalty_the_whole_budget_is_used_and_no_finished_run_is_picked():
    table = [[0.9, 0.9], [0.2, 0.1], [0.5, 0.4], [0.1, 0.1]]
    search = run(known(table, 7), table)
    assert (search.spent, search.stop_reason) == (7, "the budget is spent")
    assert [entry.index for entry in search.history[:4]] == [0, 0, 2, 2]  # Nothing gains: the nearest miss goes first.
    assert astuple(search.best)[:3] == (0, 1, 0.9)
    assert run(known(table, 99), table).stop_reason == "every configuration has finished or failed"


def test_running_configurations_are_not_offered_and_their_cost_is_set_aside():
    search = known([[0.2, 0.2], [0.9, 0.9], [0.5, 0.5]], 2)
    assert [search.ask(running) for running in ([], [1], [1, 2])] == [1, 2, None]
    assert search.stop_reason is None
    with pytest.raises(ValueError, match="pool has 3"):
        search.ask([3])


def test_the_shortlist_keeps_the_best_of_a_large_pool():
    table = np.random.default_rng(0).random((500, 1))
    assert known(table, 5).ask() == table.argmax()


def test_a_samplers_nan_is_ignored_in_the_past_and_refused_in_the_future():
    search = known([[math.nan, 0.9], *[[0.2, 0.2]] * 30], 5)
    search.tell(0, 0.1)
    assert search.ask() == 0
    with pytest.raises(ValueError, match="NaN for the future of configuration 1"):
        known([[0.5], [math.nan]], 5).ask()


def test_the_first_choice_is_by_lot():
    assert len({FreezeThaw(study()[0], 5, 30, seed=seed).ask() for seed in range(12)}) > 5


@pytest.mark.parametrize("failure", [None, math.nan])
def test_a_failed_run_is_paid_for_and_never_picked_again(failure):
    search = known([[0.9, 0.9], [0.1, 0.1]], 10, utility=Utility(0.5))
    search.tell(0, failure, 2)
    assert (search.best, search.spent, search.history[0].score, search.ask()) == (None, 2, 0, 1)
    with pytest.raises(ValueError, match="failed already"):
        search.tell(0, 0.5)


def test_failures_alone_do_not_stop_the_search():
    search = run(FreezeThaw(study(6)[0], 3, 20, utility=Utility(0.5)), [[None]] * 6)
    assert (search.spent, search.best) == (6, None)


def test_in_seconds_the_cheaper_of_equal_configurations_wins_even_untried():
    table = [[0.1, 0.1], [0.8, 0.8], [0.1, 0.1], [0.79, 0.79], [0.1, 0.1]]
    searches = [known(table, 200, utility=Utility(0.5), cost=unit) for unit in ("segments", "seconds")]
    for search in searches:
        search.tell(0, 0.1, 20)
        search.tell(4, 0.1, 1)
    assert [search.ask() for search in searches] == [1, 3]


def test_in_seconds_only_affordable_steps_are_offered_and_an_overrun_is_charged_as_the_budget():
    search = known([[0.1, 0.9], [0.1, 0.2]], 10, utility=Utility(0.01), cost="seconds")
    search.tell(0, 0.1, 6)
    search.tell(1, 0.1, 1)
    assert search.ask() == 1
    search.tell(1, 0.2, 50)
    assert search.history[-1].utility == pytest.approx(0.19)
    assert (search.ask(), search.stop_reason) == (None, "the budget is spent")


@pytest.mark.parametrize("model", ["pretrained", "gaussian_process", "with_past"])
def test_telling_alone_restores_a_study(model):
    configs, table = study(24, span=0.4)
    past = [Curves(*study(10, 3, seed=1, span=0.4))] if model == "with_past" else []

    def start():
        sampler = None if model == "pretrained" else GaussianProcessSampler(past)
        return FreezeThaw(configs, 5, 40, utility=Utility(0.001), sampler=sampler, cost="seconds")

    costs = 1 + configs[:, 1]
    whole = run(start(), table, costs).history
    assert len(whole) > 14
    for cut in (3, 13):
        restored = start()
        for entry in whole[:cut]:
            restored.tell(entry.index, entry.score, entry.cost)
        assert run(restored, table, costs).history == whole


@pytest.mark.parametrize(("seed", "sampler"), [(0, None), (1, None), (2, None), (0, GaussianProcessSampler())])
def test_a_small_study_in_a_narrow_band_finds_the_top_and_a_penalty_shortens_it(seed, sampler):
    configs, table = study(seed=seed)
    free, costly = (
        run(FreezeThaw(configs, 5, 30, utility=Utility(a), sampler=sampler, seed=seed), table) for a in (0, 2**-6)
    )
    assert free.best.score > table.max() - 0.001
    assert costly.history[-1].utility > Utility(2**-6)(1, table.max())
    assert costly.spent < free.spent == 30


@pytest.mark.parametrize(("count", "segments"), [(1, 1), (1, 4), (3, 1), (3, 3)])
@pytest.mark.parametrize("score", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("sampler", [None, GaussianProcessSampler()])
def test_degenerate_studies_run_to_their_end(count, segments, score, sampler):
    search = run(FreezeThaw(np.zeros((count, 1)), segments, 20, sampler=sampler), np.full((count, segments), score))
    assert search.spent == count * segments
    assert (search.curves.scores == score).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": [0.1, 0.2]}, r"`configs` must be \[configurations"),
        ({"configs": [[0.1], [32]]}, r"`configs\[1, 0\]` is 32"),
        ({"configs": [[math.nan]]}, "is nan"),
        ({"segments": 0}, "`segments` must be"),
        ({"budget": 0.5}, "`budget` of 0.5"),
        ({"cost": "hours"}, "`cost` must be one of"),
        ({"initial_score": 2.3}, "`initial_score` is 2.3"),
        ({"sampler": "gp"}, "must be a `CurveSampler`"),
        ({"sampler": GaussianProcessSampler}, "must be a `CurveSampler`"),
        ({"utility": 0.1}, "must be a `Utility`"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FreezeThaw(**{"configs": [[0.5]], "segments": 2, "budget": 5, **options})


@pytest.mark.parametrize(
    ("told", "message"),
    [((1, 0.5), "pool has 1"), ((-1, 0.5), "`index`"), ((0, 2.3), "Scale"), ((0, 0.5, -1), "`cost`")],
)
def test_a_bad_observation_is_refused_and_leaves_no_trace(told, message):
    search = FreezeThaw([[0.5]], 2, 5)
    with pytest.raises(ValueError, match=message):
        search.tell(*told)
    assert (search.history, search.spent) == ((), 0)


def test_a_state_replaces_what_was_told_and_keeps_failures():
    configs, table = study()
    search, restored = FreezeThaw(configs, 5, 12), FreezeThaw(configs, 5, 12)
    for index, score in ((3, 0.0), (3, None), (4, 0.0), (5, 0.38)):
        search.tell(index, score)
    restored.tell(9, 0.9)
    restored.load_state_dict(json.loads(json.dumps(search.state_dict())))
    np.testing.assert_array_equal(restored.curves.scores, search.curves.scores)
    assert run(restored, table).history == run(search, table).history
    with pytest.raises(ValueError, match="failed already"):
        restored.tell(3, 0.5)


def test_the_state_of_another_search_is_refused():
    with pytest.raises(ValueError, match="differs in `configs`"):
        FreezeThaw([[1], [0]], 2, 9).load_state_dict(FreezeThaw([[0], [1]], 2, 9).state_dict())
