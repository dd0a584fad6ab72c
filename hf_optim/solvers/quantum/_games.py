"""Two-player zero-sum games."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_optim.solvers._inputs import Array, as_array, check_scale, check_size
from hf_optim.solvers._result import Curves, SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.quantum import _saddle, _steps
from hf_optim.solvers.quantum._cones import Weights
from hf_optim.solvers.quantum._device import Device
from hf_optim.solvers.quantum._domains import Simplex, project_simplex

MAX_STRATEGIES = 4000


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
        max_steps: The budget. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        seed: Of the device.
        progress: Show a bar on a long run.

    Examples:
        >>> solve_game([[0, 2], [3, 1]]).x.round(3).tolist()
        [0.5, 0.5]
    """
    matrix = as_array("loss", loss, ("m", "n"))
    check_size("A player's number of strategies", max(matrix.shape), MAX_STRATEGIES, "Use a sparse LP solver.")
    check_scale("loss", matrix)
    run = Run("Solving the game", max_steps, max_seconds, progress)
    best, fields = _saddle.solve(_Game(matrix), run, _saddle.Slopes(device, seed), method, step_size, tolerance)
    return GameResult(x=best.y, opponent=best.x, **fields)


class _Game(_saddle.Saddle):
    """The row player is the minimising side, y."""

    def __init__(self, loss: Array) -> None:
        rows, columns = loss.shape
        super().__init__(np.zeros(columns), -loss, np.zeros(rows), Weights(1.0, exact=True), np.abs(loss).max())
        self._spread = float(np.ptp(loss)) or self.lipschitz

    def project_y(self, y: Array) -> Array:
        return project_simplex(y)

    def geometry(self, method: str) -> _steps.Geometry:
        uniform = np.full(len(self.b), 1 / len(self.b))
        return _steps.euclidean(uniform, Simplex()) if method == "subgradient" else _steps.entropic(uniform)

    def coupling(self) -> float:
        # Moves within a simplex sum to 0, so the means of the rows and columns do not couple the players.
        centred = self.matrix - self.matrix.mean(0)
        return max(_saddle.spectral_norm(centred - centred.mean(1, keepdims=True)), 1e-3 * self._spread)

    def error(self, x: Array, upper: float) -> float:
        return self.figures(x, upper)["gap"] / self._spread

    def figures(self, x: Array, upper: float) -> dict[str, float]:
        return {"value": upper, "gap": max(upper - float(self.slope_y(x).min()), 0.0)}
