"""Gathers flat rows, one scored completion each, into one row per prompt."""

import json
from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset, Features, List

from hf_optim.data._columns import STANDARD, TEMPLATE
from hf_optim.data._errors import Place, Row, error_at
from hf_optim.data._rows import FLAT
from hf_optim.data._store import BATCH_ROWS, write_tables
from hf_optim.data._values import scores_from_ranks

_to_json = json.JSONEncoder(sort_keys=True, default=repr).encode
_PER_PROMPT = (*STANDARD, *TEMPLATE, FLAT)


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


def group_consecutive(rows: Iterable[tuple[Place, Row]]) -> Iterator[Row]:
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


class GroupIndex:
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
        for members, offsets in blocks(others) if others else ():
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
    if "rank" in (kinds := firsts[FLAT].to_pylist()):
        numbers = zip(kinds, columns["scores"].to_pylist(), strict=True)
        columns["scores"] = [scores_from_ranks(values) if kind == "rank" else values for kind, values in numbers]
    return pa.Table.from_pydict(columns, schema=schema)
