"""Image files of any mode as tensors from −1 to 1, and back."""

import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_optim.utils.files import atomic_path
from hf_optim.utils.imports import require
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

_GREY_MODES = ("1", "L", "LA")
_TIFF_DESCRIPTION = 270


@dataclass(frozen=True)
class Picture:
    """`pixels` is (1 or 3, height, width). Its −1 and 1 stand for the ends of `scale` in a file of the type `dtype`."""

    pixels: Tensor
    dtype: type = np.uint8
    scale: tuple[float, float] = (0, 255)
    alpha: np.ndarray | None = None
    profile: bytes | None = None

    @property
    def suffix(self) -> str:
        return ".png" if self.dtype in (np.uint8, np.uint16) else ".tiff"

    def save(self, file: Path, mark: str = "") -> None:
        """`mark` becomes the file's description."""
        low, high = self.scale
        values = low + (self.pixels.permute(1, 2, 0).double().numpy() + 1) / 2 * (high - low)
        if self.dtype is not np.float32:
            values = values.clip(low, high).round()
        bands: np.ndarray = values.astype(self.dtype)
        if self.alpha is not None:
            bands = np.dstack([bands, self.alpha])
        with atomic_path(file) as scratch:
            image = _pillow("Image").fromarray(bands[..., 0] if bands.shape[2] == 1 else bands)
            notes = _pillow("PngImagePlugin").PngInfo()
            notes.add_text("Description", mark)
            image.save(scratch, icc_profile=self.profile, pnginfo=notes, description=mark)


def mark_of(file: Path) -> str | None:
    with suppress(OSError, SyntaxError), _pillow("Image").open(file) as image:
        return image.tag_v2.get(_TIFF_DESCRIPTION) if image.format == "TIFF" else image.info.get("Description")
    return None


def read_picture(file: Path) -> Picture:
    """Upright, as a viewer shows it. Grey stays grey at its own depth, and all else becomes RGB of 8 bits."""
    image = _open(file)
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        return _deep_grey(np.array(image), profile, file)
    if image.mode in ("CMYK", "LAB"):
        logger.warning("%s is %s, and its result will be RGB.", file, image.mode)
        image, profile = _in_srgb(image, file), None
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    bands = np.atleast_3d(np.array(image.convert(mode + "A" * image.has_transparency_data)))
    pixels = torch.tensor(bands[..., : len(mode)]).permute(2, 0, 1) / 127.5 - 1
    return Picture(pixels, alpha=bands[..., -1] if image.has_transparency_data else None, profile=profile)


def read_brightness(file: Path) -> Tensor:
    """(height, width), from 0 to 1. What is transparent counts as black."""
    picture = read_picture(file)
    low, high = picture.scale
    brightness = (low + (picture.pixels.mean(0) + 1) / 2 * (high - low)) / (max(abs(low), abs(high)))
    return brightness if picture.alpha is None else brightness * torch.tensor(picture.alpha) / 255


def _open(file: Path) -> Any:
    pillow = _pillow("Image")
    try:
        with pillow.open(file) as image:
            # In a camera's MPO file, the further frames are previews.
            if (frames := getattr(image, "n_frames", 1)) > 1 and image.format not in ("MPO", "PSD"):
                raise ValueError(f"it holds {frames} frames")
            if image.mode.startswith("RGB") and any(";16" in str(tile[3]) for tile in image.tile):
                logger.warning("%s has 16 bits for each colour, of which Pillow reads 8.", file)
            return _pillow("ImageOps").exif_transpose(image)
    except FileNotFoundError:
        raise FileNotFoundError(f"The image {file} does not exist. Check the path.") from None
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise ValueError(f"Cannot read {file}: {error}. Give one still image, such as a PNG, JPEG or TIFF.") from None


def _deep_grey(values: np.ndarray, profile: bytes | None, file: Path) -> Picture:
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(f"{file} is not finite in row {row}, column {column}. Replace that value.")
    is_float = values.dtype.kind == "f"
    dtype: type = np.float32 if is_float else np.uint16
    low, high = 0.0, 1.0 if is_float else 65535.0
    if values.min() < low or values.max() > high:
        dtype = np.float32 if is_float else np.int32
        low, high = float(values.min()), max(float(values.max()), float(values.min()) + 1)
        logger.warning("%s has no fixed range, so %g counts as black and %g as white.", file, low, high)
    pixels = torch.tensor((values.astype(np.float64) - low) / (high - low) * 2 - 1, dtype=torch.float32)
    return Picture(pixels[None], dtype, (low, high), profile=profile)


def _in_srgb(image: Any, file: Path) -> Any:
    if not (profile := image.info.get("icc_profile")):
        return image.convert("RGB")
    colours = _pillow("ImageCms")
    try:
        return colours.profileToProfile(image, io.BytesIO(profile), colours.createProfile("sRGB"), outputMode="RGB")
    except colours.PyCMSError as error:
        raise ValueError(f"Cannot apply the colour profile of {file}: {error}. Save it as RGB.") from None


def _pillow(module: str) -> Any:
    return require(f"PIL.{module}", extra="diffusion", purpose="Restoring an image")
