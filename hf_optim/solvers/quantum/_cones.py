"""The sets over which the maximising side of a game, an LP or an SDP ranges."""

import numpy as np

from hf_optim._extras import require
from hf_optim.solvers._inputs import Array
from hf_optim.solvers.quantum._domains import project_simplex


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
