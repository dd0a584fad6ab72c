"""Markers are planted in every free-form setting, and every byte that is saved or pushed is searched for them."""

import json
import re
import shutil
from dataclasses import MISSING, fields
from pathlib import Path

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file
from transformers import TrainerCallback
from trl import DPOConfig

import hf_optim as package
from hf_optim import PROTrainer
from tests import tiny

SECRET = "s3cr3t"
PROXIES = {"https": f"http://me:{SECRET}-proxy@127.0.0.1:9"}


def planted(tmp_path, **changes):
    return tiny.settings(
        tmp_path,
        **{
            "model_init_kwargs": {"proxies": PROXIES, "token": f"{SECRET}-token", "cache_dir": str(tmp_path / "hf")},
            "hub_token": f"{SECRET}-hub",
            "run_name": f"{SECRET}-run",
            "project": f"{SECRET}-project",
            "optim_args": f"password={SECRET}",
            "liger_kernel_config": {"never_read": [{"note": SECRET, f"https://me:{SECRET}@host/": 1}]},
            **changes,
        },
    )


def leaks(files, *markers):
    return sorted({name for name, content in files for marker in markers if str(marker).encode() in content})


def on_disk(folder):
    return [(str(file), file.read_bytes()) for file in folder.rglob("*") if file.is_file()]


class Board(TrainerCallback):
    """Writes what TensorBoard's callback does, where that does, and keeps what other trackers are given."""

    def on_train_begin(self, args, state, control, model=None, **kwargs):

        Path(args.output_dir, "runs").mkdir(exist_ok=True)
        Path(args.output_dir, "runs", "events.out.tfevents.1").write_text(
            args.to_json_string() + model.config.to_json_string()
        )
        self.given = str([args.to_dict(), args.to_sanitized_dict()])


@pytest.mark.parametrize("has_adapter", [False, True])
def test_no_secret_is_saved_and_no_path_is_pushed(has_adapter, saved, tmp_path, stand_in, hf_optim):
    pivot, out, board = shutil.copytree(saved["pivot"], tmp_path / "pivot"), tmp_path / "out", Board()
    out.mkdir()
    for name in ("run.yaml", ".env", "private.jsonl"):  # the user's own
        (out / name).write_text("pr1vate")
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True}
    args = DPOConfig(**planted(tmp_path, push_to_hub=True, hub_strategy="all_checkpoints", **options))
    args.my_password = SECRET
    adapter = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM") if has_adapter else None
    rows = {"train_dataset": tiny.pairs(4), "eval_dataset": tiny.pairs(4)}
    trainer = PROTrainer(str(pivot), args=args, peft_config=adapter, callbacks=[board], **rows)
    trainer.train()
    trainer.save_model()
    rows["eval_dataset"].to_json(tmp_path / "pairs.jsonl")
    printed = hf_optim("evaluate", out, "--preferences", tmp_path / "pairs.jsonl")
    trainer.push_to_hub(dataset_name=f"https://me:{SECRET}@host/data.jsonl?signature={SECRET}")

    pushed = dict(stand_in.uploads)
    expected = {
        "training_args.bin",
        "runs/events.out.tfevents.1",
        "hf_optim_evaluation.json",
        "checkpoint-1/trainer_state.json",
    }
    assert expected <= pushed.keys() and stand_in.authorizations - {None} == {f"Bearer {SECRET}-hub"}
    assert leaks(on_disk(out), SECRET) == [] and SECRET not in board.given
    assert leaks(stand_in.uploads, SECRET, tmp_path, "pr1vate") == []
    assert not re.search(rb"<withheld \w", b"".join(content for _, content in stand_in.uploads))
    assert not list(out.glob("_pushing*"))
    # On this machine, the paths still serve.
    assert f"Before: {pivot}" in printed and trainer.args.model_init_kwargs["proxies"] == PROXIES
    assert torch.load(out / "training_args.bin", weights_only=False).learning_rate == args.learning_rate
    if has_adapter:
        AutoPeftModelForCausalLM.from_pretrained(out)
        assert json.loads(pushed["adapter_config.json"])["base_model_name_or_path"] == "./pivot"


@pytest.fixture
def recipe(saved, tmp_path, monkeypatch):
    """Writes a config with the markers that a recipe can run with."""
    tiny.pairs(8).to_json(tmp_path / "pairs.jsonl")
    environment = {"DATABASE_URL": f"postgres://me:{SECRET}@host/db", "PIN": 918273645, "OMP_NUM_THREADS": "1"}
    for name in environment:
        monkeypatch.setenv(name, "1")  # so that it is undone

    def write(**changes):
        data = {"dataset_name": str(tmp_path / "pairs.jsonl"), "eval_dataset_name": str(tmp_path / "pairs.jsonl")}
        settings = planted(tmp_path, model_name_or_path=saved["pivot"], env=environment, **data, **changes)
        (tmp_path / "run.yaml").write_text(yaml.safe_dump({k: v for k, v in settings.items() if v is not None}))
        return tmp_path / "run.yaml"

    return write


