"""The checkpoint of a sharded run: one whole model, and a file for each rank with its part of the optimizer's state.

`torch.distributed.checkpoint` would hold the weights a second time, and its index is a pickle.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_NAME
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_optim._formats import VERSION_KEY, check_version
from hf_optim._shards import is_sharded, like, local, own_rows, reshard, shard_of
from hf_optim.optim.resharding import own_part, resharded

FORMAT_VERSION = 2
PATTERN = "rank_*_of_*.pt"


def rank_file(checkpoint: str | Path, rank: int, world_size: int) -> Path:
    return Path(checkpoint, f"rank_{rank}_of_{world_size}.pt")


def was_sharded(checkpoint: Path) -> bool:
    """SADL's ranks have files too, but beside Trainer's own."""
    return any(checkpoint.glob(PATTERN)) and not (checkpoint / OPTIMIZER_NAME).exists()


def save_rank_state(file: Path, model: nn.Module, optimizer: Any, scheduler: Any) -> None:
    state = optimizer.state_dict()  # first, as it brings displaced weights to rest
    entries = state["state"].items()
    sharded = [[index, key] for index, entry in entries for key, value in entry.items() if isinstance(value, DTensor)]
    plain = {index: {k: local(v) if isinstance(v, Tensor) else v for k, v in entry.items()} for index, entry in entries}
    tensors = _changing_tensors(model)
    if is_sharded(model):  # SADL's weights are whole, and may differ between the ranks
        in_model_files = {id(weight) for names in _saved_weights(model).values() for weight in names.values()}
        tensors = {name: tensor for name, tensor in tensors.items() if id(tensor) not in in_model_files}
    content = {
        VERSION_KEY: FORMAT_VERSION,
        "shard": shard_of(model.parameters()),
        "weights": {name: local(tensor).detach() for name, tensor in tensors.items()},
        "optimizer": {**state, "state": plain},
        "sharded": sharded,
        "scheduler": scheduler.state_dict(),
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, file)


@torch.no_grad()
def load_rank_state(file: Path, model: nn.Module, optimizer: Any, scheduler: Any) -> None:
    """Go on from this rank's own file, in a run that is laid out as the one that saved it."""
    content, tensors = _read(file, mmap=False), _changing_tensors(model)
    for name, stored in content["weights"].items():
        if name not in tensors or local(tensors[name]).shape != stored.shape:
            raise _other_weights(file, name)
        local(tensors[name]).copy_(stored)
    weights, state = _weights_of(optimizer), content["optimizer"]
    for index, key in content["sharded"]:
        state["state"][index][key] = like(weights[index], state["state"][index][key].to(weights[index].device))
    optimizer.load_state_dict(state)
    scheduler.load_state_dict(content["scheduler"])


def is_own(file: Path, model: nn.Module) -> bool:
    """Whether this rank's file exists, and holds the shard that the rank has now."""
    if not file.exists():
        return False
    rank, _, world_size = file.stem.split("_")[1:]
    return _read(file).get("shard", [int(rank), int(world_size)]) == shard_of(model.parameters())


def files_of_all_ranks(checkpoint: Path) -> list[Path]:
    """Those that a sharded run wrote, whether or not they are on this host."""
    if not was_sharded(checkpoint):
        return []
    world_size = int(next(checkpoint.glob(PATTERN)).stem.rpartition("_")[2])
    return [rank_file(checkpoint, rank, world_size) for rank in range(world_size)]


