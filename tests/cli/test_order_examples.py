import json
from itertools import permutations

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_optim.tasks.example_order import few_shot_prompt
from tests import tiny
from tests.processes import demo


@pytest.fixture
def order(hf_optim, saved, tmp_path):
    """Runs the recipe, and returns what it printed and its results."""

    def run(*flags):
        common = ("--model_name_or_path", saved["pivot"], "--output_dir", tmp_path / "out", "--random_orders", 1)
        common += () if "--dataset_name" in flags else demo("order_examples")
        printed = hf_optim("order_examples", *common, "--search_rows", 2, "--held_out_rows", 2, *flags)
        return printed, json.loads((tmp_path / "out" / "results.json").read_text())

    return run


def written(file, rows):
    Dataset.from_list(list(rows)).to_json(file)
    return file


def test_it_finds_the_best_order_judges_it_on_other_rows_and_resumes(order, saved, tmp_path, scored_rows):
    rows = tiny.pairs(7, sides=("completion",)).to_list()
    examples, search, held_out = rows[2::-1], rows[3:5], rows[5:]
    written(tmp_path / "data" / "train.jsonl", examples + search)
    written(tmp_path / "data" / "test.jsonl", rows)  # five of which would leak
    flags = ("--dataset_name", tmp_path / "data", "--examples", written(tmp_path / "mine.jsonl", examples))
    printed, results = order(*flags)
    model, tokenizer = (auto.from_pretrained(saved["pivot"]) for auto in (AutoModelForCausalLM, AutoTokenizer))

    def num_fewshot(indices):
        return "".join(examples[index]["prompt"] + examples[index]["completion"] + "\n\n" for index in indices)

    @torch.no_grad()
    def loss(indices, rows):
        losses = []
        for row in rows:
            prompt, whole = tokenizer(
                [num_fewshot(indices) + row["prompt"] + end for end in ("", row["completion"])]
            ).input_ids
            losses.append(-tiny.naive_logp(model, prompt, whole[len(prompt) :]).item() / (len(whole) - len(prompt)))
        return sum(losses) / len(losses)

    best = min(permutations(range(3)), key=lambda indices: loss(indices, search))
    assert results["order"] == list(best) != [0, 1, 2]
    for name, indices in (("given", range(3)), ("found", best)):
        expected = {"search_loss": loss(indices, search), "held_out_loss": loss(indices, held_out)}
        assert results["orders"][name] == pytest.approx(expected, rel=1e-4)
    assert (tmp_path / "out" / "prompt.txt").read_text() == num_fewshot(best)
    assert "95% interval" in printed
    scored_rows.clear()
    assert order(*flags)[1] == results
    assert not scored_rows


def test_the_demo_ranks_choices_and_its_examples_can_be_read_back(order, tmp_path):
    found = order("--max_evaluations", 4)[1]
    assert (found["evaluations"], sorted(found["order"])) == (4, list(range(8)))
    assert found["orders"]["found"]["held_out_accuracy"] in (0, 0.5, 1)
    prompt = (tmp_path / "out" / "prompt.txt").read_text()
    mine = (tmp_path / "out").rename(tmp_path / "first") / "examples.jsonl"
    assert order("--examples", mine, "--max_evaluations", 1)[1]["order"] == [*range(8)]
    assert (tmp_path / "out" / "prompt.txt").read_text() == prompt


def test_the_folder_belongs_to_one_search(order, tmp_path):
    prompt, flags = tmp_path / "out" / "prompt.txt", ("--num_fewshot", 2, "--dataset_name")
    texts, chats = (tiny.pairs(6, conversational=is_chat, sides=("completion",)) for is_chat in (False, True))
    texts, chats = written(tmp_path / "texts.jsonl", texts), written(tmp_path / "chats.jsonl", chats)
    order(*flags, texts)
    prompt.write_text("edited")
    with pytest.raises(SystemExit, match="overwrite_output_dir"):
        order(*flags, chats)
    (tmp_path / "out" / "_owner.json").unlink()  # as an earlier release left the folder
    order(*flags, texts)
    assert prompt.read_text() == "edited"
    order(*flags, chats, "--overwrite_output_dir")
    assert not prompt.exists()


def test_conversations_become_turns_under_one_system_message(order, tmp_path):
    system, question = tiny.chat("system", "Be brief."), tiny.chat("user", "b")
    example = {"prompt": system + tiny.chat("user", "a"), "choices": ["no", "yes"], "label": 1}
    expected = example["prompt"] + tiny.chat("assistant", "yes") + question
    assert few_shot_prompt([example], system + question, "\n") == expected
    file = written(tmp_path / "chats.jsonl", tiny.pairs(6, conversational=True, sides=("completion",)))
    assert order("--dataset_name", file, "--num_fewshot", 2)[1]["rows"] == {"examples": 2, "search": 2, "held_out": 2}


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"prompt": "a", "completion": " b"}] * 9, (), "give 1 examples, 0 rows"),
        ([{"prompt": "a", "answer": " b"}], (), "Row 0 of the train data: it needs a `completion`"),
        ([{"prompt": "a", "choices": ["b", "c"], "label": -1}], (), "`label` is missing"),
        ([{"prompt": f"{i} " * 500, "completion": "b"} for i in range(12)], (), "but the model reads"),
        ([{"prompt": "a"}], ("--examples", "mine.jsonl", "--num_fewshot", 3), "remove `num_fewshot`"),
    ],
)
def test_bad_data_is_refused_before_any_scoring(order, tmp_path, scored_rows, rows, flags, message):
    with pytest.raises(SystemExit, match=message):
        order("--dataset_name", written(tmp_path / "rows.jsonl", rows), *flags)
    assert not scored_rows
