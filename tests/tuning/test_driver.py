"""Studies of a stock Trainer with a tiny network that has dropout."""

import errno
import os
import shutil
import signal
from dataclasses import replace
from itertools import count

import pytest
import torch
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend
from safetensors.torch import load_file
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed

from hf_optim.trainers.run_folder import check_before_scoring
from hf_optim.tuning import (
    Arm,
    FreezeThaw,
    GaussianProcessSampler,
    Study,
    Utility,
    driver,
    recorder,
    storage,
    tune_freeze_thaw,
    tune_max_ucb,
)
from hf_optim.tuning.study import losses_differ
from hf_optim.utils.folders import LOCK_NAME
from tests import forks, tiny

SPACE = {"learning_rate": {"low": 1e-4, "high": 0.3, "log": True}}
ROWS = [{"x": x, "labels": x.sum()} for x in torch.randn(24, 3, generator=torch.Generator().manual_seed(0))]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_optim.tuning.searches.draw_study", lambda *args: None)  # the command's tests draw

    def make(params, **changes):
        args = TrainingArguments(**tiny.settings(tmp_path, **{"num_train_epochs": 3, **params, **changes}))
        return Trainer(Net(), args, train_dataset=ROWS[:16], eval_dataset=ROWS[16:])

    return make


def script(monkeypatch, picks):
    def ask(self, running):
        return picks[len(self.history)] if len(self.history) < len(picks) else None

    monkeypatch.setattr(FreezeThaw, "ask", ask)


def timeless(study):
    return [replace(seen, seconds=0) for seen in study.observations]


def best_weights(folder):
    return {name: value.tolist() for name, value in load_file(folder / "best" / "model.safetensors").items()}


@pytest.mark.parametrize("changes", [{}, {"eval_strategy": "epoch"}, {"gradient_accumulation_steps": 2}])
@pytest.mark.parametrize("max_checkpoints", [1, 2])
def test_a_paused_trial_equals_an_unbroken_run(build, tmp_path, monkeypatch, changes, max_checkpoints):
    """Pauses fall within epochs and at their ends. With one checkpoint, the other trial's segment evicts it."""
    script(monkeypatch, [1, 1, 1, 0, 1, 1, 1])
    options = {"budget": 20, "segments": 6, "max_checkpoints": max_checkpoints}
    study = tune_freeze_thaw(lambda p: build(p, **changes), {"learning_rate": [0.0, 0.02]}, tmp_path / "s", **options)
    set_seed(0)
    unbroken = build({"learning_rate": 0.02}, **changes)
    unbroken.train()
    assert (study.best.trial, study.best.segment, study.best.value) == (1, 6, unbroken.evaluate()["eval_loss"])
    assert best_weights(tmp_path / "s") == {name: w.tolist() for name, w in unbroken.model.state_dict().items()}
    assert [seen.cost for seen in study.observations] == [1, 1, 1, 1, 4 if max_checkpoints == 1 else 1, 1, 1]


def test_a_model_that_is_saved_under_older_names_resumes_whole(build, tmp_path, monkeypatch):
    script(monkeypatch, [0, 0])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    rows = [{"pixel_values": torch.full((3, 4, 4), float(label)), "labels": label} for label in (0, 1) * 4]

    def build_vit(params):
        model = ViTForImageClassification(ViTConfig(image_size=4, patch_size=2, **sizes))
        return Trainer(model, build(params).args, train_dataset=rows, eval_dataset=rows)

    study = tune_freeze_thaw(build_vit, {"learning_rate": [0.01, 0.0]}, tmp_path / "s", budget=2, segments=2)
    set_seed(0)
    unbroken = build_vit({"learning_rate": 0.01})
    unbroken.train()
    assert study.observations[-1].value == unbroken.evaluate()["eval_loss"]


def test_disk_use_is_bounded(build, tmp_path, monkeypatch):
    script(monkeypatch, [0, 1, 2, 3, 4, 0, 0, 1])
    counts = []

    def watching(params):
        counts.append(len(list(tmp_path.glob("s/trials/*/checkpoint-*"))))
        return build(params)

    tune_freeze_thaw(watching, SPACE, tmp_path / "s", budget=20, segments=4, max_checkpoints=2)
    assert max(counts) == 2 and not list(tmp_path.glob("s/**/checkpoint-*"))


