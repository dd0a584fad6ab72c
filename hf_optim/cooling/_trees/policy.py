"""The controller that four trees make, and its files."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hf_optim._files import write_text
from hf_optim._formats import read_record, write_record
from hf_optim._options import WHOLE, Rule, optional
from hf_optim.cooling._layout import Layout, shares
from hf_optim.cooling._plant import Controls
from hf_optim.cooling._pretrained import Pretrained
from hf_optim.cooling._trees.features import SETPOINTS, features
from hf_optim.cooling._trees.tree import Decision, Tree

TREES_NAME, _FORMAT_VERSION = "tree_policy.json", 1
_CARD_DEPTH = 3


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
        """The most questions that any tree asks."""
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
            max_depth: Below so many questions, give only the range of the values.
        """
        optional(WHOLE).check("max_depth", max_depth)
        blocks = []
        for name, tree in self._trees.items():
            lines = tree.lines(tree.root, math.inf if max_depth is None else max_depth)
            blocks.append("\n  ".join([f"{SETPOINTS[name].quantity.wording.capitalize()}:", *lines]))
        return "\n\n".join(blocks)

    def decision_path(
        self, observation: NDArray[np.float32], *, cabinet: int = 0, tower: int = 0
    ) -> dict[str, Decision]:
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
        write_record(folder / TREES_NAME, _FORMAT_VERSION, stored, indent=None)
        write_text(folder / "README.md", self._card(name))

    @classmethod
    def _load(cls, find: Callable[[str], Path]) -> Self:
        with read_record(find(TREES_NAME), _FORMAT_VERSION, "Save the trees again.") as stored:
            return cls._from_stored(stored)

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> Self:
        layout, fidelity = Layout(**stored["layout"]), stored["fidelity"]
        if fidelity is not None:
            scores = (Score(*(float(fidelity[name][key]) for key in Score._fields)) for name in ("trees", "teacher"))
            r2 = {name: float(fidelity["r2"][name]) for name in SETPOINTS}
            fidelity = Fidelity(r2, next(scores), next(scores), float(fidelity["temperature_limit"]))
        return cls({name: Tree(name, stored["trees"][name]) for name in SETPOINTS}, layout, fidelity)


def index_below(count: int) -> Rule:
    return Rule(lambda value: WHOLE.holds(value) and value < count, f"a whole number from 0 to {count - 1}")
