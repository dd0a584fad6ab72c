"""Triton kernels, and when they can run. In torch's operations a rounded update takes a dozen launches a slice."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor


def kernels_for(weight: Tensor, *others: Tensor) -> ModuleType | None:
    """The `rounding` module, if it can update this half-precision weight from tensors of its shape."""
    # The kernels walk memory, so they would pair the wrong elements of tensors with other strides.
    if all(tensor.is_contiguous() and tensor.shape == weight.shape for tensor in (weight, *others)):
        return kernels_on(weight.device)
    return None


@cache
def kernels_on(device: torch.device) -> ModuleType | None:
    if device.type != "cuda" or find_spec("triton") is None:
        return None
    try:
        kernels = import_module(f"{__name__}.rounding")
        values = torch.zeros(16, device=device)
        kernels.round_into(values.bfloat16(), values, 0)
    except Exception as error:  # no C compiler, or a GPU that Triton does not support
        warnings.warn(f"Triton cannot run here, so half-precision updates are slower: {error}", stacklevel=2)
        return None
    return kernels
