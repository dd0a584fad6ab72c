"""Numba kernels for MSAM's and ALTO's steps on large float32 tensors, where each pass over memory counts."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, prange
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


def msam(row: Row, offset: float, rates: Sequence[float], shrink: float) -> float:
    """Add `offset` times the first moment to the weight, then take AdamW's step. Returns that moment's new norm."""
    return _run(_msam, row, offset, *rates, shrink)[0]


def alto_moments(rows: Sequence[Row], exploring: Sequence[float], rates: Sequence[float], decay: float) -> Tensor:
    """As `_update_moments` in `alto.py`."""
    norms = [_run(_alto_moments, row, *exploring, *rates, decay) for row in rows]
    return torch.tensor(norms, dtype=torch.float32, device="cpu")


def alto_descend(
    rows: Sequence[Row], sizes: Sequence[float], rates: Sequence[float], decay: float, seeds: Sequence[int]
) -> None:
    """As `_descend` in `alto.py`."""
    for (weight, _, first, second, _), size in zip(rows, sizes, strict=True):
        _run(_alto_descend, (weight, first, second), size, *rates[2:], decay)


def _run(kernel: Any, row: Row, *numbers: float) -> list[float]:
    """Returns the roots of the two sums of squares that the kernel may keep."""
    squares = np.zeros((math.ceil(row[0].numel() / _BLOCK), 2))
    launch(kernel, squares, *(tensor.detach().view(-1).numpy() for tensor in row), *map(np.float32, numbers))
    torch.autograd.graph.increment_version(row[0])
    return np.sqrt(squares.sum(0)).tolist()


@numba.njit(inline="always")
def _part(array: Any, block: int) -> Any:
    return array[block * _BLOCK : (block + 1) * _BLOCK]


@_kernel
def _msam(squares, weight, grad, first, second, offset, first_rate, second_rate, step_size, correction, eps, shrink):
    for block in prange(len(squares)):
        w, g, ms, vs = _part(weight, block), _part(grad, block), _part(first, block), _part(second, block)
        total = float32(0)
        for i in range(len(w)):
            restored = w[i] + offset * ms[i]
            m = ms[i] + first_rate * (g[i] - ms[i])
            v = vs[i] + second_rate * (g[i] * g[i] - vs[i])
            w[i], ms[i], vs[i] = shrink * restored - step_size * m / (np.sqrt(v) * correction + eps), m, v
            total += m * m
        squares[block, 0] = total


@_kernel
def _alto_moments(
    squares, weight, grad, first, second, average, pull, average_rate, first_rate, second_rate, step_size, correction,
    eps, decay,
):  # fmt: skip
    for block in prange(len(squares)):
        w, g, ms, vs = _part(weight, block), _part(grad, block), _part(first, block), _part(second, block)
        means, weight_total, update_total = _part(average, block), float32(0), float32(0)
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
def _alto_descend(squares, weight, first, second, size, step_size, correction, eps, decay):
    for block in prange(len(squares)):
        w, m, v = _part(weight, block), _part(first, block), _part(second, block)
        for i in range(len(w)):
            w[i] -= size * (step_size * m[i] / (np.sqrt(v[i]) * correction + eps) + decay * w[i])
