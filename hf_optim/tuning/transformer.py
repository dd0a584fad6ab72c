"""The paper's model of learning curves: a transformer trained beforehand on mixed-up past studies."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from scipy.special import ndtri
from scipy.stats import rankdata
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from tqdm.auto import tqdm

from hf_optim.tuning.curves import Array, Curves, Forecast, check_past, resample
from hf_optim.tuning.gaussian_process import complete
from hf_optim.utils.files import VERSION_KEY, atomic_path, check_version, read_record, write_record
from hf_optim.utils.options import COUNT, POSITIVE, WHOLE, optional

Memory = list[tuple[Tensor, Tensor]]
_MAX_CONFIGS = 2000
_SYNTHETIC_CONFIGS = 200
_FORMAT_VERSION = 1
_MAX_CONTEXT, QUERIES, _TASKS_PER_STEP = 300, 256, 2
SECONDS_BETWEEN_CHECKPOINTS = 30.0
DrawTask = Callable[[np.random.Generator], Curves]
_CONFIG_FILE, _WEIGHTS_FILE = "curve_sampler.json", "curve_sampler.safetensors"
_HEADS = 4
_GROUP = 5  # draws that are averaged into one sample
_KNOTS = 3  # segments at which the moments are exact
_QUANTILES = 256
_CHUNK = 4096  # cells in one forward pass


def _standardise(values: Tensor) -> Tensor:
    return (values - 0.5) * math.sqrt(12)


class _Block(nn.Module):
    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.LayerNorm(hidden_size), nn.LayerNorm(hidden_size)
        self.query, self.key_value = nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, 2 * hidden_size)
        self.attention_out = nn.Linear(hidden_size, hidden_size)
        self.feed_in, self.feed_out = nn.Linear(hidden_size, 2 * hidden_size), nn.Linear(2 * hidden_size, hidden_size)
        for parameter in (*self.attention_out.parameters(), *self.feed_out.parameters()):
            nn.init.zeros_(parameter)

    def keys_and_values(self, context: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.key_value(self.attention_norm(context)).chunk(2, -1)
        return self._split(keys), self._split(values)

    def forward(self, tokens: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        attended = scaled_dot_product_attention(self._split(self.query(self.attention_norm(tokens))), keys, values)
        tokens = tokens + self.attention_out(attended[0].transpose(0, 1).flatten(1))
        return tokens + self.feed_out(nn.functional.gelu(self.feed_in(self.feed_norm(tokens))))

    def _split(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(1, (self.heads, -1)).transpose(0, 1)[None]


class CurveNetwork(nn.Module):
    """A cell is a row of its hyperparameters followed by t/T. Queries see the context, and never each other."""

    borders: Tensor

    def __init__(self, dimensions: int, hidden_size: int, layers: int, heads: int, bins: int) -> None:
        super().__init__()
        self.sizes = {
            "dimensions": dimensions,
            "hidden_size": hidden_size,
            "layers": layers,
            "heads": heads,
            "bins": bins,
        }
        self.cell, self.score = nn.Linear(dimensions + 1, hidden_size), nn.Linear(1, hidden_size)
        self.unknown_start = nn.Parameter(torch.zeros(1, hidden_size))
        self.blocks = nn.ModuleList(_Block(hidden_size, heads) for _ in range(layers))
        self.head = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 2 * hidden_size),
            nn.GELU(),
            nn.Linear(2 * hidden_size, bins),
        )
        self.register_buffer("borders", torch.linspace(0, 1, bins + 1))

    def encode(self, cells: Tensor, scores: Tensor, initial_score: float | None) -> Memory:
        """Each layer's keys and values for this context."""
        start: Tensor = self.unknown_start
        if initial_score is not None:
            start = self.score(_standardise(scores.new_tensor([[initial_score]])))
        context = torch.cat([start, self.cell(_standardise(cells)) + self.score(_standardise(scores[:, None]))])
        memory: Memory = []
        for block in self.blocks:
            memory.append(block.keys_and_values(context))  # type: ignore[operator]
            if len(memory) < len(self.blocks):
                context = block(context, *memory[-1])
        return memory

    def forward(self, cells: Tensor, memory: Memory) -> Tensor:
        """[queries, bins] logits."""
        tokens = self.cell(_standardise(cells))
        for block, (keys, values) in zip(self.blocks, memory, strict=True):
            tokens = block(tokens, keys, values)
        return self.head(tokens)

    def loss(self, cells: Tensor, scores: Tensor, known: int, initial_score: float | None) -> Tensor:
        """The cross-entropy of the true bins of all cells but the first `known`, given those."""
        logits = self(cells[known:], self.encode(cells[:known], scores[:known], initial_score))
        return nn.functional.cross_entropy(logits, torch.bucketize(scores[known:], self.borders[1:-1]))


