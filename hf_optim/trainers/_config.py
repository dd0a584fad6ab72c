"""What the configs of all preference trainers share."""

import os
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch
from transformers import TrainingArguments
from trl import DPOConfig

from hf_optim._secrets import guarded, redacted
from hf_optim.scoring._architecture import base_model
from hf_optim.scoring._checkpoints import has_fast_bfloat16

_FIXED_REFERENCE = "the reference is fixed, and scored once"
_OTHER_LOSS = "it belongs to a loss that this trainer does not have"
_UNSUPPORTED = {
    **dict.fromkeys(("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"), _FIXED_REFERENCE),
    **dict.fromkeys(("ld_alpha", "use_weighting", "f_divergence_type", "f_alpha_divergence_coef"), _OTHER_LOSS),
    **dict.fromkeys(("label_smoothing", "label_smoothing_factor", "discopop_tau"), _OTHER_LOSS),
    "truncation_mode": "completions are always cut at their end",
    "torch_compile": "packed batches change shape at every step",
    "neftune_noise_alpha": "its noise scales with the length of a row, which packing changes",
    "parallelism_config": "only data parallelism is supported",
}


@dataclass
class PreferenceConfig(DPOConfig):
    cache_dir: str | None = field(
        default=None,
        metadata={"help": "Folder for cached scores. By default $HF_OPTIM_CACHE, or hf_optim in $HF_HOME."},
    )

    def __post_init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self.use_cpu: bool = self.use_cpu or (accelerator is None and not os.environ.get("PJRT_DEVICE"))
        self.bf16: bool | None
        if self.bf16 is None and not self.fp16:
            # TRL's default, bf16 everywhere, is refused by old GPUs and is ten times slower on most CPUs.
            self.bf16 = not self.use_cpu and accelerator is not None and has_fast_bfloat16(accelerator)
        super().__post_init__()
        self._check()

    def to_dict(self) -> dict[str, Any]:
        return redacted(super().to_dict())

    def __getstate__(self) -> dict[str, Any]:
        return guarded(vars(self))

    @classmethod
    def _adopt(cls, args: TrainingArguments, **changes: Any) -> Self:
        """`args` as this class, without running the parents' `__post_init__` on it a second time."""
        adopted = object.__new__(cls)
        # Unless something must differ the two share their state, so that later edits of `args` count, as in TRL.
        adopted.__dict__ = {**cls._defaults(), **vars(args), **changes} if changes else vars(args)
        return adopted

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(cls)}

    def _check(self) -> None:
        """Refuse what the trainer would not honour. Trainers call this again, as fields may be set later."""
        defaults = self._defaults()
        for name, reason in _UNSUPPORTED.items():
            if name in defaults and getattr(self, name) != defaults[name]:
                raise ValueError(f"`{name}={getattr(self, name)!r}` is not supported: {reason}. Remove it.")
        if self.train_sampling_strategy == "batch_rebalance":
            raise ValueError("`train_sampling_strategy='batch_rebalance'` is not supported. Use 'group_by_length'.")
        if self.accelerator_config.dispatch_batches:
            raise ValueError("`dispatch_batches` is not supported: packed batches cannot be split. Remove it.")
        launched_sharded = "true" in (os.environ.get(f"ACCELERATE_USE_{name}") for name in ("FSDP", "DEEPSPEED"))
        if self.fsdp or self.deepspeed or launched_sharded:
            raise ValueError(
                "`fsdp` and `deepspeed` are not supported. Use plain data parallelism, with LoRA or QLoRA if the "
                "model does not fit on one device."
            )
        if self.precompute_ref_batch_size is not None and self.precompute_ref_batch_size < 1:
            raise ValueError(f"`precompute_ref_batch_size` must be at least 1, got {self.precompute_ref_batch_size}.")
        if not self.beta > 0:
            raise ValueError(f"`beta` must be positive, got {self.beta}.")
        if self.max_length is not None and self.max_length < 2:
            raise ValueError(f"`max_length` must be at least 2, or None for no limit; got {self.max_length}.")


def default_output_dir(model: str | os.PathLike[str] | torch.nn.Module, method: str) -> str:
    name = base_model(model).config.name_or_path if isinstance(model, torch.nn.Module) else model
    return f"{Path(name).name or 'model'}-{method}"
