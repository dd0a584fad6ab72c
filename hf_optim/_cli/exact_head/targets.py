"""Texts, and classes or numbers to predict, from the columns of a user's table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from datasets import ClassLabel, Dataset

from hf_optim._cli.common.columns import bad_cell, cells_of

# More whole numbers than this are as likely to be a quantity as classes.
_MAX_GUESSED_CLASSES = 20


class Targets(NamedTuple):
    """`names` are of the classes, or of the columns in a regression. `values` holds each split's labels."""

    is_regression: bool
    names: list[str]
    values: dict[str, list[Any]]


def read_texts(rows: Dataset, column: str, split: str) -> list[str]:
    texts = cells_of(rows, column, split)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise bad_cell(split, row, text, column, "Give a text, or name another column in `text_columns`.")
    return texts


def read_targets(splits: Mapping[str, Dataset], columns: list[str], task: str | None) -> Targets:
    """Without a `task`, several columns or any fraction mean a regression, and words or a few whole numbers classes."""
    cells = {split: [_labels(rows, column, split) for column in columns] for split, rows in splits.items()}
    if (task or _guess_task(cells["train"], splits["train"].features[columns[0]])) == "regression":
        return Targets(True, columns, {split: _numbers(table, columns, split) for split, table in cells.items()})
    if len(columns) > 1:
        raise ValueError(f"Classes come from one column, but `label_columns` names {columns}. Keep one.")
    named = {split: _names(table[0], splits[split].features[columns[0]]) for split, table in cells.items()}
    names = _in_order(set(named["train"]), splits["train"].features[columns[0]])
    if len(names) < 2:
        raise ValueError(f"All training rows have the label {names[0]!r:.80}. Add rows of another class.")
    if task is None and len(names) == len(named["train"]) > _MAX_GUESSED_CLASSES:
        raise ValueError(
            f"Each of the {len(names)} training rows has its own label in {columns[0]!r}, like a name or a text. "
            "Name another column in `label_columns`, or set `task` to classification."
        )
    places = {name: place for place, name in enumerate(names)}
    for split, labels in named.items():
        for row, label in enumerate(labels):
            if label not in places:
                raise bad_cell(split, row, label, columns[0], "No training row has that label: add one, or remove it.")
    return Targets(False, names, {split: [places[label] for label in labels] for split, labels in named.items()})


def _guess_task(table: list[list[Any]], feature: Any) -> str:
    if len(table) > 1:
        return "regression"
    values = [_number(cell) for cell in table[0]]
    numbers = {value for value in values if value is not None}
    if isinstance(feature, ClassLabel) or 2 * values.count(None) > len(values):
        return "classification"
    if not all(value.is_integer() for value in numbers):
        return "regression"
    if len(numbers) > _MAX_GUESSED_CLASSES:
        raise ValueError(f"The labels are {len(numbers)} whole numbers. Set `task` to classification or regression.")
    return "classification"


def _labels(rows: Dataset, column: str, split: str) -> list[Any]:
    cells, is_coded = cells_of(rows, column, split), isinstance(rows.features[column], ClassLabel)
    for row, cell in enumerate(cells):
        is_missing = cell is None or cell != cell or not str(cell).strip() or (is_coded and cell == -1)
        if is_missing or not isinstance(cell, str | int | float):
            remedy = "Give one label or number. If the split has no labels, name another in `dataset_test_split`."
            raise bad_cell(split, row, cell, column, remedy)
    return cells


def _names(cells: list[Any], feature: Any) -> list[str]:
    if isinstance(feature, ClassLabel):
        return [feature.names[cell] for cell in cells]
    return [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in cells]


def _in_order(names: set[str], feature: Any) -> list[str]:
    if isinstance(feature, ClassLabel):
        return [name for name in feature.names if name in names]
    return sorted(names, key=lambda name: (_number(name) is None, _number(name) or 0, name))


def _numbers(table: list[list[Any]], columns: list[str], split: str) -> list[list[float | None]]:
    rows = [[_number(cell) for cell in cells] for cells in zip(*table, strict=True)]
    for row, values in enumerate(rows):
        if None in values:
            place = values.index(None)
            remedy = "Give a finite number, or set `task` to classification."
            raise bad_cell(split, row, table[place][row], columns[place], remedy)
    return rows


def _number(cell: Any) -> float | None:
    try:
        return value if math.isfinite(value := float(cell)) else None
    except ValueError:
        return None
