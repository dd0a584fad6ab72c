"""Rows that hold a chosen and a rejected completion, and their loss."""

import math
from collections.abc import Sequence

from torch import Tensor
from trl import DPOConfig
from trl.trainer.dpo_trainer import DataCollatorForPreference

from hf_optim.losses.dpo import LOSSES, Pairs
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


def loss_of_pairs(loss_type: str, pairs: Pairs, rows: ScoredRows, args: DPOConfig) -> Tensor:
    """One value for each row. A loss of the whole batch stands in every row, so that rows may be left uncounted."""
    if loss_type == "sft":
        counted = rows.counted[:, 0]
        tokens = (rows.num_tokens[:, 0] * counted).sum().clamp(min=1)
        return (-(rows.whole_logps[:, 0] * counted).sum() / tokens).expand_as(counted)
    losses = LOSSES[loss_type].formula(pairs, args)
    return losses.mean().expand_as(losses) if LOSSES[loss_type].sorts else losses


def padded_pairs(rows: list[Row], args: DPOConfig, pad_token_id: int, max_length: int | None) -> dict[str, Tensor]:
    """The model's inputs as TRL lays them out: all chosen sequences, then all rejected ones."""
    collate = DataCollatorForPreference(pad_token_id, max_length, args.truncation_mode, args.pad_to_multiple_of)
    sides = ("chosen_ids", "rejected_ids")
    batch = collate(
        [{"prompt_ids": row["prompt_ids"], **dict(zip(sides, row["completion_ids"], strict=False))} for row in rows]
    )
    return {name: batch[name] for name in ("input_ids", "attention_mask")}
