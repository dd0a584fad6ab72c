"""The neuron that the rule approximates: Poisson inputs, a leaky potential and a threshold."""

import numpy as np

from hf_optim.solvers._inputs import Array
from hf_optim.solvers.hebbian._rule import draw_triggers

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