def test_a_study_holds_no_secret_and_its_config_still_runs(recipe, hf_optim, tmp_path):
    (tmp_path / "space.yaml").write_text("{space: {learning_rate: [0.001, 0.01]}, budget: 2, segments: 1}")
    folder, config = tmp_path / "study", recipe(liger_kernel_config=None)
    printed = hf_optim("tune", "pro", "--space", tmp_path / "space.yaml", "--config", config, "--output_dir", folder)
    assert leaks(on_disk(folder), SECRET, 918273645) == [] and SECRET not in printed
    assert "env.DATABASE_URL" in printed and "model_init_kwargs.proxies" in printed
    assert yaml.safe_load((folder / "best_config.yaml").read_text())["env"] == {"OMP_NUM_THREADS": "1"}
    with pytest.raises(SystemExit, match="--optim_args"):  # it might have changed the result
        hf_optim("pro", "--config", folder / "best_config.yaml")
    hf_optim("pro", "--config", folder / "best_config.yaml", "--optim_args", f"password={SECRET}")
    tuned, again = (load_file(folder / name / "model.safetensors") for name in ("best", "rerun"))
    assert all(torch.equal(tuned[name], again[name]) for name in again)


def test_a_resume_notices_withheld_text_but_not_a_new_password(recipe, hf_optim, tmp_path):
    options = {"save_strategy": "epoch", "use_peft": True}
    hf_optim("pro", "--config", recipe(**options))
    access = {"proxies": {"https": "http://me:new@127.0.0.1:9"}, "cache_dir": str(tmp_path / "hf")}
    assert "is done" in hf_optim("pro", "--config", recipe(**options, model_init_kwargs=access, hub_token="new"))
    with pytest.raises(SystemExit, match="optim_args"):
        hf_optim("pro", "--config", recipe(**options, optim_args="password=other"))


def test_a_pushed_checkpoint_resumes_and_an_older_save_is_cleaned(recipe, hf_optim, tmp_path, stand_in):
    options = {"save_strategy": "steps", "save_steps": 1, "use_peft": True, "hub_strategy": "all_checkpoints"}
    hf_optim("pro", "--config", recipe(**options), "--push_to_hub")
    for name, content in stand_in.uploads:
        (tmp_path / "hub" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "hub" / name).write_bytes(content)
    flags = "--output_dir", tmp_path / "again", "--resume_from_checkpoint", tmp_path / "hub" / "checkpoint-1"
    hf_optim("pro", "--config", recipe(**options), *flags)
    first, again = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("out", "again"))
    assert all(torch.equal(first[name], again[name]) for name in first)

    record = tmp_path / "out" / "hf_optim_run.json"
    record.write_text(re.sub(r'"run_name": "[^"]*"', f'"run_name": "{SECRET}"', record.read_text()))
    torch.save(SECRET, tmp_path / "out" / "training_args.bin")
    assert "is done" in hf_optim("pro", "--config", recipe(**options), "--push_to_hub")
    assert leaks(stand_in.uploads, SECRET, 918273645, tmp_path) == []


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("https://me:s3cr3t@host:8/a/b.jsonl?key=s3cr3t#s3cr3t", "https://host:8/a/b.jsonl"),
        ("http://s3cr3t@host", "http://host"),
        ("http://me:s3@cr3t@host/a", "http://host/a"),
        ("http://me:12/s3cr3t@host/a", "http://..."),
        ("http://s3cr3t:12#x@host/a", "http://..."),
        ("https://host/a?mail=a@b.org&key=s3cr3t", "https://..."),
        ("org/a + s3://me:s3cr3t@bucket/b", "org/a + s3://bucket/b"),
    ],
)
def test_a_url_keeps_only_its_host_and_path(name, kept):
    from hf_optim.utils.secrets import recordable

    assert recordable({"dataset_name": name}) == {"dataset_name": kept} == recordable({"dataset_name": kept})


def test_only_paths_are_cut_in_another_librarys_file():
    from hf_optim.utils.secrets import without_paths

    config = {"_name_or_path": "org/name", "eos_token": "</s>", "id2label": {"0": "/m/09x0r"}}
    assert without_paths({**config, "vocab_file": "/home/Jo Doe/v.txt"}) == {**config, "vocab_file": "./v.txt"}


def test_no_default_or_choice_of_ours_is_withheld():
    """A new option with text belongs in the allow-list, or cards and `best_config.yaml` would lack it."""
    import runpy

    from hf_optim.scripts.commands import tunable_recipes
    from hf_optim.utils.secrets import is_withheld, recordable

    classes = {getattr(package, name) for name in package.__all__ if name.endswith("Config")}
    classes |= {kind for file in tunable_recipes().values() for kind in runpy.run_path(str(file))["ARGUMENTS"]}
    withheld = set()
    for option in (option for kind in classes for option in fields(kind)):
        default = option.default if option.default_factory is MISSING else option.default_factory()
        values = [None if default is MISSING else default, *option.metadata.get("choices", ())]
        withheld |= {option.name} if is_withheld(recordable({option.name: values})) else set()
    assert withheld == {"project"}
