"""bf16 weights learn at the papers' tiny rates, in each trainer and with any optimizer."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from hf_optim.trainers import base
from hf_optim.trainers.sft import SupervisedConfig, SupervisedTrainer
from tests import tiny
from tests.processes import launch_two_ranks
from tests.trainers import small_updates_ranks
from tests.trainers.conftest import builder
from tests.trainers.test_export import stated

BF16 = {"model_init_kwargs": {"dtype": "bfloat16"}}
RESUMABLE = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "learning_rate": 1e-4}


@pytest.fixture
def sft(saved, tmp_path):
    return builder(SupervisedTrainer, SupervisedConfig, tmp_path, train_dataset=tiny.thumbs([True] * 8))


def load(saved, dtype):
    return AutoModelForCausalLM.from_pretrained(saved["pivot"], dtype=torch.bfloat16).to(dtype)


def change(trainer):
    before = tiny.weights(trainer.model)
    trainer.train()
    return torch.cat([(w.double() - before[name]).flatten() for name, w in tiny.weights(trainer.model).items()])


def share_learnt(build):
    """The bf16 run's change along the float32 run's. Each step is about a hundredth of a typical weight's spacing."""
    exact, half = (change(build(dtype)) for dtype in (torch.float32, torch.bfloat16))
    return (half @ exact / (exact @ exact)).item()


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor", "adamw_8bit"])
@pytest.mark.parametrize("kind", ["pro", "sft"])
def test_bf16_weights_learn_what_float32_ones_do(kind, optim, saved, request):
    trainer, options = request.getfixturevalue(kind), {"optim": optim, "learning_rate": 1e-5, "max_steps": 6}
    assert share_learnt(lambda dtype: trainer(model=load(saved, dtype), **options)) == pytest.approx(1, abs=0.15)


def test_so_they_do_with_a_given_optimizer_and_its_schedule(pro, saved):
    def build(dtype):
        model = load(saved, dtype)
        optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-5)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.2)
        return pro(model=model, optimizers=(optimizer, schedule), learning_rate=1e-5, max_steps=4)

    assert share_learnt(build) == pytest.approx(1, abs=0.15)


def test_a_bf16_adapter_has_float32_masters(pro, saved):
    def build(dtype):
        torch.manual_seed(0)
        adapter = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(load(saved, torch.float32), adapter).bfloat16().to(dtype)
        trainers.append(pro(model=model, learning_rate=1e-5, max_steps=6))
        return trainers[-1]

    trainers = []
    assert share_learnt(build) == pytest.approx(1, abs=0.15)
    assert {state["exp_avg"].dtype for state in trainers[1].optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize("case", ["adamw_torch_fused", "adamw_8bit", "adapter"])
def test_a_resumed_run_equals_the_unbroken_one(pro, saved, case, tmp_path):
    def build():
        if case != "adapter":
            return pro(optim=case, **BF16, **RESUMABLE)
        torch.manual_seed(0)
        model = get_peft_model(load(saved, torch.bfloat16), LoraConfig(target_modules="all-linear")).bfloat16()
        return pro(model=model, **RESUMABLE)

    unbroken = build()
    unbroken.train()
    resumed = build()
    resumed.train(tmp_path / "out" / "checkpoint-2")
    assert_close(tiny.weights(resumed.model), tiny.weights(unbroken.model), rtol=0, atol=0)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor"])
def test_a_checkpoint_of_the_plain_optimizer_resumes(pro, optim, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(base, "keeping_small_updates", lambda optimizer, *_: optimizer)
        pro(optim=optim, **BF16, **RESUMABLE).train()
    resumed = pro(optim=optim, **BF16, **RESUMABLE)
    resumed.train(tmp_path / "out" / "checkpoint-2")
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {4}


@pytest.mark.slow
def test_two_ranks_stay_identical_resume_exactly_and_export_from_shards(tmp_path):
    half = tiny.save(tmp_path / "half", "qwen2", tiny.tokenizer(), dtype=torch.bfloat16)
    launch_two_ranks(small_updates_ranks.__name__, tmp_path, half)
    assert [stated(tmp_path / name / "out") for name in ("large", "tiny")] == ["bfloat16", "float32"]
    first, second = (torch.load(tmp_path / f"rank_{rank}.pt") for rank in (0, 1))
    assert_close(first, second, rtol=0, atol=0)
    assert len(first) == 4
    for case in first.values():
        assert_close(case["resumed"], case["unbroken"], rtol=0, atol=0)
        # Rounded to nearest, a step of 1e-4 moves no weight above 0.06.
        moved = [(case["unbroken"][name] != start)[start.abs() > 0.1] for name, start in case["start"].items()]
        assert torch.cat(moved).float().mean() > 0.02
