"""The outcomes of Jordan's gradient circuit. Phases are in turns, and a frequency is in turns per grid point."""

from typing import Any

import numpy as np

from hf_optim.solvers._inputs import Array


def grid(size: int) -> Array:
    """The centres of `size` equal cells of [−½, ½]."""
    return (np.arange(size) + 0.5) / size - 0.5


def wrap(frequencies: Array) -> Array:
    """Into [−½, ½)."""
    return (frequencies + 0.5) % 1 - 0.5


def probabilities(phases: Array) -> Array:
    """Of each outcome, when the uniform state gets these phases and each axis an inverse quantum Fourier transform."""
    return np.abs(np.fft.fftn(np.exp(2j * np.pi * phases), norm="forward")) ** 2


def sample_state(phases: Array, shift: Array, rng: np.random.Generator) -> Array:
    """One shot's outcome on each axis, with the frequency `shift[axis]` taken out of the phases first."""
    ramps = sum(np.ix_(*np.outer(shift, np.arange(len(phases)))))
    outcome = _draw(probabilities(phases - ramps).ravel(), rng)
    return np.array(np.unravel_index(outcome, phases.shape), dtype=float)


def sample_product(phases: Array, shift: Array, rng: np.random.Generator) -> Array:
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
        chance_of_zero = np.cos((scaled - outcomes) * (np.pi / 2 ** (bit + 1))) ** 2
        outcomes += 2**bit * (rng.random(frequencies.shape) >= chance_of_zero)
    return outcomes


def _draw(chances: Array, rng: np.random.Generator) -> Any:
    """An index along the last axis."""
    cumulative = chances.cumsum(-1)
    return (cumulative < rng.random((*chances.shape[:-1], 1)) * cumulative[..., -1:]).sum(-1)
