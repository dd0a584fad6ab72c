"""The MAT-Agent recipe's flags, and the rows and model that they name."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from datasets import Dataset
from transformers import AutoImageProcessor, set_seed
from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim._cli.arguments import RecipeArguments
from hf_optim._cli.multilabel_columns import matching, numbers, read_labels
from hf_optim._cli.splits import load_splits
from hf_optim._extras import require
from hf_optim._logging import get_logger
from hf_optim._options import COUNT, DECAY_RATE
from hf_optim.data._errors import MissingSplitError
from hf_optim.trainers._mat_agent.config import MATAgentConfig
from hf_optim.trainers._mat_agent.feature_network import FeatureNetwork, FeatureNetworkConfig

GENERATED = "generated:tags"
logger = get_logger(__name__)

_SPLITS = ("train", "eval", "test")


@dataclass
class MultiLabelArguments(RecipeArguments):
    label_columns: list[str] = field(
        default_factory=lambda: ["labels"],
        metadata={"help": "A column of 0s and 1s for each label, such as 'Class*'; or one column of lists."},
    )
    feature_columns: list[str] | None = field(
        default=None, metadata={"help": "Columns of numbers, or of lists of numbers. By default all but the labels."}
    )
    image_column: str | None = field(
        default=None, metadata={"help": "For a vision model: images, or their paths. By default `image`."}
    )
    validation_split_size: float = field(
        default=0.2, metadata={"help": "Training rows to hold out for the agents, if no split is named `validation`."}
    )


@dataclass
class NetworkArguments:
    hidden_size: int = field(default=256, metadata={"help": "The width of the network for a table."})
    hidden_dropout: float = field(default=0.5, metadata={"help": "Its dropout."})


def trainer_arguments(
    recipe: MultiLabelArguments, args: MATAgentConfig, model: ModelConfig, network: NetworkArguments
) -> dict[str, Any]:
    """A vision model and images if a model is named, and otherwise a new network and a table."""
    has_model = model.model_name_or_path is not None
    _refuse_idle(recipe, args, model, network)
    splits = {name: rows for name, rows in zip(_SPLITS, _stored_splits(recipe), strict=True) if rows is not None}
    label_columns = matching(recipe.label_columns, splits["train"].column_names, "label_columns")
    names, labels = read_labels(splits, label_columns)
    head = {"id2label": dict(enumerate(names)), "label2id": {name: place for place, name in enumerate(names)}}
    if has_model:
        rows, arguments = _for_images(recipe, args, model, splits, head)
    else:
        rows, arguments = _for_table(recipe, network, args.seed, splits, label_columns, head)
    for split, inputs in rows.items():
        flags = Dataset.from_dict({"labels": labels[split]})
        rows[split] = datasets.concatenate_datasets([inputs, flags], axis=1)
    # Only now, so that the errors above count rows as the user's files do.
    if recipe.test_split_size:
        rows["train"], rows["test"] = _split_off(rows["train"], "test_split_size", recipe.test_split_size, args.seed)
    if "eval" not in rows:
        size = recipe.validation_split_size
        rows["train"], rows["eval"] = _split_off(rows["train"], "validation_split_size", size, args.seed)
    if not has_model:
        arguments["model"].standardise_like(torch.from_numpy(numbers(rows["train"], ["features"], "train")))
    return arguments | {f"{split}_dataset": part for split, part in rows.items()}


def _refuse_idle(
    recipe: MultiLabelArguments, args: MATAgentConfig, model: ModelConfig, network: NetworkArguments
) -> None:
    if recipe.dataset_streaming or recipe.streaming:
        raise ValueError("`dataset_streaming` is not supported: the labels are counted first. Remove it.")
    has_model = model.model_name_or_path is not None
    unused = network if has_model else model
    idle = [name for name, value in vars(type(unused)()).items() if getattr(unused, name) != value]
    if has_model:
        idle += ["feature_columns"] * bool(recipe.feature_columns)
    else:
        idle += ["image_column"] * bool(recipe.image_column) + ["model_init_kwargs"] * bool(args.model_init_kwargs)
    if idle:
        use = "a table, which takes no" if has_model else "images, which need a"
        raise ValueError(f"`{idle[0]}` is for {use} `model_name_or_path`. Correct one of the two.")


def _stored_splits(recipe: Any) -> tuple[Dataset, Dataset | None, Dataset | None]:
    name, test_split = recipe.dataset_name, recipe.dataset_test_split
    if recipe.test_split_size and recipe.eval_dataset_name:
        raise ValueError("Both `test_split_size` and `eval_dataset_name` are set. Remove one of them.")
    if name == GENERATED:
        return demo_tags(1200, seed=1), None, demo_tags(600, seed=2)
    if name and _is_image_folder(Path(name)):
        for flag in (flag for flag in ("eval_dataset_name", "dataset_columns", "datasets") if getattr(recipe, flag)):
            raise ValueError(f"`{flag}` does not work with a folder of images. Remove it.")
        found = datasets.load_dataset("imagefolder", data_dir=name)
        for split in {recipe.dataset_train_split, test_split} - {"test", *found}:
            raise ValueError(f"{name} has no split {split!r}. Choose from {list(found)}.")
        train, validation, test = found[recipe.dataset_train_split], found.get("validation"), found.get(test_split)
    else:
        whole, validation = replace(recipe, test_split_size=None), None
        train, test = load_splits(whole, 0, feedback=False)
        with suppress(MissingSplitError):
            asked = replace(whole, dataset_test_split="validation", eval_dataset_name=None)
            _, validation = load_splits(asked, 0, feedback=False)
    is_taken = "validation" in (recipe.dataset_train_split, test_split)
    return train, None if is_taken else validation, test


def _is_image_folder(path: Path) -> bool:
    names = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
    return path.is_dir() and any(file.name in names for file in (*path.glob("metadata.*"), *path.glob("*/metadata.*")))


def _split_off(rows: Dataset, flag: str, size: float, seed: int) -> tuple[Dataset, Dataset]:
    count = round(size * len(rows) if size < 1 else size)
    if not 0 < count < len(rows):
        raise ValueError(f"`{flag}={size}` leaves one side empty: there are {len(rows)} rows. Change it.")
    order = np.random.default_rng(seed).permutation(len(rows))
    return rows.select(order[count:]), rows.select(order[:count])


def _for_table(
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


def _for_images(
    recipe: MultiLabelArguments,
    args: MATAgentConfig,
    model: ModelConfig,
    splits: dict[str, Dataset],
    head: dict[str, Any],
) -> tuple[dict[str, Dataset], dict[str, Any]]:
    require("PIL", extra="vision", purpose="Reading images")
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


def _stack(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: torch.from_numpy(np.array([row[name] for row in rows], np.float32)) for name in rows[0]}


def _process(processor: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
    is_grey = np.shape(getattr(processor, "image_mean", ())) == (1,)
    images = processor([row["image"].convert("L" if is_grey else "RGB") for row in rows], return_tensors="pt")
    return {**images, "labels": torch.tensor([row["labels"] for row in rows])}


def demo_tags(size: int, seed: int) -> Dataset:
    """Twelve tags, from common to rare, each a noisy function of 24 features."""
    directions = np.random.default_rng(0).normal(size=(2, 24, 12)) / 24**0.5
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(size, 24))
    scores = features @ directions[0] + np.abs(features @ directions[1]) + 0.3 * generator.normal(size=(size, 12))
    tags = [[f"tag_{tag:02}" for tag in np.flatnonzero(row)] for row in scores > np.linspace(1, 3, 12)]
    return Dataset.from_dict({"features": features, "labels": tags})


def summary(history: list[dict[str, Any]]) -> str:
    """Of the last evaluation on the validation rows, and on the test rows if any."""
    latest = {name: value for entry in history for name, value in entry.items()}
    return "\n".join(
        f"{rows}: mAP {latest[f'{prefix}_map']:.1%}, F1 of the rare labels {latest[f'{prefix}_rare_f1']:.1%}"
        for prefix, rows in (("eval", "Validation rows, which the agents saw"), ("test", "Test rows"))
        if f"{prefix}_map" in latest
    )
