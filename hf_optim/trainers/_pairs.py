"""Rows that hold a chosen and a rejected completion."""

import math
from collections.abc import Sequence

from hf_optim.data._layouts import standardize
from hf_optim.scoring._encoding import Text
from hf_optim.trainers._rows import Row, Rows

_GRADES = {"chosen": 1.0, "rejected": -1.0, "chosen_pivot": math.nan}


def grade_pair(row: Row, sides: Sequence[str]) -> tuple[list[Text], list[float]]:
    for side in sides:
        if row.get(side) is None:
            raise ValueError(f"It has no `{side}`; every row needs {['prompt', *sides]}. Fill it in, or remove it.")
    return [row[side] for side in sides], [_GRADES[side] for side in sides]


def standard_pairs(rows: Rows, name: str, sides: Sequence[str]) -> Rows:
    """Pairs in TRL's shape, from any layout that `load_feedback` knows."""
    rows = standardize(rows, source=f"The {name} data")
    columns = list(next(iter(rows)))
    if missing := [side for side in sides if side not in columns]:
        purpose = " (the 'wrpo' loss reads the pivot's own best answer from it)" if missing == ["chosen_pivot"] else ""
        raise ValueError(f"The {name} data lacks the columns {missing}{purpose}. It has {columns}. Add or rename them.")
    return rows
