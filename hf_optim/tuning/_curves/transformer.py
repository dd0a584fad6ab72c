"""The paper's curve sampler: a transformer trained beforehand on mixed-up past studies."""

import hashlib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from hf_optim._files import atomic_path
from hf_optim._formats import read_record, write_record
from hf_optim._options import COUNT, POSITIVE, WHOLE, optional
from hf_optim.tuning._curves.base import Array, Curves, Forecast, check_past
from hf_optim.tuning._curves.network import CurveNetwork
from hf_optim.tuning._curves.tasks import mixup, on_one_pool, synthetic
from hf_optim.tuning._curves.training import FORMAT_VERSION, as_cells, bin_borders, train

CONFIG_FILE, WEIGHTS_FILE = "curve_sampler.json", "curve_sampler.safetensors"
HEADS = 4
GROUP = 5
KNOTS = 3
QUANTILES = 256
CHUNK = 4096


class TransformerSampler:
    """A prior-fitted network that reads a study's observations and predicts the rest.

    Get one from `fit` or `from_pretrained`.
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
        if hidden_size % HEADS:
            raise ValueError(f"`hidden_size` must be a multiple of {HEADS}, the number of heads; got {hidden_size}.")
        check_past(past, dimensions)
        if past:
            dimensions, draw = past[0].configs.shape[1], partial(mixup, on_one_pool(past))
        elif dimensions is None:
            raise ValueError("Without past studies, give `dimensions`: the number of columns of a configuration.")
        else:
            draw = partial(synthetic, dimensions)

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = CurveNetwork(dimensions, hidden_size, layers, HEADS, bins)
        network.borders = bin_borders(draw, bins, np.random.default_rng(seed))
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
        """The belief after `curves`, as `CurveSampler.forecast` describes it. `order` does not matter here."""
        if (columns := curves.configs.shape[1]) != (expected := self._network.sizes["dimensions"]):
            raise ValueError(
                f"This sampler was fitted to {expected} columns of hyperparameters, and the study has {columns}. "
                "Fit one for this search space."
            )
        return _NetworkForecast(self._network, curves)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write `curve_sampler.safetensors` and `curve_sampler.json` into `save_directory`."""
        with atomic_path(Path(save_directory, WEIGHTS_FILE)) as scratch:
            save_file(self._network.state_dict(), scratch)
        write_record(Path(save_directory, CONFIG_FILE), FORMAT_VERSION, self._network.sizes)

    @classmethod
    def from_pretrained(cls, path: str | os.PathLike[str]) -> Self:
        """The sampler that `save_pretrained` wrote into the local folder `path`."""
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            if not Path(path, name).is_file():
                raise FileNotFoundError(f"{path} holds no {name}. Give a folder that `save_pretrained` wrote.")
        with read_record(Path(path, CONFIG_FILE), FORMAT_VERSION, "Save it again.") as sizes, torch.device("meta"):
            network = CurveNetwork(**sizes)
        try:
            network.load_state_dict(load_file(Path(path, WEIGHTS_FILE)), assign=True)
        except (RuntimeError, SafetensorError) as error:
            raise ValueError(f"{Path(path, WEIGHTS_FILE)} is damaged ({error!r}). Save it again.") from error
        return cls(network)


class _NetworkForecast:
    @torch.no_grad()
    def __init__(self, network: CurveNetwork, curves: Curves) -> None:
        self._network, self._configs, self._length = network, curves.configs, curves.scores.shape[1]
        rows, segments = np.nonzero(~np.isnan(curves.scores))
        scores = torch.tensor(curves.scores[rows, segments], dtype=torch.float32)
        self._memory = network.encode(
            as_cells(self._configs, rows, segments, self._length), scores, curves.initial_score
        )
        self._centres = (network.borders[1:] + network.borders[:-1]) / 2

    def moments(self) -> tuple[Array, Array]:
        """Exact at a few segments, and linear between them."""
        knots = np.unique(np.linspace(0, 1, KNOTS) ** 2 * (self._length - 1) // 1).astype(int)
        chances = self._chances(np.arange(len(self._configs)), knots)
        mean = chances @ self._centres
        deviation = ((chances @ self._centres**2 - mean**2).clamp(min=0) / GROUP).sqrt()
        between = np.array([np.interp(np.arange(self._length), knots, row) for row in np.eye(len(knots))])
        return mean.numpy() @ between, deviation.numpy() @ between

    def sample(self, indices: Array, count: int, rng: np.random.Generator) -> Array:
        """Means of five draws: scores are drawn independently, and a jagged curve's maximum would be too high."""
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
    def _chances(self, indices: Array, segments: Array) -> torch.Tensor:
        """[len(indices), len(segments), bins]."""
        cells = as_cells(self._configs, indices.repeat(len(segments)), np.tile(segments, len(indices)), self._length)
        chances = [self._network(chunk, self._memory).softmax(-1) for chunk in cells.split(CHUNK)]
        return torch.cat(chances).unflatten(0, (len(indices), len(segments)))
