"""The method's inner loops, compiled by Numba. Nothing here checks its input.

They share one file because Numba's cache notices a change only in a function's own.
"""

import numpy as np
from numpy.typing import NDArray

from hf_optim._compiled import compiled
from hf_optim.solvers.birkhoff._checks import Matrix, Permutation

Integers = NDArray[np.int64]

# What a subtraction leaves below this is rounding error.
_ZERO = 1e-12
FREE = -1


@compiled
def complete(cost: Matrix, columns: Permutation, prices: Matrix) -> bool:
    """Give each free row a column by a shortest augmenting path, in place. False if the finite cells allow none.

    Each assigned row must hold the column where its `cost − prices` is lowest, and that stays so. A higher cost in
    another cell does not disturb it, so the next term of a decomposition takes O(n²) and not O(n³).
    """
    n = len(cost)
    owners, came_from, waiting, distances = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n), np.empty(n)
    for column in range(n):
        owners[column] = FREE
    for row in range(n):
        if columns[row] != FREE:
            owners[columns[row]] = row
    for start in range(n):
        if columns[start] != FREE:
            continue
        for column in range(n):
            distances[column], waiting[column] = np.inf, 1.0
        row, offset, nearest, end = start, 0.0, 0.0, FREE
        while row != FREE:
            nearest = np.inf
            for column in range(n):
                if waiting[column]:
                    distance = offset + cost[row, column] - prices[column]
                    if distance < distances[column]:
                        distances[column], came_from[column] = distance, row
                    if distances[column] < nearest or (distances[column] == nearest and owners[column] == FREE):
                        nearest, end = distances[column], column
            if nearest == np.inf:
                return False
            waiting[end], row = 0.0, owners[end]
            if row != FREE:
                offset = nearest - cost[row, end] + prices[end]
        for column in range(n):
            if not waiting[column]:
                prices[column] += distances[column] - nearest
        while end != FREE:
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
        columns[row], prices[row] = FREE, 0.0
        for column in range(n):
            left[row, column] = matrix[row, column]
            cost[row, column] = -score[row, column] if matrix[row, column] > _ZERO else np.inf
    for term in range(len(weights)):
        if not complete(cost, columns, prices):
            return term
        weights[term] = np.inf
        for row in range(n):
            permutations[term, row] = columns[row]
            if left[row, columns[row]] < weights[term]:
                weights[term], pivots[term] = left[row, columns[row]], row
        for row in range(n):
            left[row, columns[row]] -= weights[term]
            if left[row, columns[row]] <= _ZERO:
                cost[row, columns[row]], columns[row] = np.inf, FREE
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
        slope = (values[term] - mean) / total
        for row in range(n):
            slope -= gradient[row, permutations[term, row]]
        gradient[pivots[term], permutations[term, pivots[term]]] = slope
    return mean


@compiled
def frank_wolfe_step(matrix: Matrix, gradient: Matrix, barrier: Matrix, step_size: float) -> None:
    """Move `matrix`, in place, towards the permutation on which the gradient is lowest. `barrier` is 0 or ∞."""
    n = len(matrix)
    cost, columns, prices = np.empty((n, n)), np.empty(n, np.int64), np.empty(n)
    for row in range(n):
        columns[row], prices[row] = FREE, 0.0
        for column in range(n):
            cost[row, column] = gradient[row, column] + barrier[row, column]
    if complete(cost, columns, prices):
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
    """Of each term and the first, the worse has the difference shared among the cells that only it uses."""
    n = len(blame)
    for term in range(1, len(values)):
        moved, excess = 0, values[term] - values[0]
        for row in range(n):
            moved += permutations[term, row] != permutations[0, row]
        for row in range(n):
            if permutations[term, row] != permutations[0, row]:
                blame[row, permutations[term if excess > 0 else 0, row]] += (abs(excess) or tie) / moved
