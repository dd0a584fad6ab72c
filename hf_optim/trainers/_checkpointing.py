"""Saves that survive a kill, a full disk, sharding and hosts that share no files, and how they are read back."""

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

from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from hf_optim._logging import get_logger
from hf_optim._patching import replaced
from hf_optim._shards import is_sharded
from hf_optim.reporting._record import RECORD_NAME
from hf_optim.scoring._architecture import base_model, is_transformers_model
from hf_optim.scoring._ranks import gather_over_ranks
from hf_optim.trainers._rank_state import files_of_all_ranks, is_own, was_sharded

logger = get_logger(__name__)

WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*")
# How long a network file system may take to show another host's new file.
_PATIENCE = 5.0
# How torch's zip writer and the tokenizers' Rust report a write that failed.
_FAILED_WRITE = re.compile(r"inline_container|cannot be opened|os error \d+")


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
    if not any(checkpoint.glob("global_step*")) and not was_sharded(checkpoint):  # DeepSpeed's, and FSDP2's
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
    """Without a record, that cannot be told from a loss."""
    with suppress(FileNotFoundError):
        return _json_in(checkpoint / RECORD_NAME).get("args", {}).get("save_only_model", False)
    return True


def _json_in(file: Path) -> Any:
    return json.loads(file.read_text(encoding="utf-8"))


def involves_shards(model: nn.Module, checkpoint: Path) -> bool:
    return is_sharded(model) or any(gather_over_ranks(was_sharded(checkpoint)))


def require_optimizer_state(checkpoint: Path, model: nn.Module, own_file: Path) -> None:
    """On every rank, or those that have their files would wait for the others."""
    needed = [] if is_own(own_file, model) else files_of_all_ranks(checkpoint)
    lacking = {name for names in gather_over_ranks([f.name for f in needed if not f.exists()]) for name in names}
    if lacking:
        raise ValueError(
            f"To resume on other processes, each needs all ranks' files, and {checkpoint} lacks "
            f"{', '.join(sorted(lacking))} on some host. Copy them from the other hosts, or launch as then."
        )
    if not all(gather_over_ranks(was_sharded(checkpoint) or (checkpoint / OPTIMIZER_NAME).exists())):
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
    probe = Path(args.output_dir, f"_{gather_over_ranks(uuid.uuid4().hex)[0]}")
    if args.process_index == 0:
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
    gather_over_ranks(None)
    deadline = time.monotonic() + _PATIENCE
    while not (is_seen := probe in probe.parent.glob("_*")) and time.monotonic() < deadline:
        time.sleep(0.1)
    if not all(gather_over_ranks(is_seen)):
        logger.warning("The hosts do not share %s, so each saves its own copy.", args.output_dir)
        args.save_on_each_node = True
    probe.unlink(missing_ok=True)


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
        vars(base.config).update({} if sharding is None else {"distributed_config": sharding})
