"""Forward-only training for any trainer whose loss comes from `compute_loss`."""

import copy
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainingArguments

from hf_optim._logging import get_logger
from hf_optim.optim import PaZO
from hf_optim.trainers._arguments import is_set
from hf_optim.trainers._divergence import StopsAtDivergence
from hf_optim.trainers._optimizers import check_optimizer, layers_of
from hf_optim.trainers._pazo.config import (
    OWN_OPTIONS,
    RELATIVE_LR,
    check_forward_only,
    pazo_options,
    warn_of_default_rate,
)
from hf_optim.trainers._upstream import RebuildsDamagedCaches, prepared_inputs, uncounted_tokens
from hf_optim.trainers.base import RunMixin

if TYPE_CHECKING:
    from transformers import Trainer as _Parent
else:
    _Parent = object

logger = get_logger(__name__)


class PaZOMixin(RebuildsDamagedCaches, _Parent):
    """Makes a trainer learn through `PaZO`, with no backward pass. It goes first among the bases:

        class ForwardOnlySFTTrainer(PaZOMixin, trl.SFTTrainer): ...

    The trainer's loss must come from `compute_loss`. Dropout is off during probes.

    Args:
        *args: The trainer's own.
        pazo_kwargs: `PaZO`'s options. The learning rate, the config's or theirs, is relative unless they have
            `relative_lr=False`.
        **kwargs: The trainer's own.
    """

    def __init__(self, *args: Any, pazo_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._pazo_kwargs = dict(pazo_kwargs or {})
        # Before the parent's constructor, which may score for hours.
        for config in (value for value in (*args, *kwargs.values()) if isinstance(value, TrainingArguments)):
            check_forward_only(config)
            if "hessian" not in self._pazo_kwargs:
                PaZO([torch.zeros(1)], **pazo_options(config, None, self._pazo_kwargs))
        super().__init__(*args, **kwargs)
        if self.is_fsdp_enabled and not isinstance(self, RunMixin):
            raise ValueError("A stock trainer cannot save PaZO's state under `fsdp`. Use `PaZOTrainer`, or remove it.")
        if self.accelerator.scaler is not None:
            raise ValueError(
                "PaZO does not support fp16 mixed precision. Launch with `--mixed_precision bf16` or `no`."
            )
        if self.optimizer is not None:
            if idle := [*self._pazo_kwargs, *(name for name in OWN_OPTIONS if is_set(self.args, name))]:
                raise ValueError(f"`{idle[0]}` has no effect beside `optimizers`. Pass it to that `PaZO`.")
            self._pazo()
            check_optimizer(self.optimizer, self.model)
        self.add_callback(_StartAlike)
        self.add_callback(_WarnOfTinyRate)
        if not isinstance(self, RunMixin):
            self.add_callback(StopsAtDivergence(lambda: self._tr_loss))

    def create_accelerator_and_postprocess(self) -> None:
        """As in `Trainer`, but the model gets no DDP wrapper."""
        super().create_accelerator_and_postprocess()
        # That would hold a bucket for every gradient, and the ranks only exchange losses.
        self.accelerator.prepare_model = partial(self.accelerator.prepare_model, evaluation_mode=True)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """As in `Trainer`, but it builds a `PaZO`."""
        self.optimizer: Any
        if self.optimizer is None:
            model = self.model if model is None else model
            given: Any = self.optimizer_cls_and_kwargs[1] if self.optimizer_cls_and_kwargs else {}
            if self.optimizer_cls_and_kwargs and self.optimizer_cls_and_kwargs[0] not in (PaZO, PaZO.factory):
                raise ValueError("`optimizer_cls_and_kwargs` must name `PaZO`, as there are no gradients. Remove it.")
            adapter = getattr(model, "active_peft_config", None)
            given = {**given, **self._pazo_kwargs}
            has_default_rate = self.args.learning_rate is not None and not is_set(self.args, "learning_rate")
            if has_default_rate and given.keys().isdisjoint(("lr", "relative_lr")):
                warn_of_default_rate(self.args, "`pazo_kwargs`, as `lr`")
            self.optimizer = PaZO(model, **pazo_options(self.args, adapter, given))
        return self.optimizer

    def _coming_optimizer(self) -> str:
        """For our trainers, which compare it with a checkpoint's before it is built."""
        return "PaZO"

    def _pazo(self) -> PaZO:
        optimizer = next(layers_of(self.optimizer))
        if not isinstance(optimizer, PaZO):
            raise ValueError(f"{type(optimizer).__name__} needs gradients. Pass a `PaZO` in `optimizers`, or nothing.")
        return optimizer

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """As in `Trainer`, with probes in place of the backward pass."""
        inputs, passes = prepared_inputs(self, inputs), 0
        if hasattr(self, "_with_constants"):  # once, and outside the probes
            inputs = self._with_constants(inputs)
        share = 1 if self._scales_own_loss(num_items_in_batch) else self.current_gradient_accumulation_steps

        def loss() -> Tensor:
            nonlocal passes
            passes += 1
            with uncounted_tokens(self) if passes > 1 else nullcontext(), self.compute_loss_context_manager():
                # A copy, since `compute_loss` may take the labels out.
                return self.compute_loss(model, copy.copy(inputs), num_items_in_batch=num_items_in_batch)

        # No dropout in any layer, but the flag by which trainers tell their training metrics from the others.
        model.eval().training = True
        try:
            return self._pazo().probe(loss if share == 1 else lambda: loss() / share).float().to(self.args.device)
        finally:
            model.train()

    def _scales_own_loss(self, num_items_in_batch: Any) -> bool:
        """Whether a micro-batch's loss is already its share of the step's, by Trainer's own rule."""
        if (declared := getattr(self, "loss_is_scaled_for_ga", None)) is not None:
            return declared
        return (self.model_accepts_loss_kwargs and num_items_in_batch is not None) or self.compute_loss_func is not None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """As in `Trainer`, with `slope_rms` in place of `grad_norm`."""
        if logs.pop("grad_norm", None) is not None:  # which would read 0
            logs["slope_rms"] = self._pazo()._progress.get("mean_square_slope", 0.0) ** 0.5
        super().log(logs, start_time)


class _WarnOfTinyRate(TrainerCallback):
    """Only now, as a checkpoint's optimizer state says which kind of rate its run has."""

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        options = next(layers_of(optimizer)).defaults
        if options["relative_lr"] and 0 < options["lr"] < RELATIVE_LR / 20:
            logger.warning(
                "`learning_rate=%g` is relative, and so far below the usual %g that little will be learnt. If it is "
                "MeZO's kind of rate, set `relative_lr=False`.",
                *(options["lr"], RELATIVE_LR),
            )


class _StartAlike(TrainerCallback):
    """What DDP would have done: a fresh adapter or head may differ between the ranks."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        for weight in model.parameters() if args.world_size > 1 else ():
            if weight.requires_grad and not isinstance(weight, DTensor):
                dist.broadcast(weight.detach(), 0)
