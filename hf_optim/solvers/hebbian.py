"""Spike-timing-dependent Hebbian learning, which finds the most active of d inputs by noisy gradient descent.

From "Spike-timing-dependent Hebbian learning as noisy gradient descent" (Dexheimer, Gaudlitz and Schmidt-Hieber,
NeurIPS 2025). With rates λ and weights w, input i triggers the next output spike with probability p_i ∝ λ_i · w_i.

Weights are rescaled to sum to 1 after each step, and positive ones stop falling at 1e-150. The theorems' ceiling on the
step size is not enforced, and the joint ranking has no proof.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim.solvers.common import Array, Curves, Run, Shape, SolverResult, as_array, axes, check_size
from hf_optim.utils.imports import require
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, POSITIVE, SWITCH, WHOLE, one_of, optional

__all__ = [
    "HebbianResult",
    "RankingResult",
    "flow",
    "flow_bound",
    "learn",
    "learn_from_spikes",
    "learning_bound",
    "loss",
    "plot_simplex",
    "rank",
    "simplex_step",
]

_STEPS = 2000
_JOINT_STEPS = 40_000
_CORNERS = np.array([[0, 0], [1, 0], [0.5, 3**0.5 / 2]])
_PLOTTED_RUNS, _GRID = 30, 60
_MAX_WEIGHTS = 2_000_000
# A losing weight stops here: it stays positive, and out of the subnormal numbers, whose arithmetic is slow.
_TINY = 1e-150
_RECORDS, _RECORDED_NUMBERS = 200, 10_000_000
_MAX_INPUT_SPIKES = 10_000


# One output neuron.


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
        seed: Random seed for the draws.
        progress: Show a progress bar on a long run.
    """
    rates = _as_rates(rates, max_steps, _STEPS)
    _check_step_size(step_size, noise)
    SWITCH.check("mirror", mirror)
    weights = _first_weights(init, rates, runs, seed)
    matrix, rng = _as_correlation(correlation, len(weights)), np.random.default_rng(seed)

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
    max_steps: int = _STEPS,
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
        seed: Random seed for the draws.
        progress: Show a progress bar on a long run.
    """
    rates = _not_negative("rates", rates, ("d",))
    POSITIVE.check("threshold", threshold)
    POSITIVE.check("step_size", step_size)
    COUNT.check("max_steps", max_steps)
    stream = _as_rates(rates, max_steps, _STEPS)
    weights, rng = _first_weights(init, stream, runs, seed), np.random.default_rng(seed)

    def factors(step: int, weights: Array) -> Array:
        growth = 1 + step_size * signal_of_next_spike(rng, rates, weights, threshold)
        if growth.min() <= 0:
            raise ValueError(f"Step {step + 1} would make a weight negative. Lower `step_size`.")
        return growth

    return _train(factors, stream, weights, max_seconds, progress)


def _first_weights(init: Any, rates: Array, runs: int, seed: int) -> Array:
    d = rates.shape[1]
    _check_runs(runs, d, seed)
    weights = np.ones(d) if init is None else _not_negative("init", init, (d,))
    rows = rates if rates.strides[0] else rates[:1]  # constant rates are one row, repeated
    has_input = rows[:, weights > 0].any(1)
    if not has_input.all():
        raise ValueError(
            f"`init` is zero on every input that is active at step {has_input.argmin() + 1}. "
            "Give one of them a positive weight."
        )
    return _normalised(np.repeat(weights[:, None], runs, axis=1))


def _train(
    factors: Callable[[int, Array], Array], rates: Array, weights: Array, max_seconds: float | None, progress: bool
) -> HebbianResult:
    run = Run("Hebbian learning", len(rates), max_seconds, progress)
    floor, interval = _TINY * (weights > 0), _record_interval(len(rates), weights.size)
    activity = np.zeros(len(weights))
    run.record(probabilities=_normalised(rates[0, :, None] * weights).T)
    for step in run:
        weights = np.maximum(_normalised(weights * factors(step, weights)), floor)
        activity += rates[step] / rates[step].sum()
        if run.steps % interval == 0:
            run.record(probabilities=_normalised(activity[:, None] * weights).T)
    p = _normalised(activity[:, None] * weights).T
    if run.steps % interval:
        run.record(probabilities=p)
    return HebbianResult(winner=p.argmax(1), probabilities=p, weights=weights.T, value=loss(p), **run.summary())


# Several output neurons.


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
        max_steps: In all; "sequential" divides them evenly. By default 2,000 an output, or for "joint" 40,000.
        max_seconds: For all runs together; "sequential" divides these too. Outputs that it has still not reached keep
            their first weights.
        seed: Random seed for the draws.
        progress: Show a progress bar on a long run.
    """
    rates = _not_negative("rates", rates, ("d",))
    if not rates.all():
        raise ValueError(f"`rates` is 0 at [{rates.argmin()}]. A silent input cannot be ranked; remove it.")
    one_of("sequential", "joint").check("method", method)
    optional(COUNT).check("outputs", outputs)
    optional(COUNT).check("max_steps", max_steps)
    d, outputs, is_joint = len(rates), outputs or len(rates), method == "joint"
    steps = max_steps or (_JOINT_STEPS if is_joint else _STEPS * outputs)
    if outputs > d:
        raise ValueError(f"`outputs` is {outputs}, but there are only {d} inputs. Lower `outputs`.")
    if steps < outputs and not is_joint:
        raise ValueError(f"`max_steps` is {steps}, but each of the {outputs} outputs needs a step. Raise it.")
    _check_runs(runs, outputs * d, seed)
    sizes = _step_sizes(step_size, outputs, is_joint, noise)

    run, rng = Run("Hebbian ranking", steps, max_seconds, progress), np.random.default_rng(seed)
    rates, weights = rates[:, None] / rates.max(), np.full((outputs, d, runs), 1 / d)
    interval = _record_interval(steps, runs)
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
            weights[output] = np.maximum(_normalised(changed), _TINY * (own > 0))
        if run.steps % interval == 0:
            run.record(value=_error(rates, weights))
    value = _error(rates, weights)
    if run.steps % interval:
        run.record(value=value)
    p, weights = (_normalised(array).transpose(2, 0, 1) for array in (rates * weights, weights))
    return RankingResult(order=p.argmax(2), probabilities=p, weights=weights, value=value, **run.summary())


