"""Rows that hold a chosen and a rejected completion, and their loss."""

import math
from collections.abc import Sequence

from torch import Tensor

from hf_optim.losses._pairwise import pair_losses
from hf_optim.scoring._encoding import Text
from hf_optim.trainers._preference.metrics import ScoredRows
from hf_optim.trainers._preference.rows import Row, Rows, standard_rows

PAIR = ("chosen", "rejected")
_GRADES = {"chosen": 1.0, "rejected": -1.0, "chosen_pivot": math.nan}


def grade_pair(row: Row, sides: Sequence[str] = PAIR) -> tuple[list[Text], list[float]]:
    for side in sides:
        if row.get(side) is None:
            raise ValueError(f"It has no `{side}`; every row needs {['prompt', *sides]}. Fill it in, or remove it.")
    return [row[side] for side in sides], [_GRADES[side] for side in sides]


def standard_pairs(rows: Rows, name: str, sides: Sequence[str] = PAIR) -> Rows:
    """Pairs in TRL's shape, from any layout that `load_feedback` knows."""
    rows = standard_rows(rows, name)
    columns = list(next(iter(rows)))
    if missing := [side for side in sides if side not in columns]:
        purpose = " (the 'wrpo' loss reads the pivot's own best answer from it)" if missing == ["chosen_pivot"] else ""
        raise ValueError(f"The {name} data lacks the columns {missing}{purpose}. It has {columns}. Add or rename them.")
    return rows


def loss_of_pairs(rows: ScoredRows, loss_type: str, beta: float) -> Tensor:
    loss, ratios = pair_losses()[loss_type], rows.logps - rows.reference_logps
    ratios = ratios / rows.num_tokens if loss.per_token else ratios
    return loss.formula(ratios[:, 0], ratios[:, 1], beta)
