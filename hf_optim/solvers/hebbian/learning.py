"""Runs of the rule, with one output neuron or several, and their picture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim.solvers.common import Array, Curves, Run, SolverResult, as_array, axes
from hf_optim.solvers.hebbian.rule import (
    TINY,
    as_correlation,
    as_rates,
    check_runs,
    check_step_size,
    corner_distance,
    draw_signal,
    joint_step,
    loss,
    normalised,
    not_negative,
    record_interval,
    signal_of_next_spike,
)
from hf_optim.utils.options import COUNT, POSITIVE, SWITCH, one_of, optional

# One output neuron, in many independent runs at once.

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


# Several output neurons, which sort the inputs by their rates.

_JOINT_STEPS = 40_000


@dataclass(frozen=True, kw_only=True, eq=False)
class RankingResult(SolverResult):
    """What each run has learned. The history holds `value` at the start and at up to 200 even steps.

    Attributes:
        order: (runs, outputs), each output's most likely trigger. With "joint", two outputs may share one.
        probabilities: (runs, outputs, d), the matrix P.
        weights: (runs, outputs, d). Each output's sum to 1.
        value: (runs,), the error ½‖P − I‖², where I gives output j the input of the j-th highest rate.
    """

    order: NDArray[np.intp]
    probabilities: Array
    weights: Array
    value: Array


def rank(
    rates: Any,
    *,
    method: str = "sequential",
    outputs: int | None = None,
    step_size: Any = None,
    noise: float = 1.0,
    runs: int = 1,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> RankingResult:
    """From equal weights, train output j to settle on the input with the j-th highest rate.

    Args:
        rates: (d,), all positive.
        method: With "sequential", each output in turn runs the rule of `learn` on the inputs that are still free, and
            takes its most likely trigger. With "joint", all learn at once, and each change is made orthogonal to the
            weights of the earlier outputs.
        outputs: How many places to fill; by default d.
        step_size: One, or one for each output. By default 0.01, or for "joint" falling evenly from 0.001 to half that.
        noise: As in `learn`.
        runs: Independent repeats. runs · outputs · d is at most 2 million.
        max_steps: In all; "sequential" shares them out evenly. By default 2,000 an output, or for "joint" 40,000.
        max_seconds: For all runs together; "sequential" shares them out too. Outputs that it has still not reached keep
            their first weights.
        seed: Of the draws.
        progress: Show a bar on a long run.
    """
    rates = not_negative("rates", rates, ("d",))
    if not rates.all():
        raise ValueError(f"`rates` is 0 at [{rates.argmin()}]. A silent input cannot be ranked; remove it.")
    one_of("sequential", "joint").check("method", method)
    optional(COUNT).check("outputs", outputs)
    optional(COUNT).check("max_steps", max_steps)
    d, outputs, is_joint = len(rates), outputs or len(rates), method == "joint"
    steps = max_steps or (_JOINT_STEPS if is_joint else STEPS * outputs)
    if outputs > d:
        raise ValueError(f"`outputs` is {outputs}, but there are only {d} inputs.")
    if steps < outputs and not is_joint:
        raise ValueError(f"`max_steps` is {steps}, but each of the {outputs} outputs needs a step.")
    check_runs(runs, outputs * d, seed)
    sizes = _step_sizes(step_size, outputs, is_joint, noise)

    run, rng = Run("Hebbian ranking", steps, max_seconds, progress), np.random.default_rng(seed)
    rates, weights = rates[:, None] / rates.max(), np.full((outputs, d, runs), 1 / d)
    interval = record_interval(steps, runs)
    run.record(value=_error(rates, weights))
    output = 0
    for step in run:
        if is_joint:
            weights = joint_step(weights, sizes * weights * draw_signal(rng, rates * weights, noise))
        else:
            is_late = max_seconds is not None and run.seconds * outputs >= (output + 1) * max_seconds
            if step * outputs // steps > output or (is_late and step and output + 1 < outputs):
                output += 1
                weights[output:, (rates * weights[output - 1]).argmax(0), np.arange(runs)] = 0
            own = weights[output]
            changed = own * (1 + sizes[output] * draw_signal(rng, rates * own, noise))
            weights[output] = np.maximum(normalised(changed), TINY * (own > 0))
        if run.steps % interval == 0:
            run.record(value=_error(rates, weights))
    value = _error(rates, weights)
    if run.steps % interval:
        run.record(value=value)
    p, weights = (normalised(array).transpose(2, 0, 1) for array in (rates * weights, weights))
    return RankingResult(order=p.argmax(2), probabilities=p, weights=weights, value=value, **run.summary())


def _step_sizes(step_size: Any, outputs: int, is_joint: bool, noise: float) -> Array:
    if step_size is None:
        step_size = np.linspace(1e-3, 5e-4, outputs) if is_joint else 0.01
    sizes = as_array("step_size", step_size, (outputs,) if np.ndim(step_size) else ())
    for size in (sizes.min(), sizes.max()):
        check_step_size(float(size), noise)
    return np.broadcast_to(sizes, outputs)[:, None, None]


def _error(rates: Array, weights: Array) -> Array:
    difference = normalised(rates * weights)
    difference[np.arange(len(weights)), np.argsort(-rates[:, 0], kind="stable")[: len(weights)]] -= 1
    return np.square(difference).sum((0, 1)) / 2


# The runs' paths on the simplex.

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 3**0.5 / 2]])
_PATHS, _GRID = 30, 60


def plot_simplex(result: HebbianResult, *, ax: Any = None) -> Any:
    """Draw the first 30 runs over the contours of the loss, coloured by their winners.

    Args:
        result: Of `learn` or `learn_from_spikes`, with three inputs.
        ax: Matplotlib's axes. By default, those of a new figure.

    Returns:
        The axes.
    """
    if not isinstance(result, HebbianResult):
        raise ValueError(f"`result` must come from `learn` or `learn_from_spikes`, got a {type(result).__name__}.")
    if (d := result.probabilities.shape[1]) != 3:
        raise ValueError(f"The simplex is drawn for 3 inputs, but the result has {d}. Use `result.plot()`.")
    ax = axes(ax)
    grid = np.array([(i, j, _GRID - i - j) for i in range(_GRID + 1) for j in range(_GRID + 1 - i)]) / _GRID
    ax.tricontourf(*(grid @ _CORNERS).T, loss(grid), levels=14, cmap="Greys_r", alpha=0.45)
    for run, winner in enumerate(result.winner[:_PATHS]):
        ax.plot(*(result.history["probabilities"][:, run] @ _CORNERS).T, color=f"C{winner}", linewidth=0.8)
    for index, corner in enumerate(_CORNERS):
        ax.text(*corner, f"input {index}", ha="center", va="bottom" if index == 2 else "top")
    ax.set(aspect="equal", ylim=(-0.06, 0.93))
    ax.set_axis_off()
    return ax
