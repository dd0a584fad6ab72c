"""Studies, searchers and curve samplers of an earlier release."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from hf_optim.optim import SARA
from hf_optim.tuning import Choice, Curves, FreezeThaw, MaxUCB, Study, TransformerSampler, read_choices
from hf_optim.tuning.resuming import first_release_defaults
from hf_optim.tuning.space import plain
from tests.formats import FIXTURES, runs


def state(name):
    return json.loads((FIXTURES / name / "state.json").read_text())


def test_a_study():
    study = Study.load(FIXTURES / "study_v1")
    assert (study.spent, study.best.segment, study.best.params) == (3, 2, {"learning_rate": 0.03})
    np.testing.assert_allclose(study.curves.scores, [[0.3796, np.nan], [0.7430, 0.8766]], atol=1e-4)


def test_a_study_is_resumed_without_a_new_trial():
    stored = Study.load(runs.restore("study_v1/finished", "out"))
    assert runs.study().observations == stored.observations


@pytest.mark.parametrize("searcher", ["freeze_thaw", pytest.param("max_ucb", marks=pytest.mark.slow)])
def test_a_study_is_migrated_and_goes_on_as_it_would_have(searcher):
    """`next.json` has what the earlier release did next, when it was given more to spend."""
    folder = runs.restore(f"study_v1/{searcher}", "out")
    stored, original = Study.load(folder), (folder / "study.json").read_bytes()
    expected = json.loads((folder / "next.json").read_text())
    study = runs.longer_study(6, arms=searcher == "max_ucb")
    assert study.observations[:3] == stored.observations and study.pool == stored.pool
    assert [[seen.trial, seen.arm, seen.segment] for seen in study.observations[3:]] == [row[:3] for row in expected]
    assert [seen.params["learning_rate"] for seen in study.observations[3:]] == pytest.approx([r[3] for r in expected])
    assert Study.load(folder).observations == study.observations and (folder / "study_v1.json").read_bytes() == original


def test_a_migration_that_is_killed_begins_again(monkeypatch):
    stored = Study.load(runs.restore("study_v1/finished", "out"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("hf_optim.tuning.storage.write_record", lambda *args: sys.exit())
        runs.study()
    assert Study.load("out") == stored and runs.study().observations == stored.observations


def test_a_journal_is_resumed_without_a_new_trial():
    stored = Study.load(runs.restore("study_v2", "out"))
    assert [seen.arm for seen in stored.observations] == ["slow", "fast", "slow"]
    assert runs.longer_study(3, arms=True).observations == stored.observations


def test_a_study_of_pazo_keeps_its_absolute_rate(hf_optim):
    runs.restore("study_v1/pazo", "out")
    stored = Study.load("out")
    runs.pazo_study(hf_optim)
    assert Study.load("out").observations == stored.observations
    assert "relative_lr: false" in Path("out/best_config.yaml").read_text()


def test_a_study_of_recipes_outlives_new_names_and_defaults(hf_optim):
    stored = Study.load(runs.restore("study_v1/recipes", "out"))
    runs.recipes_study(hf_optim, trials=2)
    assert Study.load("out").observations == stored.observations
    assert "fusion: max_margin" in Path("out/best_config.yaml").read_text()


def test_a_study_of_mat_agent_keeps_the_bandits_and_finds_a_factory_that_has_moved():
    factory = "<bound method BaseOptimizer.factory of <class 'hf_optim.optim._sara.SARA'>>"
    trainer = {"class": "MATAgentTrainer", "args": {}, "optimizer": [[factory, {"rank": 2}], None]}
    assert first_release_defaults(Study({"trainer": trainer}), None) == {"method": "bandit"}
    assert trainer["optimizer"] == plain([(SARA.factory, {"rank": 2}), None])


def test_a_freeze_thaw_search_goes_on():
    search = FreezeThaw([[0], [1]], 2, 9)
    search.load_state_dict(state("freeze_thaw_v1"))
    assert (search.spent, search.best.score, search.ask()) == (2, 0.5, 0)


def test_a_bandit_goes_on():
    """It was saved after five pulls."""
    bandit, arms = MaxUCB(3), []
    bandit.load_state_dict(state("max_ucb_v1"))
    for _ in range(9):
        arms.append(bandit.ask())
        bandit.tell(arms[-1], [0.9, 0.8, 0.1][arms[-1]])
    assert arms == [0, 1, 0, 2, 0, 0, 1, 0, 0]


def test_a_bandit_keeps_its_least_number_of_trials():
    """It was saved after five pulls too, with `min_trials=4`."""
    bandit = MaxUCB(3)
    bandit.load_state_dict(state("max_ucb_v2"))
    for _ in range(7):
        bandit.tell(arm := bandit.ask(), [0.9, 0.8, 0.1][arm])
    assert bandit.pulls == [4, 4, 4]


def test_a_curve_sampler_predicts_the_rise_that_it_was_fitted_to():
    pool = np.linspace(0, 1, 12)[:, None]
    sampler = TransformerSampler.from_pretrained(FIXTURES / "curve_sampler_v1")
    mean, _ = sampler.forecast(Curves(pool, np.full((12, 3), np.nan), 0.5), np.array([], dtype=int)).moments()
    np.testing.assert_allclose(mean[2:10], 0.5 + 0.8 * (pool[2:10] - 0.5) * np.linspace(0.6, 1, 3), atol=0.06)


def test_a_fit_takes_only_its_last_step():
    """It was stopped after two of three."""
    runs.restore("curve_fit_v1")
    before, steps = {key: tensor.clone() for key, tensor in load_file("fit.safetensors").items()}, []
    with register_optimizer_step_post_hook(lambda *args: steps.append(1)):
        runs.curve_fit()
    after = load_file("fit.safetensors")
    counts = [max(value for key, value in stored.items() if key.endswith("/step")) for stored in (before, after)]
    assert len(steps) == 1 and counts == [2, 3]
    for key in (key for key in before if key.startswith("network/")):
        torch.testing.assert_close(after[key], before[key], atol=0.003, rtol=0)  # Adam's peak rate


def test_saved_choices():
    Path("choices.csv").write_text("preferred_spent,preferred_score,rejected_spent,rejected_score\n0.1,0.6,0.9,0.7\n")
    assert read_choices("choices.csv") == [Choice(0.1, 0.6, 0.9, 0.7)]
