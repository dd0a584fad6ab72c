"""The rule's parts. Arrays have the shape (..., d, runs), in which sums over a few inputs are fastest."""

import math

import numpy as np
from numpy.typing import NDArray

from hf_optim.solvers._inputs import Array

# A losing weight stops here: it stays positive, and out of the subnormal numbers, whose arithmetic is slow.
TINY = 1e-150
_RECORDS, _RECORDED_NUMBERS = 200, 10_000_000


def normalised(values: Array) -> Array:
    return values / values.sum(-2, keepdims=True)


def draw_triggers(rng: np.random.Generator, drive: Array) -> NDArray[np.bool_]:
    """B: one input of each run, with a chance in proportion to its `drive`."""
    totals = drive.cumsum(-2)
    point = (1 - rng.random(totals[..., -1:, :].shape)) * totals[..., -1:, :]
    return (totals < point).sum(-2, keepdims=True) == np.arange(drive.shape[-2])[:, None]


def draw_signal(rng: np.random.Generator, drive: Array, noise: float, correlation: Array | None = None) -> Array:
    """Y = B + Z, or C·B + Z. Of the random matrix C, only the trigger's column is needed."""
    spikes = draw_triggers(rng, drive)
    if correlation is not None:
        spikes = rng.random(drive.shape) < correlation[:, spikes.argmax(0)]
    return spikes + rng.uniform(-noise, noise, drive.shape)


def joint_step(weights: Array, changes: Array) -> Array:
    """Each output's change loses, in turn, its part along each earlier output's weights. (outputs, d, runs)."""
    changes = changes.copy()
    for output, earlier in enumerate(weights[:-1]):
        later = changes[output + 1 :]
        later -= (later * earlier).sum(1, keepdims=True) / (earlier * earlier).sum(0) * earlier
    return normalised(np.maximum(weights + changes, 0))


def record_interval(steps: int, numbers: int) -> int:
    return math.ceil(steps / min(_RECORDS, _RECORDED_NUMBERS // numbers))
