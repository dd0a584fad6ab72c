"""Loading a model on one rank and splitting it with FSDP2, or loading it whole under a launcher that would split it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.integrations import deepspeed

from hf_optim.utils.ranks import gather_over_ranks
from hf_optim.utils.shards import local, own_rows

_FIRST_RANK_LOADS = "FSDP_CPU_RAM_EFFICIENT_LOADING"


def load_on_first_rank(load: Callable[..., PreTrainedModel]) -> PreTrainedModel:
    """The model on the CPU, about to be sharded. Every rank calls this, but only the first reads the weights.

    `load` passes its keywords on to `from_pretrained`. On the other ranks, the weights are blank.
    """
    is_first = dist.get_rank() == 0
    gather_over_ranks(None)  # once connected, a rank notices if another fails to load
    with loading_whole():
        model = load() if is_first else load(device_map="meta", use_kernels=False)  # there are none for that device
    if not is_first:
        for tensor in (*model.parameters(), *model.buffers()):
            _blank(tensor, tensor.dtype)
    if gather_over_ranks(model.use_kernels)[0] and not is_first:  # the wait may outlast the default group's time-out
        model.set_use_kernels(True)
    return model


def shard_blocks(model: nn.Module, device: torch.device) -> None:
    """In place. Each block is gathered only while it runs; the embeddings and the head, for the whole pass."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = [
        module for module in model.modules() if type(module).__name__ in names and "Embed" not in type(module).__name__
    ]
    with values_of_first_rank(model, device):
        for unit in (*reversed(blocks), model):
            fully_shard(unit, mesh=_mesh(device.type, dist.group.WORLD))


@contextmanager
def values_of_first_rank(model: nn.Module, device: torch.device, masters: bool = False) -> Iterator[None]:
    """Once the block has sharded the model, fill every rank's shards from the first rank's weights, one at a time.

    `masters` says that the block casts the trainable weights to float32, which must not write out the blank ones.
    """
    is_first = dist.get_rank() == 0
    values = {name: tensor.detach() for name, tensor in _named_tensors(model) if is_first}
    if not is_first:
        for weight in model.parameters():
            _blank(weight, torch.float32 if masters and weight.requires_grad else weight.dtype)
    yield
    for name, tensor in _named_tensors(model):
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        dist.broadcast(whole.copy_(values.pop(name)) if is_first else whole, 0)
        local(tensor).detach().copy_(whole[own_rows(tensor)] if isinstance(tensor, DTensor) else whole)


def _named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Buffers too, of which some, such as rotary frequencies, are in no state dict."""
    return [*model.named_parameters(), *model.named_buffers()]


def _blank(tensor: Tensor, dtype: torch.dtype) -> None:
    """Make it zeros that take no memory until they are written. NumPy leaves such pages untouched; torch fills them.

    Meta tensors would not do, as adding an adapter or new tokens may read the weights.
    """
    zeros = torch.from_numpy(np.zeros(max(tensor.numel(), 1) * dtype.itemsize, np.uint8))
    zeros = zeros.view(dtype)[: tensor.numel()].view(tensor.shape).detach()
    if tensor.is_meta:  # in place either way, which keeps ties
        is_weight = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(zeros, tensor.requires_grad) if is_weight else zeros)
    else:
        tensor.data = zeros


@cache
def _mesh(device_type: str, world: object) -> DeviceMesh:
    return init_device_mesh(device_type, (dist.get_world_size(),))


@contextmanager
def loading_whole() -> Iterator[None]:
    """Else `from_pretrained` leaves the weights empty on all ranks but the first, or partitions them for ZeRO-3."""
    setting, zero = os.environ.pop(_FIRST_RANK_LOADS, None), deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = zero
        if setting is not None:
            os.environ[_FIRST_RANK_LOADS] = setting
