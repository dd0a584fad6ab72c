import math
import shutil

import pytest
import torch

from hf_optim.optim._pazo import noise as _noise
from hf_optim.optim._pazo.noise import Direction, hashed_normal, normal, shift_range, shift_rows
from hf_optim.optim._precision import derive_seed

CPU, COUNT = torch.device("cpu"), 1 << 20
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
FIVE_SIGMA = 5 / math.sqrt(COUNT)


def draw(*seed):
    return normal(derive_seed(*seed), 0, COUNT, CPU).double()


def shifted(weight, direction, shrink=1.0):
    return shift_range(weight, direction, 0, torch.empty_like(weight), shrink)


def weights(dtype, count=20_000):
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).to(dtype)


def assert_same_stream(actual, expected):
    """A fused multiply-add may differ in the last bit, and very rarely tip a rounding."""
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=2 * torch.finfo(actual.dtype).eps)
    assert actual.element_size() > 2 or (actual != expected).float().mean() < 1e-3


def test_the_stream_is_that_of_its_definition_in_plain_integers():
    def by_hand(index, low, high):
        bits = (index * 0x61C88647 + low) % 2**32
        bits = (bits ^ bits >> 16) * 0x21F0AAAD % 2**32 ^ high
        bits = (bits ^ bits >> 15) * 0x735A2D97 % 2**32
        total = sum((bits ^ bits >> 15).to_bytes(4)) - 510
        return 0.00642104061 * total + 5.77395428e-09 * total**3

    for start in (0, 3_000_000_000):
        expected = [by_hand(start + index, 4_000_000_007, 123) for index in range(50)]
        assert normal(123 << 32 | 4_000_000_007, start, 50, CPU).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_it_has_a_normal_numbers_moments_and_shape(seed):
    z = draw(seed)
    for power, moment, spread in ((1, 0, 1), (2, 1, 2**0.5), (3, 0, 15**0.5), (4, 3, 96**0.5)):
        assert abs((z**power).mean() - moment) < spread * FIVE_SIGMA
    assert (torch.special.ndtr(z.sort().values) - torch.linspace(0, 1, COUNT)).abs().max() < 0.004


def test_no_element_tells_of_another():
    z = draw(0)
    for values in (z, (z**2 - 1) / 2**0.5):  # the estimate for each element relies on the squares
        correlations = torch.fft.irfft(torch.fft.rfft(values).abs() ** 2)[1:] / COUNT
        assert correlations.abs().max() < 1.3 * FIVE_SIGMA  # over a million lags


def test_no_stream_tells_of_another_at_any_offset():
    first = torch.fft.rfft(draw(0, "probe", 0, 0))
    for other in (draw(0, "probe", 1, 0), draw(0, "probe", 0, 1), draw(1, "probe", 0, 0)):
        assert (torch.fft.irfft(first * torch.fft.rfft(other).conj()) / COUNT).abs().max() < 1.3 * FIVE_SIGMA


def test_as_a_matrix_it_has_a_random_matrixs_spectrum():
    assert torch.linalg.matrix_norm(draw(0).view(4096, 256), 2).item() == pytest.approx(64 + 16, rel=0.02)


@DTYPES
def test_chunks_rows_and_threads_do_not_change_it(dtype):
    weight, direction = weights(dtype), Direction(derive_seed(1), 0.01)
    whole = shifted(weight, direction)
    assert_same_stream(shift_range(weight, direction, 8190, weight.new_empty(777)), whole[8190 : 8190 + 777])
    rows = torch.tensor([199, 3, 3, 0])
    assert_same_stream(shift_rows(weight, direction, rows, 100), whole.view(200, 100)[rows].flatten())
    torch.set_num_threads(2)
    try:
        assert shift_range(weight, direction, 0, weight).equal(whole)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@DTYPES
def test_the_fallback_gives_the_same_stream(dtype, monkeypatch):
    weight, direction = weights(dtype), Direction(derive_seed(1), 0.01)
    fast = shifted(weight, direction, 0.9)
    monkeypatch.setattr(_noise, "_cpu_kernels", lambda: None)
    monkeypatch.setattr(_noise, "_CPU_CHUNK", 3000)
    assert_same_stream(shifted(weight, direction, 0.9), fast)
    z = hashed_normal(torch.arange(len(weight)), _noise._keys(direction.seed))
    torch.testing.assert_close(fast, (0.9 * weight.double() + 0.01 * z).to(dtype), atol=2e-3, rtol=1e-2)


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    def switch():
        monkeypatch.setattr(_noise, "_cpu_kernels", lambda: None)
        monkeypatch.setattr(_noise, "_is_compiled", lambda device: _noise._compiler_works)
        monkeypatch.setattr(_noise, "_compiler_works", True)

    return switch


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on the CPU")
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_accelerators_route_compiles_once_and_gives_the_same_stream(as_on_an_accelerator):
    cases = [(weights(torch.bfloat16, 5000 + 77 * n), Direction(derive_seed(n), 0.01 * n)) for n in (1, 2, 3)]
    expected = [shifted(*case) for case in cases]
    as_on_an_accelerator()
    with torch._dynamo.config.patch(recompile_limit=1):
        for case, values in zip(cases, expected, strict=True):
            assert_same_stream(shifted(*case), values)


def test_without_a_compiler_it_warns_and_goes_on(as_on_an_accelerator, monkeypatch):
    weight, direction = weights(torch.float32), Direction(5, 0.01)
    expected = shifted(weight, direction)
    as_on_an_accelerator()
    monkeypatch.setattr(_noise, "_compiled", lambda: 1 / 0)
    with pytest.warns(RuntimeWarning, match="cannot be compiled"):
        assert_same_stream(shifted(weight, direction), expected)
