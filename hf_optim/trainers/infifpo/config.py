"""InfiFPO's options."""

from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Self

from hf_optim.losses.dpo import LOSSES
from hf_optim.losses.infifpo import CALIBRATED, FUSION_RULES
from hf_optim.trainers.preference.config import SYNC_OPTIONS, PreferenceConfig
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import SHARE, one_of, option

logger = get_logger(__name__)


@dataclass
class InfiFPOConfig(PreferenceConfig):
    """`trl.DPOConfig` with InfiFPO's defaults (`loss_type="sigmoid_norm"`, `beta=2.5`) and its own options.

    The paper's fusions work on log-probabilities per token, each under its model's own tokenizer. A source's score is
    clipped to at least the initial pivot's for the chosen answer, and at most that for the rejected one. The weighted
    sum of these is DPO's reference. "max_margin" puts all weight on the source furthest in probability from the initial
    pivot, and "max_margin_live" from the current one; "average" weighs all alike, and "confidence" in proportion to 1 /
    (1e-8 − score). A tokenizer that splits text into more tokens gets a higher mean, so a warning names a source that
    sets over 95% of one side's scores, or none.

    In the calibrated fusion, `clip_probabilities=False` lets the sources' margin fall to −1, and a pair's weight to 0.
    """

    _unsupported = PreferenceConfig._unsupported | {
        **dict.fromkeys(SYNC_OPTIONS, "the reference is fused from the sources, and stays fixed"),
        "ld_alpha": "it counts tokens, and each source has a tokenizer of its own",
        "truncation_mode": "all sources must score the same text, so answers are cut at their end",
    }

    _former_defaults = MappingProxyType({"fusion": "max_margin"})

    loss_type: list[str] = field(
        default_factory=lambda: ["sigmoid_norm"],
        metadata={"help": "Any of TRL's, or wrpo. sigmoid_norm, ipo and wrpo average log-probabilities per token."},
    )
    beta: float = option(2.5, "About 2.5 for the averaged losses, and 0.1 for sigmoid.")
    fusion: str = field(
        default=CALIBRATED,
        metadata={
            "help": "How the sources' scores become one reference. The default weighs each source by how well it "
            "predicts the labels; max_margin is the paper's.",
            "choices": FUSION_RULES,
        },
    )
    clip_probabilities: bool = option(
        True, "Let a source only raise the chosen answer's reference, and only lower the rejected one's."
    )
    wrpo_lambda: float = option(0.1, "The wrpo loss's weight on `chosen`; the rest is on `chosen_pivot`.")
    wrpo_ramp: bool = option(True, "Raise `wrpo_lambda` linearly from 0 over training.")

    @property
    def _sides(self) -> list[str]:
        return ["chosen", "rejected", *(["chosen_pivot"] if "wrpo" in self.loss_type else [])]

    @property
    def _fused_losses(self) -> list[str]:
        return [name for name in self.loss_type if name != "sft"]

    def _check(self) -> None:
        super()._check()
        self._check_losses("wrpo")
        if not self._fused_losses:
            raise ValueError("`loss_type=['sft']` would ignore the sources. Use ['sigmoid_norm', 'sft'].")
        one_of(*FUSION_RULES).check("fusion", self.fusion)
        SHARE.check("wrpo_lambda", self.wrpo_lambda)

    def _check_unlabeled(self) -> None:
        if self.fusion != CALIBRATED:
            raise ValueError(
                f"`unlabeled_dataset` is labelled by the calibrated sources, but `fusion` is {self.fusion!r}. Remove "
                "one of them."
            )
        if self._sorts or self.use_weighting or "wrpo" in self.loss_type:
            raise ValueError(
                "The losses 'wrpo', 'aot' and 'aot_unpaired', and `use_weighting`, need to know the chosen answer, so "
                "they cannot learn from `unlabeled_dataset`. Remove one or the other."
            )

    @classmethod
    def _of(cls, args: Any) -> Self:
        config = super()._of(args)
        if config is not args:
            logger.warning(
                "Keeping the DPOConfig's loss_type=%s and beta=%s. The paper's, and InfiFPOConfig's defaults, are "
                "'sigmoid_norm' and 2.5.",
                *(args.loss_type, args.beta),
            )
        config._check()
        for name in config._fused_losses:
            if not is_per_token(name) and config.beta > 1:
                logger.warning("beta=%s is large for %r, which sums log-probabilities; 0.1 is usual.", args.beta, name)
            elif is_per_token(name) and config.beta < 0.5:
                logger.warning("beta=%s is small for %r, which averages per token; 2.5 is usual.", args.beta, name)
        return config


def is_per_token(loss_type: str) -> bool:
    return loss_type == "wrpo" or LOSSES[loss_type].per_token
