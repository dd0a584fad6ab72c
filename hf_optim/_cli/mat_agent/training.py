"""From the flags to the trainer's arguments, and from its log to a summary."""

from typing import Any

import datasets
import torch
from datasets import Dataset
from trl import ModelConfig

from hf_optim._cli.common.columns import matching
from hf_optim._cli.mat_agent.arguments import MultiLabelArguments, NetworkArguments, refuse_idle
from hf_optim._cli.mat_agent.columns import numbers, read_labels
from hf_optim._cli.mat_agent.images import for_images
from hf_optim._cli.mat_agent.rows import split_off, stored_splits
from hf_optim._cli.mat_agent.tables import for_table
from hf_optim._extras import require
from hf_optim.reporting._plot import History
from hf_optim.trainers._mat_agent.augmentations import build_augmentations
from hf_optim.trainers._mat_agent.config import MATAgentConfig
from hf_optim.trainers._mat_agent.metrics import scikit_metrics

_SPLITS = ("train", "eval", "test")


def trainer_arguments(
    recipe: MultiLabelArguments, args: MATAgentConfig, model: ModelConfig, network: NetworkArguments
) -> dict[str, Any]:
    """A vision model and images if a model is named, and otherwise a new network and a table."""
    has_model = model.model_name_or_path is not None
    refuse_idle(recipe, args, model, network)
    # A missing extra is found before anything is downloaded.
    scikit_metrics()
    if has_model:
        require("PIL", extra="vision", purpose="Reading images")
    build_augmentations(args.augmentations, "images" if has_model else "features")
    splits = {name: rows for name, rows in zip(_SPLITS, stored_splits(recipe), strict=True) if rows is not None}
    label_columns = matching(recipe.label_columns, splits["train"].column_names, "label_columns")
    names, labels = read_labels(splits, label_columns)
    head = {"id2label": dict(enumerate(names)), "label2id": {name: place for place, name in enumerate(names)}}
    if has_model:
        rows, arguments = for_images(recipe, args, model, splits, head)
    else:
        rows, arguments = for_table(recipe, network, args, splits, label_columns, head)
    for split, inputs in rows.items():
        flags = Dataset.from_dict({"labels": labels[split]})
        rows[split] = datasets.concatenate_datasets([inputs, flags], axis=1)
    # Only now, so that the errors above count rows as the user's files do.
    if recipe.test_split_size:
        rows["train"], rows["test"] = split_off(rows["train"], "test_split_size", recipe.test_split_size, args.seed)
    if "eval" not in rows:
        size = recipe.validation_split_size
        rows["train"], rows["eval"] = split_off(rows["train"], "validation_split_size", size, args.seed)
    if not has_model:
        arguments["model"].standardise_like(torch.from_numpy(numbers(rows["train"], ["features"], "train")))
    return arguments | {f"{split}_dataset": part for split, part in rows.items()}


def summary(history: History) -> str:
    """Of the last evaluation on the validation rows, and on the test rows if any."""
    latest = {name: value for entry in history for name, value in entry.items()}
    return "\n".join(
        f"{rows}: mAP {latest[f'{prefix}_map']:.1%}, F1 of the rare labels {latest[f'{prefix}_rare_f1']:.1%}"
        for prefix, rows in (("eval", "Validation rows, which the agents saw"), ("test", "Test rows"))
        if f"{prefix}_map" in latest
    )
