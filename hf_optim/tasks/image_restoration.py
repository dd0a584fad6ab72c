"""Denoising, deblurring or inpainting an image file, with a diffusion model as the prior."""

import glob
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_optim.scoring.fingerprint import digest, digest_files
from hf_optim.solvers.denoiser_map import Blur, DiffusionDenoiser, prox, restore
from hf_optim.tasks.image_files import Picture, mark_of, read_brightness, read_picture
from hf_optim.tasks.image_prior import AnyChannels, CachedDenoiser, load_model, require_diffusers, run_key
from hf_optim.utils.folders import check_inputs, locked, occupied
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, DECAY_RATE, POSITIVE, Rule, one_of, option, optional

logger = get_logger(__name__)

_FORMAT_VERSION = 1
# The tasks, and the passes that each makes by default.
CALLS = {"denoise": 3, "deblur": 20, "inpaint": 20}
# Chosen on the validation photograph of benchmarks/denoiser_map.py.
OPTIONS: dict[str, dict[str, Any]] = {
    "deblur": {"inner_growth": 0, "estimate": "average", "momentum": 0.9},
    "inpaint": {"inner_growth": 0, "estimate": "average", "initial_sigma": 0.3},
}
_TASK_OF = {"blur": "deblur", "kernel": "deblur", "mask": "inpaint"}
_TEXT = Rule(lambda value: isinstance(value, str), "text")
_NOISE = Rule(DECAY_RATE.holds, "a share of the range from black to white, such as 0.1 for 25 levels of 255")


@dataclass
class RestoreArguments:
    """The image for `restore_image`, what is wrong with it, and the model that restores it."""

    image: str | None = option(None, "The file to restore. Without one, a generated picture is damaged and restored.")
    task: str | None = option(None, "denoise, deblur or inpaint. By default, what the other options imply.")
    noise: float | None = option(
        None, "Its standard deviation, where black is 0 and white 1. By default estimated, or 0 for inpainting."
    )
    blur: float | None = option(None, "The standard deviation of a Gaussian blur, in pixels.")
    kernel: str | None = option(None, "Or a picture of the blur of one point, bright on black and centred.")
    mask: str | None = option(None, "An image that is bright where to inpaint. By default, the transparent pixels.")
    model_name_or_path: str = option("google/ddpm-cifar10-32", "An unconditional DDPM that works on pixels.")
    model_revision: str | None = option(None, "Its branch or commit on the Hub.")
    max_evaluations: int | None = option(None, "Passes over the image. By default 3 to denoise, and otherwise 20.")
    overlap: float = option(0.25, "The share of a tile that it has in common with the next.")
    batch_size: int | None = option(None, "Tiles at a time.")
    use_cpu: bool = option(False, "Even if there is an accelerator.")
    output_dir: str = option("runs/restore_image", "Receives IMAGE_TASK.png, or .tiff for 32 bits.")
    overwrite_output_dir: bool = option(False, "Replace another picture of that name.")

    def __post_init__(self) -> None:
        for name in ("image", "kernel", "mask", "model_name_or_path", "model_revision", "output_dir"):
            if isinstance(getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(getattr(self, name)))
            optional(_TEXT).check(name, getattr(self, name))
        rules = {"noise": _NOISE, "blur": POSITIVE, "max_evaluations": COUNT, "batch_size": COUNT}
        for name, rule in rules.items():
            if (value := getattr(self, name)) is not None:
                rule.check(name, value)
        DECAY_RATE.check("overlap", self.overlap)
        if self.model_revision is not None and Path(self.model_name_or_path).is_dir():
            raise ValueError(f"{self.model_name_or_path} is a folder, which has no `model_revision`. Leave it out.")
        given = [name for name in _TASK_OF if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"Give only one of `{given[0]}` and `{given[1]}`.")
        self.task = self.task or (_TASK_OF[given[0]] if given else "denoise")
        one_of(*CALLS).check("task", self.task)
        if given and _TASK_OF[given[0]] != self.task:
            raise ValueError(
                f"`{given[0]}` belongs to the task {_TASK_OF[given[0]]}, but `task` is {self.task}. Remove one of them."
            )
        if self.task == "deblur" and self.image and not given:
            raise ValueError("To deblur, give the blur's width in pixels as `blur`, or a picture of it as `kernel`.")


