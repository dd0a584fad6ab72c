from collections import Counter

import optuna
import pytest
from transformers import Trainer, TrainingArguments

from hf_optim.tuning import MaxUCBSampler
from tests import tiny
from tests.tuning.test_driver import ROWS, Net


def arms_of(study):
    return [trial.params["arm"] for trial in study.trials]


@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
def test_it_pulls_as_the_bandits_worked_example_and_resumes_from_the_study(direction, sign):
    def objective(trial):
        trial.suggest_float("x", 0, 1)  # before the arm
        return sign * [0.9, 0.6, 0.3][trial.suggest_categorical("arm", [0, 1, 2])]

    study = optuna.create_study(direction=direction)
    study.enqueue_trial({"arm": 0})
    for _ in range(2):
        study.sampler = MaxUCBSampler("arm", sampler="random", min_trials=1)
        study.optimize(objective, n_trials=6)
    # By hand: the arms' rescaled rewards are 0.99, 0.5 and 0.01, and the bonus is (ln t / 2n)².
    assert arms_of(study) == [0, 1, 2, 0, 0, 1, 0, 2, 0, 0, 0, 0]


def test_each_arm_is_tuned_on_its_own_trials():
    """The arms share `x`, and are best at opposite ends. One fails, and one has a grid that is soon used up."""

    def objective(trial):
        arm = trial.suggest_categorical("arm", ["low", "high", "broken", "grid"])
        if arm == "grid":
            return 0.001 * trial.suggest_int("n", 1, 2)
        x = trial.suggest_float("x", 0, 1)
        return (x - 0.2) ** 2 if arm == "low" else (x - 0.8) ** 2 if arm == "high" else 1 / 0

    study = optuna.create_study(sampler=MaxUCBSampler("arm"))
    study.optimize(objective, n_trials=28, catch=ZeroDivisionError)
    pulls = Counter(arms_of(study))
    assert pulls["grid"] == 2 and pulls["broken"] <= 4
    for arm in ("low", "high"):
        assert min(trial.value for trial in study.trials if trial.params["arm"] == arm) < 0.03**2


def test_running_trials_are_spread_over_the_arms():
    study = optuna.create_study(sampler=MaxUCBSampler("arm"))
    assert {study.ask().suggest_categorical("arm", list("abcde")) for _ in range(5)} == set("abcde")


@pytest.mark.parametrize("slope", [0, 1])
def test_it_says_when_all_trials_score_the_same(warned, slope):
    study = optuna.create_study(sampler=MaxUCBSampler("arm"))
    study.optimize(lambda trial: slope * trial.suggest_categorical("arm", [0, 1]), n_trials=7)
    assert len(warned("no winner")) == 1 - slope


def test_a_name_that_the_space_lacks_is_refused():
    study = optuna.create_study(sampler=MaxUCBSampler("optimiser"))
    with pytest.raises(ValueError, match=r"its parameters: \['optim'\]"):
        study.optimize(lambda trial: trial.suggest_categorical("optim", [0, 1]), n_trials=2)


def test_it_serves_hyperparameter_search(tmp_path):
    def hp_space(trial):
        optim = trial.suggest_categorical("optim", ["sgd", "adamw_torch"])
        low, high = (1e-7, 1e-6) if optim == "sgd" else (0.03, 0.1)
        return {"optim": optim, "learning_rate": trial.suggest_float("learning_rate", low, high, log=True)}

    args, kept = TrainingArguments(**tiny.settings(tmp_path)), optuna.storages.InMemoryStorage()
    trainer = Trainer(None, args, train_dataset=ROWS[:16], eval_dataset=ROWS[16:], model_init=lambda: Net())
    sampler = MaxUCBSampler("optim", min_trials=1)
    best = trainer.hyperparameter_search(hp_space, n_trials=5, backend="optuna", sampler=sampler, storage=kept)
    tried = [trial.params["optim"] for trial in optuna.load_study(study_name=None, storage=kept).trials]
    assert best.hyperparameters["optim"] == "adamw_torch" and tried.count("sgd") == 1
