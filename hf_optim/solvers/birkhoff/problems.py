"""Objectives on permutations and trees, and the files of QAPLIB and TSPLIB.

With L leaves, the inner nodes are L, …, 2L − 2, and the last is the root. Node v takes the slot p[v], and the slots 2j
and 2j + 1 are the children of node L + j. A child's number must be below its parent's, so no cycle can arise.
"""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim.solvers.birkhoff.extension import Mask, Matrix, Permutation, as_permutation, as_square, check_items
from hf_optim.solvers.common import as_array
from hf_optim.utils.imports import require
from hf_optim.utils.options import COUNT
from hf_optim.utils.text import read_lines

_KEYWORD = re.compile(r"\s*([A-Za-z_]+)\s*:(.*)")
_SECTION = re.compile(r"\s*(\w+_SECTION|EOF)\b\s*:?(.*)", re.IGNORECASE)
# A symmetric matrix's triangle, read by columns, is the other one read by rows.
_TRIANGLES = {
    "UPPER_ROW": (np.triu_indices, 1),
    "LOWER_COL": (np.triu_indices, 1),
    "UPPER_DIAG_ROW": (np.triu_indices, 0),
    "LOWER_DIAG_COL": (np.triu_indices, 0),
    "LOWER_ROW": (np.tril_indices, -1),
    "UPPER_COL": (np.tril_indices, -1),
    "LOWER_DIAG_ROW": (np.tril_indices, 0),
    "UPPER_DIAG_COL": (np.tril_indices, 0),
}
_METRICS = ("EUC_2D", "EUC_3D", "MAN_2D", "MAN_3D", "MAX_2D", "MAX_3D", "CEIL_2D", "ATT", "GEO")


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


# QAPLIB's and TSPLIB's files.


def read_qaplib(path: str | os.PathLike[str], *, encoding: str | None = None) -> QuadraticAssignment:
    """The problem in the QAPLIB `.dat` file at `path`: n, the flows and the distances, separated by any whitespace.

    The file may be gzipped. Name its `encoding` if it is neither UTF-8 nor has a byte-order mark.
    """
    numbers = [number for place, line in _lines(path, encoding) for number in _numbers(line, place)]
    n = _size(numbers[0] if numbers else "nothing", f"{path}: the first number")
    _check_count(numbers[1:], 2 * n * n, f"{path}: two matrices of size {n}")
    return QuadraticAssignment(*np.reshape(numbers[1:], (2, n, n)))


def read_tsplib(path: str | os.PathLike[str], *, encoding: str | None = None) -> TravellingSalesman:
    """The problem in the TSPLIB file at `path`, of the type TSP or ATSP. City k becomes k − 1.

    It reads the weight types EUC, MAN and MAX in 2D and 3D, CEIL_2D, ATT, GEO, and EXPLICIT in every layout, and rounds
    distances as that format prescribes. The file and its `encoding` are as for `read_qaplib`.
    """
    header, sections = _parse_tsplib(_lines(path, encoding))
    if (kind := header.get("TYPE", "TSP")) not in ("TSP", "ATSP"):
        raise ValueError(f"{path} has the TYPE {kind!r}. Give a file of the type TSP or ATSP.")
    if "FIXED_EDGES_SECTION" in sections:
        raise ValueError(f"{path} fixes edges, which the tour would not respect. Remove FIXED_EDGES_SECTION.")
    n = _size(header.get("DIMENSION", "nothing"), f"{path}: DIMENSION")
    metric = header.get("EDGE_WEIGHT_TYPE")
    if metric == "EXPLICIT":
        layout = header.get("EDGE_WEIGHT_FORMAT")
        return TravellingSalesman(_explicit(sections.get("EDGE_WEIGHT_SECTION", []), layout, n, path))
    if metric not in _METRICS:
        raise ValueError(f"{path}: EDGE_WEIGHT_TYPE is {metric!r}. Use EXPLICIT or one of {', '.join(_METRICS)}.")
    width, numbers = 4 if metric.endswith("3D") else 3, sections.get("NODE_COORD_SECTION", [])
    _check_count(numbers, n * width, f"{path}: the {n} numbered cities of NODE_COORD_SECTION")
    table = np.reshape(numbers, (n, width))
    if missing := set(range(1, n + 1)).difference(table[:, 0]):
        raise ValueError(f"{path}: city {min(missing)} is missing. Number the cities from 1 to {n}.")
    distances = _distances(metric, table[table[:, 0].argsort(), 1:])
    np.fill_diagonal(distances, 0)
    return TravellingSalesman(distances)


