"""Hybrid chain of thought (Ada-R1): training a merged model on pairs of two levels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from itertools import islice
from statistics import fmean
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor

from hf_optim.data.load import column_names
from hf_optim.losses.hybrid_cot import NO_FORK, fork_index, hybrid_loss
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.rendering import WHOLE, ReasoningEncoder
from hf_optim.synthesis.pairs import GAIN_COLUMN, LEVELS, POOLS, Pairing, bilevel_pairs
from hf_optim.trainers.preference.config import PreferenceConfig
from hf_optim.trainers.preference.rows import Row, Rows, examples_of, mapped, with_column
from hf_optim.trainers.preference.scores import RunningMeans, ScoredRows, standard_pairs
from hf_optim.trainers.preference.trainer import PreferenceTrainer
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import NUMBER, POSITIVE_SHARE, option

logger = get_logger(__name__)

_LEVEL_COLUMN = "level_index"
_MEASURED_ROWS = 1000
_UNKNOWN_GAIN = 1.0  # a pair that does not say what is at stake gets the full weight


@dataclass
class HybridCoTConfig(PreferenceConfig):
    """`trl.DPOConfig` with a loss of its own, the paper's `max_length`, and the options of `build_bilevel_pairs`."""

    _former_defaults = MappingProxyType({"loss_type": ["sigmoid"]})

    loss_type: list[str] = field(
        default_factory=lambda: ["hybrid"],
        metadata={"help": "hybrid, which is made to keep accuracy, or any of TRL's. sigmoid is the paper's plain DPO."},
    )
    tie_weight: float = option(
        0.01, "In the hybrid loss, the accuracy that a short answer is worth. More saves more tokens; at most 1."
    )
    max_length: int | None = option(4096, "Longer pairs lose their end, and are counted.")
    group_pairs: int = option(4, "The most pairs of a problem that set style against style.")
    instance_pairs: int = option(2, "The most pairs of a problem that teach brevity.")
    epsilon: float | None = option(
        None, "The gain in accuracy above which the long style is preferred. By default half a sample."
    )
    pools: str = field(
        default="script", metadata={"help": "Draw pairs as the authors' script or their paper does.", "choices": POOLS}
    )

    @property
    def _pairing(self) -> Pairing:
        return Pairing(**{item.name: getattr(self, item.name) for item in fields(Pairing)})

    def _check(self) -> None:
        super()._check()
        self._check_losses("hybrid", own_read_margin=True)
        POSITIVE_SHARE.check("tie_weight", self.tie_weight)
        if self._is_set("tie_weight") and "hybrid" not in self.loss_type:
            raise ValueError(f"`tie_weight` has no effect on `loss_type={self.loss_type}`. Remove one of them.")
        if set(self.loss_type) == {"sft"}:
            raise ValueError("`loss_type=['sft']` would ignore the rejected answers. Use ['sigmoid', 'sft'].")
        self._pairing  # noqa: B018


