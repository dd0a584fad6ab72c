"""What our trainers leave beside the weights: a record of the run, its curves, and a model card."""

import json
import os
from collections.abc import Iterable, Sized
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from transformers import SchedulerType, Trainer
from transformers.trainer import OPTIMIZER_NAME
from transformers.utils import CONFIG_NAME

from hf_optim._logging import get_logger
from hf_optim.reporting._card import write_card
from hf_optim.reporting._plot import PICTURE_NAME, draw_runs, has_curves
from hf_optim.reporting._record import RunRecord, last_complete_checkpoint
from hf_optim.scoring._architecture import base_model, is_transformers_model, name_of
from hf_optim.scoring.dtypes import dtype_name, set_config_dtype
from hf_optim.trainers._checkpointing import Checkpointing
from hf_optim.trainers._optimizers import (
    FlushAtLastStep,
    coming_method,
    following_config,
    keeping_dtypes,
    keeping_small_updates,
    method_of,
    optimizer_metrics,
    optimizer_name,
    optimizer_options,
)
from hf_optim.trainers._pushing import at_hub, is_hub_fault, upload
from hf_optim.trainers._rank_state import PATTERN
from hf_optim.trainers._sharding import Sharding
from hf_optim.trainers.export import Export, Plan, dtype_of

logger = get_logger(__name__)


