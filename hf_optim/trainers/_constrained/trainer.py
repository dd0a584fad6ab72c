"""Supervised fine-tuning under a limit on the worst-case loss of retained data."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import TrainingArguments
from trl import SFTTrainer

from hf_optim._logging import get_logger
from hf_optim._shards import is_sharded
from hf_optim.reporting._record import RunRecord
from hf_optim.trainers._arguments import default_output_dir
from hf_optim.trainers._checks import check_adapter
from hf_optim.trainers._constrained.barrier import BarrierCallback, check_fit
from hf_optim.trainers._constrained.config import ConstrainedConfig, as_constrained_config
from hf_optim.trainers._constrained.rows import RetainedRows, as_groups
from hf_optim.trainers._divergence import StopsAtNonFiniteLoss
from hf_optim.trainers._optimizers import check_optimizer, choose_optimizer
from hf_optim.trainers._recording import Recording
from hf_optim.trainers._upstream import RebuildsDamagedCaches

logger = get_logger(__name__)


class ConstrainedTrainer(Recording, StopsAtNonFiniteLoss, RebuildsDamagedCaches, SFTTrainer):
    """`trl.SFTTrainer` that keeps the robust loss of `retained_dataset` under a limit, with no penalty to tune.

    The robust loss is `solvers.sip.robust_loss` of the retained rows' mean cross-entropies. Every step measures it on
    all of them. While the limit is far, training is exactly the parent's.

    The logs and the metrics of `train` gain those of `measure_retained`. A run that ends further over the limit than
    `limit_tolerance` says so in a warning, in its record and in its card.

    Args:
        model: A causal language model, or its name or folder.
        args: A `ConstrainedConfig`. With an `SFTConfig`, the limit is the initial robust loss.
        retained_dataset: Rows in any of the parent's layouts, tokenised as its own rows would be, but never packed,
            cut or given to `data_collator`. For the worst group and not the worst row, a mapping of names to rows.

    The other arguments are `SFTTrainer`'s.
    """

    _method = "constrained"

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
            *(config, data_collator, train_dataset, eval_dataset, processing_class, compute_loss_func, compute_metrics),
            *(callbacks, optimizers, choose_optimizer(config, optimizers[0], optimizer_cls_and_kwargs)),
            *(preprocess_logits_for_metrics, quantization_config, peft_config, formatting_func),
        )
        self._check_setup()
        self._retained = RetainedRows(self, retained_dataset, formatting_func)
        self._barrier = BarrierCallback(self.args, self._retained)
        self.add_callback(self._barrier)

    def _check_setup(self) -> None:
        if isinstance(self.train_dataset, Dataset) and len(self.train_dataset) == 0:
            raise ValueError(f"No row has a token to learn within `max_length={self.args.max_length}`. Raise it.")
        if self.accelerator.scaler is not None:
            raise ValueError("fp16 mixed precision is not supported. Launch with `--mixed_precision bf16` or `no`.")
        if self.optimizer is not None:
            check_optimizer(self.optimizer, self.model)
        for name, weight in self.model.named_parameters():
            if not weight.requires_grad or weight.element_size() >= 4:
                continue
            if self._adapter is None:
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

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        output.metrics.update(self._retained_metrics() if self._best_step is None else self.measure_retained())
        if not self._barrier.is_held:
            loss, limit = self._barrier.loss, self._barrier.limit
            logger.warning(
                "The limit is NOT held: the retained robust loss ends at %.4g, %.1f%% above its limit of %.4g. Raise "
                "the limit or `max_corrections`, or train for longer.",
                *(loss, 100 * (loss / limit - 1), limit),
            )
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._retained_metrics(), corrections=self._barrier.corrections)
        elif "train_loss" in logs and not self.args.load_best_model_at_end:  # the best weights are loaded after this
            logs.update(self._retained_metrics())
        super().log(logs, start_time)

    def _check_resumable(self, checkpoint: Path) -> None:
        earlier = RunRecord.load(checkpoint)
        if earlier is None or earlier.method != self._method:
            raise ValueError(f"{checkpoint} is not a ConstrainedTrainer's. Start a new run from its weights.")
        changes = {
            "retained_dataset": earlier.details["retained_digest"] != self._retained.digest,
            "regularization": earlier.args["regularization"] != self.args.regularization,
        }
        for name in (name for name, is_changed in changes.items() if is_changed):
            raise ValueError(
                f"{checkpoint} was trained with another `{name}`, so its limit is of another loss. Pass the same "
                "again, or start a new run from the checkpoint's weights."
            )
        if any(earlier.args[name] != getattr(self.args, name) for name in ("loss_limit", "allowed_increase")):
            logger.warning("Resuming with another limit than %s's %.4g.", checkpoint, earlier.details["retained_limit"])
        super()._check_resumable(checkpoint)
        self._barrier.initial_loss = earlier.details["initial_retained_loss"]

    def _method_details(self) -> dict[str, Any]:
        metrics = self._retained_metrics()
        return {
            "retained_rows": len(self._retained),
            "retained_groups": self._retained.names,
            "retained_digest": self._retained.digest,
            "initial_retained_loss": self._barrier.initial_loss,
            "is_held": self._barrier.is_held if metrics else None,
            **metrics,
        }
