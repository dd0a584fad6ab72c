import io
import sys
from contextlib import suppress
from threading import Event, Thread

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from hf_optim.cli import tune, workers
from hf_optim.tuning import Study, TransformerSampler
from hf_optim.utils.files import shipped
from tests.processes import ROOT

RATE = {"learning_rate": {"low": "1e-4", "high": "1e-2", "log": True}}


@pytest.fixture
def study(hf_optim, config, tmp_path):
    """Runs the command on a study's file and the tiny run's config."""

    def run(*arguments, **plan):
        (tmp_path / "space.yaml").write_text(yaml.safe_dump(plan, sort_keys=False))
        flags = "--space", tmp_path / "space.yaml", "--config", config(source_models=None)
        return hf_optim("tune", *arguments, *flags, "--output_dir", tmp_path / "study")

    return run


def test_freeze_thaw_leaves_a_model_that_its_config_trains_again(study, hf_optim, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("2\n" * 20))
    space = {"learning_rate": ["1e-3", "2e-3"], "optimizer_kwargs.rho": [0.05]}
    flags = (
        "pro",
        "--optimizer",
        "msam",
        "--hub_token",
        "hf_secret",
        "--eval_dataset_name",
        tmp_path / "data/train.jsonl",
    )
    flags += "--model_init_kwargs", '{"token": "hf_secret"}'
    monkeypatch.setenv("SOME_TOKEN", "")  # so that it is undone
    plan = {"space": space, "budget": 4, "segments": 2, "utility": {"choices": "ask"}}
    plan["settings"] = {"env": {"SOME_TOKEN": "hf_secret"}}
    printed = study(*flags, **plan)
    folder = tmp_path / "study"
    assert "your utility is score\n" in printed and "after segment 2 of 2" in printed
    assert (folder / "study.png").read_bytes().startswith(b"\x89PNG") and (folder / "best" / "README.md").exists()
    assert not any(b"hf_secret" in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    hf_optim("pro", "--config", folder / "best_config.yaml")
    tuned, again = (load_file(folder / name / "model.safetensors") for name in ("best", "rerun"))
    assert all(torch.equal(tuned[name], again[name]) for name in again)
    assert study(*flags, **plan).endswith(printed[-300:])


@pytest.mark.slow
def test_a_transformer_is_fitted_to_a_past_study_and_serves_the_next(study, tmp_path, monkeypatch):
    fit = TransformerSampler.fit
    monkeypatch.setattr(
        TransformerSampler, "fit", lambda past, **options: fit(past, max_steps=2, hidden_size=8, **options)
    )
    plan = {"recipe": "dpo", "space": RATE, "budget": 1, "segments": 2, "pool_size": 4}
    study(**plan)
    past = (tmp_path / "study").rename(tmp_path / "past")
    study(**plan, past=[str(past)], sampler="transformer")
    # The last segment stays unspent if the sampler wants a trial that must be trained anew.
    printed = study(**{**plan, "budget": 3}, sampler=str(tmp_path / "study" / "sampler"))
    assert "Cost in segments: 2." in printed or "Cost in segments: 3." in printed
    with pytest.raises(SystemExit, match="has `metric: eval_loss`"):
        study(**plan, past=[str(past)], metric="preference_accuracy")
    with pytest.raises(SystemExit, match="another space"):
        study(**{**plan, "space": {"beta": [0.1, 0.2]}}, past=[str(past)])


@pytest.mark.slow
def test_max_ucb_chooses_among_the_three_methods(study, saved, tmp_path):
    arms = {"dpo": None, "pro": {}, "fusion": {"recipe": "infifpo", "settings": {"source_models": [saved["gpt2"]]}}}
    printed = study(arms=arms, space=RATE, trials=4, metric="preference_accuracy", bounds=[0, 1])
    found = Study.load(tmp_path / "study")
    assert [seen.arm for seen in found.observations][:3] == list(arms)
    assert not any(seen.error for seen in found.observations) and f"of the arm {found.best.arm}" in printed
    assert yaml.safe_load((tmp_path / "study" / "best.yaml").read_text())["params"] == found.best.params


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"space": {"learning_rat": [1, 2]}}, "Did you mean `learning_rate`"),
        ({"space": {"beta": {"low": 0, "high": 1}}}, "allows `beta: 0.0`"),
        ({"space": {"max_length": {"low": 10.5, "high": 20}}}, "whole number"),
        ({"space": {"lr_scheduler_type": ["cosine", "sine"]}}, "allows `lr_scheduler_type: sine`"),
        ({"space": {"optimizer_kwargs.rank": [2, 0]}, "settings": {"optimizer": "sara"}}, "`rank` must be"),
        ({"space": {"output_dir": ["a", "b"]}}, "cannot have `output_dir`"),
        ({"metric": "accuracy"}, "reports no `eval_accuracy`.*eval_preference_accuracy"),
        ({"space": {"per_device_train_batch_size": [4, 0]}}, "at least 1"),
        ({"space": {"per_device_train_batch_size": [4, 8]}}, "1 optimizer steps"),
        ({"space": {"lora_r": [2, 4]}}, "without `use_peft`"),
        ({"settings": {"learning_rate": 0.1}}, "both in `settings` and in `space`"),
        ({"bounds": ["1e-1", "1e-3"], "past": None}, r"`bounds` must be two numbers.*\[0.1, 0.001\]"),
        ({"space": {"beta": [0.1, 0.2]}}, "Set `metric`"),
        ({"space": {"test_split_size": [0.25, 0.5]}}, "eval_dataset_name"),
        ({"workers": 2}, "the flag `--workers`"),
        ({"budgett": 3}, "Did you mean `budget`"),
        ({"budget": None}, "lacks `budget`"),
        ({"recipe": "hybrid_cot"}, "must be one of"),
        ({"utility": {"penalty": 5}}, "scores lie between"),
        ({"settings": {"push_to_hub": True}}, "push_to_hub"),
    ],
)
def test_bad_input_is_refused_before_the_first_trial(study, tmp_path, plan, message):
    with pytest.raises(SystemExit, match=message):
        study(**{"recipe": "pro", "space": RATE, "budget": 2, "segments": 2, **plan})
    assert not list(tmp_path.glob("study/trials/*"))


