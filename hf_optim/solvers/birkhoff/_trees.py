"""Rooted binary trees as permutations, and two objectives on them.

With L leaves, the inner nodes are L, …, 2L − 2, and the last is the root. Node v takes the slot p[v], and the slots 2j
and 2j + 1 are the children of node L + j. A child's number must be below its parent's, so no cycle can arise.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim._extras import require
from hf_optim._options import COUNT
from hf_optim.solvers._inputs import as_array
from hf_optim.solvers.birkhoff._checks import Mask, Matrix, Permutation, as_permutation, as_square, check_items
from hf_optim.solvers.birkhoff._problems import Problem


def tree_mask(leaves: int) -> Mask:
    """The mask, of the side 2 · `leaves` − 2, whose permutations are the rooted binary trees. Each has several."""
    COUNT.check("leaves", leaves)
    if leaves < 2:
        raise ValueError("A tree needs at least 2 leaves.")
    check_items(2 * leaves - 2)
    nodes = np.arange(2 * leaves - 2)
    return leaves + nodes // 2 > nodes[:, None]


def tree_children(permutation: Any) -> NDArray[np.int64]:
    """The tree of a `permutation` that `tree_mask` allows. Row j holds node L + j's children, as in scikit-learn."""
    if (n := len(permutation)) % 2 or not n:
        raise ValueError(f"A tree with L leaves is a permutation of 2L − 2 items, got {n}.")
    return _children(as_permutation("permutation", permutation, n))


def _children(permutation: Permutation) -> NDArray[np.int64]:
    children, leaves = permutation.argsort().reshape(-1, 2), len(permutation) // 2 + 1
    if (children >= np.arange(leaves, 2 * leaves - 1)[:, None]).any():
        raise ValueError(f"The permutation is not a tree. Keep to `tree_mask({leaves})`.")
    return children


