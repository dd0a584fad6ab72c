import json
import math
import sys

import numpy as np
import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import LoraConfig
from sklearn.metrics import average_precision_score, f1_score
from torch import nn
from torch.testing import assert_close
from transformers import (
    ResNetConfig,
    ResNetForImageClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    ViTConfig,
    ViTForImageClassification,
    set_seed,
)

from hf_optim import MATAgentConfig, MATAgentTrainer
from hf_optim.reporting.plot import _draw_choices
from hf_optim.trainers.mat_agent.choices import rate_factor
from tests import tiny
from tests.processes import launch_two_ranks

FIXED = {"augmentations": ["none"], "optimizers": ["adamw"], "schedules": ["cosine"], "losses": ["bce"]}
BANDIT = {"method": "bandit"}


def rows(count=24, seed=0, name="features", shape=(6,)):
    inputs = torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))
    labels = inputs.flatten(1)[:, :3] > torch.tensor([-0.5, 0, 0.6])
    return [{name: row, "labels": flags.float()} for row, flags in zip(inputs, labels, strict=True)]


def network():
    set_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


def vision(kind):
    set_seed(0)
    if kind.startswith("vit"):
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        return ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, num_labels=3, **sizes))
    return ResNetForImageClassification(ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3))


def images():
    made = [rows(count, seed, "pixel_values", (3, 8, 8)) for seed, count in enumerate((12, 20))]
    return {"train_dataset": made[0], "eval_dataset": made[1]}


def build(folder, model=None, settings=None, **arguments):
    args = MATAgentConfig(**tiny.settings(folder, **{"num_train_epochs": 4, **(settings or {})}))
    data = {"train_dataset": rows(), "eval_dataset": rows(21, seed=1)}
    return MATAgentTrainer(network() if model is None else model, args, **data | arguments)


