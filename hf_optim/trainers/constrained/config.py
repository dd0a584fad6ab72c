"""The options of `ConstrainedTrainer`, and the optimizers that it cannot work with."""

from dataclasses import dataclass, fields
from typing import Any

from transformers import TrainingArguments
from trl import SFTConfig

from hf_optim.optim import PaZO
from hf_optim.optim.names import optimizer_class
from hf_optim.optim.perturbing import PerturbingOptimizer
from hf_optim.trainers.arguments import copied_fields
from hf_optim.trainers.optimizers import layers_of
from hf_optim.trainers.sft import SupervisedConfig
from hf_optim.trainers.sharding import refuse_sharding
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, NUMBER, POSITIVE, POSITIVE_SHARE, WHOLE, option, optional

_UNSUPPORTED_OPTIMIZERS = (PerturbingOptimizer, PaZO)
_UNSUPPORTED_OPTIM = ("lomo", "layerwise", "schedule_free")
_KL_OPTIONS = ("max_new_tokens", "retained_per_step")
_LOSS_OPTIONS = (
    "loss_limit",
    "allowed_increase",
    "limit_tolerance",
    "regularization",
    "barrier_share",
    "max_corrections",
)


@dataclass
class ConstrainedConfig(SupervisedConfig):
    """`trl.SFTConfig` with a limit on what the model may forget, in nats per token.

    With `kl_limit`, it is on the KL divergence from the initial model, and the retained rows need only prompts.
    Otherwise it is on the robust loss of their answers, and the options from `loss_limit` to `max_corrections` apply.
    """

    _unsupported = SupervisedConfig._unsupported | {
        "fp16": "the retained rows' gradient has no loss scaling, which bf16 does not need",
        "torch_compile": "the retained batches would be compiled again and again",
    }

    loss_limit: float | None = option(None, "The limit on the robust loss. By default, see `allowed_increase`.")
    allowed_increase: float = option(0.0, "Without `loss_limit`: the share by which the robust and mean loss may rise.")
    limit_tolerance: float = option(0.01, "The share by which steps before the last may exceed the limit uncorrected.")
    regularization: float = option(0.1, "Near 0 the robust loss is the worst row's; for large values, the rows' mean.")
    barrier_share: float = option(0.5, "The share of a violation that a step removes, or of the room that it may use.")
    max_corrections: int = option(3, "Extra moves towards the limit after a step that ends beyond the tolerance.")
    retained_batch_size: int = option(8, "Retained rows in one pass on one device. It affects only memory and speed.")
    kl_limit: float | None = option(None, "The limit on the mean KL divergence from the initial model, such as 0.05.")
    max_new_tokens: int = option(128, "With `kl_limit`: the longest continuation of a retained prompt.")
    retained_per_step: int = option(8, "With `kl_limit`: a step's retained prompts from each group, over all devices.")

    def _check(self) -> None:
        optional(POSITIVE).check("kl_limit", self.kl_limit)
        COUNT.check("max_new_tokens", self.max_new_tokens)
        COUNT.check("retained_per_step", self.retained_per_step)
        unused = [name for name in (_LOSS_OPTIONS if self.kl_limit else _KL_OPTIONS) if self._is_set(name)]
        if unused and self.kl_limit is None:
            raise ValueError(f"`{unused[0]}` has no effect without `kl_limit`. Set that too, or remove it.")
        if unused:
            raise ValueError(
                f"`{unused[0]}` belongs to a limit on the loss, but `kl_limit` is set. Remove one of them."
            )
        optional(POSITIVE).check("loss_limit", self.loss_limit)
        NUMBER.check("allowed_increase", self.allowed_increase)
        NOT_NEGATIVE.check("limit_tolerance", self.limit_tolerance)
        POSITIVE.check("regularization", self.regularization)
        POSITIVE_SHARE.check("barrier_share", self.barrier_share)
        WHOLE.check("max_corrections", self.max_corrections)
        COUNT.check("retained_batch_size", self.retained_batch_size)
        if self.allowed_increase <= -1:
            raise ValueError(f"`allowed_increase` must be above -1, got {self.allowed_increase}.")
        if self.loss_limit is not None and self.allowed_increase:
            raise ValueError("Both `loss_limit` and `allowed_increase` are set. Remove one of them.")
        refuse_sharding(self, "the limit needs whole gradients")
        if any(part in str(self.optim).lower() for part in _UNSUPPORTED_OPTIM):
            raise _unsupported_optimizer(f"`optim={getattr(self.optim, 'value', self.optim)!r}`")
        if self._named_optimizer and issubclass(optimizer_class(self._named_optimizer), _UNSUPPORTED_OPTIMIZERS):
            raise _unsupported_optimizer(f"`optimizer={self.optimizer!r}`")
        super()._check()


def _unsupported_optimizer(name: str) -> ValueError:
    return ValueError(
        f"{name} is not supported: it does not apply the whole gradient in one step, at the weights where it was "
        "taken. Choose another optimizer."
    )


def as_constrained_config(args: TrainingArguments) -> ConstrainedConfig:
    if isinstance(args, ConstrainedConfig):
        return args
    if isinstance(args, SFTConfig):
        return ConstrainedConfig._adopt(args, loss_limit=None)
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"`args` must be a `ConstrainedConfig` or an `SFTConfig`, not {type(args).__name__}.")
    # As TRL does it, since `SFTConfig` has defaults of its own to settle.
    given = copied_fields(args)
    return ConstrainedConfig(**{item.name: given[item.name] for item in fields(TrainingArguments) if item.init})


def check_supported(optimizer: Any) -> None:
    for layer in layers_of(optimizer):
        if getattr(layer, "_per_layer", False):
            raise _unsupported_optimizer("`per_layer`")
        if isinstance(layer, _UNSUPPORTED_OPTIMIZERS) or "ScheduleFree" in type(layer).__name__:
            raise _unsupported_optimizer(type(layer).__name__)