class HierarchicalClustering(Problem):
    """Dasgupta's cost: Σ over pairs i < j of their similarity times the size of the smallest cluster that has both.

    Args:
        similarities: (L, L), symmetric and not negative. The diagonal plays no part.

    Attributes:
        n: 2L − 2, the size of the permutations that it is called on.
        mask: `tree_mask(L)`, which `minimize` applies by itself.
    """

    def __init__(self, similarities: Any) -> None:
        self._similarities = _symmetric("similarities", similarities)
        self.mask = tree_mask(len(self._similarities))
        self.n = len(self.mask)

    def to_linkage(self, permutation: Any) -> Matrix:
        """The tree of `permutation`, for SciPy's `dendrogram` and `fcluster`. A cluster's height is its size."""
        children = _children(as_permutation("permutation", permutation, self.n))
        leaves, sizes = len(self._similarities), self._members(children).sum(1)
        order = sizes.argsort(kind="stable")
        return np.column_stack([order.argsort()[children], sizes[leaves:], sizes[leaves:]])[order[leaves:] - leaves]

    def from_linkage(self, linkage: Any) -> Permutation:
        """The permutation, fit for `init`, of `linkage`, the result of SciPy's function of that name."""
        children = as_array("linkage", linkage, (self.n // 2, 4))[:, :2]
        return as_permutation("linkage[:, :2]", children.ravel(), self.n).argsort()

    def _members(self, children: NDArray[np.int64]) -> Matrix:
        """(nodes, leaves): 1 where the leaf lies below the node."""
        members = np.eye(self.n + 1, len(self._similarities))
        for node, (left, right) in enumerate(children.tolist(), len(self._similarities)):
            members[node] = members[left] + members[right]
        return members

    def _cost(self, permutation: Permutation) -> Any:
        children = _children(permutation)
        left, right = self._members(children)[children.T]
        return ((left @ self._similarities) * right).sum(1) @ (left + right).sum(1)


class SteinerTree(Problem):
    """The length of the shortest network in a graph that joins the terminals in the shape of a given tree.

    The leaves are the terminals. Dynamic programming puts each inner node on its best vertex, and shortest paths join
    them. The lowest value over all trees is the length of a minimum Steiner tree.

    Args:
        lengths: (V, V), symmetric, dense or sparse: the length of each edge, and 0 where there is none.
        terminals: L vertices, at least two.

    Attributes:
        n: 2L − 2, the size of the permutations that it is called on.
        mask: `tree_mask(L)`, which `minimize` applies by itself.
    """

    def __init__(self, lengths: Any, terminals: Any) -> None:
        self._lengths = _symmetric("lengths", lengths.toarray() if hasattr(lengths, "toarray") else lengths)
        given = as_array("terminals", terminals, ("k",))
        if not np.isin(given, np.arange(len(self._lengths))).all() or not 1 < len(given) == len(set(given)):
            raise ValueError(
                f"`terminals` must be two or more different vertices from 0 to {len(self._lengths) - 1}, got "
                f"{terminals!r:.120}."
            )
        self._terminals = given.astype(np.int64)
        self._distances, self._before = _on_graph("shortest_path", self._lengths, return_predecessors=True)
        first = self._terminals[0]
        if (apart := self._terminals[np.isinf(self._distances[first, self._terminals])]).size:
            raise ValueError(f"No path joins the terminals {first} and {apart[0]}. Add an edge, or drop one of them.")
        self.mask = tree_mask(len(self._terminals))
        self.n = len(self.mask)

    def edges(self, permutation: Any) -> list[tuple[int, int]]:
        """The graph's edges in the tree of `permutation`. They are shorter than its value where paths overlap."""
        used = np.zeros_like(self._lengths)
        for start, end in self._paths(_children(as_permutation("permutation", permutation, self.n))):
            while end != start:
                step = self._before[start, end]
                used[step, end], end = self._lengths[step, end], step
        tree = _on_graph("minimum_spanning_tree", used).toarray() > 0
        tree |= tree.T
        while (dead_ends := np.setdiff1d(np.flatnonzero(tree.sum(1) == 1), self._terminals)).size:
            tree[dead_ends] = tree[:, dead_ends] = False
        return [(a, b) for a, b in np.argwhere(np.triu(tree)).tolist()]

    def _reach(self, children: NDArray[np.int64]) -> list[Matrix]:
        """For each node but the root, and each vertex: the least length that joins the node's leaves to the vertex."""
        reach = list(self._distances[self._terminals])
        for left, right in children[:-1].tolist():
            reach.append((self._distances + (reach[left] + reach[right])).min(1))
        return reach

    def _paths(self, children: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
        """The two ends of each branch, from the root down."""
        reach, leaves = self._reach(children), len(self._terminals)
        vertex = dict(enumerate(self._terminals.tolist()))
        vertex[self.n] = (reach[children[-1, 0]] + reach[children[-1, 1]]).argmin()
        for parent in range(self.n, leaves - 1, -1):
            for child in children[parent - leaves].tolist():
                if child >= leaves:
                    left, right = children[child - leaves]
                    vertex[child] = (self._distances[vertex[parent]] + reach[left] + reach[right]).argmin()
                yield vertex[parent], vertex[child]

    def _cost(self, permutation: Permutation) -> Any:
        children = _children(permutation)
        reach = self._reach(children)
        return (reach[children[-1, 0]] + reach[children[-1, 1]]).min()


def _on_graph(algorithm: str, lengths: Matrix, **options: Any) -> Any:
    sparse = require("scipy.sparse", extra="solvers", purpose="A Steiner tree")
    # SciPy would take the entries of a dense graph that are below 1e-8 for missing edges.
    return getattr(sparse.csgraph, algorithm)(sparse.csr_array(lengths), **options)


def _symmetric(name: str, value: Any) -> Matrix:
    matrix = as_square(name, value, signed=False)
    if (differs := np.abs(matrix - matrix.T) > 1e-6 * matrix.max()).any():
        row, column = np.argwhere(differs)[0]
        raise ValueError(f"`{name}` must be symmetric, but [{row}, {column}] differs from [{column}, {row}].")
    return (matrix + matrix.T) / 2
