"""InfiFPO's config, and what TRL's DPO config means as one."""

from dataclasses import dataclass, field

from trl import DPOConfig

from hf_optim._fields import option
from hf_optim._logging import get_logger
from hf_optim._options import SHARE, one_of
from hf_optim.losses._infifpo import FUSION_RULES
from hf_optim.losses._pairwise import PairLoss, pair_losses
from hf_optim.trainers._preference.config import PreferenceConfig

logger = get_logger(__name__)


@dataclass
class InfiFPOConfig(PreferenceConfig):
    """`trl.DPOConfig` with InfiFPO's defaults (`loss_type="sigmoid_norm"`, `beta=2.5`) and its own options."""

    loss_type: list[str] = field(
        default_factory=lambda: ["sigmoid_norm"],
        metadata={"help": "sigmoid sums log-probabilities; sigmoid_norm, ipo and wrpo average them per token."},
    )
    beta: float = option(2.5, "About 2.5 for the averaged losses, and 0.1 for sigmoid.")
    fusion: str = field(
        default="max_margin",
        metadata={"help": "How the sources' scores become one reference.", "choices": FUSION_RULES},
    )
    clip_probabilities: bool = option(
        True, "Let a source only raise the chosen answer's reference, and only lower the rejected one's."
    )
    wrpo_lambda: float = option(0.1, "The wrpo loss's weight on `chosen`; the rest is on `chosen_pivot`.")
    wrpo_ramp: bool = option(True, "Raise `wrpo_lambda` linearly from 0 over training.")

    @property
    def _sides(self) -> list[str]:
        return ["chosen", "rejected", *(["chosen_pivot"] if "wrpo" in self.loss_type else [])]

    def _check(self) -> None:
        super()._check()
        self._check_losses("wrpo")
        one_of(*FUSION_RULES).check("fusion", self.fusion)
        SHARE.check("wrpo_lambda", self.wrpo_lambda)


def loss_named(loss_type: str) -> PairLoss:
    """WRPO is the length-normalised loss, with a chosen side that the trainer mixes from two answers."""
    return pair_losses()["sigmoid_norm" if loss_type == "wrpo" else loss_type]


def as_infifpo_config(args: DPOConfig) -> InfiFPOConfig:
    if not isinstance(args, DPOConfig):
        raise TypeError(f"`args` must be an `InfiFPOConfig` or a `trl.DPOConfig`, not {type(args).__name__}.")
    if not isinstance(args, InfiFPOConfig):
        logger.warning(
            "Keeping the DPOConfig's loss_type=%s and beta=%s. The paper's, and InfiFPOConfig's defaults, are "
            "'sigmoid_norm' and 2.5.",
            *(args.loss_type, args.beta),
        )
        args = InfiFPOConfig._adopt(args)
    args._check()
    for name in args.loss_type:
        if not loss_named(name).per_token and args.beta > 1:
            logger.warning("beta=%s is large for %r, which sums log-probabilities; 0.1 is usual.", args.beta, name)
        elif loss_named(name).per_token and args.beta < 0.5:
            logger.warning("beta=%s is small for %r, which averages per token; 2.5 is usual.", args.beta, name)
    return args
