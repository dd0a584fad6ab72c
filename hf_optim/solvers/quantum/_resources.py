"""What the paper's theorem asks of a real device."""

import math
from dataclasses import dataclass

from hf_optim._options import COUNT, POSITIVE, optional

_WITHIN_ONE_OUTCOME = 8 / math.pi**2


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
