"""From a path or a Hub name to a data set: of feedback, or of rows as they are."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, IterableDataset

from hf_optim.data.columns import SET_ASIDE, ColumnNames, Columns, follow, spelled_in
from hf_optim.data.errors import MissingColumnError, Place, Row, RowError, error_at
from hf_optim.data.files import FORMATS, choose_split, file_format, split_files
from hf_optim.data.json_rows import read_json
from hf_optim.data.layouts import convert_records, standardize
from hf_optim.data.store import BATCH_ROWS, publish, scratch_folder, store_rows, write_tables
from hf_optim.data.tables import read_csv, read_xlsx
from hf_optim.utils.text import MAX_ROW_CHARACTERS, ROW_TOO_LONG, open_binary, read_lines

_FORMATS = {**FORMATS, ".txt": "text"}
# Like the columns of feedback, these mark a table's header, and their case does not matter.
_OWN_COLUMNS = {name: name for name in ("text", "problem", "level", "difficulty")}
# A file without blank lines would otherwise be one row, which no tokenizer handles in little memory.
_PARAGRAPH_CHARACTERS = 1 << 16


def load_feedback(
    path: str | os.PathLike[str] | Dataset | IterableDataset,
    *,
    split: str | None = None,
    columns: Columns | None = None,
    name: str | None = None,
    streaming: bool = False,
    encoding: str | None = None,
    unlabeled: bool = False,
) -> Dataset | IterableDataset:
    """Load preference feedback in any supported file format and layout.

    Each row of the result has a `prompt` and one of `chosen` + `rejected`, `completion` + `label`, or `completions` +
    `scores`. The texts are all strings or all lists of messages. Other columns are kept.

    Args:
        path: A JSON, JSON Lines, CSV, TSV, Parquet or xlsx file, which may be gzipped; a folder of such
            files with splits in their names; a `save_to_disk` folder; the name of a dataset on the Hub; or a dataset.
        split: The split to load. None means "train", or the only split.
        columns: Our column names mapped to the data's, such as `{"prompt": "question", "chosen": "good"}`. Mapping a
            name to None sets the column of that name aside, as `original_<name>`.
        name: The configuration of a Hub dataset.
        streaming: Return an `IterableDataset`. Flat scores are then grouped only where their rows are consecutive.
        encoding: Python's name for the encoding of a text file that is neither UTF-8 nor has a byte-order mark.
        unlabeled: Read rows of `prompt` and `completions`, which need no feedback.

    Raises:
        FileNotFoundError: There is no such file, folder or Hub dataset.
        ValueError: The split does not exist, or the data is malformed or ambiguous. The message gives the place.
    """
    if isinstance(path, str | os.PathLike):
        source, found = os.fspath(path), locate(path, split, name, streaming)
    elif split or name or encoding:
        raise ValueError("`split`, `name` and `encoding` apply only to a file. Remove them for a loaded dataset.")
    else:
        source, found = "The dataset", path
    if isinstance(found, list):
        # A stream may be read after the working directory has changed.
        files, names = [file.absolute() if streaming else file for file in found], ColumnNames(columns)
        records = partial(records_of, files, names, encoding)
        return convert_records(records, names, source, streaming=streaming, unlabeled=unlabeled)
    rows = found.to_iterable_dataset() if streaming and isinstance(found, Dataset) else found
    return standardize(rows, columns, source=source, unlabeled=unlabeled)


def locate(
    path_or_hub_name: str | os.PathLike[str],
    split: str | None,
    name: str | None,
    streaming: bool,
    formats: Mapping[str, str] = FORMATS,
) -> list[Path] | Dataset | IterableDataset:
    """The split's files, where we read them ourselves, and otherwise its rows."""
    source = os.fspath(path_or_hub_name)
    path = Path(source).expanduser()
    if not source:
        raise ValueError("`path` is empty. Pass a file, a folder or the name of a dataset on the Hub.")
    if not path.exists():
        if not isinstance(path_or_hub_name, str) or _looks_like_a_path(source, formats):
            raise FileNotFoundError(f"{source} does not exist (looked for {path.absolute()}). Check the path.")
        if tables := _tables_on_hub(source, split, name):
            return tables
        read = partial(datasets.load_dataset, source, name=name, streaming=streaming)
    elif name is not None:
        raise ValueError(f"`name` selects a configuration on the Hub, but {source} is local. Pass its subfolder.")
    elif (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        read = partial(datasets.load_from_disk, str(path))
    else:
        files = split_files(path, split, formats) if path.is_dir() else _single_file(path, split, formats)
        return _from_parquet(files) if file_format(files[0]) == "parquet" else files

    splits = found if isinstance(found := read(), dict) else {"train": found}
    rows = splits[choose_split(source, split, [str(key) for key in splits])]
    if isinstance(rows, Dataset):
        _check_sizes(rows.data.table.to_batches(), source)
    return rows


def _looks_like_a_path(source: str, formats: Mapping[str, str]) -> bool:
    has_path_marks = source.startswith((".", "/", "~")) or "\\" in source or source.count("/") > 1
    return "://" not in source and (has_path_marks or file_format(Path(source), formats) is not None)


def _tables_on_hub(source: str, split: str | None, name: str | None) -> list[Path]:
    """The split's files, downloaded, if they are CSV or TSV: `datasets` would guess types, and read "007" as 7."""
    builder = datasets.load_dataset_builder(source, name=name)
    if builder.name != "csv" or not builder.config.data_files:
        return []
    listed = {str(key): list(files) for key, files in builder.config.data_files.items()}
    files = listed[choose_split(source, split, list(listed))]
    if any(file_format(Path(file)) != "csv" for file in files):  # archives
        return []
    return [Path(file) for file in datasets.DownloadManager().download(files)]


def _single_file(path: Path, split: str | None, formats: Mapping[str, str]) -> list[Path]:
    if file_format(path, formats) is None:
        raise ValueError(f"{path} has no known ending. Save it as one of {', '.join(formats)}; .gz may follow.")
    choose_split(str(path), split, ["train"])
    return [path]


def _check_sizes(batches: Iterable[pa.RecordBatch], source: object, first: int = 0) -> None:
    """Halves a large batch until its parts are small, or are single rows, whose text is then counted."""
    for batch in batches:
        if batch.nbytes > MAX_ROW_CHARACTERS and len(batch) > 1:
            _check_sizes([batch[: len(batch) // 2], batch[len(batch) // 2 :]], source, first)
        elif batch.nbytes > MAX_ROW_CHARACTERS and (
            batch.nbytes > 8 * MAX_ROW_CHARACTERS  # too much to copy
            or len(json.dumps(batch.to_pylist(), ensure_ascii=False, default=lambda picture: None)) > MAX_ROW_CHARACTERS
        ):
            raise error_at((f"{source}, row", first), ROW_TOO_LONG)
        first += len(batch)


def _from_parquet(files: list[Path]) -> Dataset:
    # `load_dataset` would recognise an edited file only by its modification time.
    def batches(path: Path, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        with open_binary(path) as file:
            parquet = pq.ParquetFile(file, pre_buffer=False)
            if not parquet.schema_arrow.equals(schema):
                raise ValueError(f"{path} and {files[0]} differ in their columns or types. Load them one by one.")
            unpacked = sum(parquet.metadata.row_group(i).total_byte_size for i in range(parquet.num_row_groups))
            # Such a small file may hold one huge text, of which a batch would make a thousand copies.
            if unpacked > max(MAX_ROW_CHARACTERS, 15 * path.stat().st_size):
                _check_sizes(parquet.iter_batches(1), path)
            for index, batch in enumerate(parquet.iter_batches(BATCH_ROWS)):
                _check_sizes([batch], path, index * BATCH_ROWS)
                yield batch

    listed = ", ".join(map(str, files))
    with scratch_folder() as folder, _within_memory(listed):
        try:
            with open_binary(files[0]) as file:
                schema = pq.read_schema(file)
            write_tables(folder / "rows.arrow", schema, (batch for path in files for batch in batches(path, schema)))
        except pa.ArrowInvalid as error:
            raise ValueError(f"Cannot read {listed} as Parquet ({error}). Download or write it again.") from None
        return publish(folder / "rows.arrow")


@contextmanager
def _within_memory(source: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ValueError(
            f"{source} does not fit in memory. Save it as JSON Lines, which is read row by row, with no row over the "
            f"limit of {MAX_ROW_CHARACTERS:,} characters."
        ) from None


def records_of(files: list[Path], names: ColumnNames, encoding: str | None) -> Iterator[tuple[Place, Row]]:
    for path in files:
        with _within_memory(path):
            match file_format(path, _FORMATS):
                case "xlsx":
                    yield from read_xlsx(path, names)
                case "csv":
                    yield from read_csv(path, names, encoding)
                case "text":
                    yield from _paragraphs(path, encoding)
                case _:
                    yield from read_json(path, names, encoding)


# Rows as they are, for the recipes that learn from text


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
    found = locate(source, split, name, streaming, _FORMATS)
    rows = _plain_from_files(found, source, encoding) if isinstance(found, list) else found
    rows = renamed(rows, columns, source)
    return rows.to_iterable_dataset() if streaming and isinstance(rows, Dataset) else rows


def column_names(rows: Dataset | IterableDataset) -> list[str]:
    """A stream may not know them before it is read."""
    return rows.column_names or list(next(iter(rows)))


def renamed(rows: Dataset | IterableDataset, columns: Columns | None, source: str) -> Dataset | IterableDataset:
    """The rows under our names. A column whose name is taken, or that is mapped to None, is set aside."""
    names, columns = column_names(rows), columns or {}
    wanted = {ours: theirs or ours for ours, theirs in columns.items()}
    if paths := [path for path in wanted.values() if path not in names and path.partition(".")[0] in names]:
        rows, names = rows.map(lambda row: {path: follow(row, path) for path in paths}), [*names, *paths]
    if missing := [name for name in wanted.values() if not spelled_in(name, names)]:
        raise MissingColumnError(source, missing, names)
    mapping = {spelled_in(name, names): ours if columns[ours] else SET_ASIDE + ours for ours, name in wanted.items()}
    mapping |= {ours: SET_ASIDE + ours for ours in columns if ours in names and ours not in mapping}
    mapping = {old: new for old, new in mapping.items() if old != new}
    return rows.rename_columns(mapping) if mapping else rows


def _plain_from_files(files: list[Path], source: str, encoding: str | None) -> Dataset:
    names = ColumnNames(_OWN_COLUMNS)

    def rows() -> Iterator[Row]:
        for place, row in records_of(files, names, encoding):
            try:
                yield names.rename(row)
            except RowError as error:
                raise error_at(place, error) from None

    if next(rows(), None) is None:
        raise ValueError(f"{source} has no rows. Add some, or check the split.")
    return store_rows(rows)


def _paragraphs(path: Path, encoding: str | None) -> Iterator[tuple[Place, Row]]:
    paragraph = ""
    for number, line in enumerate(chain(read_lines(path, encoding), [""]), 1):
        if line.strip():
            paragraph += line.rstrip("\r\n") + "\n"
        if paragraph and (not line.strip() or len(paragraph) > _PARAGRAPH_CHARACTERS):
            yield (f"{path}, line", number), {"text": paragraph[:-1]}
            paragraph = ""
