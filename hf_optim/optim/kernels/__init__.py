"""Fused kernels, and which tensors they can take. Everything that they do also exists in torch's operations.

A row is a tuple of tensors of one shape, such as a weight, its moments and its gradient.
"""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

Row = Sequence[Tensor]

# A GPU reads 16 bytes at once, but only from an address that is a multiple of that.
ALIGNMENT = 16
# Below this many elements, a tensor stays in the CPU's cache, and a fused kernel is not worth its compilation.
_CPU_MINIMUM = 1 << 16


def alike(rows: Sequence[Row], keys: Sequence[Hashable] | None = None) -> list[list[int]]:
    """The indices of the rows, in batches that one kernel can take together. Rows with other `keys` stay apart."""
    batches = defaultdict(list)
    for index, row in enumerate(rows):
        size = row[0].numel()
        layout = _is_dense(row), size >= _CPU_MINIMUM if row[0].is_cpu else size % ALIGNMENT == 0
        batches[keys and keys[index], row[0].device, layout, *(tensor.dtype for tensor in row)].append(index)
    return list(batches.values())


def _is_dense(row: Row) -> bool:
    """Kernels walk memory from bare addresses, so they would misread other strides, shapes or devices."""
    shape, device = row[0].shape, row[0].device
    return all(tensor.is_contiguous() and tensor.shape == shape and tensor.device == device for tensor in row)


def gpu_kernels(row: Row) -> ModuleType | None:
    """The `gpu` module, if it can take this row."""
    is_supported = _is_dense(row) and all(tensor.dtype != torch.float64 for tensor in row)
    return triton_on(row[0].device) if is_supported else None


def cpu_kernels(row: Row) -> ModuleType | None:
    """The `cpu` module, if it can take this row."""
    is_large = row[0].is_cpu and row[0].numel() >= _CPU_MINIMUM
    if is_large and _is_dense(row) and all(tensor.dtype == torch.float32 for tensor in row):
        return _numba()
    return None


@cache
def _numba() -> ModuleType | None:
    return import_module(f"{__name__}.cpu") if find_spec("numba") else None


@cache
def triton_on(device: torch.device) -> ModuleType | None:
    if device.type != "cuda" or find_spec("triton") is None:
        return None
    try:
        kernels = import_module(f"{__name__}.gpu")
        values = [torch.arange(size, dtype=torch.float32, device=device) % 256 for size in (16, 8192)]
        rows = [(torch.zeros_like(part, dtype=torch.bfloat16), part) for part in values]
        kernels.round_into(rows, [1, 2])
        if not all(weight.float().equal(part) for weight, part in rows):
            raise RuntimeError("a trial kernel gave wrong values")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no C compiler, or a GPU that Triton does not support
        warnings.warn(f"Triton cannot run here, so the optimizers' steps are slower: {error}", stacklevel=2)
        return None
    return kernels
