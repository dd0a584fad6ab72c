"""A controller made of four decision trees, which read as rules."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_optim.cooling.layout import (
    BLADES,
    CABINET_FEATURES,
    LOADS,
    OFFSET_RANGE,
    PRESSURE_RANGE,
    SUPPLY_RANGE,
    TOWER_FEATURES,
    Layout,
    shares,
)
from hf_optim.cooling.physics import Array
from hf_optim.cooling.plant import Controls
from hf_optim.cooling.pretrained import Pretrained
from hf_optim.utils.files import read_record, write_record, write_text
from hf_optim.utils.imports import compiled
from hf_optim.utils.options import NUMBER, WHOLE, Rule, optional

# A leaf is its value. A split is {"if": a feature, "at_most": a threshold, "then": a node, "else": a node}.
Node = float | dict[str, Any]
_LEAF = -1
_TREES_NAME, _FORMAT_VERSION = "tree_policy.json", 1
_CARD_DEPTH = 3


class _Quantity(NamedTuple):
    wording: str
    unit: str

    def amount(self, value: float) -> str:
        return f"{value + 0.0:g} {self.unit}"


# The features that the trees split on. The names are part of the stored format.
_QUANTITIES = {
    "group_share": _Quantity("the group's share of the cabinet's load", "%"),
    "group_load": _Quantity("the group's load", "kW"),
    "group_temperature": _Quantity("the group's temperature", "°C"),
    "group_excess": _Quantity("the group's temperature less the cabinet's mean", "K"),
    "cabinet_hottest": _Quantity("the cabinet's hottest group", "°C"),
    "cabinet_temperature": _Quantity("the cabinet's mean temperature", "°C"),
    "cabinet_highest_load": _Quantity("the cabinet's highest load", "kW"),
    "cabinet_load": _Quantity("the cabinet's total load", "kW"),
    "cabinet_supply": _Quantity("the cabinet's supply water", "°C"),
    "cold_water": _Quantity("the cold water", "°C"),
    "hot_water": _Quantity("the hot water", "°C"),
    "wet_bulb": _Quantity("the wet bulb", "°C"),
    "site_hottest": _Quantity("the site's hottest group", "°C"),
    "site_highest_load": _Quantity("the site's highest load", "kW"),
    "site_mean_load": _Quantity("the site's mean load", "kW"),
}
_GROUP, _CABINET, _SITE = (
    tuple(name for name in _QUANTITIES if name.startswith(start)) for start in ("group", "cabinet", "site")
)
_OF_CABINETS = (*_CABINET, "cold_water", "wet_bulb", "site_mean_load")


class _Setpoint(NamedTuple):
    quantity: _Quantity
    bounds: tuple[float, float]
    features: tuple[str, ...]
    colder: int  # the direction that cools the blades


# By the fields of `Controls`. One tree sets each for every cabinet, group or tower.
SETPOINTS = {
    "supply": _Setpoint(_Quantity("supply setpoint", "°C"), SUPPLY_RANGE, _OF_CABINETS, -1),
    "pressure": _Setpoint(_Quantity("pump pressure", "psi"), PRESSURE_RANGE, _OF_CABINETS, 1),
    "valves": _Setpoint(_Quantity("valve opening", "%"), (0.0, 100.0), _GROUP + _CABINET, 0),
    "tower_offset": _Setpoint(
        _Quantity("tower setpoint above the wet bulb", "K"),
        OFFSET_RANGE,
        (*_SITE, "wet_bulb", "hot_water"),  # not its fans or outlet: a tree would follow its own last choice
        -1,
    ),
}


def features(layout: Layout, observation: ArrayLike) -> dict[str, Array]:
    """For each setpoint, [*its shape in `Controls`, its features]. In tenths, so that a printed rule is exact."""
    observation = np.asarray(observation, dtype=np.float64)
    cabinets, towers = layout.split_observation(observation)
    if not np.isfinite(observation).all():
        where = np.argwhere(~np.isfinite(observation))[0].tolist()
        raise ValueError(f"The observation is not finite at {where}. Check the plant's readings.")
    blades, loads = cabinets[..., BLADES], cabinets[..., LOADS]
    of_towers = {name: towers[..., column] for column, name in enumerate(TOWER_FEATURES)}
    of_towers.update(zip(_SITE, map(of_towers.get, ("hottest_blade", "highest_load", "mean_load")), strict=True))
    mean = blades.sum(-1) / blades.shape[-1]
    own = blades.max(-1), mean, loads.max(-1), loads.sum(-1), cabinets[..., CABINET_FEATURES.index("supply")]
    of_cabinets = dict(zip(_CABINET, own, strict=True))
    of_groups = dict(zip(_GROUP, (100 * shares(loads), loads, blades, blades - mean[..., None]), strict=True))
    of_groups |= {name: values[..., None] for name, values in of_cabinets.items()}
    of_cabinets |= {name: of_towers[name][..., :1] for name in ("wet_bulb", "site_mean_load")}
    of_cabinets["cold_water"] = cabinets[..., CABINET_FEATURES.index("cold_water")]
    tables = {"supply": _table(of_cabinets, "supply"), "valves": _table(of_groups, "valves")}
    return {**tables, "pressure": tables["supply"], "tower_offset": _table(of_towers, "tower_offset")}


def targets(controls: Controls) -> dict[str, Array]:
    """In the setpoints' units."""
    return controls._replace(valves=100 * controls.valves)._asdict()


