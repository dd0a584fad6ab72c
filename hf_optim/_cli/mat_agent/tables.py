"""A table's features, and a new network for them."""

from typing import Any

import datasets
import numpy as np
import torch
from datasets import Dataset
from transformers import set_seed

from hf_optim._cli.common.columns import matching
from hf_optim._cli.mat_agent.arguments import MultiLabelArguments, NetworkArguments
from hf_optim._cli.mat_agent.columns import numbers
from hf_optim._logging import get_logger
from hf_optim._options import COUNT, DECAY_RATE
from hf_optim.trainers._mat_agent.feature_network import FeatureNetwork, FeatureNetworkConfig

logger = get_logger(__name__)


def for_table(
    recipe: MultiLabelArguments,
    network: NetworkArguments,
    seed: int,
    splits: dict[str, Dataset],
    label_columns: list[str],
    head: dict[str, Any],
) -> tuple[dict[str, Dataset], dict[str, Any]]:
    COUNT.check("hidden_size", network.hidden_size)
    DECAY_RATE.check("hidden_dropout", network.hidden_dropout)
    others = [name for name in splits["train"].column_names if name not in label_columns]
    columns = matching(recipe.feature_columns or ["*"], others, "feature_columns")
    if any(isinstance(splits["train"].features[name], datasets.Image) for name in columns):
        raise ValueError("The rows hold images. Name a vision model in `model_name_or_path`.")
    features = {split: numbers(rows, columns, split) for split, rows in splits.items()}
    if not recipe.feature_columns and len(columns) > 1:  # a row number or a forgotten label may be among them
        shown = columns if len(columns) <= 12 else [*columns[:6], "...", *columns[-6:]]
        logger.warning(
            "All %d other columns are features: %s. `feature_columns` chooses.", len(columns), ", ".join(shown)
        )
    set_seed(seed)
    sizes = {"num_features": features["train"].shape[1], "hidden_size": network.hidden_size}
    model = FeatureNetwork(FeatureNetworkConfig(columns, **sizes, dropout=network.hidden_dropout, **head))
    rows = {split: Dataset.from_dict({"features": values}) for split, values in features.items()}
    return rows, {"model": model, "data_collator": _stack}


def _stack(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: torch.from_numpy(np.array([row[name] for row in rows], np.float32)) for name in rows[0]}
