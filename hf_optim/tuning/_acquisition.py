"""The acquisition and the stopping rule of cost-sensitive freeze-thaw search, as pure functions.

`charges[n, t]` is the utility that running configuration n on to segment t would cost, beyond what is spent already.
It is infinite where that segment was run or is out of the budget's reach.
"""

import math

import numpy as np
from scipy.special import betainc, ndtr

from hf_optim.tuning._curves.base import Array
from hf_optim.tuning._utility import Utility

BETA = math.exp(-1)
GAMMA = math.log2(5)


def segment_charges(
    utility: Utility, spent: float, budget: float, done: Array, segment_costs: Array, segments: int
) -> Array:
    """[N, T] charges, for configurations that have `done` segments behind them, at `segment_costs` each."""
    ahead = np.arange(1, segments + 1) - done[:, None]
    charges = utility.cost((spent + np.maximum(ahead, 0) * segment_costs[:, None]) / budget) - utility.cost(
        spent / budget
    )
    return np.where(ahead > 0, charges, np.inf)


def acquisition(futures: Array, best: float, charges: Array) -> tuple[Array, Array]:
    """Each configuration's expected gain in utility, and its chance of losing none, each at its own best horizon.

    `futures` is [n, T, samples]. Gains are averaged over the samples first and maximised over the horizon second.
    """
    reached = np.full_like(futures[:, 0], best)
    gains, chances = np.zeros((2, *charges.shape))
    bars = (best + charges).astype(futures.dtype)
    ahead = np.isfinite(charges)
    for segment in np.flatnonzero(ahead.any(0)):
        np.maximum(reached, futures[:, segment], out=reached, where=ahead[:, segment, None])
        margin = reached - bars[:, segment, None]
        chances[:, segment] = (margin >= 0).sum(1, dtype=np.int32)
        gains[:, segment] = np.maximum(margin, 0).sum(1)
    return gains.max(1) / futures.shape[2], chances.max(1) / futures.shape[2]


def promise(mean: Array, deviation: Array, best: float, charges: Array) -> Array:
    """A cheap stand-in for the acquisition: the Gaussian expected gain at the one segment where it looks highest."""
    ahead = np.isfinite(charges)
    deviation = np.where(ahead, np.maximum(deviation, 1e-6), 1.0)
    margin = np.where(ahead, mean - best - charges, -np.inf)
    segment = (margin + 2 * deviation).argmax(1)[:, None]
    margin, deviation = (np.take_along_axis(table, segment, 1)[:, 0] for table in (margin, deviation))
    z = np.maximum(margin / deviation, -30)
    gain = deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi))
    # Where the gain underflows, the nearest miss ranks first.
    return np.where(z > -30, gain, margin)


def estimated_regret(present: float, highest: float, lowest: float) -> float:
    """The fall of the utility from its peak, as a share of the fall that spending the whole budget in vain would be."""
    return (highest - present) / (highest - lowest) if highest - lowest > 1e-12 else 0.0


def stopping_threshold(chance: float, beta: float = BETA) -> float:
    """The estimated regret to put up with, when going on has this chance of paying."""
    return float(betainc(beta, beta, chance) ** GAMMA)
