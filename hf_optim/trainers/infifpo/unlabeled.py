"""Rows of answers that nobody has labelled, which train beside the labelled pairs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from datasets import Dataset, List, Value, concatenate_datasets
from torch.utils.data import Sampler

from hf_optim.data.layouts import standardize
from hf_optim.data.store import without_damaged_caches
from hf_optim.scoring.rendering import Text
from hf_optim.trainers.preference.rows import Row, Rows
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

NAME = "unlabeled"
# One row in so many is of the rarer kind, until that kind runs out.
_LONGEST_GAP = 8


def standard_unlabeled(rows: Any) -> Dataset:
    if not isinstance(rows, Dataset):
        raise TypeError(f"`unlabeled_dataset` must be a `Dataset`, not a stream; got {type(rows).__name__}.")
    return standardize(without_damaged_caches(rows), source=f"The {NAME} data", unlabeled=True)


def grade_unlabeled(row: Row) -> tuple[list[Text], list[float]]:
    completions = row["completions"]
    if len(completions) < 2:
        raise ValueError("It has one completion, and a preference needs two. Add another, or remove the row.")
    return completions, [math.nan] * len(completions)


def without_held_out(rows: Dataset, held_out: Sequence[Rows]) -> Dataset:
    """Encoded rows, less those whose prompt is also evaluated on."""
    prompts = {tuple(ids) for split in held_out if isinstance(split, Dataset) for ids in split["prompt_ids"]}
    kept = [index for index, ids in enumerate(rows["prompt_ids"]) if tuple(ids) not in prompts]
    if not kept:
        raise ValueError(f"Every prompt of the {NAME} data is also held out. Give other prompts to one of the two.")
    if len(kept) == len(rows):
        return rows
    logger.warning(
        "%d of %d rows of the %s data are not used: their prompts are held out.", len(rows) - len(kept), len(rows), NAME
    )
    return rows.select(kept)


def joined(labelled: Dataset, unlabeled: Dataset, columns: Sequence[str]) -> Dataset:
    """The labelled rows, then the others, in the columns that training reads."""
    labelled, unlabeled = (
        rows.select_columns([c for c in columns if c in rows.features]) for rows in (labelled, unlabeled)
    )
    unlabeled = unlabeled.cast_column("grades", List(Value("float64")))
    return concatenate_datasets([labelled, unlabeled])


class MixingSampler(Sampler[int]):
    """Spreads the two kinds of row over an epoch, so that a run of a few steps meets both, however rare one is.

    The order does not depend on the run's length, so a run that is made longer goes on where it stopped.
    """

    def __init__(self, labelled: int, total: int, seed: int, shuffle: bool = True) -> None:
        self._kinds = sorted([torch.arange(labelled), torch.arange(labelled, total)], key=len)
        self._seed, self._shuffle, self._epoch = seed, shuffle, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return sum(map(len, self._kinds))

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        rare, common = (
            rows[torch.randperm(len(rows), generator=generator)] if self._shuffle else rows for rows in self._kinds
        )
        is_rare = torch.zeros(len(self), dtype=torch.bool)
        is_rare[torch.arange(len(rare)) * min(len(self), _LONGEST_GAP * len(rare)) // len(rare)] = True
        order = torch.empty(len(self), dtype=torch.long)
        order[is_rare], order[~is_rare] = rare, common
        return iter(order.tolist())
