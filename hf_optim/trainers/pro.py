"""PRO: one trainer for pairwise, binary and scalar feedback."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Any, ClassVar, Self

import torch
from datasets import Dataset, Features, IterableDataset, Value
from torch import Tensor
from trl import KTOConfig

from hf_optim.data.load import column_names
from hf_optim.data.rows import row_kind
from hf_optim.losses.pro import (
    ALPHA_FLOOR,
    DEFAULT_ALPHA,
    binary_alpha,
    binary_loss,
    exact_hyper_reward,
    has_minimum,
    pairwise_loss,
    scalar_loss,
)
from hf_optim.reporting.record import RunRecord
from hf_optim.scoring.rendering import Encoded, Text
from hf_optim.trainers.preference.config import PAIR_OPTIONS, PreferenceConfig
from hf_optim.trainers.preference.rows import Grader, Row, Rows, mapped, standard_rows
from hf_optim.trainers.preference.scores import RunningMeans, ScoredRows
from hf_optim.trainers.preference.trainer import PreferenceTrainer
from hf_optim.trainers.stratified import StratifiedSampler
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import NOT_NEGATIVE, one_of, option, optional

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
            "and scalar (JSON in a flag). By default 2.25, 2.5 and 2.5; the binary one rises as desired rows get rare."
        },
    )
    label_balancing: str = option(
        "auto",
        "For binary rows. 'auto' gives every step its share of each label, and takes the default `alpha` from their "
        "imbalance. 'paper' shuffles plainly and keeps `alpha` fixed. Both weigh the rarer label up.",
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
    def _given_alphas(self) -> dict[str, float]:
        alpha: Any = self.alpha
        try:
            alpha = json.loads(alpha) if isinstance(alpha, str) else alpha
            given = alpha if isinstance(alpha, Mapping) else dict.fromkeys(DEFAULT_ALPHA, alpha)
            return {kind: float(value) for kind, value in given.items() if value is not None}
        except (TypeError, ValueError) as error:
            raise ValueError(f"`alpha` must be a number, or a mapping of numbers; got {self.alpha!r}.") from error

    def _check_alpha(self, kind: str) -> None:
        alpha = self._given_alphas.get(kind)
        if alpha is not None and not ALPHA_FLOOR[kind] < alpha < math.inf:
            raise ValueError(
                f"With `alpha={alpha}` the loss of {kind} feedback has no minimum. Use more than "
                f"{ALPHA_FLOOR[kind]}; the default is {DEFAULT_ALPHA[kind]}."
            )

    def _check(self) -> None:
        super()._check()
        one_of("auto", "paper").check("label_balancing", self.label_balancing)
        if unknown := sorted(self._given_alphas.keys() - DEFAULT_ALPHA.keys()):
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


KINDS = ("pairwise", "binary", "scalar")
FEEDBACK_COLUMNS = ["kind_index", "row_weight", "is_distinct"]
_SIDES = {"chosen": True, "rejected": False}


def grade_feedback(row: Row, score_range: list[float] | None = None) -> tuple[list[Text], list[float]]:
    """±½ for the sides of a pair and for a label; for a group, its scores less their mean."""
    kind = row_kind(row)
    if kind == "pairwise":
        return [row["chosen"], row["rejected"]], [0.5, -0.5]
    if kind == "binary":
        return [row["completion"]], [0.5 if row["label"] else -0.5]
    scores = row["scores"]
    if score_range and not score_range[0] <= min(scores) <= max(scores) <= score_range[1]:
        raise ValueError(f"Its scores {scores} leave `score_range={score_range}`. Correct them, or widen the range.")
    # Rounded, so that a score equal to the mean is neither chosen nor rejected.
    mean = fmean(scores)
    return row["completions"], [round(score - mean, 12) for score in scores]


def describe_feedback(row: Row) -> dict[str, Any]:
    """The `FEEDBACK_COLUMNS` of an encoded row."""
    ids = row["completion_ids"]
    return {
        "kind_index": KINDS.index(row_kind(row)),
        "row_weight": _weight(row),
        "is_distinct": [ids.index(completion) == index for index, completion in enumerate(ids)],
    }


def _weight(row: Row) -> float:
    return 1.0 if row.get("weight") is None else float(row["weight"])


def unpair(rows: Rows) -> Rows:
    """Each pair becomes a desired row and an undesired one."""
    columns = column_names(rows)
    if "chosen" not in columns:
        return rows
    features = None
    if isinstance(rows, Dataset):
        kept = {name: feature for name, feature in rows.features.items() if name not in _SIDES}
        features = Features({**kept, "completion": rows.features["chosen"], "label": Value("bool")})
    return mapped(rows, _unpair_batch, "Splitting pairs", batched=True, remove_columns=columns, features=features)


def _unpair_batch(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    rows = []
    for values in zip(*batch.values(), strict=True):
        row = dict(zip(batch, values, strict=True))
        if row["chosen"] is None:
            rows.append(row)
        else:
            rows += [{**row, "completion": row[side], "label": label} for side, label in _SIDES.items()]
    return {name: [row.get(name) for row in rows] for name in (*batch, "completion", "label") if name not in _SIDES}


@dataclass
class Census:
    """What standard rows hold."""

    kinds: Counter[str] = field(default_factory=Counter)
    labels: Counter[bool] = field(default_factory=Counter)
    lowest: float = float("inf")
    highest: float = float("-inf")
    weight: float = 0.0
    spreads: list[float] = field(default_factory=list)  # each group's highest score less its lowest

    @property
    def flat_groups(self) -> int:
        """How many groups prefer nothing, having one response or equal scores."""
        return self.spreads.count(0)

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Census":
        census = cls()
        for row in rows:
            census.add(row)
        return census

    def add(self, row: Row) -> None:
        kind = row_kind(row)
        self.kinds[kind] += 1
        self.weight += _weight(row)
        if kind == "binary":
            self.labels[row["label"]] += 1
        elif kind == "scalar":
            low, high = min(row["scores"]), max(row["scores"])
            self.lowest, self.highest = min(self.lowest, low), max(self.highest, high)
            self.spreads.append(high - low)

    def class_weights(self) -> tuple[float, float]:
        """For desired and undesired rows: the minority's weight makes it count as much as the majority."""
        desired, undesired = self.labels[True], self.labels[False]
        if not desired or not undesired:
            return 1.0, 1.0
        return max(undesired / desired, 1.0), max(desired / undesired, 1.0)


