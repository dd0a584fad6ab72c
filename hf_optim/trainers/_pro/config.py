"""PRO's config, and what TRL's DPO and KTO configs mean as one."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from trl import KTOConfig

from hf_optim._fields import option
from hf_optim._logging import get_logger
from hf_optim._options import NOT_NEGATIVE, optional
from hf_optim.losses._pro import ALPHA_FLOOR, DEFAULT_ALPHA
from hf_optim.trainers._preference.config import PAIR_OPTIONS, PreferenceConfig

logger = get_logger(__name__)


@dataclass
class PROConfig(PreferenceConfig):
    """`trl.DPOConfig` with PRO's options. The columns choose the loss, so `loss_type` stays as it is."""

    _unsupported = PreferenceConfig._unsupported | {
        **dict.fromkeys(("loss_type", *PAIR_OPTIONS), "PRO picks its loss from the data's columns"),
        "label_smoothing_factor": "PRO has no cross-entropy to smooth",
        "truncation_mode": "PRO compares the answers to one prompt, which `keep_end` would cut differently for each",
    }

    alpha: float | str | dict[str, float] | None = field(
        default=None,
        metadata={
            "help": "How firmly rewards are anchored: a number, or a mapping with any of the keys pairwise, binary "
            "and scalar (JSON in a flag). By default 2.25, 2.5 and 2.5."
        },
    )
    desirable_weight: float | None = option(
        None, "The weight of desired binary rows. With neither weight set, the labels are balanced."
    )
    undesirable_weight: float | None = option(None, "The weight of undesired binary rows.")
    score_range: list[float] | None = field(
        default=None,
        metadata={
            "help": "The lowest and highest possible score. By default those of the train data, at least 1 apart."
        },
    )
    exact_hyper_response: bool = option(
        False, "Compute the reward of all unlabelled responses, which is 0 otherwise. For short answers."
    )
    unpair: bool = option(False, "Turn each pair into two binary rows, as `trl.KTOTrainer` does.")

    @property
    def _alphas(self) -> dict[str, float]:
        alpha: Any = self.alpha
        try:
            alpha = json.loads(alpha) if isinstance(alpha, str) else alpha
            given = alpha if isinstance(alpha, Mapping) else dict.fromkeys(DEFAULT_ALPHA, alpha)
            return {**DEFAULT_ALPHA, **{kind: float(value) for kind, value in given.items() if value is not None}}
        except (TypeError, ValueError) as error:
            raise ValueError(f"`alpha` must be a number, or a mapping of numbers; got {self.alpha!r}.") from error

    def _check_alpha(self, kind: str) -> None:
        if not ALPHA_FLOOR[kind] < self._alphas[kind] < math.inf:
            raise ValueError(
                f"With `alpha={self._alphas[kind]}` the loss of {kind} feedback has no minimum. Use more than "
                f"{ALPHA_FLOOR[kind]}; the default is {DEFAULT_ALPHA[kind]}."
            )

    def _check(self) -> None:
        super()._check()
        if unknown := sorted(self._alphas.keys() - DEFAULT_ALPHA.keys()):
            raise ValueError(f"`alpha` has the unknown keys {unknown}. The kinds are {list(DEFAULT_ALPHA)}.")
        for name in ("desirable_weight", "undesirable_weight"):
            optional(NOT_NEGATIVE).check(name, getattr(self, name))
        bounds = self.score_range
        if bounds is not None and not (len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf):
            raise ValueError(f"`score_range` takes the lowest and the highest score, such as [1, 10]; got {bounds}.")

    @classmethod
    def _of(cls, args: Any) -> Self:
        if not isinstance(args, KTOConfig):
            return super()._of(args)
        if args.loss_type != "kto":
            raise ValueError(f"PRO has its own binary loss, so remove `loss_type={args.loss_type!r}`.")
        changes: dict[str, Any] = {"loss_type": ["sigmoid"], "unpair": True}
        notes = ["the loss is PRO's, whose anchor `alpha` takes the place of KTO's KL estimate"]
        if args.train_sampling_strategy == "sequential":  # KTO's default, which only its KL estimate needs
            changes["train_sampling_strategy"] = "random"
            notes.append("the rows are shuffled")
        if args.desirable_weight == args.undesirable_weight == 1:  # KTO's defaults
            changes.update(desirable_weight=None, undesirable_weight=None)
            notes.append("the two labels are weighted to count alike")
        logger.warning("PRO takes this `KTOConfig` with changes: %s. A `PROConfig` sets these.", "; ".join(notes))
        return cls._adopt(args, **changes)
