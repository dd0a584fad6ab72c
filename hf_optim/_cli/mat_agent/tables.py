"""A table's features, and a new network for them."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from datasets import Dataset
from transformers import set_seed

from hf_optim._cli.common.columns import matching
from hf_optim._cli.mat_agent.arguments import MultiLabelArguments, NetworkArguments
from hf_optim._cli.mat_agent.columns import numbers
from hf_optim._options import COUNT, DECAY_RATE
from hf_optim.trainers._mat_agent.config import MATAgentConfig
from hf_optim.trainers._mat_agent.feature_network import FeatureNetwork, FeatureNetworkConfig


def for_table(
    recipe: MultiLabelArguments,
    network: NetworkArguments,
    args: MATAgentConfig,
    splits: dict[str, Dataset],
    label_columns: list[str],
    head: dict[str, Any],
) -> tuple[dict[str, Dataset], dict[str, Any]]:
    COUNT.check("hidden_size", network.hidden_size)
    DECAY_RATE.check("hidden_dropout", network.hidden_dropout)
    others = [name for name in splits["train"].column_names if name not in label_columns]
    named = matching(recipe.feature_columns or ["*"], others, "feature_columns")
    if any(isinstance(splits["train"].features[name], datasets.Image) for name in named):
        raise ValueError("The rows hold images. Name a vision model in `model_name_or_path`.")
    columns = named if recipe.feature_columns else _default_features(others, args)
    features = {split: numbers(rows, columns, split) for split, rows in splits.items()}
    set_seed(args.seed)
    sizes = {"num_features": features["train"].shape[1], "hidden_size": network.hidden_size}
    model = FeatureNetwork(FeatureNetworkConfig(columns, **sizes, dropout=network.hidden_dropout, **head))
    rows = {split: Dataset.from_dict({"features": values}) for split, values in features.items()}
    return rows, {"model": model, "data_collator": _stack}


def _default_features(others: list[str], args: MATAgentConfig) -> list[str]:
    """Only columns that say what they are. Any other may be a row's id, or give a label away."""
    if (trained := _trained_features(args)) and set(trained) <= set(others):
        return trained
    if "features" in others:
        return ["features"]
    series = {re.sub(r"\d+$", "*", name) for name in others}
    if len(series) == 1 and len(others) > 1:  # such as Att1 to Att103
        return others
    raise ValueError(
        f"Which of the columns {sorted(series)!r:.500} are features? Name them in `feature_columns`, where * stands "
        "for any characters. Leave out ids, and whatever gives a label away."
    )


def _trained_features(args: MATAgentConfig) -> list[str]:
    """Those of the run in `output_dir`, so that the command that began it goes on with them."""
    folder = Path(args.output_dir)
    for file in () if args.overwrite_output_dir else (*folder.glob("checkpoint-*/config.json"), folder / "config.json"):
        with suppress(OSError, ValueError, KeyError):
            return json.loads(file.read_bytes())["feature_columns"]
    return []


def _stack(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: torch.from_numpy(np.array([row[name] for row in rows], np.float32)) for name in rows[0]}
