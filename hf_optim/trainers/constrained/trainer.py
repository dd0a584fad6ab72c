"""Supervised fine-tuning under a limit on the worst-case loss of retained data."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import TrainingArguments

from hf_optim.reporting.record import RunRecord
from hf_optim.trainers.arguments import default_output_dir
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.checks import check_adapter
from hf_optim.trainers.constrained.barrier import (
    BarrierCallback,
    ConstrainedConfig,
    RetainedRows,
    as_constrained_config,
    as_groups,
    check_fit,
)
from hf_optim.trainers.export import Plan, dtype_of
from hf_optim.trainers.long_rows import LongRowsSFTTrainer, keeps_all_rows
from hf_optim.trainers.optimizers import check_optimizer, choose_optimizer
from hf_optim.utils.logging import get_logger
from hf_optim.utils.patching import replaced
from hf_optim.utils.shards import is_sharded

logger = get_logger(__name__)


class ConstrainedTrainer(RunMixin, LongRowsSFTTrainer):
    """`trl.SFTTrainer` that keeps the robust loss of `retained_dataset` under a limit, with no penalty to tune.

    The robust loss is `solvers.sip.robust_loss` of the retained rows' mean cross-entropies, over their text: EOS
    and the chat template do not count. Every step measures it on all of them.
    While the limit is far, training is exactly the parent's.

    The logs and the metrics of `train` gain those of `measure_retained`. The final weights are corrected until they
    hold the limit. If they cannot, `train` raises a `ValueError`, and so does `save_model`.

    Args:
        model: A causal language model, or its name or folder.
        args: A `ConstrainedConfig`. With an `SFTConfig`, the limit is the initial robust loss.
        retained_dataset: Rows in any of the parent's layouts, tokenised as its own rows would be, but never packed,
            cut or given to `data_collator`. For the worst group and not the worst row, a mapping of names to rows.

    The other arguments are `SFTTrainer`'s.
    """

    _method = "constrained"
    _stops_at_non_finite_loss = True

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        *,
        retained_dataset: Dataset | Mapping[str, Dataset],
    ) -> None:
        config = as_constrained_config(args or ConstrainedConfig(default_output_dir(model, "Constrained")))
        config._check()
        as_groups(retained_dataset)
        check_adapter(model, peft_config, quantization_config)
        check_fit(optimizers[0])
        if isinstance(model, nn.Module) and is_sharded(model):
            raise ValueError("A sharded `model` is not supported: the barrier needs whole gradients. Use DDP.")
        super().__init__(
            os.fspath(model) if isinstance(model, os.PathLike) else model,
            config,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=choose_optimizer(config, optimizers[0], optimizer_cls_and_kwargs),
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            quantization_config=quantization_config,
            peft_config=peft_config,
            formatting_func=formatting_func,
        )
        self._check_setup()
        self._given_rows, self._given_retained = train_dataset, retained_dataset
        self._barrier = BarrierCallback(self.args, self._retained_rows())
        self.add_callback(self._barrier)

    def _retained_rows(self) -> RetainedRows:
        # The releases that left long rows to TRL also scored EOS and the template.
        return RetainedRows(self, self._given_retained, self._formatting_func, text_only=self._keeps_all_rows)

    def _check_setup(self) -> None:
        if self.accelerator.scaler is not None:
            raise ValueError("fp16 mixed precision is not supported. Launch with `--mixed_precision bf16` or `no`.")
        if self.optimizer is not None:
            check_optimizer(self.optimizer, self.model)
        for name, weight in self.model.named_parameters():
            if not weight.requires_grad or weight.element_size() >= 4:
                continue
            if self._recorder.adapter is None:
                raise ValueError(
                    f"{name} is in {weight.dtype}, where the barrier's small moves round to nothing. Load the model in "
                    "float32 and set `bf16=True`, or train an adapter."
                )
            weight.data = weight.data.float()  # TRL lowers the adapters of a quantised model

    def measure_retained(self) -> dict[str, float]:
        """Measure the present weights. With several processes, each must call it.

        Returns:
            `retained_loss`, the robust loss; `retained_limit`; `retained_violation`, by how much the first exceeds the
            second, or 0; and `retained_worst` and `retained_mean`, of the rows' or the groups' losses.
        """
        self._barrier.measure()
        return self._retained_metrics()

    def _retained_metrics(self) -> dict[str, float]:
        if (losses := self._barrier.losses) is None:
            return {}
        loss, limit = self._barrier.loss, self._barrier.limit
        figures = {"loss": loss, "limit": limit, "violation": max(loss - limit, 0.0)}
        figures |= {"worst": losses.max().item(), "mean": losses.mean().item()}
        return {f"retained_{name}": figure for name, figure in figures.items()}

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(resume_from_checkpoint, str | os.PathLike):
            self._measure_like(RunRecord.load(Path(resume_from_checkpoint)))
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self._best_step is not None or self.state.global_step < self.state.max_steps:  # not the last step's weights
            self._barrier.measure()
            self._barrier.settle()
        output.metrics.update(self._retained_metrics())
        self._require_limit()
        return output

    def _measure_like(self, earlier: RunRecord | None) -> None:
        """A checkpoint of an earlier release goes on with its own rows, and with the loss that its limit is of."""
        if earlier is None or earlier.method != self._method or keeps_all_rows(earlier) or not self._keeps_all_rows:
            return
        args = self.args
        self._cut_rows_like(earlier, args)
        self._long_rows.pop("train", None)
        if not self._skip_prepare_dataset:
            how = self.processing_class, args, args.packing, self._formatting_func, "train"
            self.train_dataset = self._prepare_dataset(self._given_rows, *how)
        self._barrier.rows = self._retained_rows()

    def _require_limit(self, remedy: str = "Raise the limit or `max_corrections`, or train for longer.") -> None:
        if not self._barrier.is_held:
            raise ValueError(
                "The limit is not held, so the model is not saved: the retained rows' robust or mean loss is "
                f"{self._barrier.excess:.2%} above it. {remedy}"
            )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As in `Trainer`, once the weights hold the limit as they will be stored. Each process must call it."""
        is_checkpoint = output_dir is not None and _internal_call
        if is_checkpoint or self._barrier.initial_loss is None:
            return super().save_model(output_dir, _internal_call)
        self._barrier.measure()
        self._require_limit()
        plan = self._export.plan(self.model)
        if plan.dtype != dtype_of(self.model):
            with self._rounded(plan):
                self._barrier.measure()
            if self.args.export_dtype:
                self._require_limit("Rounding the weights causes that. Remove `export_dtype`.")
            if not self._barrier.is_held:
                logger.warning("Rounding to %s would break the limit, so the model is saved in float32.", plan.dtype)
                self._barrier.measure()
                with replaced(self.args, export_dtype="float32"):
                    return super().save_model(output_dir, _internal_call)
        return super().save_model(output_dir, _internal_call)

    @contextmanager
    def _rounded(self, plan: Plan) -> Iterator[None]:
        weights = list(self._export._to_convert(self.model, plan).values())
        exact = [weight.detach().to("cpu", copy=True) for weight in weights]
        self._export.round(self.model, plan)
        try:
            yield
        finally:
            with torch.no_grad():
                for weight, values in zip(weights, exact, strict=True):
                    weight.copy_(values)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._barrier.is_held:
            super()._push_from_checkpoint(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._retained_metrics(), corrections=self._barrier.corrections)
        elif "train_loss" in logs and not self.args.load_best_model_at_end:  # the best weights are loaded after this
            logs.update(self._retained_metrics())
        super().log(logs, start_time)

    def _other_inputs(self) -> dict[str, str]:
        return {"retained_dataset": self._barrier.rows.digest}

    def _check_resumable(self, checkpoint: Path) -> None:
        earlier = RunRecord.load(checkpoint)
        if earlier is None or earlier.method != self._method:
            raise ValueError(f"{checkpoint} is not a ConstrainedTrainer's. Start a new run from its weights.")
        if earlier.details["retained_digest"] != self._barrier.rows.digest:
            raise ValueError(
                f"{checkpoint} was trained with another `retained_dataset`, so its limit is of another loss. Pass the "
                "same again, or start a new run from the checkpoint's weights."
            )
        self._barrier.initial_loss = earlier.details["initial_retained_loss"]
        self._barrier.initial_mean = earlier.details.get("initial_retained_mean")

    def _method_details(self) -> dict[str, Any]:
        metrics = self._retained_metrics()
        return {
            "retained_rows": len(self._barrier.rows),
            "retained_groups": self._barrier.rows.names,
            "retained_digest": self._barrier.rows.digest,
            "initial_retained_loss": self._barrier.initial_loss,
            "initial_retained_mean": self._barrier.initial_mean,
            "is_held": self._barrier.is_held if metrics else None,
            **metrics,
            **self._length_details(),
        }
