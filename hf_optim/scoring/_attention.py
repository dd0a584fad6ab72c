"""Attention over a packed row, in which a token sees only earlier tokens of its own sequence.

It is a back end of Transformers' attention interface. The model asks it for each kind of mask and gets a `PackedMask`,
which a layer then hands back with its queries, its soft cap and its sinks. So no architecture needs to be listed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_optim.scoring._packing import Batch
from hf_optim.scoring.span_attention import Piece, attend_by_piece, split_into_pieces

BACK_END = "hf_optim_packed"
# Tensors that reach the attention function in some models, and that its result does not depend on.
_IDLE_ARGUMENTS = {"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "input_ids"}
# A wider head would overflow the shared memory of smaller cards.
_KERNEL_HEAD_BYTES = 1024


class CannotPack(Exception):
    """The model would not get its exact scores from a packed row. The message completes "The model has ..."."""


@dataclass
class ForwardPass:
    """One call to the model."""

    batch: Batch
    attention_calls: int = 0


_current: ContextVar[ForwardPass] = ContextVar("packed_pass")


@contextmanager
def attending(packed: ForwardPass) -> Iterator[None]:
    """The masks that a model asks for meanwhile are those of this pass."""
    token = _current.set(packed)
    try:
        yield
    finally:
        _current.reset(token)


class PackedMask:
    """What the layers of one kind may see. Each kernel's form of it is built once, and serves them all."""

    def __init__(self, packed: ForwardPass, reach: Tensor) -> None:
        self.packed = packed
        self._reach = reach  # (tokens,): how many earlier tokens of its sequence each token sees
        self._forms: dict[Any, Any] = {}

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 slices its masks to the queries that it keeps, which here are all."""
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise CannotPack("layers that cut their attention masks")
        return self

    def pieces(self, in_blocks: bool) -> tuple[Tensor, list[Piece]]:
        if in_blocks not in self._forms:
            self._forms[in_blocks] = split_into_pieces(self.packed.batch, self._reach, in_blocks)
        return self._forms[in_blocks]

    def blocks(self, size: int, device: torch.device) -> Any:
        from hf_optim.scoring.attention_kernel import block_pattern

        if (size, device) not in self._forms:
            batch = self.packed.batch
            first = batch.paths[batch.path_places - self._reach]
            self._forms[size, device] = block_pattern(first.to(device), batch.subtree_ends.to(device), size)
        return self._forms[size, device]


def packed_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> PackedMask:
    packed = _current.get()
    positions = packed.batch.position_ids[0]
    if local_size is None or local_size >= max(packed.batch.path_lengths):
        return PackedMask(packed, positions)
    # A window and a chunk both come as `local_size`. Bisection on the model's own rule tells how far back each sees.
    zero, reach = positions.new_zeros(()), torch.zeros_like(positions)
    for bit in reversed(range(local_size.bit_length())):
        further = torch.minimum(reach + (1 << bit), positions)
        reach = torch.where(mask_function(zero[None], zero[None], positions, positions - further), further, reach)
    return PackedMask(packed, reach)


def packed_attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, tokens, size)
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, PackedMask):
        raise CannotPack("attention masks of its own")
    batch = attention_mask.packed.batch
    if unknown := [name for name, item in others.items() if isinstance(item, Tensor) and name not in _IDLE_ARGUMENTS]:
        raise CannotPack(f"attention that takes `{unknown[0]}`")
    if any((len(tensor), tensor.shape[2]) != batch.input_ids.shape for tensor in (query, key)):
        raise CannotPack("attention over other things than its tokens")
    attention_mask.packed.attention_calls += 1

    query = _retuned(module, query, batch.position_ids[0])
    device = query.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    query, key, value = (
        tensor.squeeze(0).transpose(0, 1).to(dtype, memory_format=torch.contiguous_format)
        for tensor in (query, key, value)
    )
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    head_bytes = max(query.shape[-1], value.shape[-1]) * dtype.itemsize
    if runs_triton(device) and head_bytes <= _KERNEL_HEAD_BYTES and dtype != torch.float64 and not dropout:
        from hf_optim.scoring.attention_kernel import block_size, flash_attention

        attend = partial(flash_attention, pattern=attention_mask.blocks(block_size(query, value), device))
    else:
        keys, pieces = attention_mask.pieces(in_blocks=softcap is not None or s_aux is not None)
        attend = partial(attend_by_piece, keys=keys, pieces=pieces, dropout=dropout)
    return attend(query, key, value, scale=scale, softcap=softcap, sinks=s_aux)[None], None


@cache
def runs_triton(device: torch.device) -> bool:
    """On NVIDIA's cards from Ampere on, for whose shared memory the tiles are sized."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and bool(find_spec("triton"))


def _retuned(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 scales its queries by their place in the row, where their place in the sequence is meant."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope or len(positions) < module.floor_scale:
        return query
    places = torch.stack([positions.to(query.device), torch.arange(len(positions), device=query.device)])
    meant, applied = ((places + 1) // module.floor_scale).log1p() * module.attn_scale + 1
    return query * (meant / applied)[:, None]


AttentionInterface.register(BACK_END, packed_attention)
AttentionMaskInterface.register(BACK_END, packed_mask)
