"""Attention over a packed row, in which a token sees only earlier tokens of its own sequence.

It is a back end of Transformers' attention interface. The model asks it for each kind of mask and gets a `_PackedMask`,
which a layer then hands back with its queries, its soft cap and its sinks. So no architecture needs to be listed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from hf_optim.scoring.packing import Batch

_BLOCK = 128

BACK_END = "hf_optim_packed"
# Tensors that reach the attention function in some models, and that its result does not depend on.
_IDLE_ARGUMENTS = {"position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "input_ids"}
# A wider head would overflow the shared memory of smaller cards.
_KERNEL_HEAD_BYTES = 1024


# Attention over a packed row in plain PyTorch, a span at a time: on a CPU, a call is cheap and padding is not.


class _Piece(NamedTuple):
    """A run of queries, and the run of keys that ends with them."""

    queries: int
    keys: int
    reach: Tensor | None  # (queries,): how many earlier keys each sees; None for all of them


def _split_into_pieces(batch: Batch, reach: Tensor, in_blocks: bool) -> tuple[Tensor, list[_Piece]]:
    """The keys of all pieces, end to end, and the pieces. A span that needs a mask is cut into blocks of queries."""
    keys, pieces = [], []
    for path, own in zip(batch.paths.split(batch.path_lengths), reach.split(batch.span_lengths), strict=True):
        is_causal = not in_blocks and int(own[-1] - own[0]) == len(own) - 1
        stop = len(path) - len(own)
        for part in [own] if is_causal else own.split(_BLOCK):
            start, stop = stop - int(part[0]), stop + len(part)
            keys.append(path[start:stop])
            pieces.append(_Piece(len(part), stop - start, None if is_causal else part))
    return torch.cat(keys), pieces


def _attend_by_piece(
    query: Tensor,  # (tokens, heads, size)
    key: Tensor,  # (tokens, key-value heads, size)
    value: Tensor,
    keys: Tensor,
    pieces: list[_Piece],
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    # One gather and a split, not a slice per piece: each slice's backward would fill a whole zero tensor.
    keys = keys.to(key.device)
    gathered = (tensor.index_select(0, keys).split([piece.keys for piece in pieces]) for tensor in (key, value))
    options = {"scale": scale, "dropout_p": dropout, "enable_gqa": True}
    outputs = []
    for piece, q, k, v in zip(pieces, query.split([piece.queries for piece in pieces]), *gathered, strict=True):
        if piece.reach is None:
            outputs.append(_causal(q, k, v, **options))
        elif softcap is None and sinks is None:
            outputs.append(_sdpa(q, k, v, attn_mask=_visible(piece).to(q.device), **options))
        else:  # recomputed in the backward pass, or the weights would take memory by the square of the length
            outputs.append(checkpoint(_explicit, q, k, v, piece, scale, softcap, sinks, dropout, use_reentrant=False))
    return torch.cat(outputs)


def _visible(piece: _Piece) -> Tensor:
    assert piece.reach is not None
    places = torch.arange(piece.keys, device=piece.reach.device)
    distance = places[-piece.queries :, None] - places
    return (distance >= 0) & (distance <= piece.reach[:, None])


def _explicit(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    piece: _Piece,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """For what SDPA lacks."""
    logits = torch.einsum("qhgd,khd->hgqk", query.unflatten(1, (key.shape[1], -1)) * scale, key)
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    logits = logits.masked_fill(~_visible(piece).to(logits.device), -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.view(key.shape[1], -1, 1, 1).expand(-1, -1, len(query), 1)], -1)
    weights = logits.softmax(-1, torch.promote_types(logits.dtype, torch.float32))[..., : len(key)]
    weights = torch.nn.functional.dropout(weights, dropout).to(value.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, value).flatten(1, 2)


def _causal(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    shared = len(key) - len(query)
    if shared > len(query):
        # With the queries in reverse order, each row of the bias is the last one shifted, so one line holds them all.
        line = pad(query.new_zeros(len(key)), (0, len(query) - 1), value=-torch.inf)
        return _sdpa(
            query.flip(0), key, value, attn_mask=line.as_strided((len(query), len(key)), (1, 1)), **options
        ).flip(0)
    # The causal kernel skips half the square, which pays for a few blank queries and needs no mask.
    blank_first = pad(query, (0, 0, 0, 0, shared, 0)) if shared else query
    return _sdpa(blank_first, key, value, is_causal=True, **options)[shared:]


def _sdpa(*tensors: Tensor, **options: Any) -> Tensor:
    """SDPA with tokens before heads, which is how they lie in memory."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in tensors)
    return scaled_dot_product_attention(query, key, value, **options).squeeze(0).transpose(0, 1)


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


class _PackedMask:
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

    def pieces(self, in_blocks: bool) -> tuple[Tensor, list[_Piece]]:
        if in_blocks not in self._forms:
            self._forms[in_blocks] = _split_into_pieces(self.packed.batch, self._reach, in_blocks)
        return self._forms[in_blocks]

    def blocks(self, size: int, device: torch.device) -> Any:
        from hf_optim.scoring.attention_kernel import block_pattern

        if (size, device) not in self._forms:
            batch = self.packed.batch
            first = batch.paths[batch.path_places - self._reach]
            self._forms[size, device] = block_pattern(first.to(device), batch.subtree_ends.to(device), size)
        return self._forms[size, device]


def packed_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _PackedMask:
    packed = _current.get()
    positions = packed.batch.position_ids[0]
    if local_size is None or local_size >= max(packed.batch.path_lengths):
        return _PackedMask(packed, positions)
    # A window and a chunk both come as `local_size`. Bisection on the model's own rule tells how far back each sees.
    zero, reach = positions.new_zeros(()), torch.zeros_like(positions)
    for bit in reversed(range(local_size.bit_length())):
        further = torch.minimum(reach + (1 << bit), positions)
        reach = torch.where(mask_function(zero[None], zero[None], positions, positions - further), further, reach)
    return _PackedMask(packed, reach)


def _packed_attention(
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
    if not isinstance(attention_mask, _PackedMask):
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
        attend = partial(_attend_by_piece, keys=keys, pieces=pieces, dropout=dropout)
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


AttentionInterface.register(BACK_END, _packed_attention)
AttentionMaskInterface.register(BACK_END, packed_mask)