def _table(columns: dict[str, Array], setpoint: str) -> Array:
    names = SETPOINTS[setpoint].features
    table = np.empty((*columns[names[0]].shape, len(names)))
    for column, name in enumerate(names):
        table[..., column] = columns[name]
    return table.round(1, out=table)


# One tree: running and printing it.


class _Condition(NamedTuple):
    """A reading, and the bounds that a path's questions put on it; infinite where they put none."""

    feature: str
    value: float
    above: float = -math.inf
    at_most: float = math.inf

    def __str__(self) -> str:
        quantity, bounds = _QUANTITIES[self.feature], {"above": self.above, "at most": self.at_most}
        sides = [f"{side} {quantity.amount(bound)}" for side, bound in bounds.items() if math.isfinite(bound)]
        return f"{quantity.wording} ({quantity.amount(self.value)}) is {' but '.join(sides)}"


class _Decision(NamedTuple):
    """The way from a tree's root to a leaf."""

    setpoint: str
    value: float
    conditions: tuple[_Condition, ...]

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

    def decide(self, row: Array) -> _Decision:
        """With one condition for each feature that is asked about."""
        node, readings = self.root, dict(zip(self._features, row.tolist(), strict=True))
        conditions: dict[str, _Condition] = {}
        while isinstance(node, dict):
            feature, threshold = node["if"], node["at_most"]
            known = conditions.get(feature, _Condition(feature, readings[feature]))
            if known.value <= threshold:
                conditions[feature], node = known._replace(at_most=min(threshold, known.at_most)), node["then"]
            else:
                conditions[feature], node = known._replace(above=max(threshold, known.above)), node["else"]
        return _Decision(self.setpoint, node, tuple(conditions.values()))

    def lines(self, node: Node, depth: float) -> Iterator[str]:
        """Below `depth` questions, only the range of the leaves."""
        if not isinstance(node, dict):
            yield self._quantity.amount(node)
        elif depth == 0:
            values = list(_leaves(node))
            yield f"{min(values):g} to {self._quantity.amount(max(values))}, by {len(values)} rules"
        else:
            feature = _QUANTITIES[node["if"]]
            question = f"if {feature.wording} is at most {feature.amount(node['at_most'])}:"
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
        row = [self._features.index(node["if"]), float(node["at_most"]), 0]
        rows.append(row)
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


# The controller.


class Score(NamedTuple):
    """Of runs in closed loop: the fans' and pumps' mean kW, and the share of blade-group steps over the limit."""

    power: float
    share_over_limit: float


class Fidelity(NamedTuple):
    """How well trees follow their teacher on the end of the workload, which neither fitted nor selected them."""

    r2: dict[str, float]  # by setpoint, on the teacher's runs
    trees: Score
    teacher: Score
    temperature_limit: float


