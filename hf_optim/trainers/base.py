"""The mixin of all our trainers. It only connects Trainer's methods to the parts that do the work.

It overrides private methods of Transformers' Trainer. `tests/trainers/test_upstream.py` watches them.
"""

import math
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.utils import CONFIG_NAME

from hf_optim.optim import SADL
from hf_optim.reporting.record import RunRecord
from hf_optim.scoring.architecture import is_transformers_model
from hf_optim.scoring.checkpoints import set_config_dtype
from hf_optim.trainers.arguments import UsedSettings, shareable_arguments
from hf_optim.trainers.checkpoints import (
    explained,
    involves_shards,
    is_own,
    load_rank_state,
    load_resharded_state,
    load_weights,
    new_checkpoint,
    rank_file,
    require_optimizer_state,
    save_on_every_disk,
    save_rank_state,
    saving_alone,
    saving_live_names,
    staged,
)
from hf_optim.trainers.divergence import StopsAtDivergence, non_finite_loss, rows_at
from hf_optim.trainers.export import Export, Plan, dtype_of
from hf_optim.trainers.identity import Run, Start, inherit_settings
from hf_optim.trainers.optimizers import (
    FlushAtLastStep,
    coming_method,
    following_config,
    keeping_dtypes,
    keeping_small_updates,
    layers_of,
    optimizer_metrics,
)
from hf_optim.trainers.pushing import at_hub, push_checkpoint, push_model
from hf_optim.trainers.recorder import (
    Recorder,
    asks_for_stock_card,
    save_history,
    trl_card_options,
    write_model_card,
    write_stock_card,
)
from hf_optim.trainers.run_folder import CARD_NAME, RunFolder, sign_card
from hf_optim.trainers.sharding import (
    asks_for,
    load_policy,
    loads_on_first_rank,
    reducing_each_batch,
    set_up_sharding,
    whole_state,
)
from hf_optim.utils.folders import OccupiedFolderError, alone
from hf_optim.utils.patching import replaced
from hf_optim.utils.ranks import gather_over_ranks
from hf_optim.utils.shards import is_sharded

if TYPE_CHECKING:
    from transformers import Trainer as _Parent
else:
    _Parent = object


