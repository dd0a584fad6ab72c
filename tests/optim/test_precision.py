import pytest
import torch

from hf_optim.optim import precision
from hf_optim.optim.precision import add_scaled, derive_seed, round_stochastically

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@HALVES
def test_every_representable_number_stays_as_it_is(dtype):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    numbers = numbers[numbers.isfinite()]
    for seed in range(8):
        assert round_stochastically(numbers.clone(), dtype, derive_seed(seed)).equal(numbers)


@HALVES
def test_each_element_goes_to_a_neighbour_and_keeps_its_mean_over_seeds(dtype):
    values = torch.tensor([0.020001, -0.020001, 1.0001, 0.9999, -3e-6, 777.7])
    rounded = torch.stack([round_stochastically(values.clone(), dtype, derive_seed(seed)) for seed in range(4000)])
    assert rounded.to(dtype).float().equal(rounded)
    low, high = rounded.aminmax(dim=0)
    assert torch.nextafter(low.to(dtype), high.to(dtype)).equal(high.to(dtype))
    assert ((rounded.double().mean(0) - values).abs() < 0.03 * (high - low)).all()


def test_buckets_are_bounded_and_hold_each_element_once(monkeypatch):
    monkeypatch.setattr(precision, "_CPU_BUCKET", 50)
    tensors = [torch.zeros(shape) for shape in ((9, 20), (3,), (), (0, 4), (120,), (2, 2))] + [torch.zeros(20, 9).T]
    for bucket in precision.buckets([(tensor,) for tensor in tensors]):
        assert sum(part.numel() for part in bucket.columns[0]) <= 50
        torch._foreach_add_(bucket.columns[0], 1)
    assert all((tensor == 1).all() for tensor in tensors)


def test_a_list_may_mix_dtypes_and_strides():
    weights = [
        torch.ones(9, 20, dtype=dtype) for dtype in (torch.bfloat16, torch.float32, torch.float16, torch.float64)
    ]
    weights.append(torch.ones(20, 9, dtype=torch.bfloat16).T)
    direction = torch.arange(9.0)[:, None].expand(9, 20)
    add_scaled(weights, [direction] * 5, 2.0, range(5), shrink=0.5)
    assert all(weight.float().equal(0.5 + 2 * direction) for weight in weights)
    assert precision.local_norms(weights).tolist() == pytest.approx([(0.5 + 2 * direction).norm().item()] * 5)
