"""The mixin of all our trainers. It only connects Trainer's methods to the parts that do the work.

It overrides private methods of Transformers' Trainer. `tests/trainers/test_upstream.py` watches them.
"""

import math
import os
import uuid
from collections.abc import Iterable, Sized
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import SchedulerType, Trainer, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import CONFIG_NAME

from hf_optim.optim import SADL
from hf_optim.reporting.card import write_card
from hf_optim.reporting.plot import PICTURE_NAME, draw_runs, has_curves
from hf_optim.reporting.record import RunRecord
from hf_optim.scoring.architecture import base_model, is_transformers_model, name_of
from hf_optim.scoring.checkpoints import dtype_name, set_config_dtype
from hf_optim.trainers.arguments import recorded_settings, shareable_arguments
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
from hf_optim.trainers.identity import Run, Start
from hf_optim.trainers.optimizers import (
    FlushAtLastStep,
    coming_method,
    following_config,
    keeping_dtypes,
    keeping_small_updates,
    layers_of,
    optimizer_metrics,
    optimizer_name,
    optimizer_options,
)
from hf_optim.trainers.pushing import at_hub, push_checkpoint, push_model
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
    """Goes before a trainer. It adds the folder's guard, safe saves, sharding, the record, the card and the stops."""

    # The name of the method's card template, and its Hub tag.
    _method: ClassVar[str]
    # For trainers whose batches do not say which rows they hold, and which so cannot keep a `LossWatch`.
    _stops_at_non_finite_loss: ClassVar[bool] = False
    _undoes_divergence: ClassVar[bool] = False

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        config = next(value for value in (*args, *kwargs.values()) if isinstance(value, TrainingArguments))
        self._latest_result: dict[str, float] | None = None
        self._results: list[tuple[str, dict[str, float]]] = []
        self._best_step: int | None = None
        self._has_configured_schedule = False
        self._micro_batch = (-1, 0)  # the step, and the place within it
        # A recipe sets these: the data's name, what changes if its files do, and what was done before this trainer.
        self._dataset_name: str | None = None
        self._data_stamp: str | None = None
        self._origin: dict[str, Any] = {}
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
        # Noted now, as a recipe may replace the model with its merged form.
        self._adapter = getattr(self.model, "active_peft_config", None)
        model_config = base_model(self.model).config if is_transformers_model(self.model) else None
        self._quantization = getattr(model_config, "quantization_config", None)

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

    def _identify(self) -> Run:
        """The run that `train` would start now. If the model is sharded, every rank must ask."""
        self._start = self._start or Start.of(self)
        return Run(self, self._start)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`. It refuses an `output_dir` that holds another run, and a checkpoint of another run."""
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
            stack.enter_context(reducing_each_batch(self.accelerator, self.model))
            if checkpoint is not None:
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

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`. The record notes whether the schedule is the config's."""
        self._has_configured_schedule |= self.lr_scheduler is None
        return super().create_scheduler(*args, **kwargs)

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
            self._results.append((metric_key_prefix, {"step": self._weights_step, **self._latest_result}))
        self._latest_result = None
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(optimizer_metrics(self.optimizer))
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As in `Trainer`, in the dtype that `export_dtype` describes. The model itself stays as it is."""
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

    def _claim_for_export(self, folder: Path, stack: ExitStack) -> None:
        if self._failure is not None:
            raise self._failure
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
                self._write_card(folder, record)
            if needs_card and plan is not None:
                sign_card(folder, record)

    def _save_beside(self, scratch: Path, folder: Path) -> None:
        """Add files to `scratch`, which reach `folder` together with the weights."""
        if self._export_plan is None:
            return
        if is_transformers_model(self.model) and (scratch / CONFIG_NAME).exists():
            set_config_dtype(scratch / CONFIG_NAME, self._export_plan.dtype)  # Transformers wrote the live model's
        self.state.save_to_json(str(scratch / TRAINER_STATE_NAME))
        if find_spec("matplotlib") and has_curves(self.state.log_history):
            draw_runs({folder.resolve().name: self.state.log_history}, scratch / PICTURE_NAME)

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
        push_checkpoint(self, Path(checkpoint_folder))

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write `README.md` and the run's record to `output_dir`.

        It takes TRL's `model_name`, `dataset_name`, which is remembered for later cards, and `tags`. A trainer that is
        not TRL's writes Transformers' card if it is given options that only that one has.
        """
        names = ("model_name", "dataset_name", "tags")
        if not self._libraries and (args or kwargs.keys() - set(names)):
            write = partial(Trainer.create_model_card, self, *args, **kwargs)
        else:
            name, dataset_name, tags = _card_options(*args, **kwargs)
            self._dataset_name = dataset_name or self._dataset_name
            write = partial(self._write_card, self._run_folder.path, self._record(), name, tags)
        if self.is_world_process_zero():
            record, quoted = self._record(), self.args.to_dict()["optim_args"]  # Transformers' card quotes them
            with explained(self._run_folder.path), replaced(self.args, optim_args=quoted):
                self._run_folder.write_card(self._run, record, write)

    @property
    def _libraries(self) -> set[str]:
        return {parent.__module__.partition(".")[0] for parent in type(self).__mro__} & {"trl"}

    def _write_card(self, folder: Path, record: RunRecord, name: str | None = None, tags: Iterable[str] = ()) -> None:
        repo_id = self.hub_model_id or self.args.hub_model_id
        write_card(folder, record, name=name, repo_id=repo_id, tags=[*self._libraries, *tags])

    def _scheduler_name(self) -> str | None:
        if self._has_configured_schedule:
            return SchedulerType(self.args.lr_scheduler_type).value
        scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)  # without Accelerate's wrapper
        return None if scheduler is None else type(scheduler).__name__

    def _record(self) -> RunRecord:
        args, plan = self.args, self._export_plan or Plan(dtype_of(self.model), {})
        adapter, quantization = self._adapter, self._quantization
        return RunRecord(
            method=self._method,
            model=name_of(self.model),
            reference=self._reference_digest(),
            dataset=self._dataset_name,
            train_rows=len(self.train_dataset) if isinstance(self.train_dataset, Sized) else None,
            steps=self._weights_step,
            seed=args.seed,
            global_batch_size=args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            optimizer=optimizer_name(self.optimizer),
            optimizer_options=optimizer_options(self.optimizer),
            scheduler=self._scheduler_name(),
            dtype=dtype_name(plan.dtype),
            args=recorded_settings(args),
            adapter=adapter and adapter.to_dict(),
            quantization=quantization and quantization.to_dict(),
            details=self._method_details() | self._origin | plan.details,
            run_key=None if self._run is None else self._run.key,
            results={prefix: result for prefix, result in self._results if result["step"] <= self._weights_step},
        )


def _card_options(
    model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
) -> tuple[str | None, str | None, list[str]]:
    return model_name, dataset_name, [tags] if isinstance(tags, str) else tags or []