class Recording(Checkpointing, Sharding):
    """A mixin that goes before a trainer."""

    # The name of the method's card template, and its Hub tag.
    _method: ClassVar[str]
    # Resuming warns if one of these options has changed.
    _loss_options: ClassVar[tuple[str, ...]] = ("loss_type", "max_length")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._latest_result: dict[str, float] | None = None
        self._results: list[tuple[str, dict[str, float]]] = []
        self._best_step: int | None = None
        self._dataset_name: str | None = None
        self._run_key: dict[str, Any] | None = None
        self._origin: dict[str, Any] = {}  # what a recipe did before this trainer
        self._saves_curves = False
        self._has_configured_schedule = False
        self._export = Export(args[0] if args else kwargs.get("model"))
        self._export_plan: Plan | None = None  # of the latest save, unless that was a checkpoint
        super().__init__(*args, **kwargs)
        self._export.start(self.model, self.args)
        self.add_callback(FlushAtLastStep)
        # Noted now, as a recipe may replace the model with its merged form.
        self._adapter = getattr(self.model, "active_peft_config", None)
        config = base_model(self.model).config if is_transformers_model(self.model) else None
        self._quantization = getattr(config, "quantization_config", None)

    def _method_details(self) -> dict[str, Any]:
        """What the record and the card say beyond the config."""
        return {}

    def _coming_optimizer(self) -> str | None:
        return coming_method(self)

    def _reference_digest(self) -> str:
        """A digest of every model that the loss compares the policy with."""
        return ""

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

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_complete_checkpoint(Path(self.args.output_dir))
        if resume_from_checkpoint:
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
            self._check_resumable(Path(resume_from_checkpoint))
        self._best_step = self._export_plan = None
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint is not None:
            self._best_step = self.state.best_global_step
        return output

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with keeping_dtypes(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with keeping_dtypes(self.model):
            super()._load_best_model()

    def _check_resumable(self, checkpoint: Path) -> None:
        earlier = RunRecord.load(checkpoint)
        if earlier is None:
            return
        coming = self._coming_optimizer()
        if method_of(earlier.optimizer) != coming and any(
            (*checkpoint.glob(OPTIMIZER_NAME), *checkpoint.glob(PATTERN))
        ):
            raise ValueError(
                f"{checkpoint} was trained with {earlier.optimizer}, but this run has {coming or 'a stock optimizer'}. "
                "Choose that optimizer again, or start a new run from the checkpoint's weights."
            )
        if earlier.reference != self._reference_digest():
            raise ValueError(
                f"{checkpoint} was trained against another reference than this trainer's. Build the trainer with the "
                f"same sources, if any, and the initial model ({earlier.model or 'built in memory'}) loaded as it was "
                "then, not with the checkpoint: resuming loads the trained weights."
            )
        then, now = earlier.args, json.loads(json.dumps(self.args.to_dict(), default=str))  # as it would be stored
        if changed := {name: then.get(name) for name in self._loss_options if then.get(name) != now.get(name)}:
            logger.warning("Resuming with another loss than that of %s, which had %s.", checkpoint, changed)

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

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._export_plan is not None and self.args.should_save:
            state_dict = self._export.convert(self.model, state_dict, self._export_plan)
        super()._save(output_dir, state_dict)

    def _save_beside(self, scratch: Path, folder: Path) -> None:
        if self._export_plan is not None and is_transformers_model(self.model) and (scratch / CONFIG_NAME).exists():
            set_config_dtype(scratch / CONFIG_NAME, self._export_plan.dtype)  # Transformers wrote the live model's
        self._record().save(scratch)
        if self._saves_curves:
            self._save_curves(scratch, folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As in `Trainer`, in the dtype that `export_dtype` describes. The model itself stays as it is."""
        self._saves_curves = is_export = output_dir is None or not _internal_call  # not a checkpoint
        self._export_plan = self._export.plan(self.model) if is_export else None
        super().save_model(output_dir and os.fspath(output_dir), _internal_call)
        if self.args.should_save:  # last, as PEFT writes a card of its own
            self._write_card(Path(output_dir or self.args.output_dir), self._record())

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
        try:
            return super().push_to_hub(commit_message, blocking, token, revision, **kwargs)
        except Exception as error:
            if self.hub_model_id is None or not is_hub_fault(error):
                raise
        # Only the upload is repeated: the parent would save again, which needs every rank.
        return upload(self.args, self.hub_model_id, commit_message=commit_message, token=token, revision=revision)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write `README.md` and the run's record to `output_dir`.

        Args:
            model_name: The card's title. By default the name of the repository or the folder.
            dataset_name: The training data's name. It is remembered for later cards.
            tags: Hub tags to add to ours.
        """
        self._dataset_name = dataset_name or self._dataset_name
        if self.is_world_process_zero():
            folder, record = Path(self.args.output_dir), self._record()
            record.save(folder)
            self._write_card(folder, record, model_name, [tags] if isinstance(tags, str) else tags or ())

    def _write_card(self, folder: Path, record: RunRecord, name: str | None = None, tags: Iterable[str] = ()) -> None:
        libraries = {parent.__module__.partition(".")[0] for parent in type(self).__mro__} & {"trl"}
        repo_id = self.hub_model_id or self.args.hub_model_id
        write_card(folder, record, name=name, repo_id=repo_id, tags=[*libraries, *tags])

    def _scheduler_name(self) -> str | None:
        if self._has_configured_schedule:
            return SchedulerType(self.args.lr_scheduler_type).value
        scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)  # without Accelerate's wrapper
        return None if scheduler is None else type(scheduler).__name__

    def _save_curves(self, scratch: Path, folder: Path) -> None:
        self.state.save_to_json(str(scratch / "trainer_state.json"))
        if find_spec("matplotlib") and has_curves(self.state.log_history):
            draw_runs({folder.resolve().name: self.state.log_history}, scratch / PICTURE_NAME)
        else:
            (folder / PICTURE_NAME).unlink(missing_ok=True)  # an earlier run's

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
            args=args.to_dict(),
            adapter=adapter and adapter.to_dict(),
            quantization=quantization and quantization.to_dict(),
            details=self._method_details() | self._origin | plan.details,
            run_key=self._run_key,
            results={prefix: result for prefix, result in self._results if result["step"] <= self._weights_step},
        )


class TrainerRecording(Recording):
    """The same before a plain `Trainer`, whose scripts pass the card other options than TRL's do."""

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Our card, or Transformers' if given options that only that one has."""
        if args or kwargs.keys() - {"model_name", "dataset_name", "tags"}:
            Trainer.create_model_card(self, *args, **kwargs)
        else:
            super().create_model_card(**kwargs)
