"""Saddle-point problems, which games, LPs and SDPs have in common.

The inner maximum f(y) is a largest entry or eigenvalue, and every y gives an upper bound.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hf_optim.solvers.common import Array, Run
from hf_optim.solvers.quantum import convex
from hf_optim.solvers.quantum.convex import Box, project_simplex
from hf_optim.solvers.quantum.device import Device, Readout
from hf_optim.utils.imports import require
from hf_optim.utils.options import NOT_NEGATIVE, WHOLE, one_of

_CHECK_EVERY = 20
_SPARSE_FROM = 20_000


class Weights:
    """Vectors x ≥ 0 whose sum is `total`, or unless `exact` at most that."""

    def __init__(self, total: float, exact: bool) -> None:
        self.total, self.exact = total, exact

    def project(self, x: Array) -> Array:
        clipped = np.maximum(x, 0)
        return project_simplex(x, self.total) if self.exact or clipped.sum() > self.total else clipped

    def best(self, direction: Array) -> Array:
        """A point with the largest product with `direction`."""
        x, index = np.zeros_like(direction), direction.argmax()
        x[index] = self.total * (self.exact or direction[index] > 0)
        return x


class Spectra(Weights):
    """Flattened symmetric matrices whose eigenvalues are such weights."""

    def __init__(self, total: float, exact: bool, side: int) -> None:
        super().__init__(total, exact)
        self._side, self._eigh = side, require("scipy.linalg", extra="solvers", purpose="Solving an SDP").eigh

    def project(self, x: Array) -> Array:
        matrix = x.reshape(self._side, self._side)
        values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
        return _assemble(super().project(values), vectors)

    def best(self, direction: Array) -> Array:
        matrix, last = direction.reshape(self._side, self._side), self._side - 1
        values, vectors = self._eigh(matrix, subset_by_index=[last, last], check_finite=False)
        if not len(values):  # LAPACK's search can come back empty from a cluster of equal eigenvalues
            values, vectors = np.linalg.eigh(matrix)
        return _assemble(super().best(values), vectors)


def _assemble(values: Array, vectors: Array) -> Array:
    factor = vectors[:, values > 0] * np.sqrt(values[values > 0])
    return (factor @ factor.T).ravel()


# What games, LPs and SDPs share: min over y of max over x of c·x + y·(b − Ax), and two ways to solve it.


class _Pair(NamedTuple):
    x: Array
    y: Array


class Saddle(ABC):
    """`matrix` is A, dense or sparse, and `lipschitz` bounds each entry of b − Ax."""

    def __init__(self, c: Array, matrix: Any, b: Array, xs: Weights, lipschitz: float) -> None:
        self.c, self.matrix, self.b, self.xs, self.lipschitz = c, matrix, b, xs, lipschitz or 1.0
        self._transposed = matrix.T

    def gradient_x(self, y: Array) -> Array:
        return self.c - self._transposed @ y

    def gradient_y(self, x: Array) -> Array:
        return self.b - self.matrix @ x

    def upper(self, y: Array) -> float:
        gradient = self.gradient_x(y)
        return float(self.b @ y + gradient @ self.xs.best(gradient))

    @abstractmethod
    def project_y(self, y: Array) -> Array: ...

    @abstractmethod
    def geometry(self, method: str) -> convex.Geometry:
        """The mirror map on y."""

    @abstractmethod
    def coupling(self) -> float:
        """How fast one side's gradient changes with the other's point: the spectral norm of A on the feasible sets."""

    @abstractmethod
    def error(self, x: Array, upper: float) -> float:
        """How far `x` and the bound are from proving each other optimal, on the scale of `tolerance`."""

    @abstractmethod
    def metrics(self, x: Array, upper: float) -> dict[str, float]:
        """A row of the history, in the user's terms."""


class Gradients:
    """Counts gradient queries. With a device, it replaces each exact gradient by the device's measurement of it."""

    def __init__(self, device: Device | None, seed: int) -> None:
        WHOLE.check("seed", seed)
        self._readout, self._calls = None if device is None else Readout(device, seed), 0

    @property
    def queries(self) -> int:
        return self._calls if self._readout is None else self._readout.queries

    def centre(self, y: Array) -> Array:
        return y if self._readout is None else self._readout.centre(y)

    def read(self, gradient: Array, lipschitz: float) -> Array:
        self._calls += 1
        return gradient if self._readout is None else self._readout.from_gradient(gradient, lipschitz or 1.0)


