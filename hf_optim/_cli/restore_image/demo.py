"""The default run's picture, and the measure of its result."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_optim._cli.restore_image.arguments import RestoreArguments
from hf_optim._cli.restore_image.pictures import Picture
from hf_optim._cli.restore_image.tasks import Problem, make_problem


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
    problem = make_problem(replace(args, **unset), Picture(original, alpha=alpha.numpy() if needs_hole else None))
    damaged = problem.blur(original) if problem.blur else original
    damaged = damaged + problem.noise * torch.randn(original.shape, generator=torch.Generator().manual_seed(0))
    damaged = damaged if problem.holes is None else damaged * ~problem.holes
    return replace(problem, picture=Picture(damaged)), original


def psnr(estimate: Tensor, original: Tensor) -> float:
    """In decibels, of what a file would hold."""
    return 10 * math.log10(4 / max(float((estimate.clamp(-1, 1) - original).square().mean()), 1e-20))
