"""Convex minimisation over any gradient source: sets, first-order methods, and their driver."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hf_optim.solvers.common import (
    SCALE,
    Array,
    Curves,
    Run,
    SolverResult,
    as_array,
    as_number,
    check_callable,
    check_not_huge,
)
from hf_optim.utils.options import POSITIVE, one_of

_MAX_SQUARABLE = 1e150
Gradient = Callable[[Array], Array]
StepSize = float | Callable[[int], float] | None
NONSMOOTH = ("subgradient", "mirror_descent", "dual_averaging")
_SMOOTH = ("gradient", "mirror_prox")
_FIRST_DISTANCE = 1e-4
_DIVERGED = 1e100
_MAX_GRADIENT = 1e150  # whose square is still finite
_SMOOTH_GROWTH = 1e9


# Convex sets. Calling one projects a point onto it.


def project_simplex(point: Array, total: float = 1.0) -> Array:
    """The nearest point with entries of at least 0 that sum to `total`."""
    point = point - point.max()
    threshold = ((np.sort(point)[::-1].cumsum() - total) / np.arange(1, len(point) + 1)).max()
    return np.maximum(point - threshold, 0)


class Simplex:
    """Weights of at least 0 that sum to 1. The mirror methods take entropy steps on it."""

    def __call__(self, x: Any) -> Array:
        """The nearest point to `x` in the set."""
        return project_simplex(_as_point(x))

    def _max_distance(self, x: Array) -> float:
        return math.sqrt(x @ x + 1 - 2 * x.min())


class Box:
    """lower ≤ x ≤ upper.

    Args:
        lower: One number, or one for each coordinate. It may be infinite.
        upper: Likewise.
    """

    def __init__(self, lower: Any = -math.inf, upper: Any = math.inf) -> None:
        try:
            self._lower, self._upper = np.broadcast_arrays(*(np.asarray(b, float).copy() for b in (lower, upper)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"`lower` and `upper` must be numbers, or arrays of one length: {error}") from None
        ordered = (self._lower <= self._upper) & (self._lower < math.inf) & (self._upper > -math.inf)
        if self._lower.ndim > 1 or not ordered.all():
            raise ValueError(f"The box needs vectors or numbers with lower ≤ upper, got {lower!r:.80}, {upper!r:.80}.")
        for name, bounds in (("lower", self._lower), ("upper", self._upper)):
            check_not_huge(name, np.where(np.isinf(bounds), 0, bounds))

    def __call__(self, x: Any) -> Array:
        """The nearest point to `x` in the set."""
        x = _as_point(x, "box", self._lower)
        return np.clip(x, self._lower, self._upper)

    def _max_distance(self, x: Array) -> float:
        return float(np.linalg.norm(np.maximum(x - self._lower, self._upper - x)))


class Ball:
    """‖x − center‖₂ ≤ radius.

    Args:
        radius: A positive number.
        center: (d,). By default the origin.
    """

    def __init__(self, radius: float = 1.0, *, center: Any = None) -> None:
        SCALE.check("radius", radius)
        self._radius = float(radius)
        self._center = np.zeros(()) if center is None else as_array("center", center, ("d",)).copy()
        check_not_huge("center", self._center)

    def __call__(self, x: Any) -> Array:
        """The nearest point to `x` in the set."""
        x = _as_point(x, "ball", self._center)
        offset = x - self._center
        if (largest := np.abs(offset).max()) > _MAX_SQUARABLE:  # so far out, only the direction matters
            offset = offset * (_MAX_SQUARABLE / largest)
        return self._center + offset * (self._radius / max(float(np.linalg.norm(offset)), self._radius))

    def _max_distance(self, x: Array) -> float:
        return self._radius + float(np.linalg.norm(x - self._center))


def _as_point(x: Any, domain: str = "set", parameter: Array | None = None) -> Array:
    """`x` as a vector, of the same length as the domain's `parameter` if that is a vector too."""
    # The solvers' own points skip the conversion, which costs more than a projection.
    point = x if isinstance(x, np.ndarray) and x.ndim == 1 else as_array("x", x, ("d",))
    if parameter is not None and parameter.ndim and len(parameter) != len(point):
        raise ValueError(f"The {domain} has {len(parameter)} coordinates, but `x` has {len(point)}. Make them agree.")
    return point


