"""What an optimizer takes from a trainer's config, and what it cannot honour there."""

import inspect
from collections.abc import Mapping
from typing import Any

# An optimizer's options, and the fields of `TrainingArguments` that say the same.
_FIELDS = {
    "lr": ("learning_rate",),
    "weight_decay": ("weight_decay",),
    "betas": ("adam_beta1", "adam_beta2"),
    "eps": ("adam_epsilon",),
}


def calling_trainer() -> Any:
    """The trainer that is building its optimizer or training; None in a plain loop.

    Trainer shows its config neither to a factory nor to an optimizer, so we look for it among the callers. A config
    kept from earlier would not do: TRL's trainers copy theirs, and a hyperparameter search edits the copy.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("create_optimizer", "training_step", "train"):
            caller = frame.f_locals.get("self")
            if hasattr(caller, "optimizer_cls_and_kwargs"):
                return caller
        frame = frame.f_back
    return None


def adam_settings(config: Any) -> dict[str, Any]:
    return {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}


def options_from(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` options over the config's. Adam's are included only if changed, as some optimizers lack them."""
    changed = [name for name, fields in _FIELDS.items() if any(_is_changed(config, field) for field in fields)]
    values = {"lr": config.learning_rate, "weight_decay": config.weight_decay, **adam_settings(config)}
    for name in changed:
        own = given.get(name, values[name])
        if (tuple(own) if isinstance(own, list) else own) != values[name]:
            fields = " and ".join(f"`{field}`" for field in _FIELDS[name])
            raise ValueError(
                f"The optimizer's `{name}={own}` would replace the config's {values[name]}. Keep {fields}, and remove "
                f"`{name}` from the optimizer's options."
            )
    general = {"lr": config.learning_rate, "weight_decay": config.weight_decay, "seed": config.seed}
    return {**general, **{name: values[name] for name in changed}, **given}


def _is_changed(config: Any, field: str) -> bool:
    return getattr(config, field) != getattr(type(config), field)


def check_per_layer(config: Any) -> None:
    """Refuse the settings that need all gradients at once."""
    remedies = {
        "set `gradient_accumulation_steps=1`": config.gradient_accumulation_steps > 1,
        "run one process": config.world_size > 1,
        "use bf16 in place of fp16": config.fp16,
        "set `max_grad_norm=0`": (config.max_grad_norm or 0) > 0,
    }
    if needed := [remedy for remedy, applies in remedies.items() if applies]:
        raise ValueError(f"With `per_layer`, the whole gradient never exists. Remove it, or {' and '.join(needed)}.")
