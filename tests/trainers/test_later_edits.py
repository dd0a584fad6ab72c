"""What a script does to a trainer after building it is what runs, or is refused."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_optim
from tests import tiny
from tests.trainers.conftest import builder


def test_a_setting_that_was_used_cannot_be_edited(pro):
    trainer = pro(max_steps=1)
    trainer.args.max_length = 8
    with pytest.raises(ValueError, match="max_length"):
        trainer.train()
    trainer.args.max_length, trainer.args.learning_rate = 1024, 1e-3
    trainer.train()
    assert tiny.logged(trainer, "learning_rate") == [1e-3]
    trainer.args.learning_rate = 1e-4
    with pytest.raises(ValueError, match="learning_rate"):
        trainer.train()


def test_diverged_weights_are_not_trained_on(pro):
    trainer = pro(max_steps=1)
    kept = trainer.model.lm_head.weight.data.clone()
    trainer.model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError):
        trainer.train()
    trainer.model.lm_head.weight.data = kept
    for call in (trainer.train, trainer.save_model):
        with pytest.raises(FloatingPointError):
            call()


@pytest.mark.parametrize("change", ["rank", "frozen"])
def test_what_no_config_holds_also_makes_another_run(pro, saved, change):
    def build(rank=2, frozen=False):
        model = AutoModelForCausalLM.from_pretrained(saved["pivot"])
        model.model.norm.requires_grad_(not frozen)
        return pro(model=model, optimizers=(hf_optim.SARA(model, lr=1e-3, rank=rank), None), max_steps=1)

    first = build()
    first.train()
    first.save_model()
    build().train()
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        build(**{change: 4}).train()


def test_a_search_runs_several_trials(saved, tmp_path):
    rows = tiny.pairs(4, sides=["completion"])
    trainer = hf_optim.PaZOTrainer(
        model_init=lambda: AutoModelForCausalLM.from_pretrained(saved["pivot"]),
        args=hf_optim.PaZOConfig(**tiny.settings(tmp_path, max_steps=1)),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tiny.tokenizer(),
    )
    rates = iter([1e-3, 1e-2])
    best = trainer.hyperparameter_search(lambda trial: {"learning_rate": next(rates)}, n_trials=2, backend="optuna")
    assert best.objective > 0 and next(rates, None) is None


def test_a_subclasss_optimizer_keeps_small_updates(tmp_path):
    class Own(hf_optim.DPOTrainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    model = tiny.model().bfloat16()
    before = tiny.weights(model)["lm_head.weight"].float()
    options = {"model": model, "processing_class": tiny.tokenizer(), "train_dataset": tiny.pairs(4)}
    builder(Own, hf_optim.DPOConfig, tmp_path)(max_steps=12, lr_scheduler_type="constant", **options).train()
    # Twelve steps reach half the spacing of bf16 at this size, and one does not.
    large = (before.abs() > 0.01) & (before.abs() < 0.015)
    assert (model.lm_head.weight.float() != before)[large].float().mean() > 0.2
