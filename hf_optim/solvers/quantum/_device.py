"""The simulated device: its settings, and how its shots become one estimate."""

from dataclasses import dataclass

import numpy as np

from hf_optim._logging import get_logger
from hf_optim._options import COUNT, SWITCH, WHOLE
from hf_optim.solvers._inputs import SCALE, SCALE_OR_ZERO, Array, check_size
from hf_optim.solvers.quantum import _law

logger = get_logger(__name__)

MAX_BITS = 32
MAX_SHOTS = 10_000
# In radians. It bounds the total variation between the outcome laws with and without the error.
PHASE_TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class Device:
    """The settings of a simulated quantum gradient estimator.

    Attributes:
        bits: Qubits for each coordinate. With N = 2 ** bits and the Lipschitz bound G, outcomes lie 3G / N apart.
        shots: Measurements, of which the median is taken in each coordinate.
        box: The side of the cube on which f is queried in superposition.
        radius: The cube's centre is drawn within this distance of the point in each coordinate, which makes a kink in
            the cube unlikely if `box` is much smaller. Use 0 for a smooth function.
        noise: The oracle's precision θ. Each value in each query gets an independent error, uniform in [−θ, θ].
        central: Use (f(z + box·u) − f(z − box·u)) / 2, which cancels the curvature, at twice the queries.
        random_shift: Shift the outcomes' grid at random in each shot, which removes the bias of rounding.
    """

    bits: int = 8
    shots: int = 9
    box: float = 1e-7
    radius: float = 1e-4
    noise: float = 0.0
    central: bool = False
    random_shift: bool = True

    def __post_init__(self) -> None:
        rules = {"bits": COUNT, "shots": COUNT, "box": SCALE, "radius": SCALE_OR_ZERO, "noise": SCALE_OR_ZERO}
        for name, rule in {**rules, "central": SWITCH, "random_shift": SWITCH}.items():
            rule.check(name, getattr(self, name))
        check_size("`bits`", self.bits, MAX_BITS, "Finer outcomes are lost in float64's rounding.")
        check_size("`shots`", self.shots, MAX_SHOTS, "The median's failure rate falls exponentially: use fewer.")


class Readout:
    """Runs shots on a device, and counts their queries: one to compute f and one to undo that."""

    def __init__(self, device: Device, seed: int) -> None:
        if not isinstance(device, Device):
            raise ValueError(f"`device` must be a `quantum.Device`, got {device!r}. The simulation runs on the CPU.")
        WHOLE.check("seed", seed)
        self.device, self.size, self.rng = device, 2**device.bits, np.random.default_rng(seed)
        self.queries = 0
        self._values_per_phase = 2 if device.central else 1
        self._warned: set[str] = set()

    def centre(self, x: Array) -> Array:
        return x + self.rng.uniform(-self.device.radius, self.device.radius, x.shape)

    def turns(self, lipschitz: float) -> float:
        """Of phase, for each unit of f."""
        return self.size / (3 * lipschitz * self.device.box)

    def from_state(self, values: Array, lipschitz: float) -> Array:
        """An estimate from f on the whole grid."""
        shifts, noise = self._shifts(values.ndim), self.device.noise
        outcomes = []
        for shift in shifts:
            errors = self.rng.uniform(-noise, noise, (self._values_per_phase, *values.shape)).mean(0) if noise else 0
            outcomes.append(_law.sample_state((values + errors) * self.turns(lipschitz), shift, self.rng))
        return self._median(np.array(outcomes), shifts, lipschitz)

    def from_axes(self, values: Array, lipschitz: float) -> Array:
        """An estimate from f along each axis, a row for each."""
        shifts = self._shifts(len(values))
        outcomes = np.array([_law.sample_product(values * self.turns(lipschitz), shift, self.rng) for shift in shifts])
        return self._median(self._dephased(outcomes, lipschitz), shifts, lipschitz)

    def from_slope(self, slope: Array, lipschitz: float) -> Array:
        """An estimate for an affine f."""
        shifts = self._shifts(len(slope))
        outcomes = _law.sample_affine(slope / (3 * lipschitz) - shifts, self.device.bits, self.rng)
        return self._median(self._dephased(outcomes, lipschitz), shifts, lipschitz)

    def check_phase(self, error: float, lipschitz: float, cause: str, remedy: str) -> None:
        """Warn, once for each cause, if an error of this size in f changes the outcomes."""
        if (phase := 2 * np.pi * self.turns(lipschitz) * error) > PHASE_TOLERANCE and cause not in self._warned:
            self._warned.add(cause)
            logger.warning(
                "%s moves the phase by %.2g radians; the limit is %g. %s", cause, phase, PHASE_TOLERANCE, remedy
            )

    def _shifts(self, dimension: int) -> Array:
        return self.rng.random((self.device.shots, dimension)) * (self.device.random_shift / self.size)

    def _dephased(self, outcomes: Array, lipschitz: float) -> Array:
        """Independent phase errors φ keep a shot's law with probability |E exp(iφ)|², and else make it uniform."""
        if not self.device.noise:
            return outcomes
        count = self._values_per_phase
        coherence = np.sinc(2 * self.turns(lipschitz) * self.device.noise / count) ** (2 * count)
        lost = self.rng.random((len(outcomes), 1)) >= coherence
        return np.where(lost, self.rng.integers(self.size, size=outcomes.shape), outcomes)

    def _median(self, outcomes: Array, shifts: Array, lipschitz: float) -> Array:
        self.check_phase(self.device.noise, lipschitz, "The oracle's `noise`", "Use a larger `box` or fewer `bits`.")
        self.queries += 2 * self._values_per_phase * self.device.shots
        return 3 * lipschitz * np.median(_law.wrap(outcomes / self.size + shifts), axis=0)
