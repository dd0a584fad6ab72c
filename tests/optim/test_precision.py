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


def test_a_large_weight_is_updated_in_pieces(monkeypatch):
    monkeypatch.setattr(precision, "_PIECE", 50)
    weight = torch.ones(9, 20, dtype=torch.bfloat16)
    add_scaled(weight, torch.arange(9.0)[:, None].expand(9, 20), 2.0, seed=0, shrink=0.5)
    assert weight.float().equal((0.5 + 2 * torch.arange(9.0))[:, None].expand(9, 20))
