"""Geometrically preconditioned gradient descent on the reduced objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_optim._options import NOT_NEGATIVE, POSITIVE, one_of, optional
from hf_optim.solvers._result import SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.reduction._linear import Jacobian, derivative
from hf_optim.solvers.reduction._metric import METHODS, Preconditioner
from hf_optim.solvers.reduction._variables import Layout, Map, Objective, Variables, check_problem, flatten, reduced

_MAX_HALVINGS = 100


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
        max_steps: The budget. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        progress: Show a bar on a long run.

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
    evaluate: Callable[[Tensor], _Point], point: _Point, direction: Tensor, slope: Tensor, length: float
) -> tuple[_Point, float]:
    """The first length that gains half of what the slope promises; or 0, once rounding would hide the gain."""
    rounding = torch.finfo(point.value.dtype).eps * point.value.abs()
    for _ in range(_MAX_HALVINGS):
        try:
            trial = evaluate(point.x - length * direction)
            if point.value - trial.value >= length * slope / 2 and trial.value < point.value:
                return trial, length
        except FloatingPointError:
            pass  # the step left the domain
        length /= 2
        if length * slope <= rounding:
            break
    return point, 0.0
