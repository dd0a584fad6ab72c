"""What the list operations must compute. `test_kernels.py` runs these in torch and in Triton's interpreter."""

import torch
from torch import nn

from hf_optim import ALTO
from hf_optim.optim.precision import AdamTensors, adamw_update, add_scaled, round_into, round_stochastically

# Two blocks, an empty shard, a size that a GPU reads in vectors, and one that it cannot.
SIZES = (4800, 0, 320, 1001)
SEEDS = [0x1234_5678_9ABC_DEF * (number + 1) for number in range(len(SIZES))]


def normal(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, generator=generator).to(dtype) for size in SIZES]


def on(device, tensors):
    return [tensor.to(device, copy=True) for tensor in tensors]


def assert_rounded(actual, exact, seeds):
    """Each as if it were rounded alone. Float32's last bits may tip a few elements to the other neighbour."""
    actual = torch.cat(list(actual)).detach().cpu()
    if actual.dtype == torch.float32:
        torch.testing.assert_close(actual, torch.cat(list(exact)))
        return
    parts = [round_stochastically(x.detach().clone(), actual.dtype, seed) for x, seed in zip(exact, seeds, strict=True)]
    expected = torch.cat(parts).to(actual.dtype)
    assert (actual == expected).float().mean() > 0.99
    torch.testing.assert_close(actual, expected, rtol=2 * torch.finfo(actual.dtype).eps, atol=1e-6)


def rounding(dtype, device):
    values = [digits * 10 ** (2 * power).clamp(max=3) for digits, power in zip(normal(0), normal(1), strict=True)]
    values[0][:4] = torch.tensor([0.0, 1.0, -2.5, 1e-9])
    values[-1].view(torch.int32)[-1] = 0x7FFFFFFF  # CUDA's NaN
    padded = [torch.full((size + 2,), 7, dtype=dtype, device=device) for size in SIZES]
    round_into([weight[1:-1] for weight in padded], on(device, values), SEEDS)
    for weight, exact, seed in zip(padded, values, SEEDS, strict=True):
        expected = round_stochastically(exact.clone(), dtype, seed).to(dtype)
        torch.testing.assert_close(weight[1:-1].cpu(), expected, rtol=0, atol=0, equal_nan=True)
        assert weight[0] == weight[-1] == 7
    assert padded[-1][-2].isnan()


def adding(dtype, device):
    for weight_dtype, direction_dtype in ((dtype, torch.float32), (torch.float32, dtype)):
        weights, directions = normal(0, weight_dtype), normal(1, direction_dtype)
        exact = [0.999 * w.float() - 1e-3 * d.float() for w, d in zip(weights, directions, strict=True)]
        weights = on(device, weights)
        add_scaled(weights, on(device, directions), -1e-3, SEEDS, 0.999)
        assert_rounded(weights, exact, SEEDS)


def adamw(dtype, device):
    options, steps = {"lr": 1e-2, "betas": (0.8, 0.95), "eps": 0.1, "weight_decay": 0.3}, (3, 3, 5, 3)
    for moment_dtype, amsgrad in ((torch.float32, False), (torch.float32, True), (torch.bfloat16, False)):
        weights, grads = normal(0, dtype), normal(1, dtype)
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + amsgrad]
        moments = {name: normal(2 + n, moment_dtype) for n, name in enumerate(names)}
        for name in names[1:]:
            torch._foreach_abs_(moments[name])
        exact = [nn.Parameter(weight.float()) for weight in weights]
        stock = torch.optim.AdamW(exact, amsgrad=amsgrad, **options)
        for index, twin in enumerate(exact):
            twin.grad = grads[index].float()
            stock.state[twin] = {name: moments[name][index].float().clone() for name in names}
            stock.state[twin]["step"] = torch.tensor(steps[index] - 1.0)
        stock.step()

        weights, moments = on(device, weights), [on(device, moments[name]) for name in names]
        adamw_update(map(AdamTensors, weights, on(device, grads), zip(*moments, strict=True), steps, SEEDS), **options)
        assert_rounded(weights, exact, SEEDS)
        for name, actual, shift in zip(names, moments, (16, 32, 32), strict=False):
            assert_rounded(actual, [stock.state[twin][name] for twin in exact], [seed >> shift for seed in SEEDS])


def alto(dtype, device):
    """Through the optimizer, beside its float64 steps from the same weights. A vector takes the absolute step."""
    shapes = (60, 80), (0, 3), (16, 20), (1001,)
    weights = [nn.Parameter(w.view(shape).to(device)) for w, shape in zip(normal(0, dtype), shapes, strict=True)]
    wide = [nn.Parameter(weight.detach().double().cpu()) for weight in weights]
    options = {"lr": 0.1, "alpha": -2.0, "beta": 0.7, "weight_decay": 0.3, "absolute_lr_scale": 0.5, "eps": 0.1}
    ours, exact = ALTO(weights, **options), ALTO(wide, **options)
    for step in range(2):
        for weight, twin, grad in zip(weights, wide, normal(step + 1), strict=True):
            weight.grad = grad.view(weight.shape).to(weight)
            twin.data, twin.grad = weight.detach().double().cpu(), weight.grad.double().cpu()
        seeds = [ours._seed(slot) for slot in ours._slots()]
        ours.step()
        exact.step()
        assert_rounded([weight.view(-1) for weight in weights], [twin.view(-1).float() for twin in wide], seeds)


CHECKS = [rounding, adding, adamw, alto]
