"""The extension of a function of permutations to doubly stochastic matrices, as a torch loss, and its rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hf_optim._options import COUNT, WHOLE, optional
from hf_optim.solvers._inputs import as_number, as_tensor, check_callable, check_size
from hf_optim.solvers.birkhoff._checks import TERMS, Matrix, Permutation, as_permutation, as_square, check_items
from hf_optim.solvers.birkhoff._decomposition import Decomposition, Terms, barrier_of, draw_score
from hf_optim.solvers.birkhoff._kernels import backward, peel

Objective = Callable[[Permutation], Any]

_MAX_ITEMS_IN_FULL = 100
_SUM_TOLERANCE = 1e-3


def score_matrix(n: int, *, near: Any = None, seed: int = 0) -> Matrix:
    """A random score of the shape (n, n), for `decompose`, `extension` and `round_matrix`.

    Args:
        n: The number of items.
        near: A permutation that ranks first, before those that differ least from it.
        seed: Of the noise that breaks ties.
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
            if abs(sums[worst := np.abs(sums - 1).argmax()] - 1) > _SUM_TOLERANCE:
                raise ValueError(
                    f"{name} {worst} of `matrix` sums to {sums[worst]:.4g}, not to 1. Balance it with `sinkhorn`, or "
                    "set `max_terms`."
                )
    terms = Terms.empty(len(matrix), max_terms)
    if not (count := peel(matrix, score, *terms)):
        raise ValueError("No permutation lies on the positive entries of `matrix`. Pass a doubly stochastic one.")
    return Terms._make(part[:count] for part in terms)


def _values(f: Objective, terms: Terms) -> Matrix:
    check_callable("f", f, "a permutation")
    return np.array([as_number("f", f(permutation.copy())) for permutation in terms.permutations])
