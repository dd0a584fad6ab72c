"""Faults that need no second process."""

from functools import partial

import pytest
import torch
from datasets import Dataset

from hf_optim import PaZOConfig, PaZOTrainer, PROConfig, PROTrainer
from hf_optim.trainers import pushing as pushing_module
from hf_optim.trainers.sft import SupervisedConfig, SupervisedTrainer
from tests import tiny


def pushing(saved, tmp_path):
    args = PROConfig(**tiny.settings(tmp_path, push_to_hub=True, hub_token="hf_secret", max_steps=1))
    return PROTrainer(saved["pivot"], args=args, train_dataset=tiny.pairs(2))


@pytest.mark.parametrize("status", [429, 500])
def test_a_passing_fault_of_the_hub_is_waited_out(saved, tmp_path, stand_in, status):
    stand_in.faults = {"/repos/create": [status], "/commit/": [status] * 2}
    pushing(saved, tmp_path).save_model()
    assert "model.safetensors" in dict(stand_in.uploads) and not any(stand_in.faults.values())


@pytest.mark.parametrize(
    ("status", "remedy"), [(401, "hf auth login"), (429, "Try again later"), (500, "Try again later")]
)
def test_a_lasting_fault_of_the_hub_is_explained_and_the_model_stays(saved, tmp_path, stand_in, status, remedy):
    trainer = pushing(saved, tmp_path)
    trainer.train()
    stand_in.faults = {"/commit/": [status] * 99, "/repos/create": [status] * 99}
    with pytest.raises(ConnectionError, match=f"answers {status}.*{remedy}.*is saved in .*push_to_hub"):
        trainer.save_model()
    assert (tmp_path / "out" / "model.safetensors").exists() and (tmp_path / "out" / "README.md").exists()
    with pytest.raises(ConnectionError, match=f"Cannot create out.*{status}"):
        pushing(saved, tmp_path)
    assert len(stand_in.faults["/repos/create"]) <= 99 - (1 if status == 401 else 1 + len(pushing_module._PAUSES))


@pytest.mark.parametrize(
    ("trainer_class", "config"), [(SupervisedTrainer, SupervisedConfig), (PaZOTrainer, PaZOConfig)]
)
def test_a_loss_that_is_not_finite_stops_with_its_step_and_rows(tmp_path, trainer_class, config):
    model, tokenizer, rows = tiny.model(), tiny.tokenizer(), tiny.pairs(12, sides=("completion",)).to_list()
    rows[5]["prompt"] += "!"
    seen = []

    def spoil(module, args, output):
        """The second time that the row comes, after the shuffle has changed."""
        if (args[0] == tokenizer.convert_tokens_to_ids("!")).any() and trainer.state.epoch >= 1:
            seen.append(trainer.state.global_step + 1)
            return output * torch.nan
        return output

    model.model.embed_tokens.register_forward_hook(spoil)
    settings = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-4,
    }
    trainer = trainer_class(
        model,
        args=config(**tiny.settings(tmp_path, **settings)),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    with pytest.raises(FloatingPointError, match=r"on the rows \[(5, \d+|\d+, 5)\]") as stop:
        trainer.train()
    assert f"step {seen[0]}," in str(stop.value) and all(weight.isfinite().all() for weight in model.parameters())


def test_a_recipe_goes_on_from_its_own_checkpoints_only(hf_optim, tmp_path, saved):
    def run(rows=8, **changes):
        tiny.pairs(rows).to_json(tmp_path / "pairs.jsonl")
        settings = tiny.settings(tmp_path, **{"max_steps": 3, "save_strategy": "steps", "save_steps": 1, **changes})
        flags = [f"--{name}={value}" for name, value in settings.items()]
        printed = hf_optim(
            "pro", "--model_name_or_path", saved["pivot"], "--dataset_name", tmp_path / "pairs.jsonl", *flags
        )
        return "Going on from" in printed, (tmp_path / "out" / "model.safetensors").read_bytes()

    _, weights = run()
    (tmp_path / "out" / "model.safetensors").write_bytes(weights[:-1])
    assert run(logging_steps=2) == (True, weights)
    assert run(resume_from_checkpoint="false") == (False, weights)
    (tmp_path / "out" / "checkpoint-3" / "adapter_model.safetensors").touch()
    run = partial(run, overwrite_output_dir=True)
    assert not run(rows=7)[0] and not (tmp_path / "out" / "checkpoint-3" / "adapter_model.safetensors").exists()
    assert [run(save_only_model=True)[0] for _ in range(2)] == [False, False]
    assert [run(dataset_streaming=True, beta=0.2)[0] for _ in range(2)] == [False, True]
