"""Rows as they are, for the recipes that learn from text and not from feedback."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from datasets import Dataset, IterableDataset

from hf_optim.data._columns import SET_ASIDE, ColumnNames, Columns, spelled_in
from hf_optim.data._decoding import open_text
from hf_optim.data._errors import MissingColumnError, Place, Row, RowError, error_at
from hf_optim.data._load import encodings_of, locate, records_of
from hf_optim.data._splits import FORMATS, file_format
from hf_optim.data._store import store_rows

_FORMATS = {**FORMATS, ".txt": "text"}
# Like the columns of feedback, these mark a table's header, and their case does not matter.
_OWN_COLUMNS = {name: name for name in ("text", "problem", "level", "difficulty")}
# A file without blank lines would otherwise be one row, which no tokenizer handles in little memory.
_PARAGRAPH_CHARACTERS = 1 << 16


def load_rows(
    source: str,
    *,
    split: str | None = None,
    columns: Columns | None = None,
    name: str | None = None,
    streaming: bool = False,
    encoding: str | None = None,
) -> Dataset | IterableDataset:
    """Like `load_feedback`, with no layout imposed. A .txt file gives a `text` row for each paragraph."""
    found = locate(source, split, name, streaming, encoding, _FORMATS)
    rows = _from_files(found, source, encoding) if isinstance(found, list) else found
    rows = renamed(rows, columns, source)
    return rows.to_iterable_dataset() if streaming and isinstance(rows, Dataset) else rows


def column_names(rows: Dataset | IterableDataset) -> list[str]:
    """A stream may not know them before it is read."""
    return rows.column_names or list(next(iter(rows)))


def renamed(rows: Dataset | IterableDataset, columns: Columns | None, source: str) -> Dataset | IterableDataset:
    """The rows under our names. A column that this displaces, or that is mapped to None, is set aside."""
    names, columns = column_names(rows), columns or {}
    if missing := [theirs or ours for ours, theirs in columns.items() if not spelled_in(theirs or ours, names)]:
        raise MissingColumnError(source, missing, names)
    mapping = {
        spelled_in(theirs or ours, names): ours if theirs else SET_ASIDE + ours for ours, theirs in columns.items()
    }
    mapping |= {ours: SET_ASIDE + ours for ours in columns if ours in names and ours not in mapping}
    mapping = {old: new for old, new in mapping.items() if old != new}
    return rows.rename_columns(mapping) if mapping else rows


def _from_files(files: list[Path], source: str, encoding: str | None) -> Dataset:
    encodings, names = encodings_of(files, source, encoding), ColumnNames(_OWN_COLUMNS)
    is_text = file_format(files[0], _FORMATS) == "text"
    records = partial(_paragraphs, encodings) if is_text else partial(records_of, encodings, names)

    def rows() -> Iterator[Row]:
        for place, row in records():
            try:
                yield names.rename(row)
            except RowError as error:
                raise error_at(place, error) from None

    if next(rows(), None) is None:
        raise ValueError(f"{source} has no rows. Add some, or check the split.")
    return store_rows(rows)


def _paragraphs(encodings: dict[Path, str]) -> Iterator[tuple[Place, Row]]:
    for path, encoding in encodings.items():
        with open_text(path, encoding) as file:
            paragraph, number = "", 0
            for number, line in enumerate(file, 1):
                if line.strip():
                    paragraph += line.rstrip("\r\n") + "\n"
                if paragraph and (not line.strip() or len(paragraph) > _PARAGRAPH_CHARACTERS):
                    yield (f"{path}, line", number), {"text": paragraph[:-1]}
                    paragraph = ""
            if paragraph:
                yield (f"{path}, line", number), {"text": paragraph[:-1]}
