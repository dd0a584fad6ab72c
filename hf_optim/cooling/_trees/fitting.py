"""From scikit-learn's trees to ours."""

import math

import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from hf_optim.cooling._physics import Array
from hf_optim.cooling._trees.features import SETPOINTS
from hf_optim.cooling._trees.tree import Node, Tree

_SMALLEST_LEAF = 5


class Fit:
    """A regression tree, or with `levels` a decision tree over so many evenly spaced values."""

    def __init__(
        self, setpoint: str, table: Array, values: Array, *, max_depth: int, levels: int | None, seed: int
    ) -> None:
        self._setpoint = setpoint
        settings = {"max_depth": max_depth, "min_samples_leaf": _SMALLEST_LEAF, "random_state": seed}
        tenths = np.rint(10 * table)  # whole numbers survive scikit-learn's float32
        if levels is None:
            self._nodes = DecisionTreeRegressor(**settings).fit(tenths, values).tree_
            self._values, self._spreads = self._nodes.value[:, 0, 0], np.sqrt(self._nodes.impurity.clip(0))
        else:
            low, high = SETPOINTS[setpoint].bounds
            spacing = (high - low) / (levels - 1)
            classifier = DecisionTreeClassifier(**settings).fit(tenths, np.rint((values - low) / spacing).astype(int))
            self._nodes = classifier.tree_
            self._values = low + spacing * classifier.classes_[self._nodes.value[:, 0].argmax(-1)]
            self._spreads = np.zeros_like(self._values)

    def tree(self, caution: float = 0.0) -> Tree:
        """A regression tree's leaves move to the colder side by `caution` standard deviations of their own data."""
        nodes, (_, bounds, names, colder) = self._nodes, SETPOINTS[self._setpoint]
        leaves = np.clip(self._values + colder * caution * self._spreads, *bounds).round(2).tolist()

        def node(index: int) -> Node:
            if nodes.children_left[index] < 0:
                return leaves[index]
            then, otherwise = node(nodes.children_left[index]), node(nodes.children_right[index])
            if then == otherwise:
                return then
            threshold = math.floor(nodes.threshold[index]) / 10
            return {"if": names[nodes.feature[index]], "at_most": threshold, "then": then, "else": otherwise}

        return Tree(self._setpoint, node(0))