# Training tasks for the transformer: past studies under learning-curve mixup, or synthetic curves.


def on_one_pool(past: tuple[Curves, ...]) -> list[Curves]:
    """Complete tables over the union of the pools, as mixup needs. A Gaussian process fills what was never run."""
    configs = past[0].configs
    if not all(np.array_equal(study.configs, configs) for study in past):
        configs = np.unique(np.concatenate([study.configs for study in past]), axis=0)
        configs = np.random.default_rng(0).permutation(configs)[:_MAX_CONFIGS]
    segments = max(study.scores.shape[1] for study in past)
    return [Curves(configs, resample(complete(study, configs)[0], segments), study.initial_score) for study in past]


def mix_tasks(first: Curves, second: Curves, weight: float) -> Curves:
    """One weight for the whole table keeps the relations between configurations."""
    initial = None
    if first.initial_score is not None and second.initial_score is not None:
        initial = min(weight * first.initial_score + (1 - weight) * second.initial_score, 1)
    return Curves(first.configs, (weight * first.scores + (1 - weight) * second.scores).clip(0, 1), initial)


def mix_configs(task: Curves, partners: Array, weights: Array) -> Curves:
    """Row n becomes `weights[n]` of itself and the rest of row `partners[n]`."""
    configs, scores = (
        (weights[:, None] * table + (1 - weights[:, None]) * table[partners]).clip(0, 1)
        for table in (task.configs, task.scores)
    )
    return Curves(configs, scores, task.initial_score)


def mixup(tables: list[Curves], rng: np.random.Generator) -> Curves:
    """A new task between two of `tables`, with each configuration between two of the pool."""
    first, second = rng.integers(len(tables), size=2)
    count = len(tables[0].configs)
    task = mix_tasks(tables[first], tables[second], rng.random())
    return mix_configs(task, rng.permutation(count), rng.random(count))


def synthetic(dimensions: int, rng: np.random.Generator) -> Curves:
    """A task from ifBO's prior: mixtures of four saturating shapes, whose parameters vary smoothly over the pool."""
    configs = rng.random((_SYNTHETIC_CONFIGS, dimensions))
    hidden = (configs - 0.5) * np.sqrt(12)
    for width in (32, 32, 23):
        hidden = np.tanh(hidden) @ rng.normal(0, 1.5 / np.sqrt(hidden.shape[1]), (hidden.shape[1], width))
    # Ranks make each output uniform, so that inverse distribution functions give the parameters their priors.
    uniform = ((rankdata(hidden, axis=0) - 0.5) / len(configs)).T[..., None]
    final, noise, duration = uniform[:3]
    weights, ratios, recoveries, strengths, bends = uniform[3:].reshape(5, 4, -1, 1)

    initial, ceiling = np.sort(rng.random(2))
    final = initial + final * ((ceiling if rng.random() < 0.25 else 1) - initial)
    weights, ratios = -np.log(weights), -np.log(ratios)
    saturation = 10 ** ndtri(duration) * ratios / ratios.max(0)
    segments = int(rng.integers(3, 51))
    time = np.arange(1, segments + 1) / segments / saturation
    time = np.where(time <= 1, time, np.maximum(1 + (1 + np.log(recoveries)) * (time - 1), 0))
    remaining = (weights * _shapes(time, 1000**strengths, ndtri(bends))).sum(0) / weights.sum(0)
    scores = final - (final - initial) * remaining + np.exp(ndtri(noise) - 5) * rng.standard_normal(remaining.shape)
    return Curves(configs, scores.clip(0, 1), initial)