def solve(
    problem: Saddle, run: Run, gradients: Gradients, method: str, step_size: convex.StepSize, tolerance: float
) -> tuple[_Pair, dict[str, Any]]:
    """The best x and y met, and the metrics of that pair with the run's summary."""
    one_of("mirror_prox", *convex.NONSMOOTH).check("method", method)
    NOT_NEGATIVE.check("tolerance", tolerance)
    convex.check_step_size(step_size)
    if method == "mirror_prox":
        if step_size is not None:
            raise ValueError("method='mirror_prox' finds its own step here. Remove `step_size`, or change the method.")
        sequence = _restarted_mirror_prox(problem, gradients)
    else:
        sequence = _descent(problem, gradients, method, step_size)
    best: _Pair | None = None
    upper = error = math.inf

    def keep_best(candidates: list[_Pair]) -> _Pair:
        nonlocal upper, error
        known = [] if best is None else [best]
        bounds = [upper] * len(known) + [problem.upper(pair.y) for pair in candidates]
        pairs, upper = known + candidates, min(bounds)
        errors = [problem.error(pair.x, upper) for pair in pairs]
        x, error = pairs[np.argmin(errors)].x, min(errors)
        run.record(queries=gradients.queries, **problem.metrics(x, upper))
        return _Pair(x, pairs[np.argmin(bounds)].y)

    for step, candidates in zip(run, sequence, strict=False):
        if step % _CHECK_EVERY == 0:
            best = keep_best(candidates)
            if error <= tolerance:
                run.stop("converged")
    if best is None or (run.steps - 1) % _CHECK_EVERY:
        best = keep_best(candidates)
    summary = run.summary() | ({"stop_reason": "converged"} if error <= tolerance else {})
    return best, {**problem.metrics(best.x, upper), "queries": gradients.queries, **summary}


def spectral_norm(matrix: Any) -> float:
    gram = matrix @ matrix.T if matrix.shape[0] <= matrix.shape[1] else matrix.T @ matrix
    return math.sqrt(max(np.linalg.eigvalsh(gram if isinstance(gram, np.ndarray) else gram.toarray())[-1], 0))


def _descent(problem: Saddle, gradients: Gradients, method: str, step_size: convex.StepSize) -> Iterator[list[_Pair]]:
    """Minimise f(y). The best response x gives a subgradient, and the mean response solves the other side."""
    response = np.zeros_like(problem.c)

    def subgradient(y: Array) -> Array:
        nonlocal response
        response = problem.xs.best(problem.gradient_x(gradients.centre(y)))
        return gradients.read(problem.gradient_y(response), problem.lipschitz)

    mean = _Pair(response, np.zeros_like(problem.b))
    for count, y in enumerate(convex.iterates(method, subgradient, problem.geometry(method), step_size), 1):
        mean = _running_mean(mean, _Pair(response, y), 1 / count)
        yield [mean, _Pair(response, y)]


