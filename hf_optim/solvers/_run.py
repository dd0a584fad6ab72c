"""What all solvers share: a budget, a progress bar, and a result with its history."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from hf_optim._options import COUNT, POSITIVE, SWITCH, optional

_SECONDS_BEFORE_BAR = 2.0
# A benchmark may count processor time instead.
clock = time.perf_counter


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


class Run:
    """Iterating gives the steps from 0 until the budget is used or `stop` is called. The first step is always taken.

    >>> run = Run("Halving", max_steps=3)
    >>> for step in run:
    ...     run.record(value=0.5**step)
    >>> SolverResult(**run.summary()).history["value"].tolist()
    [1.0, 0.5, 0.25]
    """

    def __init__(
        self, name: str, max_steps: int | None, max_seconds: float | None = None, progress: bool = True
    ) -> None:
        optional(COUNT).check("max_steps", max_steps)
        optional(POSITIVE).check("max_seconds", max_seconds)
        SWITCH.check("progress", progress)
        self._name, self._max_steps, self._max_seconds, self._progress = name, max_steps, max_seconds, progress
        self._history: dict[str, list[Any]] = {"step": []}
        self._start, self._stop_reason = clock(), ""
        self.steps = 0

    def __iter__(self) -> Iterator[int]:
        options = {"delay": _SECONDS_BEFORE_BAR, "mininterval": 0.5, "disable": not self._progress}
        with tqdm(desc=self._name, total=self._max_steps, **options) as bar:
            for step in count():
                self.steps = step + 1
                yield step
                bar.update()
                if self.steps == self._max_steps:
                    self.stop("max_steps")
                elif self._max_seconds is not None and self.seconds >= self._max_seconds:
                    self.stop("max_seconds")
                if self._stop_reason:
                    return

    @property
    def seconds(self) -> float:
        return clock() - self._start

    def stop(self, reason: str) -> None:
        """End after this step. The first reason given counts."""
        self._stop_reason = self._stop_reason or reason

    def record(self, **values: Any) -> None:
        """Add a row to the history, with the same names each time. Before the loop, its step is 0."""
        for name, value in {"step": self.steps, **values}.items():
            copy = np.array(value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value)
            self._history.setdefault(name, []).append(copy if copy.ndim else copy.item())

    def summary(self) -> dict[str, Any]:
        """The fields of `SolverResult`."""
        history = {name: np.array(values) for name, values in self._history.items()}
        return {"history": history, "steps": self.steps, "seconds": self.seconds, "stop_reason": self._stop_reason}
