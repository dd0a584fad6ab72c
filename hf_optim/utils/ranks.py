"""How processes exchange scores and samples."""

from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from hf_optim.utils.shards import is_distributed


def rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)


def maximum_over_ranks(values: Tensor) -> Tensor:
    """The element-wise maximum of a CPU tensor. It waits as long as the slowest rank is alive."""
    if rank_and_world_size()[1] > 1:
        dist.all_reduce(values, dist.ReduceOp.MAX, group=_group_without_timeout(dist.group.WORLD))
    return values


def gather_over_ranks(value: Any) -> list[Any]:
    """Every rank's value. It waits as long as the slowest rank is alive."""
    values = [value] * rank_and_world_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_group_without_timeout(dist.group.WORLD))
    return values


def is_first_on_host() -> bool:
    return rank_and_world_size()[1] == 1 or PartialState().is_local_main_process


def require_same_on_all_ranks(hex_digest: str, what: str) -> None:
    number = int(hex_digest[:15], 16)
    highest, negated_lowest = maximum_over_ranks(torch.tensor([number, -number])).tolist()
    if highest != -negated_lowest:
        raise ValueError(
            f"The processes do not hold the same {what}. Load the same model and data on each, and call "
            "`transformers.set_seed` before building, splitting or shuffling them."
        )


@cache
def _group_without_timeout(world: object) -> "dist.ProcessGroup":
    # One rank may download or score for hours while another has nothing to do, and the default group gives up after
    # minutes. Gloo still notices a dead rank at once, when its connection closes.
    return dist.new_group(backend="gloo", timeout=timedelta(days=365))
