"""What a score is worth once its compute is paid for, and how to learn that from a user's choices."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, astuple, dataclass, fields
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_optim.utils.files import write_text
from hf_optim.utils.imports import require
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, POSITIVE, SHARE, WHOLE, one_of

_OCTAVES = 7
Outcome = tuple[float, float]
_POWERS = {"linear": [1.0], "quadratic": [2.0], "sqrt": [0.5], "staircase": [], "mixture": [1.0, 2.0, 0.5]}
FORM = one_of(*_POWERS)
_TEMPERATURES = (0.001, 0.05)
_EDGES = (0.2, 0.4, 0.6, 0.8)
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Utility:
    """U(s, y) = y − cost(s), for a score y in [0, 1] reached with the share s of the budget, and −∞ past the budget.

        cost(s) = penalty · s^power + Σ of the drops of the stairs with edge < s

    Args:
        penalty: The score that the whole budget is worth. 0 means that compute is free.
        power: 1 is linear, 2 makes early spending cheap, and 0.5 makes it costly.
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
        total = float(self.cost(1.0))
        if total > 1 + 1e-9:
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
    for number in chain.from_iterable(pairs):
        NOT_NEGATIVE.check(name, number)
    return tuple((float(first), float(second)) for first, second in pairs)


# A user's choices.


@dataclass(frozen=True)
class Choice:
    """An outcome that a user preferred, and the one that they rejected. All four numbers lie between 0 and 1.

    Attributes:
        preferred_spent: The share of the budget that the preferred outcome took.
        preferred_score: Its score, on the scale of `ScoreScale`.
        rejected_spent: The share that the other took.
        rejected_score: Its score.
    """

    preferred_spent: float
    preferred_score: float
    rejected_spent: float
    rejected_score: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not SHARE.holds(value):
                raise ValueError(f"`{name}` must be a number from 0 to 1, got {value!r}. Write 40% as 0.4.")


_COLUMNS = [field.name for field in fields(Choice)]


def ask_choices(count: int = 20, *, path: str | os.PathLike[str] | None = None, seed: int = 0) -> list[Choice]:
    """Ask in the terminal which of two outcomes is better, where the higher score also costs more.

    Args:
        count: The number of questions.
        path: A CSV file in which each answer is saved. Questions that it already answers are not asked again.
        seed: Random seed for the questions.

    Returns:
        The answers, for `fit_utility`.
    """
    COUNT.check("count", count)
    WHOLE.check("seed", seed)
    if path is not None and Path(path).suffix != ".csv":
        raise ValueError(f"The answers are saved as CSV, so `path` must end in .csv; got {path}.")
    choices = read_choices(path) if path is not None and Path(path).exists() else []
    for number, (cheap, costly) in list(enumerate(questions(count, seed), start=1))[len(choices) :]:
        print(f"\nQuestion {number} of {count}. Scores run from 0 to 100.")
        for label, (spent, score) in enumerate((cheap, costly), start=1):
            print(f"  {label}: a score of {100 * score:.1f} for {spent:.0%} of the budget")
        choices.append(Choice(*cheap, *costly) if _answer() == "1" else Choice(*costly, *cheap))
        if path is not None:
            rows = [_COLUMNS, *map(astuple, choices)]
            write_text(Path(path), "".join(",".join(map(str, row)) + "\n" for row in rows))
    return choices


def read_choices(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[Choice]:
    """The choices in the table at `path`, with the columns of `Choice`; `encoding` is as in `load_feedback`."""
    from hf_optim.data.load import load_rows

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}. Give a table with the columns {_COLUMNS}.")
    choices = []
    for number, row in enumerate(load_rows(os.fspath(path), encoding=encoding), start=1):
        row = {name.strip().lower().replace(" ", "_"): value for name, value in row.items()}
        if missing := [name for name in _COLUMNS if name not in row]:
            raise ValueError(f"{path} lacks the columns {missing}. It has {list(row)}.")
        try:
            choices.append(Choice(*(_number(row[name]) for name in _COLUMNS)))
        except ValueError as error:
            raise ValueError(f"{path}, row {number} below the header: {error}") from None
    return choices


def questions(count: int, seed: int) -> list[tuple[Outcome, Outcome]]:
    """Pairs of a cheap and a costly outcome. Their exchange rates are log-spaced, to resolve small penalties."""
    rng = np.random.default_rng(seed)
    pairs = []
    for rate in rng.permutation(np.logspace(-_OCTAVES, 0, count, base=2)):
        extra = rng.integers(25, 91) / 100
        spent = rng.integers(1, round(100 * (1 - extra)) + 1) / 100
        gain = max(round(float(rate * extra), 3), 0.001)
        score = rng.uniform(0.5, 1.0) * (1 - gain)
        cheap = round(float(spent), 2), round(score, 3)
        pairs.append((cheap, (round(float(spent + extra), 2), round(cheap[1] + gain, 3))))
    return pairs


def _answer() -> str:
    try:
        while (answer := input("Which would you rather have, 1 or 2? ").strip()) not in ("1", "2"):
            print("Type 1 or 2.")
    except EOFError:
        raise ValueError("The input ended before all questions were answered. Use a terminal, or a file.") from None
    return answer


def _number(value: Any) -> Any:
    """Spreadsheets write 0.4 also as 0,4 and 40%."""
    if not isinstance(value, str):
        return value
    text = value.strip().replace(",", ".")
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return value


# Fitting a utility.


def fit_utility(choices: Iterable[Choice], *, form: str = "linear", edges: Sequence[float] | None = None) -> Utility:
    """The utility under which the choices are likeliest, if a ≻ b has the probability sigmoid((U(a) − U(b))/τ).

    The temperature τ is fitted too, between 0.001 and 0.05. The paper fixes it at 0.05, at which a user who minds cost
    only a little is fitted as not minding it. For the same reason `ask_choices` spaces its exchange rates by their
    logarithm, where the paper draws outcomes uniformly.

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
        raise ValueError(
            "In every choice both outcomes cost the same, so the price of cost cannot be fitted. Add choices between "
            "outcomes of different cost."
        )
    weights = _bradley_terry_weights(table[:, 1] - table[:, 3], extra_costs)
    weighted = {part: float(weight) for part, weight in zip(parts, weights, strict=True) if weight > _NEGLIGIBLE}
    return Utility.mixture({**weighted, Utility(): max(1 - sum(weighted.values()), 0.0)})


def _bradley_terry_weights(gains: NDArray[np.float64], extra_costs: NDArray[np.float64]) -> NDArray[np.float64]:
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