@pytest.mark.slow
def test_a_kill_at_any_point_changes_nothing(build, tmp_path, monkeypatch):
    def run(name):
        return tune_freeze_thaw(build, SPACE, tmp_path / name, budget=6, segments=3, pool_size=8, max_checkpoints=2)

    expected, calls = run("straight"), count()

    def fragile(function):
        def call(*args, **kwargs):
            if next(calls) == fatal:
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return call

    for owner, name in (
        (storage, "write_record"),
        (JournalFileBackend, "append_logs"),
        (recorder, "write_text"),
        (shutil, "rmtree"),
        (driver, "_save"),
    ):
        monkeypatch.setattr(owner, name, fragile(getattr(owner, name)))
    for fatal in count(1):  # noqa: B007
        calls = count()
        try:
            resumed = run("killed")
            break
        except KeyboardInterrupt:
            continue
    assert fatal > 4 and timeless(resumed) == timeless(expected) == timeless(Study.load(tmp_path / "killed"))
    assert best_weights(tmp_path / "killed") == best_weights(tmp_path / "straight")


def test_a_search_improves_stops_early_and_teaches_the_next(build, tmp_path):
    study = tune_freeze_thaw(build, SPACE, tmp_path / "s", budget=40, segments=3, utility=Utility(0.9))
    assert study.best.value < 0.2 * study.baseline and study.spent < 25 and "worth its cost" in study.stop_reason
    curves = Study.load(tmp_path / "s").curves
    assert curves.scores[study.best.trial, study.best.segment - 1] == study.best.score
    ways = {"t": {"sampler": GaussianProcessSampler([curves])}, "u": {"past": tmp_path / "s"}}
    by_hand, again = (
        tune_freeze_thaw(build, SPACE, tmp_path / name, budget=3, segments=3, seed=1, **way)
        for name, way in ways.items()
    )
    assert again.best.value < 0.3 * again.baseline and timeless(again) == timeless(by_hand)


def test_a_trainer_may_name_the_studys_folder(build, tmp_path):
    """A trainer that scores rows as it is built checks its `output_dir` then."""

    def checking(params):
        trainer = build(params, output_dir=str(tmp_path))
        trainer.args.overwrite_output_dir = False
        check_before_scoring(trainer.args, "dpo")
        return trainer

    assert tune_freeze_thaw(checking, SPACE, tmp_path, budget=1).best is not None


def test_costs_in_seconds(build, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "time", type("Clock", (), {"perf_counter": count(0, 7).__next__}))
    study = tune_freeze_thaw(build, SPACE, tmp_path / "s", budget=30, segments=3, cost="seconds")
    assert [seen.cost for seen in study.observations] == [7] * 4


def test_trials_that_crash_or_diverge_count_and_the_search_goes_on(build, tmp_path):
    def crashing(params):
        return build({"learning_rate": 1 / (2 - params["n"])})

    wild = Arm(lambda params: build({"learning_rate": 1e30}, optim="sgd", max_grad_norm=0))
    arms = {"crashing": Arm(crashing, {"n": [0, 2]}), "wild": wild, "adam": Arm(build, SPACE)}
    study = tune_max_ucb(arms, tmp_path / "s", trials=9)
    errors = sorted(seen.error.split(":")[0] for seen in study.observations if seen.error)
    assert errors == ["FloatingPointError", "ZeroDivisionError"] and len(study.observations) == 9
    assert study.best.value == min(seen.value for seen in study.observations if not seen.error)
    trainer = build({})
    trainer.model.load_state_dict(load_file(tmp_path / "s" / "best" / "model.safetensors"))
    assert trainer.evaluate()["eval_loss"] == study.best.value


def test_a_full_disk_is_not_held_against_a_configuration(build, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Trainer, "_save_checkpoint", full)
    with pytest.raises(OSError, match="No space"):
        tune_freeze_thaw(build, SPACE, tmp_path / "s", budget=3, segments=3)
    assert not Study.load(tmp_path / "s").observations


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"metric": "eval_los"}, {}, "Did you mean `eval_loss`"),
        ({"segments": 13}, {}, "12 optimizer steps"),
        ({"greater_is_better": True}, {}, "`bounds`"),
        ({"cost": "hours"}, {}, "cost"),
        ({}, {"save_only_model": True}, "save_only_model"),
    ],
)
def test_bad_input_is_refused_before_the_first_trial(build, tmp_path, options, changes, message):
    with pytest.raises(ValueError, match=message):
        tune_freeze_thaw(lambda p: build(p, **changes), SPACE, tmp_path / "s", budget=5, **options)
    assert not list(tmp_path.glob("s/*.json")) and not (tmp_path / "s" / "trials").exists()