# First-order methods.


class Geometry(NamedTuple):
    """A mirror map. A step takes the state to `project(state − η·g)`, and `point` reads the iterate from a state."""

    start: Array
    project: Callable[[Array], Array]
    point: Callable[[Array], Array]
    dual_norm: Callable[[Array], Any]
    radius: float  # √(2 · the largest Bregman distance from the start)


def euclidean(start: Array, project: Callable[[Array], Array]) -> Geometry:
    radius = project._max_distance(start) if isinstance(project, Simplex | Box | Ball) else math.inf
    return Geometry(start, project, lambda state: state, np.linalg.norm, radius)


def entropic(start: Array) -> Geometry:
    """On the simplex. The state holds logarithms, so a weight that underflows can come back."""
    logits = np.log(start)
    return Geometry(logits, lambda state: state - state.max(), _softmax, _max_norm, math.sqrt(-2 * logits.min()))


def entropic_ball(radius: float, free: Any) -> Geometry:
    """On ‖y‖₁ ≤ radius with y ≥ 0 unless `free`: a simplex of the positive parts, the negative ones and a slack."""

    def point(state: Array) -> Array:
        weights = radius * _softmax(np.concatenate([state, -state[free], [0.0]]) / radius)
        y = weights[: len(state)]
        y[free] -= weights[len(state) : -1]
        return y

    vertices = len(free) + free.sum() + 1
    return Geometry(
        np.zeros(len(free)), lambda state: state, point, _max_norm, radius * math.sqrt(2 * np.log(vertices))
    )


def iterates(method: str, gradient: Gradient, geometry: Geometry, step_size: StepSize) -> Iterator[Array]:
    """For "gradient", the point after each step. Otherwise each point whose gradient made a step, to be averaged."""
    rule = _StepRule(step_size, geometry)
    state, total = geometry.start, np.zeros_like(geometry.start)
    while True:
        point = geometry.point(state)
        grad = gradient(point)
        length = rule(point, grad)
        if method == "mirror_prox":
            point = geometry.point(geometry.project(state - length * grad))
            grad = gradient(point)
        if method == "dual_averaging":
            total = total + grad
            state = geometry.project(geometry.start - length * total)
        else:
            state = geometry.project(state - length * grad)
        yield geometry.point(state) if method == "gradient" else point


class _StepRule:
    """The user's step, or R / √Σ‖g‖². On an unbounded set, R is the farthest distance travelled so far."""

    def __init__(self, step_size: StepSize, geometry: Geometry) -> None:
        self._step_size, self._geometry, self._step, self._squares = step_size, geometry, 0, 0.0
        self._travelled = _FIRST_DISTANCE * (1 + float(np.linalg.norm(geometry.start)))

    def __call__(self, point: Array, grad: Array) -> float:
        self._step += 1
        if callable(self._step_size):
            length = self._step_size(self._step)
            POSITIVE.check(f"step_size({self._step})", length)
            return float(length)
        if self._step_size is not None:
            return float(self._step_size)
        self._squares += self._geometry.dual_norm(grad) ** 2
        distance = self._geometry.radius
        if math.isinf(distance):
            distance = self._travelled = max(self._travelled, float(np.linalg.norm(point - self._geometry.start)))
        return distance / math.sqrt(self._squares) if self._squares else 0.0


def check_step_size(step_size: StepSize) -> None:
    if step_size is not None and not callable(step_size):
        SCALE.check("step_size", step_size)


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def _max_norm(grad: Array) -> float:
    return np.abs(grad).max()


