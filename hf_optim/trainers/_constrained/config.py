"""The config of training under a limit on the retained data's loss."""

from dataclasses import dataclass, fields

from transformers import TrainingArguments
from trl import SFTConfig

from hf_optim._fields import option
from hf_optim._options import COUNT, NOT_NEGATIVE, NUMBER, POSITIVE, POSITIVE_SHARE, WHOLE, optional
from hf_optim.optim import PaZO
from hf_optim.optim._displacing import DisplacingOptimizer
from hf_optim.optim._names import optimizer_class
from hf_optim.trainers._arguments import copied_fields
from hf_optim.trainers._sft import NamedOptimizerSFTConfig
from hf_optim.trainers._sharding import refuse_sharding

_OWN_BACKWARD = "it does not apply the whole gradient in one step, at the weights where it was taken"
UNFIT_OPTIMIZERS = (DisplacingOptimizer, PaZO)
_UNFIT_OPTIM = ("lomo", "layerwise", "schedule_free")


@dataclass
class ConstrainedConfig(NamedOptimizerSFTConfig):
    """`trl.SFTConfig` with a limit on the robust loss of the retained rows, in nats per token."""

    _unsupported = NamedOptimizerSFTConfig._unsupported | {
        "fp16": "the retained rows' gradient has no loss scaling, which bf16 does not need",
        "torch_compile": "the retained batches would be compiled again and again",
    }

    loss_limit: float | None = option(None, "The limit. By default, see `allowed_increase`.")
    allowed_increase: float = option(0.0, "Without `loss_limit`: the share by which the robust and mean loss may rise.")
    limit_tolerance: float = option(0.01, "The share by which steps before the last may exceed the limit uncorrected.")
    regularization: float = option(0.1, "Near 0 the robust loss is the worst row's; for large values, the rows' mean.")
    barrier_share: float = option(0.5, "The share of a violation that a step removes, or of the room that it may use.")
    max_corrections: int = option(3, "Extra moves towards the limit after a step that ends beyond the tolerance.")
    retained_batch_size: int = option(8, "Retained rows in one pass on one device. It affects only memory and speed.")

    def _check(self) -> None:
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
        refuse_sharding(self, "the barrier needs whole gradients")
        if any(part in str(self.optim).lower() for part in _UNFIT_OPTIM):
            raise unfit_optimizer(f"`optim={getattr(self.optim, 'value', self.optim)!r}`")
        if self._named_optimizer and issubclass(optimizer_class(self._named_optimizer), UNFIT_OPTIMIZERS):
            raise unfit_optimizer(f"`optimizer={self.optimizer!r}`")
        super()._check()


def unfit_optimizer(name: str) -> ValueError:
    return ValueError(f"{name} is not supported: {_OWN_BACKWARD}. Choose another optimizer.")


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
