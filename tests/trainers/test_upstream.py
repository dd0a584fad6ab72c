"""What our trainers rely on in TRL's and Transformers' private code. Each test runs the stock classes.

If one fails after an upgrade, `trainers/base.py`, `upstream.py` or `preference/trainer.py` must follow.
"""

import inspect
from unittest.mock import Mock

import pytest
from datasets import Dataset
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import deepspeed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from hf_optim.trainers.upstream import keep_columns, prepared_rows, uncounted_tokens
from hf_optim.utils.patching import replaced
from tests import tiny

# The private methods that we override or call, with the leading parameters that we pass by position.
METHODS = {
    "_move_model_to_device": ["model", "device"],
    "_prepare_inputs": ["inputs"],
    "_run_epoch": [],
    "_get_eval_sampler": ["eval_dataset"],
    "_get_output_dir": ["trial"],
    "_save": ["output_dir", "state_dict"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_best_model": [],
}
ROWS = Dataset.from_list([{"input_ids": [5, 6, index], "labels": [5, 6, index], "note": "a"} for index in range(4)])


def parameters(function):
    return list(inspect.signature(function).parameters)[1:]


def spying(base, names, calls):
    """A subclass that appends each method's name to `calls` as it is called."""

    def spy(name):
        def method(self, *args, **kwargs):
            calls.append(name)
            return getattr(base, name)(self, *args, **kwargs)

        return method

    return type("Spy", (base,), {name: spy(name) for name in names})


def arguments(tmp_path, **changes):
    return TrainingArguments(**tiny.settings(tmp_path, **{"max_steps": 1, "per_device_train_batch_size": 2, **changes}))


def test_the_methods_that_we_override_take_the_same_arguments():
    assert {name: parameters(getattr(Trainer, name))[: len(names)] for name, names in METHODS.items()} == METHODS
    assert parameters(Trainer._push_from_checkpoint) == ["checkpoint_folder"]
    assert parameters(Trainer._finish_current_push) == []
    assert "_internal_call" in parameters(Trainer.save_model)


def test_a_run_and_its_resumption_call_all_of_them(tmp_path):
    calls = []
    saving = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    for steps in (1, 2):
        args = arguments(tmp_path, max_steps=steps, load_best_model_at_end=True, **saving)
        trainer = spying(Trainer, METHODS, calls)(tiny.model(), args, train_dataset=ROWS, eval_dataset=ROWS)
        trainer.train(resume_from_checkpoint=steps == 2)
    assert set(calls) == set(METHODS)
    calls.clear()
    trainer.get_test_dataloader(ROWS)
    trainer.save_model()
    assert calls == ["_get_eval_sampler", "_save"]


def test_the_trainer_state_is_written_after_the_other_files_of_a_checkpoint(tmp_path):
    trainer = Trainer(tiny.model(), arguments(tmp_path, save_strategy="steps", save_steps=1), train_dataset=ROWS)
    found = []
    trainer._save_rng_state = lambda folder: found.extend(file.name for file in tmp_path.rglob("checkpoint-1/*"))
    trainer.train()
    assert {"model.safetensors", "optimizer.pt"} <= set(found) and "trainer_state.json" not in found


def test_the_running_loss_is_readable_at_the_end_of_a_step(tmp_path):
    seen = []

    class Watch(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            seen.append(trainer._tr_loss.item())

    trainer = Trainer(tiny.model(), arguments(tmp_path), train_dataset=ROWS, callbacks=[Watch()])
    assert [trainer.train().training_loss] == pytest.approx(seen, rel=1e-3)


@pytest.mark.parametrize("each_batch", [False, True])
def test_sync_each_batch_keeps_micro_batches_out_of_no_sync(tmp_path, each_batch):
    trainer = Trainer(tiny.model(), arguments(tmp_path, gradient_accumulation_steps=2), train_dataset=ROWS)
    state, no_sync = trainer.accelerator.gradient_state, Mock(wraps=trainer.accelerator.no_sync)
    trainer.accelerator.no_sync = no_sync
    with replaced(state, plugin_kwargs={**state.plugin_kwargs, "sync_each_batch": each_batch}):
        trainer.train()
    assert no_sync.called != each_batch


def test_dpo_prepares_its_rows_patches_forward_and_keeps_the_columns_that_we_name(tmp_path):
    calls, model, reference = [], tiny.model(), tiny.model(seed=1)
    trainer = spying(DPOTrainer, ["_prepare_dataset"], calls)(
        model,
        ref_model=reference,
        args=DPOConfig(**tiny.settings(tmp_path)),
        train_dataset=tiny.pairs(2),
        processing_class=tiny.tokenizer(),
    )
    assert calls == ["_prepare_dataset"] and trainer.ref_model is reference
    assert "forward" in vars(model)  # which `without_trl_scoring` undoes
    assert set(trainer._tag_names) <= set(model.model_tags) and not trainer.aux_loss_enabled
    keep_columns(trainer, ["note"])
    assert trainer._remove_unused_columns(ROWS).column_names == ["note"]


def test_sft_masks_the_prompts_of_later_rows_and_its_token_count_can_be_put_back(tmp_path):
    args, texts = SFTConfig(**tiny.settings(tmp_path)), Dataset.from_dict({"text": ["one two three"] * 2})
    trainer = SFTTrainer(tiny.model(), args, train_dataset=texts, processing_class=tiny.tokenizer())
    labels = prepared_rows(trainer, tiny.pairs(1, sides=("completion",)), args, None, "other")[0]["labels"]
    assert labels[1] == -100 != labels[-1]

    batch = next(iter(trainer.get_train_dataloader()))
    with uncounted_tokens(trainer):
        trainer.compute_loss(trainer.model.train(), batch)
        assert trainer._total_train_tokens > 0
    assert trainer._metrics["train"]["num_tokens"] == [0]


def test_zero_3_is_switched_by_the_reference_that_loading_whole_puts_back(monkeypatch):
    config = Mock(is_zero3=lambda: True)
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", lambda: config)
    assert deepspeed.is_deepspeed_zero3_enabled()
    deepspeed.unset_hf_deepspeed_config()
    assert not deepspeed.is_deepspeed_zero3_enabled()
