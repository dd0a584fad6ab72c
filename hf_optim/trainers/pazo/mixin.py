"""PaZO's config, and forward-only training for any trainer whose loss comes from `compute_loss`."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainingArguments
from trl import SFTConfig

from hf_optim.optim import PaZO
from hf_optim.optim.precision import derive_seed
from hf_optim.scoring.architecture import continues_text, is_transformers_model
from hf_optim.trainers.arguments import CheckedArguments, as_mapping, is_set, refuse_options
from hf_optim.trainers.base import RunMixin
from hf_optim.trainers.divergence import StopsAtDivergence
from hf_optim.trainers.optimizers import check_optimizer, layers_of
from hf_optim.trainers.pazo.regression import LOSS_UNIT
from hf_optim.trainers.pazo.smoothing import smoothed_loss_func
from hf_optim.trainers.sharding import asks_for
from hf_optim.trainers.upstream import RebuildsDamagedCaches, prepared_inputs, uncounted_tokens
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, one_of, option, optional
from hf_optim.utils.patching import replaced

logger = get_logger(__name__)

_RELATIVE_LR = 5e-3
_MEZO_LR = 1e-6
_OWN_OPTIONS = ("probe_size", "preconditioner", "relative_lr", "directions", "adaptation_rate")
_OWN_OPTIMIZER = "the optimizer is PaZO"
_UNSUPPORTED = {
    **dict.fromkeys(("optim", "optim_args", "optim_target_modules", "optimizer", "optimizer_kwargs"), _OWN_OPTIMIZER),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), _OWN_OPTIMIZER),
    "torch_compile": "a compiled model would not see the perturbed weights",
    "use_liger_kernel": "its kernels would not see the perturbed weights",
    "neftune_noise_alpha": "PaZO runs the model in evaluation mode",
    "fp16": "its scaler needs a backward pass. Load the model in float16 or bfloat16, or set `bf16=True`",
}
# What an `SFTConfig` can ask for that would change the rows or their loss.
_SFT_OPTIONS = (
    *("assistant_only_loss", "chat_template_path", "dataset_kwargs", "dataset_text_field", "eos_token", "eval_packing"),
    *("loss_type", "packing", "router_aux_loss_coef", "shuffle_dataset", "truncation_mode"),
)
_NEEDS_SFT = "only `SFTTrainer` has it; `class MyTrainer(PaZOMixin, SFTTrainer)` trains that with PaZO"


@dataclass
class PaZOConfig(CheckedArguments, TrainingArguments):
    """`transformers.TrainingArguments` with PaZO's options, and defaults that suit them.

    Refused are `fp16` (load the weights in half precision instead), `optim` and Adam's options, a `max_grad_norm` other
    than the default or 0, `torch_compile`, Liger kernels, NEFTune, DeepSpeed, and several GPUs in one process.
    """

    _unsupported = CheckedArguments._unsupported | _UNSUPPORTED
    _former_defaults = MappingProxyType({"preconditioner": "block", "lr_scheduler_type": "constant_with_warmup"})

    learning_rate: float | None = option(
        None, f"By default {_RELATIVE_LR}. A step lowers its own batch's loss by about this, or 30 times it if guided."
    )
    per_device_train_batch_size: int = option(16, "As in Transformers.")
    logging_nan_inf_filter: bool = option(False, "True would log a diverged loss as 0.")
    relative_lr: bool | None = option(
        None, f"True by default. False reads `learning_rate` as MeZO does, and makes its default {_MEZO_LR}."
    )
    probe_size: float | None = option(
        None,
        "The size of the perturbation. By default 1e-3, or 1e-2 for an adapter, or 0.1 for a prefix; three times "
        "that for `objective='accuracy'`.",
    )
    preconditioner: str | None = option(
        None, "guided, block, tensor, element, hizoo or mezo. By default guided, or block with `relative_lr=False`."
    )
    adaptation_rate: float | None = option(None, "How fast the preconditioner moves.")
    directions: int = option(1, "Directions to average in a step, at two passes each.")
    objective: str = option("loss", "For rows with choices: the cross-entropy `loss`, or `accuracy` itself.")
    max_length: int | None = option(None, "Text rows are cut to this many tokens. By default the model's context.")
    model_init_kwargs: dict[str, Any] | str | None = field(
        default=None, metadata={"help": "For `from_pretrained`, if the model is given by name."}
    )
    trust_remote_code: bool = option(False, "Run code from the model's repository.")

    def _check(self) -> None:
        super()._check()
        if self.model_init_kwargs is not None:
            self.model_init_kwargs = as_mapping("model_init_kwargs", self.model_init_kwargs)
        one_of("loss", "accuracy").check("objective", self.objective)
        optional(COUNT).check("max_length", self.max_length)
        _check_forward_only(self)
        PaZO([torch.zeros(1)], **_pazo_options(self, None, {}))


def _check_forward_only(args: TrainingArguments) -> None:
    refuse_options(args, _UNSUPPORTED)
    if args.max_grad_norm:
        refuse_options(args, {"max_grad_norm": "there is no gradient to clip"})
    if asks_for(args, "deepspeed"):
        raise ValueError("DeepSpeed needs a backward pass. Use FSDP2 to shard the weights.")
    if args.n_gpu > 1:
        raise ValueError("PaZO needs a process for each GPU. Use `accelerate launch`, or set CUDA_VISIBLE_DEVICES.")


def _pazo_options(args: TrainingArguments, adapter: Any, given: dict[str, Any]) -> dict[str, Any]:
    """PaZO's arguments. A config's own default learning rate is for backpropagation, and is passed over."""
    options = {name: getattr(args, name, None) for name in _OWN_OPTIONS}
    options["lr"] = args.learning_rate if is_set(args, "learning_rate") else None
    for name, field_name in (("lr", "learning_rate"), *zip(_OWN_OPTIONS, _OWN_OPTIONS, strict=True)):
        if is_set(args, field_name) and given.get(name, options[name]) != options[name]:
            raise ValueError(f"PaZO's `{name}={given[name]!r}` would replace the config's `{field_name}`. Remove one.")
    options = {name: value for name, value in (options | given).items() if value is not None}
    is_relative = options.get("relative_lr", True)
    # MeZO's sizes.
    if adapter is None:
        size = 1e-3
    elif adapter.is_prompt_learning:
        size = 0.1
    else:
        size = 1e-2
    if getattr(args, "objective", None) == "accuracy":
        size *= 3  # accuracy changes in jumps, which a small perturbation would seldom reach
    general = {"weight_decay": args.weight_decay, "seed": args.seed, "probe_size": size, "relative_lr": is_relative}
    return general | {"lr": _RELATIVE_LR if is_relative else _MEZO_LR} | options


def as_pazo_config(args: TrainingArguments) -> PaZOConfig:
    if isinstance(args, PaZOConfig):
        return args
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"`args` must be a `PaZOConfig` or `TrainingArguments`, not {type(args).__name__}.")
    if isinstance(args, SFTConfig):
        refuse_options(args, {name: _NEEDS_SFT for name in _SFT_OPTIONS if getattr(args, name, None) is not None})
        if args.completion_only_loss is False:
            refuse_options(args, {"completion_only_loss": _NEEDS_SFT})
    if is_set(args, "learning_rate"):
        return PaZOConfig._adopt(args)
    _warn_of_default_rate(args, "a `PaZOConfig`")
    return PaZOConfig._adopt(args, learning_rate=None)


def _warn_of_default_rate(args: TrainingArguments, remedy: str) -> None:
    """A rate that equals the default cannot be told from one that was never set."""
    logger.warning(
        "`learning_rate` is %g, the default for backpropagation, so PaZO takes a relative rate of %g. To insist on it, "
        "set it in %s.",
        *(args.learning_rate, _RELATIVE_LR, remedy),
    )


if TYPE_CHECKING:
    from transformers import Trainer as _Parent
else:
    _Parent = object


class PaZOMixin(RebuildsDamagedCaches, _Parent):
    """Makes a trainer learn through `PaZO`, with no backward pass through the body. It goes first among the bases:

        class ForwardOnlySFTTrainer(PaZOMixin, trl.SFTTrainer): ...

    The trainer's loss must come from `compute_loss`, and its value must depend on the weights, which rules out GRPO's.
    Dropout is off, and batch-norm statistics stay as they are.
    Another config's default `learning_rate` is for backpropagation, so 0.005 takes its place, with a warning.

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
            _check_forward_only(config)
            if "hessian" not in self._pazo_kwargs:
                PaZO([torch.zeros(1)], **_pazo_options(config, None, self._pazo_kwargs))
        super().__init__(*args, **kwargs)
        if self.is_fsdp_enabled and not isinstance(self, RunMixin):
            raise ValueError("A stock trainer cannot save PaZO's state under `fsdp`. Use `PaZOTrainer`, or remove it.")
        if self.accelerator.scaler is not None:
            raise ValueError(
                "PaZO does not support fp16 mixed precision. Launch with `--mixed_precision bf16` or `no`."
            )
        if self.optimizer is not None:
            if idle := [*self._pazo_kwargs, *(name for name in _OWN_OPTIONS if is_set(self.args, name))]:
                raise ValueError(f"`{idle[0]}` has no effect beside `optimizers`. Pass it to that `PaZO`.")
            self._pazo()
            check_optimizer(self.optimizer, self.model)
        self.add_callback(_BroadcastWeights)
        self.add_callback(_WarnOfSlowLearning(self._pazo_kwargs))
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
                _warn_of_default_rate(self.args, "`pazo_kwargs`, as `lr`")
            self.optimizer = PaZO(model, **_pazo_options(self.args, adapter, given))
        is_guided = self._pazo().defaults["preconditioner"] == "guided"
        if is_guided and is_transformers_model(self.model) and not continues_text(self.model):
            # Classifiers take `num_items_in_batch` but ignore it. Trainer would add up their means over micro-batches
            # and ranks, and a rate that is relative to the loss would shrink by as much.
            self.model_accepts_loss_kwargs = False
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
        """As in `Trainer`, with PaZO's two passes in place of the backward pass."""
        inputs, passes = prepared_inputs(self, inputs), 0
        if hasattr(self, "_with_constants"):  # once, and at the unperturbed weights
            inputs = self._with_constants(inputs)
        share = 1 if self._scales_own_loss(num_items_in_batch) else self.current_gradient_accumulation_steps

        unit = self._pazo()._progress.get(LOSS_UNIT, 1.0)

        def loss() -> Tensor:
            nonlocal passes
            passes += 1
            with uncounted_tokens(self) if passes > 1 else nullcontext(), self.compute_loss_context_manager():
                # A copy, since `compute_loss` may take the labels out.
                return self.compute_loss(model, copy.copy(inputs), num_items_in_batch=num_items_in_batch)

        # No dropout in any layer, but the flag by which trainers tell their training metrics from the others.
        model.eval()
        model.training = True
        loss_func = self.compute_loss_func and smoothed_loss_func(self.compute_loss_func, self._smoothing_seed)
        try:
            with replaced(self, compute_loss_func=loss_func):
                scaled = self._pazo().probe(loss if share * unit == 1 else lambda: loss() / (share * unit))
            return (scaled * unit).float().to(self.args.device)
        finally:
            model.train()

    @property
    def _smoothing_seed(self) -> int:
        return derive_seed(self.args.seed, "smoothing", self.state.global_step, self.args.process_index)

    def _scales_own_loss(self, num_items_in_batch: Any) -> bool:
        """Whether a micro-batch's loss is already its share of the step's, by Trainer's own rule."""
        if (declared := getattr(self, "loss_is_scaled_for_ga", None)) is not None:
            return declared
        return (self.model_accepts_loss_kwargs and num_items_in_batch is not None) or self.compute_loss_func is not None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """As in `Trainer`, without `grad_norm`. Random directions log `slope_rms` in its place."""
        if logs.pop("grad_norm", None) is not None and not self._pazo()._is_guided:  # it would read 0
            logs["slope_rms"] = self._pazo()._progress.get("mean_square_slope", 0.0) ** 0.5
        super().log(logs, start_time)


