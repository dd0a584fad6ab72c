"""Attention over a packed row in plain PyTorch, a span at a time: on a CPU, a call is cheap and padding is not."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from hf_optim.scoring._packing import Batch

_BLOCK = 128


class Piece(NamedTuple):
    """A run of queries, and the run of keys that ends with them."""

    queries: int
    keys: int
    reach: Tensor | None  # (queries,): how many earlier keys each sees; None for all of them


def split_into_pieces(batch: Batch, reach: Tensor, in_blocks: bool) -> tuple[Tensor, list[Piece]]:
    """The keys of all pieces, end to end, and the pieces. A span that needs a mask is cut into blocks of queries."""
    keys, pieces = [], []
    for path, own in zip(batch.paths.split(batch.path_lengths), reach.split(batch.span_lengths), strict=True):
        is_causal = not in_blocks and int(own[-1] - own[0]) == len(own) - 1
        stop = len(path) - len(own)
        for part in [own] if is_causal else own.split(_BLOCK):
            start, stop = stop - int(part[0]), stop + len(part)
            keys.append(path[start:stop])
            pieces.append(Piece(len(part), stop - start, None if is_causal else part))
    return torch.cat(keys), pieces


def attend_by_piece(
    query: Tensor,  # (tokens, heads, size)
    key: Tensor,  # (tokens, key-value heads, size)
    value: Tensor,
    keys: Tensor,
    pieces: list[Piece],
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


def _visible(piece: Piece) -> Tensor:
    assert piece.reach is not None
    places = torch.arange(piece.keys, device=piece.reach.device)
    distance = places[-piece.queries :, None] - places
    return (distance >= 0) & (distance <= piece.reach[:, None])


def _explicit(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    piece: Piece,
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
