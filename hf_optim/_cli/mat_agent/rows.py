"""The splits as they are stored, and the demo's."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import xxhash
from datasets import Dataset

from hf_optim._cli.common.splits import load_splits
from hf_optim.data._errors import MissingSplitError
from hf_optim.data.holdout import input_keys, split_indices

GENERATED = "generated:tags"


def stored_splits(recipe: Any) -> tuple[Dataset, Dataset | None, Dataset | None]:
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


def split_off(rows: Dataset, flag: str, size: float, seed: int) -> tuple[Dataset, Dataset]:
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