_PEEKED_ROWS = 1000


class PROTrainer(PreferenceTrainer):
    """Proximalized preference optimisation (Guo, Li and Chen, 2025, arXiv:2505.23316), in place of DPO or KTO.

    Each row's non-null columns choose its loss: `chosen` + `rejected`, `completion` + `label`, or `completions` +
    `scores`. One data set may mix them, and any layout that `load_feedback` knows is converted.

    With K(δ) = log cosh(δ/2) and the reward r_H of all other answers, a pair's loss is −½(r_w − r_l) + (4α/9)[K(r_w −
    r_l) + K(r_w − r_H) + K(r_l − r_H)] + ln 2. α must exceed 1.125 for pairs and 1 for binary rows, and 2 is always
    safe for scores. In the metrics, answers above their row's mean score count as chosen, and a binary row is accurate
    if its reward has its label's sign. Prompts with one answer or equal scores are counted in a warning. A
    `train_sampling_strategy` other than "random" keeps its order. `exact_hyper_response` works in float64, builds all
    the completions' logits at once, and logs `rewards/hyper`.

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
    _resumed_balancing: str | None = None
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
        # A stream's first rows say little about the rest.
        self._label_counts = Counter() if is_stream else census.labels
        low, high = args.score_range or (census.lowest, max(census.highest, census.lowest + 1))
        self._score_span = high - low if args.score_range or census.kinds["scalar"] else 1.0
        if census.kinds["scalar"]:
            _check_groups(args, census, seen, self._score_span, self._alphas["scalar"], is_stream)

    @property
    def _balancing(self) -> str:
        return self._resumed_balancing or self.args.label_balancing

    @property
    def _adapts_to_labels(self) -> bool:
        return self._balancing == "auto" and len(self._label_counts) == 2

    @property
    def _alphas(self) -> dict[str, float]:
        defaults = dict(DEFAULT_ALPHA)
        if self._adapts_to_labels:
            defaults["binary"] = binary_alpha(self._label_counts[True], self._label_counts[False])
        return defaults | self.args._given_alphas

    def _check_resumable(self, checkpoint: Path) -> None:
        """A run keeps the α and the row order that it began with. Records that do not say had the paper's."""
        record = RunRecord.load(checkpoint)
        self._resumed_balancing = record.details.get("label_balancing", "paper") if record else None
        if self._balancing != self.args.label_balancing and len(self._label_counts) == 2:
            logger.warning("%s goes on with `label_balancing=%r`, as it began.", checkpoint, self._balancing)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        args = self.args
        if not self._adapts_to_labels or args.train_sampling_strategy != "random":
            return super()._get_train_sampler(train_dataset)
        rows = self.train_dataset if train_dataset is None else train_dataset
        columns = rows.select_columns(["kind_index", "grades"]).to_dict()
        strata = [
            int(grades[0] > 0) if KINDS[kind] == "binary" else -1
            for kind, grades in zip(columns["kind_index"], columns["grades"], strict=True)
        ]
        seed = args.seed if args.data_seed is None else args.data_seed
        return StratifiedSampler(strata, self.get_total_train_batch_size(args), seed)

    def _row_losses(self, rows: ScoredRows, inputs: dict[str, Any], means: RunningMeans) -> Tensor:
        args, alphas = self.args, self._alphas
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
            "alpha": {kind: self._alphas[kind] for kind in KINDS if self._census.kinds[kind]},
            "label_balancing": self._balancing,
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
        logger.warning(
            "A stream's labels cannot be counted, so they weigh the same. If desired rows are rare, raise "
            "`desirable_weight` and `alpha`."
        )
    return 1.0, 1.0


def _check_groups(
    args: PROConfig, census: Census, rows: Sequence[Row], span: float, alpha: float, is_stream: bool
) -> None:
    if args.unpair:
        raise ValueError(
            "A `KTOConfig`, or `unpair=True`, means binary feedback, but some rows have scores. Use a `PROConfig` "
            "without `unpair`."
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
    if unbounded := sum(not has_minimum(scores, alpha) for scores in groups):
        logger.warning("The loss of %d scored prompts has no minimum. Raise `alpha`; 2 is always enough.", unbounded)
