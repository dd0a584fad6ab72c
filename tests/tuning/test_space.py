import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from hf_optim.tuning.space import Space


def test_yaml_and_optuna_describe_the_same_space():
    written = Space(
        {"lr": {"low": "1e-4", "high": 0.01, "log": True}, "r": {"low": 2, "high": 8, "step": 2}, "k": ["a", None]}
    )
    built = {"lr": FloatDistribution(1e-4, 0.01, log=True), "r": IntDistribution(2, 8, step=2)}
    assert written.describe() == Space({**built, "k": CategoricalDistribution(["a", None])}).describe()
    assert Space(written.describe()).distributions == written.distributions
    assert written.encode([{"lr": 1e-3, "r": 4, "k": 1}])[0] == pytest.approx([0, 1, 0.5, 1 / 3])


def test_a_pool_is_distinct_even_and_seeded():
    space = Space({"lr": {"low": 1e-8, "high": 1.0, "log": True}, "modules": [["q"], ["q", "v"]]})
    pool = space.pool(16, seed=0)
    assert pool == space.pool(16, seed=0) != space.pool(16, seed=1)
    assert np.histogram(np.log10([point["lr"] for point in pool]), 8, (-8, 0))[0].tolist() == [2] * 8
    assert {len(space.params(point)["modules"]) for point in pool} == {1, 2}


@pytest.mark.parametrize("size", [5, 6, 50])
def test_a_small_grid_is_not_repeated(size):
    pool = Space({"a": [1, 2], "b": {"low": 0.1, "high": 0.3, "step": 0.1}}).pool(size, seed=0)
    assert len({tuple(point.values()) for point in pool}) == len(pool) == min(size, 6)


def test_suggestions_exhaust_a_grid():
    space, tried = Space({"a": [1, 2, 3], "b": {"low": 1, "high": 3}}), []
    for _ in range(space.size):
        point = space.suggest(lambda seed: optuna.samplers.TPESampler(seed=seed, n_startup_trials=1), [0], tried)
        tried.append((point, point["b"]))
    assert len({tuple(point.values()) for point, _ in tried}) == 9


@pytest.mark.parametrize(
    "entry",
    [
        0.1,
        "fast",
        [],
        [1, 1],
        {"low": 1},
        {"low": 2, "high": 1},
        {"low": 0, "high": 1.0, "log": True},
        {"min": 0, "max": 1},
    ],
)
def test_a_bad_entry_is_refused_by_name(entry):
    with pytest.raises(ValueError, match="The space of `rate` is not valid"):
        Space({"rate": entry})


@pytest.mark.parametrize(
    ("entry", "is_wider"),
    [
        ({"low": 2, "high": 12, "step": 2}, True),
        ({"low": 3, "high": 13, "step": 2}, False),
        ({"low": 6, "high": 12, "step": 2}, False),
        ({"low": 2.0, "high": 12.0}, False),
        ([2, 4, 6, 8], False),
    ],
)
def test_a_wider_range_keeps_every_value_and_adds_the_new_ones_to_a_pool(entry, is_wider):
    earlier, space = Space({"r": {"low": 4, "high": 8, "step": 2}}).describe(), Space({"r": entry})
    assert space.covers(earlier) == is_wider
    if is_wider:
        assert space.pool_beyond(earlier, 64, seed=0) == [{"r": 2}, {"r": 10}, {"r": 12}]


def test_an_hp_space_needs_fixed_ranges():
    with pytest.raises(ValueError, match="`b` with several ranges"):
        Space(lambda trial: {"b": trial.suggest_int("b", 0, trial.suggest_int("a", 1, 5))})
