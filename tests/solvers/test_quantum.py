"""The simulated estimator, and the resource estimate."""

import math

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit.library import DiagonalGate, QFTGate
from qiskit.quantum_info import Statevector
from scipy.stats import chisquare

from hf_optim.solvers.quantum import Device, FiniteDifferences, QuantumGradient, estimate_resources
from hf_optim.solvers.quantum import device as device_module

SLOPE = np.array([0.37, -0.81])
HESSIAN = np.array([[2.0, 1.0], [1.0, 3.0]])
SIMULATORS = ["state_vector", "separable", "affine"]


def affine(x):
    return x @ SLOPE


def curved(x):
    return x @ SLOPE + ((x @ HESSIAN) * x).sum(-1) / 2


def estimator(f=affine, simulator="auto", seed=0, **device):
    return QuantumGradient(f, lipschitz=1, device=Device(**device), simulator=simulator, vectorized=True, seed=seed)


def closed_form(slope, size):
    """Over the outcomes in ascending order."""
    offsets = slope / 3 - np.arange(-size // 2, size // 2) / size
    return np.sin(np.pi * size * offsets) ** 2 / (size * np.sin(np.pi * offsets)) ** 2


def counts(estimate, size=4, draws=300):
    """Of the pairs of outcomes of single, unshifted shots at the origin."""
    indices = np.rint(np.array([estimate(np.zeros(2)) for _ in range(draws)]) * size / 3).astype(int) + size // 2
    return np.bincount(indices @ [size, 1], minlength=size**2)


def fits(found, law):
    return chisquare(found, found.sum() * law.ravel()).pvalue > 1e-3


def distance(p, q):
    return np.abs(p - q).sum() / 2


@pytest.mark.parametrize("f", [affine, curved, lambda x: np.abs(x - 0.31).max(-1) + 0.2 * np.sin(x[..., 0])])
def test_the_state_vector_is_that_of_a_qiskit_circuit(f):
    bits, size, box, centre = 3, 8, 0.4, np.array([0.1, -0.05])
    circuit = QuantumCircuit(2 * bits)
    circuit.h(range(2 * bits))
    # Qiskit's first qubit is the lowest bit, so the first coordinate runs fastest.
    points = [centre + box * ((np.array([i, j]) + 0.5) / size - 0.5) for j in range(size) for i in range(size)]
    circuit.append(DiagonalGate([np.exp(2j * np.pi * size * f(x) / (3 * box)) for x in points]), range(2 * bits))
    for register in (range(bits), range(bits, 2 * bits)):
        circuit.append(QFTGate(bits).inverse(), register)
    expected = Statevector(circuit).probabilities().reshape(size, size).T
    values, ours = estimator(f, bits=bits, box=box).distribution(centre)
    order = np.rint(values * size / 3).astype(int) % size
    np.testing.assert_allclose(ours, expected[np.ix_(order, order)], atol=1e-12)


def test_an_affine_function_has_the_product_law():
    values, chances = estimator(bits=5, box=0.1).distribution([0, 0])
    np.testing.assert_allclose(chances, np.outer(*(closed_form(g, 32) for g in SLOPE)), atol=1e-14)
    assert values[list(np.unravel_index(chances.argmax(), chances.shape))].tolist() == [0.375, -0.84375]


def test_a_shot_is_within_one_outcome_with_probability_8_over_pi_squared():
    masses = []
    for slope in np.linspace(0, 3 / 64, 21)[1:-1]:
        values, chances = estimator(lambda x, g=slope: g * x[:, 0], bits=6).distribution([0])
        masses.append(chances[np.abs(values - slope) <= 3 / 64].sum())
    assert 8 / math.pi**2 <= min(masses) < 0.811


@pytest.mark.parametrize(("box", "moved"), [(0.1, 0.42), (0.01, 0.0072), (0.001, 7e-5)])
def test_curvature_moves_the_law_unless_the_difference_is_central(box, moved):
    flat = estimator(bits=5, box=box).distribution([0, 0])[1]
    assert distance(estimator(curved, bits=5, box=box).distribution([0, 0])[1], flat) == pytest.approx(moved, rel=0.05)
    assert distance(estimator(curved, bits=5, box=box, central=True).distribution([0, 0])[1], flat) < 1e-12


def test_drawing_bit_by_bit_follows_the_closed_form():
    outcomes = device_module.sample_affine(np.full(100_000, -0.81 / 3), 5, np.random.default_rng(0)).astype(int)
    assert distance(np.fft.fftshift(np.bincount(outcomes, minlength=32)) / 100_000, closed_form(-0.81, 32)) < 0.006


@pytest.mark.parametrize(
    ("simulator", "central"), [("state_vector", False), ("state_vector", True), ("separable", False), ("affine", True)]
)
def test_each_simulator_has_the_same_law_under_noise(simulator, central):
    """The phase errors reach 1.5 radians. The reference averages the state vector over them."""
    noise, rng = 1.5 * 3 / (2 * np.pi * 4), np.random.default_rng(1)
    phases = np.add.outer(*(g * np.arange(4) / 3 for g in SLOPE))
    errors = rng.uniform(-1.5, 1.5, (1 + central, 5000, 4, 4)).mean(0)
    expected = np.fft.fftshift((np.abs(np.fft.fft2(np.exp(2j * np.pi * phases + 1j * errors)) / 16) ** 2).mean(0))
    device = {"bits": 2, "shots": 1, "box": 1, "radius": 0, "random_shift": False, "central": central}
    found = counts(estimator(affine, simulator, noise=noise, **device))
    assert fits(found, expected) and not fits(found, np.outer(*(closed_form(g, 4) for g in SLOPE)))


def test_the_separable_simulator_is_exact_for_a_sum_with_a_kink():
    def f(x):
        return 0.8 * np.abs(x[:, 0] - 0.1) + x[:, 1] ** 2 + 0.3 * x[:, 1]

    estimate = estimator(f, "separable", bits=2, shots=1, box=1, radius=0, random_shift=False)
    found, law = counts(estimate), estimate.distribution([0, 0])[1]
    assert fits(found, law) and not fits(found, law.T)


def test_the_random_shift_removes_the_bias_of_rounding():
    def bias(random_shift):
        device = Device(bits=5, shots=5, random_shift=random_shift)
        slope = np.full(100_000, 0.3)
        estimate = QuantumGradient(lambda x: x @ slope, lipschitz=1, device=device, gradient=lambda x: slope)
        return (estimate(np.zeros_like(slope)).mean() - 0.3) * 32 / 3

    assert bias(False) == pytest.approx(-0.2, abs=0.01)
    assert abs(bias(True)) < 0.003


@pytest.mark.parametrize(("simulator", "evaluations"), [("state_vector", 4097), ("separable", 130), ("affine", 6)])
def test_a_subgradient_at_a_kink_and_what_it_costs(simulator, evaluations, warned):
    estimate = estimator(lambda x: np.abs(x[:, 0]) + 0.37 * x[:, 1], simulator, bits=6)
    found = np.array([estimate([0, 0]) for _ in range(8)])
    assert np.abs(np.abs(found) - [1, 0.37]).max() < 3 / 64
    assert set(np.sign(found[:, 0])) == {-1, 1}
    assert (estimate.queries, estimate.evaluations) == (8 * 18, 8 * evaluations)
    assert not warned()


def test_the_queries_do_not_grow_with_the_dimension():
    slope = np.linspace(-1, 1, 300)
    quantum, classical = QuantumGradient(lambda x: x @ slope, lipschitz=1), FiniteDifferences(lambda x: x @ slope)
    np.testing.assert_allclose(quantum(np.ones(300)), slope, atol=3 / 256)
    np.testing.assert_allclose(classical(np.ones(300)), slope, atol=1e-5)
    assert (quantum.queries, quantum.evaluations, classical.queries) == (18, 602, 301)


def test_finite_differences_can_be_central_and_noisy():
    central = FiniteDifferences(curved, spacing=0.5, central=True)
    np.testing.assert_allclose(central([1, 2]), SLOPE + HESSIAN @ [1, 2])
    assert central.queries == 4
    assert 1e-4 < np.abs(FiniteDifferences(affine, spacing=0.1, noise=1e-3)([1, 2]) - SLOPE).max() <= 0.02


def test_the_seed_fixes_the_estimate():
    first, again, other = (estimator(bits=4, seed=seed)([0, 0]).tolist() for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_a_slope_that_would_wrap_round_is_refused(simulator):
    with pytest.raises(ValueError, match=r"slope -1.62 along axis 1.*Raise `lipschitz`"):
        estimator(lambda x: 2 * affine(x), simulator, bits=5)([0, 0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"noise": 1e-6}, "`noise`"),
        ({"f": lambda x: affine(x) + 1e6, "simulator": "state_vector"}, "Rounding"),
        ({"f": curved, "box": 0.1, "simulator": "affine"}, "not affine"),
        ({"f": curved, "box": 0.1, "simulator": "separable"}, "not separable"),
    ],
)
def test_what_spoils_the_phase_warns_once(options, cause, warned):
    estimate = estimator(bits=5, **options)
    estimate([0, 0]), estimate([0, 0])
    assert len(warned(cause)) == len(warned()) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimator(simulator="state_vector")([0, 0, 0]), "qubits is 24, but the limit is 22"),
        (lambda: estimator(simulator="separable", bits=22)([0, 0]), "points on the axes"),
        (lambda: estimator()([0, np.nan]), r"`x` is not finite at \[1\]"),
        (lambda: estimator(lambda x: x, bits=2)([0, 0]), r"`f\(points\)` must have the shape"),
        (lambda: Device(bits=40), "`bits` is 40"),
        (lambda: Device(box=0), "`box` must be a positive"),
        (lambda: QuantumGradient(affine, lipschitz=1, device="cuda"), "must be a `quantum.Device`"),
        (lambda: QuantumGradient(affine, lipschitz=1, simulator="separable", gradient=affine), "only simulator"),
        (lambda: estimate_resources(2, 1e-200), "beyond float64's range"),
        (lambda: Device(box=1e-320), "`box` must be a positive number from"),
        (lambda: QuantumGradient(affine, lipschitz=1e308), "`lipschitz` must be"),
        (lambda: estimate_resources(2, 0.1, diameter=0.5), "`diameter`"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_resources_meet_the_theorem_with_equality():
    found = estimate_resources(10, 0.1)
    assert (found.steps, found.shots, found.qubits, found.finite_difference_queries) == (900, 53, 110, 9900)
    ratio = found.noise * 2700 / (0.1 / (6 * 10**0.5))
    assert 23**4 * 10**4 * ratio / 30 + 230**2 * ratio**0.5 == pytest.approx(0.1 / 3)
    # Giving each of the two terms half of ε / 3 would ask for about a quarter of the noise.
    assert found.noise / 4 == pytest.approx(2e-19, rel=0.1, abs=0)
    assert estimate_resources(2, 0.1).noise / 4 == pytest.approx(3e-16, rel=0.11, abs=0)


def test_the_rigorous_shot_count_pays_off_near_130_dimensions():
    below, above = estimate_resources(120, 0.1), estimate_resources(140, 0.1)
    assert below.queries > below.finite_difference_queries and above.queries < above.finite_difference_queries


def test_the_default_in_two_dimensions_is_cheap():
    estimate = QuantumGradient(affine, lipschitz=1)
    assert estimate([0, 0]) == pytest.approx(SLOPE, abs=0.02) and estimate.evaluations == 6


@pytest.mark.parametrize(("dtype", "warnings"), [(np.float32, 1), (np.float64, 0)])
def test_a_function_in_float32_gets_a_warning(dtype, warnings, caplog):
    def f(x):
        return float(dtype(100.1) + affine(x).astype(dtype))

    for estimate in (QuantumGradient(f, lipschitz=1, device=Device(bits=2)), FiniteDifferences(f)):
        caplog.clear()
        estimate([0.3, 0.7])
        estimate([0.2, 0.1])
        assert caplog.text.count("float") == warnings


def test_round_values_do_not_pass_for_float32(caplog):
    FiniteDifferences(lambda x: 1.5)([0.0])
    assert not caplog.text
    FiniteDifferences(affine)([1e10, 0])
    assert "lost in rounding" in caplog.text
