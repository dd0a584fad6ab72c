"""A model of learning curves: a Gaussian process, with a prior from past studies.

A score departs from its prior mean by the sum of

- three curves: one common to all configurations, one shared by similar ones (Matérn 3/2, a length for each
  hyperparameter) and one of its own, each a mixture of the shapes of `time_kernels`, and noise;
  all four times the prior's `spread` at that cell;
- a linear combination of the prior's `features`.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, cho_solve, cholesky, lapack
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from hf_optim.tuning.curves import Array, Curves, Forecast, check_past, resample

# Typical variances, relative to a common size. Rows: common, similar, own. Columns: the shapes.
_SHARES = np.array([[1.0, 1.0, 0.3, 0.03], [0.5, 0.5, 0.1, 0.03], [0.05, 0.1, 0.03, 0.03]])
_NOISE_SHARE = 0.003
_SIZE = 0.07**2
# Typical distances over which curves change: between configurations, and in `_warped_time`.
_LENGTH, _BEND = 1.0, 0.5
# The standard deviations of the log-normal priors.
_SIZE_WIDTH, _SHARE_WIDTH, _LENGTH_WIDTH, _FEATURE_WIDTH = 1.0, 1.0, 0.7, 0.5
JITTER = 1e-8
# The width of `Squash`: this share of the best score's lead, and at least `_MIN_SQUASH_WIDTH`.
_SQUASH, _MIN_SQUASH_WIDTH = 0.2, 0.03
# Where most runs learn nothing, a fitted Gaussian concludes that none will, and stops looking. So after k runs, an
# untried configuration strays further with probability odds / (k + 2 odds), by half the range of the scores so far,
# within these bounds on the standard deviation.
_ODDS, _SURPRISE_BOUNDS = 2.0, (0.01, 0.2)
# Time is cubic in the observations, so beyond these counts the curves are thinned.
_MAX_FITTED, _MAX_CONDITIONED = 320, 1000
# The score that a run is expected to gain, before anything is known.
_RISE = 0.05
# What no past study explains starts at this share of their spread.
_PAST_SPREAD = 0.5
# Even where they all agree they may mislead, by this many widths of the `Squash`.
_PAST_FLOOR = 0.7
# The standard deviation of a new task's gain from training, relative to that of the past studies.
_GAIN = 0.3


class Prior(NamedTuple):
    mean: Array  # [N, T]
    spread: Array  # [N, T]
    features: Array  # [N, T, F]


class Cells(NamedTuple):
    """Observations; segments count from 0."""

    rows: Array
    segments: Array
    values: Array


def _warped_time(segments: int) -> Array:
    """Logarithmic time, from 0 before training to 1 at the end: early segments count for more."""
    return np.log1p(10 * np.arange(1, segments + 1) / segments) / np.log(11)


@lru_cache(4)
def time_kernels(segments: int) -> Array:
    """[4, T, T]: a level, a steady rise, smooth bends (Matérn 3/2) and a drift (Brownian motion)."""
    time = _warped_time(segments)
    bends, _ = _matern(time[:, None] / _BEND, time[:, None] / _BEND)
    return np.stack([np.ones_like(bends), np.outer(time, time), bends, np.minimum.outer(time, time)])


def _matern(left: Array, right: Array) -> tuple[Array, Array]:
    """The Matérn 3/2 kernel, and its derivative with respect to minus half the squared distance."""
    distance = np.sqrt(3) * cdist(left, right)
    decay = np.exp(-distance)
    return (1 + distance) * decay, 3 * decay


@dataclass(frozen=True)
class Kernel:
    variances: Array  # laid out like `_SHARES`
    noise: float
    feature_variance: float
    lengths: Array  # [d]

    @classmethod
    def at(cls, point: Array) -> "Kernel":
        """The kernel whose parameters lie `point` prior standard deviations from the typical ones."""
        size, noise, features = point[:3]
        shares, lengths = np.split(point[3:], [_SHARES.size])
        size = _SIZE * np.exp(_SIZE_WIDTH * size)
        return cls(
            size * _SHARES * np.exp(_SHARE_WIDTH * shares.reshape(_SHARES.shape)),
            size * _NOISE_SHARE * np.exp(_SHARE_WIDTH * noise),
            np.exp(_FEATURE_WIDTH * features),
            _LENGTH * np.exp(_LENGTH_WIDTH * lengths),
        )

    def over_time(self, segments: int) -> Array:
        """[3, T, T]: the covariances of the common, the similar and the own curve."""
        return np.tensordot(self.variances, time_kernels(segments), 1)


class Evidence:
    """The observations' covariance and likelihood under any kernel."""

    def __init__(self, configs: Array, prior: Prior, cells: Cells) -> None:
        self._length = prior.mean.shape[1]
        self._segments = cells.segments
        started, self._run = np.unique(cells.rows, return_inverse=True)
        self._configs = configs[started]
        self._same = cells.rows[:, None] == cells.rows
        spread, features = prior.spread[cells.rows, cells.segments], prior.features[cells.rows, cells.segments]
        self._spreads, self._linear = np.outer(spread, spread), features @ features.T
        self.residuals = cells.values - prior.mean[cells.rows, cells.segments]

    def factor(self, kernel: Kernel) -> Array:
        """The lower Cholesky factor of the covariance."""
        common, similar, own = (part[self._segments][:, self._segments] for part in kernel.over_time(self._length))
        similarity, _ = _matern(self._configs / kernel.lengths, self._configs / kernel.lengths)
        identity = np.eye(len(self._run))
        curves = common + similarity[self._run][:, self._run] * similar + self._same * own + kernel.noise * identity
        covariance = self._spreads * curves + kernel.feature_variance * self._linear + JITTER * identity
        return cholesky(covariance, lower=True, check_finite=False)

    def loss(self, point: Array) -> tuple[float, Array]:
        """The negative log posterior of `Kernel.at(point)` up to a constant, and its gradient."""
        kernel = Kernel.at(point)
        factor = self.factor(kernel)
        weights = cho_solve((factor, True), self.residuals)
        value = self.residuals @ weights / 2 + np.log(factor.diagonal()).sum() + point @ point / 2

        lower = lapack.dpotri(factor, lower=True)[0]
        by_covariance = (lower + np.tril(lower, -1).T - np.outer(weights, weights)) / 2
        by_curves = by_covariance * self._spreads
        scaled = self._configs / kernel.lengths
        similarity, derivative = (part[self._run][:, self._run] for part in _matern(scaled, scaled))
        at_segment = np.eye(self._length)[self._segments]
        by_time = np.stack([at_segment.T @ (by_curves * scope) @ at_segment for scope in (1, similarity, self._same)])
        shares = kernel.variances * np.tensordot(by_time, time_kernels(self._length), ((1, 2), (1, 2)))
        noise = kernel.noise * by_curves.trace()
        features = kernel.feature_variance * (by_covariance * self._linear).sum()
        weighted = by_curves * derivative * kernel.over_time(self._length)[1][self._segments][:, self._segments]
        x = scaled[self._run]
        lengths = 2 * (weighted.sum(1) @ x**2 - (x * (weighted @ x)).sum(0))
        head = [_SIZE_WIDTH * (shares.sum() + noise), _SHARE_WIDTH * noise, _FEATURE_WIDTH * features]
        return value, point + np.concatenate([head, _SHARE_WIDTH * shares.ravel(), _LENGTH_WIDTH * lengths])


