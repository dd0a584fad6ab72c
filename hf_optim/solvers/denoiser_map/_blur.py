"""Blurring, as a linear operator for `restore`."""

import math
from typing import Any

import torch
from torch import Tensor

from hf_optim._options import POSITIVE
from hf_optim.solvers._inputs import as_tensor
from hf_optim.solvers.denoiser_map._tiles import mirrored

_MAX_WIDTH = 100


class Blur:
    """Convolves the last two axes with `kernel`, and keeps their size. The image is mirrored at its edges.

    Args:
        kernel: (height, width). It is scaled to sum to 1, and its centre is the entry (height // 2, width // 2).
    """

    def __init__(self, kernel: Any) -> None:
        kernel = as_tensor("kernel", kernel, ("height", "width")).detach().double()
        if kernel.sum() <= 0:
            raise ValueError("`kernel` must have a positive sum. In a picture, it is bright on black.")
        self._kernel = kernel / kernel.sum()

    @classmethod
    def gaussian(cls, width: float) -> "Blur":
        """The blur with a standard deviation of `width` pixels, at most 100, and cut off at four times that."""
        POSITIVE.check("width", width)
        if width > _MAX_WIDTH:
            raise ValueError(f"The blur's width is {width:g}, but the limit is {_MAX_WIDTH}. Scale the image down.")
        radius = math.ceil(4 * width)
        line = torch.exp(-(torch.arange(-radius, radius + 1, dtype=torch.float64) / width).square() / 2)
        return cls(torch.outer(line, line))

    def __call__(self, images: Any) -> Tensor:
        """The blurred `images`, of the shape (..., height, width)."""
        images = as_tensor("images", images)
        if images.ndim < 2:
            raise ValueError(f"A blur needs the shape (..., height, width), got {tuple(images.shape)}.")
        height, width = self._kernel.shape
        rows = range(-((height - 1) // 2), images.shape[-2] + height // 2)
        columns = range(-((width - 1) // 2), images.shape[-1] + width // 2)
        size = len(rows), len(columns)
        # The FFT has no half precision.
        padded = mirrored(images, rows, columns).to(torch.promote_types(images.dtype, torch.float32))
        spectrum = torch.fft.rfft2(padded) * torch.fft.rfft2(self._kernel.to(padded), size)
        return torch.fft.irfft2(spectrum, size)[..., height - 1 :, width - 1 :].to(images)
