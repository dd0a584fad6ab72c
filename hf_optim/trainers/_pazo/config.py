"""PaZO's config, and the optimizer options that any trainer's config amounts to."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments
from trl import SFTConfig

from hf_optim._fields import option
from hf_optim._logging import get_logger
from hf_optim._options import COUNT, one_of, optional
from hf_optim.optim import PaZO
from hf_optim.trainers._arguments import CheckedArguments, as_mapping, is_set, refuse_options
from hf_optim.trainers._checks import refuse
from hf_optim.trainers._sharding import asks_for

logger = get_logger(__name__)

RELATIVE_LR = 5e-3
MEZO_LR = 1e-6
OWN_OPTIONS = ("probe_size", "preconditioner", "relative_lr", "directions", "adaptation_rate")
_OWN_OPTIMIZER = "the optimizer is PaZO"
_UNSUPPORTED = {
    **dict.fromkeys(("optim", "optim_args", "optim_target_modules", "optimizer", "optimizer_kwargs"), _OWN_OPTIMIZER),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), _OWN_OPTIMIZER),
    "torch_compile": "a compiled model would not see the probes",
    "use_liger_kernel": "its kernels would not see the probes",
    "neftune_noise_alpha": "probes run without training noise",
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
    """`transformers.TrainingArguments` with PaZO's options, and defaults that suit them."""

    learning_rate: float | None = option(
        None, f"About how much a step lowers its own batch's loss; by default {RELATIVE_LR}."
    )
    lr_scheduler_type: str = option("constant_with_warmup", "As in Transformers.")
    per_device_train_batch_size: int = option(16, "As in Transformers.")
    logging_nan_inf_filter: bool = option(False, "True would log a diverged loss as 0.")
    relative_lr: bool | None = option(
        None, f"True by default. False reads `learning_rate` as MeZO does, and makes its default {MEZO_LR}."
    )
    probe_size: float | None = option(
        None, "How far a probe goes. By default 1e-3, or 1e-2 for an adapter, or 0.1 for a prefix."
    )
    preconditioner: str = option("block", "block, tensor, element, hizoo or mezo.")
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
        check_forward_only(self)
        PaZO([torch.zeros(1)], **pazo_options(self, None, {}))


def check_forward_only(args: TrainingArguments) -> None:
    refuse_options(
        args, _UNSUPPORTED | ({"max_grad_norm": "there is no gradient to clip"} if args.max_grad_norm else {})
    )
    problems = {
        "DeepSpeed needs a backward pass. Use FSDP2 to shard the weights.": asks_for(args, "deepspeed"),
        "PaZO needs a process for each GPU. Use `accelerate launch`, or set CUDA_VISIBLE_DEVICES.": args.n_gpu > 1,
    }
    refuse(problems)


def pazo_options(args: TrainingArguments, adapter: Any, given: dict[str, Any]) -> dict[str, Any]:
    """PaZO's arguments. A config's own default learning rate is for backpropagation, and is passed over."""
    options = {name: getattr(args, name, None) for name in OWN_OPTIONS}
    options["lr"] = args.learning_rate if is_set(args, "learning_rate") else None
    for name, field_name in (("lr", "learning_rate"), *zip(OWN_OPTIONS, OWN_OPTIONS, strict=True)):
        if is_set(args, field_name) and given.get(name, options[name]) != options[name]:
            raise ValueError(f"PaZO's `{name}={given[name]!r}` would replace the config's `{field_name}`. Remove one.")
    options = {name: value for name, value in (options | given).items() if value is not None}
    is_relative = options.get("relative_lr", True)
    # MeZO's sizes. Accuracy changes in jumps, which a small probe would seldom reach.
    size = 1e-3 if adapter is None else 0.1 if adapter.is_prompt_learning else 1e-2
    size *= 3 if getattr(args, "objective", None) == "accuracy" else 1
    general = {"weight_decay": args.weight_decay, "seed": args.seed, "probe_size": size, "relative_lr": is_relative}
    return general | {"lr": RELATIVE_LR if is_relative else MEZO_LR} | options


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
    warn_of_default_rate(args, "a `PaZOConfig`")
    return PaZOConfig._adopt(args, learning_rate=None)


def warn_of_default_rate(args: TrainingArguments, remedy: str) -> None:
    """A rate that equals the default cannot be told from one that was never set."""
    logger.warning(
        "`learning_rate` is %g, the default for backpropagation, so PaZO takes a relative rate of %g. To insist on it, "
        "set it in %s.",
        *(args.learning_rate, RELATIVE_LR, remedy),
    )
