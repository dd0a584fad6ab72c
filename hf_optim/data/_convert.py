"""Converts all the rows of a source, into a dataset on disk or as a stream."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from datasets import Dataset

from hf_optim.data._columns import STANDARD, ColumnNames
from hf_optim.data._errors import Place, Records, Row, RowError, error_at
from hf_optim.data._groups import GroupIndex, group_consecutive
from hf_optim.data._rows import FLAT, RowConverter, is_ranked_list
from hf_optim.data._store import publish, scratch_folder, write_rows

SAMPLE_ROWS = 1000


class _LateConversationError(ValueError):
    """A row needs messages, after earlier rows were given out as plain strings."""


@dataclass
class Plan:
    """What the first rows say about the whole."""

    converter: RowConverter
    found: list[str]
    produced: list[str]
    unchanged: bool

    def convert(self, place: Place, source: Row) -> Row:
        row = self.converter(place, source)
        if not self.converter.conversational and isinstance(row["prompt"], list):
            cause = (
                f"the row needs messages, but the first {SAMPLE_ROWS:,} rows were plain text. Move it to the start, "
                "or load without streaming."
            )
            raise _LateConversationError(*error_at(place, cause).args)
        return row

    def pad(self, row: Row) -> Row:
        """Give a streamed row the columns that its neighbours have."""
        return {name: 1.0 if name == "weight" else None for name in self.produced if name != FLAT} | row


def make_plan(records: Records, names: ColumnNames, source: str, *, streaming: bool) -> Plan:
    sample = list(islice(records(), SAMPLE_ROWS))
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
    unchanged = all(is_unchanged(before, after) for (_, before), after in zip(sample, rows, strict=True))
    return Plan(converter, found, produced, unchanged)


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


def is_unchanged(before: Row, after: Row) -> bool:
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


def is_standard(records: Records, plan: Plan) -> bool:
    try:
        return plan.unchanged and all(is_unchanged(row, plan.convert(place, row)) for place, row in records())
    except _LateConversationError:
        return False


def to_dataset(records: Records, plan: Plan, carried: Dataset | None = None) -> Dataset:
    """The standard dataset. `carried` holds more columns of the same rows, which are copied as Arrow."""
    index = GroupIndex()

    def rows() -> Iterator[Row]:
        nonlocal index
        index = GroupIndex()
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


def stream(records: Records, plan: Plan) -> Iterator[Row]:
    rows = ((place, plan.convert(place, row)) for place, row in records())
    return map(plan.pad, group_consecutive(rows))
