"""The simulated device: the outcomes of Jordan's gradient circuit, and what a real one would need."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hf_optim.solvers.common import SCALE, SCALE_OR_ZERO, Array, check_size
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, POSITIVE, SWITCH, WHOLE, optional

logger = get_logger(__name__)
_MAX_BITS = 32
_MAX_SHOTS = 10_000
# In radians. It bounds the total variation between the outcome laws with and without the error.
_PHASE_TOLERANCE = 0.1
_WITHIN_ONE_OUTCOME = 8 / math.pi**2

# The outcomes of Jordan's gradient circuit. Phases are in turns, and a frequency is in turns per grid point.


def grid(size: int) -> Array:
    """The centres of `size` equal cells of [−½, ½]."""
    return (np.arange(size) + 0.5) / size - 0.5


def _wrap(frequencies: Array) -> Array:
    """Into [−½, ½)."""
    return (frequencies + 0.5) % 1 - 0.5


def probabilities(phases: Array) -> Array:
    """The outcome probabilities of the uniform state with these phases, after an inverse QFT on each axis."""
    return np.abs(np.fft.fftn(np.exp(2j * np.pi * phases), norm="forward")) ** 2


def _sample_state(phases: Array, shift: Array, rng: np.random.Generator) -> Array:
    """One shot's outcome on each axis, with the frequency `shift[axis]` taken out of the phases first."""
    ramps = sum(np.ix_(*np.outer(shift, np.arange(len(phases)))))
    outcome = _draw(probabilities(phases - ramps).ravel(), rng)
    return np.array(np.unravel_index(outcome, phases.shape), dtype=float)


def _sample_product(phases: Array, shift: Array, rng: np.random.Generator) -> Array:
    """The same where the phase is a sum over the axes, whose terms are the rows of `phases`."""
    amplitudes = np.exp(2j * np.pi * (phases - np.outer(shift, np.arange(phases.shape[1]))))
    return _draw(np.abs(np.fft.fft(amplitudes, norm="forward")) ** 2, rng)


def sample_affine(frequencies: Array, bits: int, rng: np.random.Generator) -> Array:
    """An outcome k for each frequency, with probability sin²(πNδ) / (N sin(πδ))², where δ = frequency − k / N.

    That is the product of cos²(π 2ᵐ δ) over m < bits, in which each factor brings in one more bit of k, from the
    lowest. So the bits are drawn one by one, and the N = 2 ** bits probabilities are never listed.
    """
    outcomes, scaled = np.zeros_like(frequencies), frequencies * 2**bits
    for bit in range(bits):
        probability_of_zero = np.cos((scaled - outcomes) * (np.pi / 2 ** (bit + 1))) ** 2
        outcomes += 2**bit * (rng.random(frequencies.shape) >= probability_of_zero)
    return outcomes


def _draw(probs: Array, rng: np.random.Generator) -> Any:
    """Sample an index along the last axis."""
    cumulative = probs.cumsum(-1)
    return (cumulative < rng.random((*probs.shape[:-1], 1)) * cumulative[..., -1:]).sum(-1)


# The simulated device.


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
        check_size("`bits`", self.bits, _MAX_BITS, "Finer outcomes are lost in float64's rounding.")
        check_size("`shots`", self.shots, _MAX_SHOTS, "The median's failure rate falls exponentially: use fewer.")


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

    def turns_per_unit(self, lipschitz: float) -> float:
        """The phase, in turns, that one unit of f adds."""
        return self.size / (3 * lipschitz * self.device.box)

    def from_state(self, values: Array, lipschitz: float) -> Array:
        """An estimate from f on the whole grid."""
        shifts, noise = self._shifts(values.ndim), self.device.noise
        outcomes = []
        for shift in shifts:
            errors = self.rng.uniform(-noise, noise, (self._values_per_phase, *values.shape)).mean(0) if noise else 0
            outcomes.append(_sample_state((values + errors) * self.turns_per_unit(lipschitz), shift, self.rng))
        return self._median(np.array(outcomes), shifts, lipschitz)

    def from_axes(self, values: Array, lipschitz: float) -> Array:
        """An estimate from f along each axis, a row for each."""
        shifts = self._shifts(len(values))
        outcomes = np.array(
            [_sample_product(values * self.turns_per_unit(lipschitz), shift, self.rng) for shift in shifts]
        )
        return self._median(self._dephased(outcomes, lipschitz), shifts, lipschitz)

    def from_gradient(self, gradient: Array, lipschitz: float) -> Array:
        """An estimate for an affine f."""
        shifts = self._shifts(len(gradient))
        outcomes = sample_affine(gradient / (3 * lipschitz) - shifts, self.device.bits, self.rng)
        return self._median(self._dephased(outcomes, lipschitz), shifts, lipschitz)

    def check_phase(self, error: float, lipschitz: float, cause: str, remedy: str) -> None:
        """Warn, once for each cause, if an error of this size in f changes the outcomes."""
        phase = 2 * np.pi * self.turns_per_unit(lipschitz) * error
        if phase > _PHASE_TOLERANCE and cause not in self._warned:
            self._warned.add(cause)
            logger.warning(
                "%s moves the phase by %.2g radians; the limit is %g. %s", cause, phase, _PHASE_TOLERANCE, remedy
            )

    def _shifts(self, dimension: int) -> Array:
        return self.rng.random((self.device.shots, dimension)) * (self.device.random_shift / self.size)

    def _dephased(self, outcomes: Array, lipschitz: float) -> Array:
        """Independent phase errors φ keep a shot's law with probability |E exp(iφ)|², and else make it uniform."""
        if not self.device.noise:
            return outcomes
        count = self._values_per_phase
        coherence = np.sinc(2 * self.turns_per_unit(lipschitz) * self.device.noise / count) ** (2 * count)
        lost = self.rng.random((len(outcomes), 1)) >= coherence
        return np.where(lost, self.rng.integers(self.size, size=outcomes.shape), outcomes)

    def _median(self, outcomes: Array, shifts: Array, lipschitz: float) -> Array:
        self.check_phase(self.device.noise, lipschitz, "The oracle's `noise`", "Use a larger `box` or fewer `bits`.")
        self.queries += 2 * self._values_per_phase * self.device.shots
        return 3 * lipschitz * np.median(_wrap(outcomes / self.size + shifts), axis=0)


