"""The constructor arguments that the preference trainers refuse."""

from typing import Any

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
    data_collator: Any,
    compute_metrics: Any,
    peft_config: Any,
    quantization_config: Any,
    has_optimizer: bool,
) -> None:
    """Also holds the cheapest of the parent's own checks, which would otherwise come after hours of scoring."""
    is_loaded = isinstance(model, nn.Module)
    problems = {
        "`data_collator` is not supported, because the trainer packs its own batches. Remove it.": data_collator,
        "`compute_metrics` is not supported, because no logits are built for it. Use the logged metrics, or "
        "`predict`, which returns each completion's log-probability.": compute_metrics,
        "`model` and `ref_model` are the same object. Leave `ref_model` out.": is_loaded and ref_model is model,
        "`eval_strategy` is set but there is no `eval_dataset`. Pass one, or set `eval_strategy='no'`.": (
            args.eval_strategy != "no" and eval_dataset is None
        ),
        "Under DeepSpeed the reference is loaded apart. Give `model` by name, or pass `ref_model`.": (
            asks_for(args, "deepspeed") and is_loaded and ref_model is None
        ),
        "DeepSpeed would discard `optimizers`, and flattens the weights that ours need. Use `optim`, or FSDP2.": (
            asks_for(args, "deepspeed") and has_optimizer
        ),
    }
    refuse(problems)
    check_adapter(model, peft_config, quantization_config)
