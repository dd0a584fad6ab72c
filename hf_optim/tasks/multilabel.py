"""Multi-label classification of a table or of images, with MAT-Agent."""

import copy
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
import xxhash
from datasets import ClassLabel, Dataset
from transformers import AutoImageProcessor, set_seed
from trl import ModelConfig, get_peft_config, get_quantization_config

from hf_optim.data.errors import MissingSplitError
from hf_optim.data.holdout import input_keys, split_indices
from hf_optim.reporting.plot import History
from hf_optim.scripts.arguments import RecipeArguments
from hf_optim.scripts.splits import Transform, bad_cell, cells_of, load_splits, matching
from hf_optim.trainers.arguments import as_mapping
from hf_optim.trainers.mat_agent.choices import build_augmentations
from hf_optim.trainers.mat_agent.config import MATAgentConfig
from hf_optim.trainers.mat_agent.models import FeatureNetwork, FeatureNetworkConfig
from hf_optim.utils.imports import require
from hf_optim.utils.options import COUNT, DECAY_RATE, option

_GENERATED = "generated:tags"
_WORDS = {"true": 1, "false": 0}


@dataclass
class MultiLabelArguments(RecipeArguments):
    """`RecipeArguments` with the columns that hold the labels, and the features or the images."""

    _needs_model = False
    _fits_on_validation = True

    label_columns: list[str] = field(
        default_factory=lambda: ["labels"],
        metadata={"help": "A column of 0s and 1s for each label, such as 'Class*'; or one column of lists."},
    )
    feature_columns: list[str] | None = field(
        default=None,
        metadata={"help": "Columns of numbers, or of lists of numbers. By default `features`, or one numbered series."},
    )
    image_column: str | None = option(
        None, "For a vision model: images, or their paths from the table's folder. By default `image`."
    )
    validation_split_size: float = option(
        0.2, "Training rows to hold out for the agents, if no split is named `validation`."
    )


@dataclass
class NetworkArguments:
    """The network that is built for a table."""

    hidden_size: int = option(256, "The width of the network for a table.")
    hidden_dropout: float = option(0.5, "Its dropout.")


class MultiLabelData(NamedTuple):
    """Splits whose rows hold `labels` as 0s and 1s, and an `image` or `features`.

    Attributes:
        train: The training rows.
        validation: The rows by which the agents are rewarded.
        test: The rows that only judge the result, or None.
        label_names: In the order of `labels`.
        feature_columns: The table's columns that `features` joins. Empty for images.
    """

    train: Dataset
    validation: Dataset
    test: Dataset | None
    label_names: list[str]
    feature_columns: list[str]


def load_multilabel_data(
    script_args: MultiLabelArguments, training_args: MATAgentConfig, *, images: bool, transform: Transform | None = None
) -> MultiLabelData:
    """Read, check and split the rows of a table or, with `images`, of pictures. `transform` is as in `load_splits`."""
    script_args.refuse_streaming("The labels are counted first")
    if script_args.feature_columns if images else script_args.image_column:
        raise _wrong_input("feature_columns" if images else "image_column", images)
    # A missing extra is found before anything is downloaded.
    if images:
        require("PIL", extra="vision", purpose="Reading images")
    build_augmentations(training_args.augmentations, "images" if images else "features")

    splits = _stored_splits(script_args, transform)
    label_columns = matching(script_args.label_columns, splits["train"].column_names, "label_columns")
    names, labels = read_labels(splits, label_columns)
    columns = [] if images else _feature_columns(script_args, training_args, splits["train"], label_columns)
    for split, rows in splits.items():
        if images:
            inputs = _images(script_args, rows, split)
        else:
            inputs = Dataset.from_dict({"features": _side_by_side(rows, columns, split)})
        splits[split] = datasets.concatenate_datasets([inputs, Dataset.from_dict({"labels": labels[split]})], axis=1)

    # Only now, so that the errors above count rows as the user's files do.
    train, validation, test, seed = splits["train"], splits.get("eval"), splits.get("test"), training_args.seed
    if script_args.test_split_size:
        train, test = _split_off(train, "test_split_size", script_args.test_split_size, seed)
    if validation is None:
        train, validation = _split_off(train, "validation_split_size", script_args.validation_split_size, seed)
    return MultiLabelData(train, validation, test, names, columns)


