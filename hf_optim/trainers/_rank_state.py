"""The part of a checkpoint that differs from rank to rank: weights and optimizer state, where they are sharded."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hf_optim._formats import VERSION_KEY, check_version
from hf_optim._shards import like, local, reshard

FORMAT_VERSION = 1
PATTERN = "rank_*_of_*.pt"


def rank_file(checkpoint: str | Path, rank: int, world_size: int) -> Path:
    return Path(checkpoint, f"rank_{rank}_of_{world_size}.pt")


def save_rank_state(file: Path, model: nn.Module, optimizer: Any, scheduler: Any) -> None:
    state = optimizer.state_dict()  # first, as it brings displaced weights to rest
    entries = state["state"].items()
    sharded = [[index, key] for index, entry in entries for key, value in entry.items() if isinstance(value, DTensor)]
    plain = {index: {k: local(v) if isinstance(v, Tensor) else v for k, v in entry.items()} for index, entry in entries}
    content = {"weights": _own_tensors(model), "optimizer": {**state, "state": plain}, "sharded": sharded}
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({VERSION_KEY: FORMAT_VERSION, **content, "scheduler": scheduler.state_dict()}, file)


@torch.no_grad()
def load_rank_state(file: Path, model: nn.Module, optimizer: Any = None, scheduler: Any = None) -> None:
    content = torch.load(file, map_location="cpu", weights_only=True, mmap=optimizer is None)
    check_version(content[VERSION_KEY], FORMAT_VERSION, file)
    own, stored = _own_tensors(model), content["weights"]
    if {name: tensor.shape for name, tensor in own.items()} != {name: tensor.shape for name, tensor in stored.items()}:
        raise ValueError(
            f"{file} holds other weights than this model's. Build and shard it as in the run that saved it."
        )
    for name, tensor in own.items():
        tensor.copy_(stored[name])
    if optimizer is not None:
        weights, state = [w for group in optimizer.param_groups for w in group["params"]], content["optimizer"]
        for index, key in content["sharded"]:
            state["state"][index][key] = like(weights[index], state["state"][index][key].to(weights[index].device))
        optimizer.load_state_dict(state)
        scheduler.load_state_dict(content["scheduler"])


def _own_tensors(model: nn.Module) -> dict[str, Tensor]:
    reshard(model)
    trained = {name: local(weight).detach() for name, weight in model.named_parameters() if weight.requires_grad}
    stored = model.state_dict().keys()
    return trained | {name: buffer for name, buffer in model.named_buffers() if name in stored}
