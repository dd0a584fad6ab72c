"""Denoisers, exact or from a diffusion model, and the operations on images that go with them."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_optim.solvers.common import as_array, as_tensor, check_not_huge, check_size, progress_bar
from hf_optim.solvers.denoiser_map.descent import LEVEL
from hf_optim.utils.options import COUNT, DECAY_RATE, POSITIVE, SWITCH, one_of, optional
from hf_optim.utils.patching import in_eval_mode

_MAX_ENTRIES = 2**26
_PIXELS_IN_A_BATCH = 2**14
_MAX_WIDTH = 100


class MixtureDenoiser:
    """E[x | x + sigma · noise = z] for a mixture of Gaussians, in float64, on tensors of the shape (..., d).

    The arguments are the `weights_`, `means_` and `covariances_` of scikit-learn's `GaussianMixture`.

    Args:
        weights: (components,), not negative. They need not sum to 1.
        means: (components, d).
        covariances: (components, d, d), with at most 2²⁶ entries. A singular one confines its component to a subspace.
    """

    def __init__(self, weights: Any, means: Any, covariances: Any) -> None:
        self._means = as_tensor("means", means, ("components", "d")).detach().double().clone()
        components, d = self._means.shape
        check_size("The number of covariance entries", components * d * d, _MAX_ENTRIES, "Reduce the dimension.")
        weights = as_tensor("weights", weights, (components,)).detach().to(self._means)
        if (weights < 0).any() or not weights.any():
            raise ValueError("Every entry of `weights` must be 0 or more, and at least one must be above 0.")
        self._log_weights = weights.log()
        covariances = as_tensor("covariances", covariances, (components, d, d)).detach().to(self._means)
        check_not_huge("means", self._means)
        check_not_huge("covariances", covariances)
        variances, self._axes = torch.linalg.eigh(covariances)
        rounding = 1e-5 * variances.abs().amax(1)
        is_bad = (variances[:, 0] < -rounding) | ((covariances - covariances.mT).abs().amax((1, 2)) > rounding)
        if is_bad.any():
            which = f"Covariance {is_bad.nonzero()[0].item()}" if components > 1 else "The covariance"
            raise ValueError(f"{which} must be symmetric, with no negative eigenvalue.")
        self._variances = variances.clamp(min=0)

    def __call__(self, z: Any, sigma: float) -> Tensor:
        """The estimate of x, with the shape and dtype of `z`, at the noise level `sigma`."""
        LEVEL.check("sigma", sigma)
        z, d = as_tensor("z", z), self._means.shape[1]
        if z.shape[-1:] != (d,):
            raise ValueError(f"The prior has {d} dimensions, so the shape must be (..., {d}), got {tuple(z.shape)}.")
        means, variances = self._means[:, None], self._variances[:, None]
        offsets = (z.to(means).reshape(-1, d) - means) @ self._axes  # (components, points, d)
        spreads = variances + sigma**2
        log_responsibilities = self._log_weights[:, None] - (offsets.square() / spreads + spreads.log()).sum(2) / 2
        estimates = means + (offsets * variances / spreads) @ self._axes.mT
        return (log_responsibilities.softmax(0)[..., None] * estimates).sum(0).reshape(z.shape).to(z)


class GaussianDenoiser(MixtureDenoiser):
    """The denoiser of one Gaussian: mean + Σ (Σ + sigma² I)⁻¹ (z − mean).

    Args:
        mean: (d,).
        covariance: Σ, (d, d).
    """

    def __init__(self, mean: Any, covariance: Any) -> None:
        mean = as_tensor("mean", mean, ("d",))
        super().__init__([1.0], mean[None], as_tensor("covariance", covariance, (len(mean), len(mean)))[None])


def _in_tiles(
    function: Callable[[Tensor], Tensor],
    images: Tensor,
    size: tuple[int, int],
    overlap: float,
    batch_size: int,
    progress: bool,
) -> Tensor:
    """Blend the results on overlapping tiles. An image that is smaller than a tile is mirrored to fill it."""
    height, width = images.shape[-2:]
    rows, columns = range(max(height, size[0])), range(max(width, size[1]))
    padded = _mirrored(images.reshape(-1, *images.shape[-3:]), rows, columns)
    places = [
        (image, slice(None), slice(top, top + size[0]), slice(left, left + size[1]))
        for image, top, left in product(
            range(len(padded)), _starts(len(rows), size[0], overlap), _starts(len(columns), size[1], overlap)
        )
    ]
    # A pixel counts for more in the tile that shows more of its surroundings.
    window = torch.outer(_tent(size[0]), _tent(size[1])).to(padded)
    total, weights = torch.zeros_like(padded), torch.zeros_like(padded[:, :1])
    with progress_bar("Tiles", len(places), progress, leave=False) as bar:
        for first in range(0, len(places), batch_size):
            batch = places[first : first + batch_size]
            for place, tile in zip(batch, function(torch.stack([padded[place] for place in batch])), strict=True):
                total[place] += window * tile
                weights[place] += window
            bar.update(len(batch))
    return (total / weights)[..., :height, :width].reshape(images.shape)


def _mirrored(images: Tensor, rows: range, columns: range) -> Tensor:
    """These rows and columns of the images, which are reflected at their edges as often as it takes."""
    for axis, wanted in ((-2, rows), (-1, columns)):
        period = 2 * images.shape[axis]
        index = torch.arange(wanted.start, wanted.stop, device=images.device) % period
        images = images.index_select(axis, torch.minimum(index, period - 1 - index))
    return images


def _starts(length: int, size: int, overlap: float) -> list[int]:
    gaps = math.ceil((length - size) / max(math.floor(size * (1 - overlap)), 1))
    return [(length - size) * index // max(gaps, 1) for index in range(gaps + 1)]


def _tent(size: int) -> Tensor:
    rising = torch.arange(1, size + 1)
    return torch.minimum(rising, rising.flip(0)) / size


class DiffusionDenoiser:
    """Denoises images of the shape (..., channels, height, width) and any size, whose values lie about −1 to 1.

    The scheduler's levels are σ = √((1 − ᾱ) / ᾱ). A level between two of them gets a fractional timestep, by
    interpolation in ln σ. The network sees z / √(1 + σ²), in evaluation mode and on its own device. Nothing is clipped.

    Args:
        unet: An unconditional `diffusers.UNet2DModel`, or any module that maps images and timesteps to a tensor or to
            an object with `.sample`. With a `config.sample_size`, it is only ever given tiles of that size.
        scheduler: Has `alphas_cumprod`, and `config.prediction_type`: "epsilon", "v_prediction" or "sample".
        overlap: The least share of a tile that it has in common with the next. They are blended there.
        batch_size: Tiles in one pass. By default, as many as hold 16,384 pixels.
        progress: Show a bar over the tiles of a long call.

    Attributes:
        min_sigma: The scheduler's least level.
        max_sigma: Its greatest finite one.
    """

    def __init__(
        self,
        unet: nn.Module,
        scheduler: Any,
        *,
        overlap: float = 0.25,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        DECAY_RATE.check("overlap", overlap)
        optional(COUNT).check("batch_size", batch_size)
        SWITCH.check("progress", progress)
        _check_network(unet)
        self._log_sigmas = _log_sigmas(scheduler)
        self._prediction_type = _config_value(scheduler, "prediction_type")
        one_of("epsilon", "v_prediction", "sample").check("scheduler.config.prediction_type", self._prediction_type)
        self._unet, self._overlap, self._batch_size, self._progress = unet, overlap, batch_size, progress
        self.min_sigma, self.max_sigma = math.exp(self._log_sigmas[0]), math.exp(self._log_sigmas[-1])

    @torch.no_grad()
    def __call__(self, z: Tensor, sigma: float) -> Tensor:
        """The estimate of the clean images, with the shape and dtype of `z`, at the noise level `sigma`."""
        POSITIVE.check("sigma", sigma)
        if not self.min_sigma * (1 - 1e-6) <= sigma <= self.max_sigma * (1 + 1e-6):
            raise ValueError(
                f"The model knows noise levels from {self.min_sigma:.3g} to {self.max_sigma:.3g}, but was asked for "
                f"{sigma:.3g}. Images and their noise must be on the scale of −1 to 1."
            )
        channels = _config_value(self._unet, "in_channels")
        if z.ndim < 3 or channels not in (None, z.shape[-3]) or not z.is_floating_point():
            raise ValueError(
                f"The model takes floats of the shape (..., {channels or 'channels'}, height, width), got {z.dtype} "
                f"of the shape {tuple(z.shape)}."
            )
        size = _config_value(self._unet, "sample_size") or z.shape[-2:]
        height, width = (size, size) if isinstance(size, int) else size
        batch_size = self._batch_size or max(_PIXELS_IN_A_BATCH // (height * width), 1)
        with in_eval_mode(self._unet):
            return _in_tiles(
                lambda tiles: self._denoise(tiles, sigma), z, (height, width), self._overlap, batch_size, self._progress
            )

    def _denoise(self, z: Tensor, sigma: float) -> Tensor:
        scale = math.sqrt(1 + sigma**2)
        scaled = (z / scale).to(next(self._unet.parameters(), z))
        timestep = np.interp(math.log(sigma), self._log_sigmas, np.arange(len(self._log_sigmas)))
        # UNet2DModel would cut a Python float down to an integer.
        output = self._unet(scaled, torch.full((len(z),), float(timestep), dtype=torch.float32, device=scaled.device))
        # A model that learns its variance appends it as further channels.
        prediction = getattr(output, "sample", output)[:, : z.shape[1]].to(z)
        if self._prediction_type == "epsilon":
            return z - sigma * prediction
        if self._prediction_type == "v_prediction":
            return z / scale**2 - sigma / scale * prediction
        return prediction


def _config_value(owner: Any, name: str) -> Any:
    return getattr(getattr(owner, "config", None), name, None)


def _check_network(unet: Any) -> None:
    if not isinstance(unet, nn.Module):
        raise ValueError(f"`unet` must be a torch module, such as a pipeline's `.unet`, got {type(unet).__name__}.")
    if any(_config_value(unet, name) for name in ("cross_attention_dim", "num_class_embeds", "class_embed_type")):
        raise ValueError("The model needs a prompt or a class. Choose an unconditional one that works on pixels.")
    if _config_value(unet, "time_embedding_type") not in (None, "positional"):
        raise ValueError("The model cannot take fractional timesteps. Choose one with a positional time embedding.")
    taken, given = _config_value(unet, "in_channels"), _config_value(unet, "out_channels")
    if taken and given and given not in (taken, 2 * taken):
        raise ValueError(f"The model turns {taken} channels into {given}. Choose one that takes an image alone.")


def _log_sigmas(scheduler: Any) -> np.ndarray:
    if getattr(scheduler, "alphas_cumprod", None) is None:
        raise ValueError(f"{type(scheduler).__name__} has no `alphas_cumprod`. Choose a model trained as DDPM is.")
    alphas = as_array("scheduler.alphas_cumprod", scheduler.alphas_cumprod, ("timesteps",))
    if not 0 < alphas[0] < 1 or (np.diff(alphas) > 0).any():
        raise ValueError("`scheduler.alphas_cumprod` must start between 0 and 1, and fall.")
    alphas = alphas[alphas > 0]  # a schedule may end in pure noise
    return np.log((1 - alphas) / alphas) / 2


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
        padded = _mirrored(images, rows, columns).to(torch.promote_types(images.dtype, torch.float32))
        spectrum = torch.fft.rfft2(padded) * torch.fft.rfft2(self._kernel.to(padded), size)
        return torch.fft.irfft2(spectrum, size)[..., height - 1 :, width - 1 :].to(images)
