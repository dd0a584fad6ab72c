import math
import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from hf_optim import PaZO
from hf_optim.optim.pazo import noise
from hf_optim.optim.pazo.noise import Direction, Move, hashed_normal, move_weights, normal, shift_range, shift_rows
from hf_optim.optim.precision import derive_seed
from tests import tiny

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
    monkeypatch.setattr(noise, "_cpu_kernels", lambda: None)
    monkeypatch.setattr(noise, "_CPU_CHUNK", 3000)
    assert_same_stream(shifted(weight, direction, 0.9), fast)
    z = hashed_normal(torch.arange(len(weight)), noise._keys(direction.seed))
    torch.testing.assert_close(fast, (0.9 * weight.double() + 0.01 * z).to(dtype), atol=2e-3, rtol=1e-2)


def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(noise, "_cpu_kernels", lambda: None)
    monkeypatch.setattr(noise, "_TRITON_DEVICES", ("cpu",))
    monkeypatch.setattr(noise, "_triton_kernels", cache(noise._triton_kernels.__wrapped__))


def through_every_entry(dtype, device):
    """Weights from float16's subnormal numbers up, keys with their highest bit set, and indices beyond 2^32."""
    weight = (weights(torch.float32, 5000) * torch.logspace(-8, 2, 5000)).to(device, dtype)
    direction = Direction(0x7ABCDEF1_F2345678, 0.01)
    given = direction._replace(values=weights(torch.float32, 5000).view(50, 100).to(device))
    rows = torch.tensor([49, 0, 3, 0, 3, 0, 0], dtype=torch.int32, device=device)[::2]
    gpus_nan = torch.full((5000,), 0x7FFFFFFF, dtype=torch.int32, device=device).view(torch.float32)
    in_place = weight.clone()
    shift_range(in_place, direction._replace(offset=2**32 - 100), 0, in_place, 0.9)
    together = weight.clone()
    parts = [together[:2500], together[:0], together[2500:2501], together[2501:4000], together[4000::2]]
    ways = [direction._replace(seed=direction.seed + number, offset=7 * number) for number in range(len(parts))]
    move_weights([Move(part, way.times(-way.offset), 0.9) for part, way in zip(parts, ways[::-1], strict=True)])
    exact = {
        "together": together,
        "whole": shifted(weight, direction),
        "tiny steps": shifted(weight, direction._replace(scale=1e-7)),
        "in place": in_place,
        "range": shift_range(weight, direction._replace(offset=7), 2047, weight.new_empty(2050)),
        "one element": shift_range(weight, direction, 1, weight.new_empty(1)),
        "strided": shifted(weight[::2], direction),
        "rows": shift_rows(weight, direction, rows, 100),
        "no rows": shift_rows(weight, direction, rows[:0], 100),
        "given values": shift_range(weight, given, 100, weight.new_empty(300)),
        "rows of given values": shift_rows(weight, given, rows, 100),
        "not a number": shifted(weight, given._replace(values=gpus_nan)).isnan(),
        "noise": normal(direction.seed, 3_000_000_000, 100, weight.device),
    }
    shaped = direction._replace(variance=torch.linspace(0.1, 10, 5000).view(50, 100).to(device))
    with_roots = shift_range(weight, shaped, 100, weight.new_empty(4000)), shift_rows(weight, shaped, rows, 100)
    return {name: values.cpu() for name, values in exact.items()}, torch.cat(with_roots).cpu()


@DTYPES
@pytest.mark.filterwarnings("error:PaZO")
def test_the_triton_kernel_gives_the_bits_of_the_plain_operations(dtype, monkeypatch):
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("with a GPU, test_gpu_serving.py runs the kernel itself")
    from hf_optim.optim.pazo import noise_triton

    monkeypatch.setattr(noise, "_cpu_kernels", lambda: None)
    expected, expected_with_roots = through_every_entry(dtype, CPU)
    as_on_a_gpu(monkeypatch)
    found, with_roots = through_every_entry(dtype, CPU)
    assert noise._triton_kernels(CPU) is noise_triton
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_same_stream(with_roots, expected_with_roots)


def test_on_a_gpu_a_pass_launches_once_for_each_tile(monkeypatch):
    launched = []
    kernels = SimpleNamespace(shift=lambda source, out, *args, **kwargs: launched.append(out.numel()))
    monkeypatch.setattr(noise, "_triton_kernels", lambda device: kernels)
    with torch.device("meta"):
        model = tiny.model(hidden_size=4096, intermediate_size=14336, num_hidden_layers=1, vocab_size=32768)
    ids = torch.zeros(1, 8, dtype=torch.long, device="meta")
    PaZO(model, 1e-6, preconditioner="mezo").probe(lambda: model(ids, use_cache=True).logits.sum())
    # The head has two tiles, and of the embedding only the 8 rows are shifted.
    assert len(launched) == 2 * (len(list(model.parameters())) + 1)
    assert sum(launched) == 2 * (model.num_parameters() - (32768 - 8) * 4096)


def test_on_a_gpu_an_update_launches_once(monkeypatch):
    launched, model = [], tiny.model()
    monkeypatch.setattr(noise, "_triton_kernels", lambda device: SimpleNamespace(shift_together=launched.append))
    PaZO(model, 1e-6, preconditioner="mezo").step(iter([1.0, 0.0]).__next__)
    assert [len(rows) for rows in launched] == [len(list(model.parameters()))]


def test_without_triton_it_warns_and_goes_on(monkeypatch):
    weight, direction = weights(torch.float32), Direction(5, 0.01)
    expected = shifted(weight, direction)
    as_on_a_gpu(monkeypatch)
    monkeypatch.delattr(sys.modules["hf_optim.optim.pazo"], "noise_triton", raising=False)
    monkeypatch.setitem(sys.modules, "hf_optim.optim.pazo.noise_triton", None)
    with pytest.warns(RuntimeWarning, match="without Triton"):
        assert_same_stream(shifted(weight, direction), expected)
