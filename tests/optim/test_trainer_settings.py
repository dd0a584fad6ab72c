"""An optimizer runs with the trainer's settings, or refuses them."""

import pytest
import torch
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from hf_optim import ALTO, MSAM, SADL, SARA, ExplorationAdaptor, PaZO, PROConfig, PROTrainer
from hf_optim.tuning import Arm, tune_max_ucb
from tests import tiny
from tests.optim.cases import MAIN, assert_equal, over
from tests.optim.test_in_trainers import ROWS, stock

SETTINGS = {"learning_rate": 3e-3, "weight_decay": 0.2, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-5}
OPTIONS = {"lr": 3e-3, "weight_decay": 0.2, "betas": (0.8, 0.9), "eps": 1e-5}


@pytest.mark.parametrize("build", [SARA, MSAM, ALTO, SADL, PaZO, ExplorationAdaptor.factory()])
def test_no_optimizer_has_a_default_rate(build):
    with pytest.raises(TypeError, match="lr"):
        build(torch.nn.Linear(2, 2))


@over(MAIN)
def test_the_factory_takes_the_trainers_settings(case, tmp_path):
    given, late, settings = tiny.model(), tiny.model(), {**SETTINGS, "max_steps": 3, "seed": 7}
    stock(Trainer, given, tmp_path, settings, optimizers=(case.build(given, **OPTIONS, seed=7), None)).train()
    stock(Trainer, late, tmp_path, settings, optimizer_cls_and_kwargs=(case.kind.factory, case.options)).train()
    assert_equal(tiny.weights(late), tiny.weights(given))


@pytest.mark.parametrize(
    ("kind", "options"), [(MSAM, {"base": "sgd"}), (ExplorationAdaptor, {"base": "SGD"})], ids=["msam", "adaptor"]
)
def test_a_base_without_betas_refuses_only_changed_ones(kind, options, tmp_path):
    late = {"optimizer_cls_and_kwargs": (kind.factory, options)}
    assert stock(Trainer, tiny.model(), tmp_path, **late).create_optimizer().defaults["lr"] == 1e-2
    with pytest.raises((TypeError, ValueError), match="betas"):
        stock(Trainer, tiny.model(), tmp_path, {"adam_beta1": 0.8}, **late).create_optimizer()


def test_the_factory_refuses_deepspeed(tmp_path):
    trainer = stock(Trainer, tiny.model(), tmp_path, optimizer_cls_and_kwargs=(SARA.factory, {"lr": 1e-2}))
    trainer.is_deepspeed_enabled = True
    with pytest.raises(ValueError, match="DeepSpeed"):
        trainer.create_optimizer()


def test_the_factory_follows_each_trial_of_a_search(tmp_path):
    def search(**way):
        losses, rates = [], iter([1e-4, 1e-2])
        args = TrainingArguments(**tiny.settings(tmp_path, max_steps=2))
        trainer = Trainer(None, args, train_dataset=ROWS, eval_dataset=ROWS, model_init=lambda: tiny.model(), **way)
        trainer.hyperparameter_search(
            lambda trial: {"learning_rate": next(rates)},
            lambda metrics: losses.append(metrics["eval_loss"]) or losses[-1],
            n_trials=2,
            backend="optuna",
        )
        return losses

    # Without its displacement, MSAM is AdamW.
    assert search(optimizer_cls_and_kwargs=(MSAM.factory, {"rho": 0.0})) == pytest.approx(search(), abs=1e-4)
    with pytest.raises(ValueError, match="`learning_rate`"):
        search(optimizer_cls_and_kwargs=(MSAM.factory, {"lr": 1e-3}))


@pytest.mark.parametrize("is_ready_made", [False, True])
def test_a_tuner_tries_its_rates_or_refuses(is_ready_made, tmp_path):
    def build(params):
        model, args = tiny.model(), SFTConfig(**tiny.settings(tmp_path, max_steps=2, **params))
        way = {"optimizer_cls_and_kwargs": (SARA.factory, {"rank": 4})}
        way = {"optimizers": (SARA(model, 1e-5), None)} if is_ready_made else way
        return SFTTrainer(model, args, train_dataset=ROWS, eval_dataset=ROWS, processing_class=tiny.tokenizer(), **way)

    arms = {"sara": Arm(build, {"learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}})}
    if is_ready_made:
        with pytest.raises(ValueError, match="`learning_rate"):
            tune_max_ucb(arms, tmp_path / "study", trials=2, progress=False)
    else:
        study = tune_max_ucb(arms, tmp_path / "study", trials=2, progress=False)
        assert len({seen.value for seen in study.observations}) == 2


def ours(tmp_path, settings, **way):
    args = PROConfig(**tiny.settings(tmp_path, **settings))
    return PROTrainer(tiny.model(), args=args, train_dataset=tiny.pairs(4), processing_class=tiny.tokenizer(), **way)


def test_a_named_optimizer_follows_later_edits_of_the_config(tmp_path):
    trainer = ours(tmp_path, {"optimizer": "msam"})
    vars(trainer.args).update(SETTINGS, optimizer="sara")
    optimizer = trainer.create_optimizer()
    assert isinstance(optimizer, SARA) and optimizer.defaults.items() >= OPTIONS.items()


def test_adams_defaults_run_when_they_are_typed_out(tmp_path):
    trainer = ours(tmp_path, {"optimizer": "alto", "adam_beta2": 0.999, "adam_epsilon": 1e-8})
    assert trainer.create_optimizer().defaults.items() >= {"betas": (0.9, 0.999), "eps": 1e-8}.items()


def test_our_trainers_give_any_optimizer_class_the_configs_rate(tmp_path):
    trainer = ours(tmp_path, {"learning_rate": 3e-5}, optimizer_cls_and_kwargs=(torch.optim.RMSprop, {}))
    assert trainer.create_optimizer().defaults["lr"] == 3e-5


@pytest.mark.parametrize(("option", "value"), [("lr", 0.5), ("weight_decay", 0.5), ("betas", [0.5, 0.5]), ("eps", 0.5)])
def test_an_option_that_contradicts_the_config_is_refused(option, value, tmp_path):
    with pytest.raises(ValueError, match=f"`{option}`"):
        PROConfig(**tiny.settings(tmp_path, **SETTINGS, optimizer="sara", optimizer_kwargs={option: value}))


@pytest.mark.parametrize("is_ready_made", [False, True])
def test_per_layer_refuses_a_trainer_that_clips(is_ready_made, tmp_path):
    model, options = tiny.model(), {"lr": 1e-2, "per_layer": True}
    way = {"optimizer_cls_and_kwargs": (SARA.factory, options)}
    way = {"optimizers": (SARA(model, **options), None)} if is_ready_made else way
    with pytest.raises(ValueError, match="max_grad_norm"):
        stock(SFTTrainer, model, tmp_path, **way).train()
    assert_equal(tiny.weights(model), tiny.weights(tiny.model()))