@dataclass(frozen=True)
class RestoredImage:
    """What `restore_image` wrote. `print` sums it up.

    Attributes:
        path: The restored image.
        noise: The level that was given or estimated, where black is 0 and white 1.
        was_done: Whether an earlier run had already written it.
        psnr: For the demo, in decibels before and after.
    """

    path: Path
    noise: float
    was_done: bool = False
    psnr: tuple[float, float] | None = None

    def __str__(self) -> str:
        if self.was_done:
            return f"Done before: {self.path}"
        gain = f"PSNR went from {self.psnr[0]:.1f} dB to {self.psnr[1]:.1f} dB.\n" if self.psnr else ""
        return f"{gain}Saved {self.path}, restored for a noise of {self.noise:.2g}."


def restore_image(args: RestoreArguments) -> RestoredImage:
    """Denoise, deblur or inpaint the image file that `args` names, as `hf-optim restore_image` does.

    It needs the `diffusion` extra. Each pass is cached, so a stopped run goes on. For tensors, use
    `hf_optim.solvers.denoiser_map`.

    - Any still image that Pillow reads will do. EXIF rotation is applied; alpha and the colour profile are kept, and
      other metadata is not. Grey keeps its depth, and colour becomes RGB of 8 bits.
    - The estimate of the noise is too low where the grain is wider than a pixel, as after JPEG. Inpainting without
      noise changes only the holes. A Gaussian blur is at most 100 pixels wide.
    - Only safetensors are loaded. Latent and conditional models are refused.
    - Each step is one call of the denoiser, with `momentum=0.9` to deblur and `initial_sigma=0.3` to inpaint.
    - A cached pass takes 12 bytes for each colour pixel, until the result is saved.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("An image is restored in one process. Start it with `python`, or with `--num_processes 1`.")
    require_diffusers()
    if args.image is None:
        problem, original = demo_problem(args)
    else:
        problem, original = _make_problem(args, read_picture(Path(args.image))), None
    picture, folder = problem.picture, Path(args.output_dir)
    file = folder / f"{Path(args.image or 'demo').stem}_{problem.task}{picture.suffix}"
    files = [file] if original is None else [file, file.with_stem(f"{file.stem}_input")]
    check_inputs(folder, [args.image, args.kernel, args.mask], [glob.escape(each.name) for each in files])
    unet, scheduler = load_model(args.model_name_or_path, args.model_revision)
    mark = _mark(args, problem, run_key(unet, scheduler, picture.pixels, None))

    def is_done() -> bool:
        """A folder gathers the results of many images, so each file names the run that made it."""
        others = [each for each in files if each.exists() and mark_of(each) != mark]
        if others and not args.overwrite_output_dir:
            raise occupied(folder, "a picture that another run made", others)
        return not others and all(each.exists() for each in files)

    with locked(folder, is_done) as was_done:
        result = RestoredImage(file, problem.noise / 2, was_done)
        if was_done:
            return result
        denoiser = _denoiser(args, unet, scheduler, picture.pixels, file)
        tile = int(torch.tensor(unet.config.sample_size or 32).max())
        restored = problem.solve(denoiser, margin=tile // 2)
        restored.save(file, mark)
        denoiser.clear()
        if original is None:
            return result
        picture.save(files[1], mark)
        return replace(result, psnr=(psnr(picture.pixels, original), psnr(restored.pixels, original)))


# Denoising, deblurring and inpainting, as problems for `solvers.denoiser_map`.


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
            logger.warning("At this noise the model has levels for only %d of the %d passes.", result.steps, self.calls)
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


def _make_problem(args: RestoreArguments, picture: Picture) -> Problem:
    task = str(args.task)
    noise = 0.0
    if args.noise is not None:
        noise = 2 * args.noise
    elif task != "inpaint":
        noise = estimate_noise(picture.pixels)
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
        (height, width), (_, image_height, image_width) = holes.shape, picture.pixels.shape
        raise ValueError(
            f"The mask is {width} × {height} pixels, but the image {image_width} × {image_height}. They must match."
        )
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
    half = (y.shape[1] + 1) // 2, (y.shape[2] + 1) // 2
    sums = torch.nn.functional.adaptive_avg_pool2d(y * known, half)
    shares = torch.nn.functional.adaptive_avg_pool2d(known[None].float(), half)
    coarse = filled(sums / shares.clamp(min=1e-6), shares[0] > 0)
    return torch.where(known, y, torch.nn.functional.interpolate(coarse[None], y.shape[1:], mode="bilinear")[0])


def estimate_noise(pixels: Tensor) -> float:
    """From the median size of the second differences along both axes, which shading and straight edges lack."""
    if min(pixels.shape[1:]) < 3:
        raise ValueError("The image is too small to estimate its noise. Give `noise`.")
    # Their weights have the norm 6, and half of a Gaussian lies within 0.6745 deviations.
    return float(pixels.diff(n=2, dim=1).diff(n=2, dim=2).abs().median()) / (6 * 0.6745)


# The demo.


def demo_problem(args: RestoreArguments) -> tuple[Problem, Tensor]:
    """A boat under the sun, 32 pixels wide and damaged to suit the task, and its original."""
    y, x = torch.meshgrid(*[torch.linspace(0, 1, 128)] * 2, indexing="ij")
    shapes = [
        ((x - 0.8) ** 2 + (y - 0.2) ** 2 < 0.012, (1.0, 0.8, -0.3)),
        (y > 0.68, (-0.8, -0.4, 0.1)),
        ((y < 0.62) & (x > 0.35) & (x - 0.35 < 0.6 * (y - 0.15)), (0.9, 0.9, 0.8)),
        ((y > 0.64) & (y < 0.78) & ((x - 0.45).abs() < 0.94 - y), (0.4, -0.6, -0.6)),
    ]
    scene = torch.stack([y - 0.4, 0.7 * y + 0.1, torch.full_like(y, 0.8)])
    for inside, colour in shapes:
        scene = torch.where(inside, torch.tensor(colour)[:, None, None], scene)
    original = torch.nn.functional.avg_pool2d(scene, 4)

    defaults: dict[str, Any] = {
        "denoise": {"noise": 0.1},
        "deblur": {"noise": 0.02, "blur": None if args.kernel else 1.0},
    }
    unset = {name: value for name, value in defaults.get(str(args.task), {}).items() if getattr(args, name) is None}
    alpha = torch.full((32, 32), 255, dtype=torch.uint8)
    alpha[16:26, 4:12] = 0
    needs_hole = args.task == "inpaint" and args.mask is None
    problem = _make_problem(replace(args, **unset), Picture(original, alpha=alpha.numpy() if needs_hole else None))
    damaged = problem.blur(original) if problem.blur else original
    damaged = damaged + problem.noise * torch.randn(original.shape, generator=torch.Generator().manual_seed(0))
    damaged = damaged if problem.holes is None else damaged * ~problem.holes
    return replace(problem, picture=Picture(damaged)), original


def psnr(estimate: Tensor, original: Tensor) -> float:
    """In decibels, of what a file would hold."""
    return 10 * math.log10(4 / max(float((estimate.clamp(-1, 1) - original).square().mean()), 1e-20))


# What identifies a run, and its denoiser.


def _mark(args: RestoreArguments, problem: Problem, model_and_pixels: str) -> str:
    inputs = [name and digest_files([Path(name)]) for name in (args.image, args.kernel, args.mask)]
    settings = [problem.task, args.noise, problem.calls, args.blur, args.overlap]
    return f"hf_optim restore_image {_FORMAT_VERSION}:{digest([model_and_pixels, inputs, settings])}"


def _denoiser(args: RestoreArguments, unet: Any, scheduler: Any, pixels: torch.Tensor, file: Path) -> CachedDenoiser:
    device = None if args.use_cpu else torch.accelerator.current_accelerator(check_available=True)
    network = DiffusionDenoiser(unet.to(device or "cpu"), scheduler, overlap=args.overlap, batch_size=args.batch_size)
    key = run_key(unet, scheduler, pixels, [str(file.resolve()), args.overlap])
    return CachedDenoiser(AnyChannels(network, unet.config.in_channels), key)
