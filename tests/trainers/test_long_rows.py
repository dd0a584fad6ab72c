"""The supervised trainers keep every row, and say what they cut."""

import json

import pytest
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from hf_optim import ConstrainedConfig, ConstrainedTrainer
from hf_optim.trainers.sft import SupervisedConfig, SupervisedTrainer
from tests import tiny

TOKENIZER = tiny.tokenizer()


def row(number, prompt, answer):
    """Its answer's tokens are its number."""
    return {"input_ids": [*range(100, 100 + prompt), *[number] * answer], "labels": [-100] * prompt + [number] * answer}


# Under a limit of 16: three fit, one loses its end, and six have no room for their answer.
ROWS = Dataset.from_list([row(n, *sizes) for n, sizes in enumerate([(4, 4)] * 3 + [(4, 20)] + [(30, 3)] * 6, 1)])


def build(tmp_path, rows=ROWS, model=None, **options):
    args = SupervisedConfig(**tiny.settings(tmp_path, **options))
    data = {"train_dataset": rows, "eval_dataset": rows, "processing_class": TOKENIZER}
    return SupervisedTrainer(model or tiny.model(num_hidden_layers=1), args, **data)


def scored(rows):
    return [label for row in rows for label in row["labels"] if label != -100]


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
def test_no_row_is_lost_to_a_long_prompt(packing, streaming, tmp_path, warned):
    rows = ROWS.to_iterable_dataset() if streaming else ROWS
    trainer = build(tmp_path, rows, max_length=16, packing=packing, max_steps=1)
    for name, kept in (("train", trainer.train_dataset), ("eval", trainer.eval_dataset)):
        assert [scored(kept).count(number) for number in range(1, 11)] == [4, 4, 4, 12, *[3] * 6]
        assert max(len(row["input_ids"]) for row in kept) == 16 and warned(f"the {name} data")


def test_a_long_prompt_keeps_both_ends_and_the_card_counts_it(tmp_path):
    trainer = build(tmp_path, max_length=16)
    assert trainer.train_dataset[9]["input_ids"] == [*range(100, 106), *range(123, 130), 10, 10, 10]
    trainer.create_model_card()
    counts = json.loads((tmp_path / "out/hf_optim_run.json").read_text())["details"]["long_rows"]["train"]
    assert counts == {"rows": 10, "limit": 16, "cut": 1, "shortened": 6}
    assert "1 were truncated to 16 tokens, and 6 more" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("packing", [False, True])
def test_by_default_only_the_context_cuts_a_row(packing, tmp_path, warned):
    rows = Dataset.from_list([row(1, 100, 1400), row(2, 4, 4)])
    assert len(scored(build(tmp_path, rows, packing=packing).train_dataset)) == 1404 and not warned()
    short = tiny.model(num_hidden_layers=1, max_position_embeddings=1200)
    assert len(scored(build(tmp_path, rows, short, packing=packing).train_dataset)) == 1104 and warned("1200 tokens")


def test_the_constrained_trainer_keeps_them_too(tmp_path):
    data = {"train_dataset": ROWS, "retained_dataset": ROWS.select([0]), "processing_class": TOKENIZER}
    trainer = ConstrainedTrainer(tiny.model(), ConstrainedConfig(**tiny.settings(tmp_path, max_length=16)), **data)
    assert len(trainer.train_dataset) == 10


@pytest.mark.parametrize("options", [{}, {"packing": True}, {"packing": True, "packing_strategy": "wrapped"}])
def test_rows_that_fit_are_trls(options, tmp_path):
    rows, options = tiny.pairs(9, conversational=True, sides=("completion",)), {"shuffle_dataset": True, **options}
    args = SFTConfig(**tiny.settings(tmp_path, **options))
    theirs = SFTTrainer(tiny.model(), args, train_dataset=rows, processing_class=TOKENIZER).train_dataset
    assert build(tmp_path, rows, **options).train_dataset[:] == theirs[:]


def test_a_run_of_an_earlier_release_goes_on_with_its_own_rows(tmp_path):
    build(tmp_path, max_length=16).create_model_card()
    file = tmp_path / "out/hf_optim_run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"details": {}}))
    assert len(build(tmp_path).train_dataset) == 4
    assert len(build(tmp_path, overwrite_output_dir=True).train_dataset) == 10
