"""Checkpoints that survive a kill, a full disk, sharding and hosts that share no files.

A sharded run saves one whole model, and a file for each rank with its part of the optimizer's state.
`torch.distributed.checkpoint` would hold the weights a second time, and its index is a pickle.
"""

import json
import re
import shutil
import time
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME as ADAPTER_NAME
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_optim.optim.base import weights_of
from hf_optim.optim.distributed_state import localized
from hf_optim.optim.resharding import own_part, resharded
from hf_optim.reporting.record import RECORD_NAME
from hf_optim.scoring.architecture import base_model, is_transformers_model
from hf_optim.utils.files import VERSION_KEY, check_version
from hf_optim.utils.logging import get_logger
from hf_optim.utils.patching import replaced
from hf_optim.utils.ranks import gather_over_ranks
from hf_optim.utils.shards import is_sharded, like, local, own_rows, reshard, shard_of

logger = get_logger(__name__)

FORMAT_VERSION = 2
_RANK_FILES = "rank_*_of_*.pt"

WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*")
# How long a network file system may take to show another host's new file.
_PATIENCE = 5.0
# How torch's zip writer and the tokenizers' Rust report a write that failed.
_FAILED_WRITE = re.compile(r"inline_container|cannot be opened|os error \d+")


# The ranks' files


def rank_file(checkpoint: str | Path, rank: int, world_size: int) -> Path:
    return Path(checkpoint, f"rank_{rank}_of_{world_size}.pt")


def _was_sharded(checkpoint: Path) -> bool:
    """SADL's ranks have files too, but beside Trainer's own."""
    return any(checkpoint.glob(_RANK_FILES)) and not (checkpoint / OPTIMIZER_NAME).exists()


def save_rank_state(file: Path, model: nn.Module, optimizer: Any, scheduler: Any) -> None:
    state = optimizer.state_dict()  # first, as it restores perturbed weights
    state = localized(state, shard_of(weights_of(optimizer)))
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
    """Resume from this rank's own file, in a run that is laid out as the one that saved it."""
    content, tensors = _read(file, mmap=False), _changing_tensors(model)
    for name, stored in content["weights"].items():
        if name not in tensors or local(tensors[name]).shape != stored.shape:
            raise _other_weights(file, name)
        local(tensors[name]).copy_(stored)
    weights, state = weights_of(optimizer), content["optimizer"]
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


def _files_of_all_ranks(checkpoint: Path) -> list[Path]:
    """Those that a sharded run wrote, whether or not they are on this host."""
    if not _was_sharded(checkpoint):
        return []
    world_size = int(next(checkpoint.glob(_RANK_FILES)).stem.rpartition("_")[2])
    return [rank_file(checkpoint, rank, world_size) for rank in range(world_size)]


@torch.no_grad()
def load_resharded_state(checkpoint: Path, optimizer: Any, scheduler: Any) -> None:
    """Resume from any other number of ranks. Either run may be one without sharding."""
    if contents := [_read(file) for file in _files_of_all_ranks(checkpoint)]:
        states, schedule = [content["optimizer"] for content in contents], contents[0]["scheduler"]
    else:
        states = [torch.load(checkpoint / OPTIMIZER_NAME, map_location="cpu", weights_only=True, mmap=True)]
        schedule = torch.load(checkpoint / SCHEDULER_NAME, weights_only=True)
    try:
        state = resharded(states, weights_of(optimizer))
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
    others = [_read(file)["weights"] for file in ([own_file] if has_own else _files_of_all_ranks(checkpoint))]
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


# Finding, checking and writing checkpoints


def checkpoints_in(folder: Path) -> list[Path]:
    """Those that every rank finds written to the end, latest first. Trainer writes `trainer_state.json` last."""
    names = {file.parent.name for file in folder.glob(f"checkpoint-*/{TRAINER_STATE_NAME}")}
    steps = {name: name.removeprefix("checkpoint-") for name in set.intersection(*gather_over_ranks(names))}
    numbered = [name for name, step in steps.items() if step.isdigit()]
    return [folder / name for name in sorted(numbered, key=lambda name: -int(steps[name]))]


def damage_of(checkpoint: Path) -> str | None:
    """What keeps a checkpoint from loading, as far as the ends of its files show it."""
    if not (checkpoint / TRAINER_STATE_NAME).exists():
        return f"it lacks {TRAINER_STATE_NAME}"
    patterns = ("*.json", "*.pt", "*.pth", "*.safetensors", "*/*.pt", "*/*.safetensors")
    for file in sorted(file for pattern in patterns for file in checkpoint.glob(pattern)):
        if _is_cut_off(file):
            return f"{file.relative_to(checkpoint)} is damaged"
    if damage := damaged_weights(checkpoint):
        return damage
    if not any(checkpoint.glob("global_step*")) and not _was_sharded(checkpoint):  # DeepSpeed's, and FSDP2's
        lacking = [name for name in (OPTIMIZER_NAME, SCHEDULER_NAME) if not (checkpoint / name).exists()]
        if lacking and not _saved_only_model(checkpoint):
            return f"it lacks {lacking[0]}"
    best = _json_in(checkpoint / TRAINER_STATE_NAME).get("best_model_checkpoint")
    if best and Path(best).is_dir() and (damage := damaged_weights(Path(best))):
        return f"in its best checkpoint, {best}, {damage}"
    return None


