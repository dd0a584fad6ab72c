"""What the engine needs to know about a model's architecture."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from hf_optim.scoring.head import LogitTransform

_SPARSE_LAYERS = ("sparse", "indexed", "compressed")
# Transformers lists these as causal, but their plain forward pass does not predict left to right.
_NOT_LEFT_TO_RIGHT = ("cpmant", "prophetnet", "xlnet")
_SOFTCAP_FIELDS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_SCALE_FIELDS = ("logit_scale", "output_multiplier", "lm_head_multiplier")


def base_model(model: nn.Module) -> PreTrainedModel:
    """The Transformers model inside any adapter and parallel wrappers."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"Expected a Transformers causal language model, got {type(model).__name__}.")


def is_transformers_model(model: nn.Module) -> bool:
    return any(isinstance(module, PreTrainedModel) for module in model.modules())


def name_of(model: nn.Module) -> str:
    """Where it was loaded from; empty if it was built in memory."""
    return base_model(model).config.name_or_path if is_transformers_model(model) else ""


def require_causal(config: PreTrainedConfig, classes: list[str], name: str) -> None:
    """Refuse a model that does not predict each token from the earlier ones alone."""
    causal = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
    has_head = any(cls in causal or cls.endswith("ForCausalLM") for cls in classes)
    # BERT and its kin have a causal class that sees the future unless `is_decoder` is set.
    sees_future = config.model_type in (*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation") and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    )
    if not has_head or sees_future or config.is_encoder_decoder or config.model_type in _NOT_LEFT_TO_RIGHT:
        raise ValueError(
            f"{name!r} is a {classes[0] if classes else config.model_type}, not a causal language model, so it "
            "cannot score a completion. Use a model that `AutoModelForCausalLM` loads and that generates text."
        )


def require_causal_model(model: nn.Module) -> None:
    base = base_model(model)
    require_causal(base.config, [cls.__name__ for cls in type(base).__mro__], base.config.name_or_path or "The model")


def continues_text(model: nn.Module) -> bool:
    base = base_model(model)
    return base.can_generate() and not base.config.is_encoder_decoder


def has_masked_head(classes: Iterable[str]) -> bool:
    """Whether one of these class names is that of a masked language model."""
    return not set(classes).isdisjoint(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values())


def keep_4bit_layout(model: nn.Module) -> None:
    """On some CPUs a 4-bit layer repacks its weights at its first pass in eval mode, which spoils gradients."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model reads at once; None if it has no limit."""
    text_config = config.get_text_config()
    limits = (getattr(text_config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), None)


def virtual_tokens(peft_config: Any) -> int:
    """How many positions a prompt-learning adapter takes from the context."""
    return getattr(peft_config, "num_virtual_tokens", None) or 0


def packing_obstacle(model: nn.Module) -> str | None:
    """What rules a packed row out, as far as that shows without running the model; None if nothing does."""
    base = base_model(model)
    config = base.config.get_text_config()
    attends = any("Attention" in type(module).__name__ for module in base.modules())
    if virtual_tokens(getattr(model, "active_peft_config", None)):
        return "a prompt-learning adapter"
    # These differ from plain attention only in long sequences, so a short check would pass them.
    if any(word in kind for kind in getattr(config, "layer_types", None) or () for word in _SPARSE_LAYERS):
        return "sparse attention that selects its own keys"
    if getattr(config, "alibi", False):
        return "ALiBi"
    if attends and "position_ids" not in inspect.signature(base.forward).parameters:
        return "a `forward` that takes no `position_ids`"
    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "positions that may not count from 0"  # as RoBERTa's
    return None


def rope_switch_length(config: PreTrainedConfig) -> int | None:
    """Under `longrope`, one sequence that is longer than this changes the positions' encoding for its whole batch."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def logit_transform(config: PreTrainedConfig) -> LogitTransform:
    """What the config says the model does to its head's output. The first forward pass checks it."""
    text_config = config.get_text_config()

    def first(names: tuple[str, ...]) -> float | None:
        values = (getattr(text_config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int | float) and value), None)

    return LogitTransform((first(_SCALE_FIELDS) or 1.0) / (first(("logits_scaling",)) or 1.0), first(_SOFTCAP_FIELDS))
