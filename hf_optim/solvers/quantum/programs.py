"""Linear and semidefinite programs, in their eigenvalue form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_optim.solvers.common import SCALE, Array, Curves, Run, Shape, SolverResult, as_array, check_scale, check_size
from hf_optim.solvers.quantum import saddle
from hf_optim.solvers.quantum.device import Device
from hf_optim.solvers.quantum.saddle import ConicProgram, Spectra, Weights
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import optional

logger = get_logger(__name__)

_MAX_CONSTRAINTS = 4000
_MAX_COEFFICIENTS = 50_000_000
_MAX_SIDE = 1000
_REMEDY = "Use a sparse solver, such as HiGHS or SCS."


@dataclass(frozen=True, kw_only=True, eq=False)
class ProgramResult(SolverResult):
    """The history holds "value", "bound", "violation" and "queries", every 20 steps.

    Attributes:
        x: The vector or matrix found. It is in the cone, and meets the constraints up to `violation`.
        value: The objective at `x`. While `violation` is large, it may be better than the optimum.
        bound: No feasible point is better than this, however early the run stopped.
        violation: The most by which `x` misses a constraint.
        multipliers: The y that proves `bound`: first for the inequalities (at least 0), then for the equalities.
        queries: Those of the device, or without one the number of exact gradients.
    """

    x: Array
    value: float
    bound: float
    violation: float
    multipliers: Array
    queries: int

    def _curves(self) -> Curves:
        return self._recorded("value", "bound")


def solve_lp(
    c: Any,
    A_ub: Any = None,
    b_ub: Any = None,
    A_eq: Any = None,
    b_eq: Any = None,
    *,
    max_sum: float,
    method: str = "mirror_prox",
    device: Device | None = None,
    max_multipliers: float | None = None,
    tolerance: float = 1e-6,
    step_size: float | Callable[[int], float] | None = None,
    max_steps: int | None = 10_000,
    max_seconds: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> ProgramResult:
    """Minimise c·x with A_ub x ≤ b_ub, A_eq x = b_eq and x ≥ 0, as SciPy's `linprog` does, and with Σx ≤ `max_sum`.

    `bound` is −b·y − max_sum · max(0, max(−c − Aᵀy)), a lower bound.

    Args:
        c: The costs, (n,).
        A_ub: The inequalities' coefficients, (m, n).
        b_ub: Their limits, (m,).
        A_eq: The equalities' coefficients, (k, n).
        b_eq: Their values, (k,).
        max_sum: r, a bound on the sum of an optimal x. An answer that reaches it gets a warning.
        method: As in `solve_sdp`.
        device: As in `solve_sdp`.
        max_multipliers: As in `solve_sdp`.
        tolerance: As in `solve_sdp`.
        step_size: As in `solve_sdp`.
        max_steps: Maximum number of steps. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        seed: Random seed for the device.
        progress: Show a progress bar on a long run.

    Examples:
        >>> solve_lp([-1, -2], A_ub=[[1, 1], [0, 1]], b_ub=[4, 3], max_sum=10).x.round(3).tolist()
        [1.0, 3.0]
    """
    costs = _as_data("c", c, ("n",))
    SCALE.check("max_sum", max_sum)
    rows, limits, free = _constraints(costs.shape, A_ub, b_ub, A_eq, b_eq)
    _check_max_multipliers(method, max_multipliers)
    problem = ConicProgram(costs, rows, limits, free, Weights(float(max_sum), False), -1, max_multipliers)
    run = Run("Solving the LP", max_steps, max_seconds, progress)
    best, fields = saddle.solve(problem, run, saddle.Gradients(device, seed), method, step_size, tolerance)
    if best.x.sum() >= 0.999 * max_sum:
        logger.warning("x reaches `max_sum`, %g. Raise it: the LP may have a better point, or be unbounded.", max_sum)
    _warn_if_capped(best.y, max_multipliers, fields["stop_reason"])
    return ProgramResult(x=best.x, multipliers=best.y / problem.row_norms, **fields)


def solve_sdp(
    C: Any,
    A_ub: Any = None,
    b_ub: Any = None,
    A_eq: Any = None,
    b_eq: Any = None,
    *,
    trace: float | None = None,
    max_trace: float | None = None,
    method: str = "mirror_prox",
    device: Device | None = None,
    max_multipliers: float | None = None,
    tolerance: float = 1e-4,
    step_size: float | Callable[[int], float] | None = None,
    max_steps: int | None = 10_000,
    max_seconds: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> ProgramResult:
    """Maximise tr(CX) over X ⪰ 0 with `tr(A_ub[i] X) ≤ b_ub[i]`, `tr(A_eq[i] X) = b_eq[i]` and tr X = r.

    `bound` is f(y) = r · λ_max(C − Σ yᵢAᵢ) + b·y, an upper bound.

    Args:
        C: Symmetric, (n, n).
        A_ub: The inequalities' symmetric matrices, (m, n, n).
        b_ub: Their limits, (m,).
        A_eq: The equalities' symmetric matrices, (k, n, n).
        b_eq: Their values, (k,).
        trace: r.
        max_trace: In place of `trace`, for tr X ≤ r. Then λ_max counts only where it is positive.
        method: "mirror_prox" moves X and y, with restarts, and is by far the most accurate. "mirror_descent" (the
            paper's), "dual_averaging" and "subgradient" minimise f(y), and need only the top eigenvector.
        device: Pass each gradient through this device's outcome law. None uses exact gradients.
        max_multipliers: R, a bound on Σ|yᵢ| · ‖Aᵢ‖ (the Euclidean norm of the entries) at an optimal y. The entropy
            steps of "mirror_descent" and "dual_averaging" need it, and the other methods refuse it.
        tolerance: Stop when `value` and `bound` agree to this relative precision, and the constraints hold to it.
        step_size: As in `minimize`, for constraints scaled to the norm 1; not for "mirror_prox".
        max_steps: Maximum number of steps. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        seed: Random seed for the device.
        progress: Show a progress bar on a long run.

    Raises:
        ValueError: Also where the run proves that no point meets the constraints.
    """
    gains = _as_data("C", C, ("n", "n"))
    check_size("The side of `C`", len(gains), _MAX_SIDE, _REMEDY)
    _check_symmetric("C", gains)
    if (trace is None) == (max_trace is None):
        raise ValueError("Pass exactly one of `trace`, for tr X = r, and `max_trace`, for tr X ≤ r.")
    optional(SCALE).check("trace", trace)
    optional(SCALE).check("max_trace", max_trace)
    rows, limits, free = _constraints(gains.shape, A_ub, b_ub, A_eq, b_eq)
    xs = Spectra(float(trace or max_trace or 0), trace is not None, len(gains))
    _check_max_multipliers(method, max_multipliers)
    problem = ConicProgram(gains.ravel(), rows, limits, free, xs, 1, max_multipliers)
    run = Run("Solving the SDP", max_steps, max_seconds, progress)
    best, fields = saddle.solve(problem, run, saddle.Gradients(device, seed), method, step_size, tolerance)
    _warn_if_capped(best.y, max_multipliers, fields["stop_reason"])
    return ProgramResult(x=best.x.reshape(gains.shape), multipliers=best.y / problem.row_norms, **fields)


def _as_data(name: str, value: Any, shape: Shape) -> Array:
    array = as_array(name, value, shape)
    check_scale(name, array)
    return array


def _check_max_multipliers(method: str, max_multipliers: float | None) -> None:
    if method in ("mirror_descent", "dual_averaging"):
        if max_multipliers is None:
            raise ValueError(f"method={method!r} needs `max_multipliers`. Pass it, or use 'subgradient'.")
        SCALE.check("max_multipliers", max_multipliers)
    elif max_multipliers is not None:
        raise ValueError("Only 'mirror_descent' and 'dual_averaging' use `max_multipliers`. Leave it out.")


def _warn_if_capped(y: Array, limit: float | None, stop_reason: str) -> None:
    if limit is not None and stop_reason != "converged" and np.abs(y).sum() >= 0.99 * limit:
        logger.warning("The multipliers reach `max_multipliers`, %g. Raise it, or x may stay infeasible.", limit)


def _constraints(shape: tuple[int, ...], A_ub: Any, b_ub: Any, A_eq: Any, b_eq: Any) -> tuple[Array, Array, Any]:
    """A row for each constraint, their right-hand sides, and which are equalities."""
    rows, limits, free = [], [], []
    for kind, left, right in (("ub", A_ub, b_ub), ("eq", A_eq, b_eq)):
        if (left is None) != (right is None):
            raise ValueError(f"`A_{kind}` and `b_{kind}` go together. Pass both or neither.")
        if left is not None:
            stack = _as_data(f"A_{kind}", left, ("m", *shape))
            if len(shape) == 2:
                _check_symmetric(f"A_{kind}", stack)
            rows.append(stack.reshape(len(stack), -1))
            limits.append(_as_data(f"b_{kind}", right, (len(stack),)))
            free += [kind == "eq"] * len(stack)
    if not rows:
        raise ValueError("There is no constraint. Pass `A_ub` and `b_ub`, or `A_eq` and `b_eq`.")
    check_size("The number of constraints", len(free), _MAX_CONSTRAINTS, _REMEDY)
    check_size("The number of their coefficients", sum(part.size for part in rows), _MAX_COEFFICIENTS, _REMEDY)
    return np.concatenate(rows), np.concatenate(limits), np.array(free)


def _check_symmetric(name: str, matrices: Array) -> None:
    skew = np.abs(matrices - matrices.swapaxes(-1, -2))
    if skew.max() > 1e-9 * np.abs(matrices).max():
        index = [int(i) for i in np.unravel_index(skew.argmax(), skew.shape)]
        raise ValueError(f"`{name}` is not symmetric at {index}. Fill in both triangles, or use (M + Mᵀ) / 2.")