def damaged_weights(folder: Path) -> str | None:
    """The same for a saved model or adapter."""
    files = {file for pattern in WEIGHT_FILES for file in folder.glob(pattern)}
    for index in [file for file in files if file.suffix == ".json" and not _is_cut_off(file)]:
        files |= {folder / name for name in _json_in(index).get("weight_map", {}).values()}
    has_named_adapter = any(folder.glob("*/adapter_model.*")) and not (folder / "config.json").exists()
    if not files and not has_named_adapter:
        return "the weights are missing"
    return next((f"{file.name} is damaged" for file in sorted(files) if _is_cut_off(file)), None)


def _is_cut_off(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            _json_in(file)
        elif file.suffix == ".safetensors":
            with safe_open(file, "pt"):  # which compares the header with the file's size
                pass
        elif file.suffix in (".pt", ".pth", ".bin"):
            zipfile.ZipFile(file).close()  # its directory comes last
    except (FileNotFoundError, ValueError, SafetensorError, zipfile.BadZipFile):
        return True
    return False


def _saved_only_model(checkpoint: Path) -> bool:
    """Whether the run had `save_only_model`. Without a record, assume so: lost files would look the same."""
    with suppress(FileNotFoundError):
        return _json_in(checkpoint / RECORD_NAME).get("args", {}).get("save_only_model", False)
    return True


def _json_in(file: Path) -> Any:
    return json.loads(file.read_text(encoding="utf-8"))


def involves_shards(model: nn.Module, checkpoint: Path) -> bool:
    return is_sharded(model) or any(gather_over_ranks(_was_sharded(checkpoint)))


def require_optimizer_state(checkpoint: Path, model: nn.Module, own_file: Path) -> None:
    """On every rank, or those that have their files would wait for the others."""
    needed = [] if is_own(own_file, model) else _files_of_all_ranks(checkpoint)
    lacking = {name for names in gather_over_ranks([f.name for f in needed if not f.exists()]) for name in names}
    if lacking:
        raise ValueError(
            f"To resume on other processes, each needs all ranks' files, and {checkpoint} lacks "
            f"{', '.join(sorted(lacking))} on some host. Copy them from the other hosts, or resume with the same "
            "processes and hosts as the run that saved it."
        )
    if not all(gather_over_ranks(_was_sharded(checkpoint) or (checkpoint / OPTIMIZER_NAME).exists())):
        raise ValueError(
            f"{checkpoint} holds no optimizer state that FSDP2 can use, as after `save_only_model` or DeepSpeed, "
            "or not on every host. Copy it there, or start a new run from the checkpoint's weights."
        )


@contextmanager
def new_checkpoint(folder: Path, is_writer: bool) -> Iterator[None]:
    """Files that are there already would be loaded with the new ones, or make half of those look whole."""
    if is_writer:
        (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
    gather_over_ranks(None)
    try:
        with explained(folder):
            yield
    except OSError:
        if is_writer and damage_of(folder):  # it only takes up room
            shutil.rmtree(folder, ignore_errors=True)
        raise


def save_on_every_disk(args: TrainingArguments) -> None:
    """Hosts that do not see each other's `output_dir` must each keep the checkpoints."""
    if args.save_on_each_node or sum(gather_over_ranks(args.local_process_index == 0)) == 1:
        return
    marker = Path(args.output_dir, f"_{gather_over_ranks(uuid.uuid4().hex)[0]}")
    if args.process_index == 0:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    gather_over_ranks(None)
    deadline = time.monotonic() + _PATIENCE
    # Listing the folder refreshes a network file system's cache, which `exists` may not.
    while marker not in marker.parent.glob("_*") and time.monotonic() < deadline:
        time.sleep(0.1)
    if not all(gather_over_ranks(marker in marker.parent.glob("_*"))):
        logger.warning("The hosts do not share %s, so each saves its own copy.", args.output_dir)
        args.save_on_each_node = True
    marker.unlink(missing_ok=True)


@contextmanager
def saving_live_names(model: nn.Module) -> Iterator[None]:
    """Transformers saves some models, such as ViT and mixtures of experts, under their weights' older names.

    Trainer does not translate those back, so it would resume, or load the best model, with most weights left out.
    """
    if not is_transformers_model(model):
        yield
        return
    base = base_model(model)
    with replaced(base, save_pretrained=partial(base.save_pretrained, save_original_format=False)):
        yield


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Files reach `folder` only once all are written, so a failed save leaves the earlier model as it was."""
    scratch = folder / "_saving"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        yield scratch
        files = [file.relative_to(scratch) for file in scratch.rglob("*") if file.is_file()]
        # The record goes first, so that after a kill the same run knows the files for its own.
        for file in sorted(files, key=lambda file: file.name != RECORD_NAME):
            (folder / file).parent.mkdir(exist_ok=True)
            (scratch / file).replace(folder / file)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Each library reports a full disk in its own way."""
    try:
        yield
    except Exception as error:
        is_write = isinstance(error, OSError | SafetensorError) or _FAILED_WRITE.search(str(error))
        if not is_write or isinstance(error, ConnectionError) or str(error).startswith("Cannot write"):
            raise
        raise OSError(
            f"Cannot write {folder}: {error}. The disk may be full; what was saved before is kept. Free some space, "
            "or lower `save_total_limit`, and resume."
        ) from error


@contextmanager
def saving_alone(model: Any) -> Iterator[None]:
    """`save_pretrained` writes on the very first rank only, and gathers a model that was sharded as it loaded."""
    if not is_transformers_model(model):
        yield
        return
    base = base_model(model)
    sharding = vars(base.config).pop("distributed_config", None)
    try:
        with replaced(base, should_save_on_this_rank=bool):
            yield
    finally:
        if sharding is not None:
            vars(base.config)["distributed_config"] = sharding
