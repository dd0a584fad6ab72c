"""A sharded optimizer's state in the form that `torch.distributed.checkpoint` keeps, and back.

Stock trainers save through that package under FSDP2. It keeps only `state` and `param_groups`, takes plain tensors for
the same on all ranks, and loads only the keys that an optimizer has after its first step. So a tensor that is split
becomes a `DTensor`, and all that is no tensor becomes JSON under a key that always exists.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from hf_optim.optim.state import Slot
from hf_optim.utils.shards import group_of, local

State = dict[str, Any]
SplitAxis = Callable[[str, Slot], int | None]

_HEADER, _NUMBERS, ADAPTOR = "hf_optim", "numbers", "exploration_adaptor"
# No quantised moment has more than one scale for this many codes.
_SMALLEST_BLOCK = 64


def distributed(state: State, slots: Sequence[Slot], split_axis: SplitAxis) -> State:
    """From this rank's plain state. It takes no exchange between the ranks, and shares the tensors' memory."""
    entries = {index: _distributed_entry(entry, slots[index], split_axis) for index, entry in state["state"].items()}
    header = state[_HEADER] | {"shard": [None, state[_HEADER]["shard"][1]]}  # the same text on every rank
    first, *others = state["param_groups"]
    return {**state, "state": entries, "param_groups": [{**first, _HEADER: json.dumps(header)}, *others]}


def _distributed_entry(entry: State, slot: Slot, split_axis: SplitAxis) -> State:
    tensors, numbers = {}, {}
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            numbers[key] = value
        elif value.ndim == 0:
            numbers[key] = {"tensor": value.item(), "dtype": str(value.dtype).removeprefix("torch.")}
        elif group_of(slot.weight) is None or (axis := split_axis(key.replace("_scales", "_codes"), slot)) is None:
            tensors[key] = value
        elif key.endswith("_scales"):
            tensors[key] = _split_like(slot.weight, _padded(value, entry[key.replace("_scales", "_codes")], axis), 0)
        else:
            tensors[key] = _split_like(slot.weight, value, axis)
    return {**tensors, _NUMBERS: json.dumps(numbers)}


def _split_like(weight: Tensor, part: Tensor, axis: int) -> DTensor:
    """A tensor whose `axis` runs along the weight's rows, from this rank's part."""
    assert isinstance(weight, DTensor) and part.shape[axis] == len(local(weight))
    whole = torch.empty((*part.shape[:axis], len(weight), *part.shape[axis + 1 :]), device="meta")
    placements = [Shard(axis) if placement.is_shard() else placement for placement in weight.placements]
    return DTensor.from_local(
        part.contiguous(), weight.device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )


def _padded(scales: Tensor, codes: Tensor, axis: int) -> Tensor:
    """Each rank quantises its own part, in its own number of blocks. Filled up with −1, they are split as rows are."""
    width = math.prod(size for other, size in enumerate(codes.shape) if other != axis)
    padded = scales.new_full((codes.shape[axis], math.ceil(width / _SMALLEST_BLOCK)), -1)
    padded.view(-1)[: len(scales)] = scales
    return padded


def with_adaptor(inner: State, own: State) -> State:
    """One distributed state from that of the adaptor's base optimizer and its `own`."""
    entries = {index: {**inner["state"].get(index, {}), ADAPTOR: entry} for index, entry in own["state"].items()}
    first, *others = inner["param_groups"]
    groups = [{**first, ADAPTOR: own["param_groups"][0][_HEADER]}, *others]
    return {**inner, "state": inner["state"] | entries, "param_groups": groups}


def localized(state: State, shard: list[int] | None) -> State:
    """The plain state of the rank that holds this `shard`. A state that is not distributed comes back as it is."""
    if not {_HEADER, ADAPTOR} & (state.get("param_groups") or [{}])[0].keys():
        return state
    keys = [key for group in state["param_groups"] for key in group["params"]]  # names, from the checkpoint package
    entries = {index: dict(state["state"][key]) for index, key in enumerate(keys) if key in state["state"]}
    positions = iter(range(len(keys)))
    groups = [{**group, "params": [next(positions) for _ in group["params"]]} for group in state["param_groups"]]
    for group in groups:
        if "betas" in group:  # the package turns tuples into lists
            group["betas"] = tuple(group["betas"])
    plain = {**state, "state": entries, "param_groups": groups}
    if ADAPTOR in groups[0]:
        own = {index: entry.pop(ADAPTOR) for index, entry in entries.items() if ADAPTOR in entry}
        plain[ADAPTOR] = _plain_state(own, json.loads(groups[0].pop(ADAPTOR)), shard)
    if _HEADER in groups[0]:
        header = json.loads(groups[0].pop(_HEADER))
        # Where the outer header has survived, nothing has moved the parts, and it says whose they are.
        plain |= _plain_state(entries, header, state[_HEADER].get("shard") if _HEADER in state else shard)
    return plain


def _plain_state(entries: dict[int, State], header: State, shard: list[int] | None) -> State:
    _, ranks = header.pop("shard")
    header["options"] = {name: tuple(v) if name == "betas" else v for name, v in header["options"].items()}
    is_resharded = shard is None or shard[1] != ranks
    plain = {index: _plain_entry(entry, ranks if is_resharded else None) for index, entry in entries.items()}
    return {"state": plain, _HEADER: header | ({"shard": shard} if shard else {})}


def _plain_entry(entry: State, former_ranks: int | None) -> State:
    plain = {key: local(value) for key, value in entry.items() if key != _NUMBERS}
    for key in plain:
        if key.endswith("_scales") and plain[key].ndim == 2:
            if former_ranks is not None:
                raise ValueError(
                    f"This 8-bit optimizer state was quantised on {former_ranks} processes, and a stock trainer cannot "
                    f"split it anew. Resume on {former_ranks}, or start a new run from the checkpoint's weights."
                )
            plain[key] = plain[key][plain[key] != -1]
    for key, value in json.loads(entry.get(_NUMBERS, "{}")).items():
        is_tensor = isinstance(value, dict) and "tensor" in value
        plain[key] = torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"])) if is_tensor else value
    return plain
