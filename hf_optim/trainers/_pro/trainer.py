"""PRO: one trainer for pairs, thumbs and scores."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from statistics import median
from typing import Any, ClassVar

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor

from hf_optim._logging import get_logger
from hf_optim.data._rows import row_kind
from hf_optim.losses._pro import binary_loss, exact_hyper_reward, has_minimum, pairwise_loss, scalar_loss
from hf_optim.scoring._encoding import Encoded
from hf_optim.trainers._preference.metrics import RunningMeans, ScoredRows
from hf_optim.trainers._preference.rows import Grader, Row, Rows, mapped, standard_rows
from hf_optim.trainers._preference.trainer import PreferenceTrainer
from hf_optim.trainers._pro.config import PROConfig
from hf_optim.trainers._pro.feedback import FEEDBACK_COLUMNS, KINDS, Census, describe_feedback, grade_feedback, unpair

logger = get_logger(__name__)

_PEEKED_ROWS = 1000


class PROTrainer(PreferenceTrainer):
    """Proximalized preference optimisation (Guo, Li and Chen, 2025, arXiv:2505.23316), in place of DPO or KTO.

    Each row's non-null columns choose its loss: `chosen` + `rejected`, `completion` + `label`, or `completions` +
    `scores`. One data set may mix them, and any layout that `load_feedback` knows is converted.

    Args:
        model: A Hub id, a folder or a model.
        ref_model: The reference. By default the model as it is handed over, whose scores are cached.
        args: A `PROConfig` or a `DPOConfig`; or a `KTOConfig`, which implies binary feedback.
        optimizer_cls_and_kwargs: As in `transformers.Trainer`.

    The other arguments are `DPOTrainer`'s. `data_collator` and `compute_metrics` are refused.
    """

    _method = "pro"
    _method_columns: ClassVar[list[str]] = FEEDBACK_COLUMNS
    _config_class = PROConfig
    _census: Census | None = None
    args: PROConfig

    def _can_pack(self, obstacle: str | None, train_dataset: Any, compute_metrics: Any) -> bool:
        if compute_metrics is not None:
            raise ValueError(
                "PRO's rows are not all pairs, so it builds no logits for `compute_metrics`. Use the logged metrics, "
                "or `predict`, which returns each completion's log-probability."
            )
        return super()._can_pack(obstacle, train_dataset, compute_metrics)

    @property
    def _needs_float64(self) -> bool:
        return self.args.exact_hyper_response

    def _grader(self) -> Grader:
        return partial(grade_feedback, score_range=self.args.score_range)

    def _standardize(self, rows: Rows, name: str) -> Rows:
        rows = standard_rows(rows, name)
        return unpair(rows) if self.args.unpair else rows

    def _annotate(self, splits: dict[str, Rows]) -> dict[str, Rows]:
        if self._census is None:
            self._calibrate(splits["train"])
        if not (self._census and self._census.kinds["scalar"]) and self.args.score_range is None:
            for name, rows in splits.items():
                has_scores = isinstance(rows, Dataset) and "scores" in rows.column_names
                if has_scores and (census := Census.of(rows)).highest - census.lowest > 1:
                    raise ValueError(
                        f"The {name} data has scores from {census.lowest:g} to {census.highest:g}, and the train data "
                        "has none to take their scale from. Set `score_range`."
                    )
        return {name: mapped(rows, describe_feedback, f"Sorting {name} by kind") for name, rows in splits.items()}

    def _calibrate(self, rows: Rows) -> None:
        """Take the class weights and the scale of scores from the train data, and warn of what cannot be learnt."""
        args, is_stream = self.args, isinstance(rows, IterableDataset)
        seen = list(islice(rows, _PEEKED_ROWS)) if is_stream else rows.remove_columns(list(Encoded._fields))
        self._census = census = Census.of(seen)
        if not census.weight and not is_stream:
            raise ValueError("Every row of the train data has a `weight` of 0. Correct the column, or remove it.")
        for kind in census.kinds:
            args._check_alpha(kind)
        self._class_weights = _class_weights(args, census, is_stream)
        low, high = args.score_range or (census.lowest, max(census.highest, census.lowest + 1))
        self._score_span = high - low if args.score_range or census.kinds["scalar"] else 1.0
        if census.kinds["scalar"]:
            _check_groups(args, census, seen, self._score_span, is_stream)

    def _row_losses(self, rows: ScoredRows, inputs: dict[str, Any], means: RunningMeans) -> Tensor:
        args, alphas = self.args, self.args._alphas
        rewards = args.beta * (rows.logps - rows.reference_logps)
        hyper = torch.zeros_like(rewards[:, 0])
        if args.exact_hyper_response:
            hyper = exact_hyper_reward(rows.logps, rows.reference_logps, inputs["is_distinct"] > 0, args.beta)
            means.add("rewards/hyper", hyper, inputs["counted"])
        first, second, is_desired = rewards[:, 0], rewards.roll(-1, 1)[:, 0], rows.grades[:, 0] > 0
        class_weight = torch.where(is_desired, *self._class_weights)
        # Each loss is a few numbers per row, so all are computed and the row's kind selects one.
        by_kind = {
            "pairwise": pairwise_loss(first, second, alphas["pairwise"], hyper),
            "binary": binary_loss(first, is_desired, alphas["binary"], hyper) * class_weight,
            "scalar": scalar_loss(rewards, rows.grades / self._score_span, rows.present, alphas["scalar"], hyper),
        }
        losses = torch.zeros_like(first)
        for kind, values in by_kind.items():
            is_kind = inputs["kind_index"] == KINDS.index(kind)
            losses = torch.where(is_kind, values * inputs["row_weight"], losses)
            means.add(f"loss/{kind}", losses, is_kind * inputs["counted"])
            if kind == "binary":  # a lone response has no rival, so its reward's sign is judged
                means.add("rewards/accuracies", first * rows.grades[:, 0] > 0, is_kind * inputs["counted"])
        return losses

    def _method_details(self) -> dict[str, Any]:
        assert self._census is not None
        return {
            "alpha": {kind: self.args._alphas[kind] for kind in KINDS if self._census.kinds[kind]},
            "class_weights": list(self._class_weights),
            "score_span": self._score_span,
        }


def _class_weights(args: PROConfig, census: Census, is_stream: bool) -> tuple[float, float]:
    if len(census.labels) == 1 and not is_stream:
        label = "desired" if census.labels[True] else "undesired"
        logger.warning("All %d binary rows are %s. Check the `label` column.", census.kinds["binary"], label)
    desirable, undesirable = args.desirable_weight, args.undesirable_weight
    if desirable is not None or undesirable is not None:
        return 1.0 if desirable is None else float(desirable), 1.0 if undesirable is None else float(undesirable)
    if not is_stream:
        weights = census.class_weights()
        if max(weights) > 1.5:
            logger.warning(
                "Balancing the labels: desired rows weigh %.3g and undesired ones %.3g. Set `desirable_weight` and "
                "`undesirable_weight` in a `PROConfig` to choose others.",
                *weights,
            )
        return weights
    if census.labels:
        logger.warning("A stream's labels cannot be counted, so they weigh the same. Set `desirable_weight` to differ.")
    return 1.0, 1.0


def _check_groups(args: PROConfig, census: Census, rows: Sequence[Row], span: float, is_stream: bool) -> None:
    if args.unpair:
        raise ValueError(
            "A `KTOConfig`, or `unpair=True`, means binary feedback, but some rows have scores. Use neither."
        )
    if is_stream and args.score_range is None and not 0 <= census.lowest <= census.highest <= 1:
        raise ValueError("The range of a stream's scores cannot be measured. Set `score_range`, such as [1, 10].")
    if census.flat_groups == census.kinds.total():
        raise ValueError(
            "No prompt has responses with different scores, so there is nothing to prefer. Give several responses "
            "to each prompt, or turn the scores into a binary `label`."
            + (" In a stream, the rows of one prompt must follow each other." if is_stream else "")
        )
    if census.flat_groups:
        logger.warning(
            "%d of %d scored prompts have one response or equal scores. They only hold the model near the reference.",
            *(census.flat_groups, census.kinds["scalar"]),
        )
    typical = median(spread for spread in census.spreads if spread) if any(census.spreads) else span
    if typical < span / 50:
        logger.warning(
            "The scores of a prompt typically differ by %g but are divided by %g, so they teach little. Look for "
            "outliers (they run from %g to %g), or set a narrower `score_range`.",
            *(typical, span, census.lowest, census.highest),
        )
    groups = ([grade / span for grade in row["grades"]] for row in rows if row_kind(row) == "scalar")
    if unbounded := sum(not has_minimum(scores, args._alphas["scalar"]) for scores in groups):
        logger.warning("The loss of %d scored prompts has no minimum. Raise `alpha`; 2 is always enough.", unbounded)
