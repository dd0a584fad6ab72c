"""The training and held-out rows that a recipe's arguments name."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from datasets import Dataset
from transformers import set_seed
from trl import get_dataset

from hf_optim._cli.arguments import RecipeArguments
from hf_optim.data import load_feedback
from hf_optim.data._demo import GENERATED
from hf_optim.data._errors import MissingSplitError
from hf_optim.data._layouts import standardize


def load_splits(arguments: RecipeArguments, seed: int) -> tuple[Any, Any]:
    """The training rows, and the held-out rows or None."""
    columns = column_mapping(arguments.dataset_columns)
    streaming = arguments.dataset_streaming or arguments.streaming
    load = partial(load_feedback, columns=columns, streaming=streaming, encoding=arguments.dataset_encoding)
    held_out = None
    if arguments.datasets:
        set_seed(seed)  # TRL splits the mixture with the global generator
        mixture = {split: standardize(rows, columns) for split, rows in get_dataset(arguments).items()}
        train, held_out = mixture["train"], mixture.get("test")
    elif arguments.dataset_name in GENERATED:
        train, held_out = map(GENERATED[arguments.dataset_name], ("train", "test"))
    elif arguments.dataset_name:
        split = partial(load, arguments.dataset_name, name=arguments.dataset_config)
        train = split(arguments.dataset_train_split)
        if arguments.test_split_size:
            if not isinstance(train, Dataset):
                raise ValueError("`test_split_size` cannot split a stream. Give `eval_dataset_name` in its place.")
            train, held_out = train.train_test_split(test_size=arguments.test_split_size, seed=seed).values()
        elif not arguments.eval_dataset_name:
            try:
                held_out = split(arguments.dataset_test_split)
            except MissingSplitError:
                if arguments.dataset_test_split != "test":  # only the default split may be absent
                    raise
    else:
        raise ValueError("No data is named. Set `dataset_name` to a file, a folder or a data set on the Hub.")
    if arguments.eval_dataset_name:
        try:
            held_out = load(arguments.eval_dataset_name, arguments.dataset_test_split)
        except MissingSplitError as error:
            if len(error.available) > 1:
                raise
            held_out = load(arguments.eval_dataset_name)
    return train, held_out


def column_mapping(columns: list[str] | Mapping[str, str] | None) -> dict[str, str] | None:
    if columns is None or isinstance(columns, Mapping):
        return dict(columns) if columns else None
    if not all("=" in entry for entry in columns):
        raise ValueError(f"`dataset_columns` takes entries such as `prompt=question`, got {columns}.")
    return dict(entry.split("=", 1) for entry in columns)
