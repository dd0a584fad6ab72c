"""Rows of pairwise, binary and scalar feedback: their grades, their weights, and what a data set of them holds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from datasets import Dataset, Features, Value

from hf_optim.data._plain import column_names
from hf_optim.data._rows import row_kind
from hf_optim.scoring._encoding import Text
from hf_optim.trainers._preference.rows import Row, Rows, mapped

KINDS = ("pairwise", "binary", "scalar")
FEEDBACK_COLUMNS = ["kind_index", "row_weight", "is_distinct"]
_SIDES = {"chosen": True, "rejected": False}


def grade_feedback(row: Row, score_range: list[float] | None = None) -> tuple[list[Text], list[float]]:
    """±½ for the sides of a pair and for a label; for a group, its scores less their mean."""
    kind = row_kind(row)
    if kind == "pairwise":
        return [row["chosen"], row["rejected"]], [0.5, -0.5]
    if kind == "binary":
        return [row["completion"]], [0.5 if row["label"] else -0.5]
    scores = row["scores"]
    if score_range and not score_range[0] <= min(scores) <= max(scores) <= score_range[1]:
        raise ValueError(f"Its scores {scores} leave `score_range={score_range}`. Correct them, or widen the range.")
    # Rounded, so that a score equal to the mean is neither chosen nor rejected.
    mean = fmean(scores)
    return row["completions"], [round(score - mean, 12) for score in scores]


def describe_feedback(row: Row) -> dict[str, Any]:
    """The `FEEDBACK_COLUMNS` of an encoded row."""
    ids = row["completion_ids"]
    return {
        "kind_index": KINDS.index(row_kind(row)),
        "row_weight": _weight(row),
        "is_distinct": [ids.index(completion) == index for index, completion in enumerate(ids)],
    }


def _weight(row: Row) -> float:
    return 1.0 if row.get("weight") is None else float(row["weight"])


def unpair(rows: Rows) -> Rows:
    """Each pair becomes a desired row and an undesired one."""
    columns = column_names(rows)
    if "chosen" not in columns:
        return rows
    features = None
    if isinstance(rows, Dataset):
        kept = {name: feature for name, feature in rows.features.items() if name not in _SIDES}
        features = Features({**kept, "completion": rows.features["chosen"], "label": Value("bool")})
    return mapped(rows, _unpair_batch, "Splitting pairs", batched=True, remove_columns=columns, features=features)


def _unpair_batch(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    rows = []
    for values in zip(*batch.values(), strict=True):
        row = dict(zip(batch, values, strict=True))
        if row["chosen"] is None:
            rows.append(row)
        else:
            rows += [{**row, "completion": row[side], "label": label} for side, label in _SIDES.items()]
    return {name: [row.get(name) for row in rows] for name in (*batch, "completion", "label") if name not in _SIDES}


@dataclass
class Census:
    """What standard rows hold."""

    kinds: Counter[str] = field(default_factory=Counter)
    labels: Counter[bool] = field(default_factory=Counter)
    lowest: float = float("inf")
    highest: float = float("-inf")
    weight: float = 0.0
    spreads: list[float] = field(default_factory=list)  # each group's highest score less its lowest

    @property
    def flat_groups(self) -> int:
        """How many groups prefer nothing, having one response or equal scores."""
        return self.spreads.count(0)

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Census":
        census = cls()
        for row in rows:
            census.add(row)
        return census

    def add(self, row: Row) -> None:
        kind = row_kind(row)
        self.kinds[kind] += 1
        self.weight += _weight(row)
        if kind == "binary":
            self.labels[row["label"]] += 1
        elif kind == "scalar":
            low, high = min(row["scores"]), max(row["scores"])
            self.lowest, self.highest = min(self.lowest, low), max(self.highest, high)
            self.spreads.append(high - low)

    def class_weights(self) -> tuple[float, float]:
        """For desired and undesired rows: the minority's weight makes it count as much as the majority."""
        desired, undesired = self.labels[True], self.labels[False]
        if not desired or not undesired:
            return 1.0, 1.0
        return max(undesired / desired, 1.0), max(desired / undesired, 1.0)
