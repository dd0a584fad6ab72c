"""SADL's rivals as DDP hooks, and a count of the bytes that each rank hands to collectives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from hf_optim import SADL

COMPRESSION = 0.01
SADL_OPTIONS: dict[str, dict[str, Any]] = {
    "SADL": {"compression": COMPRESSION},
    "SADL, 10 local steps": {"compression": 10 * COMPRESSION, "local_steps": 10, "local_lr": 0.5},
    "SADL, exchange='weights'": {"compression": COMPRESSION, "exchange": "weights"},
}


def top_k_hook(errors: dict[Tensor, Tensor], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Send the largest entries with their indices, and carry the rest over to the next step."""
    weights, buffer = bucket.parameters(), bucket.buffer()
    total = buffer + torch.cat([errors.get(weight, buffer.new_zeros(weight.numel())) for weight in weights])
    indices = total.abs().topk(round(len(total) * COMPRESSION / 2), sorted=False).indices
    message = torch.stack([indices.int(), total[indices].view(torch.int32)])
    messages = [torch.empty_like(message) for _ in range(dist.get_world_size())]
    dist.all_gather(messages, message)
    total[indices] = 0
    errors.update(zip(weights, total.split([weight.numel() for weight in weights]), strict=True))
    buffer.zero_()
    for places, values in messages:
        buffer.index_add_(0, places, values.view(torch.float32), alpha=1 / len(messages))
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(buffer)
    return future


def distribute(model: nn.Module, name: str, lr: float, seed: int, power_rank: int = 1) -> tuple[nn.Module, Any]:
    """The DDP wrapper and the optimizer of a contender."""
    # One bucket, since PowerSGD's chained collectives can cross between buckets on gloo.
    wrapper = DistributedDataParallel(model, broadcast_buffers=False, bucket_cap_mb=4096)
    if name in SADL_OPTIONS:
        return wrapper, SADL(model, lr, seed=seed, **SADL_OPTIONS[name])
    hooks: dict[str, tuple[Any, Any]] = {
        "DDP": (None, default_hooks.allreduce_hook),  # what DDP does anyway, but where it can be counted
        "PowerSGD": (powerSGD_hook.PowerSGDState(None, power_rank, 2, random_seed=seed), powerSGD_hook.powerSGD_hook),
        "Top-k": ({}, top_k_hook),
    }
    wrapper.register_comm_hook(*hooks[name])
    return wrapper, torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)


@contextmanager
def counted_bytes() -> Iterator[list[int]]:
    sent: list[int] = []

    def counting(collective: Callable[..., Any], position: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            sent.append(args[position].nbytes)
            return collective(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, all_reduce=counting(dist.all_reduce, 0), all_gather=counting(dist.all_gather, 1)):
        yield sent