def fit_kernel(configs: Array, prior: Prior, cells: Cells) -> Kernel:
    """The most probable kernel, always sought from the typical one."""
    point = np.zeros(3 + _SHARES.size + configs.shape[1])
    if len(cells.rows):
        loss, bounds = Evidence(configs, prior, cells).loss, [(-5, 5)] * len(point)
        point = minimize(loss, point, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 20}).x
    return Kernel.at(point)


# The posterior.


class Squash(NamedTuple):
    """Compresses scores below `pivot`, so that how badly a run diverged does not set the scale of the good ones."""

    pivot: float
    width: float

    @classmethod
    def of(cls, first_scores: Array, best: float) -> "Squash":
        pivot = float(np.median(first_scores))
        return cls(pivot, max(_SQUASH * (float(best) - pivot), _MIN_SQUASH_WIDTH))

    def __call__(self, scores: Array) -> Array:
        shortfall = np.maximum(self.pivot - scores, 0)
        return np.maximum(scores, self.pivot) - self.width * np.log1p(shortfall / self.width)

    def undo(self, values: Array) -> Array:
        """Overwrites `values`, which are large when they are samples."""
        shortfall = (self.pivot - values) * (1 / self.width)
        # The cap only spares an overflow: such a score is clipped to 0 anyway.
        np.exp(shortfall.clip(0, 10, out=shortfall), out=shortfall)
        shortfall -= 1
        shortfall *= self.width
        values.clip(self.pivot, 1, out=values)
        values -= shortfall
        return values.clip(0, 1, out=values)


