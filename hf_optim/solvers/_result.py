"""What every solver's result holds, and its picture."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim._extras import require

Curves = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True, eq=False)
class SolverResult:
    """The base of each solver's result.

    Attributes:
        history: By name, an array whose first axis runs over the recorded steps; "step" holds their numbers.
        steps: How many were taken.
        seconds: On the clock.
        stop_reason: The limit that was reached, such as "max_steps" or "max_seconds"; or "converged".
    """

    history: dict[str, NDArray[Any]] = field(repr=False)
    steps: int
    seconds: float
    stop_reason: str

    def plot(self, *, ax: Any = None) -> Any:
        """Draw how the run went, by step. Of several runs it draws the median and the middle 80%.

        The scale is logarithmic, without the zeros, where nothing is negative and the values span a factor of 100.

        Args:
            ax: Matplotlib's axes. By default, those of a new figure.

        Returns:
            The axes.
        """
        ax, curves, steps = axes(ax), self._curves(), self.history["step"]
        for name, values in curves.items():
            low, median, high = np.quantile(values.reshape(len(steps), -1), [0.1, 0.5, 0.9], axis=1)
            (line,) = ax.plot(steps, median, label=name)
            if values.ndim > 1:
                ax.fill_between(steps, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
        shown = np.concatenate([values[values != 0] for values in curves.values()])
        if shown.size and shown.max() >= 100 * shown.min() > 0:
            ax.set_yscale("log", nonpositive="mask")
        ax.set_xlabel("step")
        if len(curves) > 1:
            ax.legend()
        else:
            ax.set_ylabel(*curves)
        return ax

    def _curves(self) -> Curves:
        return self._recorded("value")

    def _recorded(self, *names: str) -> Curves:
        return {name: self.history[name] for name in names}


def axes(ax: Any) -> Any:
    return require("matplotlib.pyplot", extra="plot", purpose="Plotting").subplots()[1] if ax is None else ax
