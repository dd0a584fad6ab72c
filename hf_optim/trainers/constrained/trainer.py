"""Supervised fine-tuning under a limit on what the model may forget."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import TrainerCallback, TrainingArguments

from hf_optim.reporting.record import RunRecord
from hf_optim.scoring.architecture import base_model, keep_4bit_layout, virtual_tokens
from hf_optim.scoring.checkpoints import is_half
from hf_optim.trainers.arguments import default_output_dir
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.checks import check_adapter
from hf_optim.trainers.constrained.config import ConstrainedConfig, as_constrained_config, check_supported
from hf_optim.trainers.constrained.kl_limit import KLLimit
from hf_optim.trainers.constrained.loss_limit import LossLimit
from hf_optim.trainers.constrained.rows import RetainedRows, as_groups
from hf_optim.trainers.export import Plan, dtype_of
from hf_optim.trainers.fit.plan import check_supervised_run
from hf_optim.trainers.long_rows import LongRowsSFTTrainer, keeps_all_rows
from hf_optim.trainers.optimizers import check_optimizer, choose_optimizer
from hf_optim.utils.logging import get_logger
from hf_optim.utils.patching import replaced
from hf_optim.utils.shards import is_sharded

logger = get_logger(__name__)


class _ChecksOptimizer(TrainerCallback):
    def on_train_begin(self, *args: Any, optimizer: Any = None, **kwargs: Any) -> None:
        check_supported(optimizer)


class ConstrainedTrainer(RunMixin, LongRowsSFTTrainer):
    """`trl.SFTTrainer` that holds a limit on what the model forgets about `retained_dataset`, with no penalty to tune.

    **With `kl_limit`**, the initial model continues each retained prompt once, at temperature 1. The limit is on the
    KL(initial ‖ trained) of the next token, over the whole vocabulary: its mean over a continuation, then over the
    prompts. The CPU keeps the continuations' last hidden states and the initial values of the trained weights; the
    device keeps a copy of the output layer, if that is trained. Checkpoints on the way may be over the limit.

    **Otherwise** the limit is on `solvers.sip.robust_loss` of the rows' mean cross-entropies. A row's loss is over its
    completion, or over all of it if it has no prompt. EOS and the chat template do not count, as any training makes
    them likelier; in a conversation with tool calls or reasoning, only special tokens are left out. Rows with
    `input_ids` and `labels` are scored as labelled. Every step reads all rows, without activation checkpointing, and
    needs room for up to four more copies of the trained weights. Far from the limit, training is exactly the parent's.

    The final weights are corrected until they hold the limit. If they cannot, `train` raises a `ValueError`, and so
    does `save_model`; checkpoints stay. Where rounding to half precision would break the limit, and no correction
    helps, the model is saved in float32. The metrics of `train` gain those of `measure_retained`.

    DDP works, and shares the retained rows among the ranks. `torch_compile` is refused, as are MSAM, SADL, PaZO, and
    optimizers that are schedule-free or step during the backward pass.

    Args:
        model: A causal language model, or its name or folder. The weights that are trained must be in float32.
        args: A `ConstrainedConfig`. With an `SFTConfig`, the limit is the initial robust loss.
        retained_dataset: With `kl_limit`, rows with a `prompt`, `messages` or `text`. Messages get the chat template,
            a string is continued as it is, and a final answer is not read. Otherwise rows in any of the parent's
            layouts, which are never packed, cut or given to `data_collator`. With a mapping of names to rows, the
            limit is on the worst group.
        retained_eval_dataset: More such rows, which are only measured.

    The other arguments are `SFTTrainer`'s.
    """

    _method = "constrained"
    _stops_at_non_finite_loss = True

    train_dataset: Any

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
        retained_eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
    ) -> None:
        config = as_constrained_config(args or ConstrainedConfig(default_output_dir(model, "Constrained")))
        config._check()
        as_groups(retained_dataset, "retained_dataset")
        check_adapter(model, peft_config, quantization_config)
        check_supported(optimizers[0])
        if isinstance(model, nn.Module) and is_sharded(model):
            raise ValueError("A sharded `model` is not supported: the limit needs whole gradients. Use DDP.")
        source = os.fspath(model) if isinstance(model, os.PathLike) else model
        check_supervised_run(config, source, None, peft_config, quantization_config)
        super().__init__(
            source,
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
        loaded = source if isinstance(source, str) else self.model
        check_supervised_run(config, loaded, self.train_dataset, peft_config, quantization_config)
        keep_4bit_layout(self.model)
        self._given_rows, self._given_retained = train_dataset, retained_dataset
        kind = LossLimit if self.args.kl_limit is None else KLLimit
        self._limit: LossLimit | KLLimit = kind(self, retained_dataset, retained_eval_dataset)
        self._is_merge_measured = False
        self._used.note(self.args, ("kl_limit", "max_new_tokens"))
        self.add_callback(_ChecksOptimizer)
        self.add_callback(self._limit)

    def _check_setup(self) -> None:
        if self.accelerator.scaler is not None:
            raise ValueError("fp16 mixed precision is not supported. Launch with `--mixed_precision bf16` or `no`.")
        if self.args.kl_limit is not None and virtual_tokens(self._recorder.adapter):
            raise ValueError(
                "`kl_limit` needs an adapter that starts as the initial model. Use LoRA, not prompt learning."
            )
        if self.args._merges_adapter:
            self._check_merge()
        if self.optimizer is not None:
            check_optimizer(self.optimizer, self.model)
        for name, weight in self.model.named_parameters():
            if not weight.requires_grad or weight.element_size() >= 4:
                continue
            if self._recorder.adapter is None:
                raise ValueError(
                    f"{name} is in {weight.dtype}, where small corrections round to nothing. Load the model in "
                    "float32 and set `bf16=True`, or train an adapter."
                )
            weight.data = weight.data.float()  # TRL lowers the adapters of a quantised model

    @property
    def _is_quantized(self) -> bool:
        return getattr(base_model(self.model), "is_quantized", False)

    def _check_merge(self) -> None:
        if self.args.kl_limit is not None and self._is_quantized:
            raise ValueError(
                "`kl_limit` is measured on the quantised model, and would not hold once the adapter is merged into the "
                "unquantised one. Remove `merge_adapter`, or train without quantisation."
            )

    def measure_retained(self) -> dict[str, float]:
        """Measure the present weights on all retained rows. With several processes, each must call it.

        Returns:
            `retained_kl` or `retained_loss`, which the limit is on; `retained_limit`; `retained_violation`, the excess
            or 0; and `retained_worst`, of a single row. `retained_eval_dataset` adds `eval_retained_kl` or
            `eval_retained_loss`. Each group adds `retained_kl/NAME`. A limit on the loss adds `retained_mean`; there,
            that and the worst are over the groups, if there are any.
        """
        self._limit.measure()
        self._limit.measure_held_out()
        return self._limit.metrics()

    @property
    def retained_metrics(self) -> dict[str, float]:
        """The latest such figures, at no cost. After `save_model` they are those of the weights as they were stored."""
        return self._limit.metrics()

    # Training.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(resume_from_checkpoint, str | os.PathLike):
            self._restore_earlier_rows(RunRecord.load(Path(resume_from_checkpoint)))
        output = super().train(resume_from_checkpoint, *args, **kwargs)
        is_settled = self._best_step is None and self.state.global_step >= self.state.max_steps  # by the last step
        if not is_settled or not self._limit.metrics():
            self._limit.measure()
            self._limit.settle()
        self._limit.measure_held_out()
        output.metrics.update(self._limit.metrics())
        self._require_limit()
        return output

    def _restore_earlier_rows(self, earlier: RunRecord | None) -> None:
        """A checkpoint of an earlier release goes on with its own rows, and with the loss that its limit is of."""
        if earlier is None or earlier.method != self._method or keeps_all_rows(earlier) or not self._keeps_all_rows:
            return
        args = self.args
        self._cut_rows_like(earlier, args)
        self._used.note(args, ("max_length",))
        self._long_rows.pop("train", None)
        if not self._skip_prepare_dataset:
            how = self.processing_class, args, args.packing, self._formatting_func, "train"
            self.train_dataset = self._prepare_dataset(self._given_rows, *how)
        self._limit.rows = RetainedRows(self, self._given_retained, "retained_dataset")

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if metric_key_prefix == "eval":
            output.metrics.update(self._limit.measure_held_out())
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._limit.step_metrics())
        elif "train_loss" in logs and not self.args.load_best_model_at_end:  # the best weights are loaded after this
            logs.update(self._limit.metrics())
        super().log(logs, start_time)

    # Saving. The limit must hold for the weights as they are stored.

    def _require_limit(self, remedy: str | None = None) -> None:
        if not self._limit.is_held:
            raise ValueError(
                f"The limit is not held, so the model is not saved: {self._limit.describe_excess()}. "
                f"{remedy or self._limit.remedy}"
            )

    def round_for_export(self) -> None:
        """As in our other trainers, unless the rounded weights would break the limit."""
        plan = self._export.plan(self.model)
        is_checked = self._limit.has_started and not self.args._merges_adapter and plan.dtype != dtype_of(self.model)
        with self._within_limit(plan) if is_checked else nullcontext():
            super().round_for_export()

    def merge_adapter(self) -> None:
        """As in our other trainers, once the merged weights hold the limit."""
        self._check_merge()
        if not isinstance(self.model, PeftModel) or not self._limit.has_started or self._is_quantized:
            super().merge_adapter()
            return
        with self._within_limit(self._export.plan_merge(self.model), merges=True):
            super().merge_adapter()
        self._is_merge_measured = True  # the model may have left the device

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As in `Trainer`, once the weights hold the limit as they will be stored. Each process must call it."""
        is_checkpoint = output_dir is not None and _internal_call
        if is_checkpoint and self.is_in_train and not self._limit.metrics():
            self._limit.measure()  # for its card
        if is_checkpoint or not self._limit.has_started or self._is_merge_measured:
            return super().save_model(output_dir, _internal_call)
        with self._within_limit(self._export.plan(self.model)):
            return super().save_model(output_dir, _internal_call)

    @contextmanager
    def _within_limit(self, plan: Plan, merges: bool = False) -> Iterator[None]:
        """Measure the weights as `plan` would store them. If only rounding breaks the limit, the block gets float32."""
        self._limit.measure()
        self._require_limit()
        if is_half(plan.dtype) and (merges or plan.dtype != dtype_of(self.model)):
            as_saved = partial(self._as_saved, plan, merges)
            if isinstance(self._limit, KLLimit):
                self._limit.settle(as_saved)
            with as_saved():
                self.measure_retained()
            if self.args.export_dtype:
                self._require_limit("Rounding the weights causes that. Remove `export_dtype`.")
        else:
            self._limit.measure_held_out()
        if self._limit.is_held:
            yield
            return
        logger.warning("Rounding to %s would break the limit, so the model is saved in float32.", plan.dtype)
        self.measure_retained()
        with replaced(self.args, export_dtype="float32"):
            yield

    @contextmanager
    def _as_saved(self, plan: Plan, merges: bool) -> Iterator[None]:
        """Round the weights for the block, after merging the adapter if `merges`. The exact ones wait on the CPU."""
        saved = base_model(self.model) if merges else self.model
        weights = {*self._export._to_convert(saved, plan).values(), *(saved.parameters() if merges else ())}
        exact = {weight: weight.detach().to("cpu", copy=True) for weight in weights}
        if merges:
            self.model.merge_adapter()
        self._export.round(saved, plan)
        try:
            yield
        finally:
            if merges:
                self.model.unmerge_adapter()
            with torch.no_grad():
                for weight, values in exact.items():
                    weight.copy_(values)

    def _save_beside(self, scratch: Path, folder: Path) -> None:
        super()._save_beside(scratch, folder)
        if isinstance(self._limit, KLLimit) and self.is_in_train and self._export_plan is None:
            self._limit.save(scratch)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._limit.is_held:
            super()._push_from_checkpoint(*args, **kwargs)

    # The run's record.

    def _other_inputs(self) -> dict[str, str]:
        return {"retained_dataset": self._limit.rows.digest}

    def _check_resumable(self, checkpoint: Path) -> None:
        earlier = RunRecord.load(checkpoint)
        if earlier is None or earlier.method != self._method:
            raise ValueError(f"{checkpoint} is not a ConstrainedTrainer's. Start a new run from its weights.")
        if earlier.details["retained_digest"] != self._limit.rows.digest:
            raise ValueError(
                f"{checkpoint} was trained with another `retained_dataset`. Pass that one again, or start a new run "
                "from the checkpoint's weights."
            )
        self._limit.resume(checkpoint, earlier)

    def _method_details(self) -> dict[str, Any]:
        metrics = self._limit.metrics()
        return {
            "retained_rows": len(self._limit.rows),
            "retained_groups": self._limit.rows.names,
            "retained_digest": self._limit.rows.digest,
            "is_held": self._limit.is_held if metrics else None,
            **self._limit.details(),
            **metrics,
            **self._length_details(),
        }
