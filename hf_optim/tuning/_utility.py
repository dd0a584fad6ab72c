"""What a score is worth once the compute that it took is paid for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_optim._options import NOT_NEGATIVE, POSITIVE


@dataclass(frozen=True)
class Utility:
    """U(s, y) = y − cost(s), for a score y in [0, 1] reached with the share s of the budget, and −∞ past the budget.

        cost(s) = penalty · s^power + Σ of the drops of the stairs with edge < s

    Args:
        penalty: The score that the whole budget is worth. 0 means that compute is free.
        power: 1 is linear, 2 forgives early spending, 0.5 resents it.
        stairs: `(edge, drop)` pairs. Spending more than the share `edge` costs `drop` more.
        terms: Further `(penalty, power)` pairs, added to the first. `Utility.mixture` fills them.

    Examples:
        >>> float(Utility(penalty=0.5)(0.2, 0.5))
        0.4
    """

    penalty: float = 0.0
    _: KW_ONLY
    power: float = 1.0
    stairs: Sequence[tuple[float, float]] = ()
    terms: Sequence[tuple[float, float]] = ()

    def __post_init__(self) -> None:
        for name, pair in (("stairs", "(edge, drop)"), ("terms", "(penalty, power)")):
            object.__setattr__(self, name, _pairs(name, getattr(self, name), pair))
        for penalty, power in ((self.penalty, self.power), *self.terms):
            NOT_NEGATIVE.check("penalty", penalty)
            POSITIVE.check("power", power)
        if any(not 0 <= edge < 1 for edge, _ in self.stairs):
            raise ValueError(f"The edges of `stairs` are shares of the budget, from 0 to below 1; got {self.stairs}.")
        if (total := float(self.cost(1.0))) > 1 + 1e-9:
            raise ValueError(
                f"The whole budget would cost {total:g}, but scores lie between 0 and 1. Lower `penalty` or the drops."
            )

    @classmethod
    def mixture(cls, parts: Mapping["Utility", float]) -> "Utility":
        """The weighted mean of utilities. `parts` maps each to its weight, and the weights add up to 1."""
        for weight in parts.values():
            NOT_NEGATIVE.check("weight", weight)
        if not math.isclose(sum(parts.values()), 1.0, abs_tol=1e-6):
            raise ValueError(f"The weights of a mixture must add up to 1, got {list(parts.values())}.")
        stairs = [(edge, weight * drop) for part, weight in parts.items() for edge, drop in part.stairs]
        terms = [(weight * penalty, power) for part, weight in parts.items() for penalty, power in part._powers]
        (penalty, power), *others = terms or [(0, 1)]
        return cls(penalty, power=power, stairs=stairs, terms=others)

    def cost(self, spent: ArrayLike) -> NDArray[np.float64]:
        """The score that spending the share `spent` of the budget takes away."""
        spent = np.asarray(spent, dtype=np.float64)
        cost = np.zeros_like(spent)
        for penalty, power in self._powers:
            cost = cost + penalty * spent**power
        for edge, drop in self.stairs:
            cost = cost + drop * (spent > edge)
        return np.where(spent > 1, np.inf, cost)

    def __call__(self, spent: ArrayLike, score: ArrayLike) -> NDArray[np.float64]:
        """What `score` is worth after the share `spent` of the budget."""
        return np.asarray(score, dtype=np.float64) - self.cost(spent)

    def __str__(self) -> str:
        parts = [f"{penalty:.3g}·s" + (f"^{power:g}" if power != 1 else "") for penalty, power in self._powers]
        return " − ".join(["score", *parts, *(f"{drop:.3g}·[s > {edge:g}]" for edge, drop in self.stairs)])

    @property
    def _powers(self) -> list[tuple[float, float]]:
        return [(penalty, power) for penalty, power in ((self.penalty, self.power), *self.terms) if penalty]


def _pairs(name: str, given: Any, pair: str) -> tuple[tuple[float, float], ...]:
    try:
        pairs = tuple((first, second) for first, second in given)
    except (TypeError, ValueError):
        raise ValueError(f"`{name}` must be a list of {pair} pairs, got {given!r}.") from None
    for number in (number for numbers in pairs for number in numbers):
        NOT_NEGATIVE.check(name, number)
    return tuple((float(first), float(second)) for first, second in pairs)
