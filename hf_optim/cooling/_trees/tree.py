"""One tree: running and printing it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_optim._compiled import compiled
from hf_optim._options import NUMBER
from hf_optim.cooling._physics import Array
from hf_optim.cooling._trees.features import QUANTITIES, SETPOINTS

# A leaf is its value. A split is {"if": a feature, "at_most": a threshold, "then": a node, "else": a node}.
Node = float | dict[str, Any]
_LEAF = -1


class Condition(NamedTuple):
    """A reading, and the bounds that a path's questions put on it; infinite where they put none."""

    feature: str
    value: float
    above: float = -math.inf
    at_most: float = math.inf

    def __str__(self) -> str:
        quantity, bounds = QUANTITIES[self.feature], {"above": self.above, "at most": self.at_most}
        sides = [f"{side} {quantity.amount(bound)}" for side, bound in bounds.items() if math.isfinite(bound)]
        return f"{quantity.wording} ({quantity.amount(self.value)}) is {' but '.join(sides)}"


class Decision(NamedTuple):
    """The way from a tree's root to a leaf."""

    setpoint: str
    value: float
    conditions: tuple[Condition, ...]

    def __str__(self) -> str:
        quantity = SETPOINTS[self.setpoint].quantity
        reason = "because " + ", and ".join(map(str, self.conditions)) if self.conditions else "whatever the readings"
        return f"{quantity.wording} {quantity.amount(self.value)}, {reason}"


class Tree:
    """Gives one of `SETPOINTS` from its features."""

    def __init__(self, setpoint: str, root: Node) -> None:
        self.setpoint, self.root = setpoint, root
        self._quantity, self._bounds, self._features, _ = SETPOINTS[setpoint]
        rows: list[list[Any]] = []
        self.depth = self._flatten(root, rows)
        self._columns, self._numbers, self._elses = (np.array(column) for column in zip(*rows, strict=True))
        self.leaves = int((self._columns == _LEAF).sum())

    def predict(self, table: Array) -> Array:
        """[..., features] to [...]."""
        rows = table.reshape(-1, len(self._features))
        return _descend(rows, self._columns, self._numbers, self._elses).reshape(table.shape[:-1])

    def decide(self, row: Array) -> Decision:
        """With one condition for each feature that is asked about."""
        node, readings = self.root, dict(zip(self._features, row.tolist(), strict=True))
        conditions: dict[str, Condition] = {}
        while isinstance(node, dict):
            feature, threshold = node["if"], node["at_most"]
            known = conditions.get(feature, Condition(feature, readings[feature]))
            if known.value <= threshold:
                conditions[feature], node = known._replace(at_most=min(threshold, known.at_most)), node["then"]
            else:
                conditions[feature], node = known._replace(above=max(threshold, known.above)), node["else"]
        return Decision(self.setpoint, node, tuple(conditions.values()))

    def lines(self, node: Node, depth: float) -> Iterator[str]:
        """Below `depth` questions, only the range of the leaves."""
        if not isinstance(node, dict):
            yield self._quantity.amount(node)
        elif depth == 0:
            values = list(_leaves(node))
            yield f"{min(values):g} to {self._quantity.amount(max(values))}, by {len(values)} rules"
        else:
            asked = QUANTITIES[node["if"]]
            question = f"if {asked.wording} is at most {asked.amount(node['at_most'])}:"
            for head, branch in ((question, "then"), ("else:", "else")):
                body = list(self.lines(node[branch], depth - 1))
                yield from [f"{head} {body[0]}"] if len(body) == 1 else [head, *(f"  {line}" for line in body)]

    def _flatten(self, node: Node, rows: list[list[Any]]) -> int:
        """Append (column, threshold or value, row of "else") in preorder, and return the depth."""
        if not isinstance(node, dict):
            if not (NUMBER.holds(node) and self._bounds[0] <= node <= self._bounds[1]):
                raise ValueError(f"a leaf of {self.setpoint!r} is {node!r:.40}, not a number within {self._bounds}")
            rows.append([_LEAF, float(node), 0])
            return 0
        if node["if"] not in self._features or not NUMBER.holds(node["at_most"]):
            raise ValueError(f"{self.setpoint!r} cannot ask if {node['if']!r:.40} is at most {node['at_most']!r:.40}")
        rows.append(row := [self._features.index(node["if"]), float(node["at_most"]), 0])
        depth = self._flatten(node["then"], rows)
        row[2] = len(rows)
        return 1 + max(depth, self._flatten(node["else"], rows))


def _leaves(node: Node) -> Iterator[float]:
    if isinstance(node, dict):
        yield from _leaves(node["then"])
        yield from _leaves(node["else"])
    else:
        yield node


@compiled
def _descend(rows: Array, columns: NDArray[np.int64], numbers: Array, elses: NDArray[np.int64]) -> Array:
    values = np.empty(len(rows))
    for row in range(len(rows)):
        node = 0
        while columns[node] != _LEAF:
            node = node + 1 if rows[row, columns[node]] <= numbers[node] else elses[node]
        values[row] = numbers[node]
    return values
