"""Metrics as scores between 0 and 1, where higher is better."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class ScoreScale:
    """A sigmoid that is nearly straight between the soft bounds, stretched to reach 0 and 1 at the hard ones.

        g(v) = sigmoid(2·(v − soft₀)/(soft₁ − soft₀) − 1),  y = (g(v) − g(hard₀))/(g(hard₁) − g(hard₀))

    The score is y, or 1 − y for a loss. A value that is not finite scores 0.

    Args:
        soft: The range in which the metric is expected. For a loss, 0 and the loss before training.
        hard: The range that it cannot leave.
        greater_is_better: False for a loss.
    """

    soft: tuple[float, float]
    hard: tuple[float, float] = (-math.inf, math.inf)
    _: KW_ONLY
    greater_is_better: bool = True

    def __post_init__(self) -> None:
        for name in ("soft", "hard"):
            bounds = getattr(self, name)
            is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
            if not (is_pair and all(isinstance(bound, Real) for bound in bounds) and bounds[0] < bounds[1]):
                raise ValueError(f"The `{name}` bounds must be two numbers, the lower one first; got {bounds!r}.")
            object.__setattr__(self, name, (float(bounds[0]), float(bounds[1])))
        if not all(map(math.isfinite, self.soft)) or self.soft[0] < self.hard[0] or self.soft[1] > self.hard[1]:
            raise ValueError(f"The soft bounds {self.soft} must be finite and lie within the hard ones, {self.hard}.")

    def __call__(self, values: ArrayLike) -> NDArray[np.float64]:
        """The score of each of the metric's `values`."""
        values = np.asarray(values, dtype=np.float64)
        low, high = self._squashed(np.array(self.hard))
        rising = np.clip((self._squashed(values) - low) / (high - low), 0.0, 1.0)
        return np.where(np.isfinite(values), rising if self.greater_is_better else 1 - rising, 0.0)

    def _squashed(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        # tanh is the sigmoid up to a stretch that cancels, and it cannot overflow.
        return np.tanh((values - self.soft[0]) / (self.soft[1] - self.soft[0]) - 0.5)
