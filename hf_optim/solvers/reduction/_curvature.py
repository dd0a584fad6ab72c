"""The Hessian's eigenvalues before and after a reduction."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hf_optim._extras import require
from hf_optim._options import COUNT, DECAY_RATE, WHOLE, optional
from hf_optim.solvers._inputs import as_number, check_size
from hf_optim.solvers.reduction._linear import Jacobian, Operator, gradient_and_hessian, matrix_of
from hf_optim.solvers.reduction._metric import MAX_DENSE, Preconditioner, metric_times
from hf_optim.solvers.reduction._variables import Map, Objective, check_problem, flatten, reduced, scalar

_NOT_FINITE = "The Hessian is not finite at `x`. `f` and `mapping` must be twice differentiable there."


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The curvature of one objective in one metric.

    Attributes:
        eigenvalues: In ascending order.
        largest: The smoothness β. Gradient descent is safe with a step of 1/β.
        smallest: The smallest that does not count as zero: at a minimum, the Polyak-Łojasiewicz constant μ. It is NaN
            if only the top of the spectrum was asked for.
        condition_number: β/μ. It is NaN unless μ is positive.
        flat_directions: How many of `eigenvalues` counted as zero, and so are left out of μ and the condition number.
    """

    eigenvalues: NDArray[np.float64]
    largest: float
    smallest: float
    condition_number: float
    flat_directions: int = 0


@dataclass(frozen=True, eq=False)
class Curvature:
    """The spectra at (x, Ψ(x)).

    Attributes:
        joint: Of ∇²f, in x and u together.
        reduced: Of ∇²F.
        preconditioned: Of ∇²F in the pullback metric: the generalised eigenvalues of (∇²F, R).
    """

    joint: Spectrum
    reduced: Spectrum
    preconditioned: Spectrum


@torch.enable_grad()
def curvature(
    f: Objective, mapping: Map, x: Any, *, top: int | None = None, zero_below: float | None = None, seed: int = 0
) -> Curvature:
    """The curvature of f, and of F(x) = f(x, Ψ(x)) with and without the pullback metric.

    Args:
        f: As in `minimize`.
        mapping: As in `minimize`.
        x: The point. Condition numbers mean something only at a minimum.
        top: Find only this many of the largest eigenvalues, by Lanczos' method, which forms no matrix and needs SciPy.
            Without it, x and Ψ(x) may have 4,096 entries together.
        zero_below: Eigenvalues under this share of the largest magnitude are flat directions, and do not count.
            By default, the square root of the precision of `x`.
        seed: Of Lanczos' first vector.
    """
    check_problem(f, mapping)
    optional(COUNT).check("top", top)
    optional(DECAY_RATE).check("zero_below", zero_below)
    WHOLE.check("seed", seed)
    if top is not None and zero_below is not None:
        raise ValueError("`zero_below` needs the whole spectrum. Remove it, or `top`.")
    point, layout = flatten("x", x)
    point = point.detach().requires_grad_()
    value, u, u_layout = reduced(f, mapping, layout, point)
    as_number("f", value)
    both = torch.cat([point, u]).detach().requires_grad_()
    if top is None:
        check_size("The number of variables", len(both), MAX_DENSE, "Ask for the largest eigenvalues with `top`.")
    elif top >= len(point):
        raise ValueError(f"`top` must be below the size of `x`, {len(point)}. Leave it out to get all eigenvalues.")
    joint_value = scalar("f", f(layout.unflatten(both[: len(point)]), u_layout.unflatten(both[len(point) :])))
    joint, hessian = gradient_and_hessian(joint_value, both)[1], gradient_and_hessian(value, point)[1]
    jacobian = Jacobian(u, point)
    if top is not None:
        largest = partial(_largest, top, seed)
        found = largest(joint, both), largest(hessian, point), largest(hessian, point, jacobian)
        return Curvature(*(Spectrum(values, float(values[-1]), np.nan, np.nan) for values in found))
    matrix, slope = matrix_of(hessian, point).double(), jacobian.dense().double()
    factor = torch.linalg.cholesky(torch.eye(len(point), device=point.device) + slope.T @ slope)
    divide = partial(torch.linalg.solve_triangular, factor, upper=False)
    share = torch.finfo(point.dtype).eps ** 0.5 if zero_below is None else zero_below
    matrices = matrix_of(joint, both).double(), matrix, divide(divide(matrix).T)
    return Curvature(*(_spectrum(matrix, share) for matrix in matrices))


def _spectrum(matrix: Tensor, zero_below: float) -> Spectrum:
    if not matrix.isfinite().all():
        raise FloatingPointError(_NOT_FINITE)
    values = torch.linalg.eigvalsh((matrix + matrix.T) / 2).cpu().numpy()
    nonzero = values[np.abs(values) > zero_below * np.abs(values).max()]
    largest, smallest = float(values[-1]), float(nonzero[0]) if len(nonzero) else 0.0
    return Spectrum(
        values, largest, smallest, largest / smallest if smallest > 0 else np.nan, len(values) - len(nonzero)
    )


def _largest(top: int, seed: int, hessian: Operator, like: Tensor, jacobian: Jacobian | None = None) -> Any:
    sparse = require("scipy.sparse.linalg", extra="solvers", purpose="Lanczos' method")
    precision = torch.finfo(like.dtype).eps ** 0.5

    def wrapped(operator: Operator) -> Any:
        def times(vector: NDArray[np.float64]) -> NDArray[np.float64]:
            return operator(torch.tensor(vector.ravel()).to(like)).cpu().double().numpy()

        return sparse.LinearOperator((len(like),) * 2, times, dtype=np.float64)

    metric = {}
    if jacobian is not None:
        inverse = partial(Preconditioner("cg", 1000, precision / 10), jacobian)
        metric = {"M": wrapped(partial(metric_times, jacobian)), "Minv": wrapped(inverse)}
    start = np.random.default_rng(seed).normal(size=len(like))
    if not (image := wrapped(hessian) @ start).any():  # which ARPACK refuses
        return np.zeros(top)
    if not np.isfinite(image).all():
        raise FloatingPointError(_NOT_FINITE)
    options = {"which": "LA", "v0": start, "tol": precision, "return_eigenvectors": False}
    return np.sort(sparse.eigsh(wrapped(hessian), top, **options, **metric))