class TreePolicy(Pretrained):
    """A `Controller` made of trees. Get one from `distill` or `TreePolicy.from_pretrained`.

    One tree sets every cabinet's supply, one every pressure, one every valve and one every tower, so it runs on a site
    of any size. A cabinet's valve openings are rescaled to add up to 100%.

    Attributes:
        fidelity: On steps split off by time: `r2` by setpoint, and in closed loop the `power` and `share_over_limit` of
            the `trees` and of their `teacher`.
    """

    def __init__(self, _trees: dict[str, Tree], _layout: Layout, _fidelity: Fidelity | None = None) -> None:
        self._trees, self._layout, self.fidelity = _trees, _layout, _fidelity

    def __repr__(self) -> str:
        return f"<TreePolicy of depth {self.depth} with {sum(tree.leaves for tree in self._trees.values())} rules>"

    @property
    def depth(self) -> int:
        """The depth of the deepest tree."""
        return max(tree.depth for tree in self._trees.values())

    def reset(self, layout: Layout) -> None:
        """Run a site of this `layout` from now on."""
        self._layout = layout

    def act(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        """The action for `observation`, or for each of a batch."""
        tables = features(self._layout, observation)
        chosen = Controls(**{name: tree.predict(tables[name]) for name, tree in self._trees.items()})
        return self._layout.encode(chosen._replace(valves=shares(chosen.valves)))

    def rules(self, *, max_depth: int | None = None) -> str:
        """The trees as nested conditions in physical units, on readings rounded to a tenth. They are exact.

        Args:
            max_depth: Below this depth, give only the range of the values.
        """
        optional(WHOLE).check("max_depth", max_depth)
        blocks = []
        for name, tree in self._trees.items():
            lines = tree.lines(tree.root, math.inf if max_depth is None else max_depth)
            blocks.append("\n  ".join([f"{SETPOINTS[name].quantity.wording.capitalize()}:", *lines]))
        return "\n\n".join(blocks)

    def decision_path(
        self, observation: NDArray[np.float32], *, cabinet: int = 0, tower: int = 0
    ) -> dict[str, _Decision]:
        """How one `observation` leads to the setpoints of one `cabinet` and one `tower`.

        Returns:
            A decision for "supply", "pressure", "valve_0" to "valve_2" and "tower_offset". Each prints as a sentence,
                and has a `value` and `conditions` (`feature`, `value`, `above`, `at_most`).
        """
        if np.ndim(observation) != 1:
            raise ValueError(f"Give one observation, not an array of the shape {np.shape(observation)}.")
        index_below(self._layout.cabinets).check("cabinet", cabinet)
        index_below(self._layout.towers).check("tower", tower)
        tables, trees = features(self._layout, observation), self._trees
        return {
            **{name: trees[name].decide(tables[name][cabinet]) for name in ("supply", "pressure")},
            **{f"valve_{group}": trees["valves"].decide(row) for group, row in enumerate(tables["valves"][cabinet])},
            "tower_offset": trees["tower_offset"].decide(tables["tower_offset"][tower]),
        }

    def _card(self, source: str) -> str:
        """The fidelity, and the top of each tree."""
        parts = [
            "---\nlibrary_name: hf_optim\ntags:\n- liquid-cooling\n- decision-tree\n---",
            "# Trees that control liquid cooling",
            f"Trees of depth {self.depth}, distilled from a controller of `LiquidCooling-v0`. Load them with "
            f'`hf_optim.cooling.TreePolicy.from_pretrained("{source}")`. They were fitted in simulation, and '
            "guarantee no temperature limit.",
        ]
        if self.fidelity is not None:
            r2, trees, teacher, limit = self.fidelity
            table = [f"| Controller | Fans and pumps, kW | Blade-group steps over {limit:g} °C |", "|---|---|---|"]
            for name, score in (("Trees", trees), ("Teacher", teacher)):
                table.append(f"| {name} | {score.power:.2f} | {score.share_over_limit:.3%} |")
            fits = ", ".join(f"{setpoint.quantity.wording} {r2[name]:.3f}" for name, setpoint in SETPOINTS.items())
            parts += ["## On steps split off by time", "\n".join(table), f"R²: {fits}."]
        return "\n\n".join([*parts, "## Rules", f"```text\n{self.rules(max_depth=_CARD_DEPTH)}\n```\n"])

    def _save(self, folder: Path, name: str) -> None:
        stored: dict[str, Any] = {"layout": vars(self._layout), "fidelity": None}
        if self.fidelity is not None:
            scores = {"trees": self.fidelity.trees._asdict(), "teacher": self.fidelity.teacher._asdict()}
            stored["fidelity"] = self.fidelity._asdict() | scores
        stored["trees"] = {setpoint: tree.root for setpoint, tree in self._trees.items()}
        write_record(folder / _TREES_NAME, _FORMAT_VERSION, stored, indent=None)
        write_text(folder / "README.md", self._card(name))

    @classmethod
    def _load(cls, find: Callable[[str], Path]) -> Self:
        with read_record(find(_TREES_NAME), _FORMAT_VERSION, "Save the trees again.") as stored:
            fidelity = stored["fidelity"]
            if fidelity is not None:
                trees, teacher = (
                    Score(*(float(fidelity[name][key]) for key in Score._fields)) for name in ("trees", "teacher")
                )
                r2 = {name: float(fidelity["r2"][name]) for name in SETPOINTS}
                fidelity = Fidelity(r2, trees, teacher, float(fidelity["temperature_limit"]))
            roots = stored["trees"]
            return cls({name: Tree(name, roots[name]) for name in SETPOINTS}, Layout(**stored["layout"]), fidelity)


def index_below(count: int) -> Rule:
    return Rule(lambda value: WHOLE.holds(value) and value < count, f"a whole number from 0 to {count - 1}")
