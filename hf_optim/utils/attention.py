"""The choice among the kernels of torch's `scaled_dot_product_attention`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.backends import cuda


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
