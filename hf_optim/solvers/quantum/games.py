"""Two-player zero-sum games, and the ranking of models by their equilibrium."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_optim.solvers.common import Array, Curves, Run, SolverResult, as_array, check_scale, check_size, to_numpy
from hf_optim.solvers.quantum import convex, saddle
from hf_optim.solvers.quantum.convex import Simplex, project_simplex
from hf_optim.solvers.quantum.device import Device
from hf_optim.solvers.quantum.saddle import Weights
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import one_of

logger = get_logger(__name__)

MAX_STRATEGIES = 4000
# Two rates that were rounded to whole percents can miss a sum of 1 by this much.
_ROUNDING = 0.0101


@dataclass(frozen=True, kw_only=True, eq=False)
class GameResult(SolverResult):
    """The history holds "value", "gap" and "queries", every 20 steps.

    Attributes:
        x: The row player's mixed strategy.
        opponent: The column player's.
        value: The most that `x` can lose, max(Aᵀx).
        gap: `value` less min(A · opponent). The game's value lies at most this far below `value`.
        queries: Those of the device, or without one the number of exact gradients.
    """

    x: Array
    opponent: Array
    value: float
    gap: float
    queries: int

    def _curves(self) -> Curves:
        return self._recorded("gap")


def solve_game(
    loss: Any,
    *,
    method: str = "mirror_prox",
    device: Device | None = None,
    tolerance: float = 1e-6,
    step_size: float | Callable[[int], float] | None = None,
    max_steps: int | None = 10_000,
    max_seconds: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> GameResult:
    """Find the mixture x of the rows that minimises the worst expected loss, max(Aᵀx).

    Args:
        loss: A, what the row player pays. For a matrix of the row player's gains, pass its negative.
        method: "mirror_prox" moves both players, with restarts, and is by far the most accurate. "mirror_descent" (the
            paper's), "dual_averaging" and "subgradient" minimise max(Aᵀx), as in `minimize`.
        device: Pass each gradient through this device's outcome law. None uses exact gradients.
        tolerance: Stop when the gap is at most this share of max(A) − min(A).
        step_size: As in `minimize`; not for "mirror_prox".
        max_steps: Maximum number of steps. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        seed: Random seed for the device.
        progress: Show a progress bar on a long run.

    Examples:
        >>> solve_game([[0, 2], [3, 1]]).x.round(3).tolist()
        [0.5, 0.5]
    """
    matrix = as_array("loss", loss, ("m", "n"))
    check_size("A player's number of strategies", max(matrix.shape), MAX_STRATEGIES, "Use a sparse LP solver.")
    check_scale("loss", matrix)
    run = Run("Solving the game", max_steps, max_seconds, progress)
    best, fields = saddle.solve(_Game(matrix), run, saddle.Gradients(device, seed), method, step_size, tolerance)
    return GameResult(x=best.y, opponent=best.x, **fields)


class _Game(saddle.Saddle):
    """The row player is the minimising side, y."""

    def __init__(self, loss: Array) -> None:
        rows, columns = loss.shape
        super().__init__(np.zeros(columns), -loss, np.zeros(rows), Weights(1.0, exact=True), np.abs(loss).max())
        self._spread = float(np.ptp(loss)) or self.lipschitz

    def project_y(self, y: Array) -> Array:
        return project_simplex(y)

    def geometry(self, method: str) -> convex.Geometry:
        uniform = np.full(len(self.b), 1 / len(self.b))
        return convex.euclidean(uniform, Simplex()) if method == "subgradient" else convex.entropic(uniform)

    def coupling(self) -> float:
        # Moves within a simplex sum to 0, so the means of the rows and columns do not couple the players.
        centred = self.matrix - self.matrix.mean(0)
        return max(saddle.spectral_norm(centred - centred.mean(1, keepdims=True)), 1e-3 * self._spread)

    def error(self, x: Array, upper: float) -> float:
        return self.metrics(x, upper)["gap"] / self._spread

    def metrics(self, x: Array, upper: float) -> dict[str, float]:
        return {"value": upper, "gap": max(upper - float(self.gradient_y(x).min()), 0.0)}


@dataclass(frozen=True, kw_only=True, eq=False)
class EquilibriumResult(SolverResult):
    """The arrays follow `names`, which keeps the matrix's order. The history is that of `solve_game`.

    Attributes:
        names: The models.
        order: The same from best to worst: by weight, and those without any by `scores`.
        weights: The equilibrium: a mixture of the models that no model beats more than half of the time.
        scores: Each model's win rate against that mixture. It is ½ for those with weight, and at most ½ for the rest.
        mean_win_rates: Each model's plain mean against the others, for comparison.
        gap: By how much the highest score exceeds ½; 0 at an exact equilibrium.
    """

    names: list[str]
    order: list[str]
    weights: Array
    scores: Array
    mean_win_rates: Array
    gap: float

    def _curves(self) -> Curves:
        return self._recorded("gap")


def rank_models(
    win_rates: Any,
    names: Sequence[str] | None = None,
    *,
    unplayed: str = "error",
    tolerance: float = 1e-8,
    max_steps: int | None = 200_000,
    max_seconds: float | None = None,
    progress: bool = True,
) -> EquilibriumResult:
    """Rank models by the equilibrium of the game in which two sides each pick a model and play one match.

    A model that beats every other gets all the weight, and models that beat each other in a cycle share it. Unlike a
    mean win rate, the equilibrium does not move when weak models are added, and copies of a model split its weight.
    Where there are several equilibria, one of them is returned.

    Args:
        win_rates: At `[i, j]`, the share of their matches that model i won against model j. The diagonal is not read.
            NaN is unknown, and becomes 1 less the opposite rate. What a pair's two rates lack of 1 counts as draws,
            which are half a win each. A data frame's rows and columns must be in the same order.
        names: By default a data frame's columns, or else the rows' numbers.
        unplayed: For a pair with no rate either way, "error" or "even", which takes ½.
        tolerance: As in `solve_game`. A run that ends short of it warns.
        max_steps: Maximum number of steps. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        progress: Show a progress bar on a long run.

    Examples:
        >>> rank_models([[0.5, 0.7, 0.4], [0.3, 0.5, 0.8], [0.6, 0.2, 0.5]], "abc").weights.round(3).tolist()
        [0.5, 0.167, 0.333]
    """
    one_of("error", "even").check("unplayed", unplayed)
    rates = _as_rates(win_rates)
    labels = _labels(win_rates, names, len(rates))
    margins = _margins(rates, labels, unplayed)
    game = solve_game(-margins, tolerance=tolerance, max_steps=max_steps, max_seconds=max_seconds, progress=progress)
    weights, scores = game.x, 0.5 + margins @ game.x
    if game.stop_reason != "converged":
        logger.warning("The weights are approximate, with a gap of %.2g. Raise `%s`.", game.gap, game.stop_reason)
    # Rounded, so that the solver's last digits do not order equal models.
    order = np.lexsort((-scores.round(6), -weights.round(5)))
    return EquilibriumResult(
        names=labels,
        order=[labels[index] for index in order],
        weights=weights,
        scores=scores,
        mean_win_rates=0.5 + margins.sum(1) / (len(labels) - 1),
        gap=max(game.value, 0.0),
        history=game.history,
        steps=game.steps,
        seconds=game.seconds,
        stop_reason=game.stop_reason,
    )


def _as_rates(win_rates: Any) -> Array:
    """A square matrix that may hold NaN, with ½ on its diagonal."""
    try:
        rates = np.array(to_numpy(win_rates), float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`win_rates` must be an array of numbers: {error}") from None
    as_array("win_rates", np.where(np.isnan(rates), 0, rates), ("n", "n"))
    if len(rates) < 2:
        raise ValueError("A ranking needs at least two models. Add another.")
    np.fill_diagonal(rates, 0.5)
    return rates


def _labels(win_rates: Any, names: Sequence[str] | None, count: int) -> list[str]:
    if hasattr(win_rates, "columns") and hasattr(win_rates, "index"):
        rows, columns = list(win_rates.index), list(win_rates.columns)
        if rows not in (columns, list(range(count))):
            raise ValueError("The frame's rows and columns differ. Pass `frame.reindex(columns=frame.index)`.")
        names = columns if names is None else names
    labels = [str(name) for name in (range(count) if names is None else names)]
    if not count == len(labels) == len(set(labels)):
        raise ValueError(f"`names` must be {count} different names, one for each row, got {labels!r:.200}.")
    return labels


def _margins(rates: Array, names: list[str], unplayed: str) -> Array:
    """Each win rate less ½, with draws as half a win."""

    def first(mask: Any) -> str:
        i, j = np.argwhere(mask)[0]
        return f"{names[i]!r} against {names[j]!r} ({rates[i, j]:g}, and {rates[j, i]:g} the other way)"

    if (outside := (rates < 0) | (rates > 1)).any():
        raise ValueError(f"A win rate is outside 0 to 1: {first(outside)}. Give shares, not percents or counts.")
    rates = np.where(np.isnan(rates), 1 - rates.T, rates)
    if (unknown := np.isnan(rates)).any() and unplayed == "error":
        i, j = np.argwhere(unknown)[0]
        raise ValueError(
            f"{unknown.sum() // 2} of the pairs never met, such as {names[i]!r} and {names[j]!r}. Check the names, add "
            "results, or set `unplayed` to 'even', which counts such a pair as level."
        )
    rates = np.where(unknown, 0.5, rates)
    if (excess := rates + rates.T > 1 + _ROUNDING).any():
        raise ValueError(
            f"A pair's win rates sum to more than 1: {first(excess)}. If they come from the two orders of "
            "presentation, average them: (W + 1 − Wᵀ) / 2."
        )
    if (short := rates + rates.T < 1 - _ROUNDING).any():
        logger.warning("Some win rates sum to less than 1, such as %s. The rest counts as draws.", first(short))
    return (rates - rates.T) / 2