class RunMixin(_Parent):
    """Goes before a trainer. It guards the folder, saves safely, shards, records the run and stops at divergence."""

    # The name of the method's card template, and its Hub tag.
    _method: ClassVar[str]
    # For trainers whose batches do not say which rows they hold, and which so cannot keep a `LossWatch`.
    _stops_at_non_finite_loss: ClassVar[bool] = False
    _undoes_divergence: ClassVar[bool] = False
    # Trainer's own attributes, which `merge_adapter` replaces.
    model: Any
    is_deepspeed_enabled: bool

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        config = next(value for value in (*args, *kwargs.values()) if isinstance(value, TrainingArguments))
        self._latest_result: dict[str, float] | None = None
        self._best_step: int | None = None
        self._micro_batch = (-1, 0)  # the step, and the place within it
        self._model_name = model if isinstance(model, str) else ""
        self._start: Start | None = None
        self._run: Run | None = None
        self._failure: FloatingPointError | None = None
        self._export = Export(model)
        self._export_plan: Plan | None = None  # of the latest save, unless that was a checkpoint
        with ExitStack() as stack:
            # The parent refuses checkpoints of a model that was sharded as it loaded, which this class can resume.
            is_refused = getattr(model, "is_distributed_loading_by_transformers", False)
            stack.enter_context(replaced(config, save_only_model=config.save_only_model or is_refused))
            if loads_on_first_rank(model, config):
                model = load_policy(model, config, kwargs)
                stack.enter_context(replaced(config, model_init_kwargs=None))  # else TRL warns that they are ignored
            super().__init__(model, *args, **kwargs)
        set_up_sharding(self)
        save_on_every_disk(self.args)
        self._run_folder = RunFolder(self.args)
        self._export.start(self.model, self.args)
        self._divergence: StopsAtDivergence | None = None
        self.add_callback(FlushAtLastStep)
        self._recorder = Recorder(self.model)
        self._used = UsedSettings()
        self._used.note(self.args, UsedSettings.ON_BUILDING)

    # What a method overrides.

    def _method_details(self) -> dict[str, Any]:
        """What the record and the card say beyond the config."""
        return {}

    def _coming_optimizer(self) -> str | None:
        return coming_method(self)

    def _reference_digest(self) -> str:
        """A digest of every model that the loss compares the policy with."""
        return ""

    def _other_models(self) -> list[str]:
        """The names of the models that the run reads beside the policy, and must not overwrite."""
        return []

    def _other_inputs(self) -> dict[str, str]:
        """Digests of what decides the result beside the model, the config and the data, by the arguments' names."""
        return {}

    def _loss_scale(self) -> float:
        """The size of an ordinary loss, against which an explosion is judged."""
        return 1.0

    def _check_resumable(self, checkpoint: Path) -> None:
        """A method's own checks of the checkpoint that is about to be resumed."""

    # What a script may call beside Trainer's methods.

    def set_provenance(
        self,
        *,
        dataset_name: str | None = None,
        data_version: str | None = None,
        checkpoint: str | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        """Say where the data and the model come from. Call it before `train`. What is left out stays as it is.

        Args:
            dataset_name: For the run's record and the model card.
            data_version: Any text that changes whenever the data does. With it, a stream that is too long to compare
                counts as the same data when the run is resumed.
            checkpoint: The Hub id or folder of a model that you loaded yourself. The export takes its dtype.
            details: Further facts for the record, in JSON's types.
        """
        recorder = self._recorder
        recorder.dataset_name = dataset_name or recorder.dataset_name
        recorder.data_version = data_version or recorder.data_version
        recorder.details.update(details or {})
        if checkpoint:  # a pipeline's `base_model` is the user's checkpoint, from which an earlier stage made this one
            self._export.start(self.model, self.args, recorder.details.get("base_model") or checkpoint)

    def is_finished(self, *, merged: bool = False) -> bool:
        """Whether `output_dir` already holds this run's final model. With several processes, each must call it.

        Args:
            merged: Whether an adapter is wanted merged into its base model.
        """
        return self._run_folder.is_finished(self._identify, isinstance(self.model, PeftModel) and not merged)

    def find_checkpoint(self, resume: bool | str | os.PathLike[str] | None = None) -> Path | None:
        """The checkpoint to pass to `train`, or None to start afresh. With several processes, each must call it.

        Args:
            resume: None finds the last complete checkpoint of this very run, if there is one. Other values mean what
                they do as `resume_from_checkpoint`.
        """
        if resume is None:
            return self._run_folder.last_checkpoint(self._identify)
        return self._run_folder.checkpoint_to_resume(resume, self._identify()) if resume else None

    def round_for_export(self) -> None:
        """Round the weights to the dtype in which `save_model` will write them, so that `evaluate` measures those.

        The model still computes in its own dtype. With several processes, each must call it.

        An adapter that is merged into a quantised or sharded model's base is measured before the merge.
        """
        if not getattr(self.args, "_merges_adapter", False):  # else the merged weights are what gets rounded
            self._export.round(self.model, self._export.plan(self.model))

    def merge_adapter(self) -> None:
        """Save the adapter in `adapter/`, and merge it into the model. Only `save_model` should follow.

        If the merged weights are rounded to half precision, they are evaluated again. A quantised or sharded model is
        loaded again for the merge, whole and on the CPU. With several processes, each must call it.
        """
        if not isinstance(self.model, PeftModel):
            raise ValueError("The model has no adapter to merge. Pass a `peft_config`.")
        self._refuse_diverged(self._run_folder.path)
        folder = self._run_folder.path / "adapter"
        self.save_model(str(folder), _internal_call=True)
        evaluate = None if self.eval_dataset is None else self.evaluate
        self.model = self._export.merge(self.model, folder, self.is_deepspeed_enabled, evaluate)
        self.is_deepspeed_enabled = self.is_deepspeed_enabled and not self.args.should_save

    # Training.

    def _identify(self) -> Run:
        """The run that `train` would start now. If the model is sharded, every rank must ask."""
        self._start = self._start or Start.of(self)
        return Run(self, self._start)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`. It refuses an `output_dir` that holds another run, and a checkpoint of another run."""
        if self._failure is not None and not resume_from_checkpoint and not self.model_init:
            raise FloatingPointError("This trainer's weights have diverged. Build a new one, from the initial model.")
        self._used.check(self.args)
        if self._start is not None and self.state.global_step and not resume_from_checkpoint and not self.model_init:
            self._start = self._start.trained_for(self.state.global_step)
        run, checkpoint = self._identify(), None
        if trial is not None:  # whose settings are applied later
            run.key["inputs"]["trial"] = uuid.uuid4().hex
            checkpoint = resume_from_checkpoint and Path(resume_from_checkpoint)
        elif resume_from_checkpoint:
            checkpoint = self._run_folder.checkpoint_to_resume(resume_from_checkpoint, run)
        with ExitStack() as stack:
            folder, checkpoint = Path(self._get_output_dir(trial)), checkpoint or None
            stack.enter_context(self._run_folder.training(folder, run, checkpoint, self._inputs, self.processing_class))
            if self.model is not None:  # between the trials of a search there is none
                stack.enter_context(reducing_each_batch(self.accelerator, self.model))
            if not self.create_optimizer.__module__.startswith("hf_optim."):
                stack.enter_context(
                    replaced(self, create_optimizer=partial(self._create_own_optimizer, self.create_optimizer))
                )
            if not self.model_init:  # else each call builds a new optimizer
                self._used.note(self.args, UsedSettings.ON_TRAINING)
            if checkpoint is not None:
                inherit_settings(checkpoint, self.args)
                self._check_resumable(checkpoint)
            self._run, self._best_step, self._export_plan, self._failure = run, None, None, None
            self._watch_for_divergence(checkpoint)
            try:
                output = super().train(checkpoint and str(checkpoint), trial, *args, **kwargs)
            except FloatingPointError as error:
                self._failure = FloatingPointError(f"The model is not saved, because its run has stopped. {error}")
                raise
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint is not None:
            self._best_step = self.state.best_global_step
        return output

    @property
    def _inputs(self) -> list[str]:
        names = [self._model_name, self._start.name if self._start else "", *self._other_models()]
        return [name for name in names if name]

    def _watch_for_divergence(self, checkpoint: Path | None) -> None:
        """The callback goes last, so that it sees every other one's wish to save."""
        self.pop_callback(StopsAtDivergence)
        self._divergence = StopsAtDivergence(lambda: self._tr_loss, self._loss_scale(), self._undoes_divergence)
        if checkpoint is not None and (earlier := RunRecord.load(checkpoint)):
            self._divergence.start(earlier.details.get("watched_losses", ()))
        self.add_callback(self._divergence)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self._stops_at_non_finite_loss:
            step, (last_step, place) = self.state.global_step, self._micro_batch
            self._micro_batch = step, place + 1 if last_step == step else 0
            if not loss.isfinite():
                where, self._micro_batch = self._micro_batch, (-1, 0)
                raise non_finite_loss(step + 1, rows_at(self, *where))
        return loss

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Resumed from its last step, in the middle of an epoch, the parent would take one more."""
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)
        else:
            self.control.should_training_stop = True

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not asks_for(self.args, "fsdp"):  # sharding moves it, and a move even to "cpu:0" copies every weight
            super()._move_model_to_device(model, device)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`, but half-precision weights get stochastic rounding or float32 masters."""
        self.optimizer: Any
        self.optimizer_cls_and_kwargs: Any = following_config(self.args, self.optimizer_cls_and_kwargs)
        is_default = self.optimizer is None and self.optimizer_cls_and_kwargs is None
        super().create_optimizer(*args, **kwargs)
        if not self.is_deepspeed_enabled:  # which has masters of its own
            self.optimizer = keeping_small_updates(self.optimizer, self.model, self.args.seed, is_default)
        return self.optimizer

    def _create_own_optimizer(self, create_optimizer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A subclass's own optimizer keeps small updates too."""
        create_optimizer(*args, **kwargs)
        if not self.is_deepspeed_enabled:
            self.optimizer = keeping_small_updates(self.optimizer, self.model, self.args.seed, is_default=False)
        return self.optimizer

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`. The record notes whether the schedule is the config's."""
        self._recorder.has_configured_schedule |= self.lr_scheduler is None
        return super().create_scheduler(*args, **kwargs)

    # Evaluating.

    @property
    def _weights_step(self) -> int:
        """The step whose weights the model holds."""
        return self.state.global_step if self._best_step is None else self._best_step

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        metrics = {name.removeprefix(f"{metric_key_prefix}_"): value for name, value in output.metrics.items()}
        self._latest_result = {"rows": output.num_samples, **metrics}
        return output

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        # Other rows must not pass for the held-out ones in the card, unless they come under a name of their own.
        is_held_out = eval_dataset is None or eval_dataset is self.eval_dataset or metric_key_prefix != "eval"
        stands_in = self.eval_dataset is None and eval_dataset is not self.train_dataset
        if self._latest_result is not None and (is_held_out or stands_in):
            self._recorder.results.append((metric_key_prefix, {"step": self._weights_step, **self._latest_result}))
        self._latest_result = None
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(optimizer_metrics(self.optimizer))
        super().log(logs, start_time)

    # Saving.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As in `Trainer`, in the dtype that `export_dtype` describes. The model itself stays as it is.

        By default, a model that trains in half precision is saved so, and an adapter as it was trained. Tensors that
        the model keeps in float32, such as a router's bias, stay so. Rounding counts as erasing most of what was learnt
        if ⟨rounded change, change⟩ / ‖change‖² is below 0.5, estimated from 4,096 values of each tensor.

        A run whose held-out loss shows divergence can be saved only outside the config's `output_dir`. Offline, the
        card says "not found" for a licence that is not in the local Hub cache.
        """
        if self._export.is_merged and not self.args.should_save:  # only the ranks that write hold the merged model
            return
        folder, is_export = Path(output_dir or self.args.output_dir), output_dir is None or not _internal_call
        with ExitStack() as stack:
            if is_export:  # not a checkpoint
                self._claim_for_export(folder, stack)
            self._export_plan = self._export.plan(self.model) if is_export else None
            save = self._save
            if is_sharded(self.model):  # every rank must gather, and older parents call `_save` only on writers
                save = partial(save, state_dict=whole_state(self.model, self.args.should_save))
            with replaced(self, _save=save, is_fsdp_enabled=False):  # its sharded state dict would save no model
                super().save_model(output_dir and os.fspath(output_dir), _internal_call)

    def _refuse_diverged(self, folder: Path) -> None:
        if self._failure is not None:
            raise self._failure
        # Only an evaluation has seen the last update. A search saves its trials elsewhere, and ranks them itself.
        is_final = not self.is_in_train and folder.resolve() == self._run_folder.path.resolve()
        loss = self._recorder.held_out_loss(self._weights_step)
        if is_final and loss is not None and self._divergence is not None:
            at_start = (
                entry["eval_loss"] for entry in self.state.log_history if entry["step"] == 0 and "eval_loss" in entry
            )
            self._divergence.check_held_out(loss, next(at_start, None))

    def _claim_for_export(self, folder: Path, stack: ExitStack) -> None:
        self._refuse_diverged(folder)
        step, self._run = self.state.global_step, self._run or self._identify()
        has_ended = step > 0 and not self.is_in_train
        # Scripts may save a whole model on the first rank alone.
        gather = gather_over_ranks if is_sharded(self.model) or self.is_deepspeed_enabled else alone
        where = folder, self._run, self._inputs, self.processing_class
        try:
            stack.enter_context(self._run_folder.exporting(*where, math.inf if has_ended else step, gather))
        except OccupiedFolderError as error:
            if not has_ended:
                raise
            spare = self._run_folder.path / "_unsaved"  # the error may well end the script
            self.save_model(str(spare), _internal_call=True)
            raise OccupiedFolderError(f"{error} Meanwhile the trained model is kept in {spare}.") from None

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder, plan = Path(output_dir or self.args.output_dir), self._export_plan
        if not self.args.should_save:
            return
        if plan is not None:
            state_dict = self._export.convert(self.model, state_dict, plan)
        with explained(folder):
            with staged(folder) as scratch, saving_alone(self.model):
                with replaced(self, args=shareable_arguments(self.args)):
                    super()._save(str(scratch), state_dict)
                (scratch / CARD_NAME).unlink(missing_ok=True)  # PEFT's
                record = self._record()
                if plan is None and self._divergence is not None:
                    record = replace(record, details=record.details | {"watched_losses": self._divergence.losses})
                record.save(scratch)
                self._save_beside(scratch, folder)
                run = None if plan is None else self._run
                needs_card = run is None or self._run_folder.make_room(folder, scratch, run, record)
            if needs_card:
                write_model_card(self, folder, record)
            if needs_card and plan is not None:
                sign_card(folder, record)

    def _save_beside(self, scratch: Path, folder: Path) -> None:
        """Add files to `scratch`, which reach `folder` together with the weights."""
        if self._export_plan is None:
            return
        if is_transformers_model(self.model) and (scratch / CONFIG_NAME).exists():
            set_config_dtype(scratch / CONFIG_NAME, self._export_plan.dtype)  # Transformers wrote the live model's
        save_history(self.state, scratch, title=folder.resolve().name)

    # Checkpoints.

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._run_folder.clear_checkpoints()
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        with (
            new_checkpoint(folder, self.args.should_save),
            saving_live_names(self.model),
            # TRL would write a card into `output_dir`, beside the weights of an earlier save.
            replaced(self, create_model_card=lambda **_: None),
        ):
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
        if involves_shards(self.model, folder):
            require_optimizer_state(folder, self.model, self._rank_file(folder))
            load_weights(folder, self.model, self._rank_file(folder))
        else:
            with keeping_dtypes(self.model):
                super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        file, has_shards = self._rank_file(checkpoint), involves_shards(self.model, Path(checkpoint))
        if is_own(file, self.model) if has_shards else file.exists():  # without shards, it is SADL's
            load_rank_state(file, self.model, self.optimizer, self.lr_scheduler)
        elif has_shards:
            load_resharded_state(Path(checkpoint), self.optimizer, self.lr_scheduler)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if is_sharded(self.model):
            gather_over_ranks(None)  # the first rank may still be writing it
            load_weights(best, self.model, self._rank_file(best))
        else:
            with keeping_dtypes(self.model):
                super()._load_best_model()

    def _rank_file(self, checkpoint: str | Path) -> Path:
        return rank_file(checkpoint, self.args.process_index, self.args.world_size)

    # The Hub, the card and the record.

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        at_hub(partial(super().init_hf_repo, *args, **kwargs), "create the repository")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in `Trainer`, but no local path leaves the machine."""
        return push_model(self, commit_message, blocking, token, revision, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._divergence is None or not self._divergence.is_high:  # the run may be about to stop
            push_checkpoint(self, Path(checkpoint_folder))

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write `README.md` and the run's record to `output_dir`.

        It takes TRL's `model_name`, `dataset_name`, which is remembered for later cards, and `tags`. A trainer that is
        not TRL's writes Transformers' card if it is given options that only that one has.
        """
        folder = self._run_folder.path
        if asks_for_stock_card(self, args, kwargs):
            write = partial(write_stock_card, self, *args, **kwargs)
        else:
            name, dataset_name, tags = trl_card_options(*args, **kwargs)
            self.set_provenance(dataset_name=dataset_name)
            write = partial(write_model_card, self, folder, self._record(), name, tags)
        if self.is_world_process_zero():
            with explained(folder):
                self._run_folder.write_card(self._run, self._record(), write)

    def _record(self) -> RunRecord:
        return self._recorder.record(
            self,
            self._export_plan or Plan(dtype_of(self.model), {}),
            method=self._method,
            reference=self._reference_digest(),
            step=self._weights_step,
            details=self._method_details(),
            run_key=None if self._run is None else self._run.key,
        )