def _step_sizes(step_size: Any, outputs: int, is_joint: bool, noise: float) -> Array:
    if step_size is None:
        step_size = np.linspace(1e-3, 5e-4, outputs) if is_joint else 0.01
    sizes = as_array("step_size", step_size, (outputs,) if np.ndim(step_size) else ())
    for size in (sizes.min(), sizes.max()):
        _check_step_size(float(size), noise)
    return np.broadcast_to(sizes, outputs)[:, None, None]


def _error(rates: Array, weights: Array) -> Array:
    difference = _normalised(rates * weights)
    difference[np.arange(len(weights)), np.argsort(-rates[:, 0], kind="stable")[: len(weights)]] -= 1
    return np.square(difference).sum((0, 1)) / 2


# Plotting.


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
    for run, winner in enumerate(result.winner[:_PLOTTED_RUNS]):
        ax.plot(*(result.history["probabilities"][:, run] @ _CORNERS).T, color=f"C{winner}", linewidth=0.8)
    for index, corner in enumerate(_CORNERS):
        ax.text(*corner, f"input {index}", ha="center", va="bottom" if index == 2 else "top")
    ax.set(aspect="equal", ylim=(-0.06, 0.93))
    ax.set_axis_off()
    return ax


# Input checks.


def _not_negative(name: str, value: Any, shape: Shape | None = None) -> Array:
    """Vectors on the last axis, each with a positive entry."""
    array = as_array(name, value, shape)
    if not array.ndim:
        raise ValueError(f"`{name}` must hold a number for each input, got {value!r}.")
    if (array < 0).any():
        raise ValueError(f"`{name}` is negative at {np.argwhere(array < 0)[0].tolist()}. It must be at least 0.")
    is_active = array.any(-1)
    if not is_active.all():
        where = f" at {np.argwhere(~is_active)[0].tolist()}. Remove that row" if array.ndim > 1 else ""
        raise ValueError(f"`{name}` is all zero{where}: an input must be positive.")
    return array


