"""Images, and what a vision model needs to read them."""

from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from datasets import Dataset
from transformers import AutoImageProcessor
from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim._cli.common.columns import matching
from hf_optim._cli.mat_agent.arguments import MultiLabelArguments
from hf_optim.trainers._mat_agent.config import MATAgentConfig


def for_images(
    recipe: MultiLabelArguments,
    args: MATAgentConfig,
    model: ModelConfig,
    splits: dict[str, Dataset],
    head: dict[str, Any],
) -> tuple[dict[str, Dataset], dict[str, Any]]:
    rows = {}
    for split, stored in splits.items():
        column = matching([recipe.image_column or "image"], stored.column_names, "image_column")[0]
        rows[split] = _as_images(stored.select_columns(column), column, split, Path(recipe.dataset_name or "."))
    options = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    given = args.model_init_kwargs = {**options, **head, **dict(args.model_init_kwargs or {})}  # type: ignore[arg-type]
    access = {key: given[key] for key in ("revision", "token", "cache_dir", "subfolder") if key in given}
    processor = AutoImageProcessor.from_pretrained(
        model.model_name_or_path, trust_remote_code=args.trust_remote_code, **access
    )
    if (adapter := get_peft_config(model)) is not None and adapter.task_type == "CAUSAL_LM":  # TRL's default
        adapter.task_type = None
    return rows, {
        "model": model.model_name_or_path,
        "data_collator": partial(_process, processor),
        "processing_class": processor,
        "peft_config": adapter,
        "quantization_config": get_quantization_config(model),
    }


def _as_images(rows: Dataset, column: str, split: str, source: Path) -> Dataset:
    """A path is taken from the folder of the table."""
    if isinstance(rows.features[column], datasets.Image):
        return rows if column == "image" else rows.rename_column(column, "image")
    paths = [(source if source.is_dir() else source.parent) / str(cell) for cell in rows[column]]
    for row, path in enumerate(paths):
        if not path.is_file():
            raise FileNotFoundError(f"Row {row} of the {split} rows names {path!s:.200}, which is no file. Correct it.")
    return Dataset.from_dict({"image": [str(path.resolve()) for path in paths]}).cast_column("image", datasets.Image())


def _process(processor: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
    is_grey = np.shape(getattr(processor, "image_mean", ())) == (1,)
    images = processor([row["image"].convert("L" if is_grey else "RGB") for row in rows], return_tensors="pt")
    return {**images, "labels": torch.tensor([row["labels"] for row in rows])}
