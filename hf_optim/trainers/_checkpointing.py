"""Saves that survive a kill, a full disk, sharding and hosts that share no files.

It overrides private methods of Transformers' Trainer. `tests/trainers/test_upstream.py` watches them.
"""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from torch import nn
from transformers import TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME

from hf_optim._logging import get_logger
from hf_optim._patching import replaced
from hf_optim._shards import is_sharded
from hf_optim.optim import SADL
from hf_optim.reporting._record import RunRecord
from hf_optim.scoring._architecture import base_model, is_transformers_model
from hf_optim.scoring._ranks import gather_over_ranks
from hf_optim.trainers._optimizers import layers_of
from hf_optim.trainers._rank_state import (
    files_of_all_ranks,
    is_own,
    load_rank_state,
    load_resharded_state,
    load_weights,
    rank_file,
    save_rank_state,
    was_sharded,
)
from hf_optim.trainers._sharding import whole_state

if TYPE_CHECKING:
    from transformers import Trainer as _Parent
else:
    _Parent = object

logger = get_logger(__name__)

# How long a network file system may take to show another host's new file.
_PATIENCE = 5.0


class Checkpointing(_Parent):
    """A mixin that goes before a trainer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = (*args, *kwargs.values())
        config = next(value for value in given if isinstance(value, TrainingArguments))
        # The parent refuses checkpoints of a model that was sharded as it loaded, which this class can resume.
        is_refused = any(
            getattr(value, "is_distributed_loading_by_transformers", False)
            for value in given
            if isinstance(value, nn.Module)
        )
        with replaced(config, save_only_model=config.save_only_model or is_refused):
            super().__init__(*args, **kwargs)
        save_on_every_disk(self.args)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        save = self._save
        if is_sharded(self.model):  # every rank must gather, and older parents call `_save` only on those that write
            save = partial(save, state_dict=whole_state(self.model, self.args.should_save))
        with replaced(self, _save=save, is_fsdp_enabled=False):  # its sharded state dict would save no model at all
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save:
            with _explained(folder), _staged(folder) as scratch, _saving_alone(self.model):
                super()._save(str(scratch), state_dict)
                self._save_beside(scratch, folder)

    def _save_beside(self, scratch: Path, folder: Path) -> None:
        """Add files to `scratch`, which reach `folder` together with the weights."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save:  # an earlier run's files would be loaded with ours, or make half of ours look whole
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
        gather_over_ranks(None)
        with _explained(folder), saving_live_names(self.model):
            super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not is_sharded(self.model):
            super()._save_optimizer_and_scheduler(output_dir)
        if is_sharded(self.model) or (self.args.world_size > 1 and isinstance(next(layers_of(self.optimizer)), SADL)):
            save_rank_state(self._rank_file(output_dir), self.model, self.optimizer, self.lr_scheduler)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        gather_over_ranks(None)  # the file that marks a checkpoint as whole comes next

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        self._warn_of_other_batches(folder)
        if self._involves_shards(folder):
            self._require_optimizer_state(folder)
            load_weights(folder, self.model, self._rank_file(folder))
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _involves_shards(self, checkpoint: Path) -> bool:
        return is_sharded(self.model) or any(gather_over_ranks(was_sharded(checkpoint)))

    def _require_optimizer_state(self, checkpoint: Path) -> None:
        """On every rank, or those that have their files would wait for the others."""
        needed = [] if is_own(self._rank_file(checkpoint), self.model) else files_of_all_ranks(checkpoint)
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

    def _warn_of_other_batches(self, checkpoint: Path) -> None:
        """Trainer finds its place in the data by counting steps."""
        earlier, args = RunRecord.load(checkpoint), self.args
        if earlier is None or args.ignore_data_skip or args.auto_find_batch_size:
            return
        if change := earlier.batch_change(args):
            logger.warning("%s %s, so some rows will be skipped or repeated.", checkpoint, change)
        elif earlier.world_size != args.world_size and getattr(self.train_dataset, "num_shards", 1) > 1:
            logger.warning(
                "The stream's files are divided among the processes, of which %s had %d, so some rows may be skipped "
                "or repeated.",
                *(checkpoint, earlier.world_size),
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        file = self._rank_file(checkpoint)
        if not self._involves_shards(Path(checkpoint)):
            if file.exists():  # SADL's
                load_rank_state(file, self.model, self.optimizer, self.lr_scheduler)
            else:
                super()._load_optimizer_and_scheduler(checkpoint)
        elif is_own(file, self.model):
            load_rank_state(file, self.model, self.optimizer, self.lr_scheduler)
        else:
            load_resharded_state(Path(checkpoint), self.optimizer, self.lr_scheduler)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if is_sharded(self.model):
            gather_over_ranks(None)  # the first rank may still be writing it
            load_weights(best, self.model, self._rank_file(best))
        else:
            super()._load_best_model()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Resumed from its last step, in the middle of an epoch, the parent would take one more."""
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)
        else:
            self.control.should_training_stop = True

    def _rank_file(self, checkpoint: str | Path) -> Path:
        return rank_file(checkpoint, self.args.process_index, self.args.world_size)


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
def _staged(folder: Path) -> Iterator[Path]:
    """Files reach `folder` only once all are written, so a failed save leaves the earlier model as it was."""
    scratch = folder / "_saving"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        yield scratch
        files = [file.relative_to(scratch) for file in scratch.rglob("*") if file.is_file()]
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            (scratch / file).replace(folder / file)
        if any(file.match("model*.safetensors") for file in files):
            for stale in {file.name for file in folder.glob("model*.safetensors*")} - set(map(str, files)):
                (folder / stale).unlink()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        # torch.save reports a full disk as a failed check in its zip writer.
        is_write = (
            not isinstance(error, RuntimeError) or "inline_container" in str(error) or "cannot be opened" in str(error)
        )
        if not is_write or isinstance(error, ConnectionError) or str(error).startswith("Cannot write"):
            raise
        raise OSError(
            f"Cannot write {folder}: {error}. The disk may be full; earlier checkpoints are kept. Free some space, "
            "or lower `save_total_limit`, and resume."
        ) from error


@contextmanager
def _saving_alone(model: Any) -> Iterator[None]:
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