def test_each_arm_is_what_its_name_and_settings_say(study, monkeypatch):
    arms = {"dpo": {}, "pro": {}, "slow": {"settings": {"learning_rate": 1e-6}}}
    with pytest.raises(SystemExit, match="`dpo` and `twin` are the same"):
        study("dpo", arms={**arms, "twin": {}}, space=RATE, trials=4)
    with pytest.raises(SystemExit, match="would override what the arm `slow` says"):
        study("dpo", "--learning_rate", 0.1, arms=arms, trials=4)
    with pytest.raises(SystemExit, match="belongs to the study"):
        study("dpo", "--trials", 4, arms=arms)
    monkeypatch.setattr("hf_optim.tuning.tune_max_ucb", lambda arms, *args, **kwargs: sys.exit(arms))
    with pytest.raises(SystemExit) as stop:
        study("dpo", arms=arms, space=RATE, trials=4)
    made = [(arm.candidate.name, list(arm.space)) for arm in stop.value.code.values()]
    assert made == [("dpo", ["learning_rate"]), ("pro", ["learning_rate"]), ("dpo", [])]


@pytest.mark.slow
def test_a_tie_names_no_winner_and_another_study_needs_the_flag(study, tmp_path):
    plan = {"recipe": "pro", "budget": 2, "segments": 1}
    assert "no winner" in study(**plan, space={"logging_steps": [1, 2]})
    assert not list(tmp_path.glob("study/best*")) and (tmp_path / "study" / "study.png").exists()
    with pytest.raises(SystemExit, match="overwrite_output_dir"):
        study(**plan, space=RATE)
    study("--overwrite_output_dir", **plan, space=RATE)
    assert (tmp_path / "study" / "best_config.yaml").exists() and not (tmp_path / "study" / "tied").exists()


def test_a_guess_at_the_flag_for_workers_is_answered(hf_optim):
    with pytest.raises(SystemExit, match="Did you mean `--workers`"):
        hf_optim("tune", "--num_workers", "2")


def test_a_key_that_stands_twice_is_refused(hf_optim, tmp_path):
    (tmp_path / "space.yaml").write_text("space: {beta: [1, 2]}\nbudget: 3\nspace: {seed: [1, 2]}\n")
    with pytest.raises(SystemExit, match=r"(?s)`space` stands twice.*line 3"):
        hf_optim("tune", "pro", "--space", tmp_path / "space.yaml")


@pytest.mark.parametrize("file", sorted(shipped("recipes").glob("configs/tune_*.yaml")), ids=lambda file: file.stem)
def test_the_shipped_studies_pass_the_checks(file, tmp_path, monkeypatch):
    def stop(*args, **kwargs):
        raise StopIteration

    monkeypatch.setattr("hf_optim.tuning.driver.Driver.probe", stop)
    with pytest.raises(StopIteration):
        tune.main(["--space", str(file), "--output_dir", str(tmp_path)])


def test_each_worker_gets_a_device_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    assert [entry["CUDA_VISIBLE_DEVICES"] for entry in workers.environments(2)] == ["5", "2"]
    with pytest.raises(ValueError, match="there are 3"):
        workers.environments(4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [entry["CUDA_VISIBLE_DEVICES"] for entry in workers.environments(2)] == ["0", "1"]


@pytest.mark.parametrize(
    ("ending", "message"), [("sys.exit('bad input')", "^1$"), ("os.kill(os.getpid(), 9)", "All workers were killed")]
)
def test_workers_that_fail_end_the_command_with_one_message(hf_optim, monkeypatch, capsys, ending, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(workers, "_COMMAND", (sys.executable, "-S", "-c", f"import os, sys; {ending}"))
    with pytest.raises(SystemExit, match=message):
        hf_optim("tune", "--workers", 2)
    assert capsys.readouterr().err.count("bad input") == ending.count("bad input")


@pytest.mark.slow
def test_the_worker_that_is_shown_may_be_killed(study, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    killed, done = [], Event()

    def kill_within_a_segment():
        while not killed and not done.wait(0.02):
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    is_training = any(file.path.endswith("output.log") for file in child.open_files())
                    if is_training and child.environ().get("HF_OPTIM_WORKER") == "0":
                        child.kill()
                        killed.append(child)

    Thread(target=kill_within_a_segment, daemon=True).start()
    try:
        printed = study("pro", "--workers", 2, space=RATE, budget=8, segments=2)
    finally:
        done.set()
    assert killed and printed.count("Cost in segments: 8.") == 1
    assert (tmp_path / "study" / "best_config.yaml").exists()
