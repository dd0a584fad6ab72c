"""The default curve sampler, and the prior that it takes from past studies."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from hf_optim.tuning._curves.base import Array, Curves, Forecast, check_past, resample
from hf_optim.tuning._curves.kernel import SIZE, Cells, Kernel, Prior, fit_kernel, progress
from hf_optim.tuning._curves.posterior import Posterior, Squash

# Time is cubic in the observations, so beyond these counts the curves are thinned.
MOST_FITTED, MOST_CONDITIONED = 320, 1000
# The score that a run is expected to gain, before anything is known.
RISE = 0.05
# What no past study explains starts at this share of their spread.
PAST_SPREAD = 0.5
# Even where they all agree they may mislead, by this many widths of the `Squash`.
PAST_FLOOR = 0.7
GAIN = 0.3


class GaussianProcessSampler:
    """A Gaussian process over configurations and segments, which needs no training beforehand.

    Curves are expected to rise with diminishing returns, and to resemble those of similar configurations. How much,
    how noisily and which hyperparameters matter is fitted to the study as it grows.

    Args:
        past: Studies of related tasks in the same search space, with scores on a like scale. Their mean becomes the
            prior mean, and the ways in which they differ become part of the covariance. They may have other pools,
            other numbers of segments and any share of unobserved cells.
    """

    def __init__(self, past: Iterable[Curves] = ()) -> None:
        self._past = tuple(past)
        check_past(self._past)
        self._memory: dict[str, tuple[Hashable, Any]] = {}

    def forecast(self, curves: Curves, order: Array) -> Forecast:
        """The belief after `curves`, whose segments ran in `order`, as `CurveSampler.forecast` describes it."""
        check_past(self._past, curves.configs.shape[1])
        configs, length = curves.configs, curves.scores.shape[1]
        cells = _in_order(curves.scores, order)
        early = Cells(*(part[: _last_refit(len(order))] for part in cells))
        study = (configs.tobytes(), configs.shape, length, curves.initial_score)

        def fit() -> tuple[Prior, Squash, Kernel]:
            if self._past:
                prior, squash = self._remember("prior", study, lambda: _past_prior(self._past, curves))
            else:
                prior, squash = _plain_prior(len(configs), length, early, curves.initial_score)
            return prior, squash, fit_kernel(configs, prior, _prepare(early, squash, MOST_FITTED))

        prior, squash, kernel = self._remember("fit", (study, early.rows.tobytes(), early.values.tobytes()), fit)
        return Posterior(configs, prior, _prepare(cells, squash, MOST_CONDITIONED), kernel, squash)

    def _remember(self, name: str, key: Hashable, compute: Callable[[], Any]) -> Any:
        """`key` holds all that `compute` depends on, so this saves time and changes no result."""
        if name not in self._memory or self._memory[name][0] != key:
            self._memory[name] = key, compute()
        return self._memory[name][1]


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
    kernel = fit_kernel(pool, prior, _prepare(cells, squash, MOST_FITTED))
    posterior = Posterior(pool, prior, _prepare(cells, squash, MOST_CONDITIONED), kernel, squash)
    mean, deviation = (moment[matches] for moment in posterior.moments())
    return np.where(missing, squash.undo(mean), scores), missing * deviation


def _plain_prior(count: int, length: int, cells: Cells, initial_score: float | None) -> tuple[Prior, Squash]:
    if len(cells.rows):
        squash = Squash.of(cells.values[np.unique(cells.rows, return_index=True)[1]], cells.values.max())
    else:
        squash = Squash.of(np.array([0.5 if initial_score is None else initial_score]), 0)
    time = progress(length)
    mean = np.broadcast_to(squash.pivot + RISE * (time - time[0]), (count, length))
    return Prior(mean, np.ones_like(mean), np.zeros((count, length, 0))), squash


def _past_prior(past: tuple[Curves, ...], curves: Curves) -> tuple[Prior, Squash]:
    completed = [[resample(part, curves.scores.shape[1]) for part in complete(study, curves.configs)] for study in past]
    tables, doubts = np.stack(completed, axis=1)
    squash = Squash.of(tables[:, :, 0], tables.max((1, 2)).mean())
    tables = squash(tables)
    mean = tables.mean(0)
    # A new task may also gain more or less from training than any past one did.
    gain = GAIN * (mean - squash.pivot)
    features = np.stack([*((tables - mean) / np.sqrt(len(past))), gain], axis=-1)
    variance = (features**2).sum(-1) + (doubts**2).mean(0) + (PAST_FLOOR * squash.width) ** 2
    return Prior(mean, PAST_SPREAD * np.sqrt(variance / SIZE), features), squash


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


def _prepare(cells: Cells, squash: Squash, most: int) -> Cells:
    """Squash the scores and keep at most `most`: each run's latest, then its first, then ever finer grids."""
    keep = np.arange(len(cells.rows))
    if len(keep) > most:
        latest = np.zeros(cells.rows.max() + 1, dtype=int)
        np.maximum.at(latest, cells.rows, cells.segments)
        back = latest[cells.rows] - cells.segments
        coarseness = np.select([back == 0, cells.segments == 0], [2**31, 2**30], back & -back)
        # With very many runs, the latest segments alone would fill the quota and show nothing of a curve's shape.
        runs = np.random.default_rng(0).permutation(np.unique(cells.rows))
        longest = runs[np.argsort(-latest[runs], kind="stable")[: most // 2]]
        keep = np.sort(np.lexsort((-cells.values, -coarseness, ~np.isin(cells.rows, longest)))[:most])
    return Cells(cells.rows[keep], cells.segments[keep], squash(cells.values[keep]))
