"""The noise of `noise.py` as Triton kernels: tensors of any size are hashed, scaled and added in one launch."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_optim.optim.pazo.noise_constants import CUBIC, LINEAR, MIXERS, STEP
from hf_optim.optim.precision import DITHER_STRIDE

_BLOCK = 2048
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# A kernel can read only the globals that are marked as constant.
_STEP, _FIRST_MIXER, _SECOND_MIXER, _DITHER_STRIDE = map(tl.constexpr, (STEP, *MIXERS, DITHER_STRIDE))
_LINEAR, _CUBIC = tl.constexpr(LINEAR), tl.constexpr(CUBIC)


@triton.jit
def _normal(counter, counter_key, mixer_key):  # type: ignore[no-untyped-def]
    bits = counter * _STEP + counter_key.to(tl.uint32)
    bits = ((bits ^ (bits >> 16)) * _FIRST_MIXER) ^ mixer_key.to(tl.uint32)
    bits = (bits ^ (bits >> 15)) * _SECOND_MIXER
    bits = bits ^ (bits >> 15)
    pairs = (bits & 0x00FF00FF) + ((bits >> 8) & 0x00FF00FF)
    centred = (((pairs & 0xFFFF) + (pairs >> 16)).to(tl.int32) - 510).to(tl.float32)
    return centred * (_LINEAR + _CUBIC * (centred * centred))


@triton.jit
def _store(out, places, inside, total, counter, dither_key):  # type: ignore[no-untyped-def]
    """With stochastic rounding, as in `round_with_dither`. The store then converts without any loss."""
    dither = ((counter * _DITHER_STRIDE + dither_key.to(tl.uint32)) & 0xFFFF).to(tl.int32)
    if out.dtype.element_ty == tl.bfloat16:
        pattern = tl.minimum(total.to(tl.int32, bitcast=True), 0x7FFF0000)  # or the dither would turn a NaN into zero
        total = ((pattern + dither) & -65536).to(tl.float32, bitcast=True)
    elif out.dtype.element_ty == tl.float16:
        # The spacing of float16 here, and its inverse, are made from the exponent: a GPU's division is not exact.
        exponent = tl.maximum((total.to(tl.int32, bitcast=True) >> 23) & 0xFF, 127 - 14) - 10
        spacing = (exponent << 23).to(tl.float32, bitcast=True)
        inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        total = tl.floor(total * inverse + (dither >> 3).to(tl.float32) * (1 / 8192)) * spacing
    tl.store(out + places, total.to(out.dtype.element_ty), mask=inside)


# Triton would compile anew for a key that happens to be 1, or a multiple of 16.
@triton.jit(do_not_specialize=["counter_key", "mixer_key", "dither_key"])
def _shift(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    source, out, variance, values, rows, count, width, counter_key, mixer_key, dither_key, scale, shrink,
    block: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = places < count
    index = places
    if rows is not None:
        index = tl.load(rows + places // width, mask=inside) * width + places % width
    counter = index.to(tl.uint32)

    if values is not None:
        noise = tl.load(values + places, mask=inside).to(tl.float32)
    else:
        noise = _normal(counter, counter_key, mixer_key)

    total = noise * scale
    if variance is not None:
        total = total * tl.rsqrt(tl.load(variance + places, mask=inside, other=1.0).to(tl.float32))
    if source is not None:
        total = tl.load(source + places, mask=inside).to(tl.float32) * shrink + total
    _store(out, places, inside, total, counter, dither_key)


@triton.jit
def _shift_together(table, owners, dtype: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]
    """`table` has a line for each weight, as `shift_together` writes it. `owners` has each block's line."""
    program = tl.program_id(0).to(tl.int64)
    line = table + tl.load(owners + program) * 8
    weight = tl.load(line).to(tl.pointer_type(dtype))
    places = (program - tl.load(line + 1)) * block + tl.arange(0, block)
    inside, counter = places < tl.load(line + 2), places.to(tl.uint32)
    scale = tl.load(line + 6).to(tl.int32).to(tl.float32, bitcast=True)
    shrink = tl.load(line + 7).to(tl.int32).to(tl.float32, bitcast=True)
    change = _normal(counter, tl.load(line + 3), tl.load(line + 4)) * scale
    total = tl.load(weight + places, mask=inside).to(tl.float32) * shrink + change
    _store(weight, places, inside, total, counter, tl.load(line + 5))


def shift(
    source: Tensor | None,
    out: Tensor,
    keys: tuple[int, ...],
    scale: float = 1.0,
    shrink: float = 1.0,
    *,
    variance: Tensor | None = None,
    values: Tensor | None = None,
    rows: Tensor | None = None,
) -> None:
    """out ← shrink · source + scale · z / √variance, for flat contiguous tensors of one length.

    z is `values`, or else the noise from element 0 on, or that of the `rows` of a matrix, which lie end to end.
    """
    count = out.numel()
    if count == 0:
        return
    width = 1 if rows is None else count // rows.numel()
    # As signed 32-bit numbers, since Triton picks an argument's type by its value.
    signed = [(key ^ 2**31) - 2**31 for key in keys]
    arguments: list[Any] = [source, out, variance, values, rows, count, width, *signed, float(scale), float(shrink)]
    with torch.accelerator.device_index(out.device.index):  # Triton launches on the current device
        # Without fused multiply-adds, the bits are those of the plain tensor operations.
        _shift[(-(-count // _BLOCK),)](*arguments, block=_BLOCK, enable_fp_fusion=False)


def shift_together(rows: Sequence[tuple[Tensor, tuple[int, ...], float, float]]) -> None:
    """The same in place, for rows of (weight, keys, scale, shrink) whose weights share a device and a dtype."""
    device, dtype = rows[0][0].device, rows[0][0].dtype
    blocks = [-(-weight.numel() // _BLOCK) for weight, *_ in rows]
    if sum(blocks) == 0:
        return
    lines = [
        [weight.data_ptr(), first_block, weight.numel(), *keys, *struct.unpack("2i", struct.pack("2f", scale, shrink))]
        for (weight, keys, scale, shrink), first_block in zip(rows, accumulate(blocks, initial=0), strict=False)
    ]
    table, counts = (torch.tensor(numbers, dtype=torch.int64, device=device) for numbers in (lines, blocks))
    owners = torch.repeat_interleave(counts, output_size=sum(blocks))
    with torch.accelerator.device_index(device.index):
        _shift_together[(sum(blocks),)](table, owners, dtype=_TYPES[dtype], block=_BLOCK, enable_fp_fusion=False)
