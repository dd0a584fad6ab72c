"""One output neuron, in many independent runs at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim._options import COUNT, POSITIVE, SWITCH
from hf_optim.solvers._inputs import Array
from hf_optim.solvers._result import Curves, SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.hebbian._checks import as_correlation, as_rates, check_runs, check_step_size, not_negative
from hf_optim.solvers.hebbian._rule import TINY, draw_signal, normalised, record_interval
from hf_optim.solvers.hebbian._simplex import corner_distance, loss
from hf_optim.solvers.hebbian._spiking import signal_of_next_spike

STEPS = 2000


@dataclass(frozen=True, kw_only=True, eq=False)
class HebbianResult(SolverResult):
    """What each run has learned. The history holds `probabilities` at the start and at up to 200 even steps.

    Where the rates change, probabilities are those under their mean up to that step.

    Attributes:
        winner: (runs,), the input that is most likely to trigger a spike.
        probabilities: (runs, d).
        weights: (runs, d). Each row sums to 1.
        value: (runs,), the `loss`.
    """

    winner: NDArray[np.intp]
    probabilities: Array
    weights: Array
    value: Array

    def _curves(self) -> Curves:
        return {"distance to the nearest corner": corner_distance(self.history["probabilities"])}


def learn(
    rates: Any,
    *,
    init: Any = None,
    step_size: float = 0.01,
    noise: float = 1.0,
    correlation: Any = None,
    mirror: bool = False,
    runs: int = 1,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> HebbianResult:
    """Let the inputs compete for one output. For a small step size, the largest of rates · init wins.

    A step is one output spike. It draws a one-hot B from p ∝ rates · w and a uniform Z, and sets

        w ← w · (1 + step_size · (B + Z)).

    Args:
        rates: (d,), or (steps, d) for a stream of activity. Only the ratios within a row matter.
        init: The first weights, (d,); by default equal. One that is zero stays so.
        step_size: Below 1 / (1 + noise).
        noise: Z lies between −noise and noise.
        correlation: (d, d), the chance that input i spikes along with the trigger j.
        mirror: Take the entropic mirror step, w · exp(step_size · (B + Z)), of which the rule is the first order.
        runs: Independent repeats. With d inputs, runs · d is at most 2 million.
        max_steps: By default 2,000, or the length of the stream.
        max_seconds: For all runs together.
        seed: Of the draws.
        progress: Show a bar on a long run.
    """
    rates = as_rates(rates, max_steps, STEPS)
    check_step_size(step_size, noise)
    SWITCH.check("mirror", mirror)
    weights = _first_weights(init, rates, runs, seed)
    matrix, rng = as_correlation(correlation, len(weights)), np.random.default_rng(seed)

    def factors(step: int, weights: Array) -> Array:
        change = step_size * draw_signal(rng, rates[step, :, None] * weights, noise, matrix)
        return np.exp(change) if mirror else 1 + change

    return _train(factors, rates, weights, max_seconds, progress)


def learn_from_spikes(
    rates: Any,
    *,
    init: Any = None,
    threshold: float = 1.0,
    step_size: float = 0.01,
    runs: int = 1,
    max_steps: int = STEPS,
    max_seconds: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> HebbianResult:
    """Simulate, spike by spike, the neuron that `learn` approximates.

    The inputs are Poisson. Each spike adds its weight to a potential that decays as e^(−t). At the threshold the output
    fires and resets. Each input spike at τ, between output spikes at s and t, then adds e^(τ − t) − e^(s − τ) to its
    input's Y, and w ← w · (1 + step_size · Y).

    Args:
        rates: (d,), in spikes per decay time of the potential.
        init: The first weights, (d,); by default equal.
        threshold: In units of the sum of the weights, which is held at 1. It must be reached in 10,000 input spikes.
        step_size: Small enough to keep the weights positive.
        runs: Independent repeats, as in `learn`.
        max_steps: Output spikes.
        max_seconds: For all runs together.
        seed: Of the draws.
        progress: Show a bar on a long run.
    """
    rates = not_negative("rates", rates, ("d",))
    POSITIVE.check("threshold", threshold)
    POSITIVE.check("step_size", step_size)
    COUNT.check("max_steps", max_steps)
    stream = as_rates(rates, max_steps, STEPS)
    weights, rng = _first_weights(init, stream, runs, seed), np.random.default_rng(seed)

    def factors(step: int, weights: Array) -> Array:
        factors = 1 + step_size * signal_of_next_spike(rng, rates, weights, threshold)
        if factors.min() <= 0:
            raise ValueError(f"Step {step + 1} would make a weight negative. Lower `step_size`.")
        return factors

    return _train(factors, stream, weights, max_seconds, progress)


def _first_weights(init: Any, rates: Array, runs: int, seed: int) -> Array:
    d = rates.shape[1]
    check_runs(runs, d, seed)
    weights = np.ones(d) if init is None else not_negative("init", init, (d,))
    rows = rates if rates.strides[0] else rates[:1]  # constant rates are one row, repeated
    if not (is_heard := rows[:, weights > 0].any(1)).all():
        raise ValueError(f"`init` is zero on every input that is active at step {is_heard.argmin() + 1}.")
    return normalised(np.repeat(weights[:, None], runs, axis=1))


def _train(
    factors: Callable[[int, Array], Array], rates: Array, weights: Array, max_seconds: float | None, progress: bool
) -> HebbianResult:
    run = Run("Hebbian learning", len(rates), max_seconds, progress)
    floor, interval = TINY * (weights > 0), record_interval(len(rates), weights.size)
    activity = np.zeros(len(weights))
    run.record(probabilities=normalised(rates[0, :, None] * weights).T)
    for step in run:
        weights = np.maximum(normalised(weights * factors(step, weights)), floor)
        activity += rates[step] / rates[step].sum()
        if run.steps % interval == 0:
            run.record(probabilities=normalised(activity[:, None] * weights).T)
    p = normalised(activity[:, None] * weights).T
    if run.steps % interval:
        run.record(probabilities=p)
    return HebbianResult(winner=p.argmax(1), probabilities=p, weights=weights.T, value=loss(p), **run.summary())
