"""Preconditioned descent on the reduced objective, and that objective's curvature."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hf_optim.solvers.common import Run, SolverResult, as_number, check_size
from hf_optim.solvers.reduction.metric import (
    MAX_DENSE,
    METHODS,
    Jacobian,
    Layout,
    Map,
    Objective,
    Operator,
    Preconditioner,
    Variables,
    check_problem,
    derivative,
    flatten,
    gradient_and_hessian,
    matrix_of,
    metric_times,
    reduced,
    scalar,
)
from hf_optim.utils.imports import require
from hf_optim.utils.options import COUNT, DECAY_RATE, NOT_NEGATIVE, POSITIVE, WHOLE, one_of, optional

_MAX_HALVINGS = 100
_NOT_FINITE = "The Hessian is not finite at `x`. `f` and `mapping` must be twice differentiable there."


@dataclass(frozen=True, kw_only=True, eq=False)
class ReductionResult(SolverResult):
    """The history holds "value", "gradient_norm" and "step_size", from step 0.

    Attributes:
        x: The last iterate, laid out like `init`.
        eliminated: Ψ(x).
        value: f(x, Ψ(x)).
    """

    x: Variables
    eliminated: Variables
    value: float


class _Point(NamedTuple):
    x: Tensor
    value: Tensor
    u: Tensor
    u_layout: Layout


@torch.enable_grad()
def minimize(
    f: Objective,
    mapping: Map,
    init: Any,
    *,
    method: str = "cg",
    step_size: float | None = None,
    max_cg_steps: int | None = None,
    cg_tolerance: float | None = None,
    tolerance: float = 1e-6,
    max_steps: int | None = 1000,
    max_seconds: float | None = None,
    progress: bool = True,
) -> ReductionResult:
    """Minimise F(x) = f(x, Ψ(x)) by x ← x − η·R⁻¹∇F(x), with R = I + JᵀJ and J the Jacobian of Ψ.

    f and Ψ need second derivatives, which fused attention lacks: load a model with `attn_implementation="eager"`. A Ψ
    that is detached, or computed with NumPy, is refused. `tolerance` must suit the scale of f, and in float32 a good
    run often ends as "stalled". The step is Newton's only where the reduced Hessian is a multiple of R.

    Args:
        f: The objective f(x, u), written with torch. Each argument is a tensor or a dict of tensors.
        mapping: Ψ, from x to u: any function written with torch, or an `InnerMinimum`. Its graph must pass through a
            minimiser of f, or the result is only the best point on that graph.
        init: The first x.
        method: How R⁻¹ is applied, as in `precondition`; or "gradient", for plain gradient descent on F.
        step_size: η. None searches for it at each step, by halving from twice the last one.
        max_cg_steps: As in `precondition`.
        cg_tolerance: As in `precondition`.
        tolerance: It has "converged" once ‖∇F‖ is at most this, and "stalled" once the search cannot lower F.
        max_steps: Maximum number of steps. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        progress: Show a progress bar on a long run.

    Examples:
        >>> f = lambda x, u: x**2 + 2 * (u - x) ** 2
        >>> result = minimize(f, lambda x: x, 3.0, step_size=1.0)
        >>> result.x.item(), result.steps, result.stop_reason
        (0.0, 1, 'converged')
    """
    optional(POSITIVE).check("step_size", step_size)
    check_problem(f, mapping)
    one_of(*METHODS, "gradient").check("method", method)
    NOT_NEGATIVE.check("tolerance", tolerance)
    solve = Preconditioner(method, max_cg_steps, cg_tolerance)
    run = Run("Reduced descent", max_steps, max_seconds, progress)
    start, layout = flatten("init", init)

    def evaluate(x: Tensor) -> _Point:
        x = x.detach().requires_grad_()
        point = _Point(x, *reduced(f, mapping, layout, x))
        if not point.value.isfinite():
            remedy = "Lower `step_size`, or leave it to the search." if run.steps else "Choose another `init`."
            raise FloatingPointError(f"`f` returned {point.value.item()} at step {run.steps}. {remedy}")
        return point

    def record(point: _Point, length: float) -> Tensor:
        gradient = derivative(point.value, point.x)
        if not gradient.isfinite().all():
            raise FloatingPointError(
                f"The gradient is not finite at step {run.steps}. `f` and `mapping` must be smooth."
            )
        run.record(value=point.value, gradient_norm=gradient.norm(), step_size=length)
        return gradient

    point, length = evaluate(start), step_size or 0.5
    gradient = record(point, 0.0)
    for _ in run:
        direction = solve(Jacobian(point.u, point.x), gradient)
        before = point
        if step_size is not None:
            point = evaluate(point.x - step_size * direction)
        else:
            point, length = _backtrack(evaluate, point, direction, gradient @ direction, 2 * length)
        _check_mapping(before, point)
        gradient = record(point, length)
        if gradient.norm() <= tolerance:
            run.stop("converged")
        elif length == 0:
            run.stop("stalled")
    x, u = layout.unflatten(point.x.detach()), point.u_layout.unflatten(point.u.detach())
    return ReductionResult(x=x, eliminated=u, value=point.value.item(), **run.summary())


def _check_mapping(before: _Point, after: _Point) -> None:
    if not after.u.requires_grad and not torch.equal(before.u, after.u):
        raise ValueError(
            "`mapping` changes with x but has no gradient, so the descent would end at a wrong point. Compute it "
            "with torch, without `detach`, `item` or NumPy; for an inner minimisation, use `InnerMinimum`."
        )


def _backtrack(
    evaluate: Callable[[Tensor], _Point], point: _Point, direction: Tensor, decrease: Tensor, length: float
) -> tuple[_Point, float]:
    """Armijo line search for half of the predicted `decrease`. The length is 0 once rounding would hide it."""
    rounding = torch.finfo(point.value.dtype).eps * point.value.abs()
    for _ in range(_MAX_HALVINGS):
        try:
            trial = evaluate(point.x - length * direction)
            if point.value - trial.value >= length * decrease / 2 and trial.value < point.value:
                return trial, length
        except FloatingPointError:
            pass  # the step left the domain
        length /= 2
        if length * decrease <= rounding:
            break
    return point, 0.0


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
        seed: Random seed for Lanczos' first vector.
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
    matrix, dense = matrix_of(hessian, point).double(), jacobian.dense().double()
    # With R = LLᵀ, the generalised eigenvalues of (H, R) are the ordinary ones of L⁻¹HL⁻ᵀ.
    factor = torch.linalg.cholesky(torch.eye(len(point), device=point.device) + dense.T @ dense)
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
    image = wrapped(hessian) @ start
    if not image.any():  # ARPACK refuses a zero operator
        return np.zeros(top)
    if not np.isfinite(image).all():
        raise FloatingPointError(_NOT_FINITE)
    options = {"which": "LA", "v0": start, "tol": precision, "return_eigenvectors": False}
    return np.sort(sparse.eigsh(wrapped(hessian), top, **options, **metric))