class Posterior:
    """A `Forecast`. `prior` and `cells` are in squashed scores."""

    def __init__(self, configs: Array, prior: Prior, cells: Cells, kernel: Kernel, squash: Squash) -> None:
        self._prior, self._cells, self._kernel, self._squash = prior, cells, kernel, squash
        length = prior.mean.shape[1]
        self._over_time = kernel.over_time(length)
        self._own_covariance = self._over_time.sum(0) + kernel.noise * np.eye(length)

        evidence = Evidence(configs, prior, cells)
        self._whiten = lapack.dtrtri(evidence.factor(kernel), lower=True)[0] if len(cells.rows) else np.eye(0)
        weights = self._whiten.T @ (self._whiten @ evidence.residuals)
        started, self._run = np.unique(cells.rows, return_inverse=True)
        self._similarity, _ = _matern(configs / kernel.lengths, configs[started] / kernel.lengths)
        self._untried = ~np.isin(np.arange(len(configs)), started)
        self._surprise_chance = _ODDS / (len(started) + 2 * _ODDS)
        seen = np.ptp(squash.undo(cells.values.copy())) if len(started) else 1.0
        self._surprise_shape = np.clip(seen / 2, *_SURPRISE_BOUNDS) * _warped_time(length)
        spread = prior.spread[cells.rows, cells.segments]
        self._features = kernel.feature_variance * prior.features[cells.rows, cells.segments]
        self._to_cells = self._over_time[:, :, cells.segments] * spread  # [3, T, cells]

        # The kernel is a sum of products, so the mean needs no [N T, cells] matrix.
        weighted = np.zeros((len(started), length))
        weighted[self._run, cells.segments] = weights * spread
        common, similar, own = weighted @ self._over_time
        shift = common.sum(0) + self._similarity @ similar
        shift[started] += own
        linear = prior.features.reshape(prior.mean.size, -1) @ (weights @ self._features)
        # At an observed cell, this is the score without its noise.
        self.mean = prior.mean + prior.spread * shift + linear.reshape(shift.shape)

    def deviation(self, indices: Array, segments: Array) -> Array:
        """[len(indices), len(segments)] standard deviations."""
        cells = np.ix_(indices, segments)
        variance = self._prior.spread[cells] ** 2 * self._own_covariance.diagonal()[segments]
        variance += self._kernel.feature_variance * (self._prior.features[cells] ** 2).sum(-1)
        return np.sqrt(np.maximum(variance - (self._explained(indices, segments) ** 2).sum(-1), JITTER))

    def moments(self) -> tuple[Array, Array]:
        """The deviation is exact at the last segment, and elsewhere in the prior's proportion to that."""
        count, length = self.mean.shape
        shape = self._prior.spread * np.sqrt(self._own_covariance.diagonal())
        everything = np.arange(count)
        deviation = shape * (self.deviation(everything, np.array([length - 1])) / shape[:, -1:])
        return self.mean, np.sqrt(deviation**2 + self._surprise_chance * self._surprise(everything) ** 2)

    def covariance(self, indices: Array) -> Array:
        """[len(indices), T, T], within each curve."""
        spread, features = self._prior.spread[indices], self._prior.features[indices]
        explained = self._explained(indices, np.arange(self.mean.shape[1]))
        prior = spread[:, :, None] * self._own_covariance * spread[:, None]
        return prior + self._kernel.feature_variance * features @ features.mT - explained @ explained.mT

    def sample(self, indices: Array, count: int, rng: np.random.Generator) -> Array:
        length = self.mean.shape[1]
        factors = np.linalg.cholesky(self.covariance(indices) + JITTER * np.eye(length)).astype(np.float32)
        # All configurations share the draws, so that luck does not choose among them.
        curves = factors @ rng.standard_normal((length, count), dtype=np.float32)
        curves += self.mean[indices, :, None].astype(np.float32)
        surprises = rng.standard_normal(round(self._surprise_chance * count), dtype=np.float32)
        curves[..., : len(surprises)] += self._surprise(indices)[..., None] * surprises
        return self._squash.undo(curves)

    def _surprise(self, indices: Array) -> Array:
        """[len(indices), T]: how far an untried configuration may stray, should it be unlike all that were tried."""
        return self._untried[indices, None] * self._prior.spread[indices] * self._surprise_shape

    def _explained(self, indices: Array, segments: Array) -> Array:
        """[len(indices), len(segments), cells]: covariances with the whitened observations."""
        common, similar, own = self._to_cells[:, segments]
        cross = self._similarity[indices][:, None, self._run] * similar
        cross += common
        row, cell = np.nonzero(indices[:, None] == self._cells.rows)
        cross[row, :, cell] += own.T[cell]
        cross *= self._prior.spread[np.ix_(indices, segments)][..., None]
        flat = cross.reshape(len(indices) * len(segments), -1)
        flat += self._prior.features[np.ix_(indices, segments)].reshape(len(flat), -1) @ self._features.T
        if flat.size:
            flat = blas.dtrmm(1.0, self._whiten, flat.T, lower=True, overwrite_b=True).T
        return flat.reshape(cross.shape)


