"""What the Triton kernels must compute. `test_kernels.py` runs these in the interpreter, and a GPU runs them too."""

import torch
from torch import nn

from hf_optim import ALTO
from hf_optim.optim.precision import round_stochastically

SEED = 0x1234_5678_9ABC_DEF


def normal(seed, count=2500):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def assert_rounded(actual, exact, seed):
    """With the dither that torch's path has. Float32's last bits may tip a few elements to the other neighbour."""
    expected = round_stochastically(exact.clone(), actual.dtype, seed).to(actual.dtype)
    assert (actual.cpu() == expected).float().mean() > 0.99
    torch.testing.assert_close(actual.cpu(), expected, rtol=2 * torch.finfo(actual.dtype).eps, atol=1e-6)


def rounding(kernels, dtype, device):
    nan = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    values = torch.cat([normal(0) * 10 ** (2 * normal(1)).clamp(max=3), torch.tensor([0.0, 1.0, -2.5, 1e-9]), nan])
    weight = torch.full((len(values) + 1,), 7, dtype=dtype, device=device)
    kernels.round_into(weight[:-1], values.to(device), SEED)
    assert weight[:-2].cpu().equal(round_stochastically(values[:-1].clone(), dtype, SEED).to(dtype))
    assert weight[-2].isnan() and weight[-1] == 7
    kernels.round_into(weight[:0], values[:0].to(device), SEED)


def adding(kernels, dtype, device):
    weight = normal(0).to(device, dtype)
    exact = 0.999 * weight.float().cpu() - 1e-3 * normal(1)
    kernels.add_scaled(weight, normal(1).to(device), -1e-3, SEED, 0.999)
    assert_rounded(weight, exact, SEED)


def adamw(kernels, dtype, device):
    for moment_dtype, amsgrad in ((torch.float32, False), (torch.float32, True), (torch.bfloat16, False)):
        weight, grad = normal(0).to(dtype), normal(1).to(dtype)
        moments = [moment.to(moment_dtype) for moment in (normal(2), normal(3) ** 2, normal(4) ** 2)][: 2 + amsgrad]
        exact = nn.Parameter(weight.float())
        exact.grad = grad.float()
        stock = torch.optim.AdamW([exact], 1e-2, (0.8, 0.95), eps=0.1, weight_decay=0.3, amsgrad=amsgrad)
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: len(moments)]
        state = stock.state[exact] = {name: m.float().clone() for name, m in zip(names, moments, strict=True)}
        state["step"] = torch.tensor(2.0)
        stock.step()

        weight, grad, *moments = (tensor.to(device) for tensor in (weight, grad, *moments))
        kernels.adamw(weight, grad, moments, 3, SEED, lr=1e-2, beta1=0.8, beta2=0.95, eps=0.1, weight_decay=0.3)
        assert_rounded(weight, exact.detach(), SEED)
        for index, (name, moment) in enumerate(zip(names, moments, strict=True)):
            if moment_dtype == torch.float32:
                torch.testing.assert_close(moment.cpu(), state[name])
            else:
                assert_rounded(moment, state[name], SEED >> (16 + 16 * index))


def alto(kernels, dtype, device):
    """Through the optimizer, beside its float32 steps from the same weights. A vector takes the absolute step."""
    half = [nn.Parameter(normal(0).view(shape).to(device, dtype)) for shape in ((50, 50), (2500,))]
    wide = [nn.Parameter(weight.detach().float().cpu()) for weight in half]
    options = {"lr": 0.1, "alpha": -2.0, "beta": 0.7, "weight_decay": 0.3, "absolute_lr_scale": 0.5, "eps": 0.1}
    ours, exact = ALTO(half, **options), ALTO(wide, **options)
    for step in range(3):
        for weight, twin in zip(half, wide, strict=True):
            weight.grad = normal(step + 1).view(weight.shape).to(weight)
            twin.data, twin.grad = weight.detach().float().cpu(), weight.grad.float().cpu()
        seeds = [ours._seed(slot) for slot in ours._slots()]
        ours.step()
        exact.step()
        for weight, twin, seed in zip(half, wide, seeds, strict=True):
            assert_rounded(weight.detach(), twin.detach(), seed)


CHECKS = [rounding, adding, adamw, alto]
