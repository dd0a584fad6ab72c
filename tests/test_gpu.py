"""What only a GPU can show. `make gpu` runs these; HF_OPTIM_TEST_DEVICE=cpu rehearses them."""

import copy
import math
import os
import warnings
from importlib.util import find_spec

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

from benchmarks._exchange import EchoLink, LinkedSADL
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
from hf_optim.optim.pazo.noise import Direction, shift_range
from hf_optim.scoring import Scorer
from hf_optim.synthesis.decoding import Draft, Sampling, generate
from tests import tiny
from tests.optim import cases

DEVICE = os.environ.get("HF_OPTIM_TEST_DEVICE", "cuda")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU"),
]
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="cannot be rehearsed")
FAMILIES = ["llama", "gpt2", "gemma_window", "gemma3_vision", "gemma4", "phi4_mini", "gpt_oss", "llama4", "qwen3_5"]


@needs_cuda
@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        (torch.bfloat16, (64, 64), {"window": 128, "has_sinks": True}),
        (torch.bfloat16, (128, 128), {}),
        (torch.float16, (192, 128), {"chunk": 300}),
        (torch.bfloat16, (256, 256), {"window": 500, "softcap": 5.0}),
        (torch.bfloat16, (512, 512), {}),
        (torch.float32, (64, 64), {"window": 77, "has_sinks": True, "softcap": 5.0}),
    ],
)
def test_the_attention_kernel_at_real_sizes(dtype, sizes, options):
    from tests.scoring.test_attention_kernel import errors, packed

    limit = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}[dtype]
    assert errors(packed(scale=23), dtype, sizes, heads=(8, 2), **options).max() < limit


@pytest.mark.parametrize("in_bf16", [False, True], ids=["float32", "bf16"])
@pytest.mark.parametrize("architecture", FAMILIES)
def test_packed_attention_and_the_fused_head_match_plain_passes(architecture, in_bf16, warned):
    model, tokenizer, rows = tiny.model(architecture, initializer_range=0.05).eval(), tiny.tokenizer(), tiny.pairs(6)
    sides = list(zip(rows["chosen"], rows["rejected"], strict=True))

    def plain(lm):
        texts = [(prompt, text) for prompt, pair in zip(rows["prompt"], sides, strict=True) for text in pair]
        return torch.stack([tiny.naive_text_logp(lm, tokenizer, *text)[0] for text in texts])

    def gradient(lm, logps):
        return torch.cat([part.flatten().cpu() for part in tiny.gradients(lm, logps.sum()).values()])

    moved, expected, exact = copy.deepcopy(model).to(DEVICE), plain(model), gradient(model, plain(model))
    with torch.autocast(DEVICE, torch.bfloat16, enabled=in_bf16):
        packed, rounded = Scorer(moved, tokenizer).score(list(rows["prompt"]), sides).logps, plain(moved)
    assert_close(packed.cpu().double(), expected, rtol=1e-2 if in_bf16 else 1e-4, atol=0)
    # In bf16, no further off than a few times what a plain pass is.
    allowed = 3 * (gradient(moved, rounded) - exact).norm() if in_bf16 else 1e-3 * exact.norm()
    assert (gradient(moved, packed) - exact).norm() < allowed
    assert not warned("padded")


class WatchSecondStep(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        torch.cuda.set_sync_debug_mode("warn" if state.global_step == 1 else "default")


@needs_cuda
@pytest.mark.parametrize(
    ("trainer_class", "config", "architecture"),
    [
        (InfiFPOTrainer, InfiFPOConfig, "gemma3"),
        (PROTrainer, PROConfig, "llama"),
        (HybridCoTTrainer, HybridCoTConfig, "gemma_window"),
        (PROTrainer, PROConfig, "qwen3_5"),
    ],
)
def test_a_step_never_drains_the_device(saved, tmp_path, trainer_class, config, architecture):
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "logging_steps": 100}
    args = config(**tiny.settings(tmp_path, use_cpu=False, bf16=True, **options))
    extra = {"source_models": [saved["qwen"]]} if trainer_class is InfiFPOTrainer else {}
    extra |= {"processing_class": tiny.tokenizer(), "callbacks": [WatchSecondStep]}
    trainer = trainer_class(tiny.model(architecture), args=args, train_dataset=tiny.pairs(24), **extra)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert not {f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)}


def test_a_loss_that_is_not_finite_stops_the_run_before_the_update(saved, tmp_path):
    args = PROConfig(**tiny.settings(tmp_path, use_cpu=DEVICE == "cpu", gradient_accumulation_steps=2))
    trainer = PROTrainer(saved["pivot"], args=args, train_dataset=tiny.pairs())
    trainer.train_dataset = trainer.train_dataset.map(
        lambda row: {"reference_logps": [math.nan] * 2 if row["row_index"] == 5 else row["reference_logps"]}
    )
    before = tiny.weights(trainer.model)
    with pytest.raises(FloatingPointError, match=r"step 1, on the rows \[5\]"):
        trainer.train()
    assert_close(tiny.weights(trainer.model), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_noise_kernel_gives_the_cpus_numbers(dtype):
    weight, direction = torch.linspace(-1, 1, 5_000_000).to(dtype), Direction(2**40 + 7, 0.1, offset=12345)
    expected = shift_range(weight, direction, 0, torch.empty_like(weight), 0.99)
    found = shift_range(weight.to(DEVICE), direction, 0, torch.empty_like(weight, device=DEVICE), 0.99).cpu()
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


STEPPERS = {
    "msam": cases.MAIN["msam"].build,
    "alto": cases.MAIN["alto"].build,
    "sara": cases.CASES["muon"].build,
    "sadl, 2 ranks": lambda model: LinkedSADL(EchoLink(2), model, 1e-2, compression=0.02),
    "sadl, 4 ranks": lambda model: LinkedSADL(EchoLink(4), model, 1e-2, compression=0.02),
    "pazo": lambda model: PaZO(model, 5e-3, relative_lr=True),
}


@pytest.mark.parametrize("name", STEPPERS)
def test_an_optimizer_moves_a_model_as_on_the_cpu(name):
    """Only nearly, since a sign or an Adam step flips where a gradient is all rounding error."""

    def change_on(device):
        model = tiny.model().to(device)
        ids = torch.randint(300, (4, 12), generator=torch.Generator().manual_seed(0)).to(device)
        start, optimizer = parameters_to_vector(model.parameters()).detach(), STEPPERS[name](model)
        for _ in range(4):
            cases.step_on(lambda: model(ids, labels=ids).loss, optimizer)
        return (parameters_to_vector(model.parameters()).detach() - start).cpu()

    expected = change_on("cpu")
    assert (change_on(DEVICE) - expected).norm() < 0.1 * expected.norm()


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
    before = trainer.evaluate()["eval_map"]
    trainer.train()
    assert trainer.model.weight.device.type == DEVICE and trainer.evaluate()["eval_map"] > before


@pytest.mark.parametrize("architecture", ["llama", "mistral_window"])
def test_sampling_draws_the_cpus_tokens(architecture):
    def drawn(device):
        drafts = [Draft(index, list(range(5, 15 - index)), 4 + index, str(index)) for index in range(8)]
        list(generate(tiny.model(architecture).to(device).eval(), iter(drafts), Sampling(0.7, 0.9), 3))
        return [draft.ids for draft in drafts]

    assert sum(ours == theirs for ours, theirs in zip(drawn(DEVICE), drawn("cpu"), strict=True)) >= 7
