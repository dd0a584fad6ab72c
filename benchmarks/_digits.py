"""A small convolutional network on scikit-learn's 8 × 8 digits: the task of MSAM's and ALTO's vision benchmarks."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from _common import Results, mean_and_error
from _sweep import SEEDS
from sklearn.datasets import load_digits
from torch import Tensor, nn
from transformers.optimization import get_cosine_schedule_with_warmup

Split = tuple[Tensor, Tensor]  # images and labels
Run = dict[str, float]
SPLITS = {"train": 1024, "validation": 300, "test": 473}


@cache
def digits(noise: float = 0.0, copies: int = 0) -> dict[str, Split]:
    """`noise` is the share of wrong training labels. With `copies`, each image gives way to as many distorted ones."""
    data, generator = load_digits(), torch.Generator().manual_seed(0)
    images, labels = torch.tensor(data.images).float()[:, None] / 8 - 1, torch.tensor(data.target)
    order, splits = torch.randperm(len(labels), generator=generator), {}
    for name, rows in zip(SPLITS, order.split(list(SPLITS.values())), strict=True):
        rows = rows.repeat(max(copies, 1))
        splits[name] = distorted(images[rows], generator) if copies else images[rows], labels[rows]
    wrong = splits["train"][1][: int(noise * SPLITS["train"])]
    wrong.add_(torch.randint(1, 10, wrong.shape, generator=generator)).remainder_(10)
    return splits


def distorted(images: Tensor, generator: torch.Generator) -> Tensor:
    """Stretched, sheared and moved at random, so that the task is not solved in a few steps."""
    transforms = torch.eye(2, 3) + 0.15 * torch.randn(len(images), 2, 3, generator=generator)
    grid = nn.functional.affine_grid(transforms, list(images.shape), align_corners=False)
    return nn.functional.grid_sample(images + 1, grid, align_corners=False) - 1


def network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    convolutions = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(288, 128), nn.ReLU(), nn.Linear(128, 10))


@torch.no_grad()
def accuracy(model: nn.Module, split: Split) -> float:
    return 100 * (model(split[0]).argmax(1) == split[1]).float().mean().item()


def fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: Mapping[str, Split],
    batch: int,
    epochs: int,
    seed: int,
    backward: Callable[[Callable[[], Tensor]], Any] = lambda loss: loss().backward(),
    checks: int = 1,
) -> Run:
    """Accuracies in %, after a warm-up and a cosine. `stopped` is the test's at the best of `checks` validations."""
    (images, labels), generator = data["train"], torch.Generator().manual_seed(seed)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(labels), generator=generator).split(batch)]
    scheduler, history = get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches)), []

    def loss_on(rows: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(images[rows]), labels[rows])

    for step, rows in enumerate(batches, 1):
        backward(partial(loss_on, rows))
        try:
            optimizer.step()
        except FloatingPointError:
            return dict.fromkeys(("validation", "test", "best validation", "stopped"), 0.0)
        scheduler.step()
        optimizer.zero_grad()
        if step * checks % len(batches) < checks:
            history.append((accuracy(model, data["validation"]), accuracy(model, data["test"])))
    best = max(history, key=lambda pair: pair[0])
    return {"validation": history[-1][0], "test": history[-1][1], "best validation": best[0], "stopped": best[1]}


def tuned(
    results: Results, name: str, run: Callable[..., Run], grid: Mapping[str, Sequence[float]], by: str = "validation"
) -> tuple[str, list[Run]]:
    """Try the whole grid on one seed. Returns the best setting, and its run for each seed."""

    def outcome(values: Sequence[float], seed: int) -> Run:
        return results.get(f"{name}|{values}|{seed}", lambda: run(seed, **dict(zip(grid, values, strict=True))))

    best = max(product(*grid.values()), key=lambda values: outcome(values, SEEDS[0])[by])
    setting = ", ".join(f"{option} {value:g}" for option, value in zip(grid, best, strict=True))
    return setting, [outcome(best, seed) for seed in SEEDS]


def percent(runs: Sequence[Run], key: str = "test") -> str:
    return mean_and_error([run[key] for run in runs])
