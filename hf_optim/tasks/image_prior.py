"""A `diffusers` model from the Hub or a folder, as a denoiser of grey or colour images with a cache."""

import json
import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_optim.scoring.fingerprint import digest, digest_tensors
from hf_optim.utils.cache import cache_root
from hf_optim.utils.files import atomic_path
from hf_optim.utils.imports import require

_WEIGHTS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model-*.safetensors")
_CHOOSE = "Choose an unconditional DDPM that works on pixels, such as google/ddpm-cifar10-32."


def require_diffusers() -> Any:
    return require("diffusers", extra="diffusion", purpose="Restoring an image")


def load_model(name: str, revision: str | None = None) -> tuple[Any, Any]:
    """The UNet and its scheduler, from a pipeline's subfolders or from one flat folder. No pickle is even fetched."""
    diffusers, root = require_diffusers(), _folder(name, revision, ["*.json"])
    if {"vae", "vqvae", "movq"} & _json(root / "model_index.json").keys():
        raise ValueError(f"{name} is a latent diffusion model, which gives no prior on pixels. {_CHOOSE}")
    unet, scheduler = (root / part if (root / part).is_dir() else root for part in ("unet", "scheduler"))
    config, schedule = _json(unet / "config.json"), _json(scheduler / "scheduler_config.json")
    if config.get("_class_name") != "UNet2DModel" or config.get("in_channels") not in (1, 3):
        raise ValueError(f"{name} holds no UNet2DModel of 1 or 3 channels. {_CHOOSE}")
    kind = getattr(diffusers.schedulers, str(schedule.get("_class_name")), None)
    if kind is None:
        raise ValueError(f"{name} has no scheduler_config.json that names a scheduler of diffusers. {_CHOOSE}")
    _folder(name, revision, [(unet.relative_to(root) / pattern).as_posix() for pattern in _WEIGHTS])
    if not any(file for pattern in _WEIGHTS for file in unet.glob(pattern)):
        raise ValueError(
            f"{name} has no {_WEIGHTS[0]}, and pickled weights are not loaded, as they can run code. If you trust "
            "them, load the pipeline yourself, call `save_pretrained`, and give that folder."
        )
    return diffusers.UNet2DModel.from_pretrained(unet, use_safetensors=True), kind.from_config(schedule)


def _folder(name: str, revision: str | None, patterns: list[str]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise OSError(f"{name} is not a folder, and could not be fetched from the Hub: {error}") from error


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is damaged: {error}. Fetch or save the model again.") from None


class AnyChannels:
    """Lets a grey model denoise each colour alone, and a colour model a grey image."""

    def __init__(self, denoiser: Any, channels: int) -> None:
        self._denoiser, self._channels, self.min_sigma = denoiser, channels, denoiser.min_sigma

    def __call__(self, z: Tensor, sigma: float) -> Tensor:
        if len(z) == self._channels:
            return self._denoiser(z, sigma)
        if self._channels == 1:
            return self._denoiser(z[:, None], sigma)[:, 0]
        # The three copies share their noise, which moves the brightness √3 times as far as independent noise would.
        return self._denoiser(z.expand(3, -1, -1), sigma * math.sqrt(3)).mean(0, keepdim=True)


class CachedDenoiser:
    """Stores each answer of a denoiser. The solvers are deterministic, so a stopped run can replay them."""

    def __init__(self, denoiser: Any, key: str) -> None:
        self._denoiser, self.min_sigma = denoiser, denoiser.min_sigma
        self._folder = cache_root() / "denoised" / "v1" / key

    def __call__(self, z: Tensor, sigma: float) -> Tensor:
        file = self._folder / f"{digest([digest_tensors([('z', z)]), sigma])}.safetensors"
        with suppress(FileNotFoundError, SafetensorError):
            return load_file(file)["denoised"]
        denoised = self._denoiser(z, sigma).contiguous()
        with atomic_path(file) as scratch:
            save_file({"denoised": denoised}, scratch)
        return denoised

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def run_key(unet: Any, scheduler: Any, pixels: Tensor, settings: Any) -> str:
    """The same for a rerun, and different for any run beside it, whose answers must not be deleted."""
    tensors = [*unet.state_dict().items(), ("alphas", torch.as_tensor(scheduler.alphas_cumprod)), ("pixels", pixels)]
    config = sorted((name, value) for name, value in unet.config.items() if not name.startswith("_"))
    return digest([digest_tensors(tensors), config, scheduler.config.prediction_type, settings])
