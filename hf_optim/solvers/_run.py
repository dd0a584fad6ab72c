"""A solver's loop: its budget, its progress bar and its history."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from hf_optim._options import COUNT, POSITIVE, SWITCH, optional
from hf_optim.solvers._inputs import off_torch

# A benchmark may count processor time instead.
clock = time.perf_counter


def progress_bar(name: str, total: int | None, progress: bool, *, leave: bool = True) -> Any:
    """It appears only once the work has taken two seconds."""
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
        self._start, self._stop_reason = clock(), ""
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
            copy = np.array(off_torch(value))
            self._history.setdefault(name, []).append(copy if copy.ndim else copy.item())

    def summary(self) -> dict[str, Any]:
        """The fields of `SolverResult`."""
        history = {name: np.array(values) for name, values in self._history.items()}
        return {"history": history, "steps": self.steps, "seconds": self.seconds, "stop_reason": self._stop_reason}
