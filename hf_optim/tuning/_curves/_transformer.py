"""The paper's curve sampler: a transformer trained beforehand on mixed-up past studies."""

import hashlib
import json
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from hf_optim._files import atomic_path, write_text
from hf_optim._options import COUNT, POSITIVE, WHOLE, optional
from hf_optim.tuning._curves._base import Array, Curves, Forecast, check_past
from hf_optim.tuning._curves._network import CurveNetwork
from hf_optim.tuning._curves._tasks import mixup, on_one_pool, synthetic
from hf_optim.tuning._curves._training import FORMAT_VERSION, as_cells, bin_borders, check_version, train

CONFIG_FILE, WEIGHTS_FILE = "curve_sampler.json", "curve_sampler.safetensors"
HEADS = 4
GROUP = 5
KNOTS = 3
QUANTILES = 256
CHUNK = 4096


class TransformerSampler:
    """A prior-fitted network that reads a study's observations and predicts the rest. Get one from `fit`."""

    def __init__(self, network: CurveNetwork) -> None:
        self._network = network.eval()

    @classmethod
    def fit(
        cls,
        past: Iterable[Curves] = (),
        *,
        dimensions: int | None = None,
        steps: int = 3000,
        learning_rate: float = 3e-3,
        width: int = 64,
        layers: int = 3,
        bins: int = 200,
        checkpoint: str | os.PathLike[str] | None = None,
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> Self:
        """Train a network on `past` with learning-curve mixup, or on synthetic curves if there is no past.

        Args:
            past: Studies in one search space. A Gaussian process first fills in the cells that each never ran.
            dimensions: The columns of a configuration. Needed only without `past`.
            steps: Optimizer steps.
            learning_rate: Adam's peak rate. Lower it for a larger network.
            width: A multiple of 4, the number of heads.
            layers: Transformer blocks.
            bins: The parts into which [0, 1] is cut for the predicted distribution.
            checkpoint: A file to save progress in every 30 seconds. The same call then goes on from it exactly.
            device: Where to train. The sampler itself runs on the CPU.
            seed: Decides the initial weights and the training tasks.
        """
        past = tuple(past)
        for name, count in (("steps", steps), ("width", width), ("layers", layers), ("bins", bins)):
            COUNT.check(name, count)
        optional(COUNT).check("dimensions", dimensions)
        POSITIVE.check("learning_rate", learning_rate)
        WHOLE.check("seed", seed)
        if width % HEADS:
            raise ValueError(f"`width` must be a multiple of {HEADS}, the number of heads; got {width}.")
        check_past(past, dimensions)
        if past:
            dimensions, draw = past[0].configs.shape[1], partial(mixup, on_one_pool(past))
        elif dimensions is None:
            raise ValueError("Without past studies, give `dimensions`: the number of columns of a configuration.")
        else:
            draw = partial(synthetic, dimensions)

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = CurveNetwork(dimensions, width, layers, HEADS, bins)
        network.borders = bin_borders(draw, bins, np.random.default_rng(seed))
        digest = hashlib.sha256(repr((network.sizes, steps, learning_rate, seed)).encode())
        for study in past:
            digest.update(study.configs.tobytes() + study.scores.tobytes() + repr(study.initial_score).encode())
        file = None if checkpoint is None else Path(checkpoint)
        with torch.enable_grad():
            train(network.to(device), draw, steps, learning_rate, seed, file, digest.hexdigest())
        return cls(network.cpu())

    def forecast(self, curves: Curves, order: Array) -> Forecast:
        """See `CurveSampler`. The order of the observations does not matter to this sampler."""
        if (columns := curves.configs.shape[1]) != (expected := self._network.sizes["dimensions"]):
            raise ValueError(
                f"This sampler was fitted to {expected} columns of hyperparameters, and the study has {columns}. "
                "Fit one for this search space."
            )
        return _NetworkForecast(self._network, curves)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write `curve_sampler.safetensors` and `curve_sampler.json` into `folder`."""
        with atomic_path(Path(folder, WEIGHTS_FILE)) as scratch:
            save_file(self._network.state_dict(), scratch)
        config = {"format_version": FORMAT_VERSION, **self._network.sizes}
        write_text(Path(folder, CONFIG_FILE), json.dumps(config, indent=2) + "\n")

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str]) -> Self:
        """Read what `save_pretrained` wrote into a local folder."""
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            if not Path(folder, name).is_file():
                raise FileNotFoundError(f"{folder} holds no {name}. Give a folder that `save_pretrained` wrote.")
        try:
            sizes = json.loads(Path(folder, CONFIG_FILE).read_text(encoding="utf-8"))
            check_version(sizes.pop("format_version"), Path(folder, CONFIG_FILE))
            with torch.device("meta"):
                network = CurveNetwork(**sizes)
            network.load_state_dict(load_file(Path(folder, WEIGHTS_FILE)), assign=True)
        except (json.JSONDecodeError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise ValueError(f"The sampler in {folder} is damaged ({error!r}). Save it again.") from error
        return cls(network)


class _NetworkForecast:
    @torch.no_grad()
    def __init__(self, network: CurveNetwork, curves: Curves) -> None:
        self._network, self._configs, self._length = network, curves.configs, curves.scores.shape[1]
        rows, steps = np.nonzero(~np.isnan(curves.scores))
        scores = torch.tensor(curves.scores[rows, steps], dtype=torch.float32)
        self._memory = network.encode(as_cells(self._configs, rows, steps, self._length), scores, curves.initial_score)
        self._centres = (network.borders[1:] + network.borders[:-1]) / 2

    def moments(self) -> tuple[Array, Array]:
        """Exact at a few steps, and linear between them."""
        knots = np.unique(np.linspace(0, 1, KNOTS) ** 2 * (self._length - 1) // 1).astype(int)
        chances = self._chances(np.arange(len(self._configs)), knots)
        mean = chances @ self._centres
        deviation = ((chances @ self._centres**2 - mean**2).clamp(min=0) / GROUP).sqrt()
        between = np.array([np.interp(np.arange(self._length), knots, row) for row in np.eye(len(knots))])
        return mean.numpy() @ between, deviation.numpy() @ between

    def sample(self, indices: Array, count: int, rng: np.random.Generator) -> Array:
        """Means of five draws: steps are drawn independently, and the maximum of a jagged curve would be too high."""
        cumulative = self._chances(indices, np.arange(self._length)).cumsum(-1).flatten(0, 1)
        # A table of quantiles turns each of the millions of draws into one look-up.
        levels = ((torch.arange(QUANTILES) + 0.5) / QUANTILES).repeat(len(cumulative), 1)
        quantiles = self._centres[torch.searchsorted(cumulative, levels).clamp(max=len(self._centres) - 1)]
        table = np.ascontiguousarray(quantiles.numpy().reshape(len(indices), -1).T)
        draws = (
            rng.integers(QUANTILES, size=(GROUP, self._length, count)) + QUANTILES * np.arange(self._length)[:, None]
        )
        total = table.take(draws[0], axis=0)
        for draw in draws[1:]:
            total += table.take(draw, axis=0)
        return np.ascontiguousarray(np.moveaxis(total, -1, 0)) / GROUP

    @torch.no_grad()
    def _chances(self, indices: Array, steps: Array) -> torch.Tensor:
        """[len(indices), len(steps), bins]."""
        cells = as_cells(self._configs, indices.repeat(len(steps)), np.tile(steps, len(indices)), self._length)
        chances = [self._network(chunk, self._memory).softmax(-1) for chunk in cells.split(CHUNK)]
        return torch.cat(chances).unflatten(0, (len(indices), len(steps)))
