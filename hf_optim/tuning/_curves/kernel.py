"""The covariance of learning curves, and the fitting of its parameters.

A score departs from its prior mean by the sum of

- three curves: one common to all configurations, one shared by similar ones (Matérn 3/2, a length for each
  hyperparameter) and one of its own, each a mixture of the shapes of `time_kernels`, and noise;
  all four times the prior's `spread` at that cell;
- a linear combination of the prior's `features`.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from hf_optim.tuning._curves.base import Array

# Typical variances, relative to a common size. Rows: common, similar, own. Columns: the shapes.
SHARES = np.array([[1.0, 1.0, 0.3, 0.03], [0.5, 0.5, 0.1, 0.03], [0.05, 0.1, 0.03, 0.03]])
NOISE_SHARE = 0.003
SIZE = 0.07**2
# Typical distances over which curves change: between configurations, and in `progress`.
LENGTH, BEND = 1.0, 0.5
# The standard deviations of the log-normal priors.
SIZE_WIDTH, SHARE_WIDTH, LENGTH_WIDTH, FEATURE_WIDTH = 1.0, 1.0, 0.7, 0.5
JITTER = 1e-8


class Prior(NamedTuple):
    mean: Array  # [N, T]
    spread: Array  # [N, T]
    features: Array  # [N, T, F]


class Cells(NamedTuple):
    """Observations; segments count from 0."""

    rows: Array
    segments: Array
    values: Array


def progress(segments: int) -> Array:
    """Time as learning curves feel it, from 0 before training to 1 at the end: early segments count for more."""
    return np.log1p(10 * np.arange(1, segments + 1) / segments) / np.log(11)


@lru_cache(4)
def time_kernels(segments: int) -> Array:
    """[4, T, T]: a level, a steady rise, smooth bends (Matérn 3/2) and a drift (Brownian motion)."""
    time = progress(segments)
    bends, _ = matern(time[:, None] / BEND, time[:, None] / BEND)
    return np.stack([np.ones_like(bends), np.outer(time, time), bends, np.minimum.outer(time, time)])


def matern(left: Array, right: Array) -> tuple[Array, Array]:
    """The kernel, and its derivative by minus half the squared distance."""
    distance = np.sqrt(3) * cdist(left, right)
    decay = np.exp(-distance)
    return (1 + distance) * decay, 3 * decay


@dataclass(frozen=True)
class Kernel:
    variances: Array  # as SHARES
    noise: float
    feature_variance: float
    lengths: Array  # [d]

    @classmethod
    def at(cls, point: Array) -> "Kernel":
        """The kernel whose parameters lie `point` prior standard deviations from the typical ones."""
        size, noise, features = point[:3]
        shares, lengths = np.split(point[3:], [SHARES.size])
        size = SIZE * np.exp(SIZE_WIDTH * size)
        return cls(
            size * SHARES * np.exp(SHARE_WIDTH * shares.reshape(SHARES.shape)),
            size * NOISE_SHARE * np.exp(SHARE_WIDTH * noise),
            np.exp(FEATURE_WIDTH * features),
            LENGTH * np.exp(LENGTH_WIDTH * lengths),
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
        likeness, _ = matern(self._configs / kernel.lengths, self._configs / kernel.lengths)
        identity = np.eye(len(self._run))
        curves = common + likeness[self._run][:, self._run] * similar + self._same * own + kernel.noise * identity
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
        likeness, slope = (part[self._run][:, self._run] for part in matern(scaled, scaled))
        at_segment = np.eye(self._length)[self._segments]
        by_time = np.stack([at_segment.T @ (by_curves * scope) @ at_segment for scope in (1, likeness, self._same)])
        shares = kernel.variances * np.tensordot(by_time, time_kernels(self._length), ((1, 2), (1, 2)))
        noise = kernel.noise * by_curves.trace()
        features = kernel.feature_variance * (by_covariance * self._linear).sum()
        pull = by_curves * slope * kernel.over_time(self._length)[1][self._segments][:, self._segments]
        x = scaled[self._run]
        lengths = 2 * (pull.sum(1) @ x**2 - (x * (pull @ x)).sum(0))
        head = [SIZE_WIDTH * (shares.sum() + noise), SHARE_WIDTH * noise, FEATURE_WIDTH * features]
        return value, point + np.concatenate([head, SHARE_WIDTH * shares.ravel(), LENGTH_WIDTH * lengths])


def fit_kernel(configs: Array, prior: Prior, cells: Cells) -> Kernel:
    """The most probable kernel, always sought from the typical one."""
    point = np.zeros(3 + SHARES.size + configs.shape[1])
    if len(cells.rows):
        loss, bounds = Evidence(configs, prior, cells).loss, [(-5, 5)] * len(point)
        point = minimize(loss, point, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 20}).x
    return Kernel.at(point)