def _parse_tsplib(lines: Iterator[tuple[str, str]]) -> tuple[dict[str, str], dict[str, list[float]]]:
    """The first word of each keyword's value, and the numbers of each section."""
    header: dict[str, str] = {}
    sections: dict[str, list[float]] = {}
    numbers = None
    for place, line in lines:
        if section := _SECTION.fullmatch(line):
            numbers = None if section[1].upper() == "EOF" else sections.setdefault(section[1].upper(), [])
            line = section[2]
        elif keyword := _KEYWORD.fullmatch(line):
            if (name := keyword[1].upper()) in header and name != "COMMENT":
                raise ValueError(f"{place}: {name} is given twice. Keep one instance in a file.")
            header[name] = "".join(keyword[2].upper().split()[:1])
            continue
        if numbers is not None:
            numbers += _numbers(line, place)
        elif line.strip():
            raise ValueError(f"{place}: {line.strip()!r:.60} is in no section, and is not `KEYWORD: value`. Remove it.")
    return header, sections


def _explicit(numbers: list[float], layout: str | None, n: int, path: str | os.PathLike[str]) -> Matrix:
    what = f"{path}: the weights of {n} cities in the layout {layout}"
    if layout == "FULL_MATRIX":
        _check_count(numbers, n * n, what)
        return np.reshape(numbers, (n, n))
    if layout not in _TRIANGLES:
        raise ValueError(f"{path}: EDGE_WEIGHT_FORMAT is {layout!r}. Use FULL_MATRIX, {', '.join(_TRIANGLES)}.")
    indices, offset = _TRIANGLES[layout]
    rows, columns = indices(n, offset)
    _check_count(numbers, len(rows), what)
    distances = np.zeros((n, n))
    distances[rows, columns] = distances[columns, rows] = numbers
    return distances


def _distances(metric: str, points: Matrix) -> Matrix:
    """The distances between all cities, rounded as TSPLIB prescribes for each metric."""
    if metric == "GEO":
        return _on_the_globe(points)
    offsets = points[:, None] - points
    if metric == "ATT":
        return np.ceil(np.sqrt(np.square(offsets).sum(-1) / 10))
    norms = np.linalg.norm(offsets, {"MAN": 1, "MAX": np.inf}.get(metric[:3], 2), axis=-1)
    return np.ceil(norms) if metric == "CEIL_2D" else np.floor(norms + 0.5)


def _on_the_globe(points: Matrix) -> Matrix:
    """Coordinates are DDD.MM, degrees and minutes. The short π is the format's own."""
    degrees = np.trunc(points)
    latitude, longitude = (3.141592 * (degrees + 5 * (points - degrees) / 3) / 180).T
    across = np.cos(longitude[:, None] - longitude)
    cosine = (1 + across) * np.cos(latitude[:, None] - latitude) - (1 - across) * np.cos(latitude[:, None] + latitude)
    return np.floor(6378.388 * np.arccos(np.clip(cosine / 2, -1, 1)) + 1)


def _lines(path: str | os.PathLike[str], encoding: str | None) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_lines(Path(path).expanduser(), encoding), 1):
        yield f"{path}, line {number}", line.rstrip()


def _numbers(line: str, place: str) -> list[float]:
    numbers = [_number(word) for word in line.split()]
    for word, number in zip(line.split(), numbers, strict=True):
        if not math.isfinite(number):
            raise ValueError(f"{place}: {word!r:.40} is not a number. Write numbers as in -1.5, with spaces between.")
    return numbers


def _number(word: str | float) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


def _size(word: str | float, what: str) -> int:
    size = _number(word)
    if not (size.is_integer() and size >= 1):
        raise ValueError(f"{what} must be the number of items, got {word}.")
    check_items(int(size))
    return int(size)


def _check_count(numbers: list[float], expected: int, what: str) -> None:
    if len(numbers) != expected:
        raise ValueError(
            f"{what} take {expected:,} numbers, but there are {len(numbers):,}. Check the size and the end."
        )


# Rooted binary trees as permutations, and two objectives on them.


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

    `from_linkage` and `to_linkage` convert from and to SciPy's trees, so that a search can start from average linkage.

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
        apart = self._terminals[np.isinf(self._distances[first, self._terminals])]
        if apart.size:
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
