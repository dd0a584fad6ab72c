"""Convex sets. Calling one projects a point onto it."""

import math
from typing import Any

import numpy as np

from hf_optim.solvers._inputs import SCALE, Array, as_array, check_not_huge

_SQUARABLE = 1e150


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

    def _reach(self, x: Array) -> float:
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
        _check_length("box", self._lower, x := _as_point(x))
        return np.clip(x, self._lower, self._upper)

    def _reach(self, x: Array) -> float:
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
        _check_length("ball", self._center, x := _as_point(x))
        offset = x - self._center
        if (largest := np.abs(offset).max()) > _SQUARABLE:  # so far out, only the direction matters
            offset = offset * (_SQUARABLE / largest)
        return self._center + offset * (self._radius / max(float(np.linalg.norm(offset)), self._radius))

    def _reach(self, x: Array) -> float:
        return self._radius + float(np.linalg.norm(x - self._center))


def reach(domain: object, x: Array) -> float:
    """The distance from `x` to the farthest point of the set; infinite where that is not known."""
    return domain._reach(x) if isinstance(domain, Simplex | Box | Ball) else math.inf


def _as_point(x: Any) -> Array:
    # The solvers' own points skip the checks, which cost more than a projection.
    return x if isinstance(x, np.ndarray) and x.ndim == 1 else as_array("x", x, ("d",))


def _check_length(name: str, own: Array, x: Array) -> None:
    if own.ndim and len(own) != len(x):
        raise ValueError(f"The {name} has {len(own)} coordinates, but the point has {len(x)}. Make them agree.")
