"""What the trainers refuse or set right before step 1."""

from collections.abc import Mapping
from typing import Any

from peft import PeftConfig, PeftModel
from torch import nn

STREAM_ROWS_CHECKED = 100
_NOISE_ATTRIBUTES = ("dropout", "jitter_noise", "layerdrop", "pdrop")


def check_adapter(model: Any, peft_config: Any, quantization_config: Any) -> None:
    if peft_config is not None and not isinstance(peft_config, PeftConfig):
        raise ValueError("`peft_config` must be a `peft.PeftConfig`, such as `LoraConfig(...)`.")
    if peft_config is not None and isinstance(model, PeftModel):
        raise ValueError("`model` already has an adapter. Leave `peft_config` out to train it, or merge it first.")
    if quantization_config is None:
        return
    if isinstance(model, nn.Module):
        raise ValueError(
            "`quantization_config` applies only to a model given by name. Pass its name, or quantise it yourself."
        )
    if peft_config is None and not getattr(quantization_config, "dequantize", False):
        raise ValueError(
            "Quantised weights cannot be trained. Pass a `peft_config` as well (`--use_peft` in a recipe)."
        )


def refuse(problems: Mapping[str, Any]) -> None:
    """Raise the first message whose value is true."""
    for message, applies in problems.items():
        if applies:
            raise ValueError(message)


def disable_functional_dropout(model: nn.Module) -> None:
    """Zero the rates that modules keep as plain numbers, such as `attention_dropout`; TRL only sees `nn.Dropout`."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and any(part in name for part in _NOISE_ATTRIBUTES):
                setattr(module, name, 0.0)
