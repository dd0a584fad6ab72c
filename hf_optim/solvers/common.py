"""What all solvers share: checks of their inputs, a loop with a budget, and a result.

Torch takes seconds to import, and the solvers that work in NumPy do without it.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from hf_optim.utils.imports import require
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, POSITIVE, SWITCH, Rule, optional

if TYPE_CHECKING:
    from torch import Tensor

Array = NDArray[np.float64]
# Each axis is a size, or a letter. Axes with the same letter must agree.
Shape = Sequence[int | str]

# Products and squares of such numbers stay within float64.
SCALE = Rule(lambda value: POSITIVE.holds(value) and 1e-30 <= value <= 1e30, "a positive number from 1e-30 to 1e30")
SCALE_OR_ZERO = Rule(
    lambda value: NOT_NEGATIVE.holds(value) and (not value or SCALE.holds(value)),
    "a number of at least 0, and unless it is 0 from 1e-30 to 1e30",
)
Curves = dict[str, NDArray[Any]]
# A benchmark may count processor time instead.
clock = time.perf_counter


def to_numpy(value: Any) -> Any:
    """Convert a tensor to a float64 array. Anything else is returned unchanged."""
    return value.detach().cpu().double().numpy() if hasattr(value, "detach") else value


def as_array(name: str, value: Any, shape: Shape | None = None) -> Array:
    """A finite float64 array, from an array, a tensor or lists. It may share the memory of `value`."""
    if hasattr(value, "toarray"):
        raise ValueError(f"`{name}` is a sparse matrix. Pass `{name}.toarray()`.")
    try:
        array = np.asarray(to_numpy(value), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be an array of numbers: {error}") from None
    _check_shape(name, array.shape, shape)
    if not np.isfinite(array).all():
        raise _not_finite(name, np.argwhere(~np.isfinite(array))[0].tolist())
    return array


def as_tensor(name: str, value: Any, shape: Shape | None = None) -> "Tensor":
    """A finite tensor. A floating-point one keeps its dtype, device and graph; anything else becomes float64."""
    import torch

    if not isinstance(value, torch.Tensor):
        # The copy removes negative strides, which torch refuses.
        return torch.from_numpy(as_array(name, value, shape).copy())
    _check_shape(name, tuple(value.shape), shape)
    if not value.isfinite().all():
        raise _not_finite(name, (~value.isfinite()).nonzero()[0].tolist())
    return value if value.is_floating_point() else value.double()


def as_number(name: str, value: Any) -> float:
    """What the callable `name` returned, which must be one finite number."""
    try:
        number = float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"`{name}` must return one number, but returned {value!r:.80}.") from None
    if not math.isfinite(number):
        raise FloatingPointError(f"`{name}` returned {number}. It must be finite wherever the solver may go.")
    return number


def check_callable(name: str, value: Any, takes: str) -> None:
    if isinstance(value, type) or not callable(value):
        raise ValueError(f"`{name}` must be a function of {takes}, or a callable instance, got {value!r:.80}.")


def check_scale(name: str, array: Array) -> None:
    largest = float(np.abs(array).max())
    if not SCALE_OR_ZERO.holds(largest):
        raise ValueError(f"The largest entry of `{name}` is {largest:.3g}. Rescale it to between 1e-30 and 1e30.")


def check_not_huge(name: str, array: Any) -> None:
    """For points and bounds, which do no harm when they are tiny."""
    if (largest := float(abs(array).max())) > 1e30:
        raise ValueError(f"The largest entry of `{name}` is {largest:.3g}. Rescale it to at most 1e30.")


def check_size(what: str, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"{what} is {size:,}, but the limit is {limit:,}. {remedy}")


def _check_shape(name: str, actual: tuple[int, ...], shape: Shape | None) -> None:
    if 0 in actual:
        raise ValueError(f"`{name}` is empty: its shape is {actual}.")
    if shape is None:
        return
    sizes = {axis: size if isinstance(axis, str) else axis for axis, size in zip(shape, actual, strict=False)}
    if len(shape) != len(actual) or tuple(sizes[axis] for axis in shape) != actual:
        raise ValueError(f"`{name}` must have the shape ({', '.join(map(str, shape))}), got {actual}.")


def _not_finite(name: str, index: list[int]) -> ValueError:
    return ValueError(f"`{name}` is not finite{f' at {index}' if index else ''}. Remove or replace that value.")


@dataclass(frozen=True, kw_only=True, eq=False)
class SolverResult:
    """The base of each solver's result.

    Attributes:
        history: By name, an array whose first axis runs over the recorded steps; "step" holds their numbers.
        steps: The number of steps taken.
        seconds: The wall-clock time of the run.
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
    """The given axes, or those of a new figure."""
    return require("matplotlib.pyplot", extra="plot", purpose="Plotting").subplots()[1] if ax is None else ax


def progress_bar(name: str, total: int | None, progress: bool, *, leave: bool = True) -> Any:
    """A bar that appears only after two seconds, so that short runs print nothing."""
    return tqdm(desc=name, total=total, delay=2.0, mininterval=0.5, leave=leave, disable=not progress)


class Run:
    """Iterating gives the steps from 0 until the budget is used or `stop` is called. The first step is always taken.

    Examples:
        >>> run = Run("Halving", max_steps=3)
        >>> for step in run:
        ...     run.record(value=0.5**step)
        >>> run.summary()["history"]["value"].tolist()
        [1.0, 0.5, 0.25]
    """

    def __init__(
        self, name: str, max_steps: int | None, max_seconds: float | None = None, progress: bool = True
    ) -> None:
        optional(COUNT).check("max_steps", max_steps)
        optional(POSITIVE).check("max_seconds", max_seconds)
        SWITCH.check("progress", progress)
        if max_steps is None and max_seconds is None:
            raise ValueError("The run might never end. Set `max_steps` or `max_seconds`.")
        self._name, self._max_steps, self._max_seconds, self._progress = name, max_steps, max_seconds, progress
        self._history: dict[str, list[Any]] = {"step": []}
        self._start, self.stop_reason = clock(), ""
        self.steps = 0

    def __iter__(self) -> Iterator[int]:
        with progress_bar(self._name, self._max_steps, self._progress) as bar:
            for step in count():
                self.steps = step + 1
                yield step
                bar.update()
                if self.steps == self._max_steps:
                    self.stop("max_steps")
                elif self._max_seconds is not None and self.seconds >= self._max_seconds:
                    self.stop("max_seconds")
                if self.stop_reason:
                    return

    @property
    def seconds(self) -> float:
        return clock() - self._start

    def stop(self, reason: str) -> None:
        """End after this step. The first reason given counts."""
        self.stop_reason = self.stop_reason or reason

    def record(self, **values: Any) -> None:
        """Add a row to the history, with the same names each time. Before the loop, its step is 0."""
        for name, value in {"step": self.steps, **values}.items():
            copy = np.array(to_numpy(value))
            self._history.setdefault(name, []).append(copy if copy.ndim else copy.item())

    def summary(self) -> dict[str, Any]:
        """The fields of `SolverResult`."""
        history = {name: np.array(values) for name, values in self._history.items()}
        return {"history": history, "steps": self.steps, "seconds": self.seconds, "stop_reason": self.stop_reason}
