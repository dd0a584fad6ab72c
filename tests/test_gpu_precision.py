"""Half-precision updates on a GPU, where they run in Triton kernels."""

import pytest
import torch
from torch import nn
from torch.optim import AdamW

from hf_optim.optim.half_precision import MasterWeights, StochasticRoundingAdamW
from hf_optim.optim.kernels import triton_on
from tests.optim import cases, kernel_checks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
BUILDERS = {
    "rounding": StochasticRoundingAdamW,
    "masters": lambda weights, **options: MasterWeights(AdamW(weights, fused=True, **options)),
    "msam": cases.MAIN["msam"].build,
    "alto": cases.MAIN["alto"].build,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("check", kernel_checks.CHECKS)
def test_the_kernels_compute_what_torch_does(check, dtype):
    pytest.importorskip("triton")
    assert triton_on(torch.device("cuda", torch.cuda.current_device())) is not None
    check(dtype, "cuda")


def with_gradient(dtype, shape=(256, 384)):
    weight = nn.Parameter(torch.full(shape, 1.5, dtype=dtype, device="cuda"))
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(weight)
    return weight


@pytest.mark.parametrize("name", BUILDERS)
def test_updates_far_below_the_spacing_add_up(name):
    moved = []
    for weight in (with_gradient(torch.float32), with_gradient(torch.bfloat16)):
        optimizer = BUILDERS[name]([weight], lr=2**-7 / 20, weight_decay=0.0)
        for _ in range(60):
            getattr(optimizer, "train", lambda: None)()
            optimizer.step()
        moved.append(weight.double().flatten() - 1.5)
    assert (moved[1] @ moved[0] / (moved[0] @ moved[0])).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["rounding", "masters"])
def test_a_step_never_waits_for_the_device(name):
    optimizer = BUILDERS[name]([with_gradient(torch.bfloat16), with_gradient(torch.float32)])
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [int(state["step"]) for state in optimizer.state.values()] == [2, 2]


def test_rounding_adamw_takes_no_memory_beyond_two_bf16_moments():
    pytest.importorskip("triton")
    weight = with_gradient(torch.bfloat16, (2048, 2048))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    StochasticRoundingAdamW([weight]).step()
    assert torch.cuda.max_memory_allocated() - before <= 2.2 * weight.nbytes
