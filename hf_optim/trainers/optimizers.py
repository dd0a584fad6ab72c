"""What our trainers do for an optimizer beyond what the stock ones do."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from peft import PeftModel
from torch import nn
from transformers import TrainerCallback
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from hf_optim.optim import SADL, SARA
from hf_optim.optim.base import held_ids
from hf_optim.optim.half_precision import MasterWeights, StochasticRoundingAdamW
from hf_optim.optim.names import NamedOptimizer, optimizers
from hf_optim.optim.precision import HALF, adam_options
from hf_optim.optim.state import BaseOptimizer, options_from
from hf_optim.trainers.arguments import OptimizerArguments
from hf_optim.utils.logging import get_logger
from hf_optim.utils.patching import replaced

logger = get_logger(__name__)


def layers_of(optimizer: Any) -> Iterator[Any]:
    """The optimizer without Accelerate's wrapper and `MasterWeights`, then the one that it wraps itself, if any."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if isinstance(optimizer, MasterWeights):
        optimizer = optimizer.optimizer
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "base_optimizer", None)


def optimizer_name(optimizer: Any) -> str | None:
    return " around ".join(type(layer).__name__ for layer in layers_of(optimizer)) or None


def optimizer_options(optimizer: Any) -> dict[str, Any]:
    """Those of an optimizer of ours. Transformers' own are described by the config."""
    outermost = next(layers_of(optimizer), None)
    return outermost._options() if isinstance(outermost, BaseOptimizer) else {}


def optimizer_metrics(optimizer: Any) -> dict[str, float]:
    overlap = next((layer.subspace_overlap() for layer in layers_of(optimizer) if isinstance(layer, SARA)), None)
    return {} if overlap is None else {"subspace_overlap": overlap}


def choose_optimizer(args: OptimizerArguments, built: Any, cls_and_kwargs: Any) -> Any:
    """The `optimizer_cls_and_kwargs` to use, if any."""
    ways = {"`optimizers`": built, "`optimizer_cls_and_kwargs`": cls_and_kwargs, "`optimizer`": args.optimizer}
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"Pass {given[0]} or {given[1]}, not both.")
    if built is not None and args._is_set("learning_rate") and args.learning_rate not in _rates_of(built):
        logger.warning(
            "`learning_rate=%g` does not apply to the optimizer in `optimizers`, which has its own `lr`. Give it this "
            "one, or name it in the config's `optimizer`.",
            args.learning_rate,
        )
    if cls_and_kwargs is None:
        return args._optimizer_cls_and_kwargs()
    kind, options = cls_and_kwargs
    rate = options_from(args, options)["lr"]  # which refuses a contradiction now, before any scoring
    is_class = isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
    return (kind, {"lr": rate, **options}) if is_class else cls_and_kwargs  # Trainer would leave a class its default


def following_config(args: Any, cls_and_kwargs: Any) -> Any:
    """Read `optimizer_cls_and_kwargs` from the config again, since a search or the user may have edited the config."""
    if isinstance(args, OptimizerArguments) and (cls_and_kwargs is None or isinstance(cls_and_kwargs, NamedOptimizer)):
        return args._optimizer_cls_and_kwargs()
    return cls_and_kwargs


def check_tunable(trainer: Any, params: Mapping[str, Any]) -> None:
    """Refuse to search for a `learning_rate` that the optimizer ignores, as all trials would score the same."""
    rate = params.get("learning_rate")
    cls_and_kwargs = following_config(trainer.args, trainer.optimizer_cls_and_kwargs)
    options: Mapping[str, Any] = cls_and_kwargs[1] if cls_and_kwargs else {}
    rates = [options.get("lr", rate)] if trainer.optimizer is None else _rates_of(trainer.optimizer)
    if rate is not None and rate == trainer.args.learning_rate and rate not in rates:
        raise ValueError(
            f"The trial has `learning_rate={rate}`, but its optimizer has its own `lr={rates[0]}`. Pass that rate "
            "to it, or let the trainer build it: `optimizer_cls_and_kwargs=(SARA.factory, {})`."
        )


def _rates_of(optimizer: Any) -> list[float]:
    return [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]


def keeping_small_updates(optimizer: Any, model: nn.Module, seed: int, is_default: bool) -> Any:
    """The optimizer, or what must step in its place so that half-precision weights lose no update.

    `is_default` says that Trainer has just built it from `optim`, so that nobody else holds it.
    """
    inner = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
    is_half = any(weight.dtype in HALF and weight.requires_grad for weight in model.parameters())
    if not is_half or isinstance(inner, BaseOptimizer | StochasticRoundingAdamW | MasterWeights):
        return optimizer
    if isinstance(inner, LayerWiseDummyOptimizer) or hasattr(inner, "fused_backward"):
        logger.warning(
            "This `optim` steps during the backward pass, where small updates of half-precision weights round to "
            "nothing. Load the model in float32, or use `optimizer='sara'` with `per_layer`."
        )
        return optimizer
    # Masters cost an adapter little. Whole weights, or embeddings beside an adapter, might no longer fit.
    adapter = getattr(model, "active_peft_config", None)
    has_embeddings = getattr(adapter, "modules_to_save", None)
    if is_default and type(inner) is torch.optim.AdamW and (adapter is None or has_embeddings):
        groups = [{"params": group["params"], **adam_options(group)} for group in inner.param_groups]
        return StochasticRoundingAdamW(groups, seed=seed, **adam_options(inner.defaults))
    return MasterWeights(inner, seed=seed)


def keeping_dtypes(model: nn.Module) -> AbstractContextManager[None]:
    """As it loads a checkpoint, PEFT would replace a bf16 adapter with float32 weights, which have no masters."""
    if not isinstance(model, PeftModel):
        return nullcontext()
    return replaced(model, load_adapter=partial(model.load_adapter, autocast_adapter_dtype=False))


def check_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    held = held_ids(optimizer)
    missing = [name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in held]
    if missing:
        raise ValueError(
            f"The optimizer lacks {len(missing)} trainable parameters, such as {missing[0]!r}, so they would never "
            "change. It was probably built before `peft_config` added the adapters: pass `optimizer_cls_and_kwargs` "
            "in place of `optimizers`, or call `get_peft_model` first."
        )


def method_of(name: str | None) -> str | None:
    """The outermost of our optimizers in a name, or None for any other."""
    first = (name or "").partition(" ")[0]
    return first if any(kind.__name__ == first for kind in optimizers().values()) else None


def coming_method(trainer: Any) -> str | None:
    """`method_of` the optimizer that a trainer has, or will build."""
    if trainer.optimizer is not None:
        return method_of(optimizer_name(trainer.optimizer))
    builder = trainer.optimizer_cls_and_kwargs[0] if trainer.optimizer_cls_and_kwargs else None
    return method_of(getattr(getattr(builder, "__self__", builder), "__name__", None))


class FlushAtLastStep(TrainerCallback):
    """SADL's unsent progress goes in before the last evaluation and checkpoint, or after an early stop."""

    def on_step_end(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:
            self._flush(optimizer)

    def on_train_end(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        holds_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        if state.global_step < state.max_steps and not holds_best:
            self._flush(optimizer)

    def _flush(self, optimizer: Any) -> None:
        if isinstance(inner := next(layers_of(optimizer), None), SADL):
            inner.flush()
