"""The Hebbian rule: its parts, its flow on the simplex, the spiking neuron, and the paper's guarantees."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim.solvers.common import Array, Shape, as_array, check_size
from hf_optim.utils.imports import require
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, POSITIVE, SWITCH, WHOLE, optional

# Checks of rates, weights and options.

_MAX_WEIGHTS = 2_000_000


def not_negative(name: str, value: Any, shape: Shape | None = None) -> Array:
    """Vectors on the last axis, each with a positive entry."""
    array = as_array(name, value, shape)
    if not array.ndim:
        raise ValueError(f"`{name}` must hold a number for each input, got {value!r}.")
    if (array < 0).any():
        raise ValueError(f"`{name}` is negative at {np.argwhere(array < 0)[0].tolist()}. It must be at least 0.")
    if not (is_active := array.any(-1)).all():
        where = f" at {np.argwhere(~is_active)[0].tolist()}. Remove that row" if array.ndim > 1 else ""
        raise ValueError(f"`{name}` is all zero{where}: an input must be positive.")
    return array


def as_probabilities(name: str, value: Any, shape: Shape | None = None) -> Array:
    array = not_negative(name, value, shape)
    if not np.allclose(total := array.sum(-1, keepdims=True), 1, rtol=0, atol=1e-5):
        raise ValueError(f"`{name}` must sum to 1 over its last axis. Divide it by its sum.")
    return array / total


def as_rates(rates: Any, max_steps: int | None, default_steps: int) -> Array:
    """A row for each step, scaled to a maximum of 1."""
    optional(COUNT).check("max_steps", max_steps)
    rates = not_negative("rates", rates)
    rates = rates / rates.max(-1, keepdims=True)
    if rates.ndim == 1:
        return np.broadcast_to(rates, (max_steps or default_steps, len(rates)))
    if rates.ndim > 2:
        raise ValueError(f"`rates` must have the shape (d) or (steps, d), got {rates.shape}.")
    if max_steps is not None and max_steps > len(rates):
        raise ValueError(f"`max_steps` is {max_steps}, but `rates` has only {len(rates)} rows, one for each step.")
    return rates[:max_steps]


def as_correlation(correlation: Any, d: int) -> Array | None:
    if correlation is None:
        return None
    matrix = as_array("correlation", correlation, (d, d))
    is_in_range = matrix.min() >= 0 and matrix.max() <= 1 + 1e-8
    if not (is_in_range and np.allclose(matrix, matrix.T) and np.allclose(matrix.diagonal(), 1)):
        raise ValueError("`correlation` must be symmetric, with entries from 0 to 1, and 1 on its diagonal.")
    return matrix


def check_runs(runs: int, weights_per_run: int, seed: int) -> None:
    COUNT.check("runs", runs)
    WHOLE.check("seed", seed)
    check_size("The number of weights in all runs", runs * weights_per_run, _MAX_WEIGHTS, "Lower `runs`.")


def check_step_size(step_size: float, noise: float) -> None:
    POSITIVE.check("step_size", step_size)
    NOT_NEGATIVE.check("noise", noise)
    if step_size * (1 + noise) >= 1:
        raise ValueError(f"`step_size` must be below 1 / (1 + noise) = {1 / (1 + noise):.3g}, got {step_size}.")


# The rule's parts. Arrays have the shape (..., d, runs), in which sums over a few inputs are fastest.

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


# The rule in terms of its probabilities: the step, the loss and the flow. Arrays have the shape (..., d).


def loss(p: Any) -> Array:
    """L(p) = −⅓ Σ p³ + ¼ (Σ p²)², over the last axis of `p`. The rule's mean step is −step_size · ∇L, to first order.

    On the simplex its only minima are the corners, at −1/12.
    """
    if not (p := as_array("p", p)).ndim:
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
    p = as_probabilities("p", p)
    POSITIVE.check("step_size", step_size)
    SWITCH.check("mirror", mirror)
    change = step_size * as_array("signal", signal, p.shape)
    if mirror:
        return _tilted(p, change)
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
    start = as_probabilities("init", init)
    times, d = as_array("times", times, ("n",)), start.shape[-1]
    if times[0] < 0 or (np.diff(times) <= 0).any():
        raise ValueError("`times` must rise, from 0 or later.")
    if not (drift is None or callable(drift)):
        raise ValueError("`drift` must be a function of the time. For a constant one, pass `lambda t: drift`.")
    matrix = as_correlation(correlation, d)
    if not times[-1]:
        return start[None]

    # The integral of g is solved for, which keeps p on the simplex and its smallest entries accurate.
    def fitness(time: float, integral: Array) -> Array:
        p = _tilted(start, integral.reshape(start.shape))
        g = p if matrix is None else p @ matrix
        return (g if drift is None else g + as_array("drift(t)", drift(time), (d,))).ravel()

    solve = require("scipy.integrate", extra="solvers", purpose="The gradient flow").solve_ivp
    solution = solve(fitness, (0, times[-1]), np.zeros(start.size), "DOP853", times, rtol=1e-10, atol=1e-10)
    if not solution.success:
        raise FloatingPointError(f"The flow could not be solved. Check `drift`. {solution.message}")
    return _tilted(start, solution.y.T.reshape(-1, *start.shape))


def _tilted(p: Array, exponent: Array) -> Array:
    exponent = np.where(p > 0, exponent, -np.inf)
    weights = p * np.exp(exponent - exponent.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


# The neuron that the rule approximates: Poisson inputs, a leaky potential and a threshold.

_MAX_INPUT_SPIKES = 10_000


def signal_of_next_spike(rng: np.random.Generator, rates: Array, weights: Array, threshold: float) -> Array:
    """Y, once each run's output has fired. From a reset at 0 to a spike at t, an input at τ adds e^(τ − t) − e^(−τ).

    Poisson inputs have no memory, so each run keeps its own clock. Weights and Y have the shape (d, runs).
    """
    signal, waiting = np.empty_like(weights), np.arange(weights.shape[1])
    traces, depression, time = np.zeros_like(weights), np.zeros_like(weights), np.zeros(len(waiting))
    for _ in range(_MAX_INPUT_SPIKES):
        pause = rng.exponential(1 / rates.sum(), len(waiting))
        spikes = draw_triggers(rng, np.broadcast_to(rates[:, None], traces.shape))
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
    distance, lead, d = _start(init)
    return distance * np.exp(-step_size * (4 * lead / d + lead**2) / 16 * _elapsed("steps", steps))


def flow_bound(init: Any, times: Any) -> Array:
    """2 (1 − p₁) · exp(−(Δ/d) (1 + (d − 1) Δ) · times), which bounds ‖p − e₁‖₁ along the flow (Theorem 2.4).

    Args:
        init: p(0), (d,), whose largest entry p₁ leads the next by Δ > 0.
        times: A time of `flow`, or an array of them, whose shape the result has.
    """
    distance, lead, d = _start(init)
    return distance * np.exp(-lead / d * (1 + (d - 1) * lead) * _elapsed("times", times))


def _elapsed(name: str, value: Any) -> Array:
    if (array := as_array(name, value)).min() < 0:
        raise ValueError(f"`{name}` must be at least 0, got {array.min():g}.")
    return array


def _start(init: Any) -> tuple[float, float, int]:
    """‖p(0) − e₁‖₁, Δ and d."""
    *others, first = np.sort(as_probabilities("init", init, ("d",))).tolist()
    lead = first - max(others, default=0)
    if not lead:
        raise ValueError("Two inputs share the lead in `init`, and the theory covers only a single leader.")
    return 2 * sum(others), lead, len(others) + 1