def _shapes(time: Array, strength: Array, normal: Array) -> Array:
    """Four ways of falling from 1 at time 0 to 1/`strength` at time 1. Each argument's first axis is the shape."""
    power, decay, log, hill = np.exp([1 + normal[0], normal[1], normal[2] - 4, 0.5 + 0.5 * normal[3]])
    with np.errstate(over="ignore"):
        growth = np.exp(np.minimum(strength[2] * np.log1p(log), 700))
        return np.stack(
            [
                (1 + (strength[0] ** (1 / power) - 1) * time[0]) ** -power,
                strength[1] ** -(time[1] ** decay),
                np.log1p(log) / np.log((growth - 1 - log) * time[2] + 1 + log),
                1 / (1 + (strength[3] - 1) * time[3] ** hill),
            ]
        )


# Training.


def _as_cells(configs: Array, rows: Array, segments: Array, length: int) -> Tensor:
    return torch.tensor(np.column_stack([configs[rows], (segments + 1) / length]), dtype=torch.float32)


def _bin_borders(draw: DrawTask, bins: int, rng: np.random.Generator) -> Tensor:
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
    size = min(int((_MAX_CONTEXT + 1) ** math.sqrt(rng.random())) - 1, task.scores.size - 1)
    quality = task.scores.max(1)
    quality = (quality - quality.mean()) / (quality.std() + 1e-9)
    order = np.argsort(-(rng.random() * quality + rng.gumbel(size=count)))
    lengths = ((length + 1) ** rng.random(count) ** rng.uniform(1, 4)).astype(int).clip(1, length)
    seen = np.zeros((count, length), dtype=bool)
    seen[order] = np.arange(length) < np.diff(np.minimum(lengths.cumsum(), size), prepend=0)[:, None]

    favoured = np.zeros((count, 1), dtype=bool)
    favoured[order[: seen[:, 0].sum() + 8]] = True
    choices = (np.flatnonzero(~seen & favoured), np.flatnonzero(~seen))
    queries = [rng.choice(cells, QUERIES // 2) for cells in choices if len(cells)]
    rows, segments = np.divmod(np.concatenate([np.flatnonzero(seen), *queries]), length)
    scores = torch.tensor(task.scores[rows, segments], dtype=torch.float32)
    return _as_cells(task.configs, rows, segments, length), scores, int(seen.sum())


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
        for _ in range(_TASKS_PER_STEP):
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
        save_file(tensors, scratch, {VERSION_KEY: str(_FORMAT_VERSION), "stamp": stamp, "step": str(step)})


def _restore(file: Path, network: CurveNetwork, optimizer: torch.optim.Optimizer, stamp: str) -> int:
    try:
        with safe_open(file, "pt") as stored:
            metadata = stored.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{file} is no checkpoint of a fit ({error}). Delete it, or name another file.") from error
    check_version(int(metadata.get(VERSION_KEY, 0)), _FORMAT_VERSION, file)
    if metadata.get("stamp") != stamp:
        raise ValueError(f"{file} is from a fit with other studies or settings. Delete it, or name another file.")
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in load_file(file).items():
        owner, name = key.split("/")
        parts.setdefault(owner, {})[name] = tensor
    network.load_state_dict(parts.pop("network"))
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {int(index): part for index, part in parts.items()}})
    return int(metadata["step"])


# The sampler.


