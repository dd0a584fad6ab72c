"""An LP or an SDP as a saddle-point problem between its variables and its multipliers."""

from typing import Any

import numpy as np

from hf_optim._extras import require
from hf_optim.solvers._inputs import SCALE, Array
from hf_optim.solvers.quantum import _saddle, _steps
from hf_optim.solvers.quantum._cones import Weights
from hf_optim.solvers.quantum._domains import Box

_SPARSE_FROM = 20_000


class ConicProgram(_saddle.Saddle):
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

    def geometry(self, method: str) -> _steps.Geometry:
        if method == "subgradient":
            return _steps.euclidean(np.zeros_like(self.b), self._ys)
        return _steps.entropic_ball(float(self._max_multipliers or 0), self._free)

    def coupling(self) -> float:
        return _saddle.spectral_norm(self.matrix) or 1.0

    def error(self, x: Array, upper: float) -> float:
        if upper < self._worst - 1e-6 * (abs(self._worst) + self._value_floor):
            raise ValueError(
                f"The program is infeasible: no point of sum or trace {'' if self.xs.exact else 'at most '}"
                f"{self.xs.total:g} meets all the constraints. Correct them, or that number."
            )
        value = float(self.c @ x)
        gap = abs(upper - value) / max(abs(upper), abs(value), self._value_floor)
        return max(gap, self._misses(x).max() / min(self._limit_scale, self.xs.total))

    def figures(self, x: Array, upper: float) -> dict[str, float]:
        violation = float((self._misses(x) * self.row_norms).max())
        return {"value": self._sign * float(self.c @ x), "bound": self._sign * upper, "violation": violation}

    def _misses(self, x: Array) -> Array:
        slack = self.slope_y(x)
        return np.where(self._free, np.abs(slack), np.maximum(-slack, 0))


def check_max_multipliers(method: str, max_multipliers: float | None) -> None:
    if method in ("mirror_descent", "dual_averaging"):
        if max_multipliers is None:
            raise ValueError(f"method={method!r} needs `max_multipliers`. Pass it, or use 'subgradient'.")
        SCALE.check("max_multipliers", max_multipliers)
    elif max_multipliers is not None:
        raise ValueError("Only 'mirror_descent' and 'dual_averaging' use `max_multipliers`. Leave it out.")
