"""MAT-Agent's default method. The oracle is a run of one recipe, which `test_mat_agent.py` compares with Trainer."""

import json
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from torch import nn
from torch.testing import assert_close
from transformers import TrainerCallback, set_seed

from hf_optim.trainers.mat_agent import challenger
from tests.trainers.test_mat_agent import FIXED, Spoil, assert_same, build, network, no_collection, rows, trained  # noqa: F401

TRIES = {"optimizers": ["adamw", "sgd"], "schedules": ["cosine"], "losses": ["bce", "asl"], "try_budget": 1.5}
TRIES |= {"augmentations": ["none", "masking"]}
FIRST = FIXED | {"augmentations": ["masking"], "losses": ["asl"]}  # the challenger's, before any try


class Verdicts(TrainerCallback):
    """The challenger wins at the given steps only. Its tries need no margin, so that some are kept."""

    def __init__(self, *steps):
        self.steps = steps

    def on_step_begin(self, args, state, control, **kwargs):
        self.wins = state.global_step + 1 in self.steps

    def imposed(self):
        has_won = challenger.has_won
        return patch.object(challenger, "has_won", lambda a, b, margin: has_won(a, b, 0) if margin else self.wins)


def judged(folder, settings, *steps, **arguments):
    verdicts = Verdicts(*steps)
    with verdicts.imposed():
        return trained(folder, settings=settings, callbacks=[verdicts], **arguments)


class Jittered(list):
    """Rows with a random transform of their own, which draws from all three generators."""

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"features": row["features"] + (random.random() + np.random.rand() + torch.rand(())) / 10}


def whole_state(trainer):
    optimizer = trainer.lr_scheduler.switching.state_dict()["inner"]
    used = [state["state"] for state in optimizer.values() if state["state"]]
    generators = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1]
    return trainer.model.state_dict(), used, trainer.lr_scheduler.get_last_lr(), generators


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(
    ("shared", "data", "wins"),
    [
        ({}, Jittered, (6, 18)),
        ({"decision_steps": 2, "gradient_accumulation_steps": 2, "max_steps": 11, "warmup_steps": 3}, list, (2, 4, 8)),
    ],
    ids=["epochs", "steps"],
)
def test_a_challenger_that_loses_leaves_the_fixed_run_bit_for_bit(tmp_path, shared, data, wins):
    expected = whole_state(trained(tmp_path, settings=FIXED | shared, train_dataset=data(rows())))
    trainer = judged(tmp_path, TRIES | shared, *wins, train_dataset=data(rows()))
    assert [decision["step"] for decision in trainer.decisions if decision["kept"]] == list(wins)
    assert trainer._switching.method.contest.tries and len(logged(trainer, "loss")) == trainer.state.max_steps
    assert_close(whole_state(trainer), expected, rtol=0, atol=0)


def test_a_challenger_that_wins_is_its_own_recipe_bit_for_bit(tmp_path):
    expected = whole_state(trained(tmp_path, settings=FIRST))
    assert_close(whole_state(judged(tmp_path, {"try_budget": 0}, 12, 24)), expected, rtol=0, atol=0)


def test_a_try_rescues_a_bad_rate_and_its_cost_is_counted(tmp_path):
    def linear():
        set_seed(0)
        return nn.Linear(6, 3)

    shared = {"learning_rate": 1e-4, "rate_factors": {"sgd": 3000}}
    data = {"eval_dataset": rows(200, seed=1), "test_dataset": rows(200, seed=2)}
    shared |= {"per_device_eval_batch_size": 200}
    fixed = trained(tmp_path / "fixed", linear(), FIXED | shared, **data)
    trainer, passes = build(tmp_path, linear(), FIXED | shared | {"optimizers": ["adamw", "sgd"]}, **data), []
    trainer.model.register_forward_hook(lambda model, *_: passes.append(model.training))
    trainer.train()
    trainer.save_model()
    assert [decision["optimizer"] for decision in trainer.decisions] == ["adamw", "sgd", "sgd", "sgd"]
    leads = np.subtract(logged(trainer, "eval_map"), logged(fixed, "eval_map"))[1:]
    assert leads.tolist() == pytest.approx([decision["reward"] for decision in trainer.decisions])
    assert logged(trainer, "test_map")[0] > logged(fixed, "test_map")[0] + 0.2
    # Three rounds of two tries of 4 steps, and the 18 steps of the run that waited.
    assert logged(trainer, "agents/extra_steps")[-1] == sum(passes) - 24 == 24 + 18
    tries = json.loads((tmp_path / "out" / "mat_agent.json").read_text())["tries"]
    assert [(one["step"], one["optimizer"], one["kept"]) for one in tries[:2]] == [
        (6, "sgd", True),
        (12, "adamw", False),
    ]
    card = ModelCard.load(tmp_path / "out" / "README.md").text
    assert "| sgd 3, adamw 1 |" in card and "| challenger |" in card and "| 42 |" in card
    assert not list((tmp_path / "out").glob("*.pt"))


