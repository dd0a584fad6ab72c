"""Gradient sources that see only values of f, and count what they ask."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hf_optim.solvers.common import SCALE, SCALE_OR_ZERO, Array, as_array, as_number, check_callable, check_size
from hf_optim.solvers.quantum.device import Device, Readout, grid, probabilities
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import SWITCH, WHOLE, one_of

logger = get_logger(__name__)

_BATCH_NUMBERS = 1 << 18
_MAX_QUBITS = 22
_AUTO_QUBITS = 12
_DEFAULT_DEVICE = Device()


class _Oracle:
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
        """The machine epsilon of f, guessed from the digits of its values, since `.item()` hides their dtype."""
        # Values that also fit float16 are round numbers, which say nothing about the dtype.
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


class QuantumGradient:
    """Jordan's estimator of a gradient or subgradient of `f`, simulated. Call it with a point to get an estimate.

    A shot gives the point u of a grid on [−½, ½]ᵈ the phase 2πN · f(z + box·u) / (3G·box), and measures after an
    inverse Fourier transform. For an affine f, each coordinate is within 3G / N with probability 8 / π² or more.

    The device's noise must keep 2πN · noise / (3G · box) under 0.1, or there is a warning. So a noisy f, or one in
    float32, needs a larger box. To study a fixed error, put it in f and use the state vector. "separable" takes dN up
    to 2²², "affine" up to 32 bits, and a device up to 10,000 shots.

    Args:
        f: From a float64 array of d numbers to a number. It is also called just outside the feasible set.
        lipschitz: G, a bound on the size of each partial derivative. One of 1.5G would wrap round, and is refused.
        device: The settings.
        simulator: "state_vector" is exact for any f, at Nᵈ evaluations and up to 22 qubits. "separable" is exact for a
            sum of one-variable terms, at dN. "affine" is exact where f is affine on the cube, or quadratic with
            `central`, at 2d. Those two test their assumption at one corner, and warn if it fails. "auto" is the state
            vector up to 12 qubits, and "affine" beyond.
        gradient: The exact gradient, for "affine" to use. That emulates the device's output, and is not zeroth-order.
        vectorized: `f` takes a batch of points, as rows, and returns a value for each.
        seed: Random seed for the centres, the noise and the measurements.

    Examples:
        >>> estimate = QuantumGradient(lambda x: 0.3 * x[0] + abs(x[1]), lipschitz=1, device=Device(bits=6))
        >>> estimate([1.0, -2.0]).round(1).tolist(), estimate.queries
        ([0.3, -1.0], 18)
    """

    def __init__(
        self,
        f: Callable[[Array], Any],
        *,
        lipschitz: float,
        device: Device = _DEFAULT_DEVICE,
        simulator: str = "auto",
        gradient: Callable[[Array], Any] | None = None,
        vectorized: bool = False,
        seed: int = 0,
    ) -> None:
        SCALE.check("lipschitz", lipschitz)
        one_of("auto", "state_vector", "separable", "affine").check("simulator", simulator)
        if gradient is not None and not (callable(gradient) and simulator in ("auto", "affine")):
            raise ValueError(
                "`gradient` must be a function, and only simulator='affine' uses it. Remove it, or set that simulator."
            )
        self._oracle, self._readout = _Oracle(f, vectorized), Readout(device, seed)
        self._device, self._lipschitz, self._gradient = device, float(lipschitz), gradient
        self._simulator = simulator if gradient is None else "affine"

    @property
    def queries(self) -> int:
        """The oracle calls that a quantum computer would have made so far."""
        return self._readout.queries

    @property
    def evaluations(self) -> int:
        """The values of f that the simulation has really computed."""
        return self._oracle.evaluations

    def __call__(self, x: Any) -> Array:
        """An estimate of the gradient at `x`, (d,)."""
        centre = self._readout.centre(as_array("x", x, ("d",)))
        simulator = self._simulator
        if simulator == "auto":
            simulator = "state_vector" if len(centre) * self._device.bits <= _AUTO_QUBITS else "affine"
        if simulator == "state_vector":
            return self._readout.from_state(self._on_grid(centre), self._lipschitz)
        return self._separable(centre) if simulator == "separable" else self._affine(centre)

    def distribution(self, x: Any) -> tuple[Array, Array]:
        """The distribution of one shot centred on `x`, from the state vector, without the noise and the random shift.

        Returns:
            The N values that a coordinate can take, in ascending order.
            Their joint probabilities, with an axis for each coordinate.
        """
        phases = self._on_grid(as_array("x", x, ("d",))) * self._readout.turns_per_unit(self._lipschitz)
        values = 3 * self._lipschitz * np.fft.fftshift(np.fft.fftfreq(self._readout.size))
        return values, np.fft.fftshift(probabilities(phases))

    def _on_grid(self, centre: Array) -> Array:
        remedy = "Use fewer `bits`, or simulator='affine' or 'separable'."
        check_size("The state vector's number of qubits", len(centre) * self._device.bits, _MAX_QUBITS, remedy)
        offsets, base = self._device.box * grid(self._readout.size), self._base(centre)
        values = self._oracle.on_grid(centre, offsets) - base
        self._check_rounding(centre, base)
        differences = [(values.take(-1, axis) - values.take(0, axis)).mean() for axis in range(len(centre))]
        self._check_range(np.array(differences) / np.ptp(offsets))
        return (values - np.flip(values)) / 2 if self._device.central else values

    def _separable(self, centre: Array) -> Array:
        remedy = "Use fewer `bits`, or simulator='affine'."
        check_size("The number of points on the axes", len(centre) * self._readout.size, 2**_MAX_QUBITS, remedy)
        offsets, base = self._device.box * grid(self._readout.size), self._base(centre)
        values = self._oracle.along_axes(centre, offsets) - base
        self._check_rounding(centre, base)
        self._check_range((values[:, -1] - values[:, 0]) / np.ptp(offsets))
        if self._device.central:
            values = (values - values[:, ::-1]) / 2
        self._check_model("separable", centre, base, values[:, [0, -1]], offsets[-1])
        return self._readout.from_axes(values, self._lipschitz)

    def _affine(self, centre: Array) -> Array:
        half_side, base = self._device.box / 2, self._base(centre)
        if self._gradient is None:
            grad = np.diff(self._oracle.along_axes(centre, np.array([-half_side, half_side])))[:, 0] / (2 * half_side)
        else:
            grad = as_array("gradient(x)", self._gradient(centre.copy()), centre.shape)
        self._check_range(grad)
        self._check_model("affine", centre, base, np.outer(grad, [-half_side, half_side]), half_side)
        self._check_rounding(centre, base)
        return self._readout.from_gradient(grad, self._lipschitz)

    def _base(self, centre: Array) -> float:
        """f at the centre, which is subtracted before any phase is formed."""
        return self._oracle(centre[None].copy()).item()

    def _check_rounding(self, centre: Array, base: float) -> None:
        rounding = self._oracle.precision * (abs(base) + self._lipschitz * np.abs(centre).max())
        remedy = "Use a larger `box` or fewer `bits`, and compute f in float64."
        self._readout.check_phase(rounding, self._lipschitz, "Rounding in f", remedy)

    def _check_range(self, grad: Array) -> None:
        # A shot's shift and its likely error add two outcomes' width at most, which coarse registers cannot spare.
        axis, limit = np.abs(grad).argmax(), max(1.5 - 6 / self._readout.size, 1.01) * self._lipschitz
        if abs(grad[axis]) > limit:
            raise ValueError(
                f"f has the slope {grad[axis]:.4g} along axis {axis}, which would wrap round with `lipschitz` "
                f"{self._lipschitz:g}. Raise `lipschitz`; if f itself is noisy or in float32, enlarge `box`."
            )

    def _check_model(self, name: str, centre: Array, base: float, ends: Array, half_side: float) -> None:
        """Compare f at a random corner with the sum of the model's values `ends[axis]` at the ends of each axis."""
        sides = self._readout.rng.integers(2, size=len(centre))
        corner = (2 * sides - 1) * half_side
        if self._device.central:
            actual = np.diff(self._oracle(centre + np.array([-corner, corner]))).item() / 2
        else:
            actual = self._oracle(centre + corner[None]).item() - base
        self._readout.check_phase(
            abs(actual - ends[np.arange(len(centre)), sides].sum()),
            self._lipschitz,
            f"The part of f that is not {name} on the cube, which this simulator neglects,",
            "For curvature use a smaller `box` or `central`, for kinks a larger `radius`, and compute f in float64.",
        )


