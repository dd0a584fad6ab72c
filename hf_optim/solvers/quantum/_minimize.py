"""Convex minimisation over any gradient source."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_optim._options import one_of
from hf_optim.solvers._inputs import Array, as_array, as_number, check_callable, check_not_huge
from hf_optim.solvers._result import Curves, SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.quantum import _steps
from hf_optim.solvers.quantum._domains import Box, Simplex

_DIVERGED = 1e100
_STEEPEST = 1e150  # whose square is still finite
_SMOOTH_GROWTH = 1e9


@dataclass(frozen=True, kw_only=True, eq=False)
class ConvexResult(SolverResult):
    """The history holds "queries" and, if `f` was given, "value", for the answer as it stood after each step.

    Attributes:
        x: The last point for "gradient", and the mean of the points for the other methods.
        value: f(x), or None without `f`.
        queries: What the source's `queries` rose by; for a plain function, its calls.
        evaluations: What the source's `evaluations` rose by; 0 for a plain function.
    """

    x: Array
    value: float | None
    queries: int
    evaluations: int

    def _curves(self) -> Curves:
        return self._recorded("queries" if self.value is None else "value")


def minimize(
    gradient: Callable[[Array], Any],
    init: Any,
    *,
    method: str = "subgradient",
    domain: Callable[[Array], Any] | None = None,
    f: Callable[[Array], Any] | None = None,
    step_size: float | Callable[[int], float] | None = None,
    max_steps: int | None = 1000,
    max_seconds: float | None = None,
    progress: bool = True,
) -> ConvexResult:
    """Minimise a convex function, given a source of its gradients or subgradients.

    With P the projection, a mirror step from x is P(x − ηg). On a `Simplex` it is x · exp(−ηg), normalised.

    - "gradient" (smooth f) and "subgradient": x ← P(x − ηg), on any domain.
    - "mirror_descent": a mirror step from x.
    - "dual_averaging": a mirror step from `init` with the sum of all gradients so far.
    - "mirror_prox" (smooth f): a mirror step from x gives w, and one from x with the gradient at w gives the next x.

    Args:
        gradient: A `QuantumGradient`, `FiniteDifferences`, or any function from a float64 array to an array or tensor.
        init: A point of the domain. For entropy steps its entries must be positive.
        method: One of the five above.
        domain: A `Simplex`, `Box` or `Ball`, or a function that projects onto a convex set. None is all of space.
        f: The function itself, on one point. It only fills in `value` and the history, and is not counted.
        step_size: η, or a function from the step's number (from 1) to η. The two methods for smooth functions need it:
            use 1 / L. The others default to R / √Σ‖g‖², with R the domain's reach from `init`, or where that is
            unknown the distance travelled.
        max_steps: The budget. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        progress: Show a bar on a long run.
    """
    one_of(*_steps.SMOOTH, *_steps.NONSMOOTH).check("method", method)
    _steps.check_step_size(step_size)
    if step_size is None and method in _steps.SMOOTH:
        raise ValueError(f"method={method!r} needs `step_size`. Pass 1 / L, where L bounds the curvature of f.")
    for name, function in {"gradient": gradient, "domain": domain, "f": f}.items():
        if function is not None or name == "gradient":
            check_callable(name, function, "an array")
    start = as_array("init", init, ("d",))
    check_not_huge("init", start)
    geometry = _geometry(method, start, Box() if domain is None else domain)
    run, source = Run("Minimising", max_steps, max_seconds, progress), _Counted(gradient)
    x, value, limit = np.zeros_like(geometry.start), None, _DIVERGED
    for step, point in zip(run, _steps.iterates(method, source, geometry, step_size), strict=False):
        if not np.abs(point).max() < limit:
            raise FloatingPointError(f"The run diverged at step {step + 1}. Lower `step_size`, or bound the `domain`.")
        if not step and method in _steps.SMOOTH:  # a step of 1 / L makes no later move much longer than the first
            limit = min(limit, _SMOOTH_GROWTH * (1 + np.abs(point).max() + np.abs(geometry.start).max()))
        x = point if method == "gradient" else x + (point - x) / (step + 1)
        if f is None:
            run.record(queries=source.queries)
        else:
            run.record(queries=source.queries, value=(value := as_number("f", f(x.copy()))))
    return ConvexResult(x=x, value=value, queries=source.queries, evaluations=source.evaluations, **run.summary())


def _geometry(method: str, init: Array, domain: Callable[[Array], Any]) -> _steps.Geometry:
    def checked(point: Array) -> Array:
        return as_array("domain(x)", domain(point.copy()), init.shape)

    start = checked(init)
    if (distance := np.abs(start - init).max()) > 1e-6 * (1 + np.abs(init).max()):
        raise ValueError(f"`init` lies {distance:.3g} outside the domain. Pass `domain(init)`, its projection.")
    if not isinstance(domain, Simplex) or method in ("gradient", "subgradient"):
        return _steps.euclidean(start, domain)._replace(settle=checked)
    if init.min() <= 0:
        raise ValueError(f"`init` is 0 at {init.argmin()}, where entropy steps would stay. Start from equal weights.")
    return _steps.entropic(init / init.sum())


class _Counted:
    """Checks what a gradient source returns, and counts its use from now on."""

    def __init__(self, source: Callable[[Array], Any]) -> None:
        self._source, self._calls = source, 0
        self._before = getattr(source, "queries", 0), getattr(source, "evaluations", 0)

    def __call__(self, point: Array) -> Array:
        self._calls += 1
        slope = as_array("gradient(x)", self._source(point.copy()), point.shape)
        if (largest := np.abs(slope).max()) > _STEEPEST:
            raise FloatingPointError(f"`gradient` returned {largest:.3g}. Lower `step_size`, or scale f down.")
        return slope

    @property
    def queries(self) -> int:
        return getattr(self._source, "queries", self._calls) - self._before[0]

    @property
    def evaluations(self) -> int:
        return getattr(self._source, "evaluations", 0) - self._before[1]