def _as_probabilities(name: str, value: Any, shape: Shape | None = None) -> Array:
    array = _not_negative(name, value, shape)
    total = array.sum(-1, keepdims=True)
    if not np.allclose(total, 1, rtol=0, atol=1e-5):
        raise ValueError(f"`{name}` must sum to 1 over its last axis. Divide it by its sum.")
    return array / total


def _as_rates(rates: Any, max_steps: int | None, default_steps: int) -> Array:
    """A row for each step, scaled to a maximum of 1."""
    optional(COUNT).check("max_steps", max_steps)
    rates = _not_negative("rates", rates)
    rates = rates / rates.max(-1, keepdims=True)
    if rates.ndim == 1:
        return np.broadcast_to(rates, (max_steps or default_steps, len(rates)))
    if rates.ndim > 2:
        raise ValueError(f"`rates` must have the shape (d) or (steps, d), got {rates.shape}.")
    if max_steps is not None and max_steps > len(rates):
        raise ValueError(
            f"`max_steps` is {max_steps}, but `rates` has only {len(rates)} rows, one for each step. Lower it, or add "
            "rows."
        )
    return rates[:max_steps]


def _as_correlation(correlation: Any, d: int) -> Array | None:
    if correlation is None:
        return None
    matrix = as_array("correlation", correlation, (d, d))
    is_in_range = matrix.min() >= 0 and matrix.max() <= 1 + 1e-8
    if not (is_in_range and np.allclose(matrix, matrix.T) and np.allclose(matrix.diagonal(), 1)):
        raise ValueError("`correlation` must be symmetric, with entries from 0 to 1, and 1 on its diagonal.")
    return matrix


def _check_runs(runs: int, weights_per_run: int, seed: int) -> None:
    COUNT.check("runs", runs)
    WHOLE.check("seed", seed)
    check_size("The number of weights in all runs", runs * weights_per_run, _MAX_WEIGHTS, "Lower `runs`.")


def _check_step_size(step_size: float, noise: float) -> None:
    POSITIVE.check("step_size", step_size)
    NOT_NEGATIVE.check("noise", noise)
    if step_size * (1 + noise) >= 1:
        raise ValueError(f"`step_size` must be below 1 / (1 + noise) = {1 / (1 + noise):.3g}, got {step_size}.")


# The rule's parts. Arrays have the shape (..., d, runs), in which sums over a few inputs are fastest.


def _normalised(values: Array) -> Array:
    return values / values.sum(-2, keepdims=True)


def _draw_triggers(rng: np.random.Generator, drive: Array) -> NDArray[np.bool_]:
    """B: one input of each run, with a chance in proportion to its `drive`."""
    totals = drive.cumsum(-2)
    point = (1 - rng.random(totals[..., -1:, :].shape)) * totals[..., -1:, :]
    return (totals < point).sum(-2, keepdims=True) == np.arange(drive.shape[-2])[:, None]


def draw_signal(rng: np.random.Generator, drive: Array, noise: float, correlation: Array | None = None) -> Array:
    """Y = B + Z, or C·B + Z. Of the random matrix C, only the trigger's column is needed."""
    spikes = _draw_triggers(rng, drive)
    if correlation is not None:
        spikes = rng.random(drive.shape) < correlation[:, spikes.argmax(0)]
    return spikes + rng.uniform(-noise, noise, drive.shape)


