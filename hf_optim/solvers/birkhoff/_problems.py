"""Classic objectives on permutations."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from hf_optim.solvers.birkhoff._checks import Mask, Permutation, as_permutation, as_square


class Problem(ABC):
    """A function of permutations of `n` items, of which `mask`, unless it is None, allows only some."""

    n: int
    mask: Mask | None = None

    def __call__(self, permutation: Any) -> float:
        """The cost of `permutation`."""
        return float(self._cost(as_permutation("permutation", permutation, self.n)))

    @abstractmethod
    def _cost(self, permutation: Permutation) -> Any: ...


class QuadraticAssignment(Problem):
    """`Σ flows[i, j] · distances[p[i], p[j]]`, as a function of p: facility i stands at location `p[i]`.

    Args:
        flows: (n, n), between facilities. It need not be symmetric.
        distances: (n, n), between locations. Nor need this.

    Attributes:
        n: The number of facilities. The two matrices are attributes too.
    """

    def __init__(self, flows: Any, distances: Any) -> None:
        self.flows = as_square("flows", flows)
        self.n = len(self.flows)
        self.distances = as_square("distances", distances, self.n)

    def _cost(self, permutation: Permutation) -> Any:
        return np.vdot(self.flows, self.distances.take(permutation, 0).take(permutation, 1))


class TravellingSalesman(Problem):
    """The length of the closed tour `p[0], p[1], …, p[0]`, as a function of p.

    Args:
        distances: (n, n), with the way from a to b at `[a, b]`.

    Attributes:
        n: The number of cities. The matrix is an attribute too.
    """

    def __init__(self, distances: Any) -> None:
        self.distances = as_square("distances", distances)
        self.n = len(self.distances)
        self._previous = np.arange(self.n) - 1

    def _cost(self, permutation: Permutation) -> Any:
        return self.distances[permutation[self._previous], permutation].sum()


class FeedbackArcSet(Problem):
    """The weight of the arcs that point backwards when the nodes stand in the order p, as a function of p.

    Args:
        weights: (n, n), with that of the arc from a to b at `[a, b]`. Loops count in no order.

    Attributes:
        n: The number of nodes. The matrix is an attribute too.
    """

    def __init__(self, weights: Any) -> None:
        self.weights = as_square("weights", weights)
        self.n = len(self.weights)
        self._backwards = np.tri(self.n, k=-1)

    def _cost(self, permutation: Permutation) -> Any:
        return np.vdot(self._backwards, self.weights.take(permutation, 0).take(permutation, 1))
