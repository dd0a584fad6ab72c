"""Plain DPO with the other preference trainers' speed, metrics and card, as their baseline in a search."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_optim.trainers._preference.config import PreferenceConfig
from hf_optim.trainers._preference.metrics import RunningMeans, ScoredRows
from hf_optim.trainers._preference.pairs import grade_pair, loss_of_pairs, standard_pairs
from hf_optim.trainers._preference.rows import Rows
from hf_optim.trainers._preference.trainer import PreferenceTrainer


@dataclass
class BaselineDPOConfig(PreferenceConfig):
    """`trl.DPOConfig` with `optimizer`, and the losses that `hf_optim.losses` declares."""

    def _check(self) -> None:
        super()._check()
        self._check_losses()


class BaselineDPOTrainer(PreferenceTrainer):
    _method = "dpo"

    def __init__(self, model: str, args: BaselineDPOConfig, **kwargs: Any) -> None:
        super().__init__(model, None, args, grader=grade_pair, **kwargs)

    def _standardize(self, rows: Rows, name: str) -> Rows:
        return standard_pairs(rows, name)

    def _row_losses(self, rows: ScoredRows, inputs: dict[str, Any], means: RunningMeans) -> Tensor:
        return torch.stack(
            [weight * loss_of_pairs(rows, name, self.args.beta) for name, weight in self.args._weighted_losses]
        ).sum(0)
