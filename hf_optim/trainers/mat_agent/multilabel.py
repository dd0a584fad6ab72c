"""Multi-label classification: its metrics, the checks of its labels, and a network for tables."""

import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel

from hf_optim.utils.imports import require
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

_NAMES = ("map", "rare_map", "micro_f1", "macro_f1", "rare_f1")


def scikit_metrics() -> Any:
    return require("sklearn.metrics", extra="tuning", purpose="Measuring mAP and F1")


def rare_labels(counts: np.ndarray) -> np.ndarray:
    """The least frequent quarter of the labels that occur, as a mask."""
    present = np.flatnonzero(counts)
    rarest = present[np.argsort(counts[present], kind="stable")[: math.ceil(len(present) / 4)]]
    return np.isin(np.arange(len(counts)), rarest)


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    if not np.isfinite(logits).all():
        return math.nan
    return float((np.logaddexp(0, logits, dtype=np.float64) - labels * logits).mean())


def measure(
    logits: np.ndarray, labels: np.ndarray, rare: np.ndarray, thresholds: np.ndarray | None = None
) -> tuple[dict[str, float], np.ndarray | None]:
    """The metrics, and the thresholds on the logits: those given, or else the ones with the best F1 on these rows.

    At a probability of one half a rare label's F1 is nearly always 0, which would tell the agents nothing. Labels with
    no positive row are left out of the means.
    """
    if not np.isfinite(logits).all():
        return dict.fromkeys(_NAMES, math.nan), thresholds
    scikit, labels = scikit_metrics(), labels.astype(np.int8)
    present = labels.sum(0) > 0
    precisions, best = np.zeros(len(present)), np.zeros(len(present))
    for label in np.flatnonzero(present):
        # One curve gives both, in half the time of a call to `average_precision_score` beside it.
        precision, recall, cuts = scikit.precision_recall_curve(labels[:, label], logits[:, label])
        precisions[label] = -np.diff(recall) @ precision[:-1]
        best[label] = cuts[np.argmax((precision * recall / np.maximum(precision + recall, 1e-12))[:-1])]
    thresholds = best if thresholds is None else thresholds
    predicted = (logits >= thresholds).astype(np.int8)
    f1 = scikit.f1_score(labels, predicted, average=None, zero_division=0)
    micro_f1 = float(scikit.f1_score(labels, predicted, average="micro", zero_division=0))
    metrics = {
        "map": _mean(precisions[present]),
        "rare_map": _mean(precisions[present & rare]),
        "micro_f1": micro_f1,
        "macro_f1": _mean(f1[present]),
        "rare_f1": _mean(f1[present & rare]),
    }
    return metrics, thresholds


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else math.nan


# Checking and counting the labels, before any training.


def count_labels(rows: Any, name: str, width: int | None = None) -> np.ndarray:
    """How many rows have each label. `width` is the number of labels, if known."""
    if isinstance(rows, Mapping) or not isinstance(rows, Sized) or isinstance(rows, torch.utils.data.IterableDataset):
        raise ValueError(f"`{name}` must be one data set with a length, not a {type(rows).__name__}. Pass such rows.")
    if len(rows) == 0:
        raise ValueError(f"`{name}` has no rows. Add some.")
    counts: Any = 0
    for index, labels in enumerate(_labels_of(rows, name)):
        flags = np.asarray(labels)
        width = width or flags.size
        if width < 2 or flags.shape != (width,) or not ((flags == 0) | (flags == 1)).all():
            raise ValueError(
                f"Row {index} of `{name}` has the labels {labels!r:.80}. Give each row a list with a 0 or 1 for each "
                f"of the {width if width > 1 else 'two or more'} labels."
            )
        counts = counts + flags.astype(np.int64)
    return counts


def check_validation(training: np.ndarray, validation: np.ndarray) -> None:
    """From the label counts of both sets: the rare labels must be measurable."""
    rare = rare_labels(training)
    if not rare.any():
        raise ValueError("No row of `train_dataset` has any label. Check its `labels`.")
    if not validation[rare].any():
        raise ValueError(
            f"No row of `eval_dataset` has one of the rare labels {np.flatnonzero(rare).tolist()}, so their F1 cannot "
            "be measured. Move more rows there."
        )
    if absent := np.flatnonzero(validation == 0).tolist():
        logger.warning("No row of `eval_dataset` has the labels %.200s, so the metrics leave them out.", absent)


def _labels_of(rows: Any, name: str) -> Iterator[Any]:
    first = rows[0]
    if not isinstance(first, Mapping) or "labels" not in first:
        found = list(first) if isinstance(first, Mapping) else type(first).__name__
        raise ValueError(f"The rows of `{name}` must be mappings with a `labels` entry, but the first is {found}.")
    if isinstance(rows, Dataset) and "labels" in rows.column_names:
        stored = rows.with_format(None).select_columns("labels")
        if np.array_equal(stored[0]["labels"], first["labels"]):  # no transform makes them, so decode no image
            return (labels for batch in stored.iter(4096) for labels in batch["labels"])
    return (rows[index]["labels"] for index in tqdm(range(len(rows)), "Counting labels", delay=2, leave=False))


class FeatureNetworkConfig(PreTrainedConfig):
    model_type = "hf_optim_feature_network"

    def __init__(
        self,
        feature_columns: list[str] | None = None,
        num_features: int = 1,
        hidden_size: int = 256,
        dropout: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self.feature_columns, self.num_features = feature_columns, num_features
        self.hidden_size, self.dropout = hidden_size, dropout
        super().__init__(**kwargs)


class FeatureNetwork(PreTrainedModel):
    """One hidden layer on standardised features: small enough for its card to spell out in plain torch."""

    config_class = FeatureNetworkConfig
    main_input_name = "features"

    def __init__(self, config: FeatureNetworkConfig) -> None:
        super().__init__(config)
        self.register_buffer("mean", torch.zeros(config.num_features))
        self.register_buffer("scale", torch.ones(config.num_features))
        self.hidden = nn.Linear(config.num_features, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Keep torch's default initialisation."""

    def standardise_like(self, features: Tensor) -> None:
        spread = features.std(0, correction=0)
        self.mean.copy_(features.mean(0))
        self.scale.copy_(spread.where(spread > 0, 1.0))

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.hidden((features - self.mean) / self.scale).relu()))
