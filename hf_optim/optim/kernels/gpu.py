"""Triton kernels that update any number of tensors in one launch: in float32, with stochastic rounding.

The rows of a call are contiguous and `alike`. A table on the device has a line for each row: its first block, its
size, its seed, its scale, and its tensors' addresses. Each program looks up the row that owns its block.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_optim.optim.kernels import ALIGNMENT, Row
from hf_optim.optim.precision import DITHER_STRIDE

BLOCK = 4096
WARPS = 8
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_MOST_TENSORS = 5
# A kernel can read only the globals that are marked as constant.
_BLOCK, _STRIDE, _ALIGNMENT = map(tl.constexpr, (BLOCK, DITHER_STRIDE, ALIGNMENT))
_FIRST_BLOCK, _SIZE, _SEED, _SCALE, _ADDRESSES = map(tl.constexpr, range(5))
_LINE = tl.constexpr(4 + _MOST_TENSORS)


def round_into(rows: Sequence[Row], seeds: Sequence[int]) -> None:
    """weight ← values, for rows of (weight, values)."""
    _launch(_round_kernel, rows, seeds=seeds, **_types(rows, WEIGHT=0, OTHER=1))


def add_scaled(rows: Sequence[Row], scale: float, seeds: Sequence[int], shrink: float) -> None:
    """weight ← shrink · weight + scale · direction, for rows of (weight, direction)."""
    _launch(_add_kernel, rows, float(scale), float(shrink), seeds=seeds, **_types(rows, WEIGHT=0, OTHER=1))


def adamw(rows: Sequence[Row], rates: Sequence[float], shrink: float, seeds: Sequence[int]) -> None:
    """One step of AdamW with `adam_rates`, for rows of (weight, gradient, two or three moments)."""
    types = _types(rows, WEIGHT=0, GRAD=1, FIRST=2, SECOND=3, PEAK=-1)
    _launch(_adamw_kernel, rows, *map(float, (*rates, shrink)), seeds=seeds, AMSGRAD=len(rows[0]) == 5, **types)


def alto_moments(rows: Sequence[Row], exploring: Sequence[float], rates: Sequence[float], decay: float) -> Tensor:
    """As `_update_moments` in `alto.py`."""
    blocks = _blocks(rows)
    # A norm for each block, since atomic sums would differ between ranks in their last bits.
    parts = torch.zeros(2, sum(blocks), dtype=torch.float32, device=rows[0][0].device)
    numbers = map(float, (*exploring, *rates, decay))
    _launch(_alto_moments_kernel, rows, parts[0], parts[1], *numbers, **_types(rows, WEIGHT=0, GRAD=1))
    return torch.stack(torch._foreach_norm(parts.view(-1).split(blocks * 2))).view(2, -1).T


def alto_descend(
    rows: Sequence[Row], sizes: Sequence[float], rates: Sequence[float], decay: float, seeds: Sequence[int]
) -> None:
    """As `_descend` in `alto.py`."""
    numbers = map(float, (*rates[2:], decay))
    _launch(_alto_descend_kernel, rows, *numbers, seeds=seeds, scales=sizes, **_types(rows, WEIGHT=0))


def _types(rows: Sequence[Row], **columns: int) -> dict[str, Any]:
    return {name: _TYPES[rows[0][column].dtype] for name, column in columns.items()}


def _blocks(rows: Sequence[Row]) -> list[int]:
    """A rank's shard may be empty. It gets one block, all masked."""
    return [max(1, -(-row[0].numel() // BLOCK)) for row in rows]


def _launch(
    kernel: Any,
    rows: Sequence[Row],
    *arguments: Any,
    seeds: Sequence[int] = (),
    scales: Sequence[float] = (),
    **constants: Any,
) -> None:
    device, blocks = rows[0][0].device, _blocks(rows)
    lines, is_aligned = [], True
    for index, (row, first_block) in enumerate(zip(rows, accumulate(blocks, initial=0), strict=False)):
        size, addresses = row[0].numel(), [tensor.data_ptr() for tensor in row]
        is_aligned &= all(number % ALIGNMENT == 0 for number in (size, *addresses))
        seed = seeds[index] % 2**48 if seeds else 0
        (scale_bits,) = struct.unpack("i", struct.pack("f", scales[index] if scales else 0.0))
        lines.append([first_block, size, seed, scale_bits, *addresses, *[0] * (_MOST_TENSORS - len(row))])
    with torch.cuda.device_of(rows[0][0]):
        owners = torch.repeat_interleave(_sent(blocks, device), output_size=sum(blocks))
        kernel[(sum(blocks),)](
            _sent(lines, device), owners, *arguments, ALIGNED=is_aligned, num_warps=WARPS, **constants
        )
    torch.autograd.graph.increment_version([row[0] for row in rows])


def _sent(numbers: list[Any], device: torch.device) -> Tensor:
    """From pinned memory, the copy does not wait for the device."""
    on_host = torch.tensor(numbers, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


@triton.jit
def _locate(table, owners, ALIGNED: tl.constexpr):
    """This program's line of the table, its elements of that row, and which of them exist."""
    block = tl.program_id(0).to(tl.int64)
    line = table + tl.load(owners + block) * _LINE
    size = tl.load(line + _SIZE)
    if ALIGNED:
        size = tl.multiple_of(size, _ALIGNMENT)
    index = (block - tl.load(line + _FIRST_BLOCK)) * _BLOCK + tl.arange(0, _BLOCK)
    return line, index, index < size


@triton.jit
def _tensor(line, COLUMN: tl.constexpr, TYPE: tl.constexpr, ALIGNED: tl.constexpr):
    address = tl.load(line + _ADDRESSES + COLUMN).to(tl.pointer_type(TYPE))
    if ALIGNED:
        address = tl.multiple_of(address, _ALIGNMENT)
    return address


@triton.jit
def _load(tensor, index, mask):
    return tl.load(tensor + index, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _store(tensor, index, mask, values, seed):
    """Write float32 values, rounded as `round_with_dither` does if the tensor is in half precision."""
    dither = ((index & 0xFFFF).to(tl.uint32) * _STRIDE + (seed & 0xFFFF).to(tl.uint32)).to(tl.int32) & 0xFFFF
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


@triton.jit
def _round_kernel(table, owners, WEIGHT: tl.constexpr, OTHER: tl.constexpr, ALIGNED: tl.constexpr):
    line, index, mask = _locate(table, owners, ALIGNED)
    values = _load(_tensor(line, 1, OTHER, ALIGNED), index, mask)
    _store(_tensor(line, 0, WEIGHT, ALIGNED), index, mask, values, tl.load(line + _SEED))


@triton.jit
def _add_kernel(table, owners, scale, shrink, WEIGHT: tl.constexpr, OTHER: tl.constexpr, ALIGNED: tl.constexpr):
    line, index, mask = _locate(table, owners, ALIGNED)
    weight, direction = _tensor(line, 0, WEIGHT, ALIGNED), _tensor(line, 1, OTHER, ALIGNED)
    moved = shrink * _load(weight, index, mask) + scale * _load(direction, index, mask)
    _store(weight, index, mask, moved, tl.load(line + _SEED))


@triton.jit
def _adamw_kernel(
    table, owners, first_rate, second_rate, step_size, correction, eps, shrink,
    WEIGHT: tl.constexpr, GRAD: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, PEAK: tl.constexpr,
    AMSGRAD: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    line, index, mask = _locate(table, owners, ALIGNED)
    weight, grad, seed = _tensor(line, 0, WEIGHT, ALIGNED), _tensor(line, 1, GRAD, ALIGNED), tl.load(line + _SEED)
    first, second = _tensor(line, 2, FIRST, ALIGNED), _tensor(line, 3, SECOND, ALIGNED)
    w, g = _load(weight, index, mask), _load(grad, index, mask)
    m, v = _load(first, index, mask), _load(second, index, mask)
    m += first_rate * (g - m)
    v += second_rate * (g * g - v)
    _store(first, index, mask, m, seed >> 16)
    _store(second, index, mask, v, seed >> 32)
    if AMSGRAD:
        peak = _tensor(line, 4, PEAK, ALIGNED)
        v = tl.maximum(v, _load(peak, index, mask))
        _store(peak, index, mask, v, seed >> 32)
    _store(weight, index, mask, shrink * w - step_size * m / (tl.sqrt(v) * correction + eps), seed)


@triton.jit
def _alto_moments_kernel(
    table, owners, weight_norms, update_norms, pull, average_rate, first_rate, second_rate, step_size, correction, eps,
    decay, WEIGHT: tl.constexpr, GRAD: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    line, index, mask = _locate(table, owners, ALIGNED)
    w, g = _load(_tensor(line, 0, WEIGHT, ALIGNED), index, mask), _load(_tensor(line, 1, GRAD, ALIGNED), index, mask)
    first, second = _tensor(line, 2, tl.float32, ALIGNED), _tensor(line, 3, tl.float32, ALIGNED)
    average = _tensor(line, 4, tl.float32, ALIGNED)
    m, v, mean = _load(first, index, mask), _load(second, index, mask), _load(average, index, mask)
    adapted = g + pull * (mean - g)
    m += first_rate * (adapted - m)
    v += second_rate * (adapted * adapted - v)
    tl.store(average + index, mean + average_rate * (g - mean), mask=mask)
    tl.store(first + index, m, mask=mask)
    tl.store(second + index, v, mask=mask)
    r = tl.where(mask, step_size * m / (tl.sqrt(v) * correction + eps) + decay * w, 0.0)
    tl.store(weight_norms + tl.program_id(0), tl.sqrt(tl.sum(w * w, axis=0)))
    tl.store(update_norms + tl.program_id(0), tl.sqrt(tl.sum(r * r, axis=0)))


@triton.jit
def _alto_descend_kernel(table, owners, step_size, correction, eps, decay, WEIGHT: tl.constexpr, ALIGNED: tl.constexpr):
    line, index, mask = _locate(table, owners, ALIGNED)
    weight = _tensor(line, 0, WEIGHT, ALIGNED)
    first, second = _tensor(line, 2, tl.float32, ALIGNED), _tensor(line, 3, tl.float32, ALIGNED)
    w, m, v = _load(weight, index, mask), _load(first, index, mask), _load(second, index, mask)
    r = step_size * m / (tl.sqrt(v) * correction + eps) + decay * w
    scale = tl.load(line + _SCALE).to(tl.int32).to(tl.float32, bitcast=True)
    _store(weight, index, mask, w - scale * r, tl.load(line + _SEED))
