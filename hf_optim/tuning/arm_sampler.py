"""The default tuner inside a MaxUCB arm: Bayesian optimisation for searches of a few trials."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy.spatial.distance import cdist
from scipy.special import ndtr, ndtri

from hf_optim.tuning.curves import Array

# A few trials cannot fit a kernel, so it is fixed. It was chosen apart from the tasks that the manual reports.
_LENGTH, _NOISE, _SPREAD_TRIALS = 0.25, 0.01, 3
_CANDIDATES = 512


class ArmSampler(BaseSampler):
    """An Optuna sampler that puts its first three trials far apart, and then maximises the expected improvement.

    An arm often gets only three or four trials, and is judged by them. TPE would draw them all at random.

    The model is a Gaussian process on the ranks of the results, so a diverged or failed trial does not distort it.
    Running trials are kept at a distance, and no point is offered twice while another can be found.

    Args:
        seed: Random seed.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._rng = np.random.default_rng(seed)
        self._random = RandomSampler(seed)

    def reseed_rng(self) -> None:
        self._rng = np.random.default_rng()
        self._random.reseed_rng()

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        # The latest trial's ranges, since a resumed study may have widened them.
        trials = [other for other in study.get_trials(deepcopy=False) if other.params]
        known = [other for other in trials if other.state == TrialState.COMPLETE] or trials
        return {name: entry for name, entry in known[-1].distributions.items() if not entry.single()} if known else {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._random.sample_independent(study, trial, param_name, param_distribution)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        trials = [other for other in study.get_trials(deepcopy=False) if search_space.keys() <= other.params.keys()]
        trials.sort(key=lambda other: not other.state.is_finished())
        sign = 1 if study.direction == StudyDirection.MAXIMIZE else -1
        finished = [other for other in trials if other.state.is_finished()]
        rewards = np.array([-math.inf if other.value is None else sign * other.value for other in finished])
        tried = np.array(
            [[entry.to_internal_repr(t.params[name]) for name, entry in search_space.items()] for t in trials]
        )

        candidates = self._candidates(list(search_space.values()), tried[rewards.argmax() if finished else 0])
        tried_rows, candidate_rows = _encode(search_space, tried), _encode(search_space, candidates)
        # The kernel shrinks with the spacing of the trials, so that a long search can resolve a narrow optimum.
        length = _LENGTH * math.sqrt(len(search_space)) / max(len(tried) / 6, 1) ** (1 / len(search_space))
        merit = expected_improvement(tried_rows / length, rewards, candidate_rows / length)
        merit[cdist(candidate_rows, tried_rows).min(1) < 1e-9] = -math.inf
        chosen = zip(search_space.items(), candidates[merit.argmax()].tolist(), strict=True)
        return {name: entry.to_external_repr(value) for (name, entry), value in chosen}

    def _candidates(self, entries: Sequence[Any], best: Array) -> Array:
        """[candidates, parameters]: half from the whole space, and half near the `best` point."""
        columns = []
        is_local = np.arange(_CANDIDATES) >= _CANDIDATES // 2
        for entry, centre in zip(entries, best, strict=True):
            anywhere = self._rng.random(_CANDIDATES)
            if isinstance(entry, CategoricalDistribution):
                stays = is_local & (self._rng.random(_CANDIDATES) < 0.7)
                columns.append(np.where(stays, centre, np.floor(anywhere * len(entry.choices))))
            else:
                nearby = _to_unit(entry, centre) + self._rng.normal(0, 0.1, _CANDIDATES)
                columns.append(_from_unit(entry, np.where(is_local, nearby, anywhere)))
        return np.column_stack(columns)


def expected_improvement(tried: Array, rewards: Array, candidates: Array) -> Array:
    """For each candidate. Points are in units of the kernel's length; those beyond `rewards` are still running.

    While there are too few rewards to learn from, this is the uncertainty alone, which grows with the distance.
    """
    covariance, cross = _matern(tried, tried) + _NOISE * np.eye(len(tried)), _matern(tried, candidates)
    deviation = np.sqrt(np.maximum(1 - (cross * (np.linalg.inv(covariance) @ cross)).sum(0), 1e-9))
    count = len(rewards)
    if count < _SPREAD_TRIALS:
        return deviation
    ranks = (rewards[:, None] > rewards).sum(1) + (rewards[:, None] == rewards).sum(1) / 2
    targets = ndtri(ranks / count)
    mean = np.linalg.solve(covariance[:count, :count], targets) @ cross[:count]
    z = (mean - targets.max()) / deviation
    return deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))


def _matern(left: Array, right: Array) -> Array:
    """The Matérn 5/2 kernel."""
    distance = math.sqrt(5) * cdist(left, right)
    return (1 + distance + distance**2 / 3) * np.exp(-distance)


def _encode(space: Mapping[str, Any], points: Array) -> Array:
    """Rows in which two choices lie as far apart as the two ends of a range."""
    columns = []
    for entry, values in zip(space.values(), points.T, strict=True):
        if isinstance(entry, CategoricalDistribution):
            columns.append(np.eye(len(entry.choices))[values.astype(int)] / math.sqrt(2))
        else:
            columns.append(_to_unit(entry, values))
    return np.column_stack(columns)


def _to_unit(entry: Any, values: Array) -> Array:
    if entry.log:
        return np.log(values / entry.low) / math.log(entry.high / entry.low)
    return (values - entry.low) / (entry.high - entry.low)


def _from_unit(entry: Any, shares: Array) -> Array:
    values = (
        entry.low * (entry.high / entry.low) ** shares if entry.log else entry.low + shares * (entry.high - entry.low)
    )
    if entry.step is not None:
        values = entry.low + np.rint((values - entry.low) / entry.step) * entry.step
    return values.clip(entry.low, entry.high)