def make_multilabel_model(
    data: MultiLabelData, training_args: MATAgentConfig, model_args: ModelConfig, network_args: NetworkArguments
) -> dict[str, Any]:
    """`MATAgentTrainer`'s `model`, `data_collator` and what goes with them, by their names.

    For images that is the vision model of `model_args`, and for a table a new network.
    """
    images = not data.feature_columns
    unused = network_args if images else model_args
    for name, default in vars(type(unused)()).items():
        if getattr(unused, name) != default:
            raise _wrong_input(name, images)
    names = data.label_names
    head = {"id2label": dict(enumerate(names)), "label2id": {name: place for place, name in enumerate(names)}}
    if images:
        return _vision_model(training_args, model_args, head)
    if training_args.model_init_kwargs:
        raise _wrong_input("model_init_kwargs", images)
    return {"model": _table_network(data, network_args, head, training_args.seed), "data_collator": _stack}


def describe_multilabel(history: History) -> str:
    """For `print_summary`: the last evaluation on the validation rows, and on the test rows if any."""
    latest = {name: value for entry in history for name, value in entry.items()}
    return "\n".join(
        f"{rows}: mAP {latest[f'{prefix}_map']:.1%}, F1 of the rare labels {latest[f'{prefix}_rare_f1']:.1%}"
        for prefix, rows in (("eval", "Validation rows, which the agents saw"), ("test", "Test rows"))
        if f"{prefix}_map" in latest
    )


def _wrong_input(option: str, images: bool) -> ValueError:
    use = "a table, which takes no" if images else "images, which need a"
    return ValueError(f"`{option}` is for {use} `model_name_or_path`. Correct one of the two.")


# Features and labels from the columns of a table.


def _side_by_side(rows: Dataset, columns: list[str], split: str) -> np.ndarray:
    """The columns side by side. A column of lists gives several."""
    return np.hstack([_numbers(cells_of(rows, name, split), name, split) for name in columns])


def read_labels(splits: Mapping[str, Dataset], columns: list[str]) -> tuple[list[str], dict[str, np.ndarray]]:
    """The labels' names and each split's 0s and 1s: from a column for each label, or from one column of lists."""
    if len(columns) == 1:
        return _from_lists(splits, columns[0])
    flags = {split: _side_by_side(rows, columns, split) for split, rows in splits.items()}
    for split, table in flags.items():
        if table.shape[1] != len(columns):
            raise ValueError(f"One of the label columns {columns} holds lists. Name it alone in `label_columns`.")
        if len(bad := np.argwhere((table != 0) & (table != 1))):
            row, column = bad[0]
            raise ValueError(
                f"Row {row} of the {split} rows has {table[row, column]:g} in {columns[column]!r}. Use 0 or 1."
            )
    return columns, flags


def _from_lists(splits: Mapping[str, Dataset], column: str) -> tuple[list[str], dict[str, np.ndarray]]:
    cells = {split: cells_of(rows, column, split) for split, rows in splits.items()}
    kind = getattr(next(iter(splits.values())).features[column], "feature", None)
    for split, lists in cells.items():
        for row, cell in enumerate(lists):
            if not isinstance(cell, list) or None in cell or (isinstance(kind, ClassLabel) and -1 in cell):
                remedy = "Give a list of the row's labels, or name a column of 0s and 1s for each in `label_columns`."
                raise bad_cell(split, row, cell, column, remedy)
    lists = [cell for split in cells.values() for cell in split]
    values = sorted({value for cell in lists for value in cell}, key=lambda value: (isinstance(value, str), value))
    if isinstance(kind, ClassLabel):
        values, names = list(range(kind.num_classes)), kind.names
    elif set(values) <= {0, 1} and len(set(map(len, lists))) == 1:
        return [f"label_{i}" for i in range(len(lists[0]))], {s: np.array(c, np.float32) for s, c in cells.items()}
    else:
        names = list(map(str, values))
    return names, {split: _flags(lists, values) for split, lists in cells.items()}