class _WarnOfSlowLearning(TrainerCallback):
    """Only now, as a checkpoint's optimizer state says which options its run has."""

    def __init__(self, pazo_kwargs: dict[str, Any]) -> None:
        self._pazo_kwargs = pazo_kwargs

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        pazo: Any = next(layers_of(kwargs["optimizer"]))
        options = pazo.defaults
        layout = pazo._layout()
        is_random = layout is None or not layout.suffices(slot.weight for slot in pazo._trained())
        if is_random and options["preconditioner"] == "guided" and is_transformers_model(model):
            logger.warning(
                "No trained layer in the model's body can take guided steps, so it gets only random directions, which "
                "learn far more slowly. With LoRA, set `target_modules='all-linear'`."
            )
        elif layout is not None and layout.writers:
            count = len(layout.head) + sum(map(len, layout.writers.values()))
            logger.info(
                "PaZO trains %d linear layers, in the model's upper half. Other weights stay as they are.", count
            )
            names = "probe_size", "directions", "adaptation_rate"
            if idle := [name for name in names if is_set(args, name) or name in self._pazo_kwargs]:
                logger.warning(
                    "`%s` applies to random directions, which guided steps replace if the loss has a gradient. Remove "
                    "it, or set `preconditioner='block'`.",
                    idle[0],
                )
        if options["relative_lr"] and 0 < options["lr"] < _RELATIVE_LR / 20:
            logger.warning(
                "`learning_rate=%g` is relative, and so far below the usual %g that little will be learnt. If it is "
                "MeZO's kind of rate, set `relative_lr=False`.",
                *(options["lr"], _RELATIVE_LR),
            )


class _BroadcastWeights(TrainerCallback):
    """What DDP would have done: a fresh adapter or head may differ between the ranks."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if args.world_size == 1:
            return
        for weight in model.parameters():
            if weight.requires_grad and not isinstance(weight, DTensor):
                dist.broadcast(weight.detach(), 0)
