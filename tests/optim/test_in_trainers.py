"""What every optimizer owes the stock trainers, and ours."""

import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from hf_optim import MSAM, SADL, PROConfig, PROTrainer
from tests import tiny
from tests.optim.cases import CASES, MAIN, Case, assert_equal, over

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
IDS = torch.randint(300, (24, 10), generator=torch.Generator().manual_seed(0))
ROWS = Dataset.from_dict({"input_ids": IDS.tolist(), "labels": IDS.tolist()})
DISPLACING = {name: CASES[name] for name in ("msam", "local_steps", "adaptor_around_msam")}
ADAMW = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "seed": 42}  # a config's defaults
CITED = ("sara", "sadl", "msam", "alto", "exploration_adaptor")


def stock(kind, model, tmp_path, settings=(), **kwargs):
    settings = tiny.settings(tmp_path, **dict(settings))
    if kind is Trainer:
        return Trainer(model, TrainingArguments(**settings), train_dataset=ROWS, eval_dataset=ROWS, **kwargs)
    kwargs["processing_class"] = tiny.tokenizer()
    if kind is SFTTrainer:
        return SFTTrainer(model, SFTConfig(**settings), train_dataset=ROWS, **kwargs)
    return DPOTrainer(model, tiny.model(), DPOConfig(**settings), train_dataset=tiny.pairs(24), **kwargs)


@over(MAIN)
@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_a_stock_trainer_takes_the_steps_of_a_plain_loop(case, kind, tmp_path):
    plain = tiny.model().double().train()
    optimizer = case.build(plain)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, (6 - step) / 4))
    for rows in IDS.split(4):
        plain(rows, labels=rows).loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    model = tiny.model().double()
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "warmup_steps": 2}
    settings["train_sampling_strategy"] = "sequential"
    stock(kind, model, tmp_path, settings, optimizers=(case.build(model), None)).train()
    # The losses are float32, and Adam magnifies that where a gradient is tiny.
    torch.testing.assert_close(tiny.weights(model), tiny.weights(plain), rtol=0, atol=5e-4)


@over(MAIN)
@pytest.mark.parametrize("kind", [Trainer, SFTTrainer, DPOTrainer])
def test_the_factory_gives_the_same_run_as_the_object(case, kind, tmp_path):
    given, late = tiny.model(), tiny.model()
    stock(kind, given, tmp_path, {"max_steps": 4}, optimizers=(case.build(given, **ADAMW), None)).train()
    trainer = stock(kind, late, tmp_path, {"max_steps": 4})
    trainer.optimizer_cls_and_kwargs = case.kind.factory, {"lr": 1e-2, **case.options}
    trainer.train()
    assert_equal(tiny.weights(late), tiny.weights(given))
    assert not late.lm_head.weight.equal(tiny.model().lm_head.weight)