def test_another_study_is_not_mixed_into_a_folder(build, tmp_path):
    tune_freeze_thaw(build, SPACE, tmp_path, budget=1)
    with pytest.raises(ValueError, match="differs in `weight_decay`"):
        tune_freeze_thaw(lambda p: build(p, weight_decay=0.1), SPACE, tmp_path, budget=1)
    with FileLock(tmp_path / LOCK_NAME), pytest.raises(ValueError, match="Another process"):
        tune_freeze_thaw(build, SPACE, tmp_path, budget=1)


def test_training_anew_stays_within_the_budget(build, tmp_path, monkeypatch):
    script(monkeypatch, [0, 0, 1, 0])
    study = tune_freeze_thaw(build, SPACE, tmp_path, budget=5, max_checkpoints=1)
    assert study.spent == 3 and "anew" in study.stop_reason
    assert tune_freeze_thaw(build, SPACE, tmp_path, budget=6).spent == 6


def test_a_damaged_journal_is_refused(tmp_path):
    (tmp_path / "study.json").write_text("{")
    with pytest.raises(ValueError, match="damaged"):
        Study.load(tmp_path)


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock"}


def search(kind, build, space, folder, **options):
    if kind == "max_ucb":
        return tune_max_ucb({"only": Arm(build, space)}, folder, trials=2, **options)
    return tune_freeze_thaw(build, space, folder, budget=2, segments=1, **options)


each_searcher = pytest.mark.parametrize("kind", ["freeze_thaw", "max_ucb"])


@each_searcher
@pytest.mark.parametrize("name", ["best.yaml", "study.png", "best/notes.txt", "config.json"])
def test_a_strangers_files_are_refused_before_any_work(kind, name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"{name.split('/')[0]}.*overwrite_output_dir"):
        search(kind, lambda params: pytest.fail("It began to work."), SPACE, tmp_path)
    assert files_in(tmp_path) == {tmp_path / name: b"mine"}


@each_searcher
def test_another_study_is_replaced_only_on_request(kind, build, tmp_path):
    folder, other = tmp_path / "s", {"weight_decay": [0.1, 0.9]}
    first = search(kind, build, SPACE, folder)
    (folder / "notes.txt").write_text("mine")
    before = files_in(folder)
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        search(kind, build, other, folder)
    assert files_in(folder) == before
    assert search(kind, build, SPACE, folder, overwrite_output_dir=True).observations == first.observations
    assert set(search(kind, build, other, folder, overwrite_output_dir=True).best.params) == {"weight_decay"}
    assert (folder / "notes.txt").exists()


@each_searcher
def test_trials_that_all_score_the_same_have_no_winner(kind, build, tmp_path, caplog):
    study = search(kind, lambda params: build({}), SPACE, tmp_path)
    assert study.best is None and Study.load(tmp_path).best is None and "scored the same" in caplog.text
    assert not list(tmp_path.glob("best*")) and (tmp_path / "tied" / "model.safetensors").exists()


def test_longer_training_breaks_no_tie_but_a_later_trial_does(build, tmp_path, monkeypatch):
    def run(picks):
        script(monkeypatch, picks)
        space, rates = {"n": [0, 1, 2]}, [0.02, 0.02, 0.0]
        return tune_freeze_thaw(
            lambda p: build({"learning_rate": rates[p["n"]]}), space, tmp_path, budget=9, segments=2
        )

    assert run([0, 1, 0]).best is None
    assert run([0, 1, 0, 2]).best.trial == 0 and best_weights(tmp_path) and not (tmp_path / "tied").exists()


def test_an_edited_file_among_the_choices_is_noticed(build, tmp_path):
    files = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for file, rate in zip(files, ("0.01", "0.02"), strict=True):
        file.write_text(rate)

    def run():
        reading = lambda params: build({"learning_rate": float(params["file"].read_text())})  # noqa: E731
        return search("freeze_thaw", reading, {"file": files}, tmp_path / "s")

    assert run().observations == run().observations
    files[1].write_text("0.03")
    with pytest.raises(ValueError, match=r"differs in `files\.file`"):
        run()


def test_an_edited_metric_is_noticed(build, tmp_path):
    def scaled(factor):
        def make(params):
            trainer = build(params)
            evaluate = trainer.evaluate
            trainer.evaluate = lambda: {"eval_loss": factor * evaluate()["eval_loss"]}
            return trainer

        return make

    search("freeze_thaw", scaled(1), SPACE, tmp_path)
    with pytest.raises(ValueError, match="eval_loss"):
        search("freeze_thaw", scaled(2), SPACE, tmp_path)


@each_searcher
def test_losses_that_do_not_compare_need_a_named_metric(kind, build, tmp_path):
    with pytest.raises(ValueError, match="`metric`"):
        search(kind, build, {"label_smoothing_factor": [0.0, 0.1]}, tmp_path)


