"""What only a GPU can show. `make gpu` runs these; HF_OPTIM_TEST_DEVICE=cpu rehearses them."""

import copy
import os
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from hf_optim import (
    ConstrainedConfig,
    ConstrainedTrainer,
    HybridCoTConfig,
    HybridCoTTrainer,
    InfiFPOConfig,
    InfiFPOTrainer,
    MATAgentConfig,
    MATAgentTrainer,
    PaZO,
    PaZOConfig,
    PaZOTrainer,
    PROConfig,
    PROTrainer,
)
from hf_optim.optim._pazo import noise as _noise
from hf_optim.optim._pazo.noise import Direction, shift_range
from hf_optim.scoring import Scorer
from hf_optim.synthesis._decoding import Draft, generate
from hf_optim.synthesis._tokens import Sampling
from tests import tiny
from tests.optim import cases

DEVICE = os.environ.get("HF_OPTIM_TEST_DEVICE", "cuda")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.mark.parametrize("in_bf16", [False, True], ids=["float32", "bf16"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "mixtral"])
def test_packed_attention_and_the_tiled_head_match_plain_passes(architecture, in_bf16):
    model, tokenizer, rows = tiny.model(architecture, initializer_range=0.05).eval(), tiny.tokenizer(), tiny.pairs(6)
    sides = list(zip(rows["chosen"], rows["rejected"], strict=True))
    plain = torch.stack(
        [
            tiny.naive_text_logp(model, tokenizer, p, text)[0]
            for p, pair in zip(rows["prompt"], sides, strict=True)
            for text in pair
        ]
    )
    moved = copy.deepcopy(model).to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=in_bf16):
        packed = Scorer(moved, tokenizer).score(list(rows["prompt"]), sides).logps
    assert_close(packed.cpu().double(), plain, rtol=1e-2 if in_bf16 else 1e-4, atol=0)
    ours, theirs = (
        torch.cat([g.flatten().cpu() for g in tiny.gradients(*side).values()])
        for side in ((moved, packed.sum()), (model, plain.sum()))
    )
    assert (ours - theirs).norm() < (0.15 if in_bf16 else 1e-3) * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_noise_kernel_gives_the_cpus_numbers(dtype):
    weight, direction = torch.linspace(-1, 1, 5_000_000).to(dtype), Direction(2**40 + 7, 0.1, offset=12345)
    expected = shift_range(weight, direction, 0, torch.empty_like(weight), 0.99)
    found = shift_range(weight.to(DEVICE), direction, 0, torch.empty_like(weight, device=DEVICE), 0.99).cpu()
    assert _noise._compiler_works
    # A fused multiply-add may tip a stochastic rounding.
    assert_close(found, expected, rtol=0, atol=4 * torch.finfo(dtype).eps)
    assert ((found - expected).abs() > 1e-6).float().mean() < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*cases.CASES, "block", "tensor", "element", "hizoo"])
def test_an_optimizer_steps_and_resumes_on_the_device(name, dtype):
    if name == "8bit" and not find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    model = cases.Bowl(dtype).to(DEVICE)

    def loss():
        return sum((weight.float() - 1).square().sum() for weight in model.weights)

    def build():
        return cases.CASES[name].build(model) if name in cases.CASES else PaZO(model, 1e-3, 0.1, preconditioner=name)

    start, optimizer = loss().item(), build()
    for step in range(20):
        cases.step_on(loss, optimizer)
        if step == 9:
            state, optimizer = cases.through_a_file(optimizer.state_dict()), build()
            optimizer.load_state_dict(state)
    tensors = [
        leaf for leaf in tree_leaves(list(optimizer.state.values())) if isinstance(leaf, torch.Tensor) and leaf.ndim
    ]
    assert loss().item() < start and {tensor.device.type for tensor in tensors} <= {DEVICE}


@pytest.mark.parametrize(
    ("trainer_class", "config"),
    [
        (InfiFPOTrainer, InfiFPOConfig),
        (PROTrainer, PROConfig),
        (HybridCoTTrainer, HybridCoTConfig),
        (PaZOTrainer, PaZOConfig),
    ],
)
def test_a_trainer_in_bf16_starts_at_the_cpus_loss(saved, tmp_path, trainer_class, config):
    def losses(**options):
        is_pazo = trainer_class is PaZOTrainer
        rows = tiny.pairs(sides=("completion",)) if is_pazo else tiny.pairs()
        extra = {"source_models": [saved["qwen"]]} if trainer_class is InfiFPOTrainer else {}
        args = config(**tiny.settings(tmp_path, learning_rate=1e-5, **options))
        trainer = trainer_class(saved["pivot"], args=args, train_dataset=rows, eval_dataset=rows, **extra)
        trainer.train()
        assert trainer.model.device.type == ("cpu" if args.use_cpu else DEVICE)
        return [*tiny.logged(trainer, "loss"), trainer.evaluate()["eval_loss"]]

    assert losses(use_cpu=DEVICE == "cpu", bf16=True) == pytest.approx(losses(), abs=0.1)


@pytest.mark.parametrize("in_bf16", [False, True], ids=["float32", "bf16"])
def test_a_constrained_run_measures_the_cpus_loss_and_holds_its_limit(saved, tmp_path, in_bf16):
    def build(**options):
        args = ConstrainedConfig(**tiny.settings(tmp_path, max_steps=4, allowed_increase=-0.02, **options))
        new, kept = (tiny.pairs(4, seed=seed, sides=("completion",)) for seed in (0, 1))
        return ConstrainedTrainer(saved["pivot"], args, train_dataset=new, retained_dataset=kept)

    expected, trainer = build().measure_retained(), build(use_cpu=DEVICE == "cpu", bf16=in_bf16)
    assert trainer.measure_retained() == pytest.approx(expected, abs=0.1 if in_bf16 else 1e-3)
    metrics = trainer.train().metrics
    assert trainer.model.device.type == DEVICE and metrics["retained_loss"] <= 1.01 * metrics["retained_limit"]


def test_mat_agent_learns_while_it_switches_in_bf16(tmp_path):
    torch.manual_seed(0)
    rows = [{"features": row, "labels": (row[:3] > 0).float()} for row in torch.randn(32, 6)]
    args = MATAgentConfig(**tiny.settings(tmp_path, use_cpu=DEVICE == "cpu", bf16=True, num_train_epochs=4))
    trainer = MATAgentTrainer(torch.nn.Linear(6, 3), args, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.model.weight.device.type == DEVICE and trainer.evaluate()["eval_loss"] < before


@pytest.mark.parametrize("architecture", ["llama", "mistral_window"])
def test_sampling_draws_the_cpus_tokens(architecture):
    def drawn(device):
        drafts = [Draft(index, list(range(5, 15 - index)), 4 + index, str(index)) for index in range(8)]
        list(generate(tiny.model(architecture).to(device).eval(), iter(drafts), Sampling(0.7, 0.9), 3))
        return [draft.ids for draft in drafts]

    assert sum(ours == theirs for ours, theirs in zip(drawn(DEVICE), drawn("cpu"), strict=True)) >= 7