# Resource estimates.


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What suffices for the projected subgradient method to reach the error ε with probability 2/3.

    Attributes:
        steps: T = ⌈(3GR / ε)²⌉.
        step_size: R / (G√T).
        shots: For each step, so that it fails with probability ρ = 1 / (3T) at most.
        queries: 2 · shots · T.
        finite_difference_queries: (d + 1) · T, for comparison.
        noise: θ, the largest error that the oracle may make.
        radius: r₁ = ε / (6G√d).
        box: 2√(θr₁ρ / (dG)) / d.
        bits: ⌈log₂ N⌉ for N = 3G·box / (84πθ).
        qubits: d · bits, without those that computing f needs.
    """

    steps: int
    step_size: float
    shots: int
    queries: int
    finite_difference_queries: int
    noise: float
    radius: float
    box: float
    bits: int
    qubits: int


def estimate_resources(
    dimension: int, tolerance: float, *, lipschitz: float = 1.0, distance: float = 1.0, diameter: float | None = None
) -> Resources:
    """The theorem's settings for a convex function of `dimension` variables. They are mostly beyond float64.

    θ is the largest with 23⁴θd⁴R / (√T ρr₁) + (23d)² K √(θG / (ρr₁)) ≤ ε / 3.

    Args:
        dimension: d.
        tolerance: ε, in the function's value.
        lipschitz: G, in the Euclidean norm.
        distance: R, from the start to a minimiser.
        diameter: K, of the domain; by default `distance`.

    Examples:
        >>> estimate_resources(10, 0.1).queries
        95400
    """
    COUNT.check("dimension", dimension)
    for name, value in {"tolerance": tolerance, "lipschitz": lipschitz, "distance": distance}.items():
        POSITIVE.check(name, value)
    optional(POSITIVE).check("diameter", diameter)
    if diameter is not None and diameter < distance:
        raise ValueError(f"`diameter` is {diameter:g}, but the domain holds two points {distance:g} apart. Raise it.")
    try:
        return _resources(int(dimension), tolerance, lipschitz, distance, diameter or distance)
    except (ArithmeticError, ValueError):
        raise ValueError(
            "The theorem's settings for these numbers are beyond float64's range. Lower `dimension`, or bring "
            "`tolerance` nearer to `lipschitz` · `distance`."
        ) from None


def _resources(d: int, error: float, lipschitz: float, distance: float, diameter: float) -> Resources:
    steps = math.ceil((3 * lipschitz * distance / error) ** 2 * (1 - 1e-14))
    radius, failure = error / (6 * lipschitz * math.sqrt(d)), 1 / (3 * steps)
    linear = 23**4 * d**4 * distance / (math.sqrt(steps) * failure * radius)
    root = (23 * d) ** 2 * diameter * math.sqrt(lipschitz / (failure * radius))
    noise = (2 * error / 3 / (root + math.sqrt(root**2 + 4 * linear * error / 3))) ** 2
    box = 2 * math.sqrt(noise * radius * failure / (d * lipschitz)) / d
    bits = max(1, math.ceil(math.log2(3 * lipschitz * box / (84 * math.pi * noise))))
    # Hoeffding's bound on the median, and a union over the coordinates.
    shots = math.ceil(math.log(d / failure) / (2 * (_WITHIN_ONE_OUTCOME - 0.5) ** 2))
    return Resources(
        steps=steps,
        step_size=distance / (lipschitz * math.sqrt(steps)),
        shots=shots,
        queries=2 * shots * steps,
        finite_difference_queries=(d + 1) * steps,
        noise=noise,
        radius=radius,
        box=box,
        bits=bits,
        qubits=d * bits,
    )
