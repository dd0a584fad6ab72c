"""Datasets keeps the results of `map` beside a data set's file. One that is cut short is made again."""

import pyarrow as pa
import pytest
from datasets import Dataset, load_from_disk

from hf_optim import ConstrainedConfig, ConstrainedTrainer, PROConfig, PROTrainer, load_feedback
from hf_optim.trainers.sft import SupervisedConfig, SupervisedTrainer
from tests import tiny


def cut_within_a_batch(data):
    return data[: len(data) - 40]


def cut_after_the_schema(data):
    """Arrow reads that without an error, as no rows."""
    stream = pa.BufferReader(data)
    pa.ipc.read_message(stream)
    return data[: stream.tell()]


def rows_of(kind, saved, tmp_path):
    settings, model = tiny.settings(tmp_path), saved["pivot"]
    if kind in ("converted", "pro"):
        rows = load_feedback(tmp_path / "rows.jsonl") if kind == "converted" else load_from_disk(tmp_path / "rows")
        return PROTrainer(model, args=PROConfig(**settings), train_dataset=rows).train_dataset["completion_ids"][:]
    rows = load_from_disk(tmp_path / "rows")
    if kind == "sft":
        trainer = SupervisedTrainer(model, SupervisedConfig(**settings), train_dataset=rows)
    else:
        trainer = ConstrainedTrainer(model, ConstrainedConfig(**settings), train_dataset=rows, retained_dataset=rows)
    return trainer.train_dataset["input_ids"][:]


@pytest.mark.parametrize(
    ("kind", "cut"),
    [
        ("converted", cut_within_a_batch),
        ("pro", cut_after_the_schema),
        ("sft", cut_within_a_batch),
        ("constrained", cut_after_the_schema),
    ],
)
def test_a_cache_that_is_cut_short_is_rebuilt(saved, tmp_path, warned, kind, cut):
    rows: Dataset = tiny.pairs(4) if kind in ("converted", "pro") else tiny.pairs(4, sides=("completion",))
    rows.to_json(tmp_path / "rows.jsonl")
    rows.save_to_disk(tmp_path / "rows")
    expected = rows_of(kind, saved, tmp_path)
    assert rows_of(kind, saved, tmp_path) == expected and not warned("damaged")
    files = list(tmp_path.rglob("cache-*.arrow"))
    for file in files:
        data = file.read_bytes()
        file.unlink()  # the old one may still be mapped
        file.write_bytes(cut(data))
    assert rows_of(kind, saved, tmp_path) == expected and warned(files[0].name)