def _flags(lists: list[list[Any]], values: Iterable[Any]) -> np.ndarray:
    places = {value: place for place, value in enumerate(values)}
    flags = np.zeros((len(lists), len(places)), np.float32)
    for row, cell in enumerate(lists):
        flags[row, [places[value] for value in cell]] = 1
    return flags


def _numbers(cells: list[Any], column: str, split: str) -> np.ndarray:
    if (whole := _finite(cells)) is not None:
        return whole.reshape(len(cells), -1)
    parsed = [_finite(_WORDS.get(cell.strip().lower(), cell) if isinstance(cell, str) else cell) for cell in cells]
    for row, value in enumerate(parsed):
        if value is None or value.shape != np.shape(parsed[0]):  # type: ignore[arg-type]
            remedy = (
                "Give a finite number, or as many as the other rows; or leave the column out, by `feature_columns` and "
                "`label_columns`."
            )
            raise bad_cell(split, row, cells[row], column, remedy)
    return np.array(parsed).reshape(len(cells), -1)


def _finite(cells: Any) -> np.ndarray | None:
    try:
        values = np.array(cells, np.float32)
    except (ValueError, TypeError):
        return None
    return values if np.isfinite(values).all() else None


# Images, and what a vision model needs to read them.


def _vision_model(args: MATAgentConfig, model: ModelConfig, head: dict[str, Any]) -> dict[str, Any]:
    given = args.model_init_kwargs = head | as_mapping("model_init_kwargs", args.model_init_kwargs)
    access = {key: given[key] for key in ("revision", "token", "cache_dir", "subfolder") if key in given}
    processor = AutoImageProcessor.from_pretrained(
        model.model_name_or_path, trust_remote_code=args.trust_remote_code, **access
    )
    if (adapter := get_peft_config(model)) is not None and adapter.task_type == "CAUSAL_LM":  # TRL's default
        adapter.task_type = None
    return {
        "model": model.model_name_or_path,
        "data_collator": partial(_process, processor),
        "processing_class": processor,
        "peft_config": adapter,
        "quantization_config": get_quantization_config(model),
    }


def _images(script_args: MultiLabelArguments, rows: Dataset, split: str) -> Dataset:
    """The column `image` alone. A path is taken from the folder of the table."""
    column = matching([script_args.image_column or "image"], rows.column_names, "image_column")[0]
    rows, source = rows.select_columns(column), Path(script_args.dataset_name or ".")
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


# The splits as they are stored, and the demo's.


def _stored_splits(script_args: MultiLabelArguments, transform: Transform | None) -> dict[str, Dataset]:
    """The split "train", and "eval" and "test" where the data has them."""
    name, train_split, test_split = (
        script_args.dataset_name,
        script_args.dataset_train_split,
        script_args.dataset_test_split,
    )
    if script_args.test_split_size and script_args.eval_dataset_name:
        raise ValueError("Both `test_split_size` and `eval_dataset_name` are set. Remove one of them.")
    validation = None
    if name == _GENERATED:
        train, test = demo_tags(1200, seed=1), demo_tags(600, seed=2)
    elif name and _is_image_folder(Path(name)):
        for flag in ("eval_dataset_name", "dataset_columns", "datasets"):
            if getattr(script_args, flag):
                raise ValueError(f"`{flag}` does not work with a folder of images. Remove it.")
        found = datasets.load_dataset("imagefolder", data_dir=name)
        if missing := {train_split, test_split} - {"test", *found}:
            raise ValueError(f"{name} has no split {min(missing)!r}. Choose from {list(found)}.")
        train, validation, test = found[train_split], found.get("validation"), found.get(test_split)
    else:
        whole: Any = copy.copy(script_args)
        whole.test_split_size = None  # rows are held out later, by their features
        train, test = load_splits(whole, 0, transform=transform, feedback=False)
        with suppress(MissingSplitError):
            asked = replace(whole, dataset_test_split="validation", eval_dataset_name=None)
            _, validation = load_splits(asked, 0, transform=transform, feedback=False)
        transform = None  # it has been applied
    splits = {"train": train, "eval": None if "validation" in (train_split, test_split) else validation, "test": test}
    return {split: transform(rows) if transform else rows for split, rows in splits.items() if rows is not None}


