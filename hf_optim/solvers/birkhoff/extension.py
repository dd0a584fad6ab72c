"""The extension of a function of permutations to doubly stochastic matrices, and the decomposition behind it.

They share one file because Numba's cache notices a change only in a function's own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_optim.solvers.common import as_array, as_number, as_tensor, check_callable, check_size
from hf_optim.utils.imports import compiled
from hf_optim.utils.options import COUNT, WHOLE, Rule, optional

Permutation = NDArray[np.int64]
Matrix = NDArray[np.float64]
Mask = NDArray[np.bool_]

_MAX_ITEMS = 2_000
# One term alone has no gradient.
TERMS = Rule(lambda value: COUNT.holds(value) and value >= 2, "a whole number of at least 2")
Integers = NDArray[np.int64]
# What a subtraction leaves below this is rounding error.
_ZERO = 1e-12
_FREE = -1
Objective = Callable[[Permutation], Any]
_MAX_ITEMS_IN_FULL = 100
_SUM_TOLERANCE = 1e-3


def check_items(n: int) -> None:
    check_size("The number of items", n, _MAX_ITEMS, "Split the problem, or use a solver that is made for it.")


def as_square(name: str, value: Any, n: int | None = None, *, signed: bool = True) -> Matrix:
    """A copy, so that a later change of `value` does not reach it."""
    matrix = as_array(name, value, (n or "n", n or "n"))
    check_items(len(matrix))
    if not signed and (matrix < 0).any():
        raise ValueError(f"`{name}` is negative at {np.argwhere(matrix < 0)[0].tolist()}. No entry may be below 0.")
    return matrix.copy()


def as_permutation(name: str, value: Any, n: int) -> Permutation:
    items = value.tolist() if hasattr(value, "tolist") else value
    try:
        if sorted(items) == list(range(n)):
            return np.asarray(value if isinstance(value, np.ndarray) else items, dtype=np.int64)
    except TypeError:
        pass
    raise ValueError(f"`{name}` must hold each of the numbers 0 to {n - 1} once, got {items!r:.120}.")


def _as_mask(value: Any, n: int) -> Mask:
    mask = as_square("mask", value, n)
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("`mask` must hold only True, for the cells that a permutation may use, and False.")
    return mask == 1


# The method's inner loops, compiled by Numba. Nothing here checks its input.


@compiled
def _complete(cost: Matrix, columns: Permutation, prices: Matrix) -> bool:
    """Give each free row a column by a shortest augmenting path, in place. False if the finite cells allow none.

    Each assigned row must hold the column where its `cost − prices` is lowest, and that stays so. A higher cost in
    another cell does not disturb it, so the next term of a decomposition takes O(n²) and not O(n³).
    """
    n = len(cost)
    owners, came_from, unvisited, distances = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n), np.empty(n)
    for column in range(n):
        owners[column] = _FREE
    for row in range(n):
        if columns[row] != _FREE:
            owners[columns[row]] = row
    for start in range(n):
        if columns[start] != _FREE:
            continue
        for column in range(n):
            distances[column], unvisited[column] = np.inf, 1.0
        row, offset, nearest, end = start, 0.0, 0.0, _FREE
        while row != _FREE:
            nearest = np.inf
            for column in range(n):
                if unvisited[column]:
                    distance = offset + cost[row, column] - prices[column]
                    if distance < distances[column]:
                        distances[column], came_from[column] = distance, row
                    if distances[column] < nearest or (distances[column] == nearest and owners[column] == _FREE):
                        nearest, end = distances[column], column
            if nearest == np.inf:
                return False
            unvisited[end], row = 0.0, owners[end]
            if row != _FREE:
                offset = nearest - cost[row, end] + prices[end]
        for column in range(n):
            if not unvisited[column]:
                prices[column] += distances[column] - nearest
        while end != _FREE:
            row = came_from[end]
            owners[end] = row
            columns[row], end = end, columns[row]
    return True


@compiled
def peel(matrix: Matrix, score: Matrix, permutations: Integers, weights: Matrix, pivots: Integers) -> int:
    """Subtract the best-scored permutation on the positive entries, as much of it as fits, again and again.

    It fills the last three arguments as far as it gets, and returns the count. A pivot is the row in which a
    permutation met its smallest entry.
    """
    n = len(matrix)
    left, cost, columns, prices = np.empty((n, n)), np.empty((n, n)), np.empty(n, np.int64), np.empty(n)
    for row in range(n):
        columns[row], prices[row] = _FREE, 0.0
        for column in range(n):
            left[row, column] = matrix[row, column]
            cost[row, column] = -score[row, column] if matrix[row, column] > _ZERO else np.inf
    for term in range(len(weights)):
        if not _complete(cost, columns, prices):
            return term
        weights[term] = np.inf
        for row in range(n):
            permutations[term, row] = columns[row]
            if left[row, columns[row]] < weights[term]:
                weights[term], pivots[term] = left[row, columns[row]], row
        for row in range(n):
            left[row, columns[row]] -= weights[term]
            if left[row, columns[row]] <= _ZERO:
                cost[row, columns[row]], columns[row] = np.inf, _FREE
    return len(weights)


@compiled
def backward(permutations: Integers, weights: Matrix, pivots: Integers, values: Matrix, gradient: Matrix) -> float:
    """Return F = Σ α_k f_k / Σ α_k over the terms that have `values`, and write its gradient in the matrix.

    α_k is the matrix at term k's pivot cell, less the earlier terms that cross that cell. This is the backward pass
    through that recursion, so only pivot cells get a gradient.
    """
    n, total, mean = len(gradient), 0.0, 0.0
    for term in range(len(values)):
        total += weights[term]
    for term in range(len(values)):
        mean += weights[term] / total * values[term]
    for row in range(n):
        for column in range(n):
            gradient[row, column] = 0.0
    for term in range(len(values) - 1, -1, -1):
        weight_gradient = (values[term] - mean) / total
        for row in range(n):
            weight_gradient -= gradient[row, permutations[term, row]]
        gradient[pivots[term], permutations[term, pivots[term]]] = weight_gradient
    return mean


@compiled
def frank_wolfe_step(matrix: Matrix, gradient: Matrix, barrier: Matrix, step_size: float) -> None:
    """Move `matrix`, in place, towards the permutation on which the gradient is lowest. `barrier` is 0 or ∞."""
    n = len(matrix)
    cost, columns, prices = np.empty((n, n)), np.empty(n, np.int64), np.empty(n)
    for row in range(n):
        columns[row], prices[row] = _FREE, 0.0
        for column in range(n):
            cost[row, column] = gradient[row, column] + barrier[row, column]
    if _complete(cost, columns, prices):
        for row in range(n):
            for column in range(n):
                matrix[row, column] *= 1 - step_size
            matrix[row, columns[row]] += step_size


@compiled
def rescore(score: Matrix, anchor: Permutation, blame: Matrix, noise: Matrix) -> None:
    """Write a score that ranks `anchor` first, and its edits by how little their new cells are blamed."""
    n, highest = len(score), 1e-300
    for row in range(n):
        for column in range(n):
            highest = max(highest, blame[row, column])
    for row in range(n):
        for column in range(n):
            score[row, column] = -(blame[row, column] * (1 / highest) + 1e-6 * noise[row, column]) * (0.5 / n)
        score[row, anchor[row]] = 1.0


@compiled
def add_blame(blame: Matrix, permutations: Integers, values: Matrix, tie: float) -> None:
    """Compare each term with the first, and spread the difference over the cells that only the worse one uses."""
    n = len(blame)
    for term in range(1, len(values)):
        moved, excess = 0, values[term] - values[0]
        for row in range(n):
            moved += permutations[term, row] != permutations[0, row]
        for row in range(n):
            if permutations[term, row] != permutations[0, row]:
                blame[row, permutations[term if excess > 0 else 0, row]] += (abs(excess) or tie) / moved


# The decomposition.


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
    columns = np.full(len(cost), _FREE, np.int64)
    if not _complete(np.ascontiguousarray(cost, np.float64), columns, np.zeros(len(cost))):
        raise ValueError("`mask` allows no permutation. Allow more cells.")
    return columns


def barrier_of(mask: Any, n: int) -> Matrix:
    """0 where `mask` allows a cell, and ∞ elsewhere."""
    barrier = np.where(_as_mask(mask, n), 0, np.inf)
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


# The extension and its rounding.


def score_matrix(n: int, *, near: Any = None, seed: int = 0) -> Matrix:
    """A random score of the shape (n, n), for `decompose`, `extension` and `round_matrix`.

    Args:
        n: The number of items.
        near: A permutation that ranks first, before those that differ least from it.
        seed: Random seed for the noise that breaks ties.
    """
    COUNT.check("n", n)
    WHOLE.check("seed", seed)
    check_items(n)
    return draw_score(n, None if near is None else as_permutation("near", near, n), np.random.default_rng(seed))


def decompose(matrix: Any, score: Any, *, max_terms: int | None = None) -> Decomposition:
    """Birkhoff's decomposition, with the permutations taken in falling order of `Σ score[i, p[i]]`.

    That order does not depend on `matrix`, so each permutation's weight is a continuous function of it.

    Args:
        matrix: (n, n), doubly stochastic. With `max_terms` its sums are free, as a penalised network's are.
        score: (n, n). No two permutations should tie, as with `score_matrix`.
        max_terms: Stop after this many. None takes all, at most (n − 1)² + 1, and needs n ≤ 100.
    """
    permutations, weights, _ = _terms(matrix, score, max_terms)
    return Decomposition(permutations, weights)


def extension(f: Objective, matrix: Any, score: Any, *, max_terms: int | None = None) -> Tensor:
    """The mean of `f` over `decompose(matrix, score, max_terms=max_terms)`, differentiable once in `matrix`.

    It is Σ α_k f(p_k) / Σ α_k, and the divisor is 1 unless the decomposition is cut short.

    Args:
        f: From an array of n integers to a finite number. It needs no gradient.
        matrix: As in `decompose`.
        score: As in `decompose`.
        max_terms: As in `decompose`, but at least 2: the mean of one term has no gradient.

    Returns:
        A scalar on the device of `matrix`, in at least float32.
    """
    optional(TERMS).check("max_terms", max_terms)
    matrix = as_tensor("matrix", matrix, ("n", "n"))
    terms, gradient = _terms(matrix, score, max_terms), np.empty(matrix.shape)
    value = backward(*terms, _values(f, terms), gradient)
    return _WithGradient.apply(matrix.to(torch.promote_types(matrix.dtype, torch.float32)), value, gradient)


def round_matrix(f: Objective, matrix: Any, score: Any, *, max_terms: int | None = None) -> Permutation:
    """The decomposition's permutation with the lowest `f`, which never exceeds `extension` of the same arguments.

    Args:
        f: As in `extension`.
        matrix: As in `decompose`.
        score: As in `decompose`.
        max_terms: As in `decompose`.
    """
    terms = _terms(matrix, score, max_terms)
    return terms.permutations[_values(f, terms).argmin()].copy()


def sinkhorn(logits: Any, *, mask: Any = None, max_steps: int = 1000) -> Tensor:
    """exp(logits), with its rows and columns scaled in turn until they sum to 1. It is differentiable.

    Args:
        logits: (..., n, n). The result has at least float32.
        mask: (n, n), false in the cells that must be 0.
        max_steps: If these sweeps do not bring the sums to the dtype's precision, only the rows' are exact.
    """
    COUNT.check("max_steps", max_steps)
    logits = as_tensor("logits", logits)
    if logits.ndim < 2 or logits.shape[-1] != logits.shape[-2]:
        raise ValueError(f"`logits` must have the shape (..., n, n), got {tuple(logits.shape)}.")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if mask is not None:
        forbidden = barrier_of(mask, logits.shape[-1]) > 0
        logits = logits.masked_fill(torch.from_numpy(forbidden).to(logits.device), -torch.inf)
    for _ in range(max_steps):
        logits = logits.log_softmax(-2).log_softmax(-1)
        if (logits.detach().exp().sum(-2) - 1).abs().max() < 32 * torch.finfo(logits.dtype).eps:
            break
    return logits.exp()


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, value: float, gradient: Matrix) -> Tensor:
        ctx.gradient = matrix.new_tensor(gradient)
        return matrix.new_tensor(value)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return outer * ctx.gradient, None, None


def _terms(matrix: Any, score: Any, max_terms: int | None) -> Terms:
    optional(COUNT).check("max_terms", max_terms)
    matrix = as_square("matrix", matrix, signed=False)
    score = as_square("score", score, len(matrix))
    if max_terms is None:
        check_size("For the full decomposition, n", len(matrix), _MAX_ITEMS_IN_FULL, "Set `max_terms`.")
        for name, sums in (("Row", matrix.sum(1)), ("Column", matrix.sum(0))):
            worst = np.abs(sums - 1).argmax()
            if abs(sums[worst] - 1) > _SUM_TOLERANCE:
                raise ValueError(
                    f"{name} {worst} of `matrix` sums to {sums[worst]:.4g}, not to 1. Balance it with `sinkhorn`, or "
                    "set `max_terms`."
                )
    terms = Terms.empty(len(matrix), max_terms)
    count = peel(matrix, score, *terms)
    if not count:
        raise ValueError("No permutation lies on the positive entries of `matrix`. Pass a doubly stochastic one.")
    return Terms._make(part[:count] for part in terms)


def _values(f: Objective, terms: Terms) -> Matrix:
    check_callable("f", f, "a permutation")
    return np.array([as_number("f", f(permutation.copy())) for permutation in terms.permutations])