def test_a_stock_trainers_secrets_stay_out_of_a_study(build, tmp_path):
    def secretive(params):
        if params["optim_args"] == "n=1":
            raise OSError("Cannot reach https://me:s3cr3t@host/data")
        return build({}, hub_token="s3cr3t", liger_kernel_config={"key": "s3cr3t"})

    space = {"optim_args": ["n=0", "n=1"], "extra": [{"password": "s3cr3t"}]}
    for _ in range(2):
        study = search("max_ucb", secretive, space, tmp_path)
        assert study.best.params["extra"] == {"password": "s3cr3t"}
    assert (tmp_path / "best" / "training_args.bin").exists()
    assert [file for file, content in files_in(tmp_path).items() if b"s3cr3t" in content] == []


@each_searcher
def test_a_resumed_study_may_widen_a_range(kind, build, tmp_path, caplog):
    def run(low, high, count):
        space = {"learning_rate": {"low": low, "high": high, "log": True}}
        if kind == "max_ucb":
            return tune_max_ucb({"only": Arm(build, space)}, tmp_path, trials=count)
        return tune_freeze_thaw(build, space, tmp_path, budget=count, segments=1, pool_size=2)

    first = run(1e-4, 2e-4, 2)
    run(1e-6, 0.1, 2)  # with nothing left to spend
    for _ in range(2):
        wider = run(1e-6, 0.1, 4)
        assert wider.observations[:2] == first.observations and wider.pool[:2] == first.pool
        assert [1e-4 <= seen.params["learning_rate"] <= 2e-4 for seen in wider.observations[2:]] == [False] * 2
    assert Study.load(tmp_path) == wider
    assert caplog.text.count("No trial has tried the new part of the range of `learning_rate`") == 1
    with pytest.raises(ValueError, match=r"differs in `space\S*low`.*narrow no range"):
        run(1e-5, 0.1, 4)


def test_the_hp_space_of_hyperparameter_search_serves(build, tmp_path):
    def hp_space(trial):
        if trial.suggest_categorical("optim", ["sgd", "adamw_torch"]) == "sgd":
            return {"optim": "sgd", "learning_rate": 10.0 ** trial.suggest_int("exponent", -3, -2)}
        return {"optim": "adamw_torch", "learning_rate": 0.03}

    study = tune_freeze_thaw(build, hp_space, tmp_path, budget=9, segments=1)
    tried = sorted(tuple(seen.params.values()) for seen in study.observations)
    assert tried == [("adamw_torch", 0.03), ("sgd", 0.001), ("sgd", 0.01)]
    assert len({seen.value for seen in study.observations}) == 3


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == self.step


@pytest.mark.slow
@each_searcher
def test_workers_share_a_study_and_outlive_a_kill(kind, build, tmp_path):
    """The first worker dies within its second job. Each result must be that of an unbroken run."""

    def work(fatal=None):
        builds = count()

        def fragile(params):
            trainer = build(params)
            if next(builds) == fatal:
                trainer.evaluate = lambda: os.kill(os.getpid(), signal.SIGKILL)
            return trainer

        if kind == "max_ucb":
            return tune_max_ucb({"only": Arm(fragile, SPACE)}, tmp_path / "s", trials=12, storage=url)
        return tune_freeze_thaw(fragile, SPACE, tmp_path / "s", budget=12, segments=3)

    url = f"sqlite:///{tmp_path}/s.db" if kind == "max_ucb" else None
    assert forks.wait([forks.fork(lambda: work(2)), forks.fork(work), forks.fork(work)]) == [-signal.SIGKILL, 0, 0]
    study = Study.load(tmp_path / "s", storage=url)
    assert len({(seen.trial, seen.segment) for seen in study.observations}) == study.spent == 12
    for seen in study.observations:
        set_seed(0)
        trainer = build(seen.params)
        trainer.add_callback(StopAt(4 * seen.segment if kind == "freeze_thaw" else 12))
        trainer.train()
        assert seen.value == trainer.evaluate()["eval_loss"]
    trainer.model.load_state_dict(load_file(tmp_path / "s" / "best" / "model.safetensors"))
    assert trainer.evaluate()["eval_loss"] == study.best.value
    assert not list(tmp_path.glob("s/_best*")) + list(tmp_path.glob("s/**/checkpoint-*"))


def test_mat_agent_needs_a_named_metric():
    assert losses_differ([{"class": "MATAgentTrainer", "args": {}}], ["learning_rate"])
    assert not losses_differ([{"class": "Trainer", "args": {}}], ["learning_rate"])