def _is_image_folder(path: Path) -> bool:
    names = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
    return path.is_dir() and any(file.name in names for file in (*path.glob("metadata.*"), *path.glob("*/metadata.*")))


def _split_off(rows: Dataset, flag: str, size: float, seed: int) -> tuple[Dataset, Dataset]:
    """Rows with the same features, or the same picture, stay on one side."""
    inputs = rows.remove_columns("labels")
    if "image" in inputs.column_names:
        stored = inputs.cast_column("image", datasets.Image(decode=False))["image"]
        keys = [xxhash.xxh3_128_hexdigest(image["bytes"] or _read(image["path"])) for image in stored]
    else:
        keys = input_keys(inputs)
    distinct = list(dict.fromkeys(keys))
    order = [distinct[index] for index in np.random.default_rng(seed).permutation(len(distinct))]
    sides = split_indices(keys, order, round(size * len(rows)) if size < 1 else round(size), f"{flag}={size}")
    places = {key: place for place, key in enumerate(order)}
    train, held_out = (rows.select(sorted(side, key=lambda index: places[keys[index]])) for side in sides)
    return train, held_out


def _read(path: str) -> bytes:
    """A file that is not on this machine is known by its address."""
    return Path(path).read_bytes() if Path(path).is_file() else path.encode()


def demo_tags(size: int, seed: int) -> Dataset:
    """Twelve tags, from common to rare, each a noisy function of 24 features."""
    directions = np.random.default_rng(0).normal(size=(2, 24, 12)) / 24**0.5
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(size, 24))
    scores = features @ directions[0] + np.abs(features @ directions[1]) + 0.3 * generator.normal(size=(size, 12))
    tags = [[f"tag_{tag:02}" for tag in np.flatnonzero(row)] for row in scores > np.linspace(1, 3, 12)]
    return Dataset.from_dict({"features": features, "labels": tags})


# A table's features, and a new network for them.


def _table_network(data: MultiLabelData, network: NetworkArguments, head: dict[str, Any], seed: int) -> FeatureNetwork:
    COUNT.check("hidden_size", network.hidden_size)
    DECAY_RATE.check("hidden_dropout", network.hidden_dropout)
    features = _side_by_side(data.train, ["features"], "train")
    set_seed(seed)
    sizes = {"num_features": features.shape[1], "hidden_size": network.hidden_size}
    model = FeatureNetwork(FeatureNetworkConfig(data.feature_columns, **sizes, dropout=network.hidden_dropout, **head))
    model.standardise_like(torch.from_numpy(features))
    return model


def _feature_columns(
    script_args: MultiLabelArguments, args: MATAgentConfig, rows: Dataset, label_columns: list[str]
) -> list[str]:
    others = [name for name in rows.column_names if name not in label_columns]
    named = matching(script_args.feature_columns or ["*"], others, "feature_columns")
    if any(isinstance(rows.features[name], datasets.Image) for name in named):
        raise ValueError("The rows hold images. Name a vision model in `model_name_or_path`.")
    return named if script_args.feature_columns else _default_features(others, args)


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
