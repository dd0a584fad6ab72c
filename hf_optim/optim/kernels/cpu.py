"""Numba kernels for MSAM's and ALTO's steps on large float32 tensors, where each pass over memory counts.

One launch takes any number of contiguous rows. A table has a line for each block: its size and its tensors' addresses.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, prange
from numba.extending import intrinsic
from torch import Tensor

from hf_optim.optim.kernels import Row
from hf_optim.utils.imports import compiled

# Each block has its own sums, so the result does not depend on the number of threads.
_BLOCK = 1 << 14
# A loop is vectorised only if its sums may be reordered, and its divisions cannot raise.
_kernel = partial(compiled, parallel=True, fastmath={"reassoc", "contract"}, error_model="numpy")


def launch(kernel: Any, *arguments: Any) -> None:
    """Run a parallel kernel on as many threads as torch uses."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    kernel(*arguments)
    if torch.get_num_threads() != threads:  # the two share OpenMP, and Numba sets its count on first use
        torch.set_num_threads(threads)


def msam(rows: Sequence[Row], offsets: Sequence[float], rates: Sequence[float], shrink: float) -> list[float]:
    """Add `offset` times the first moment to each weight, then take AdamW's step. Returns those moments' new norms."""
    return _run(_msam, rows, offsets, *rates, shrink)[:, 0].tolist()


def alto_moments(rows: Sequence[Row], exploring: Sequence[float], rates: Sequence[float], decay: float) -> Tensor:
    """As `_update_moments` in `alto.py`."""
    return torch.from_numpy(_run(_alto_moments, rows, [0.0] * len(rows), *exploring, *rates, decay)).float()


def alto_descend(
    rows: Sequence[Row], sizes: Sequence[float], rates: Sequence[float], decay: float, seeds: Sequence[int]
) -> None:
    """As `_descend` in `alto.py`."""
    _run(_alto_descend, rows, sizes, *rates[2:], decay)


def _run(kernel: Any, rows: Sequence[Row], scales: Sequence[float], *numbers: float) -> np.ndarray:
    """Each row has its own scale. Returns, for each row, the roots of two sums of squares that the kernel may keep."""
    sizes = np.array([row[0].numel() for row in rows])
    blocks = -(-sizes // _BLOCK)
    owners, first_blocks = np.repeat(np.arange(len(rows)), blocks), blocks.cumsum() - blocks
    starts = (np.arange(len(owners)) - first_blocks[owners]) * _BLOCK
    addresses = np.array([[tensor.data_ptr() for tensor in row] for row in rows], dtype=np.uintp)
    table = np.empty((len(owners), 1 + len(rows[0])), dtype=np.uintp)
    table[:, 0] = np.minimum(sizes[owners] - starts, _BLOCK)
    table[:, 1:] = addresses[owners] + (starts * torch.float32.itemsize).astype(np.uintp)[:, None]
    squares = np.zeros((len(owners), 2))
    launch(kernel, table, np.array(scales, dtype=np.float32)[owners], squares, *map(np.float32, numbers))
    torch.autograd.graph.increment_version([row[0] for row in rows])
    return np.sqrt(np.add.reduceat(squares, first_blocks))


@intrinsic
def _pointer(typing_context, address):
    pointer = numba.types.CPointer(float32)

    def generate(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), generate


@numba.njit
def _part(table, block, column):
    return numba.carray(_pointer(table[block, 1 + column]), np.intp(table[block, 0]))


@_kernel
def _msam(table, offsets, squares, first_rate, second_rate, step_size, correction, eps, shrink):
    for block in prange(len(table)):
        w, g, ms, vs = _part(table, block, 0), _part(table, block, 1), _part(table, block, 2), _part(table, block, 3)
        offset, total = offsets[block], float32(0)
        for i in range(len(w)):
            restored = w[i] + offset * ms[i]
            m = ms[i] + first_rate * (g[i] - ms[i])
            v = vs[i] + second_rate * (g[i] * g[i] - vs[i])
            w[i], ms[i], vs[i] = shrink * restored - step_size * m / (np.sqrt(v) * correction + eps), m, v
            total += m * m
        squares[block, 0] = total


@_kernel
def _alto_moments(
    table, scales, squares, pull, average_rate, first_rate, second_rate, step_size, correction, eps, decay
):
    for block in prange(len(table)):
        w, g, ms, vs = _part(table, block, 0), _part(table, block, 1), _part(table, block, 2), _part(table, block, 3)
        means, weight_total, update_total = _part(table, block, 4), float32(0), float32(0)
        for i in range(len(w)):
            adapted = g[i] + pull * (means[i] - g[i])
            m = ms[i] + first_rate * (adapted - ms[i])
            v = vs[i] + second_rate * (adapted * adapted - vs[i])
            r = step_size * m / (np.sqrt(v) * correction + eps) + decay * w[i]
            weight_total += w[i] * w[i]
            update_total += r * r
            means[i], ms[i], vs[i] = means[i] + average_rate * (g[i] - means[i]), m, v
        squares[block, 0], squares[block, 1] = weight_total, update_total


@_kernel
def _alto_descend(table, sizes, squares, step_size, correction, eps, decay):
    for block in prange(len(table)):
        w, m, v, size = _part(table, block, 0), _part(table, block, 2), _part(table, block, 3), sizes[block]
        for i in range(len(w)):
            w[i] -= size * (step_size * m[i] / (np.sqrt(v[i]) * correction + eps) + decay * w[i])
