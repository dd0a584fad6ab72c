"""Learning curves, and what a model of them must offer."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False, init=False)
class Curves:
    """The learning curves of one study.

    Args:
        configs: [N, d] hyperparameters scaled to [0, 1], categorical ones one-hot.
        scores: [N, T] scores in [0, 1] after each segment, higher being better, and NaN where it was never run.
        initial_score: The score before any training, if it is known.
    """

    configs: Array
    scores: Array
    initial_score: float | None

    def __init__(self, configs: ArrayLike, scores: ArrayLike, initial_score: float | None = None) -> None:
        pool, table = as_configs(configs), np.array(scores, dtype=float)
        if table.ndim != 2 or len(table) != len(pool) or not table.size:
            raise ValueError(f"`scores` must be [{len(pool)} configurations, segments], got shape {table.shape}.")
        outside = np.argwhere((table < 0) | (table > 1))
        if len(outside):
            row, column = outside[0]
            raise ValueError(f"`scores[{row}, {column}]` is {table[row, column]}. Scale scores to [0, 1].")
        if initial_score is not None and not 0 <= initial_score <= 1:
            raise ValueError(f"`initial_score` is {initial_score}. Scale it to [0, 1], as the other scores.")
        object.__setattr__(self, "configs", pool)
        object.__setattr__(self, "scores", table)
        object.__setattr__(self, "initial_score", None if initial_score is None else float(initial_score))


class Forecast(Protocol):
    """A distribution over every score of a study. Entries for segments that were already run are not read."""

    def moments(self) -> tuple[Array, Array]:
        """Each score's mean and standard deviation, [N, T]. They only draw up a shortlist, so rough ones do."""

    def sample(self, indices: Array, count: int, rng: np.random.Generator) -> Array:
        """[len(indices), T, count] whole curves. Different configurations need not be drawn jointly."""


@runtime_checkable
class CurveSampler(Protocol):
    """A model of learning curves for `FreezeThaw`."""

    def forecast(self, curves: Curves, order: Array) -> Forecast:
        """The forecast of all scores. It must depend on the arguments alone, or a resumed study will differ.

        Args:
            curves: The study so far.
            order: The configuration of each segment, in the order in which they were run.

        Returns:
            An object with `moments()`, which gives rough [N, T] means and standard deviations, and
                `sample(indices, count, rng)`, which gives [len(indices), T, count] curves.
        """


def as_configs(configs: ArrayLike) -> Array:
    pool = np.array(configs, dtype=float)
    if pool.ndim != 2 or not pool.size:
        raise ValueError(f"`configs` must be [configurations, hyperparameters], got shape {pool.shape}.")
    inside = (pool >= -1e-9) & (pool <= 1 + 1e-9)
    if not inside.all():
        row, column = np.argwhere(~inside)[0]
        raise ValueError(f"`configs[{row}, {column}]` is {pool[row, column]}. Scale each hyperparameter to [0, 1].")
    return pool


def check_past(past: tuple[Curves, ...], dimensions: int | None = None) -> None:
    """Refuse studies that are empty, or not all of one search space."""
    for number, study in enumerate(past):
        if not isinstance(study, Curves):
            raise TypeError(f"`past[{number}]` must be a `Curves`, got {type(study).__name__}.")
        if np.isnan(study.scores).all():
            raise ValueError(f"`past[{number}]` holds no score. Leave it out.")
        dimensions = dimensions or study.configs.shape[1]
        if study.configs.shape[1] != dimensions:
            raise ValueError(
                f"`past[{number}]` has {study.configs.shape[1]} columns of hyperparameters, where {dimensions} are "
                "expected. All studies must share one search space."
            )


def resample(table: Array, segments: int) -> Array:
    """Interpolate [N, any] curves at `segments` even shares of their length."""
    length = table.shape[1]
    position = np.clip(np.arange(1, segments + 1) * length / segments - 1, 0, length - 1)
    below, above = np.floor(position).astype(int), np.ceil(position).astype(int)
    return table[:, below] + (position - below) * (table[:, above] - table[:, below])
