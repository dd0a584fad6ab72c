"""The constructor arguments that the preference trainers refuse, or cannot pack."""

from typing import Any

from peft import PeftModel
from torch import nn

from hf_optim.trainers._checks import check_adapter, refuse
from hf_optim.trainers._preference.config import PreferenceConfig
from hf_optim.trainers._sharding import asks_for


def check_arguments(
    args: PreferenceConfig,
    *,
    model: Any,
    ref_model: Any,
    eval_dataset: Any,
    peft_config: Any,
    quantization_config: Any,
    has_optimizer: bool,
) -> None:
    """Also holds the cheapest of the parent's own checks, which would otherwise come after hours of scoring."""
    is_loaded = isinstance(model, nn.Module)
    problems = {
        "`model` and `ref_model` are the same object. Leave `ref_model` out.": is_loaded and ref_model is model,
        "`eval_strategy` is set but there is no `eval_dataset`. Pass one, or set `eval_strategy='no'`.": (
            args.eval_strategy != "no" and eval_dataset is None
        ),
        "`sync_ref_model` would mix an adapter's two factors apart, which is no mix of the models. Remove it.": (
            args.sync_ref_model and (peft_config is not None or isinstance(model, PeftModel))
        ),
        "DeepSpeed would discard `optimizers`, and flattens the weights that ours need. Use `optim`, or FSDP2.": (
            asks_for(args, "deepspeed") and has_optimizer
        ),
    }
    refuse(problems)
    check_adapter(model, peft_config, quantization_config)


def packing_obstacle(args: PreferenceConfig, model: Any, ref_model: Any, data_collator: Any) -> str | None:
    """What only TRL's own path can serve, if anything."""
    if data_collator is not None:
        return "a `data_collator`"
    if args.train_sampling_strategy == "batch_rebalance":
        return "`train_sampling_strategy='batch_rebalance'`"
    if args.accelerator_config.dispatch_batches:
        return "`dispatch_batches`"
    if asks_for(args, "deepspeed") and args.sync_ref_model:
        return "`sync_ref_model` under DeepSpeed"
    if asks_for(args, "deepspeed") and isinstance(model, nn.Module) and ref_model is None:
        return "a loaded model under DeepSpeed, with no `ref_model`"
    return None