# The curve sampler, and the prior that it takes from past studies.


class GaussianProcessSampler:
    """A Gaussian process over configurations and segments, which needs no training beforehand.

    Curves are expected to rise with diminishing returns, and to resemble those of similar configurations. How much,
    how noisily and which hyperparameters matter is fitted to the study as it grows. Low scores are compressed, and
    an untried configuration keeps a small chance of being unlike all that were tried; both help where most runs fail.
    Beyond 1000 observations the curves are thinned.

    Args:
        past: Studies of related tasks in the same search space, with scores on a like scale. Their mean becomes the
            prior mean, and the ways in which they differ become part of the covariance. They may have other pools,
            other numbers of segments and any share of unobserved cells.
    """

    def __init__(self, past: Iterable[Curves] = ()) -> None:
        self._past = tuple(past)
        check_past(self._past)
        self._cache: dict[str, tuple[Hashable, Any]] = {}

    def forecast(self, curves: Curves, order: Array) -> Forecast:
        """The forecast after `curves`, whose segments ran in `order`, as `CurveSampler.forecast` describes it."""
        check_past(self._past, curves.configs.shape[1])
        configs, length = curves.configs, curves.scores.shape[1]
        cells = _in_order(curves.scores, order)
        early = Cells(*(part[: _last_refit(len(order))] for part in cells))
        study = (configs.tobytes(), configs.shape, length, curves.initial_score)

        def fit() -> tuple[Prior, Squash, Kernel]:
            if self._past:
                prior, squash = self._cached("prior", study, lambda: _past_prior(self._past, curves))
            else:
                prior, squash = _plain_prior(len(configs), length, early, curves.initial_score)
            return prior, squash, fit_kernel(configs, prior, _prepare(early, squash, _MAX_FITTED))

        prior, squash, kernel = self._cached("fit", (study, early.rows.tobytes(), early.values.tobytes()), fit)
        return Posterior(configs, prior, _prepare(cells, squash, _MAX_CONDITIONED), kernel, squash)

    def _cached(self, name: str, key: Hashable, compute: Callable[[], Any]) -> Any:
        """`key` holds all that `compute` depends on, so this saves time and changes no result."""
        if name not in self._cache or self._cache[name][0] != key:
            self._cache[name] = key, compute()
        return self._cache[name][1]


