"""The recipes as scripts that users copy and edit, and the flags that their help offers."""

import ast
import copy
import json
import re
import runpy
import sys
from importlib import import_module

import pytest
from datasets import Dataset
from safetensors.torch import load_file

from hf_optim.scripts import parse_recipe
from hf_optim.scripts.commands import REFUSED_FLAGS, recipe_file, tunable_recipes
from tests import tiny
from tests.api.surface import parser_of
from tests.processes import ROOT

PUBLIC = ("hf_optim", "hf_optim.pipelines", "hf_optim.scripts", "hf_optim.tasks", "hf_optim.trainers")
ADDITIONS = """
from dataclasses import dataclass


@dataclass
class VoteArguments:
    winner_column: str = "winner"


def to_pair(row, column):
    winner = int(row[column])
    return {"prompt": row["ask"], "chosen": row["options"][winner], "rejected": row["options"][1 - winner]}


"""
MAPPING = "rows.map(to_pair, fn_kwargs={'column': votes.winner_column}, remove_columns=rows.column_names)"
# What is added after each of these pieces of the script.
EDITS = {
    "DPOConfig, ModelConfig": ", VoteArguments",
    "model_args: ModelConfig": ", votes",
    "    script_args, training_args, model_args": ", votes",
    "make_trainer(script_args, training_args, model_args": ", votes",
    "training_args.seed": f", transform=lambda rows: {MAPPING}",
}


@pytest.fixture
def edited_copy(saved, tmp_path, monkeypatch):
    """Runs a copy of dpo.py that has a fourth dataclass, and that maps votes to pairs."""
    script = recipe_file("dpo").read_text().replace("ARGUMENTS =", f"{ADDITIONS}ARGUMENTS =")
    for piece, addition in EDITS.items():
        assert script.count(piece) == 1
        script = script.replace(piece, piece + addition)
    (tmp_path / "my_dpo.py").write_text(script)
    votes = [{"ask": row["prompt"], "options": [row["rejected"], row["chosen"]], "vote": 1} for row in tiny.pairs(8)]
    Dataset.from_list(votes).to_json(tmp_path / "votes.jsonl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hf_optim.trainers.recorder.has_curves", lambda history: False)  # drawing is slow
    fixed = f"--model_name_or_path {saved['pivot']} --dataset_name votes.jsonl --test_split_size 2 --output_dir out"

    def run(flags):
        monkeypatch.setattr(sys, "argv", f"my_dpo.py {fixed} --max_steps 1 --save_strategy no {flags}".split())
        runpy.run_path("my_dpo.py", run_name="__main__")

    return run


def test_a_copy_maps_another_schema_and_takes_a_fourth_dataclass(edited_copy, hf_optim, saved, tmp_path, capsys):
    edited_copy("--winner_column vote --dtype bfloat16")
    assert "Held-out preference accuracy" in capsys.readouterr().out
    record = json.loads((tmp_path / "out" / "hf_optim_run.json").read_text())
    assert (record["train_rows"], record["results"]["eval"]["rows"], record["dataset"]) == (6, 2, "votes.jsonl")
    assert {str(weight.dtype) for weight in load_file("out/model.safetensors").values()} == {"torch.bfloat16"}
    edited_copy("--winner_column vote --dtype bfloat16")
    assert "is done" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="dataset_columns"):
        hf_optim("dpo", "--model_name_or_path", saved["pivot"], "--dataset_name", "votes.jsonl", "--output_dir", "new")


def test_the_users_error_keeps_its_traceback_and_ours_is_one_line(edited_copy):
    with pytest.raises(ValueError, match="invalid literal") as raised:
        edited_copy("--winner_column ask")
    assert raised.traceback[-1].name == "to_pair"
    with pytest.raises(SystemExit, match=r"^error: [^\n]*`merge_adapter`[^\n]*$"):
        edited_copy("--winner_column vote --merge_adapter")


@pytest.mark.parametrize("file", sorted((ROOT / "recipes").glob("*.py")), ids=lambda file: file.stem)
def test_a_recipe_uses_only_public_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hf_optim"):
            assert node.module in PUBLIC or node.module.startswith("hf_optim.solvers")
            assert {name.name for name in node.names} <= set(import_module(node.module).__all__)
        assert not (isinstance(node, ast.Import) and any("hf_optim" in name.name for name in node.names))
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))


def listed_flags(command):
    return set(re.findall(r"--(\w+)", parser_of(command).format_help()))


def another_value(value):
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int | float) else "other"


@pytest.mark.parametrize("command", [*tunable_recipes(), "hybrid_cot", "infifpo_pipeline"])
def test_the_help_lists_no_option_that_the_config_refuses(command, tmp_path):
    classes = tuple(parser_of(command).dataclass_types)
    config = parse_recipe(["--output_dir", str(tmp_path)], command, classes)[1]
    refused = set()
    for name in config.to_dict():
        trial = copy.copy(config)
        setattr(trial, name, another_value(getattr(config, name)))
        try:
            trial._check()
        except Exception as error:  # most of these values are invalid
            if re.match(rf"`{name}\b.* is not supported: ", str(error)):
                refused.add(name)
    assert "parallelism_config" in refused and not refused & listed_flags(command)


@pytest.mark.parametrize("command", [name for name, flags in REFUSED_FLAGS.items() if "streaming" in flags])
def test_the_help_offers_no_stream_where_it_is_refused(hf_optim, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="`dataset_streaming`"):
        hf_optim(command, "--dataset_streaming")
    assert not {"streaming", "dataset_streaming"} & listed_flags(command)
