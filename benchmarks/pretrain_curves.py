"""Train the curve model that `FreezeThaw` uses by default. It sees synthetic curves only, and needs no data.

Each round searches new synthetic tasks with the network so far, and trains on all the forecasts that were asked for.
The network thus learns the situations that its own choices lead to.
"""

import argparse
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _synthetic_curves import log_uniform, synthetic_task
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn
from tqdm.auto import trange

from hf_optim.tuning.curves import Array
from hf_optim.tuning.features import Pool, Runs
from hf_optim.tuning.pretrained import (
    BINS,
    BORDERS,
    HORIZON_POWERS,
    WEIGHTS_FILE,
    horizons,
    improvement_chances,
    improvements,
    reservation_values,
)
from hf_optim.utils.files import atomic_path

HIDDEN_SIZE, BATCH_SIZE, LEARNING_RATE, EPOCHS = 96, 512, 4e-3, 8
# Of each state of a search, the best few configurations are kept as examples, and a few others.
BEST_KEPT, OTHERS_KEPT = 5, 7


def search_examples(rng: np.random.Generator, weights: Mapping[str, Array] | None) -> tuple[Array, Array]:
    """Features and true bins from one search of a new task. Without `weights`, it favours high scores."""
    segments = round(log_uniform(rng, 1, 12) if rng.random() < 0.25 else log_uniform(rng, 8, 80))
    count = round(log_uniform(rng, 8, 100) if rng.random() < 0.25 else log_uniform(rng, 60, 800))
    task = synthetic_task(rng, count, segments)
    budget = min(log_uniform(rng, 40, 400), 0.7 * count * segments)
    price, disorder = log_uniform(rng, 2e-5, 2e-3), log_uniform(rng, 0.3, 5)
    pool, done = Pool(task.configs), np.zeros(count, dtype=int)
    done[np.argmin(pool.edge + rng.normal(0, 0.5, count))] = 1
    features, bins, told = [], [], [task.scores[done.argmax(), 0]]
    while done.sum() < budget:
        seen = np.where(np.arange(segments) < done[:, None], task.scores, np.nan)
        runs, untried = Runs(pool, seen, np.array(told), task.initial_score), rng.permutation(np.flatnonzero(done == 0))
        untried = np.union1d(runs.promising(16, untried), untried[:2])
        options = np.concatenate([np.flatnonzero((done > 0) & (done < segments)), untried])
        rows, ends = runs.features(options), horizons(done[options], segments)
        if weights is None:
            merit = np.where(done[options] > 0, task.scores[options, done[options] - 1], runs.best - 0.01)
        else:
            charges = price * (ends + 1 - done[options, None])
            chances = improvement_chances(rows, weights)
            merit = reservation_values(chances, improvements(runs.best), charges, np.full(len(options), budget))
        order = np.argsort(np.argsort(np.argsort(-merit)) + disorder * rng.normal(size=len(options)))

        kept = np.concatenate([order[:BEST_KEPT], rng.permutation(order[BEST_KEPT:])[:OTHERS_KEPT]])
        ahead = np.where(np.arange(segments) >= done[options[kept], None], task.scores[options[kept]], 0)
        reached = np.take_along_axis(np.maximum.accumulate(ahead, axis=1), ends[kept], axis=1)
        features.append(rows[kept])
        bins.append(BORDERS.searchsorted(reached - runs.best).astype(np.uint8))

        # States that follow each other teach the same, so the study grows by about half between two of them.
        quota = 1 + rng.random() * done.sum()
        for index in options[order]:
            steps = min(1 + int(rng.random() * done[index]), segments - done[index])
            told.extend(task.scores[index, done[index] : done[index] + steps])
            done[index] += steps
            if (quota := quota - steps) < 1:
                break
    return np.concatenate(features), np.concatenate(bins)


def new_network(inputs: int) -> nn.Sequential:
    sizes = [inputs, HIDDEN_SIZE, HIDDEN_SIZE, HIDDEN_SIZE, len(HORIZON_POWERS) * BINS]
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def loss_of(network: nn.Module, features: Tensor, bins: Tensor) -> Tensor:
    return nn.functional.cross_entropy(network(features).view(-1, BINS), bins.flatten().long())


def train(network: nn.Module, features: Tensor, bins: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.05)
    for _ in trange(steps, desc="Training", mininterval=5):
        batch = torch.randint(len(features), (BATCH_SIZE,))
        optimizer.zero_grad()
        loss_of(network, features[batch], bins[batch]).backward()
        optimizer.step()
        schedule.step()


def weights_of(network: nn.Sequential) -> dict[str, Array]:
    """As `improvement_chances` takes them."""
    return {
        f"{number}.{name}": tensor.numpy().copy()
        for number, layer in enumerate(list(network)[::2])
        for name, tensor in layer.state_dict().items()
    }


def new_examples(tasks: int, weights: Mapping[str, Array] | None, rng: np.random.Generator) -> dict[str, Array]:
    found = [search_examples(rng, weights) for _ in trange(tasks, desc="Searching", mininterval=5)]
    features, bins = map(np.concatenate, zip(*found, strict=True))
    return {"features": features, "bins": bins}


def trained(examples: list[dict[str, Array]], weights: Mapping[str, Array] | None, seed: int) -> dict[str, Array]:
    """Goes on from `weights`, which have not seen the last round's examples."""
    torch.manual_seed(seed)
    features, bins = (
        torch.from_numpy(np.concatenate([part[key] for part in examples])) for key in ("features", "bins")
    )
    network = new_network(features.shape[1])
    if weights is not None:
        for number, layer in enumerate(list(network)[::2]):
            layer.load_state_dict({name: torch.tensor(weights[f"{number}.{name}"]) for name in ("weight", "bias")})
        with torch.no_grad():
            print(f"Loss on new tasks: {loss_of(network, features[-20_000:], bins[-20_000:]):.3f}")
    train(network, features, bins, steps=EPOCHS * len(features) // BATCH_SIZE)
    return weights_of(network)


def stored(file: Path, make: Callable[..., dict[str, Array]], *args: Any) -> dict[str, Array]:
    """A killed run goes on from its files."""
    if not file.exists():
        arrays = {name: np.ascontiguousarray(array) for name, array in make(*args).items()}
        with atomic_path(file) as scratch:
            save_file(arrays, scratch)
    return load_file(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/pretrain_curves"))
    parser.add_argument("--tasks", type=int, nargs="+", default=[300, 4200, 3000], help="new tasks in each round")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # the chances of far bins underflow, which slows a CPU down
    examples, weights, name = [], None, f"seed{args.seed}"
    for number, tasks in enumerate(args.tasks):
        name, rng = f"{name}_{tasks}", np.random.default_rng([args.seed, number])
        examples.append(stored(args.output / f"examples_{name}.safetensors", new_examples, tasks, weights, rng))
        file = args.output / f"weights_{name}.safetensors"
        weights = stored(file, trained, examples, weights, args.seed + number)
    print(f"To ship these weights, copy {file} to {WEIGHTS_FILE}.")


if __name__ == "__main__":
    main()
