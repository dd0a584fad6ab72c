"""The noise of `noise.py` as Numba kernels: hashed, scaled and added in one vectorised sweep."""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, int32, prange, uint32
from torch import Tensor

from hf_optim.optim.pazo.noise_constants import CUBIC, LINEAR, MIXERS, STEP
from hf_optim.optim.precision import DITHER_STRIDE
from hf_optim.utils.imports import compiled

_kernel = partial(compiled, parallel=True)


@numba.njit(inline="always")
def _counter(index: Any, stride: int, key: Any) -> Any:
    """The loops advance this by adding `stride`: a product with their 64-bit index would halve their speed."""
    return uint32(uint32(index) * uint32(stride) + key)


# Numba widens integers to 64 bits at every operation. The casts keep eight of them in a vector register.
@numba.njit(inline="always")
def _normal(bits: Any, keys: Any) -> Any:
    bits = uint32(uint32(uint32(bits ^ (bits >> uint32(16))) * uint32(MIXERS[0])) ^ keys[1])
    bits = uint32(uint32(bits ^ (bits >> uint32(15))) * uint32(MIXERS[1]))
    bits = uint32(bits ^ (bits >> uint32(15)))
    pairs = uint32((bits & uint32(0x00FF00FF)) + ((bits >> uint32(8)) & uint32(0x00FF00FF)))
    total = float32(int32(int32(uint32(pairs & uint32(0xFFFF)) + uint32(pairs >> uint32(16))) - int32(510)))
    return total * (float32(LINEAR) + float32(CUBIC) * (total * total))


@_kernel
def _shift_float32(source: Any, target: Any, starts: Any, length: int, keys: Any, scale: Any, shrink: Any) -> None:
    in_place = source.ctypes.data == target.ctypes.data
    for run in prange(len(starts)):
        start, out = starts[run], target[run * length : (run + 1) * length]
        values, counter = source[start : start + len(out)], _counter(start, STEP, keys[0])
        if in_place:  # the same loop, but with two names for one array the compiler would not vectorise it
            for i in range(len(out)):
                out[i] = out[i] * shrink + scale * _normal(counter, keys)
                counter = uint32(counter + uint32(STEP))
        else:
            for i in range(len(out)):
                out[i] = values[i] * shrink + scale * _normal(counter, keys)
                counter = uint32(counter + uint32(STEP))


@numba.njit(inline="always")
def _shifted_bfloat16(bits: Any, counter: Any, dither: Any, keys: Any, scale: Any, shrink: Any) -> Any:
    value = np.float32(np.uint32(uint32(bits) << uint32(16)).view(np.float32) * shrink + scale * _normal(counter, keys))
    return uint32(value.view(np.uint32) + uint32(dither & uint32(0xFFFF))) >> uint32(16)


@_kernel
def _shift_bfloat16(source: Any, target: Any, starts: Any, length: int, keys: Any, scale: Any, shrink: Any) -> None:
    in_place = source.ctypes.data == target.ctypes.data
    for run in prange(len(starts)):
        start, out = starts[run], target[run * length : (run + 1) * length]
        values, counter = source[start : start + len(out)], _counter(start, STEP, keys[0])
        dither = _counter(start, DITHER_STRIDE, keys[2])
        if in_place:
            for i in range(len(out)):
                out[i] = _shifted_bfloat16(out[i], counter, dither, keys, scale, shrink)
                counter, dither = uint32(counter + uint32(STEP)), uint32(dither + uint32(DITHER_STRIDE))
        else:
            for i in range(len(out)):
                out[i] = _shifted_bfloat16(values[i], counter, dither, keys, scale, shrink)
                counter, dither = uint32(counter + uint32(STEP)), uint32(dither + uint32(DITHER_STRIDE))


@_kernel
def _fill(target: Any, starts: Any, length: int, keys: Any) -> None:
    for run in prange(len(starts)):
        start, out = starts[run], target[run * length : (run + 1) * length]
        counter = _counter(start, STEP, keys[0])
        for i in range(len(out)):
            out[i] = _normal(counter, keys)
            counter = uint32(counter + uint32(STEP))


def _launch(kernel: Any, *arguments: Any) -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    kernel(*arguments)
    if torch.get_num_threads() != threads:  # the two share OpenMP, and Numba sets its count on first use
        torch.set_num_threads(threads)


def shift(
    source: Tensor, target: Tensor, starts: Tensor, length: int, keys: tuple[int, ...], scale: float, shrink: float
) -> None:
    """For flat float32 or bfloat16 tensors: the runs of `source` at `starts`, shifted, end to end in `target`."""
    is_half = source.dtype == torch.bfloat16
    source, target = (tensor.view(torch.uint16) if is_half else tensor for tensor in (source, target))
    arrays = np.from_dlpack(source), target.numpy()  # `numpy` would pin the storage, which FSDP2 has to free
    numbers = tuple(map(np.uint32, keys)), np.float32(scale), np.float32(shrink)
    _launch(_shift_bfloat16 if is_half else _shift_float32, *arrays, starts.numpy(), length, *numbers)


def normal(count: int, starts: Tensor, length: int, keys: tuple[int, ...]) -> Tensor:
    noise = torch.empty(count, dtype=torch.float32, device="cpu")
    _launch(_fill, noise.numpy(), starts.numpy(), length, tuple(map(np.uint32, keys)))
    return noise
