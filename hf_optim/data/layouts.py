"""Bringing a data set of any supported layout into the standard shapes."""

import json
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import ClassLabel, Dataset, Features, IterableDataset, List, Value

from hf_optim.data.columns import (
    KNOWN,
    LABEL_WORDS,
    STANDARD,
    SYNONYMS,
    TEMPLATE,
    ColumnNames,
    Columns,
    scores_from_ranks,
)
from hf_optim.data.errors import Place, Records, Row, RowError, error_at
from hf_optim.data.messages import is_message
from hf_optim.data.rows import FLAT, RowConverter, is_ranked_list
from hf_optim.data.store import BATCH_ROWS, publish, scratch_folder, write_rows, write_tables

_to_json = json.JSONEncoder(sort_keys=True, default=repr).encode
_PER_PROMPT = (*STANDARD, *TEMPLATE, FLAT)

_SAMPLE_ROWS = 1000

# Fingerprints of datasets that this process has already checked or written.
_standard: set[str] = set()


# Grouping flat rows, which hold one scored completion each, by their prompt


def _key(row: Row) -> int:
    """Rows belong together if the model would see the same prompt."""
    return xxhash.xxh3_128_intdigest(_to_json([row[FLAT], row["prompt"], *map(row.get, TEMPLATE)]).encode())


def _check_weight(place: Place, row: Row, expected: float) -> None:
    if (weight := row.get("weight", 1.0)) != expected:
        raise error_at(
            place,
            f"`weight` is {weight}, but an earlier row of the same prompt has {expected}. A weight applies to a prompt "
            "with all its completions: give them the same one.",
        )


class _RankOrder:
    """Refuses a group whose ranks start again, as they do when a prompt was ranked twice."""

    def __init__(self) -> None:
        self._best_and_last: dict[int, tuple[float, float]] = {}

    def check(self, place: Place, row: Row, group: int) -> None:
        if row.get(FLAT) != "rank":
            return
        rank = row["scores"][0]
        best, last = self._best_and_last.get(group, (rank, rank))
        self._best_and_last[group] = min(best, rank), rank
        if rank == best <= 1 and last > rank:
            raise error_at(
                place,
                "the first rank recurs after a worse one, as if the prompt was ranked twice. Write each ranking as one "
                "row with the lists `completions` and `ranks`; or, if it is one ranking with a tie, sort it by rank.",
            )


def _group_consecutive(rows: Iterable[tuple[Place, Row]]) -> Iterator[Row]:
    """For streams: join each run of flat rows that share a prompt."""
    for key, run in groupby(rows, lambda item: _key(item[1]) if FLAT in item[1] else None):
        if key is None:
            yield from (row for _, row in run)
            continue
        members: list[Row] = []
        order = _RankOrder()
        for place, row in run:
            order.check(place, row, key)
            members.append(row)
            _check_weight(place, row, members[0].get("weight", 1.0))
        group = dict(members[0])
        scores = [row["scores"][0] for row in members]
        group["scores"] = scores_from_ranks(scores) if group.pop(FLAT) == "rank" else scores
        group["completions"] = [row["completions"][0] for row in members]
        for name in dict.fromkeys(name for row in members for name in row if name not in _PER_PROMPT):
            values = [row.get(name) for row in members]
            group[name] = values if any(value is not None for value in values) else None
        yield group


