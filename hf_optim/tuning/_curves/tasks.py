"""Training tasks for the transformer: past studies under learning-curve mixup, or synthetic curves."""

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from hf_optim.tuning._curves.base import Array, Curves, resample
from hf_optim.tuning._curves.gaussian_process import complete

MOST_CONFIGS = 2000
SYNTHETIC_CONFIGS = 200


def on_one_pool(past: tuple[Curves, ...]) -> list[Curves]:
    """Complete tables over the union of the pools, as mixup needs. A Gaussian process fills what was never run."""
    configs = past[0].configs
    if not all(np.array_equal(study.configs, configs) for study in past):
        configs = np.unique(np.concatenate([study.configs for study in past]), axis=0)
        configs = np.random.default_rng(0).permutation(configs)[:MOST_CONFIGS]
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
    configs = rng.random((SYNTHETIC_CONFIGS, dimensions))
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
