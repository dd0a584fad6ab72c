"""The paper's guarantees. In each, `init` is p(0), whose largest entry p₁ leads the next by Δ > 0, among d inputs."""

import math
from typing import Any

import numpy as np

from hf_optim._options import DECAY_RATE, POSITIVE
from hf_optim.solvers._inputs import as_array
from hf_optim.solvers.hebbian._checks import Array, as_probabilities


def error_bound(init: Any, steps: Any, *, step_size: float) -> Array:
    """2 (1 − p₁) · exp(−step_size · (4Δ/d + Δ²) · steps / 16), from Theorem 2.2.

    It bounds the mean of ‖p − e₁‖₁ on an event whose probability goes to 1 as the step size goes to 0.
    """
    POSITIVE.check("step_size", step_size)
    distance, lead, d = _start(init)
    return distance * np.exp(-step_size * _rate(lead, d) * _elapsed("steps", steps))


def flow_bound(init: Any, times: Any) -> Array:
    """2 (1 − p₁) · exp(−(Δ/d) (1 + (d − 1) Δ) · times), which bounds ‖p − e₁‖₁ along the flow (Theorem 2.4)."""
    distance, lead, d = _start(init)
    return distance * np.exp(-lead / d * (1 + (d - 1) * lead) * _elapsed("times", times))


def steps_needed(init: Any, *, step_size: float, tolerance: float, risk: float) -> int:
    """After how many steps ‖p − e₁‖₁ < tolerance with probability 1 − risk, if the step size is small enough."""
    for name, value in {"step_size": step_size, "tolerance": tolerance, "risk": risk}.items():
        POSITIVE.check(name, value)
    DECAY_RATE.check("risk", risk)
    distance, lead, d = _start(init)
    return math.ceil(math.log(max(2 * distance / (risk * tolerance), 1)) / (step_size * _rate(lead, d)))


def _elapsed(name: str, value: Any) -> Array:
    if (array := as_array(name, value)).min() < 0:
        raise ValueError(f"`{name}` must be at least 0, got {array.min():g}.")
    return array


def _rate(lead: float, d: int) -> float:
    return (4 * lead / d + lead**2) / 16


def _start(init: Any) -> tuple[float, float, int]:
    """‖p(0) − e₁‖₁, Δ and d."""
    *others, first = np.sort(as_probabilities("init", init, ("d",))).tolist()
    lead = first - max(others, default=0)
    if not lead:
        raise ValueError("Two inputs share the lead in `init`, and the theory covers only a single leader.")
    return 2 * sum(others), lead, len(others) + 1
