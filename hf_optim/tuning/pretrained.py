"""The curve model that ships with the package, and the index by which `FreezeThaw` acts on its forecasts.

A small network forecasts by how much a configuration would beat the study's best score, if it were trained up to each
of a few horizons. `benchmarks/pretrain_curves.py` trained it, on synthetic curves only.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from hf_optim.tuning.curves import Array, Curves
from hf_optim.tuning.features import RESOLUTION, Pool, Runs

WEIGHTS_FILE = Path(__file__).with_name("pretrained.safetensors")
BINS = 24
# The first bin is "no improvement". The others are even in the logarithm, from about `RESOLUTION` to 1.
_STEP = np.arcsinh(1 / RESOLUTION) / (BINS - 1)
BORDERS = RESOLUTION * np.sinh(_STEP * np.arange(BINS - 1))
_IMPROVEMENTS = np.array([0.0, *(RESOLUTION * np.sinh(_STEP * (np.arange(BINS - 1) + 0.5)))])
# A horizon is the number of segments left, to one of these powers.
HORIZON_POWERS = np.array([0.0, 0.35, 0.6, 0.8, 1.0])
# The share of the way to its horizon that a run goes, after its next segment, before it proves to be no winner.
_WASTED = 0.1
# The segments of budget that one more try is taken to use up. Lower values favour long shots.
_SEGMENTS_PER_TRY = 25.0
# The untried configurations that the network is asked about.
_SHORTLIST = 16
# The runs that a search tries before it may stop, and whose spread shows a flat top.
_TOP_RUNS = 5


def horizons(done: Array, segments: int) -> Array:
    """[len(done), horizons] segments, counted from 0, from the next one to the last."""
    return done[:, None] + np.rint((segments - done)[:, None] ** HORIZON_POWERS).astype(int) - 1


@cache
def shipped_weights() -> dict[str, Array]:
    return load_file(WEIGHTS_FILE)


def improvement_chances(features: Array, weights: Mapping[str, Array]) -> Array:
    """[len(features), horizons, BINS] probabilities, from a network of ReLU layers."""
    hidden = features
    for layer in range(len(weights) // 2):
        hidden = (np.maximum(hidden, 0) if layer else hidden) @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
    logits = hidden.reshape(len(features), len(HORIZON_POWERS), BINS)
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def improvements(best: float) -> Array:
    """[BINS]: the improvement that each bin stands for. No score exceeds 1."""
    return np.minimum(_IMPROVEMENTS, 1 - best)


def reservation_values(chances: Array, gains: Array, charges: Array, spare_segments: Array) -> Array:
    """For each configuration, the sure gain that would be worth as much as trying it (Weitzman's index).

    That is the g with E[max(gain − charge − g, 0)] = the cost of finding out + g / tries, at the best horizon. It is
    high for a long shot that is cheap to test, which expected improvement passes over. The last term makes it expected
    improvement again as the budget runs out.

    Args:
        chances: [n, horizons, bins] probabilities of the `gains`.
        gains: [bins], in rising order.
        charges: [n, horizons] utility that reaching each horizon costs; infinite if out of reach. The first is finite.
        spare_segments: [n] segments that the budget could pay for, beyond one whole run.
    """
    within_reach = np.isfinite(charges)
    next_segment = charges[:, :1, None]
    rest = np.where(within_reach[..., None], charges[..., None] - next_segment, 0.0)
    # The equation is piecewise linear, so its root is the highest ratio over the sets of top bins.
    top = chances[..., ::-1]
    worth = (top * (gains[::-1] - (1 - _WASTED) * rest)).cumsum(-1) - next_segment - _WASTED * rest
    tries = np.maximum(spare_segments / _SEGMENTS_PER_TRY, 1.0)
    values = worth / (top.cumsum(-1) + 1 / tries[:, None, None])
    return np.where(within_reach, values.max(-1), -np.inf).max(-1)


def flatness(scores: Array) -> float:
    """At least 1, and high where the best runs have all gained much more than what parts them.

    Real tasks have a flat top more often than the network expects, so its forecasts are divided by this for stopping.
    `scores` is [runs, T], with NaN where a segment was not run.
    """
    if len(scores) < _TOP_RUNS:
        return 1.0
    peaks = np.sort(np.nanmax(scores, axis=1))[-_TOP_RUNS:]
    gain, spread = peaks[-1] - np.median(scores[:, 0]), peaks[-1] - peaks[0]
    return max(float(gain / (spread + 2 * RESOLUTION)) ** 1.5, 1.0)


def is_worth_more(scores: Array, expected_gains: Array, charges: Array) -> bool:
    """Whether any configuration is expected to gain, by some horizon, what it costs to find out.

    Args:
        scores: [N, T] of the whole study.
        expected_gains: [n, horizons].
        charges: [n, horizons], as in `reservation_values`.
    """
    started = scores[~np.isnan(scores[:, 0])]
    # A forecast leaves out what a run teaches about the others, which is most of its worth at the start.
    if len(started) < min(_TOP_RUNS, len(scores)):
        return True
    costs = (1 - _WASTED) * charges[:, :1] + _WASTED * charges
    return bool((expected_gains >= flatness(started) * costs).any())


def most_valuable(
    pool: Pool, curves: Curves, told: Array, candidates: Array, charges: Array, affordable: Array
) -> tuple[int, bool]:
    """The one of `candidates` with the highest reservation value, and whether to go on. Their order breaks ties.

    Args:
        pool: Of `curves.configs`.
        curves: The study so far.
        told: Its scores, in their order.
        candidates: The configurations that may run now.
        charges: [N, T], as in `freeze_thaw.py`.
        affordable: [N] segments of each configuration that the rest of the budget would pay for.
    """
    if not len(told):
        # The most central of a few: users put their ranges around the values that they expect to work.
        few = candidates[: 1 + len(candidates) // 16]
        return int(few[pool.edge[few].argmin()]), True
    runs, segments = Runs(pool, curves.scores, told, curves.initial_score), curves.scores.shape[1]
    is_untried = np.isnan(curves.scores[candidates, 0])
    options = np.concatenate([candidates[~is_untried], runs.promising(_SHORTLIST, candidates[is_untried])])
    done = (~np.isnan(curves.scores[options])).sum(1)
    chances = improvement_chances(runs.features(options), shipped_weights())
    at_horizons = np.take_along_axis(charges[options], horizons(done, segments), axis=1)
    gains = improvements(runs.best)
    values = reservation_values(chances, gains, at_horizons, affordable[options] - segments)
    return int(options[values.argmax()]), is_worth_more(curves.scores, chances @ gains, at_horizons)
