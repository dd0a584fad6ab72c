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
from datasets import Dataset, Features, Json, List, Value
from datasets.features.features import generate_from_arrow_type
from datasets.table import MemoryMappedTable

from hf_optim.data.columns import STANDARD
from hf_optim.data.errors import Row
from hf_optim.utils.cache import cache_root
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

FORMAT_VERSION = 1
BATCH_ROWS = 1000
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # closes every Arrow stream

# A shape is None (only nulls so far), an Arrow type, [the items' shape], {key: shape}, or _ANY.
_Shape = Any
_ANY = "any"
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
                    raise OSError(f"The cache file {file} is damaged, and cannot be deleted: {error}") from error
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
    shapes: dict[str, _Shape] = {}

    def write() -> bool:
        batches = _batches(rows())
        first = next(batches)
        _widen(shapes, first)
        planned = dict(shapes)
        names = sorted(shapes, key=lambda name: STANDARD.index(name) if name in STANDARD else len(STANDARD))
        features = Features({name: _feature(shapes[name]) for name in names})
        if carried is not None:
            features.update(carried.features)
        schema = features.arrow_schema

        def tables() -> Iterator[pa.Table]:
            for index, batch in enumerate(chain([first], batches)):
                _widen(shapes, batch)
                if shapes == planned:
                    arrays = [_array(name, batch, shapes[name], schema.field(name).type) for name in names]
                    if beside is not None:
                        arrays += beside[index * BATCH_ROWS : (index + 1) * BATCH_ROWS].columns
                    yield pa.Table.from_arrays(arrays, schema=schema)

        write_tables(path, schema, tables())
        return shapes == planned

    while not write():  # a late row has widened a column's type
        pass
    return open_arrow(path)


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    iterator = iter(rows)
    while batch := list(islice(iterator, BATCH_ROWS)):
        yield batch


def _widen(shapes: dict[str, _Shape], batch: list[Row]) -> None:
    for name in dict.fromkeys(chain.from_iterable(batch)):
        shapes[name] = _merge(shapes.get(name), _shape([row.get(name) for row in batch]))


def _shape(values: list[Any]) -> _Shape:
    values = [value for value in values if value is not None]
    types = set(map(type, values))
    if not types:
        return None
    if types == {list}:
        return [_shape(list(chain.from_iterable(values)))]
    if types == {dict}:
        keys = values[0].keys()
        # A struct would pad objects with each other's keys, and chat templates would print the padding.
        if not keys or any(value.keys() != keys for value in values):
            return _ANY
        return {key: _shape([value[key] for value in values]) for key in keys}
    if types == {str}:
        return pa.string()
    if len(types) > 1 and types != {int, float}:
        return _ANY
    try:
        return pa.array(values).type
    except (OverflowError, pa.ArrowInvalid):
        return _ANY


def _merge(a: _Shape, b: _Shape) -> _Shape:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, list) and isinstance(b, list):
        return [_merge(a[0], b[0])]
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return {key: _merge(a[key], b[key]) for key in a}
    if isinstance(a, pa.DataType) and isinstance(b, pa.DataType):
        if a == b:
            return a
        if {a, b} == {pa.int64(), pa.float64()}:
            return pa.float64()
    return _ANY


def _feature(shape: _Shape) -> Any:
    if isinstance(shape, list):
        return List(_feature(shape[0]))
    if isinstance(shape, dict):
        return {key: _feature(inner) for key, inner in shape.items()}
    return Value("null") if shape is None else Json() if shape is _ANY else generate_from_arrow_type(shape)


def _storage(shape: _Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_storage(shape[0]))
    if isinstance(shape, dict):
        return pa.struct({key: _storage(inner) for key, inner in shape.items()})
    return pa.null() if shape is None else pa.string() if shape is _ANY else shape


def _encode(value: Any, shape: _Shape) -> Any:
    if value is None:
        return None
    if isinstance(shape, list):
        return [_encode(item, shape[0]) for item in value]
    if isinstance(shape, dict):
        return {key: _encode(item, shape[key]) for key, item in value.items()}
    return json.dumps(value, ensure_ascii=False) if shape is _ANY else value


def _array(name: str, batch: list[Row], shape: _Shape, arrow_type: pa.DataType) -> pa.Array:
    default = 1.0 if name == "weight" else None
    values = [row.get(name, default) for row in batch]
    storage = _storage(shape)
    if storage == arrow_type:
        return pa.array(values, storage)
    return pa.array([_encode(value, shape) for value in values], storage).view(arrow_type)
