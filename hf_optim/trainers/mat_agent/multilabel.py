"""Multi-label classification: its metrics, the comparison of two models, and the checks of its labels."""

import math
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from tqdm.auto import tqdm

from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

_NAMES = ("map", "rare_map", "micro_f1", "macro_f1", "rare_f1")
_JACKKNIFE_GROUPS = 20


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
    flags, every_row = labels > 0, np.ones((1, len(labels)), bool)
    positives = flags.sum(0)
    present = positives > 0
    precisions, best = np.zeros(len(present)), np.zeros(len(present))
    for label in np.flatnonzero(present):
        cuts, predicted, hits = _curve(logits[:, label], flags[:, label], every_row)
        precisions[label] = _average_precision(predicted, hits)[0]
        best[label] = cuts[::-1][_f1(hits[0], predicted[0], positives[label])[::-1].argmax()]  # the lowest, if several
    thresholds = best if thresholds is None else thresholds
    is_predicted = logits >= thresholds
    hits, predicted = (is_predicted & flags).sum(0), is_predicted.sum(0)
    f1, micro_f1 = _f1(hits, predicted, positives), float(_f1(hits.sum(), predicted.sum(), positives.sum()))
    metrics = {
        "map": _mean(precisions[present]),
        "rare_map": _mean(precisions[present & rare]),
        "micro_f1": micro_f1,
        "macro_f1": _mean(f1[present]),
        "rare_f1": _mean(f1[present & rare]),
    }
    return metrics, thresholds


def _curve(scores: np.ndarray, flags: np.ndarray, included: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One label's thresholds from high to low, the rows predicted at each, and the positive ones among those.

    `included` is a mask of shape (samples, rows), and both counts have the shape (samples, thresholds).
    """
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # tied rows are predicted together
    return scores[order[ends]], included[:, order].cumsum(1)[:, ends], (included & flags)[:, order].cumsum(1)[:, ends]


def _average_precision(predicted: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """For each sample of a `_curve`. It is 0 where there is no positive row."""
    precision = hits / np.maximum(predicted, 1)
    return (np.diff(hits, prepend=0) * precision).sum(1) / np.maximum(hits[:, -1], 1)


def _f1(hits: np.ndarray, predicted: np.ndarray, positives: np.ndarray) -> np.ndarray:
    return 2 * hits / np.maximum(predicted + positives, 1)


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else math.nan


# Comparing two models on the same rows.


def jackknife_map(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mAP of all rows, and then without each of 20 groups of rows in turn. NaN if a logit is not finite."""
    groups = min(_JACKKNIFE_GROUPS, len(labels))
    if not np.isfinite(logits).all():
        return np.full(groups + 1, math.nan)
    included = np.arange(len(labels)) % groups != np.arange(-1, groups)[:, None]  # (samples, rows)
    sums, present = np.zeros(groups + 1), np.zeros(groups + 1)
    for scores, flags in zip(logits.T, labels.T > 0, strict=True):
        _, predicted, hits = _curve(scores, flags, included)
        sums += _average_precision(predicted, hits)
        present += hits[:, -1] > 0
    return sums / np.maximum(present, 1)


def paired_lead(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """From two results of `jackknife_map`: the first's lead in mAP, and its standard error. NaN counts as 0."""
    leads = np.nan_to_num(first) - np.nan_to_num(second)
    return float(leads[0]), float(leads[1:].std() * math.sqrt(len(leads) - 2))


def has_won(first: np.ndarray, second: np.ndarray, margin: float) -> bool:
    """Whether the first leads by more than `margin` standard errors, or the second alone has diverged."""
    lead, error = paired_lead(first, second)
    return lead > (0 if np.isnan(second[0]) else margin * error)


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
