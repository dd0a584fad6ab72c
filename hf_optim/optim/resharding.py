"""An optimizer's state from the ranks that saved it, cut anew for the ranks that resume from it.

A run without sharding counts as one rank. Pieces may be mapped from files: a rank reads only the rows that it takes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_optim.optim.sara.optimizer import projected_axis
from hf_optim.optim.sara.storage import QUANTIZATION_BLOCK, bitsandbytes, quantization_map
from hf_optim.utils.shards import like, own_rows, shard_of

_State = dict[str, Any]


def own_part(pieces: Sequence[Tensor], weight: Tensor, axis: int = 0) -> Tensor:
    """This rank's part of a tensor whose `axis` runs along the weight's rows, from each earlier rank's piece."""
    first, last, _ = own_rows(weight).indices(len(weight))
    parts, start = [], 0
    for piece in pieces:
        if start < len(weight):  # later ranks hold copies
            parts.append(piece.movedim(axis, 0)[max(first - start, 0) : max(last - start, 0)].movedim(0, axis))
            start += piece.shape[axis]
    if start != len(weight):
        raise ValueError(f"its pieces have {start} rows, where the weight has {len(weight)}")
    return torch.cat(parts, axis).contiguous()


def resharded(states: Sequence[_State], weights: Sequence[Tensor]) -> _State:
    """What `load_state_dict` takes on this rank, from the earlier ranks' `state_dict()` with plain tensors.

    Args:
        states: In the order of their ranks.
        weights: The optimizer's parameters, in its order, and sharded as they are now.
    """
    state = dict(states[0])
    groups = {index: group for group in state.get("param_groups", ()) for index in group["params"]}
    if groups and len(groups) != len(weights):
        raise ValueError(f"it belongs to {len(groups)} parameters, and this optimizer has {len(weights)}")
    is_ours = "hf_optim" in state
    state["state"] = {}
    for index in states[0]["state"]:
        entries = [earlier["state"][index] for earlier in states]
        state["state"][index] = _resharded_entry(entries, weights[index], groups.get(index, {}), is_ours)
    if is_ours:
        state["hf_optim"] = {**state["hf_optim"], "shard": shard_of(weights)}
    if "exploration_adaptor" in state:
        state["exploration_adaptor"] = resharded([earlier["exploration_adaptor"] for earlier in states], weights)
    return state


def _resharded_entry(entries: list[_State], weight: Tensor, group: _State, is_ours: bool) -> _State:
    """One parameter's state. Our optimizers keep plain tensors, and torch's keep them sharded as the weight is."""
    entry = {key: value for key, value in entries[0].items() if not key.endswith("_scales")}
    is_projected = is_ours and "basis" in entry
    for key, value in list(entry.items()):
        if not isinstance(value, Tensor):
            continue
        axis = projected_axis(key, weight, group) if is_projected else 0
        if value.ndim == 0 or axis is None:
            entry[key] = value.clone()
            if key.endswith("_codes"):
                entry[_scales_of(key)] = entries[0][_scales_of(key)].clone()
        elif is_ours and key.endswith("_codes"):
            entry[key], entry[_scales_of(key)] = _requantized(entries, key, weight, axis)
        elif is_projected or value.shape[1:] == weight.shape[1:]:
            part = own_part([earlier[key] for earlier in entries], weight, axis)
            entry[key] = part if is_ours else like(weight, part.to(weight.device))
        else:
            raise ValueError(f"its {key!r} is not made of the weight's rows")
    return entry


def _scales_of(key: str) -> str:
    return key.replace("_codes", "_scales")


def _requantized(entries: list[_State], key: str, weight: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """An 8-bit moment. Its blocks would straddle the new parts, so it passes through float32."""
    library, device = bitsandbytes(), weight.device
    options = {"code": quantization_map(key == "exp_avg_codes", device), "blocksize": QUANTIZATION_BLOCK}
    pieces = [
        library.dequantize_blockwise(entry[key].to(device), absmax=entry[_scales_of(key)].to(device), **options)
        for entry in entries
        if entry[key].numel()
    ]
    part = own_part(pieces, weight, axis)
    if not part.numel():
        return part.to(torch.uint8), part.new_zeros(0)
    codes, quantized = library.quantize_blockwise(part, **options)
    return codes, quantized.absmax