def _restarted_mirror_prox(problem: Saddle, gradients: Gradients) -> Iterator[list[_Pair]]:
    """Euclidean mirror prox on both sides, restarted from its mean or last point as the error falls.

    At a restart, the ratio of the two sides' steps moves towards the ratio of the distances that they travelled.
    """
    length, largest_c, largest_a = 0.9 / problem.coupling(), np.abs(problem.c).max(), abs(problem.matrix).max()
    balance = float(np.linalg.norm(problem.c) / np.linalg.norm(problem.b)) if problem.c.any() and problem.b.any() else 1

    def advance(origin: _Pair, at: _Pair) -> _Pair:
        ascent = gradients.read(problem.gradient_x(at.y), largest_c + largest_a * np.abs(at.y).sum())
        descent = gradients.read(problem.gradient_y(at.x), problem.lipschitz)
        return _Pair(
            problem.xs.project(origin.x + length / balance * ascent),
            problem.project_y(origin.y - length * balance * descent),
        )

    point = anchor = mean = _Pair(problem.xs.project(np.zeros_like(problem.c)), problem.geometry("subgradient").start)
    anchor_error = last_error = math.inf
    steps = epoch = 0
    while True:
        steps, epoch = steps + 1, epoch + 1
        middle = advance(point, point)
        point, mean = advance(point, middle), _running_mean(mean, middle, 1 / epoch)
        yield [mean, point]
        if (steps - 1) % _CHECK_EVERY or steps == 1:
            continue
        errors = [problem.error(pair.x, problem.upper(pair.y)) for pair in (mean, point)]
        error = min(errors)
        # Restart after a large decrease, after a small one that has stalled, or when the epoch has grown long.
        if error <= 0.2 * anchor_error or last_error < error <= 0.8 * anchor_error or epoch >= 0.36 * steps:
            point = (mean, point)[np.argmin(errors)]
            moved_x, moved_y = (float(np.linalg.norm(new - old)) for new, old in zip(point, anchor, strict=True))
            if moved_x > 1e-12 * np.linalg.norm(point.x) and moved_y > 1e-12 * np.linalg.norm(point.y):
                balance = math.sqrt(balance * moved_y / moved_x)
            anchor, anchor_error, epoch = point, error, 0
        last_error = error


def _running_mean(mean: _Pair, pair: _Pair, share: float) -> _Pair:
    return _Pair(mean.x + share * (pair.x - mean.x), mean.y + share * (pair.y - mean.y))


class ConicProgram(Saddle):
    """Maximise sign · c·x over `xs` with rows · x ≤ limits, or = where `free`. The rows are scaled to the norm 1."""

    def __init__(
        self, c: Array, rows: Array, limits: Array, free: Any, xs: Weights, sign: int, max_multipliers: float | None
    ) -> None:
        norms = np.linalg.norm(rows, axis=1)
        self.row_norms = np.where(norms > 0, norms, 1.0)
        matrix, b = rows / self.row_norms[:, None], limits / self.row_norms
        if matrix.size > _SPARSE_FROM and np.count_nonzero(matrix) < matrix.size / 10:
            matrix = require("scipy.sparse", extra="solvers", purpose="Solving a large program").csr_array(matrix)
        super().__init__(sign * c, matrix, b, xs, np.abs(b).max() + xs.total)
        self._free, self._sign, self._max_multipliers = free, sign, max_multipliers
        self._ys = Box(np.where(free, -np.inf, 0.0))
        self._worst = float(self.c @ xs.best(-self.c))
        # Relative errors need a floor where the optimum or the limits are 0.
        self._limit_scale = np.abs(b).max() or xs.total
        self._value_floor = 1e-3 * (np.abs(c).max() or 1.0) * min(self._limit_scale, xs.total)

    def project_y(self, y: Array) -> Array:
        return self._ys(y)

    def geometry(self, method: str) -> convex.Geometry:
        if method == "subgradient":
            return convex.euclidean(np.zeros_like(self.b), self._ys)
        return convex.entropic_ball(float(self._max_multipliers or 0), self._free)

    def coupling(self) -> float:
        return spectral_norm(self.matrix) or 1.0

    def error(self, x: Array, upper: float) -> float:
        if upper < self._worst - 1e-6 * (abs(self._worst) + self._value_floor):
            raise ValueError(
                "The program is infeasible: no solution whose sum (or trace) is "
                f"{'' if self.xs.exact else 'at most '}{self.xs.total:g} meets all the constraints. Relax them, or "
                "change that sum."
            )
        value = float(self.c @ x)
        gap = abs(upper - value) / max(abs(upper), abs(value), self._value_floor)
        return max(gap, self._misses(x).max() / min(self._limit_scale, self.xs.total))

    def metrics(self, x: Array, upper: float) -> dict[str, float]:
        violation = float((self._misses(x) * self.row_norms).max())
        return {"value": self._sign * float(self.c @ x), "bound": self._sign * upper, "violation": violation}

    def _misses(self, x: Array) -> Array:
        slack = self.gradient_y(x)
        return np.where(self._free, np.abs(slack), np.maximum(-slack, 0))