# The driver.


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

    The default step begins as long as the domain is wide, and the mean remembers those first points. So give a
    `step_size` for a `Box` or a `Ball` that is far wider than the distance to the answer.

    Args:
        gradient: A `QuantumGradient`, `FiniteDifferences`, or any function from a float64 array to an array or tensor.
        init: A point of the domain. For entropy steps its entries must be positive.
        method: One of the five above.
        domain: A `Simplex`, `Box` or `Ball`, or a function that projects onto a convex set. None is all of space.
        f: The function itself, on one point. It only fills in `value` and the history, and is not counted.
        step_size: η, or a function from the step's number (from 1) to η. The two methods for smooth functions need it:
            use 1 / L. The others default to R / √Σ‖g‖², with R the largest distance from `init` within the domain,
            or where that is unknown the distance travelled.
        max_steps: Maximum number of steps. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        progress: Show a progress bar on a long run.
    """
    one_of(*_SMOOTH, *NONSMOOTH).check("method", method)
    check_step_size(step_size)
    if step_size is None and method in _SMOOTH:
        raise ValueError(f"method={method!r} needs `step_size`. Pass 1 / L, where L bounds the curvature of f.")
    check_callable("gradient", gradient, "an array")
    for name, function in (("domain", domain), ("f", f)):
        if function is not None:
            check_callable(name, function, "an array")
    start = as_array("init", init, ("d",))
    check_not_huge("init", start)
    geometry = _geometry(method, start, Box() if domain is None else domain)
    run, source = Run("Minimising", max_steps, max_seconds, progress), _Counted(gradient)
    x, value, limit = np.zeros_like(geometry.start), None, _DIVERGED
    for step, point in zip(run, iterates(method, source, geometry, step_size), strict=False):
        if not np.abs(point).max() < limit:
            raise FloatingPointError(f"The run diverged at step {step + 1}. Lower `step_size`, or bound the `domain`.")
        if not step and method in _SMOOTH:  # a step of 1 / L makes no later move much longer than the first
            limit = min(limit, _SMOOTH_GROWTH * (1 + np.abs(point).max() + np.abs(geometry.start).max()))
        x = point if method == "gradient" else x + (point - x) / (step + 1)
        if f is None:
            run.record(queries=source.queries)
        else:
            value = as_number("f", f(x.copy()))
            run.record(queries=source.queries, value=value)
    return ConvexResult(x=x, value=value, queries=source.queries, evaluations=source.evaluations, **run.summary())


def _geometry(method: str, init: Array, domain: Callable[[Array], Any]) -> Geometry:
    def checked(point: Array) -> Array:
        return as_array("domain(x)", domain(point.copy()), init.shape)

    start = checked(init)
    if (distance := np.abs(start - init).max()) > 1e-6 * (1 + np.abs(init).max()):
        raise ValueError(f"`init` lies {distance:.3g} outside the domain. Pass `domain(init)`, its projection.")
    if not isinstance(domain, Simplex) or method in ("gradient", "subgradient"):
        return euclidean(start, domain)._replace(project=checked)
    if init.min() <= 0:
        raise ValueError(f"`init` is 0 at {init.argmin()}, where entropy steps would stay. Start from equal weights.")
    return entropic(init / init.sum())


class _Counted:
    """Checks what a gradient source returns, and counts its use from now on."""

    def __init__(self, source: Callable[[Array], Any]) -> None:
        self._source, self._calls = source, 0
        self._before = getattr(source, "queries", 0), getattr(source, "evaluations", 0)

    def __call__(self, point: Array) -> Array:
        self._calls += 1
        grad = as_array("gradient(x)", self._source(point.copy()), point.shape)
        if (largest := np.abs(grad).max()) > _MAX_GRADIENT:
            raise FloatingPointError(f"`gradient` returned {largest:.3g}. Lower `step_size`, or scale f down.")
        return grad

    @property
    def queries(self) -> int:
        return getattr(self._source, "queries", self._calls) - self._before[0]

    @property
    def evaluations(self) -> int:
        return getattr(self._source, "evaluations", 0) - self._before[1]
