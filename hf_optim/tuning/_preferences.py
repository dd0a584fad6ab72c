"""The utility that best explains a user's choices between outcomes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim._extras import require
from hf_optim._options import one_of
from hf_optim.tuning._choices import Choice
from hf_optim.tuning._utility import Utility

_POWERS = {"linear": [1.0], "quadratic": [2.0], "sqrt": [0.5], "staircase": [], "mixture": [1.0, 2.0, 0.5]}
FORM = one_of(*_POWERS)
# The paper fixes the larger one, at which a consistent user who minds cost only a little is fitted as not minding it.
_TEMPERATURES = (0.001, 0.05)
_EDGES = (0.2, 0.4, 0.6, 0.8)
_NEGLIGIBLE = 1e-6


def fit_utility(choices: Iterable[Choice], *, form: str = "linear", edges: Sequence[float] | None = None) -> Utility:
    """The utility under which the choices are likeliest, if a ≻ b has the probability sigmoid((U(a) − U(b))/τ).

    The temperature τ is fitted too, between 0.001 and 0.05.

    Args:
        choices: From `ask_choices` or `read_choices`.
        form: "linear", "quadratic", "sqrt", "staircase", or "mixture" for a weighted mean of the four.
        edges: The shares of the budget at which a staircase may step down; by default each fifth.
    """
    FORM.check("form", form)
    has_stairs = form in ("staircase", "mixture")
    if edges is not None and not has_stairs:
        raise ValueError(f"`edges` has no effect with `form={form!r}`. Remove it, or use 'staircase' or 'mixture'.")
    table = np.array([list(vars(choice).values()) for choice in choices], dtype=np.float64).reshape(-1, 4)
    parts = [Utility(1.0, power=power) for power in _POWERS[form]]
    parts += [Utility(stairs=[(edge, 1.0)]) for edge in (_EDGES if edges is None else edges) if has_stairs]
    extra_costs = np.array([part.cost(table[:, 0]) - part.cost(table[:, 2]) for part in parts]).T
    if not extra_costs.any():
        raise ValueError("No choice is between outcomes of different cost, so none says what cost is worth. Add some.")
    weights = bradley_terry_weights(table[:, 1] - table[:, 3], extra_costs)
    weighted = {part: float(weight) for part, weight in zip(parts, weights, strict=True) if weight > _NEGLIGIBLE}
    return Utility.mixture({**weighted, Utility(): max(1 - sum(weighted.values()), 0.0)})


def bradley_terry_weights(gains: NDArray[np.float64], extra_costs: NDArray[np.float64]) -> NDArray[np.float64]:
    """The w ≥ 0 with Σw ≤ 1 that maximises the mean of ln sigmoid((gain − extra_cost·w)/τ).

    In x = (1, w)/τ this is a logistic regression, which is convex.
    """
    optimize = require("scipy.optimize", extra="tuning", purpose="Fitting a utility")
    features = np.column_stack([gains, -extra_costs]) / _TEMPERATURES[0]  # so that x lies in [0, 1]
    count = extra_costs.shape[1]

    def loss_and_gradient(x: NDArray[np.float64]) -> tuple[float, Any]:
        losses = np.logaddexp(0, -features @ x)
        # The logarithm keeps the optimiser going where consistent choices make the loss vanish.
        mean = losses.mean() + 1e-300
        return np.log(mean), np.expm1(-losses) @ features / len(losses) / mean

    lowest = _TEMPERATURES[0] / _TEMPERATURES[1]
    x = optimize.minimize(
        loss_and_gradient,
        np.array([lowest, *np.zeros(count)]),
        jac=True,
        method="SLSQP",
        bounds=[(lowest, 1.0), *[(0.0, 1.0)] * count],
        constraints=optimize.LinearConstraint([[1.0, *[-1.0] * count]], lb=0.0),
        options={"maxiter": 1000, "ftol": 1e-12},
    ).x
    return x[1:] / max(x[0], x[1:].sum())