class FiniteDifferences:
    """The classical estimator, with the same counters: (f(x + h·eᵢ) − f(x)) / h for each axis, at d + 1 queries.

    Args:
        f: From a float64 array of d numbers to a number.
        spacing: h. For a curvature L, 2√(noise / L) is best. One that is lost in rounding gets a warning.
        noise: Each value gets an independent error, uniform in [−noise, noise].
        central: Use (f(x + h·eᵢ) − f(x − h·eᵢ)) / 2h, at 2d queries.
        vectorized: `f` takes a batch of points, as rows, and returns a value for each.
        seed: Random seed for the noise.
    """

    def __init__(
        self,
        f: Callable[[Array], Any],
        *,
        spacing: float = 1e-7,
        noise: float = 0.0,
        central: bool = False,
        vectorized: bool = False,
        seed: int = 0,
    ) -> None:
        SCALE.check("spacing", spacing)
        SCALE_OR_ZERO.check("noise", noise)
        SWITCH.check("central", central)
        WHOLE.check("seed", seed)
        self._oracle, self._rng = _Oracle(f, vectorized), np.random.default_rng(seed)
        self._spacing, self._noise, self._central = float(spacing), float(noise), central
        self._has_warned = False

    @property
    def queries(self) -> int:
        """The values of f asked for so far."""
        return self._oracle.evaluations

    @property
    def evaluations(self) -> int:
        """The same as `queries`, since nothing is simulated."""
        return self._oracle.evaluations

    def __call__(self, x: Any) -> Array:
        """An estimate of the gradient at `x`, (d,)."""
        point, offset = as_array("x", x, ("d",)), np.array([self._spacing])
        ahead = self._noisy(self._oracle.along_axes(point, offset)[:, 0])
        self._check_rounding(point)
        if self._central:
            return (ahead - self._noisy(self._oracle.along_axes(point, -offset)[:, 0])) / (2 * self._spacing)
        return (ahead - self._noisy(self._oracle(point[None].copy()))) / self._spacing

    def _check_rounding(self, point: Array) -> None:
        precision, size = self._oracle.precision, 1 + np.abs(point).max()
        if self._spacing < 10 * precision * size and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A `spacing` of %.2g is lost in rounding, as f is in float32 or x is large. Try %.1g.",
                self._spacing,
                precision**0.5 * size,
            )

    def _noisy(self, values: Array) -> Array:
        return values + self._rng.uniform(-self._noise, self._noise, values.shape)
