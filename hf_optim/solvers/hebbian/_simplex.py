"""The rule in terms of its probabilities: the step, the loss and the flow. Arrays have the shape (..., d)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hf_optim._extras import require
from hf_optim._options import POSITIVE, SWITCH
from hf_optim.solvers._inputs import Array, as_array
from hf_optim.solvers.hebbian._checks import as_correlation, as_probabilities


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
