"""The pretrain and sft recipes."""

import gzip
import json
import math
import re

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_optim.data.load import load_rows
from hf_optim.scripts.arguments import DataArguments, parse_recipe
from hf_optim.tasks.pretraining import ArchitectureArguments
from hf_optim.trainers.sft import PretrainingConfig
from tests import tiny
from tests.processes import ROOT, demo

SMALL = [
    "--hidden_size",
    "32",
    "--num_hidden_layers",
    "1",
    "--vocab_size",
    "300",
    "--max_length",
    "32",
    "--max_steps",
    "30",
]


def held_out_loss(printed):
    return float(re.search(r"Held-out loss: (?:\S+ before, )?(\S+)", printed)[1])


@pytest.mark.parametrize("name", ["adamw", "sara", "sadl", "msam", "alto"])
def test_the_pretraining_demo_learns_and_its_card_names_the_optimizer(hf_optim, name, tmp_path):
    printed = hf_optim("pretrain", "--optimizer", name, "--output_dir", tmp_path / "out", *SMALL)
    assert held_out_loss(printed) < math.log(300) - 0.05
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert f"pretrained from scratch with the optimizer {name}" in card.text.lower()
    assert ("## Citation" in card.text) == (name != "adamw") and card.data.base_model is None
    model, tokenizer = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert model.config.vocab_size == len(tokenizer) == 300
    assert tokenizer.decode(tokenizer("A shy fox, ünd 日本").input_ids) == "A shy fox, ünd 日本"


def test_pretraining_on_a_text_file_resumes_exactly(hf_optim, tmp_path):
    (tmp_path / "corpus.txt").write_text("\n\n".join(tiny.pairs(200)["prompt"]))
    flags = "pretrain", "--dataset_name", tmp_path / "corpus.txt", "--test_split_size", 0.1, *SMALL
    flags += "--optimizer", "sara", "--optimizer_kwargs", '{"rank": 4, "update_interval": 7}', "--save_steps", 10
    ends = []
    for extra in ([], ["--resume_from_checkpoint", tmp_path / "out" / "checkpoint-10"]):
        hf_optim(*flags, "--output_dir", tmp_path / "out", *extra)
        ends.append(tiny.weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out")))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert json.loads((tmp_path / "out" / "hf_optim_run.json").read_text())["optimizer_options"]["rank"] == 4


def test_a_resume_keeps_the_tokenizer_and_refuses_another_optimizer(hf_optim, tmp_path):
    flags = "pretrain", *SMALL, "--max_steps", 4, "--save_strategy", "steps", "--save_steps", 2
    flags += "--output_dir", tmp_path / "out"
    hf_optim(*flags, "--optimizer", "alto")
    vocabulary, resume = AutoTokenizer.from_pretrained(tmp_path / "out").vocab, ("--resume_from_checkpoint", "true")
    with pytest.raises(SystemExit, match="was trained with ALTO, but this run has a stock optimizer"):
        hf_optim(*flags, *resume)
    hf_optim(*flags, *resume, "--optimizer", "alto", "--max_steps", 6)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").vocab == vocabulary


def test_a_diverged_run_is_not_saved(hf_optim, tmp_path):
    with pytest.raises(SystemExit, match="not finite"):
        hf_optim("pretrain", *SMALL, "--max_steps", 4, "--learning_rate", 1e30, "--output_dir", tmp_path / "out")
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_the_published_settings_parse():
    flags = ["--config", str(ROOT / "recipes" / "configs" / "pretrain_60m.yaml")]
    _, args, _ = parse_recipe(flags, "pretrain", (DataArguments, PretrainingConfig, ArchitectureArguments))
    assert args._optimizer_options().items() >= {"lr": 0.01, "rank": 128}.items()


@pytest.mark.parametrize("extra", [[], ["--use_peft", "--merge_adapter"]])
def test_the_sft_demo_learns_with_a_named_optimizer(hf_optim, saved, extra, tmp_path):
    flags = "sft", "--model_name_or_path", saved["pivot"], "--output_dir", tmp_path / "out", "--optimizer", "msam"
    flags += *demo("sft"), "--overwrite_output_dir"
    before, after = (held_out_loss(hf_optim(*flags, "--learning_rate", rate, *extra)) for rate in (0, 0.01))
    assert after < before - 0.1
    assert "and the optimizer MSAM" in (tmp_path / "out" / "README.md").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "llama"


@pytest.mark.parametrize(
    ("recipe", "rows", "message"),
    [
        ("pretrain", [{"body": "a"}], "--dataset_columns text=NAME"),
        ("pretrain", [{"text": "a"}, {"text": None}], "Row 1 of the train data"),
        ("pretrain", [{"text": ""}], "only empty rows"),
        ("sft", [{"messages": [{"from": "human", "value": "a"}]}], "conversations=messages"),
        ("sft", [{"prompt": "a", "completion": "b"}, {"prompt": "a"}], "Row 1 of the train data"),
    ],
)
def test_bad_rows_are_refused_before_a_model_is_built(hf_optim, recipe, rows, message, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = ["--model_name_or_path", "never/loaded"] * (recipe == "sft")
    with pytest.raises(SystemExit, match=message):
        hf_optim(recipe, "--dataset_name", tmp_path / "rows.jsonl", "--output_dir", tmp_path / "out", *model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_gives_its_paragraphs(encoding, newline, tmp_path):
    text = "\nfirst é\n  second\n \n\nthird".replace("\n", newline)
    (tmp_path / "train.txt.gz").write_bytes(gzip.compress(text.encode(encoding)))
    assert list(load_rows(str(tmp_path))["text"]) == ["first é\n  second", "third"]


def test_columns_are_renamed_and_a_displaced_one_is_kept(tmp_path):
    (tmp_path / "rows.csv").write_text("body,text\n007,old\n")
    assert load_rows(str(tmp_path / "rows.csv"), columns={"text": "body"})[0] == {"text": "007", "original_text": "old"}