@torch.no_grad()
def load_resharded_state(checkpoint: Path, optimizer: Any, scheduler: Any) -> None:
    """Go on from any other number of ranks. Either run may be one without sharding."""
    if contents := [_read(file) for file in files_of_all_ranks(checkpoint)]:
        states, schedule = [content["optimizer"] for content in contents], contents[0]["scheduler"]
    else:
        states = [torch.load(checkpoint / OPTIMIZER_NAME, map_location="cpu", weights_only=True, mmap=True)]
        schedule = torch.load(checkpoint / SCHEDULER_NAME, weights_only=True)
    try:
        state = resharded(states, _weights_of(optimizer))
    except ValueError as error:
        raise ValueError(
            f"The optimizer state in {checkpoint} cannot be split over these processes: {error}. Launch as in the run "
            "that saved it, or start a new run from the checkpoint's weights."
        ) from error
    optimizer.load_state_dict(state)
    scheduler.load_state_dict(schedule)


@torch.no_grad()
def load_weights(checkpoint: Path, model: nn.Module, own_file: Path) -> None:
    """Each rank reads its rows from the saved model, and from the ranks' files whatever is not in it."""
    missing = {id(tensor): (name, tensor) for name, tensor in _changing_tensors(model).items()}
    for folder, weights in _saved_weights(model).items():
        for name, stored in _tensors_in(checkpoint / folder):
            weight = weights.get(name)
            if weight is not None and id(weight) in missing:
                del missing[id(weight)]
                if stored.shape != weight.shape:
                    raise _other_weights(checkpoint, name)
                local(weight).copy_(stored[own_rows(weight)] if isinstance(weight, DTensor) else stored)
    if not missing:
        return
    has_own = is_own(own_file, model)
    others = [_read(file)["weights"] for file in ([own_file] if has_own else files_of_all_ranks(checkpoint))]
    in_model_file = dict(_tensors_in(checkpoint))  # buffers, where no rank has a file
    for name, tensor in missing.values():
        pieces = [source[name] for source in others or [in_model_file] if name in source]
        if pieces:
            local(tensor).copy_(pieces[0] if has_own or tensor.ndim == 0 else own_part(pieces, tensor))
        elif isinstance(tensor, nn.Parameter):
            raise _other_weights(checkpoint, name)


def _read(file: Path, mmap: bool = True) -> dict[str, Any]:
    content = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    check_version(content[VERSION_KEY], FORMAT_VERSION, file)
    return content


def _other_weights(path: Path, name: str) -> ValueError:
    return ValueError(f"{path} and this model differ in {name!r}. Build the model as in the run that saved it.")


def _weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _changing_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The trainable weights, and the buffers that are part of the model's state."""
    reshard(model)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    stored = model.state_dict().keys()
    return trained | {name: buffer for name, buffer in model.named_buffers() if name in stored}


def _saved_weights(model: nn.Module) -> dict[str, dict[str, nn.Parameter]]:
    """The weights that `save_pretrained` writes as they are, by subfolder and by their name in the file."""
    state = model.state_dict(keep_vars=True)
    weights = {name: tensor for name, tensor in state.items() if isinstance(tensor, nn.Parameter)}
    if not isinstance(model, PeftModel):
        left_out = getattr(model, "_keys_to_ignore_on_save", None) or ()
        return {"": {name: weight for name, weight in weights.items() if name not in left_out}}
    # PEFT would gather sharded weights, so it names stand-ins that take no memory.
    stand_ins = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in state.items()}
    originals, folders = {stand_ins[name]: weight for name, weight in weights.items()}, {}
    for adapter, config in model.peft_config.items():
        if not config.is_prompt_learning:  # which saves its encoder's output
            saved = get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
            folder = "" if adapter == "default" else adapter
            folders[folder] = {name: originals[tensor] for name, tensor in saved.items() if tensor in originals}
    return folders


def _tensors_in(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Mapped from the files of a model or an adapter, so nothing is read until it is used."""
    index, names = folder / SAFE_WEIGHTS_INDEX_NAME, {SAFE_WEIGHTS_NAME, ADAPTER_NAME}
    if index.exists():
        names = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
    for file in sorted(folder / name for name in names if (folder / name).exists()):
        with safe_open(file, "pt") as stored:
            yield from ((name, stored.get_tensor(name)) for name in stored.keys())  # noqa: SIM118