class TransformerSampler:
    """A prior-fitted network that reads a study's observations and predicts the rest.

    Get one from `fit` or `from_pretrained`. It serves one search space. It has not been shown to beat
    `GaussianProcessSampler(past)`, so start with that.

    It is far smaller than the authors' (12 layers of width 512 and 1000 bins, trained for 100,000 steps). Its training
    contexts are beginnings of curves, as a search leaves them, in place of random cells and a second loss on single
    curves. Its bins lie halfway between quantiles and even spacing, and a query does not attend to itself.
    """

    def __init__(self, _network: CurveNetwork) -> None:
        self._network = _network.eval()

    @classmethod
    def fit(
        cls,
        past: Iterable[Curves] = (),
        *,
        dimensions: int | None = None,
        max_steps: int = 3000,
        learning_rate: float = 3e-3,
        hidden_size: int = 64,
        layers: int = 3,
        bins: int = 200,
        checkpoint_path: str | os.PathLike[str] | None = None,
        device: str | torch.device = "cpu",
        progress: bool = True,
        seed: int = 0,
    ) -> Self:
        """Train a network on `past` with learning-curve mixup, or on synthetic curves if there is no past.

        Args:
            past: Studies in one search space. A Gaussian process first fills in the cells that each never ran.
            dimensions: The columns of a configuration. Needed only without `past`.
            max_steps: Optimizer steps. The learning rate's schedule spans them.
            learning_rate: Adam's peak rate. Lower it for a larger network.
            hidden_size: A multiple of 4, the number of heads.
            layers: Transformer blocks.
            bins: The parts into which [0, 1] is cut for the predicted distribution.
            checkpoint_path: A file that is saved every 30 seconds. The same call then goes on from it exactly.
            device: Where to train. The sampler itself runs on the CPU.
            progress: Whether to show a bar.
            seed: Decides the initial weights and the training tasks.
        """
        past = tuple(past)
        counts = {"max_steps": max_steps, "hidden_size": hidden_size, "layers": layers, "bins": bins}
        for name, count in counts.items():
            COUNT.check(name, count)
        optional(COUNT).check("dimensions", dimensions)
        POSITIVE.check("learning_rate", learning_rate)
        WHOLE.check("seed", seed)
        if hidden_size % _HEADS:
            raise ValueError(f"`hidden_size` must be a multiple of {_HEADS}, the number of heads; got {hidden_size}.")
        check_past(past, dimensions)
        if past:
            dimensions, draw = past[0].configs.shape[1], partial(mixup, on_one_pool(past))
        elif dimensions is None:
            raise ValueError("Without past studies, give `dimensions`: the number of columns of a configuration.")
        else:
            draw = partial(synthetic, dimensions)

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = CurveNetwork(dimensions, hidden_size, layers, _HEADS, bins)
        network.borders = _bin_borders(draw, bins, np.random.default_rng(seed))
        digest = hashlib.sha256(repr((network.sizes, max_steps, learning_rate, seed)).encode())
        for study in past:
            digest.update(study.configs.tobytes() + study.scores.tobytes() + repr(study.initial_score).encode())
        with torch.enable_grad():
            train(
                network.to(device),
                draw,
                steps=max_steps,
                peak_rate=learning_rate,
                checkpoint=None if checkpoint_path is None else Path(checkpoint_path),
                stamp=digest.hexdigest(),
                progress=progress,
                seed=seed,
            )
        return cls(network.cpu())

    def forecast(self, curves: Curves, order: Array) -> Forecast:
        """The forecast after `curves`, as `CurveSampler.forecast` describes it. `order` does not matter here."""
        columns, expected = curves.configs.shape[1], self._network.sizes["dimensions"]
        if columns != expected:
            raise ValueError(
                f"This sampler was fitted to {expected} columns of hyperparameters, and the study has {columns}. "
                "Fit one for this search space."
            )
        return _NetworkForecast(self._network, curves)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write `curve_sampler.safetensors` and `curve_sampler.json` into `save_directory`."""
        with atomic_path(Path(save_directory, _WEIGHTS_FILE)) as scratch:
            save_file(self._network.state_dict(), scratch)
        write_record(Path(save_directory, _CONFIG_FILE), _FORMAT_VERSION, self._network.sizes)

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str]) -> Self:
        """The sampler that `save_pretrained` wrote into the local folder `path`."""
        for name in (_CONFIG_FILE, _WEIGHTS_FILE):
            if not Path(path, name).is_file():
                raise FileNotFoundError(f"{path} holds no {name}. Give a folder that `save_pretrained` wrote.")
        with read_record(Path(path, _CONFIG_FILE), _FORMAT_VERSION, "Save it again.") as sizes, torch.device("meta"):
            network = CurveNetwork(**sizes)
        try:
            network.load_state_dict(load_file(Path(path, _WEIGHTS_FILE)), assign=True)
        except (RuntimeError, SafetensorError) as error:
            raise ValueError(f"{Path(path, _WEIGHTS_FILE)} is damaged ({error!r}). Save it again.") from error
        return cls(network)


class _NetworkForecast:
    @torch.no_grad()
    def __init__(self, network: CurveNetwork, curves: Curves) -> None:
        self._network, self._configs, self._length = network, curves.configs, curves.scores.shape[1]
        rows, segments = np.nonzero(~np.isnan(curves.scores))
        scores = torch.tensor(curves.scores[rows, segments], dtype=torch.float32)
        cells = _as_cells(self._configs, rows, segments, self._length)
        self._memory = network.encode(cells, scores, curves.initial_score)
        self._centres = (network.borders[1:] + network.borders[:-1]) / 2

    def moments(self) -> tuple[Array, Array]:
        """Exact at a few segments, and linear between them."""
        knots = np.unique(np.linspace(0, 1, _KNOTS) ** 2 * (self._length - 1) // 1).astype(int)
        probabilities = self._probabilities(np.arange(len(self._configs)), knots)
        mean = probabilities @ self._centres
        deviation = ((probabilities @ self._centres**2 - mean**2).clamp(min=0) / _GROUP).sqrt()
        between = np.array([np.interp(np.arange(self._length), knots, row) for row in np.eye(len(knots))])
        return mean.numpy() @ between, deviation.numpy() @ between

    def sample(self, indices: Array, count: int, rng: np.random.Generator) -> Array:
        """Means of five draws: scores are drawn independently, and a jagged curve's maximum would be too high."""
        cumulative = self._probabilities(indices, np.arange(self._length)).cumsum(-1).flatten(0, 1)
        # A table of quantiles turns each of the millions of draws into one look-up.
        levels = ((torch.arange(_QUANTILES) + 0.5) / _QUANTILES).repeat(len(cumulative), 1)
        quantiles = self._centres[torch.searchsorted(cumulative, levels).clamp(max=len(self._centres) - 1)]
        table = np.ascontiguousarray(quantiles.numpy().reshape(len(indices), -1).T)
        draws = rng.integers(_QUANTILES, size=(_GROUP, self._length, count))
        draws += _QUANTILES * np.arange(self._length)[:, None]
        total = table.take(draws[0], axis=0)
        for draw in draws[1:]:
            total += table.take(draw, axis=0)
        return np.ascontiguousarray(np.moveaxis(total, -1, 0)) / _GROUP

    @torch.no_grad()
    def _probabilities(self, indices: Array, segments: Array) -> torch.Tensor:
        """[len(indices), len(segments), bins]."""
        cells = _as_cells(self._configs, indices.repeat(len(segments)), np.tile(segments, len(indices)), self._length)
        probabilities = [self._network(chunk, self._memory).softmax(-1) for chunk in cells.split(_CHUNK)]
        return torch.cat(probabilities).unflatten(0, (len(indices), len(segments)))
