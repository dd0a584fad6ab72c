"""The paper's guarantees."""

from typing import Any

import numpy as np

from hf_optim._options import POSITIVE
from hf_optim.solvers._inputs import Array, as_array
from hf_optim.solvers.hebbian._checks import as_probabilities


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
