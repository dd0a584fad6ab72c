"""Training the prior-fitted network, with checkpoints."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm.auto import tqdm

from hf_optim._files import atomic_path
from hf_optim._formats import VERSION_KEY, check_version
from hf_optim.tuning._curves.base import Array, Curves
from hf_optim.tuning._curves.network import CurveNetwork

FORMAT_VERSION = 1
MOST_CONTEXT, QUERIES, TASKS_PER_STEP = 300, 256, 2
SECONDS_BETWEEN_CHECKPOINTS = 30.0

DrawTask = Callable[[np.random.Generator], Curves]


def as_cells(configs: Array, rows: Array, segments: Array, length: int) -> Tensor:
    return torch.tensor(np.column_stack([configs[rows], (segments + 1) / length]), dtype=torch.float32)


def bin_borders(draw: DrawTask, bins: int, rng: np.random.Generator) -> Tensor:
    """Halfway between quantiles of the training scores and even spacing.

    Quantiles alone would leave a single wide bin for the rare high scores, which are the ones that a search is after.
    """
    scores = np.sort(np.concatenate([rng.choice(draw(rng).scores.ravel(), 500) for _ in range(100)]))
    grid = np.linspace(0, 1, 10_001)
    share = (np.searchsorted(scores, grid) / len(scores) + grid) / 2
    share[-1] = 1
    return torch.tensor(np.interp(np.linspace(0, 1, bins + 1), share, grid), dtype=torch.float32)


def episode(task: Curves, rng: np.random.Generator) -> tuple[Tensor, Tensor, int]:
    """Cells, their scores, and how many of them, from the first, are context.

    The context is shaped as a search leaves it: beginnings of curves, a few of them long. Half the queries continue
    those curves. Good configurations are drawn more often, by a random degree, as a search also does.
    """
    count, length = task.scores.shape
    size = min(int((MOST_CONTEXT + 1) ** math.sqrt(rng.random())) - 1, task.scores.size - 1)
    merit = task.scores.max(1)
    merit = (merit - merit.mean()) / (merit.std() + 1e-9)
    order = np.argsort(-(rng.random() * merit + rng.gumbel(size=count)))
    lengths = ((length + 1) ** rng.random(count) ** rng.uniform(1, 4)).astype(int).clip(1, length)
    seen = np.zeros((count, length), dtype=bool)
    seen[order] = np.arange(length) < np.diff(np.minimum(lengths.cumsum(), size), prepend=0)[:, None]

    favoured = np.zeros((count, 1), dtype=bool)
    favoured[order[: seen[:, 0].sum() + 8]] = True
    choices = (np.flatnonzero(~seen & favoured), np.flatnonzero(~seen))
    queries = [rng.choice(cells, QUERIES // 2) for cells in choices if len(cells)]
    rows, segments = np.divmod(np.concatenate([np.flatnonzero(seen), *queries]), length)
    scores = torch.tensor(task.scores[rows, segments], dtype=torch.float32)
    return as_cells(task.configs, rows, segments, length), scores, int(seen.sum())


def train(
    network: CurveNetwork,
    draw: DrawTask,
    *,
    steps: int,
    peak_rate: float,
    checkpoint: Path | None,
    stamp: str,
    progress: bool,
    seed: int,
) -> None:
    """Adam, a warm-up over a quarter of the steps, then a cosine. A step's data follow from `seed` and its number."""
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    first = _restore(checkpoint, network, optimizer, stamp) if checkpoint and checkpoint.exists() else 0
    device, warmup, saved_at = network.borders.device, max(steps // 4, 1), time.monotonic()
    style: dict[str, Any] = {"delay": 2, "mininterval": 1, "disable": not progress}
    bar = tqdm(range(first, steps), "Fitting the curve sampler", total=steps, initial=first, **style)
    for step in bar:
        decay = (1 + math.cos(math.pi * max(step - warmup, 0) / max(steps - warmup, 1))) / 2
        optimizer.param_groups[0]["lr"] = peak_rate * min((step + 1) / warmup, decay)
        rng = np.random.default_rng([seed, step])
        losses = []
        for _ in range(TASKS_PER_STEP):
            task = draw(rng)
            cells, scores, known = episode(task, rng)
            # A study need not know its initial score.
            initial_score = task.initial_score if rng.random() < 0.75 else None
            losses.append(network.loss(cells.to(device), scores.to(device), known, initial_score))
        loss = torch.stack(losses).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimizer.step()
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
        if checkpoint and (step + 1 == steps or time.monotonic() - saved_at >= SECONDS_BETWEEN_CHECKPOINTS):
            _save(checkpoint, network, optimizer, stamp, step + 1)
            saved_at = time.monotonic()


def _save(file: Path, network: CurveNetwork, optimizer: torch.optim.Optimizer, stamp: str, step: int) -> None:
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    with atomic_path(file) as scratch:
        save_file(tensors, scratch, {VERSION_KEY: str(FORMAT_VERSION), "stamp": stamp, "step": str(step)})


def _restore(file: Path, network: CurveNetwork, optimizer: torch.optim.Optimizer, stamp: str) -> int:
    try:
        with safe_open(file, "pt") as stored:
            metadata = stored.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{file} is no checkpoint of a fit ({error}). Delete it, or name another file.") from error
    check_version(int(metadata.get(VERSION_KEY, 0)), FORMAT_VERSION, file)
    if metadata.get("stamp") != stamp:
        raise ValueError(f"{file} is from a fit with other studies or settings. Delete it, or name another file.")
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in load_file(file).items():
        owner, name = key.split("/")
        parts.setdefault(owner, {})[name] = tensor
    network.load_state_dict(parts.pop("network"))
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {int(index): part for index, part in parts.items()}})
    return int(metadata["step"])
