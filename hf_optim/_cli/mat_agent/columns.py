"""Features and labels from the columns of a user's table."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset

from hf_optim._cli.common.columns import bad_cell, cells_of

_WORDS = {"true": 1, "false": 0}


def numbers(rows: Dataset, columns: list[str], split: str) -> np.ndarray:
    """The columns side by side. A column of lists gives several."""
    return np.hstack([_numbers(cells_of(rows, name, split), name, split) for name in columns])


def read_labels(splits: Mapping[str, Dataset], columns: list[str]) -> tuple[list[str], dict[str, np.ndarray]]:
    """The labels' names and each split's 0s and 1s: from a column for each label, or from one column of lists."""
    if len(columns) == 1:
        return _from_lists(splits, columns[0])
    flags = {split: numbers(rows, columns, split) for split, rows in splits.items()}
    for split, table in flags.items():
        if table.shape[1] != len(columns):
            raise ValueError(f"One of the label columns {columns} holds lists. Name it alone in `label_columns`.")
        for row, column in np.argwhere((table != 0) & (table != 1)):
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
