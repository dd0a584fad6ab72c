"""A diffusion model in pixel space, as a denoiser."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hf_optim._options import COUNT, DECAY_RATE, POSITIVE, SWITCH, one_of, optional
from hf_optim._patching import in_eval_mode
from hf_optim.solvers._inputs import as_array
from hf_optim.solvers.denoiser_map._tiles import in_tiles

_PIXELS_IN_A_BATCH = 2**14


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
        self._prediction_type = _setting(scheduler, "prediction_type")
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
        channels = _setting(self._unet, "in_channels")
        if z.ndim < 3 or channels not in (None, z.shape[-3]) or not z.is_floating_point():
            raise ValueError(
                f"The model takes floats of the shape (..., {channels or 'channels'}, height, width), got {z.dtype} "
                f"of the shape {tuple(z.shape)}."
            )
        size = _setting(self._unet, "sample_size") or z.shape[-2:]
        height, width = (size, size) if isinstance(size, int) else size
        batch_size = self._batch_size or max(_PIXELS_IN_A_BATCH // (height * width), 1)
        with in_eval_mode(self._unet):
            return in_tiles(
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


def _setting(owner: Any, name: str) -> Any:
    return getattr(getattr(owner, "config", None), name, None)


def _check_network(unet: Any) -> None:
    if not isinstance(unet, nn.Module):
        raise ValueError(f"`unet` must be a torch module, such as a pipeline's `.unet`, got {type(unet).__name__}.")
    if any(_setting(unet, name) for name in ("cross_attention_dim", "num_class_embeds", "class_embed_type")):
        raise ValueError("The model needs a prompt or a class. Choose an unconditional one that works on pixels.")
    if _setting(unet, "time_embedding_type") not in (None, "positional"):
        raise ValueError("The model cannot take fractional timesteps. Choose one with a positional time embedding.")
    taken, given = _setting(unet, "in_channels"), _setting(unet, "out_channels")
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
