"""Parameters that FSDP2 has split by rows. Each rank works on its own rows, as plain tensors."""

import math
from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All ranks' parts. Every rank must ask for it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def like(weight: Tensor, part: Tensor) -> Tensor:
    """This rank's part of a tensor, as a tensor that is split as `weight` is."""
    if not isinstance(weight, DTensor):
        return part
    return DTensor.from_local(part, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def check_layout(weight: Tensor, name: str) -> None:
    split = [p for p in weight.placements if not p.is_replicate()] if isinstance(weight, DTensor) else []
    if split and (len(split) > 1 or type(split[0]) is not Shard or split[0].dim != 0):
        raise ValueError(
            f"{name} is split as {split}, as in tensor parallelism. Only FSDP2's split by rows is supported, so shard "
            "the model with FSDP2 alone."
        )


def group_of(weight: Tensor) -> "dist.ProcessGroup | None":
    """The ranks that hold one copy of the weight between them; None if each holds all of it."""
    if not isinstance(weight, DTensor):
        return None
    return next((weight.device_mesh.get_group(n) for n, p in enumerate(weight.placements) if p.is_shard()), None)


def shard_of(weights: Iterable[Tensor]) -> list[int] | None:
    """Which of how many shards this rank holds; None if it holds the weights whole."""
    group = next(filter(None, map(group_of, weights)), None)
    return None if group is None else [group.rank(), group.size()]


def own_rows(weight: Tensor) -> slice:
    if (group := group_of(weight)) is None:
        return slice(0, None)
    first = min(math.ceil(len(weight) / group.size()) * group.rank(), len(weight))
    return slice(first, first + len(local(weight)))


def summed(values: Tensor, weight: Tensor) -> Tensor:
    """In place, over the ranks that share `weight`."""
    if (group := group_of(weight)) is not None:
        dist.all_reduce(values, group=group)
    return values


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def reshard(model: nn.Module | None) -> None:
    """After a pass without a backward, FSDP2 keeps some weights gathered, and would not see their shards change."""
    for module in model.modules() if model is not None else ():
        if isinstance(module, FSDPModule):
            module.reshard()
