"""A table's columns: chosen by patterns, and read with errors that name the cell."""

from fnmatch import fnmatchcase
from typing import Any

from datasets import Dataset


def matching(patterns: list[str], columns: list[str], flag: str) -> list[str]:
    """The columns that the patterns name, such as `Class*`."""
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        named = [pattern] if pattern in columns else [name for name in columns if fnmatchcase(name, pattern)]
        if not named:
            raise ValueError(f"`{flag}` has {pattern!r}, but the columns are {columns!r:.500}. Name some of those.")
        found += named
    return list(dict.fromkeys(found))


def cells_of(rows: Dataset, column: str, split: str) -> list[Any]:
    if column not in rows.column_names:
        raise ValueError(f"The {split} rows lack the column {column!r}. Give every split the same columns.")
    return rows.select_columns(column).with_format(None)[:][column]


def bad_cell(split: str, row: int, cell: Any, column: str, remedy: str) -> ValueError:
    return ValueError(f"Row {row} of the {split} rows has {cell!r:.80} in {column!r}. {remedy}")
