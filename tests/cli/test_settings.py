"""The user's settings are the ones that run: over a demo's, and a flag over a file."""

import json
import runpy

import pytest
import yaml

from hf_optim.scripts.arguments import parse_recipe
from hf_optim.scripts.commands import recipe_file
from tests import tiny
from tests.processes import ROOT

TRAINING = ("infifpo", "infifpo_pipeline", "hybrid_cot", "pro", "dpo", "pazo", "sft", "pretrain", "mat_agent")
TRAINING += ("exact_head", "constrained")


def parsed(name, *flags):
    """All that the recipe would run with."""
    parts = parse_recipe(list(map(str, flags)), name, runpy.run_path(str(recipe_file(name)))["ARGUMENTS"])
    return {key: value for part in parts for key, value in getattr(part, "to_dict", part.__dict__.copy)().items()}


def written(file, **settings):
    file.write_text(yaml.safe_dump(settings))
    return file


@pytest.mark.parametrize("name", TRAINING)
def test_own_data_gets_the_ordinary_defaults(name, tmp_path):
    demo = yaml.safe_load((ROOT / "recipes" / "configs" / f"{name}_demo.yaml").read_text())
    given = {"dataset_name": "mine.jsonl", "output_dir": "out"}
    given |= {"learning_rate": 1e-3} if name == "mat_agent" else {}  # for its new network
    spelt_out = written(tmp_path / "run.yaml", **given, **{k: demo[k] for k in demo.keys() & {"model_name_or_path"}})
    assert parsed(name, "--dataset_name", "mine.jsonl", "--output_dir", "out") == parsed(name, "--config", spelt_out)


@pytest.mark.parametrize(
    "command",
    [
        *((name, "--model_name_or_path") for name in (*TRAINING, "score", "order_examples") if name != "pretrain"),
        ("infifpo", "--source_models"),
        ("hybrid_cot", "--short_model_name_or_path"),
        ("pretrain", "--eval_dataset_name"),
        ("order_examples", "--examples"),
    ],
    ids=" ".join,
)
def test_own_models_never_get_the_demos_data(hf_optim, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="`dataset_name`"):
        hf_optim(*command, "./mine")


def test_other_flags_change_the_demo():
    run = parsed("sft", "--optimizer", "msam", "--output_dir", "out")
    assert (run["dataset_name"], run["max_steps"], run["optimizer"]) == ("generated:answers", 12, "msam")
    run = parsed("sft", "--num_train_epochs", 3, "--save_steps", 5)
    assert (run["dataset_name"], run["max_steps"], run["save_strategy"]) == ("generated:answers", -1, "steps")


@pytest.mark.parametrize(
    ("in_file", "flags", "expected"),
    [
        ({"max_steps": 9}, "--num_train_epochs 3", {"max_steps": -1}),
        ({"max_steps": 9}, "--num_train_epochs 3 --max_steps 4", {"max_steps": 4}),
        ({"logging_strategy": "epoch"}, "--logging_steps 3", {"logging_strategy": "steps"}),
        ({"eval_strategy": "epoch"}, "--eval_steps 3", {"eval_strategy": "steps"}),
        ({"load_in_4bit": True}, "--load_in_8bit", {"load_in_4bit": False}),
        ({"load_in_4bit": True}, "--load_in_8bit false", {"load_in_4bit": True}),
        ({"streaming": True}, "--dataset_streaming false", {"streaming": False}),
        ({"optimizer": "sara", "optimizer_kwargs": {"lr": 0.5}}, "--learning_rate 2e-5", {"learning_rate": 2e-5}),
        ({"remove_unused_columns": True}, "--no_remove_unused_columns", {"remove_unused_columns": False}),
    ],
)
def test_a_flag_beats_the_key_of_a_file_that_would_defeat_it(in_file, flags, expected, tmp_path):
    file = written(tmp_path / "run.yaml", model_name_or_path="org/model", **in_file)
    assert parsed("sft", "--config", file, *flags.split()).items() >= expected.items()


def test_a_flag_beats_a_files_loading_options(tmp_path):
    options = {"dtype": "float16", "subfolder": "best"}
    file = written(tmp_path / "run.yaml", model_name_or_path="org/model", model_init_kwargs=options)
    loading = parsed("sft", "--config", file, "--dtype", "bfloat16")["model_init_kwargs"]
    assert (loading["dtype"], loading["subfolder"]) == ("bfloat16", "best")


@pytest.mark.parametrize("flags", [("--dataset_name", "mine.txt"), ("--config", "run.yaml")])
def test_the_demos_study_is_not_run_on_own_data(hf_optim, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="--space"):
        hf_optim("tune", *flags)


def test_a_study_of_own_models_does_not_get_the_demos_data(hf_optim, tmp_path):
    study = written(tmp_path / "study.yaml", space={"model_name_or_path": ["./a", "./b"]}, budget=2)
    with pytest.raises(SystemExit, match="`dataset_name`"):
        hf_optim("tune", "sft", "--space", study, "--output_dir", tmp_path / "study")


@pytest.mark.parametrize(("searched", "flag"), [("num_train_epochs", "max_steps"), ("max_steps", "num_train_epochs")])
def test_a_flag_and_a_space_cannot_both_set_the_length(hf_optim, searched, flag, tmp_path):
    study = written(tmp_path / "study.yaml", space={searched: [1, 2]}, budget=2)
    with pytest.raises(SystemExit, match="`max_steps`"):
        hf_optim("tune", "pretrain", "--space", study, f"--{flag}", 1, "--output_dir", tmp_path / "study")


def test_a_study_of_the_epochs_is_not_cut_short_by_a_files_steps(hf_optim, saved, tmp_path):
    rows = tmp_path / "rows.jsonl"
    tiny.pairs(8, sides=("completion",)).to_json(rows)
    names = {"model_name_or_path": saved["pivot"], "dataset_name": str(rows), "eval_dataset_name": str(rows)}
    config = written(tmp_path / "run.yaml", **names, **tiny.settings(tmp_path, max_steps=1))
    study = written(tmp_path / "study.yaml", arms={"sft": {"space": {"num_train_epochs": [2]}}}, trials=1)
    hf_optim("tune", "--space", study, "--config", config, "--output_dir", tmp_path / "study")
    assert json.loads((tmp_path / "study" / "best" / "hf_optim_run.json").read_text())["steps"] == 4