@over(MAIN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_trainer_resumes_bit_for_bit(case, dtype, tmp_path):
    ends = []
    for checkpoint in (None, str(tmp_path / "out" / "checkpoint-4")):
        model = tiny.model().to(dtype)
        settings = {"save_strategy": "steps", "save_steps": 4, "max_steps": 8, "warmup_steps": 2}
        stock(Trainer, model, tmp_path, settings, optimizers=(case.build(model), None)).train(checkpoint)
        ends.append(tiny.weights(model))
    assert_equal(*ends)


@over(MAIN)
def test_an_optimizer_built_before_the_adapters_raises(case, tmp_path):
    model = tiny.model()
    trainer = stock(SFTTrainer, model, tmp_path, optimizers=(case.build(model), None), peft_config=LoraConfig())
    with pytest.raises(ValueError, match=rf"before `peft_config`.*{case.kind.__name__}\.factory"):
        trainer.train()


@pytest.mark.parametrize("source", [lambda model: model, lambda model: model.parameters()], ids=["model", "parameters"])
def test_it_raises_even_when_it_holds_some_trained_biases(source, tmp_path):
    model, adapter = tiny.model("qwen2"), LoraConfig(bias="all")
    trainer = stock(SFTTrainer, model, tmp_path, optimizers=(MSAM(source(model), 1e-3), None), peft_config=adapter)
    with pytest.raises(ValueError, match=r"does not hold .*lora_A"):
        trainer.train()


def test_without_the_model_or_a_trainer_it_can_only_warn():
    model = tiny.model("qwen2")
    optimizer = MSAM(model.parameters(), 1e-3)
    get_peft_model(model, LoraConfig(bias="all", task_type="CAUSAL_LM"))(IDS, labels=IDS).loss.backward()
    with pytest.warns(RuntimeWarning, match="the adapters are not being trained"):
        optimizer.step()


@over({**DISPLACING, "per_layer": Case("sara", {"per_layer": True})})
def test_after_training_a_stray_pass_changes_nothing(case, tmp_path):
    model = tiny.model()
    optimizer = case.build(model)
    stock(Trainer, model, tmp_path, {"max_steps": 3, "max_grad_norm": 0}, optimizers=(optimizer, None)).train()
    before = tiny.weights(model)
    model(IDS, labels=IDS).loss.backward()
    assert_equal(tiny.weights(model), before)


class Witness(TrainerCallback):
    """The weights after each step, and those that each pass of the model saw."""

    def __init__(self, model):
        self.model, self.after_step, self.trained_at, self.evaluated_at = model, [], [], {}
        model.lm_head.register_forward_pre_hook(self.note)

    def note(self, head, args):
        if head.training:
            self.trained_at.append(head.weight.detach().clone())
        else:
            self.evaluated_at[len(self.after_step)] = head.weight.detach().clone()

    def on_optimizer_step(self, *args, **kwargs):
        self.after_step.append(self.model.lm_head.weight.detach().clone())


@over(DISPLACING)
@pytest.mark.parametrize("keep_best", [False, True])
def test_only_training_passes_see_displaced_weights(case, keep_best, tmp_path):
    model = tiny.model()
    witness = Witness(model)
    settings = {"max_steps": 7, "save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    settings |= {"load_best_model_at_end": keep_best, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = stock(Trainer, model, tmp_path, settings, optimizers=(case.build(model), None), callbacks=[witness])
    trainer.train()
    trainer.save_model()

    assert not witness.trained_at[3].allclose(witness.after_step[2], atol=1e-6)
    for step in (3, 6):
        saved = load_file(tmp_path / "out" / f"checkpoint-{step}" / "model.safetensors")["lm_head.weight"]
        assert saved.equal(witness.after_step[step - 1]) and saved.equal(witness.evaluated_at[step])
    last = witness.after_step[2 if keep_best else -1]
    assert model.lm_head.weight.equal(last)
    assert load_file(tmp_path / "out" / "model.safetensors")["lm_head.weight"].equal(last)


def ours(model, tmp_path, peft_config=None, **settings):
    args = PROConfig(**tiny.settings(tmp_path, **settings))
    return PROTrainer(model, args=args, train_dataset=tiny.pairs(20), peft_config=peft_config)


@over(MAIN)
def test_our_trainers_take_it_by_name_and_the_card_says_so(case, saved, tmp_path):
    options = {"optimizer": case.name, "optimizer_kwargs": json.dumps(case.options), "weight_decay": 0.1}
    trainer = ours(saved["pivot"], tmp_path, LoraConfig(r=4), learning_rate=0.02, **options)
    trainer.train()
    trainer.save_model()
    optimizer = trainer.optimizer.optimizer
    assert type(optimizer) is case.kind
    assert (optimizer.defaults["lr"], optimizer.defaults["weight_decay"]) == (0.02, 0.1)
    assert all(weight.any() for name, weight in tiny.weights(trainer.model).items() if "lora_B" in name)
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"| Optimizer | {case.kind.__name__}" in card and "| Optimizer's lr | 0.02 |" in card
    assert card.count("@inproceedings{") == 1 + (case.name in CITED)
    assert len(tiny.logged(trainer, "subspace_overlap")) == (2 if case.name == "sara" else 0)


class StopEarly(TrainerCallback):
    def on_log(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 3


@pytest.mark.parametrize("callback", [TrainerCallback, StopEarly])
def test_our_trainers_finish_sadls_last_round(callback, saved, tmp_path):
    trainer = ours(
        saved["pivot"], tmp_path, optimizer="sadl", optimizer_kwargs=CASES["local_steps"].options | {"local_steps": 8}
    )
    before = tiny.weights(trainer.model)
    trainer.add_callback(callback)
    trainer.train()  # at most 5 steps
    assert isinstance(trainer.optimizer.optimizer, SADL)
    assert not trainer.model.lm_head.weight.equal(before["lm_head.weight"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "sarah"}, "Choose from .*sadl, sara"),
        ({"optimizer": "sara", "optimizer_kwargs": {"rnak": 4}}, "Did you mean `rank`"),
        ({"optimizer": "sara", "optimizer_kwargs": {"rank": -4}}, "`rank` must be"),
        ({"optimizer": "sara", "optimizer_kwargs": "rank=4"}, "must be a mapping"),
        ({"optimizer": "sara", "optimizer_kwargs": {"lr": 0.5}}, "Keep `learning_rate`"),
        ({"optimizer": "sara", "optim": "sgd"}, "Both `optimizer` and `optim`"),
        ({"optimizer_kwargs": {"rank": 4}}, "needs one of our optimizers"),
        (
            {"optimizer": "sara", "optimizer_kwargs": {"per_layer": True}, "gradient_accumulation_steps": 2},
            "set `gradient_accumulation_steps=1` and set `max_grad_norm=0`",
        ),
    ],
)
def test_a_config_refuses_a_bad_choice_at_once(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        PROConfig(**tiny.settings(tmp_path, **settings))


@pytest.mark.parametrize(("lr", "warnings"), [(1e-2, 0), (1e-3, 1)])
def test_our_trainers_warn_of_a_learning_rate_that_the_optimizer_replaces(lr, warnings, tmp_path, warned):
    model, args = tiny.model(), PROConfig(**tiny.settings(tmp_path, learning_rate=1e-2))
    optimizers = MSAM(model, lr=lr), None
    PROTrainer(model, args=args, train_dataset=tiny.pairs(4), processing_class=tiny.tokenizer(), optimizers=optimizers)
    assert len(warned("`learning_rate=0.01` does not apply")) == warnings


def test_a_models_name_gets_the_way_that_works():
    with pytest.raises(TypeError, match="optimizer_cls_and_kwargs"):
        MSAM("org/model", 1e-3)
