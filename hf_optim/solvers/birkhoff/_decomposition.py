"""The decomposition that a score makes continuous, and the scores and matrices to use it on."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hf_optim.solvers.birkhoff._checks import Matrix, Permutation, as_mask
from hf_optim.solvers.birkhoff._kernels import FREE, complete


@dataclass(frozen=True, eq=False)
class Decomposition:
    """A matrix as `Σ weights[k] · P_k`, in falling order of score, where `P_k[i, permutations[k, i]] = 1`.

    Attributes:
        permutations: (terms, n).
        weights: (terms,), all positive.
    """

    permutations: NDArray[np.int64]
    weights: NDArray[np.float64]


class Terms(NamedTuple):
    """The arrays that the kernel `peel` fills."""

    permutations: NDArray[np.int64]
    weights: NDArray[np.float64]
    pivots: NDArray[np.int64]

    @classmethod
    def empty(cls, n: int, max_terms: int | None) -> Self:
        # Each term empties a cell.
        count = min(max_terms or n * n, n * n)
        return cls(np.empty((count, n), np.int64), np.empty(count), np.empty(count, np.int64))


def cheapest(cost: Matrix) -> Permutation:
    """The permutation of the least total cost. A cell that costs ∞ is forbidden."""
    columns = np.full(len(cost), FREE, np.int64)
    if not complete(np.ascontiguousarray(cost, np.float64), columns, np.zeros(len(cost))):
        raise ValueError("`mask` allows no permutation. Allow more cells.")
    return columns


def barrier_of(mask: Any, n: int) -> Matrix:
    """0 where `mask` allows a cell, and ∞ elsewhere."""
    barrier = np.where(as_mask(mask, n), 0, np.inf)
    cheapest(barrier)
    return barrier


def draw_score(n: int, near: Permutation | None, rng: np.random.Generator) -> Matrix:
    """Noise breaks ties. Another permutation loses at least 2 against `near`, and gains under 1/2 from the noise."""
    score = rng.random((n, n))
    if near is not None:
        score /= 2 * n
        score[np.arange(n), near] += 1
    return score


def balanced(matrix: Matrix, sweeps: int) -> Matrix:
    """Sinkhorn's scaling of the rows and columns towards sums of 1."""
    columns = np.ones(len(matrix))
    for _ in range(sweeps):
        rows = 1 / matrix.dot(columns)
        columns = 1 / rows.dot(matrix)
    return rows[:, None] * matrix * columns
