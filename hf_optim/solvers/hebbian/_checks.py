"""Checks of rates, weights and options."""

from typing import Any

import numpy as np

from hf_optim._options import COUNT, NOT_NEGATIVE, POSITIVE, WHOLE, optional
from hf_optim.solvers._inputs import Array, Shape, as_array, check_size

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
