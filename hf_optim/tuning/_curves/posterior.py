"""A Gaussian process over (configuration, segment), conditioned on what was observed."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from hf_optim.tuning._curves.base import Array
from hf_optim.tuning._curves.kernel import JITTER, Cells, Evidence, Kernel, Prior, matern, progress

# The width of `Squash`: this share of the best score's lead, and at least NARROWEST.
SQUASH, NARROWEST = 0.2, 0.03
# Where most runs learn nothing, a fitted Gaussian concludes that none will, and stops looking. So after k runs, an
# untried configuration strays further with chance ODDS / (k + 2 ODDS), by half the range of the scores so far, within
# these bounds on the standard deviation.
ODDS, SURPRISE_BOUNDS = 2.0, (0.01, 0.2)


class Squash(NamedTuple):
    """Compresses scores below `pivot`, so that how badly a run diverged does not set the scale of the good ones."""

    pivot: float
    width: float

    @classmethod
    def of(cls, first_scores: Array, best: float) -> "Squash":
        pivot = float(np.median(first_scores))
        return cls(pivot, max(SQUASH * (float(best) - pivot), NARROWEST))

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
        self._likeness, _ = matern(configs / kernel.lengths, configs[started] / kernel.lengths)
        self._untried = ~np.isin(np.arange(len(configs)), started)
        self._surprise_chance = ODDS / (len(started) + 2 * ODDS)
        seen = np.ptp(squash.undo(cells.values.copy())) if len(started) else 1.0
        self._surprise_shape = np.clip(seen / 2, *SURPRISE_BOUNDS) * progress(length)
        spread = prior.spread[cells.rows, cells.segments]
        self._features = kernel.feature_variance * prior.features[cells.rows, cells.segments]
        self._to_cells = self._over_time[:, :, cells.segments] * spread  # [3, T, cells]

        # The kernel is a sum of products, so the mean needs no [N T, cells] matrix.
        pull = np.zeros((len(started), length))
        pull[self._run, cells.segments] = weights * spread
        common, similar, own = pull @ self._over_time
        shift = common.sum(0) + self._likeness @ similar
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
        cross = self._likeness[indices][:, None, self._run] * similar
        cross += common
        row, cell = np.nonzero(indices[:, None] == self._cells.rows)
        cross[row, :, cell] += own.T[cell]
        cross *= self._prior.spread[np.ix_(indices, segments)][..., None]
        flat = cross.reshape(len(indices) * len(segments), -1)
        flat += self._prior.features[np.ix_(indices, segments)].reshape(len(flat), -1) @ self._features.T
        if flat.size:
            flat = blas.dtrmm(1.0, self._whiten, flat.T, lower=True, overwrite_b=True).T
        return flat.reshape(cross.shape)