class HybridCoTTrainer(PreferenceTrainer):
    """Teaches a model to reason at length only where that helps (Luo et al., 2025, arXiv:2504.21659).

    Each answer is appended to the rendered prompt as it was written, since many chat templates drop reasoning. A group
    pair's weight is the larger of its `accuracy_gain` and `tie_weight`, or 1 without that column. A pair without a
    `level` gets DPO and SFT. The SFT term is divided by the chosen answers' mean length.

    Args:
        model: The merge of a long and a short model, from `hf_optim.synthesis.merge_models`. It is the reference too.
        args: A `HybridCoTConfig` or a `DPOConfig`, whose default loss is the paper's plain DPO.
        train_dataset: Graded samples (`prompt`, `completion`, `style`, `correct`, and optionally `num_tokens`), from
            which the pairs are built; or ready pairs, optionally with their `level` and `accuracy_gain`.
        optimizer_cls_and_kwargs: As in `transformers.Trainer`.

    The other arguments are `DPOTrainer`'s. `data_collator` is refused.
    """

    _method = "hybrid_cot"
    _method_columns: ClassVar[list[str]] = [_LEVEL_COLUMN, GAIN_COLUMN]
    _encoder_class = ReasoningEncoder
    _config_class = HybridCoTConfig
    _counts: Mapping[str, int] = {}
    args: HybridCoTConfig

    def _standardize(self, rows: Rows, name: str) -> Rows:
        columns = column_names(rows)
        if not {"style", "correct"} & set(columns) or ("chosen" in columns and "completion" not in columns):
            if name == "train" and self.args._pairing != Pairing():
                raise ValueError("The train data holds ready pairs, so remove the options that build them.")
            return standard_pairs(rows, name)
        if isinstance(rows, IterableDataset):
            raise ValueError("Samples are grouped by prompt, which a stream cannot be. Stream the ready pairs instead.")
        if "num_tokens" not in columns and "completion" in columns:
            sizes = [self._row_encoder.count_tokens(text or "") for text in rows["completion"]]
            rows = with_column(rows, "num_tokens", sizes)
        pairs, counts = bilevel_pairs(rows, self.args._pairing, self.args.seed)
        if name == "train":
            self._counts = counts
        return pairs

    def _annotate(self, splits: dict[str, Rows]) -> dict[str, Rows]:
        if (train := splits.get("train")) is not None:
            # Not each row's own length, which would weigh the short style's first token many times the long one's.
            sample = islice(train.select_columns(["completion_ids"]), _MEASURED_ROWS)
            self._chosen_length = fmean(len(row["completion_ids"][0]) for row in sample)
        if isinstance(train, Dataset):
            levels = list(train["level"]) if "level" in train.column_names else []
            truncated = sum(set(kept) != {WHOLE} for kept in train["kept_characters"])
            self._counts = {**self._counts, **{level: levels.count(level) for level in LEVELS}, "truncated": truncated}
            if others := set(map(str, levels)) - {*LEVELS, "None"}:
                logger.warning(
                    "Pairs whose `level` is %s, not one of %s, are logged under neither.", min(others), LEVELS
                )
        return {name: mapped(rows, _level_and_gain, f"Sorting {name} by level") for name, rows in splits.items()}

    def _row_losses(self, rows: ScoredRows, inputs: dict[str, Any], means: RunningMeans) -> Tensor:
        losses, ratios = super()._row_losses(rows, inputs, means), rows.pairs.ratios
        margins = ratios[:, 0] - ratios[:, 1]
        for index, level in enumerate(LEVELS):
            weights = inputs["counted"] * (inputs[_LEVEL_COLUMN] == index)
            means.add(f"{level}/loss", losses, weights)
            means.add(f"{level}/margins", self.args.beta * margins, weights)
            means.add(f"{level}/accuracies", margins > 0, weights)
        return losses

    def _loss_term(self, loss_type: str, rows: ScoredRows, inputs: dict[str, Any]) -> Tensor:
        if loss_type == "hybrid":
            dpo_losses = super()._loss_term("sigmoid", rows, inputs)
            chosen = rows.token_logps[::2].to(dpo_losses.device)
            gains = inputs.get(GAIN_COLUMN, torch.full_like(dpo_losses, _UNKNOWN_GAIN))
            forks = torch.tensor([_fork(row) for row in inputs["host"].rows]).to(chosen.device, non_blocking=True)
            return hybrid_loss(dpo_losses, chosen, forks, gains, self.args.tie_weight, self._chosen_length)
        if loss_type == "sft":
            return -rows.whole_logps[:, 0] / self._chosen_length
        return super()._loss_term(loss_type, rows, inputs)

    def _other_inputs(self) -> dict[str, str]:
        rows = self.train_dataset
        if isinstance(rows, Dataset) and GAIN_COLUMN in rows.features:
            return {f"the pairs' `{GAIN_COLUMN}`": digest(list(rows[GAIN_COLUMN]))}
        return {}

    def _method_details(self) -> dict[str, Any]:
        return {"counts": self._counts}


def _level_and_gain(row: Row) -> Row:
    columns: Row = {_LEVEL_COLUMN: LEVELS.index(row["level"]) if row.get("level") in LEVELS else -1}
    if GAIN_COLUMN in row:
        gain = _UNKNOWN_GAIN if row[GAIN_COLUMN] is None else row[GAIN_COLUMN]
        if not (NUMBER.holds(gain) and abs(gain) <= 1):
            raise ValueError(f"Row {row['row_index']} has `{GAIN_COLUMN}={gain!r:.80}`. Give a number from -1 to 1.")
        columns[GAIN_COLUMN] = float(gain)
    return columns


def _fork(row: Row) -> int:
    """Only a group-level pair picks a style, and not if `keep_end` has cut its answers apart."""
    if row[_LEVEL_COLUMN] != LEVELS.index("group") or len(examples_of(row)) > 1:
        return NO_FORK
    return fork_index(*row["completion_ids"])
