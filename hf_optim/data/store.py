"""Writes rows to memory-mapped Arrow files, with types that change no value."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import xxhash
from datasets import Dataset, Features
from datasets.table import MemoryMappedTable

from hf_optim.data.columns import STANDARD, TEMPLATE
from hf_optim.data.errors import Row
from hf_optim.utils.cache import cache_root
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

FORMAT_VERSION = 1
BATCH_ROWS = 1000
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # closes every Arrow stream
_PRINTED = (*TEMPLATE, "tool_calls")  # templates print their numbers, so 2 must not become 2.0
_Rows = TypeVar("_Rows")


def store_rows(rows: Callable[[], Iterable[Row]], carried: Dataset | None = None) -> Dataset:
    """One or more rows as a data set in the cache, beside the columns of `carried`. `rows` may be called twice."""
    with scratch_folder() as folder:
        write_rows(folder / "rows.arrow", rows, carried)
        return publish(folder / "rows.arrow")


def _cache_folder() -> Path:
    return cache_root() / "data" / f"v{FORMAT_VERSION}"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder of this process's own, on the same disk as the cache."""
    root = _cache_folder()
    try:
        root.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=root, prefix="_", ignore_cleanup_errors=True)
    except OSError as error:
        raise OSError(
            f"Cannot write to the cache {root}: {error}. Choose another folder with $HF_OPTIM_CACHE."
        ) from error
    with scratch as folder:
        yield Path(folder)


def publish(path: Path) -> Dataset:
    """Move a finished file into the cache. It is named by its content, so it is never stale and ranks agree on it."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    destination = _cache_folder() / f"{digest}.arrow"
    try:
        path.replace(destination)
    except PermissionError:  # Windows does not replace a file that is mapped
        if not destination.exists():
            raise
    return without_damaged_caches(open_arrow(destination, digest))


def without_damaged_caches(rows: _Rows) -> _Rows:
    """The same rows, once the results of `map` and `filter` that lie cut short beside their file are deleted.

    Datasets would fail on such a file without naming it. If the cut lies between two batches, it would lose rows.
    """
    if isinstance(rows, Dataset) and rows.cache_files:
        for file in Path(rows.cache_files[0]["filename"]).parent.glob("cache-*.arrow"):
            if _is_cut_short(file):
                try:
                    file.unlink(missing_ok=True)
                except OSError as error:
                    raise OSError(
                        f"The cache file {file} is damaged, and cannot be deleted: {error}. Delete it yourself, or "
                        "choose another folder with $HF_OPTIM_CACHE."
                    ) from error
                logger.warning("The cache file %s is damaged, and will be made again.", file)
    return rows


def _is_cut_short(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            stream.seek(max(stream.seek(0, os.SEEK_END) - len(_END_OF_STREAM), 0))
            return stream.read() != _END_OF_STREAM
    except (FileNotFoundError, PermissionError):  # another rank has deleted it, or it is another user's
        return False


def open_arrow(path: Path, fingerprint: str = "scratch") -> Dataset:
    return Dataset(MemoryMappedTable.from_file(str(path)), fingerprint=fingerprint)


def write_tables(path: Path, schema: pa.Schema, tables: Iterable[pa.Table | pa.RecordBatch]) -> None:
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for table in tables:
            writer.write(table)


def write_rows(path: Path, rows: Callable[[], Iterable[Row]], carried: Dataset | None = None) -> Dataset:
    """Write `rows()`, with the columns of `carried` beside them. Reads twice if late rows change a column's type."""
    beside = carried.with_format("arrow") if carried is not None else None
    types: dict[str, pa.DataType] = {}
    examples: dict[str, list[Any]] = {}  # for each column, values that need its type

    def batches() -> Iterator[list[Row]]:
        remaining = iter(rows())
        while batch := list(islice(remaining, BATCH_ROWS)):
            for name in dict.fromkeys(chain.from_iterable(batch)):
                values = examples.get(name, []) + [row.get(name) for row in batch]
                if (needed := _type_of(values, pa.json_(), name)) != types.get(name):
                    types[name], examples[name] = needed, values
            yield batch

    planned = None
    while planned != types:
        remaining = batches()
        first = next(remaining)
        planned = dict(types)
        names = sorted(types, key=lambda name: STANDARD.index(name) if name in STANDARD else len(STANDARD))
        features = Features.from_arrow_schema(pa.schema({name: types[name] for name in names}))
        schema = Features({**features, **(carried.features if carried is not None else {})}).arrow_schema
        # pyarrow cannot build a nested JSON type from values, but can view strings as one.
        storage = {name: _type_of(examples[name], pa.string(), name) for name in names}
        with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            for index, batch in enumerate(chain([first], remaining)):
                if planned == types:
                    arrays = [_array(name, batch, types[name], storage[name]) for name in names]
                    if beside is not None:
                        arrays += beside[index * BATCH_ROWS : (index + 1) * BATCH_ROWS].columns
                    writer.write(pa.Table.from_arrays(arrays, schema=schema))
    return open_arrow(path)


def _type_of(values: list[Any], irregular: pa.DataType, *path: str) -> pa.DataType:
    """The type that changes none of the values, with `irregular` for the parts that have no such type."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if kinds == {str}:
        return pa.string()
    if kinds == {list}:
        return pa.list_(_type_of(list(chain.from_iterable(values)), irregular, *path))
    if kinds == {dict}:
        keys = values[0].keys()
        # A struct would pad objects with each other's keys, and chat templates would print the padding.
        if not keys or any(value.keys() != keys for value in values):
            return irregular
        return pa.struct({key: _type_of([value[key] for value in values], irregular, *path, key) for key in keys})
    widens = kinds == {int, float} and set(path).isdisjoint(_PRINTED)
    try:
        return pa.array(values).type if len(kinds) < 2 or widens else irregular
    except (OverflowError, pa.ArrowInvalid):
        return irregular


def _array(name: str, batch: list[Row], kind: pa.DataType, storage: pa.DataType) -> pa.Array:
    values = [row.get(name, 1.0 if name == "weight" else None) for row in batch]
    return pa.array(values, kind) if kind == storage else pa.array(_encoded(values, kind), storage).view(kind)


def _encoded(values: list[Any], kind: pa.DataType) -> list[Any]:
    """The values with their irregular parts as JSON."""
    if isinstance(kind, pa.JsonType):
        return [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
    if isinstance(kind, pa.ListType):
        item = kind.value_type
        return [value and _encoded(value, item) for value in values]
    if isinstance(kind, pa.StructType):
        fields = {field.name: field.type for field in kind}
        return [value and {key: _encoded([value[key]], fields[key])[0] for key in fields} for value in values]
    return values