def joint_step(weights: Array, changes: Array) -> Array:
    """Each output's change loses, in turn, its part along each earlier output's weights. (outputs, d, runs)."""
    changes = changes.copy()
    for output, earlier in enumerate(weights[:-1]):
        later = changes[output + 1 :]
        later -= (later * earlier).sum(1, keepdims=True) / (earlier * earlier).sum(0) * earlier
    return _normalised(np.maximum(weights + changes, 0))


def _record_interval(steps: int, numbers: int) -> int:
    return math.ceil(steps / min(_RECORDS, _RECORDED_NUMBERS // numbers))


# The rule in terms of its probabilities: the step, the loss and the flow. Arrays have the shape (..., d).


def loss(p: Any) -> Array:
    """L(p) = −⅓ Σ p³ + ¼ (Σ p²)², over the last axis of `p`. The rule's mean step is −step_size · ∇L, to first order.

    On the simplex its only minima are the corners, at −1/12.
    """
    p = as_array("p", p)
    if not p.ndim:
        raise ValueError(f"`p` must hold a number for each input, got {p}.")
    return (p**2).sum(-1) ** 2 / 4 - (p**3).sum(-1) / 3


def corner_distance(p: Array) -> Array:
    """2 (1 − max p), as a sum of the other entries, which stays accurate below 1e-16."""
    return 2 * np.sort(p)[..., :-1].sum(-1)


def simplex_step(p: Any, signal: Any, *, step_size: float, mirror: bool = False) -> Array:
    """The probabilities after one step of the rule: p · (1 + step_size · Y) / (1 + step_size · ⟨p, Y⟩).

    Args:
        p: The probabilities before it, (..., d).
        signal: Y = B + Z, of the same shape.
        step_size: As in `learn`.
        mirror: Take p · exp(step_size · Y), normalised, in its place.
    """
    p = _as_probabilities("p", p)
    POSITIVE.check("step_size", step_size)
    SWITCH.check("mirror", mirror)
    change = step_size * as_array("signal", signal, p.shape)
    if mirror:
        return _reweighted(p, change)
    if change.min() <= -1:
        raise ValueError("1 + step_size · signal must be positive. Lower `step_size`.")
    return p * (1 + change) / (1 + (p * change).sum(-1, keepdims=True))


def flow(init: Any, times: Any, *, correlation: Any = None, drift: Callable[[float], Any] | None = None) -> Array:
    """Solve dp/dt = p · (g − ⟨p, g⟩) with g = p: the gradient flow of `loss`, which step k nears at t = step_size · k.

    Args:
        init: The probabilities at time 0, (..., d).
        times: Rising, from 0 or later.
        correlation: The Γ of `learn`, which makes g = Γp.
        drift: For rates that change, the function t → d(ln rates)/dt, which is added to g.

    Returns:
        The probabilities, (times, ..., d).
    """
    start = _as_probabilities("init", init)
    times, d = as_array("times", times, ("n",)), start.shape[-1]
    if times[0] < 0 or (np.diff(times) <= 0).any():
        raise ValueError("`times` must rise, from 0 or later.")
    if not (drift is None or callable(drift)):
        raise ValueError("`drift` must be a function of the time. For a constant one, pass `lambda t: drift`.")
    matrix = _as_correlation(correlation, d)
    if not times[-1]:
        return start[None]

    # The integral of g is solved for, which keeps p on the simplex and its smallest entries accurate.
    def fitness(time: float, integral: Array) -> Array:
        p = _reweighted(start, integral.reshape(start.shape))
        g = p if matrix is None else p @ matrix
        return (g if drift is None else g + as_array("drift(t)", drift(time), (d,))).ravel()

    solve = require("scipy.integrate", extra="solvers", purpose="The gradient flow").solve_ivp
    solution = solve(fitness, (0, times[-1]), np.zeros(start.size), "DOP853", times, rtol=1e-10, atol=1e-10)
    if not solution.success:
        raise FloatingPointError(f"The flow could not be solved. Check `drift`. {solution.message}")
    return _reweighted(start, solution.y.T.reshape(-1, *start.shape))


def _reweighted(p: Array, exponent: Array) -> Array:
    """p · exp(exponent), normalised without overflow."""
    exponent = np.where(p > 0, exponent, -np.inf)
    weights = p * np.exp(exponent - exponent.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


# The spiking neuron.


def signal_of_next_spike(rng: np.random.Generator, rates: Array, weights: Array, threshold: float) -> Array:
    """Y, once each run's output has fired. From a reset at 0 to a spike at t, an input at τ adds e^(τ − t) − e^(−τ).

    Poisson inputs have no memory, so each run keeps its own clock. Weights and Y have the shape (d, runs).
    """
    signal, waiting = np.empty_like(weights), np.arange(weights.shape[1])
    traces, depression, time = np.zeros_like(weights), np.zeros_like(weights), np.zeros(len(waiting))
    for _ in range(_MAX_INPUT_SPIKES):
        pause = rng.exponential(1 / rates.sum(), len(waiting))
        spikes = _draw_triggers(rng, np.broadcast_to(rates[:, None], traces.shape))
        time += pause
        traces = traces * np.exp(-pause) + spikes
        depression += spikes * np.exp(-time)
        has_fired = (weights * traces).sum(0) >= threshold
        if has_fired.any():
            signal[:, waiting[has_fired]] = (traces - depression)[:, has_fired]
            if has_fired.all():
                return signal
            waiting, time = waiting[~has_fired], time[~has_fired]
            weights, traces, depression = (array[:, ~has_fired] for array in (weights, traces, depression))
    raise ValueError(
        f"The output has not fired in {_MAX_INPUT_SPIKES:,} input spikes: its potential stays near "
        f"{(rates @ weights).min():.3g}, and `threshold` is {threshold:.3g}. Lower the threshold."
    )


# The paper's guarantees.


def learning_bound(init: Any, steps: Any, *, step_size: float) -> Array:
    """2 (1 − p₁) · exp(−step_size · (4Δ/d + Δ²) · steps / 16), from Theorem 2.2.

    It bounds the mean of ‖p − e₁‖₁ on an event whose probability goes to 1 as the step size goes to 0.

    Args:
        init: p(0), (d,), whose largest entry p₁ leads the next by Δ > 0.
        steps: A number of steps of `learn`, or an array of them, whose shape the result has.
        step_size: As in `learn`.
    """
    POSITIVE.check("step_size", step_size)
    distance, lead, d = _initial_lead(init)
    return distance * np.exp(-step_size * (4 * lead / d + lead**2) / 16 * _elapsed("steps", steps))


def flow_bound(init: Any, times: Any) -> Array:
    """2 (1 − p₁) · exp(−(Δ/d) (1 + (d − 1) Δ) · times), which bounds ‖p − e₁‖₁ along the flow (Theorem 2.4).

    Args:
        init: p(0), (d,), whose largest entry p₁ leads the next by Δ > 0.
        times: A time of `flow`, or an array of them, whose shape the result has.
    """
    distance, lead, d = _initial_lead(init)
    return distance * np.exp(-lead / d * (1 + (d - 1) * lead) * _elapsed("times", times))


def _elapsed(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if array.min() < 0:
        raise ValueError(f"`{name}` must be at least 0, got {array.min():g}.")
    return array


def _initial_lead(init: Any) -> tuple[float, float, int]:
    """‖p(0) − e₁‖₁, Δ and d."""
    *others, first = np.sort(_as_probabilities("init", init, ("d",))).tolist()
    lead = first - max(others, default=0)
    if not lead:
        raise ValueError(
            "Two inputs share the lead in `init`, but the bound needs one winner. Make one of them larger."
        )
    return 2 * sum(others), lead, len(others) + 1
