"""Updates of half-precision weights in one launch each: computed in float32, and rounded stochastically.

All tensors of a call are contiguous and have one shape. `precision.py` does the same in torch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_optim.optim.precision import DITHER_STRIDE

_BLOCK = 1024
_STRIDE = tl.constexpr(DITHER_STRIDE)


def round_into(weight: Tensor, values: Tensor, seed: int) -> None:
    """weight ← values."""
    _launch(_round_kernel, weight, values, seed & 0xFFFF)


def add_scaled(weight: Tensor, direction: Tensor, scale: float, seed: int, shrink: float) -> None:
    """weight ← shrink · weight + scale · direction."""
    _launch(_add_kernel, weight, direction, float(scale), float(shrink), seed & 0xFFFF)


def adamw(
    weight: Tensor,
    grad: Tensor,
    moments: Sequence[Tensor],
    step: int,
    seed: int,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    """One step of `torch.optim.AdamW`. Moments in half precision are rounded stochastically too."""
    rates = *_adam_rates(step, lr, beta1, beta2), eps, 1 - lr * weight_decay
    seeds = [(seed >> shift) & 0xFFFF for shift in (0, 16, 32)]
    first, second, peak = moments[0], moments[1], moments[-1]
    _launch(_adamw_kernel, weight, grad, first, second, peak, *map(float, rates), *seeds, AMSGRAD=len(moments) == 3)


def alto_descent(
    weight: Tensor, grad: Tensor, state: Sequence[Tensor], step: int, group: Mapping[str, Any], out: Tensor
) -> None:
    """ALTO's −r. `state` is the gradient's average and Adam's two moments, in float32, and takes in the gradient."""
    exploring = -group["alpha"] * (1 - group["beta"]), 1 - group["beta"]
    rates = *exploring, *_adam_rates(step, 1.0, *group["betas"]), group["eps"], group["weight_decay"]
    _launch(_alto_kernel, weight, grad, *state, out, *map(float, rates))


def add_trusted(weight: Tensor, descent: Tensor, norms: Tensor, lr: float, eps: Sequence[float], seed: int) -> None:
    """weight ← weight + lr · descent · ALTO's `trust_ratio` of their two `norms`, which stay on the device."""
    _launch(_trusted_kernel, weight, descent, norms, lr, *eps, seed & 0xFFFF)


def _adam_rates(step: int, lr: float, beta1: float, beta2: float) -> tuple[float, ...]:
    return 1 - beta1, 1 - beta2, lr / (1 - beta1**step), (1 - beta2**step) ** -0.5


def _launch(kernel: Any, weight: Tensor, *arguments: Any, **constants: Any) -> None:
    if count := weight.numel():  # a rank's shard may be empty
        with torch.cuda.device_of(weight):
            kernel[(triton.cdiv(count, _BLOCK),)](count, weight, *arguments, BLOCK=_BLOCK, **constants)
        torch.autograd.graph.increment_version(weight)


@triton.jit
def _load(tensor, index, mask):  # type: ignore[no-untyped-def]
    return tl.load(tensor + index, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _store(tensor, index, mask, values, seed):  # type: ignore[no-untyped-def]
    """Write float32 values, rounded as `round_with_dither` does if the tensor is in half precision."""
    dither = ((index * _STRIDE + seed) & 0xFFFF).to(tl.int32)
    bits = values.to(tl.int32, bitcast=True)
    if tensor.dtype.element_ty == tl.bfloat16:
        # CUDA's NaN has all its bits set, and the dither would carry it over to zero.
        upper = (tl.minimum(bits, 0x7FFF0000) + dither) >> 16
        tl.store(tensor + index, upper.to(tl.int16).to(tl.bfloat16, bitcast=True), mask=mask)
    elif tensor.dtype.element_ty == tl.float16:
        # The spacing is 2^-10 of the binade, and no less than 2^-24. Its inverse is exact, which a division is not.
        exponent = tl.maximum((bits >> 23) & 0xFF, 113) - 10
        spacing = (exponent << 23).to(tl.float32, bitcast=True)
        inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        steps = tl.floor(values * inverse + (dither >> 3).to(tl.float32) * 0.0001220703125)  # 2^-13
        tl.store(tensor + index, (steps * spacing).to(tl.float16), mask=mask)
    else:
        tl.store(tensor + index, values, mask=mask)


@triton.jit(do_not_specialize=["seed"])
def _round_kernel(count, weight, values, seed, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    _store(weight, index, mask, _load(values, index, mask), seed)


@triton.jit(do_not_specialize=["seed"])
def _add_kernel(count, weight, direction, scale, shrink, seed, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    _store(weight, index, mask, shrink * _load(weight, index, mask) + scale * _load(direction, index, mask), seed)


@triton.jit(do_not_specialize=["weight_seed", "first_seed", "second_seed"])
def _adamw_kernel(  # type: ignore[no-untyped-def]
    count,
    weight,
    grad,
    first,
    second,
    peak,
    first_rate,
    second_rate,
    step_size,
    correction,
    eps,
    shrink,
    weight_seed,
    first_seed,
    second_seed,
    BLOCK: tl.constexpr,
    AMSGRAD: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    g, m, v = _load(grad, index, mask), _load(first, index, mask), _load(second, index, mask)
    m += first_rate * (g - m)
    v += second_rate * (g * g - v)
    _store(first, index, mask, m, first_seed)
    _store(second, index, mask, v, second_seed)
    if AMSGRAD:
        v = tl.maximum(v, _load(peak, index, mask))
        _store(peak, index, mask, v, second_seed)
    moved = shrink * _load(weight, index, mask) - step_size * m / (tl.sqrt(v) * correction + eps)
    _store(weight, index, mask, moved, weight_seed)


@triton.jit
def _alto_kernel(  # type: ignore[no-untyped-def]
    count,
    weight,
    grad,
    average,
    first,
    second,
    out,
    pull,
    average_rate,
    first_rate,
    second_rate,
    step_size,
    correction,
    eps,
    weight_decay,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    g, mean = _load(grad, index, mask), _load(average, index, mask)
    tl.store(average + index, mean + average_rate * (g - mean), mask=mask)
    g += pull * (mean - g)
    m, v = _load(first, index, mask), _load(second, index, mask)
    m += first_rate * (g - m)
    v += second_rate * (g * g - v)
    tl.store(first + index, m, mask=mask)
    tl.store(second + index, v, mask=mask)
    r = step_size * m / (tl.sqrt(v) * correction + eps) + weight_decay * _load(weight, index, mask)
    tl.store(out + index, -r, mask=mask)


@triton.jit(do_not_specialize=["seed"])
def _trusted_kernel(count, weight, descent, norms, lr, norm_eps, ratio_eps, seed, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    weight_norm, update_norm = tl.load(norms), tl.load(norms + 1)
    size = weight_norm + norm_eps
    ratio = tl.where((weight_norm > 0) & (update_norm > 0), size / (update_norm + ratio_eps * size), 1.0)
    _store(weight, index, mask, _load(weight, index, mask) + lr * ratio * _load(descent, index, mask), seed)
