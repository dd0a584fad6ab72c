"""The first-order methods, as endless sequences of points over any gradient source and geometry."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hf_optim._options import POSITIVE
from hf_optim.solvers._inputs import SCALE, Array
from hf_optim.solvers.quantum._domains import reach

Gradient = Callable[[Array], Array]
StepSize = float | Callable[[int], float] | None
NONSMOOTH = ("subgradient", "mirror_descent", "dual_averaging")
SMOOTH = ("gradient", "mirror_prox")
_FIRST_DISTANCE = 1e-4


class Geometry(NamedTuple):
    """A mirror map. A step takes the state to `settle(state − η·g)`, and `point` reads the iterate from a state."""

    start: Array
    settle: Callable[[Array], Array]
    point: Callable[[Array], Array]
    dual_norm: Callable[[Array], Any]
    reach: float  # √(2 · the largest Bregman distance from the start)


def euclidean(start: Array, project: Callable[[Array], Array]) -> Geometry:
    return Geometry(start, project, lambda state: state, np.linalg.norm, reach(project, start))


def entropic(start: Array) -> Geometry:
    """On the simplex. The state holds logarithms, so a weight that underflows can come back."""
    logits = np.log(start)
    return Geometry(logits, lambda state: state - state.max(), _softmax, _largest, math.sqrt(-2 * logits.min()))


def entropic_ball(radius: float, free: Any) -> Geometry:
    """On ‖y‖₁ ≤ radius with y ≥ 0 unless `free`: a simplex of the positive parts, the negative ones and a slack."""

    def point(state: Array) -> Array:
        weights = radius * _softmax(np.concatenate([state, -state[free], [0.0]]) / radius)
        y = weights[: len(state)]
        y[free] -= weights[len(state) : -1]
        return y

    vertices = len(free) + free.sum() + 1
    return Geometry(np.zeros(len(free)), lambda state: state, point, _largest, radius * math.sqrt(2 * np.log(vertices)))


def iterates(method: str, gradient: Gradient, geometry: Geometry, step_size: StepSize) -> Iterator[Array]:
    """For "gradient", the point after each step. Otherwise each point whose gradient made a step, to be averaged."""
    rule = _StepRule(step_size, geometry)
    state, total = geometry.start, np.zeros_like(geometry.start)
    while True:
        point = geometry.point(state)
        slope = gradient(point)
        length = rule(point, slope)
        if method == "mirror_prox":
            point = geometry.point(geometry.settle(state - length * slope))
            slope = gradient(point)
        if method == "dual_averaging":
            total = total + slope
            state = geometry.settle(geometry.start - length * total)
        else:
            state = geometry.settle(state - length * slope)
        yield geometry.point(state) if method == "gradient" else point


class _StepRule:
    """The user's step, or R / √Σ‖g‖². On an unbounded set, R is the farthest distance travelled so far."""

    def __init__(self, step_size: StepSize, geometry: Geometry) -> None:
        self._step_size, self._geometry, self._step, self._squares = step_size, geometry, 0, 0.0
        self._travelled = _FIRST_DISTANCE * (1 + float(np.linalg.norm(geometry.start)))

    def __call__(self, point: Array, slope: Array) -> float:
        self._step += 1
        if callable(self._step_size):
            POSITIVE.check(f"step_size({self._step})", length := self._step_size(self._step))
            return float(length)
        if self._step_size is not None:
            return float(self._step_size)
        self._squares += self._geometry.dual_norm(slope) ** 2
        if math.isinf(distance := self._geometry.reach):
            distance = self._travelled = max(self._travelled, float(np.linalg.norm(point - self._geometry.start)))
        return distance / math.sqrt(self._squares) if self._squares else 0.0


def check_step_size(step_size: StepSize) -> None:
    if step_size is not None and not callable(step_size):
        SCALE.check("step_size", step_size)


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def _largest(slope: Array) -> float:
    return np.abs(slope).max()