def test_no_evaluation_is_below_the_fixed_recipes_and_a_lead_must_pass_the_margin(tmp_path):
    fixed = np.array(logged(trained(tmp_path, settings=FIXED), "eval_map"))
    eager, strict = (trained(tmp_path, settings={"win_margin": margin}) for margin in (0, 50))
    leads = np.array([0] + [decision["reward"] for decision in eager.decisions])
    assert leads.max() > 0 and logged(eager, "eval_map") == pytest.approx((fixed + leads.clip(min=0)).tolist())
    assert logged(strict, "eval_map") == fixed.tolist()


def test_resuming_is_exact_whichever_run_leads(tmp_path):
    whole = judged(tmp_path, TRIES | {"save_strategy": "steps", "save_steps": 4}, 12, 24)
    for step in (4, 12):
        resumed = judged(tmp_path, TRIES, 12, 24, resume=tmp_path / "out" / f"checkpoint-{step}")
        assert_same(resumed, whole)
        assert resumed._switching.method.contest == whole._switching.method.contest
    (tmp_path / "out" / "checkpoint-4" / "mat_agent_waiting.pt").unlink()
    with pytest.raises(ValueError, match=r"mat_agent_waiting\.pt is missing"):
        trained(tmp_path, settings=TRIES, resume=tmp_path / "out" / "checkpoint-4")


def test_the_best_checkpoint_is_chosen_by_map_also_after_a_resume(tmp_path):
    settings = {"num_train_epochs": 2, "save_strategy": "epoch", "load_best_model_at_end": True}
    for checkpoint in (None, tmp_path / "out" / "checkpoint-6"):
        trainer = trained(tmp_path, settings=settings, resume=checkpoint)
        assert trainer.state.best_metric == max(logged(trainer, "eval_map")[1:])


def test_either_run_may_diverge_but_not_both(tmp_path, warned):
    settings, verdicts = {"num_train_epochs": 2}, Verdicts(6)
    fixed, first = (trained(tmp_path, settings=recipe | settings).model.state_dict() for recipe in (FIXED, FIRST))
    rescued = trained(tmp_path, settings=settings, callbacks=[Spoil(1)])
    assert_close(rescued.model.state_dict(), first, rtol=0, atol=0)
    with verdicts.imposed():
        dropped = trained(tmp_path, settings=settings, callbacks=[verdicts, Spoil(7)])
    assert_close(dropped.model.state_dict(), fixed, rtol=0, atol=0)
    assert dropped.decisions[1]["undone"] and len(warned("challenger diverged")) == 1
    with pytest.raises(FloatingPointError, match=r"by step 12.*`learning_rate`"):
        trained(tmp_path, settings=settings, callbacks=[Spoil(1, 7)])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["scaler", "bf16 weights"])
def test_the_fixed_run_keeps_its_scaler_and_its_master_weights(tmp_path, precision):
    def state(settings):
        verdicts = Verdicts(6, 18)
        if precision == "scaler":  # Accelerate makes one only on a GPU
            trainer = build(tmp_path, settings=settings, callbacks=[verdicts])
            scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=5)
            trainer.accelerator.unscale_gradients = lambda: scaler.unscale_(trainer.optimizer.optimizer)
        else:
            trainer = build(tmp_path, network()[::2].bfloat16(), settings | {"bf16": True}, callbacks=[verdicts])
        with verdicts.imposed():
            trainer.train()
        return whole_state(trainer), trainer.accelerator.scaler.state_dict() if precision == "scaler" else 0

    assert_close(state(TRIES), state(FIXED), rtol=0, atol=0)


def test_snapshots_that_cannot_fit_are_refused_before_the_first_step(tmp_path, monkeypatch):
    size = sum(weight.numel() for weight in network().parameters())
    monkeypatch.setattr("hf_optim.trainers.fit.disk._host_memory", lambda: 24 * size - 1)
    with pytest.raises(ValueError, match=r"host's memory.*`peft_config`"):
        trained(tmp_path)