def complete(study: Curves, configs: Array) -> tuple[Array, Array]:
    """The scores that `study` saw or would expect for `configs`, and their standard deviations; both [N, its T]."""
    known = {row.tobytes(): index for index, row in enumerate(study.configs)}
    same_pool = np.array_equal(study.configs, configs)
    matches = np.arange(len(configs)) if same_pool else np.array([known.get(row.tobytes(), -1) for row in configs])
    scores = np.where(matches[:, None] >= 0, study.scores[matches], np.nan)
    missing, length = np.isnan(scores), scores.shape[1]
    if not missing.any():
        return scores, np.zeros_like(scores)

    pool = np.concatenate([study.configs, configs[matches < 0]])
    matches[matches < 0] = np.arange(len(study.configs), len(pool))
    rows, segments = np.nonzero(~np.isnan(study.scores))
    cells = Cells(rows, segments, study.scores[rows, segments])
    prior, squash = _plain_prior(len(pool), length, cells, study.initial_score)
    kernel = fit_kernel(pool, prior, _prepare(cells, squash, _MAX_FITTED))
    posterior = Posterior(pool, prior, _prepare(cells, squash, _MAX_CONDITIONED), kernel, squash)
    mean, deviation = (moment[matches] for moment in posterior.moments())
    return np.where(missing, squash.undo(mean), scores), missing * deviation


def _plain_prior(count: int, length: int, cells: Cells, initial_score: float | None) -> tuple[Prior, Squash]:
    if len(cells.rows):
        squash = Squash.of(cells.values[np.unique(cells.rows, return_index=True)[1]], cells.values.max())
    else:
        squash = Squash.of(np.array([0.5 if initial_score is None else initial_score]), 0)
    time = _warped_time(length)
    mean = np.broadcast_to(squash.pivot + _RISE * (time - time[0]), (count, length))
    return Prior(mean, np.ones_like(mean), np.zeros((count, length, 0))), squash


def _past_prior(past: tuple[Curves, ...], curves: Curves) -> tuple[Prior, Squash]:
    completed = [[resample(part, curves.scores.shape[1]) for part in complete(study, curves.configs)] for study in past]
    tables, deviations = np.stack(completed, axis=1)
    squash = Squash.of(tables[:, :, 0], tables.max((1, 2)).mean())
    tables = squash(tables)
    mean = tables.mean(0)
    # A new task may also gain more or less from training than any past one did.
    gain = _GAIN * (mean - squash.pivot)
    features = np.stack([*((tables - mean) / np.sqrt(len(past))), gain], axis=-1)
    variance = (features**2).sum(-1) + (deviations**2).mean(0) + (_PAST_FLOOR * squash.width) ** 2
    return Prior(mean, _PAST_SPREAD * np.sqrt(variance / _SIZE), features), squash


def _in_order(scores: Array, order: Array) -> Cells:
    rows = np.asarray(order, dtype=int)
    by_row = np.argsort(rows, kind="stable")
    segments = np.empty_like(rows)
    segments[by_row] = np.arange(len(rows)) - np.searchsorted(rows[by_row], rows[by_row])
    return Cells(rows, segments, scores[rows, segments])


def _last_refit(count: int) -> int:
    """The kernel is fitted anew whenever the study has grown by a fifth."""
    size = 0
    while (following := size + 1 + size // 5) <= count:
        size = following
    return size


def _prepare(cells: Cells, squash: Squash, limit: int) -> Cells:
    """Squash the scores and keep at most `limit`: each run's latest, then its first, then ever finer grids."""
    keep = np.arange(len(cells.rows))
    if len(keep) > limit:
        latest = np.zeros(cells.rows.max() + 1, dtype=int)
        np.maximum.at(latest, cells.rows, cells.segments)
        back = latest[cells.rows] - cells.segments
        coarseness = np.select([back == 0, cells.segments == 0], [2**31, 2**30], back & -back)
        # With very many runs, the latest segments alone would fill the quota and show nothing of a curve's shape.
        runs = np.random.default_rng(0).permutation(np.unique(cells.rows))
        longest = runs[np.argsort(-latest[runs], kind="stable")[: limit // 2]]
        keep = np.sort(np.lexsort((-cells.values, -coarseness, ~np.isin(cells.rows, longest)))[:limit])
    return Cells(cells.rows[keep], cells.segments[keep], squash(cells.values[keep]))