class _GroupIndex:
    """Numbers the groups in order of first appearance. It holds a hash per prompt, and no text."""

    def __init__(self) -> None:
        self._rank_order = _RankOrder()
        self._group_of_key: dict[int, int] = {}
        self._group_of_row = array("q")
        self._weights = array("d")

    def add(self, place: Place, row: Row) -> None:
        new = len(self._weights)
        group = self._group_of_key.setdefault(_key(row), new) if FLAT in row else new
        if group == new:
            self._weights.append(row.get("weight", 1.0))
        else:
            _check_weight(place, row, self._weights[group])
        self._rank_order.check(place, row, group)
        self._group_of_row.append(group)

    def write(self, flat: Dataset, path: Path) -> None:
        """Write one row per group, given the rows that were added, in the same order."""
        self._group_of_key.clear()
        groups = np.asarray(self._group_of_row)
        order = np.argsort(groups, kind="stable")
        bounds = np.concatenate([[0], np.cumsum(np.bincount(groups))])
        record_batches = flat.data.table.to_batches()
        starts = np.cumsum([0, *map(len, record_batches)])

        def blocks(names: list[str]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
            for start in range(0, len(bounds) - 1, BATCH_ROWS):
                offsets = bounds[start : start + BATCH_ROWS + 1]
                yield _take(record_batches, starts, order[offsets[0] : offsets[-1]], names), offsets - offsets[0]

        others = [name for name in flat.column_names if name not in _PER_PROMPT]
        varying: set[str] = set()
        if others:  # a column that differs within any group becomes a list
            for members, offsets in blocks(others):
                firsts = members.take(np.repeat(offsets[:-1], np.diff(offsets)))
                varying.update(name for name in others if not _same(members[name], firsts[name]))
        features = Features({name: List(kind) if name in varying else kind for name, kind in flat.features.items()})
        del features[FLAT]
        schema = features.arrow_schema
        write_tables(path, schema, (_join(*block, varying, schema) for block in blocks(flat.column_names)))


def _same(a: pa.Array, b: pa.Array) -> bool:
    if pa.types.is_floating(a.type):  # pandas writes NaN for null, and Arrow finds NaN unequal to itself
        return np.array_equal(a.to_numpy(zero_copy_only=False), b.to_numpy(zero_copy_only=False), equal_nan=True)
    return a.equals(b)


def _take(batches: list[pa.RecordBatch], starts: np.ndarray, rows: np.ndarray, names: list[str]) -> pa.RecordBatch:
    # Table.take would first copy every chunk of the table into memory.
    order = np.argsort(rows)
    ascending = rows[order]
    owners, cuts = np.unique(np.searchsorted(starts, ascending, side="right") - 1, return_index=True)
    pieces = [
        batches[owner].select(names).take(part - starts[owner])
        for owner, part in zip(owners, np.split(ascending, cuts[1:]), strict=True)
    ]
    return pa.Table.from_batches(pieces).combine_chunks().to_batches()[0].take(np.argsort(order))


def _join(members: pa.RecordBatch, offsets: np.ndarray, varying: set[str], schema: pa.Schema) -> pa.Table:
    firsts = members.take(offsets[:-1])
    columns = {name: firsts[name] for name in schema.names}
    for name in varying:
        columns[name] = pa.ListArray.from_arrays(offsets, members[name])
    for name in ("completions", "scores"):
        lists = members[name]
        ends = np.concatenate([[0], np.cumsum(lists.value_lengths().fill_null(0).to_numpy())])
        columns[name] = pa.ListArray.from_arrays(ends[offsets], lists.flatten(), mask=firsts[name].is_null())
    kinds = firsts[FLAT].to_pylist()
    if "rank" in kinds:
        numbers = zip(kinds, columns["scores"].to_pylist(), strict=True)
        columns["scores"] = [scores_from_ranks(values) if kind == "rank" else values for kind, values in numbers]
    return pa.Table.from_pydict(columns, schema=schema)


# Converting all the rows of a source


class _LateConversationError(ValueError):
    """A row needs messages, after earlier rows were given out as plain strings."""


@dataclass
class _Plan:
    """What the first rows say about the whole."""

    converter: RowConverter
    found: list[str]
    produced: list[str]
    unchanged: bool

    def convert(self, place: Place, source: Row) -> Row:
        row = self.converter(place, source)
        if not self.converter.conversational and isinstance(row["prompt"], list):
            cause = (
                f"the row needs messages, but the first {_SAMPLE_ROWS:,} rows were plain text. Move it to the start, "
                "or load without streaming."
            )
            raise _LateConversationError(*error_at(place, cause).args)
        return row

    def pad(self, row: Row) -> Row:
        """Give a streamed row the columns that its neighbours have."""
        return {name: 1.0 if name == "weight" else None for name in self.produced if name != FLAT} | row


def make_plan(records: Records, names: ColumnNames, source: str, *, streaming: bool) -> _Plan:
    sample = list(islice(records(), _SAMPLE_ROWS))
    if not sample:
        raise ValueError(f"{source} has no rows. Add some, or check the split and any filter that was applied.")
    found = list(dict.fromkeys(name for _, row in sample for name in row))
    if names.columns:
        names.check(found if streaming else _all_columns(records, names, found), source)
    converter = RowConverter(names)
    converter.rankings_are_pairs = _all_two(sample, names) and (streaming or _all_two(records(), names))
    rows = [converter(place, row) for place, row in sample]
    converter.conversational = any(isinstance(row["prompt"], list) for row in rows)
    produced = list(dict.fromkeys(name for row in rows for name in row))
    unchanged = all(_is_unchanged(before, after) for (_, before), after in zip(sample, rows, strict=True))
    return _Plan(converter, found, produced, unchanged)


def _all_columns(records: Records, names: ColumnNames, found: list[str]) -> list[str]:
    """In JSON, a mapped column may first appear after the sample."""
    if all(theirs is None or theirs in found for theirs in names.columns.values()):
        return found
    return list(dict.fromkeys(name for _, row in records() for name in row))


def _all_two(records: Iterable[tuple[Place, Row]], names: ColumnNames) -> bool:
    """Whether there are ranked lists, and all have two outputs."""
    seen = False
    for place, row in records:
        try:
            outputs = names.rename(row).get("output", [])
        except RowError as error:
            raise error_at(place, error) from None
        if is_ranked_list(outputs):
            if len(outputs) != 2:
                return False
            seen = True
    return seen


def _is_unchanged(before: Row, after: Row) -> bool:
    """Whether conversion did nothing but leave out the null columns of other kinds."""
    for name, old in before.items():
        if name not in after:
            if old is not None or name not in STANDARD:
                return False
            continue
        new = after[name]
        # 1 == 1.0 == True, so the types count too.
        if old is not new and (type(old) is not type(new) or old != new):
            return False
        if name == "scores" and not all(isinstance(score, float) for score in old):
            return False
    return after.keys() <= before.keys()


def _is_standard(records: Records, plan: _Plan) -> bool:
    try:
        return plan.unchanged and all(_is_unchanged(row, plan.convert(place, row)) for place, row in records())
    except _LateConversationError:
        return False


def to_dataset(records: Records, plan: _Plan, carried: Dataset | None = None) -> Dataset:
    """The standard dataset. `carried` holds more columns of the same rows, which are copied as Arrow."""
    index = _GroupIndex()

    def rows() -> Iterator[Row]:
        nonlocal index
        index = _GroupIndex()
        for place, source in records():
            row = plan.convert(place, source)
            index.add(place, row)
            yield row

    with scratch_folder() as folder:
        path = folder / "rows.arrow"
        try:
            flat = write_rows(path, rows, carried)
        except _LateConversationError:
            plan.converter.conversational = True
            flat = write_rows(path, rows, carried)
        if FLAT in flat.column_names:
            path = folder / "groups.arrow"
            index.write(flat, path)
        del flat  # Windows cannot move a file that is mapped
        return publish(path)


def _stream(records: Records, plan: _Plan) -> Iterator[Row]:
    rows = ((place, plan.convert(place, row)) for place, row in records())
    return map(plan.pad, _group_consecutive(rows))


# Converting a `Dataset`


def standardize(
    dataset: Dataset | IterableDataset, columns: Columns | None = None, *, source: str = "The dataset"
) -> Dataset | IterableDataset:
    """Return `dataset` as pairs, labelled completions or scored groups; the same object if it already is.

    `columns` maps our names to the dataset's, and `source` names the dataset in errors. A stream is planned from its
    first rows and checked as it is read.
    """
    if isinstance(dataset, IterableDataset):
        return _standardize_stream(dataset, ColumnNames(columns), source)
    if not isinstance(dataset, Dataset):
        raise ValueError(
            f"Expected a `datasets.Dataset` or `IterableDataset`, but got {type(dataset).__name__}. Pass one split, "
            "such as dataset['train'], or build one with `Dataset.from_list`."
        )
    # A transform may give other rows on each call, which the fingerprint does not show.
    transformed = dataset.format["type"] == "custom"
    if not columns and not transformed and dataset._fingerprint in _standard:
        return dataset
    names = ColumnNames(columns)
    read, carried = (dataset, None) if transformed else _split_columns(dataset.with_format(None), names, source)
    records = partial(_records, read, names, source)
    plan = _plan(dataset, records, names, source)
    return remember(dataset if _is_standard(records, plan) else to_dataset(records, plan, carried))


def remember(dataset: Dataset) -> Dataset:
    """Note that `dataset` is standard, so that a trainer need not read it again."""
    _standard.add(dataset._fingerprint)
    return dataset


def as_stream(records: Records, plan: _Plan) -> IterableDataset:
    return IterableDataset.from_generator(partial(_stream, records, plan))


def _split_columns(dataset: Dataset, names: ColumnNames, source: str) -> tuple[Dataset, Dataset | None]:
    """The columns to read, and those that are copied without being decoded."""
    names.check(dataset.column_names, source)
    try:
        resolved = names.resolve(dataset.column_names)
    except RowError as error:
        raise ValueError(f"{source}: {error}") from None
    others = [name for name, ours in zip(dataset.column_names, resolved, strict=True) if name == ours not in KNOWN]
    if {"prompt", *SYNONYMS["prompt"]}.isdisjoint(resolved):  # one of the others may be the prompt
        others = [name for name in others if not _holds_text(dataset.features[name])]
    if len(others) in (0, len(resolved)):
        return dataset, None
    return dataset.remove_columns(others), dataset.select_columns(others)


def _holds_text(feature: Any) -> bool:
    if isinstance(feature, List):
        return is_message(feature.feature)
    return isinstance(feature, Value) and "string" in feature.dtype


def _plan(dataset: Dataset, records: Records, names: ColumnNames, source: str) -> _Plan:
    try:
        return make_plan(records, names, source, streaming=False)
    except ValueError:
        # Fail again on whole rows, so that the message lists every column.
        whole = dataset if dataset.format["type"] == "custom" else dataset.with_format(None)
        make_plan(partial(_records, whole, names, source), names, source, streaming=False)
        raise


def _class_names(dataset: Dataset | IterableDataset, names: ColumnNames) -> dict[str, list[str]]:
    """Label columns whose class names, such as ["good", "bad"], say more than their indices."""
    return {
        name: feature.names
        for name, feature in (dataset.features or {}).items()
        if isinstance(feature, ClassLabel)
        and names.resolve([name]) in (["label"], ["score"], ["rank"])
        and all(word.casefold() in LABEL_WORDS or word.lstrip("+-").isdigit() for word in feature.names)
    }


def _name_classes(row: Row, classes: dict[str, list[str]]) -> Row:
    for name, words in classes.items():
        index = row.get(name)
        row[name] = words[index] if index is not None and index >= 0 else None
    return row


def _records(dataset: Dataset | IterableDataset, names: ColumnNames, source: str) -> Iterator[tuple[Place, Row]]:
    classes, unit = _class_names(dataset, names), f"{source}, row"
    for index, row in enumerate(_rows(dataset)):
        yield (unit, index), _name_classes(row, classes)


def _rows(dataset: Dataset | IterableDataset) -> Iterator[Row]:
    if isinstance(dataset, IterableDataset):
        yield from dataset
        return
    # Several times faster than row by row.
    for batch in dataset.iter(_SAMPLE_ROWS):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _standardize_stream(dataset: IterableDataset, names: ColumnNames, source: str) -> IterableDataset:
    plain = dataset.with_format(None)
    records = partial(_records, plain, names, source)
    plan = make_plan(records, names, source, streaming=True)
    consumed = set(names.resolve(plan.found)) - set(plan.produced)
    if FLAT in plan.produced or consumed & {"score", "rank"}:  # rows may have to be grouped
        return as_stream(records, plan)
    # Unlike a generator, `map` keeps the stream's shards and its reshuffling between epochs.
    convert = partial(_convert_streamed, plan=plan, classes=_class_names(dataset, names), unit=f"{source}, row")
    features = dataset.features if plan.unchanged else None
    return plain.map(convert, with_indices=True, remove_columns=plan.found, features=features)


def _convert_streamed(source: Row, index: int, *, plan: _Plan, classes: dict[str, list[str]], unit: str) -> Row:
    row = plan.convert((unit, index), _name_classes(dict(source), classes))
    if FLAT in row:
        cause = f"the first {_SAMPLE_ROWS:,} rows had no flat scores to group. Load the data without streaming."
        raise error_at((unit, index), cause)
    return plan.pad(row)
