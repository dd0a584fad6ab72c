"""The user's function, evaluated at the points that an estimator needs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hf_optim._options import SWITCH
from hf_optim.solvers._inputs import Array, as_array, as_number, check_callable

_BATCH_NUMBERS = 1 << 18


class Oracle:
    """Evaluates f at many points, in batches of bounded memory."""

    def __init__(self, f: Callable[[Array], Any], vectorized: bool) -> None:
        check_callable("f", f, "an array")
        SWITCH.check("vectorized", vectorized)
        self._f, self._vectorized, self.evaluations = f, vectorized, 0
        self._fits_float32 = self._fits_float16 = True

    def __call__(self, points: Array) -> Array:
        self.evaluations += len(points)
        if self._vectorized:
            values = as_array("f(points)", self._f(points), (len(points),))
        else:
            values = np.array([as_number("f", self._f(point)) for point in points])
        if self._fits_float32:
            mantissas = np.frexp(values)[0]
            self._fits_float32 = not (mantissas * 2**24 % 1).any()
            self._fits_float16 &= not (mantissas * 2**11 % 1).any()
        return values

    @property
    def precision(self) -> float:
        """Judged by the digits of the values so far, as `.item()` hides their type. Round numbers prove nothing."""
        is_float32 = self._fits_float32 and not self._fits_float16
        return 2.0**-23 if is_float32 else 2.0**-52

    def along_axes(self, centre: Array, offsets: Array) -> Array:
        """f(centre + offsets[j] · eᵢ) at [i, j]."""

        def points(index: Any) -> Array:
            batch = np.tile(centre, (len(index), 1))
            batch[np.arange(len(index)), index // len(offsets)] += offsets[index % len(offsets)]
            return batch

        return self._batched(points, (len(centre), len(offsets)), len(centre))

    def on_grid(self, centre: Array, offsets: Array) -> Array:
        shape = (len(offsets),) * len(centre)
        return self._batched(lambda i: centre + offsets[np.stack(np.unravel_index(i, shape), 1)], shape, len(centre))

    def _batched(self, points: Callable[[Any], Array], shape: tuple[int, ...], dimension: int) -> Array:
        total, rows = int(np.prod(shape)), max(1, _BATCH_NUMBERS // dimension)
        batches = [self(points(np.arange(start, min(start + rows, total)))) for start in range(0, total, rows)]
        return np.concatenate(batches).reshape(shape)