def trained(*args, resume=None, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train(resume)
    return trainer


def assert_same(first, second):
    assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert first.decisions == second.decisions


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """Each `train` would otherwise spend most of its time in the garbage collector."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def test_with_one_option_each_the_run_is_ordinary_training(tmp_path):
    class Ordinary(Trainer):
        def compute_loss(self, model, inputs, **_):
            return nn.BCEWithLogitsLoss(reduction="none")(model(inputs["features"]), inputs["labels"]).mean()

    shared = {"num_train_epochs": 3, "weight_decay": 0.1, "warmup_steps": 2, "gradient_accumulation_steps": 4}
    ours = trained(tmp_path, settings=FIXED | shared)
    stock = {"lr_scheduler_type": "cosine", "optim": "adamw_torch", "remove_unused_columns": False}
    theirs = Ordinary(network(), TrainingArguments(**tiny.settings(tmp_path, **shared, **stock)), train_dataset=rows())
    theirs.train()
    assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=0)


def test_what_is_logged_as_chosen_is_what_trains(tmp_path):
    trainer, used = build(tmp_path, settings=BANDIT | {"num_train_epochs": 6}), []

    def spy(agent, name, function):
        return lambda *args: used.append((trainer.state.global_step, agent, name)) or function(*args)

    def note_step(inner, *_):
        stepping = type(inner).__name__.lower(), inner.param_groups[0]["lr"]
        used.append((trainer.state.global_step, "optimizer", stepping))

    class Spy(TrainerCallback):
        def on_train_begin(self, *args, lr_scheduler, **kwargs):
            for agent, options in (("augmentation", trainer._augmentations), ("loss", trainer._losses)):
                options.update({name: spy(agent, name, function) for name, function in options.items()})
            for inner in lr_scheduler.switching._inner.values():
                inner.register_step_pre_hook(note_step)

    trainer.add_callback(Spy())
    trainer.train()
    expected = []
    for step in range(36):
        choice = trainer.decisions[step // 6]
        rate = (1.0 if choice["optimizer"] in ("sgd", "lars") else 0.01) * rate_factor(choice["schedule"], step, 36)
        expected += [(step, agent, choice[agent]) for agent in ("augmentation", "loss")]
        expected += [(step, "optimizer", (choice["optimizer"], pytest.approx(rate)))]
    assert used == expected
    agents = ("augmentation", "optimizer", "schedule", "loss")
    assert [len({decision[agent] for decision in trainer.decisions}) for agent in agents] == [4, 5, 6, 5]
    history = trainer.state.log_history
    assert [entry["step"] for entry in history if "eval_map" in entry] == list(range(0, 37, 6))
    for entry, decision in zip((e for e in history if "agents/reward" in e), trainer.decisions, strict=True):
        assert entry["agents/reward"] == decision["reward"] and f"agents/loss/{decision['loss']}" in entry


def test_the_reward_comes_from_the_logged_measurements(tmp_path):
    settings = FIXED | {"num_train_epochs": 2, "option_costs": {"bce": 2}, "reward_weights": '{"rare_f1": 3}'}
    trainer = trained(tmp_path, settings=settings)
    _, old, new = (entry for entry in trainer.state.log_history if "eval_map" in entry)
    losses = np.array([entry["loss"] for entry in trainer.state.log_history if "loss" in entry][6:])
    gain = {name: new[f"eval_{name}"] - old[f"eval_{name}"] for name in ("map", "rare_f1", "loss")}
    expected = (
        math.tanh(100 * gain["map"]) + 3 * math.tanh(100 * gain["rare_f1"]) - 0.8 * gain["loss"] / old["eval_loss"]
    )
    assert trainer.decisions[1]["reward"] == pytest.approx(expected + 1 / (1 + losses.var() / losses.mean() ** 2) - 0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"bf16": True, "decision_steps": 5, "gradient_accumulation_steps": 2, "eval_on_start": True}]
)
def test_resuming_the_bandits_is_exact_within_and_between_intervals(tmp_path, settings):
    settings = settings | BANDIT
    whole = trained(tmp_path, settings=settings | {"save_strategy": "steps", "save_steps": 2})
    for step in (4, 6, 10, whole.state.max_steps):
        assert_same(trained(tmp_path, settings=settings, resume=tmp_path / "out" / f"checkpoint-{step}"), whole)
    with pytest.raises(ValueError, match="losses"):
        trained(tmp_path, settings={"losses": ["bce"]}, resume=True)


@pytest.mark.parametrize("method", [{}, pytest.param(BANDIT, marks=pytest.mark.slow)])
def test_only_the_seed_and_not_further_evaluations_change_a_run(tmp_path, method):
    method = method | {"num_train_epochs": 2}
    first, more = trained(tmp_path, settings=method), {"eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True}
    assert_same(trained(tmp_path, settings=method | more), first)
    assert trained(tmp_path, settings=method | {"seed": 1}).decisions[0] != first.decisions[0]
    first.model.load_state_dict(network().state_dict())
    earlier = first.decisions
    set_seed(42)
    first.train()
    assert first.decisions == earlier


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vit", "resnet", "vit with an adapter"])
def test_a_vision_model_tries_every_augmentation_in_bf16_and_resumes(tmp_path, kind):
    data = images() | ({"peft_config": LoraConfig(target_modules="all-linear")} if "adapter" in kind else {})
    settings = BANDIT | {"decision_steps": 1, "max_steps": 8, "bf16": True, "eval_strategy": "no"}
    whole = trained(tmp_path, vision(kind), settings | {"save_strategy": "steps", "save_steps": 2}, **data)
    assert len({decision["augmentation"] for decision in whole.decisions}) == 7
    assert_same(trained(tmp_path, vision(kind), settings, resume=tmp_path / "out" / "checkpoint-2", **data), whole)
    if kind == "vit":  # whose weights have other names in a checkpoint than in a saved model
        loaded = ViTForImageClassification.from_pretrained(tmp_path / "out" / "checkpoint-8")
        assert_close(loaded.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_text_model_by_name_trains_an_adapter_and_a_new_head(tmp_path, saved):
    data = [{"input_ids": [5, 6, 7 + index], "labels": row["labels"].tolist()} for index, row in enumerate(rows(12))]
    data = {"train_dataset": Dataset.from_list(data), "eval_dataset": Dataset.from_list(data)}
    settings = {"num_train_epochs": 1, "model_init_kwargs": {"pad_token_id": 0}}
    trainer = build(tmp_path, saved["pivot"], settings, peft_config=LoraConfig(), **data)
    before = tiny.weights(trainer.model)
    trainer.train()
    moved = [name for name, weight in tiny.weights(trainer.model).items() if not torch.equal(weight, before[name])]
    assert any("score" in name for name in moved) and all("score" in name or "lora" in name for name in moved)
    assert trainer.decisions[0]["augmentation"] == "none"


class Spoil(TrainerCallback):
    def __init__(self, *steps):
        self.steps, self.weights = steps, {}

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.weights[state.global_step] = {name: value.clone() for name, value in model.state_dict().items()}
        if state.global_step in self.steps:
            model[0].weight.data.fill_(math.nan)


def test_a_diverged_interval_is_undone_also_after_a_resume(tmp_path, warned):
    spoil, settings = Spoil(7), FIXED | BANDIT
    whole = trained(tmp_path, settings=settings | {"save_strategy": "steps", "save_steps": 9}, callbacks=[spoil])
    assert [decision["undone"] for decision in whole.decisions] == [False, True, False, False]
    assert whole.decisions[1]["reward"] == -0.2 and len(warned("is undone")) == 1
    assert_close(spoil.weights[12], spoil.weights[6], rtol=0, atol=0)
    assert_same(trained(tmp_path, settings=settings, resume=tmp_path / "out" / "checkpoint-9"), whole)
    with pytest.raises(FloatingPointError, match="each of the last 4 intervals"):
        trained(tmp_path / "other", settings=BANDIT, callbacks=[Spoil(*range(24))])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Seems like")
def test_a_gradient_scaler_works_across_switches_and_recovers_from_divergence(tmp_path):
    """Accelerate makes a scaler only on a GPU. Scaling by a power of 2 is exact, so it must change nothing."""

    def scaled(**arguments):
        trainer = build(tmp_path, settings=BANDIT | {"num_train_epochs": 5}, **arguments)
        scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        trainer.accelerator.unscale_gradients = lambda: scaler.unscale_(trainer.optimizer.optimizer)
        trainer.train()
        return trainer

    assert_same(scaled(), trained(tmp_path, settings=BANDIT | {"num_train_epochs": 5}))
    spoiled = scaled(callbacks=[Spoil(7)])
    assert spoiled.decisions[1]["undone"] and spoiled.accelerator.scaler.get_scale() == 1024
    assert spoiled.lr_scheduler.last_epoch == 30


def test_test_rows_are_judged_by_the_validation_thresholds_of_the_best_model(tmp_path):
    settings = {"save_strategy": "epoch", "load_best_model_at_end": True, "metric_for_best_model": "map"}
    test, own = rows(40, seed=2), lambda prediction: {"rows_seen": len(prediction.label_ids)}
    trainer = trained(
        tmp_path, settings=settings | {"greater_is_better": False}, test_dataset=test, compute_metrics=own
    )
    assert trainer.state.best_global_step < trainer.state.global_step
    logged, thresholds = trainer.state.log_history[-1], trainer.thresholds
    logits, labels, _ = trainer.predict(test)
    assert logged["test_map"] == pytest.approx(average_precision_score(labels, logits))
    assert logged["test_rare_f1"] == pytest.approx(f1_score(labels[:, 2], logits[:, 2] >= thresholds[2]))
    assert trainer.evaluate()["eval_rows_seen"] == 21 and (trainer.thresholds == thresholds).all()
    assert np.allclose(trainer.predict([{"features": row["features"]} for row in test]).predictions, logits)


def test_plain_training_arguments_and_model_init_are_accepted(tmp_path):
    args = TrainingArguments(**tiny.settings(tmp_path, num_train_epochs=2))
    trainer = MATAgentTrainer(None, args, None, rows(name="x"), rows(name="x"), model_init=network)
    trainer.train()
    trainer.save_model()
    assert [decision["step"] for decision in trainer.decisions] == [6, 12]
    assert json.loads((tmp_path / "out" / "mat_agent.json").read_text())["decisions"] == trainer.decisions
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert "| rare_f1 |" in card.text and "| Intervals by loss |" in card.text and "trl" not in card.data.tags
    assert "lr_scheduler_type" not in card.text and "Base model" not in card.text


def test_the_report_draws_each_choice_over_its_own_interval():
    from matplotlib.figure import Figure

    axes, keys = Figure().add_subplot(), ["agents/loss/asl", "agents/loss/bce"]
    _draw_choices(axes, [[{"step": 4, keys[1]: 1}, {"step": 5, "loss": 1}, {"step": 9, keys[0]: 1}]], keys)
    bars = [(bar.get_x(), bar.get_width(), round(bar.get_center()[1])) for bar in axes.patches]
    assert bars == [(0, 4, 1), (4, 5, 0)] and [text.get_text() for text in axes.get_yticklabels()] == ["asl", "bce"]


@pytest.mark.parametrize(
    "settings",
    [
        *({"optim": "sgd"}, {"lr_scheduler_type": "cosine"}, {"label_smoothing_factor": 0.1}, {"eval_delay": 2}),
        *({"losses": ["hinge"]}, {"losses": "bce"}, {"optimizers": []}, {"augmentations": ["cutmix"]}, {"epsilon": 2}),
        *({"reward_weights": {"mAP": 1}}, {"rate_factors": {"sgd": 0}}, {"decision_steps": 0}, {"label_names": ["y"]}),
        *({"method": "ucb"}, {"win_margin": -1}, {"try_budget": 2, **BANDIT}, {"epsilon": 1, "method": "challenger"}),
    ],
    ids=str,
)
def test_options_are_refused_by_name(tmp_path, settings):
    with pytest.raises(ValueError, match=f"`{next(iter(settings))}"):
        build(tmp_path, settings=settings)


def test_options_of_both_methods_are_both_named(tmp_path):
    with pytest.raises(ValueError, match="`try_budget` is for the challenger, and `epsilon` for the bandits"):
        build(tmp_path, settings={"try_budget": 0, "epsilon": 0.2})


def test_the_card_takes_the_options_of_trainers_own(tmp_path):
    build(tmp_path, vision("resnet"), **images()).create_model_card(tasks="image-classification", license="mit")
    assert ModelCard.load(tmp_path / "out" / "README.md").data.license == "mit"


@pytest.mark.parametrize("back_end", ["fsdp", "deepspeed"])
def test_sharding_is_refused_by_name(tmp_path, back_end):
    args = TrainingArguments(**tiny.settings(tmp_path))
    setattr(args, back_end, True)
    with pytest.raises(ValueError, match=f"`{back_end}` is not supported"):
        MATAgentTrainer(network(), args)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eval_dataset": None}, "`eval_dataset` is needed"),
        ({"eval_dataset": {"a": rows()}}, "one data set"),
        ({"compute_loss_func": print}, "`compute_loss_func`"),
        ({"optimizers": (object(), None)}, "`optimizers`"),
        ({"train_dataset": [*rows(2), {"labels": [0, 2, 1]}]}, "Row 2 of `train_dataset`"),
        ({"test_dataset": [{"labels": [0, 1]}]}, "Row 0 of `test_dataset` .* the 3 labels"),
        ({"train_dataset": [{"label": 1}]}, "a `labels` entry"),
        ({"eval_dataset": [{"labels": [1, 1, 0]}]}, r"rare labels \[2\]"),
        ({"model": nn.Linear(6, 4)}, r"shape \(rows, 3\)"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        trained(tmp_path, **arguments)


def test_missing_extras_are_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kornia.augmentation", None)
    with pytest.raises(ImportError, match=r"hf-optim\[vision\]"):
        build(tmp_path, vision("vit"), **images())
    build(tmp_path, vision("vit"), {"augmentations": ["mixup"]}, **images())


@pytest.mark.slow
def test_two_ranks_choose_alike_and_resume_exactly(tmp_path):
    launch_two_ranks("tests.trainers.mat_agent_ranks", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for found in (first, second):
        assert {decision["kept"] for decision in found["default"][0]} == {True, False}
        assert found["default, resumed"][0] == first["default"][0]
        assert_close(found["default, resumed"][1], first["default"][1], rtol=0, atol=0)
        assert_close(found["rejected"][1], found["fixed"][1], rtol=0, atol=0)
    assert [decision["undone"] for decision in first["whole"][0]] == [False, False, True, False, False]
    for decisions, weights in (first["resumed"], second["whole"], second["resumed"]):
        assert decisions == first["whole"][0]
        assert_close(weights, first["whole"][1], rtol=0, atol=0)
