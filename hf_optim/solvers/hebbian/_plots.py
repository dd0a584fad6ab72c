"""The runs' paths on the simplex."""

from typing import Any

import numpy as np

from hf_optim.solvers._result import axes
from hf_optim.solvers.hebbian._learning import HebbianResult
from hf_optim.solvers.hebbian._simplex import loss

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 3**0.5 / 2]])
_PATHS, _GRID = 30, 60


def plot_simplex(result: HebbianResult, *, ax: Any = None) -> Any:
    """Draw the first 30 runs over the contours of the loss, coloured by their winners.

    Args:
        result: Of `learn` or `learn_from_spikes`, with three inputs.
        ax: Matplotlib's axes. By default, those of a new figure.

    Returns:
        The axes.
    """
    if not isinstance(result, HebbianResult):
        raise ValueError(f"`result` must come from `learn` or `learn_from_spikes`, got a {type(result).__name__}.")
    if (d := result.probabilities.shape[1]) != 3:
        raise ValueError(f"The simplex is drawn for 3 inputs, but the result has {d}. Use `result.plot()`.")
    ax = axes(ax)
    grid = np.array([(i, j, _GRID - i - j) for i in range(_GRID + 1) for j in range(_GRID + 1 - i)]) / _GRID
    ax.tricontourf(*(grid @ _CORNERS).T, loss(grid), levels=14, cmap="Greys_r", alpha=0.45)
    for run, winner in enumerate(result.winner[:_PATHS]):
        ax.plot(*(result.history["probabilities"][:, run] @ _CORNERS).T, color=f"C{winner}", linewidth=0.8)
    for index, corner in enumerate(_CORNERS):
        ax.text(*corner, f"input {index}", ha="center", va="bottom" if index == 2 else "top")
    ax.set(aspect="equal", ylim=(-0.06, 0.93))
    ax.set_axis_off()
    return ax
