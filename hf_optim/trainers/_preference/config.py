"""What the configs of all preference trainers share."""

from dataclasses import dataclass

from trl import DPOConfig

from hf_optim._fields import option
from hf_optim._options import COUNT, POSITIVE, optional
from hf_optim.losses._pairwise import pair_losses
from hf_optim.trainers._arguments import OptimizerArguments

_FIXED_REFERENCE = "the reference is fixed, and scored once"
_OTHER_LOSS = "it belongs to a loss that this trainer does not have"
_UNSUPPORTED = {
    **dict.fromkeys(("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"), _FIXED_REFERENCE),
    **dict.fromkeys(("ld_alpha", "use_weighting", "f_divergence_type", "f_alpha_divergence_coef"), _OTHER_LOSS),
    **dict.fromkeys(("label_smoothing", "label_smoothing_factor", "discopop_tau"), _OTHER_LOSS),
    "truncation_mode": "completions are always cut at their end",
    "torch_compile": "packed batches change shape at every step",
    "neftune_noise_alpha": "its noise scales with the length of a row, which packing changes",
}


@dataclass
class PreferenceConfig(OptimizerArguments, DPOConfig):
    _unsupported = OptimizerArguments._unsupported | _UNSUPPORTED

    cache_dir: str | None = option(
        None, "Folder for cached scores. By default $HF_OPTIM_CACHE, or hf_optim in $HF_HOME."
    )
    check_fit: bool = option(True, "Estimate the memory and the disk first, and stop a run that cannot fit.")
    _merges_adapter = False  # a recipe sets it, so that the estimate counts a whole model as the export

    @property
    def _weighted_losses(self) -> list[tuple[str, float]]:
        return list(zip(self.loss_type, self.loss_weights or [1.0] * len(self.loss_type), strict=True))

    def _check_losses(self, *own: str) -> None:
        """For a method that takes any loss on pairs, and its `own` beside them."""
        known = [*pair_losses(), *own]
        if not self.loss_type or not set(self.loss_type) <= set(known):
            raise ValueError(f"`loss_type={self.loss_type}` is not supported. Choose from {known}.")
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise ValueError(f"`loss_weights={self.loss_weights}` must have one weight for each of {self.loss_type}.")

    def _check(self) -> None:
        super()._check()
        self.loss_type: list[str] = [self.loss_type] if isinstance(self.loss_type, str) else self.loss_type
        if self.train_sampling_strategy == "batch_rebalance":
            raise ValueError("`train_sampling_strategy='batch_rebalance'` is not supported. Use 'group_by_length'.")
        if self.accelerator_config.dispatch_batches:
            raise ValueError("`dispatch_batches` is not supported: packed batches cannot be split. Remove it.")
        optional(COUNT).check("precompute_ref_batch_size", self.precompute_ref_batch_size)
        POSITIVE.check("beta", self.beta)
        if self.max_length is not None and self.max_length < 2:
            raise ValueError(f"`max_length` must be at least 2, or None for no limit; got {self.max_length}.")
