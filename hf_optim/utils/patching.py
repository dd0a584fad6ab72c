"""Changing a setting of a model or of torch for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.backends import cuda

# Changing another object's attributes for a while.

if TYPE_CHECKING:
    from torch import nn


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """On the instance alone, so that a method or a class's default shows again afterwards."""
    earlier = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(earlier)


@contextmanager
def in_eval_mode(model: "nn.Module") -> Iterator[None]:
    """Afterwards each submodule has its own mode again, which `train()` would not give it."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


# The choice among the kernels of torch's `scaled_dot_product_attention`.


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """For passes whose shapes keep changing, since cuDNN builds a graph for each new shape.

    The other kernels stay as the caller set them. If the caller allows only cuDNN, it stays on.
    """
    was_enabled = cuda.cudnn_sdp_enabled()
    if cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled():
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(was_enabled)
