"""Denoising, deblurring and inpainting, as problems for `solvers.denoiser_map`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_optim._cli.restore_image.arguments import CALLS, RestoreArguments
from hf_optim._cli.restore_image.pictures import Picture, read_brightness
from hf_optim.solvers.denoiser_map import Blur, prox, restore

# Chosen on the validation photograph of benchmarks/denoiser_map.py.
OPTIONS: dict[str, dict[str, Any]] = {
    "deblur": {"inner_growth": 0, "estimate": "average", "momentum": 0.9},
    "inpaint": {"inner_growth": 0, "estimate": "average", "initial_sigma": 0.3},
}


@dataclass(frozen=True)
class Problem:
    """`noise` is on the model's scale of −1 to 1, and so twice the user's."""

    picture: Picture
    task: str
    noise: float
    calls: int
    blur: Blur | None = None
    holes: Tensor | None = None

    def solve(self, denoiser: Any, margin: int) -> Picture:
        """`margin` is how far around the holes the model looks."""
        y = self.picture.pixels
        if self.holes is not None:
            return replace(self.picture, pixels=self._inpaint(denoiser, self.holes, margin))
        if self.blur is not None:
            options = {"noise": self.noise, "max_evaluations": self.calls, **OPTIONS["deblur"]}
            return replace(self.picture, pixels=restore(denoiser, y, self.blur, **options).x)
        if self.noise < denoiser.min_sigma:
            raise ValueError(
                f"The noise is {self.noise / 2:.2g}, below the model's least level, {denoiser.min_sigma / 2:.2g}. If "
                "the image looks noisy, its grain is wider than a pixel: set `noise`, starting from 0.03."
            )
        result = prox(denoiser, y, variance=self.noise**2, max_steps=self.calls)
        if result.steps < self.calls:
            print(f"At this noise the model has levels for only {result.steps} of the {self.calls} passes.")
        return replace(self.picture, pixels=result.denoised)

    def _inpaint(self, denoiser: Any, holes: Tensor, margin: int) -> Tensor:
        """Without noise, all other pixels are final, and the model need only see those near the holes."""
        pixels = self.picture.pixels.clone()
        spans = [slice(max(int(at.min()) - margin, 0), int(at.max()) + margin + 1) for at in holes.nonzero().T]
        area: Any = (..., *spans) if not self.noise else (...,)
        y, known = pixels[area], ~holes[area]
        options = {"noise": self.noise, "max_evaluations": self.calls, **OPTIONS["inpaint"]}
        x = restore(denoiser, y * known, lambda x: x * known, init=filled(y, known), **options).x
        pixels[area] = x if self.noise else torch.where(known, y, x)
        return pixels


def make_problem(args: RestoreArguments, picture: Picture) -> Problem:
    task = str(args.task)
    noise = 2 * args.noise if args.noise is not None else 0.0 if task == "inpaint" else estimate_noise(picture.pixels)
    problem = Problem(picture, task, noise, args.max_evaluations or CALLS[task])
    if args.kernel is not None:
        return replace(problem, blur=Blur(_kernel(args.kernel)))
    if args.blur is not None:
        return replace(problem, blur=Blur.gaussian(args.blur))
    if task != "inpaint":
        return problem
    holes = _holes(args.mask, picture)
    if picture.alpha is not None:
        picture = replace(picture, alpha=torch.tensor(picture.alpha).masked_fill(holes, 255).numpy())
    return replace(problem, picture=picture, holes=holes)


def _kernel(file: str) -> Tensor:
    kernel = read_brightness(Path(file))
    is_bright = kernel > kernel.max() / 2
    corners = is_bright[[0, 0, -1, -1], [0, -1, 0, -1]]
    if corners.all() and not is_bright[len(kernel) // 2, kernel.shape[1] // 2] and is_bright.float().mean() > 0.5:
        raise ValueError(f"{file} is dark on white, but a `kernel` is bright on black. Invert it.")
    return kernel


def _holes(mask: str | None, picture: Picture) -> Tensor:
    if mask is not None:
        brightness = read_brightness(Path(mask))
        holes = brightness > brightness.max() / 2
    elif picture.alpha is not None:
        holes = torch.tensor(picture.alpha < 128)
    else:
        raise ValueError("To inpaint, give a `mask` that is bright where to fill in, or make those pixels transparent.")
    if holes.shape != picture.pixels.shape[1:]:
        sizes = (f"{shape[-1]} × {shape[-2]}" for shape in (holes.shape, picture.pixels.shape))
        raise ValueError("The mask is {} pixels, but the image {}. They must match.".format(*sizes))
    if holes.all() or not holes.any():
        raise ValueError(
            f"{mask or 'The transparency'} marks {'every' if holes.any() else 'no'} pixel. Give a `mask` that is "
            "bright where to fill in, and black elsewhere."
        )
    return holes


def filled(y: Tensor, known: Tensor) -> Tensor:
    """A start for inpainting: each hole takes the colours around it, from ever coarser copies of the image."""
    if known.all():
        return y
    sums, shares = (
        torch.nn.functional.adaptive_avg_pool2d(part, _halved(y)) for part in (y * known, 1.0 * known[None])
    )
    coarse = filled(sums / shares.clamp(min=1e-6), shares[0] > 0)
    return torch.where(known, y, torch.nn.functional.interpolate(coarse[None], y.shape[1:], mode="bilinear")[0])


def _halved(y: Tensor) -> tuple[int, int]:
    return (y.shape[1] + 1) // 2, (y.shape[2] + 1) // 2


def estimate_noise(pixels: Tensor) -> float:
    """From the median size of the second differences along both axes, which shading and straight edges lack."""
    if min(pixels.shape[1:]) < 3:
        raise ValueError("The image is too small to estimate its noise. Give `noise`.")
    # Their weights have the norm 6, and half of a Gaussian lies within 0.6745 deviations.
    return float(pixels.diff(n=2, dim=1).diff(n=2, dim=2).abs().median()) / (6 * 0.6745)
