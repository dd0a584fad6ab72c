"""The Triton kernels without a GPU: their results in Triton's interpreter, and the launches that a step takes."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_optim.optim import kernels
from hf_optim.optim.half_precision import MasterWeights, StochasticRoundingAdamW
from tests.optim import cases, kernel_checks
from tests.scaling.test_devices import Waits


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off where a GPU runs the same checks")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of the NaN
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("check", kernel_checks.CHECKS)
def test_the_kernels_compute_what_torch_does(check, dtype, monkeypatch):
    interpreted = pytest.importorskip(f"{kernels.__name__}.rounding")
    monkeypatch.setattr(kernels, "kernels_on", lambda device: interpreted)
    check(interpreted, dtype, "cpu")


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view and any(isinstance(arg, torch.Tensor) and arg.is_meta for arg in args)
        return func(*args, **(kwargs or {}))


def launches_in_a_step(build, tensors, monkeypatch):
    triton = Mock()
    monkeypatch.setattr(kernels, "kernels_on", lambda device: triton)
    weights = [
        torch.empty(14336, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(tensors)
    ]
    optimizer = build(weights)
    for _ in range(3):
        triton.reset_mock()
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        with Waits(), Launches() as launches:
            getattr(optimizer, "train", lambda: None)()
            optimizer.step()
    return launches.count + len(triton.method_calls)


@pytest.mark.parametrize(
    ("build", "most"),
    [
        (StochasticRoundingAdamW, 1),
        (lambda weights: MasterWeights(torch.optim.AdamW(weights, foreach=True)), 5),
        (cases.MAIN["msam"].build, 6),
        (cases.MAIN["alto"].build, 6),
    ],
    ids=["adamw", "masters", "msam", "alto"],
)
def test_a_large_matrix_takes_few_launches(build, most, monkeypatch):
    assert 1 <= launches_in_a_step(build, 2, monkeypatch) - launches_in_a_step(build, 1, monkeypatch) <= most


def test_other_strides_take_the_path_in_torch(monkeypatch):
    monkeypatch.setattr(kernels, "kernels_on", lambda device: Mock())
    square = torch.zeros(3, 3)
    assert kernels.kernels_for(square, square) and not kernels.kernels_for(square, square.T)
