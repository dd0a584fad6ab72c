"""A study as a few dozen numbers for each configuration: the input of the pretrained curve model.

No feature depends on which column is which hyperparameter, so one model serves every search space. After a change to
this file, train the model again with `benchmarks/pretrain_curves.py`.
"""

import numpy as np
from scipy.linalg import lapack
from scipy.special import ndtri

from hf_optim.tuning.curves import Array

# Differences of scores count linearly below this, and by their logarithm above it.
RESOLUTION = 0.0005
_LENGTH, _NOISE, _LEVEL_VARIANCE = 0.15, 0.15, 0.3
# Users put their ranges around the values that they expect to work, so the edges start this many deviations behind.
_EDGE_PENALTY, _EDGE_VARIANCE = 0.6, 0.1


def _signed_log(differences: Array) -> Array:
    return np.arcsinh(differences / RESOLUTION) / 3.5


def _shares_below(values: Array) -> Array:
    """Each value's rank, from 0 to 1. Equal values share one."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(values))


class Pool:
    """How alike the configurations are, and how near the edge of the space each lies."""

    def __init__(self, configs: Array) -> None:
        self._columns = configs.T[np.ptp(configs, axis=0) > 0].astype(np.float32)
        self.dimensions = max(len(self._columns), 1)
        distance = ((self._columns - 0.5) ** 2).sum(0) * 12 / self.dimensions
        self.edge = distance - distance.mean()
        self._rows: dict[int, Array] = {}

    def similarity(self, indices: Array) -> Array:
        """[len(indices), N]. An ANOVA kernel: agreement in a few hyperparameters counts, even if the rest differ."""
        if new := [index for index in indices.tolist() if index not in self._rows]:
            weight = min(1.5 / self.dimensions, 0.9)
            gaps = (self._columns[:, new, None] - self._columns[:, None]) / _LENGTH
            self._rows.update(zip(new, (1 - weight + weight * np.exp(-(gaps**2) / 2)).prod(0), strict=True))
        return np.array([self._rows[index] for index in indices.tolist()])


class Runs:
    """What the runs that have started show, of themselves and of the other configurations.

    `scores` is [N, T] with NaN where a segment was not run. `told` has the same scores, at least one, in their order.
    """

    def __init__(self, pool: Pool, scores: Array, told: Array, initial_score: float | None) -> None:
        self._pool, self._initial_score, self._records = pool, initial_score, np.maximum.accumulate(told)
        self.started = np.flatnonzero(~np.isnan(scores[:, 0]))
        self._segments, seen = scores.shape[1], ~np.isnan(scores[self.started])
        self._lengths = seen.sum(1)
        self._seen = seen[:, : self._lengths.max()]
        self._curves = np.where(self._seen, scores[self.started, : self._lengths.max()], 0.0)
        self._peaks = self._curves.max(1)
        self._leader = int(self._peaks.argmax())
        self.best = float(self._peaks[self._leader])
        self._first_quartiles = np.sort(self._curves[:, 0])[np.arange(5) * (len(self.started) - 1) // 4]
        self._similarity = pool.similarity(self.started)
        self._regressions = self._regress()

    def promising(self, count: int, untried: Array) -> Array:
        """Up to `count` of the `untried` configurations, by an upper confidence bound."""
        by_first, by_peak, _, deviation = self._regressions[:4, untried]
        return untried[np.argsort(-((by_first + by_peak) / 2 + deviation), kind="stable")[:count]]

    def features(self, indices: Array) -> Array:
        """[len(indices), features]."""
        run_of = np.full(len(self._pool.edge), -1)
        run_of[self.started] = np.arange(len(self.started))
        runs, own = run_of[indices], self._own_curves()
        by_study = self._whole_study(own)
        columns = [
            np.broadcast_to(by_study[:, None], (len(by_study), len(indices))),
            np.where(runs >= 0, own[:, runs], 0.0),
            self._regressions[:, indices],
            self._longer_runs(indices, runs),
        ]
        return np.concatenate(columns, dtype=np.float32).T

    def _regress(self) -> Array:
        """[6, N]: a Gaussian process over the configurations. A run that has started is predicted from the others."""
        started, edge, count = self.started, self._pool.edge, len(self.started)
        cross = self._similarity + _LEVEL_VARIANCE + _EDGE_VARIANCE * np.outer(edge[started], edge)
        factor = lapack.dpotrf(cross[:, started] + _NOISE * np.eye(count), lower=True)[0]
        whiten = lapack.dtrtri(factor, lower=True)[0]
        explained = whiten.astype(np.float32) @ cross
        # Ranks, with a floor: how badly a run diverged says nothing of the good ones. The last target keeps the unit.
        by_first, by_peak = (ndtri(_shares_below(scores)) for scores in (self._curves[:, 0], self._peaks))
        peaks = np.maximum(self._peaks, self._first_quartiles[1])
        targets = np.array([1.5 * np.maximum(by_first, -0.3) - 0.4, by_peak, peaks - peaks.mean()])
        prior = np.outer([-_EDGE_PENALTY, -_EDGE_PENALTY, 0.0], edge)
        whitened = (targets - prior[:, started]) @ whiten.T
        means = prior + whitened.astype(np.float32) @ explained
        variance = 1 + _LEVEL_VARIANCE + _EDGE_VARIANCE * edge**2 - np.einsum("ij,ij->j", explained, explained)
        precision = (whiten**2).sum(0)
        residuals = whitened @ whiten / precision
        means[:, started], variance[started] = targets - residuals, 1 / precision - _NOISE
        means[2] = _signed_log(means[2] + peaks.mean() - self.best)
        # How well the regression has predicted so far tells the network how far to trust it.
        skill = (targets[0] * means[0, started]).sum() / (count + 2)
        return np.array([*means, np.sqrt(np.maximum(variance, 0)), edge, np.full(len(edge), skill)])

    def _own_curves(self) -> Array:
        """[features, runs]: each run's shape, and its place among the runs that came as far."""
        curves, lengths, peaks = self._curves, self._lengths, self._peaks
        rows, latest = np.arange(len(curves)), lengths - 1
        first, last = curves[:, 0], curves[rows, latest]
        typical = self._first_quartiles[2]
        start = typical if self._initial_score is None else self._initial_score
        bends = (np.abs(np.diff(curves, 2)) * self._seen[:, 2:]).sum(1) / np.maximum(lengths - 2, 1)
        then, came_as_far = curves[:, latest], self._seen[:, latest]
        differences = [
            *(last - self.best, peaks - self.best, peaks - last, last - start, first - start, first - typical),
            *(last - curves[rows, earlier] for earlier in (np.maximum(latest - 1, 0), latest * 3 // 4, latest // 2, 0)),
            last - then.max(0),
            (last - then[self._leader]) * came_as_far[self._leader],
            bends,
        ]
        plain = [
            np.ones(len(curves)),
            lengths == 1,
            np.log(lengths),
            2 * lengths / self._segments,
            np.log1p(latest - curves.argmax(1)),
            np.log((then >= last).sum(0)) / 2,
            np.log(came_as_far.sum(0)) / 2,
            np.log(lengths / (1 + curves[self._leader].argmax())),
        ]
        return np.concatenate([_signed_log(np.array(differences)), plain])

    def _whole_study(self, own: Array) -> Array:
        count, segments, spent = len(self.started), self._segments, len(self._records)
        _, low, typical, high, highest = self._first_quartiles
        runners_up = np.sort(self._peaks)[::-1][[min(1, count - 1), min(4, count - 1)]]
        is_known = self._initial_score is not None
        start = typical if self._initial_score is None else self._initial_score
        differences = [
            *(self.best - runners_up),
            *(self.best - self._records[[spent // 4, spent // 2, spent * 3 // 4]]),
            *(self.best - start, typical - start, typical - low, high - typical, highest - typical),
            (self._peaks - self._curves[:, 0]).sum() / max((self._lengths > 1).sum(), 1),
        ]
        sizes = [segments, count, self._pool.dimensions, self._lengths.max(), 1 + (4 * self._lengths > segments).sum()]
        sizes += [spent / 4, (self.best - self._peaks <= 0.1 * (self.best - typical)).sum()]
        of_leader = own[[2, 8, 9, 12, 15, 16, 17, 20], self._leader]
        plain = [is_known, 4 * self.best - 2, np.log(1.001 - self.best) / 2]
        return np.concatenate([_signed_log(np.array(differences)), np.log(sizes) - 1.5, of_leader, plain])

    def _longer_runs(self, indices: Array, runs: Array) -> Array:
        """[features, len(indices)]: what became of the runs that went further, weighted by how alike they were."""
        curves, is_started = np.maximum(self._curves, self._first_quartiles[1]), runs >= 0
        # An untried configuration is compared from the first segment on.
        latest = np.where(is_started, self._lengths[runs] - 1, 0)
        longer = np.flatnonzero(self._lengths > 1)
        own, curves = curves[runs, latest], curves[longer]
        further = np.maximum(self._lengths[longer, None] - 1 - latest, 0)
        then = curves[:, latest]
        later_peaks = np.maximum.accumulate(curves[:, ::-1], axis=1)[:, ::-1]
        reached = later_peaks[:, np.minimum(latest + 1, curves.shape[1] - 1)]
        typical = self._first_quartiles[2]
        unlike = _signed_log(then - typical) - _signed_log(own - typical)
        weights = np.log1p(further / (latest + 1)) * self._similarity[longer][:, indices] ** 2
        weights *= np.where(is_started, np.exp(-3 * np.abs(unlike)), 1.0)
        total = weights.sum(0)
        outcomes = [
            _signed_log(reached - then),
            _signed_log(reached - self.best),
            np.log1p(further),
            unlike * is_started,
        ]
        return np.array([np.log(total + 1e-4) / 4 + 1, *(np.array(outcomes) * weights).sum(1) / (total + 1e-4)])
