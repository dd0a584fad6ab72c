"""Checks of permutations, masks and square matrices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim._options import COUNT, Rule
from hf_optim.solvers._inputs import as_array, check_size

Permutation = NDArray[np.int64]
Matrix = NDArray[np.float64]
Mask = NDArray[np.bool_]

MAX_ITEMS = 2_000
# One term alone has no gradient.
TERMS = Rule(lambda value: COUNT.holds(value) and value >= 2, "a whole number of at least 2")


def check_items(n: int) -> None:
    check_size("The number of items", n, MAX_ITEMS, "Split the problem, or use a solver that is made for it.")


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


def as_mask(value: Any, n: int) -> Mask:
    mask = as_square("mask", value, n)
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("`mask` must hold only True, for the cells that a permutation may use, and False.")
    return mask == 1
