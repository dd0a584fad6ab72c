"""Fans, the coefficients of a point on their rays, and how much their stars can overfit."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.spatial import ConvexHull, QhullError
from torch import Tensor

from hf_optim.solvers.common import Array, as_array, check_size
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, SHARE, SWITCH, Rule

_MAX_CONES = 50_000
_MAX_HULL_DIMENSION = 6
_MIN_SINGULAR_VALUE = 1e-10
_MAX_RAYS = 4096
_CHUNK_ENTRIES = 2**22
_CONFIDENCE = Rule(lambda value: NOT_NEGATIVE.holds(value) and 0 < value < 1, "above 0 and below 1")


def _cones_over_hull(directions: Array) -> NDArray[np.int64]:
    """The facets of the convex hull of unit vectors."""
    count, dimension = directions.shape
    if dimension == 1:
        return np.arange(count)[:, None]
    check_size("The dimension of rays without `cones`", dimension, _MAX_HULL_DIMENSION, "Give the `cones` too.")
    # Lengths that differ a little split a square facet into triangles, and change no direction.
    lengths = 1 + 1e-9 * np.random.default_rng(0).random((count, 1))
    try:
        hull = ConvexHull(directions * lengths)
    except QhullError:
        hull = None
    if hull is None or hull.equations[:, -1].max() > -1e-8:
        raise ValueError("The rays do not surround the origin: they lie in one half-space. Add rays opposite to them.")
    return hull.simplices.astype(np.int64)


def _checked_cones(cones: Any, directions: Array) -> NDArray[np.int64]:
    """Cones tile the space if each wall has exactly one on either side, and some point lies in only one."""
    count, dimension = directions.shape
    given = as_array("cones", cones, ("cones", dimension))
    check_size("The number of cones", len(given), _MAX_CONES, "Use fewer rays.")
    if (given != given.round()).any() or given.min() < 0 or given.max() >= count:
        raise ValueError(f"`cones` must hold indices of rays, from 0 to {count - 1}.")
    cones = np.sort(given.astype(np.int64))
    if unused := sorted(set(range(count)) - set(cones.ravel().tolist())):
        raise ValueError(f"Ray {unused[0]} is in no cone. Remove it, or any other ray in the same direction.")
    bases = directions[cones]
    degenerate = cones[np.linalg.svd(bases, compute_uv=False)[:, -1] < _MIN_SINGULAR_VALUE]
    if len(degenerate):
        raise ValueError(f"The rays {degenerate[0].tolist()} are not independent, so they span no cone. Replace it.")
    sides: dict[tuple[int, ...], list[int]] = {}
    signs = np.linalg.slogdet(bases).sign.astype(int).tolist()
    for (cone, sign), left_out in itertools.product(zip(cones.tolist(), signs, strict=True), range(dimension)):
        sides.setdefault((*cone[:left_out], *cone[left_out + 1 :]), []).append(sign * (-1) ** left_out)
    for wall, found in sides.items():
        if sorted(found) != [-1, 1]:
            raise ValueError(
                f"The cones must tile the space, but the wall {list(wall)} needs exactly one cone on each side. "
                "Correct `cones`."
            )
    inner = np.random.default_rng(0).uniform(1, 2, dimension) @ bases[0]
    covers = int((inner @ np.linalg.inv(bases) >= 0).all(1).sum())
    if covers != 1:
        raise ValueError(f"The cones must tile the space, but cover it {covers} times. Remove those that overlap.")
    return cones


class Fan:
    """A complete simplicial fan: cones of d independent rays each, which tile d-dimensional space.

    `Fan.kite(d)` has ± each axis, gives convex stars, and takes d up to 2,048. `Fan.type_b(d)` has 3ᵈ − 1 rays, for d
    up to 7. `Fan.regular(n)` has n rays in the plane. A fan has at most 50,000 cones.

    Args:
        rays: Of shape (n, d), with n at most 4,096. They keep their order and their lengths.
        cones: Of shape (k, d): the indices of each cone's rays. By default, which works up to d = 6, the cones lie over
            the facets of the convex hull of the rays' directions. In the plane, those join neighbours.

    Attributes:
        rays: As given.

    Examples:
        >>> Fan([[1, 0], [0, 1], [-1, -1]]).coefficients([[-1, 2]]).toarray().round(9).tolist()
        [[0.0, 3.0, 1.0]]
    """

    def __init__(self, rays: Any, cones: Any = None) -> None:
        self.rays: Array = as_array("rays", rays, ("rays", "dimension")).copy()
        _check_rays(len(self.rays))
        lengths = np.linalg.norm(self.rays, axis=1, keepdims=True)
        if not lengths.all():
            raise ValueError(f"Ray {lengths.argmin()} is zero, and has no direction. Remove it.")
        directions = self.rays / lengths
        self._cones = _checked_cones(_cones_over_hull(directions) if cones is None else cones, directions)
        self._inverses = np.linalg.inv(self.rays[self._cones])
        self._cone_count = len(self._cones)

    @staticmethod
    def kite(dimension: int) -> "Fan":
        """The fan of the rays e₁, ..., e_d, −e₁, ..., −e_d, for d = `dimension`. Its stars are convex."""
        COUNT.check("dimension", dimension)
        _check_rays(2 * dimension)
        return _Kite(int(dimension))

    @staticmethod
    def type_b(dimension: int) -> "Fan":
        """The fan of the 3ᵈ − 1 nonzero vectors of {−1, 0, 1}ᵈ, in lexical order, for d = `dimension` up to 7."""
        COUNT.check("dimension", dimension)
        check_size("The dimension of a type B fan", dimension, 7, "Use the kite, or fewer dimensions.")
        return _TypeB(int(dimension))

    @staticmethod
    def regular(n: int) -> "Fan":
        """The fan of `n` evenly spaced unit rays in the plane, anticlockwise from (1, 0)."""
        COUNT.check("n", n)
        _check_rays(n)
        if n < 3:
            raise ValueError(f"`n` must be at least 3 to surround the origin, got {n}.")
        angles, order = np.linspace(0, 2 * np.pi, n, endpoint=False), np.arange(n)
        return Fan(np.c_[np.cos(angles), np.sin(angles)], np.c_[order, np.roll(order, -1)])

    def coefficients(self, points: Any) -> csr_array:
        """For `points` of the shape (m, d), the sparse (m, n) matrix ≥ 0 whose product with `rays` gives them back."""
        points = as_array("points", points, ("points", self.rays.shape[1]))
        indices, weights = (part.numpy() for part in self._locate(torch.tensor(points.copy())))
        # Rounding must not tie a point on a wall to the ray beyond it.
        weights = np.where(weights > 1e-13 * weights.max(1, keepdims=True), weights, 0)
        starts = np.arange(len(points) + 1) * points.shape[1]
        matrix = csr_array((weights.ravel(), indices.ravel(), starts), shape=(len(points), len(self.rays)))
        matrix.eliminate_zeros()
        return matrix

    def _locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The rays of each point's cone, and its differentiable coefficients on them. All three have one shape."""
        inverses = points.new_tensor(self._inverses)
        chunks = points.detach().split(max(1, _CHUNK_ENTRIES // self._cones.size))
        found = torch.cat([torch.einsum("pi,kij->pkj", chunk, inverses).amin(2).argmax(1) for chunk in chunks])
        weights = torch.einsum("pi,pij->pj", points, inverses[found]).clamp(min=0)
        return torch.tensor(self._cones, device=points.device)[found], weights

    def __repr__(self) -> str:
        return f"<Fan of {len(self.rays)} rays in {self.rays.shape[1]} dimensions>"


class _Kite(Fan):
    def __init__(self, dimension: int) -> None:
        self.rays, self._cone_count = np.vstack([np.eye(dimension), 0 - np.eye(dimension)]), 2**dimension

    def _locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        dimension = points.shape[1]
        return torch.arange(dimension, device=points.device) + dimension * (points < 0), points.abs()


class _TypeB(Fan):
    def __init__(self, dimension: int) -> None:
        self.rays = np.array([ray for ray in itertools.product((-1.0, 0.0, 1.0), repeat=dimension) if any(ray)])
        self._cone_count = 2**dimension * math.factorial(dimension)

    def _locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The j-th ray holds the signs of all but the j − 1 smallest coordinates."""
        sizes, order = points.abs().sort(dim=1)
        weights = sizes.diff(dim=1, prepend=torch.zeros_like(sizes[:, :1]))
        # A ray's entries are the digits, in balanced ternary, of its distance from the zero vector's place.
        digits = torch.where(points < 0, -1, 1).gather(1, order) * 3 ** (points.shape[1] - 1 - order)
        offsets = digits.flip(1).cumsum(1).flip(1)
        return len(self.rays) // 2 + offsets - (offsets > 0).long(), weights


def _check_rays(count: int) -> None:
    check_size("The number of rays", count, _MAX_RAYS, "Use fewer rays, or project the points to fewer dimensions.")


def check_fan(fan: Any) -> None:
    if not isinstance(fan, Fan):
        raise ValueError(f"`fan` must be a Fan, such as `Fan.kite(2)` or `Fan(rays)`, got {fan!r:.80}.")


def by_label(fan: Fan, points: Any, labels: Any) -> tuple[csr_array, csr_array]:
    """The coefficients of the points inside (label 0), and of those outside (label 1)."""
    rows, is_outside = fan.coefficients(points), np.asarray(labels, dtype=bool)
    return rows[~is_outside], rows[is_outside]


def typical_coefficients(inside: csr_array, outside: csr_array) -> Array:
    """For each ray, the mean of its nonzero coefficients: the unit in which the fits work."""
    sums, counts = inside.sum(0) + outside.sum(0), (inside > 0).sum(0) + (outside > 0).sum(0)
    return np.where(counts > 0, sums / np.maximum(counts, 1), sums.sum() / counts.sum() if counts.any() else 1.0)


def vc_bound(fan: Fan, *, free_center: bool = False) -> int:
    """The VC dimension of the fan's stars, which is the number of rays; with a free centre, an upper bound on it.

    A point's label then follows from the signs of k(d + 1) polynomials of degree at most 2 in the p = n + d parameters.
    By Warren's bound on sign patterns, m points have at most (16e·m·k(d + 1)/p)ᵖ labellings; shattering takes 2ᵐ.

    Args:
        fan: With n rays and k cones in d dimensions.
        free_center: Count the centre among the parameters.

    Examples:
        >>> vc_bound(Fan.regular(8)), vc_bound(Fan.regular(8), free_center=True)
        (8, 138)
    """
    check_fan(fan)
    SWITCH.check("free_center", free_center)
    count, dimension = fan.rays.shape
    if not free_center:
        return count
    parameters = count + dimension
    constant = math.log2(16 * math.e / parameters) + math.log2(fan._cone_count * (dimension + 1))
    points = parameters
    while (bound := math.floor(parameters * (constant + math.log2(points)))) > points:
        points = bound
    return points


def error_bound(
    fan: Fan, sample_size: int, training_error: float, *, confidence: float = 0.95, free_center: bool = False
) -> float:
    """What the true error of every star stays under, with this confidence, given its share of training errors.

    With V = `vc_bound` and m independent points it is training_error + √(2V·ln(em/V)/m) + √(ln(1/(1 − confidence))/2m),
    and at most 1. The fan, and any whitening or projection, must be chosen without those points; so must the centre,
    unless it is `free_center`.

    Args:
        fan: The fan of the stars.
        sample_size: m, the number of training points.
        training_error: From 0 to 1.
        confidence: The probability with which the bound holds.
        free_center: The centre was fitted to the same points.
    """
    COUNT.check("sample_size", sample_size)
    SHARE.check("training_error", training_error)
    _CONFIDENCE.check("confidence", confidence)
    dimension = vc_bound(fan, free_center=free_center)
    if sample_size < dimension:
        return 1.0
    capacity = math.sqrt(2 * dimension * math.log(math.e * sample_size / dimension) / sample_size)
    return min(1.0, training_error + capacity + math.sqrt(-math.log(1 - confidence) / (2 * sample_size)))
