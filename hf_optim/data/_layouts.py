"""Brings a dataset of any supported layout into the standard shapes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from datasets import ClassLabel, Dataset, IterableDataset, List, Value

from hf_optim.data._columns import KNOWN, SYNONYMS, ColumnNames, Columns
from hf_optim.data._convert import SAMPLE_ROWS, Plan, is_standard, make_plan, stream, to_dataset
from hf_optim.data._errors import Place, Records, Row, RowError, error_at
from hf_optim.data._messages import is_message
from hf_optim.data._rows import FLAT
from hf_optim.data._values import LABEL_WORDS

# Fingerprints of datasets that this process has already checked or written.
_standard: set[str] = set()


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
    return remember(dataset if is_standard(records, plan) else to_dataset(records, plan, carried))


def remember(dataset: Dataset) -> Dataset:
    """Note that `dataset` is standard, so that a trainer need not read it again."""
    _standard.add(dataset._fingerprint)
    return dataset


def as_stream(records: Records, plan: Plan) -> IterableDataset:
    return IterableDataset.from_generator(partial(stream, records, plan))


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


def _plan(dataset: Dataset, records: Records, names: ColumnNames, source: str) -> Plan:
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
    for batch in dataset.iter(SAMPLE_ROWS):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _standardize_stream(dataset: IterableDataset, names: ColumnNames, source: str) -> IterableDataset:
    plain = dataset.with_format(None)
    records = partial(_records, plain, names, source)
    plan = make_plan(records, names, source, streaming=True)
    if FLAT in plan.produced or not {"score", "rank"}.isdisjoint(set(names.resolve(plan.found)) - set(plan.produced)):
        return as_stream(records, plan)
    # Unlike a generator, `map` keeps the stream's shards and its reshuffling between epochs.
    convert = partial(_convert_streamed, plan=plan, classes=_class_names(dataset, names), unit=f"{source}, row")
    features = dataset.features if plan.unchanged else None
    return plain.map(convert, with_indices=True, remove_columns=plan.found, features=features)


def _convert_streamed(source: Row, index: int, *, plan: Plan, classes: dict[str, list[str]], unit: str) -> Row:
    row = plan.convert((unit, index), _name_classes(dict(source), classes))
    if FLAT in row:
        cause = f"the first {SAMPLE_ROWS:,} rows had no flat scores to group. Load the data without streaming."
        raise error_at((unit, index), cause)
    return plan.pad(row)
