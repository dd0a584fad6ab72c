"""The first-order methods, and games, LPs and SDPs."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from benchmarks._programs import read_mps, read_sdpa
from hf_optim.solvers import quantum
from hf_optim.solvers.quantum import Ball, Box, Device, QuantumGradient, Simplex, minimize

METHODS = ["gradient", "subgradient", "mirror_descent", "dual_averaging", "mirror_prox"]
NONSMOOTH = METHODS[1:4]
TARGET = np.array([0.9, 0.5, -0.3])
UNIFORM = np.full(3, 1 / 3)
LOSS = np.random.default_rng(0).uniform(-1, 1, (20, 30))


def towards_target(x):
    return x - TARGET


def game_value(loss):
    rows, columns = loss.shape
    constraints = np.c_[loss.T, -np.ones(columns)], np.zeros(columns), [[1] * rows + [0]], [1]
    return linprog([0] * rows + [1], *constraints, bounds=[(0, None)] * rows + [(None, None)]).fun


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("simplex", [False, True])
def test_each_method_follows_its_formula(method, simplex):
    def step(x, g):
        if not simplex:
            return np.clip(x - 0.7 * g, 0, 0.6)
        if method in ("gradient", "subgradient"):
            return Simplex()(x - 0.7 * g)
        return x * np.exp(-0.7 * g) / (x * np.exp(-0.7 * g)).sum()

    def gradient(x):
        return 2 * x - TARGET + np.sin(9 * x)

    x = init = np.array([0.2, 0.3, 0.5])
    points, total = [], 0
    for _ in range(6):
        points.append(step(x, gradient(x)) if method == "mirror_prox" else x)
        total = total + gradient(x)
        x = step(init, total) if method == "dual_averaging" else step(x, gradient(points[-1]))
    domain = Simplex() if simplex else Box(0, 0.6)
    result = minimize(gradient, init, method=method, domain=domain, step_size=0.7, max_steps=6)
    np.testing.assert_allclose(result.x, x if method == "gradient" else np.mean(points, 0), atol=1e-12)
    assert (result.queries, result.value) == (12 if method == "mirror_prox" else 6, None)
    assert init.tolist() == [0.2, 0.3, 0.5]


@pytest.mark.parametrize("method", NONSMOOTH)
@pytest.mark.parametrize(
    ("domain", "nearest"),
    [
        (None, TARGET),
        (Simplex(), [0.7, 0.3, 0]),
        (Box(0, [0.5, 1, np.inf]), [0.5, 0.5, 0]),
        (Ball(0.7), 0.7 * TARGET / np.linalg.norm(TARGET)),
        (lambda x: torch.tensor(x).clamp(min=0), [0.9, 0.5, 0]),
    ],
)
def test_the_default_step_finds_the_nearest_point(method, domain, nearest):
    result = minimize(towards_target, UNIFORM, method=method, domain=domain, max_steps=500)
    np.testing.assert_allclose(result.x, nearest, atol=0.05)


def test_the_state_vector_minimises_a_nonsmooth_function_through_a_noisy_oracle():
    def f(x):
        return np.abs(x - [0.3, -0.2]).max(-1)

    device = Device(bits=4, shots=3, box=1e-5, radius=1e-3, noise=1e-8)
    source = QuantumGradient(f, lipschitz=1, device=device, vectorized=True)
    source([0, 0])
    result = minimize(source, [-0.6, 0.6], domain=Ball(1), f=f, step_size=lambda t: 0.3 / t**0.5, max_steps=150)
    assert result.value == f(result.x) == result.history["value"][-1] < 0.05
    assert (result.queries, result.evaluations) == (150 * 6, 150 * 257)


@pytest.mark.parametrize("steps", [10, 100])
def test_mirror_prox_keeps_its_bound_with_measured_gradients(steps):
    rng = np.random.default_rng(0)
    factor, best = rng.normal(size=(8, 8)), rng.dirichlet(np.ones(8))
    hessian = factor @ factor.T / 8
    smoothness = np.abs(hessian).max()

    def f(x):
        return (((x - best) @ hessian) * (x - best)).sum(-1) / 2

    source = QuantumGradient(f, lipschitz=2 * smoothness, device=Device(bits=10), vectorized=True)
    options = {"method": "mirror_prox", "domain": Simplex(), "step_size": 1 / smoothness, "max_steps": steps}
    value = minimize(source, np.full(8, 1 / 8), f=f, **options).value
    assert value < min(smoothness * math.log(8), 5 * f(np.full(8, 1 / 8))) / steps


def test_a_start_at_the_minimum_stays_and_a_long_step_is_reported():
    assert minimize(towards_target, TARGET, max_steps=3).x.tolist() == TARGET.tolist()
    with pytest.raises(FloatingPointError, match="Lower `step_size`"):
        minimize(towards_target, UNIFORM, method="gradient", step_size=30)


@pytest.mark.parametrize(
    "loss", [LOSS, 1e6 + LOSS[:5], 1e-9 * LOSS[:5], LOSS[:1], LOSS[:, :1], np.zeros((2, 2)), np.eye(3)]
)
def test_a_game_has_the_value_that_linprog_finds(loss):
    result, spread = quantum.solve_game(loss), np.ptp(loss) or 1
    assert result.stop_reason == "converged"
    assert (result.value - loss.min()) / spread == pytest.approx(game_value((loss - loss.min()) / spread), abs=2e-6)
    assert result.gap == pytest.approx((result.x @ loss).max() - (loss @ result.opponent).min(), abs=1e-9 * spread)
    assert result.x.min() >= 0 and result.x.sum() == pytest.approx(1) == result.opponent.sum()


def test_measured_subgradients_solve_a_game_almost_as_well_as_exact_ones():
    options = {"method": "mirror_descent", "max_steps": 2000, "step_size": math.sqrt(2 * math.log(20) / 2000)}
    exact, measured = (quantum.solve_game(LOSS, device=device, **options) for device in (None, Device(bits=6)))
    assert exact.gap != measured.gap and max(exact.gap, measured.gap) < 0.025
    assert measured.value - measured.gap <= game_value(LOSS) <= measured.value
    assert (exact.queries, measured.queries) == (2000, 36_000)


def test_a_run_that_is_cut_short_reports_its_last_step():
    result = quantum.solve_game(LOSS, max_steps=7)
    assert (result.stop_reason, result.history["step"].tolist(), result.queries) == ("max_steps", [1, 7], 28)
    assert quantum.solve_game(LOSS, max_seconds=1e-9).stop_reason == "max_seconds"


def random_lp(seed):
    rng = np.random.default_rng(seed)
    upper, equal, x = rng.uniform(0.1, 1, (4, 7)) * [[1], [10], [0.1], [1]], rng.normal(size=(2, 7)), rng.random(7)
    return {"c": rng.normal(size=7), "A_ub": upper, "b_ub": 1.2 * upper @ x, "A_eq": equal, "b_eq": equal @ x}


@pytest.mark.parametrize("seed", range(4))
def test_an_lp_has_the_solution_and_the_multipliers_of_linprog(seed, warned):
    program = random_lp(seed)
    ours, peer = quantum.solve_lp(**program, max_sum=100, tolerance=1e-8), linprog(**program)
    assert ours.stop_reason == "converged" and ours.bound <= peer.fun + 1e-12 and not warned()
    np.testing.assert_allclose(ours.x, peer.x, atol=1e-5)
    np.testing.assert_allclose(ours.multipliers, -np.r_[peer.ineqlin.marginals, peer.eqlin.marginals], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "subgradient"},
        {"method": "mirror_descent", "max_multipliers": 6},
        {"method": "dual_averaging", "max_multipliers": 6},
        {"device": Device(bits=10, shots=3), "max_steps": 150},
    ],
)
def test_the_other_ways_bound_an_lp_from_below(options):
    program = random_lp(0)
    optimum = linprog(**program).fun
    bound = quantum.solve_lp(**program, max_sum=8, **{"max_steps": 2000, **options}).bound
    assert optimum - 0.05 * abs(optimum) < bound <= optimum


def test_unbounded_and_infeasible_lps_are_reported(warned):
    assert quantum.solve_lp([-1, 0], [[0, 1]], [1], max_sum=5).value == pytest.approx(-5)
    assert warned("`max_sum`")
    with pytest.raises(ValueError, match="infeasible"):
        quantum.solve_lp([1, 1], [[1, 1], [-1, -1]], [1, -2], max_sum=5)


def cycle(size):
    """A symmetric matrix for each edge."""
    edges = np.zeros((size, size, size))
    for i in range(size):
        edges[i, i, i - 1] = edges[i, i - 1, i] = 1
    return edges


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({}, 2e-4),
        ({"method": "subgradient", "max_steps": 300}, 0.02),
        ({"method": "mirror_descent", "max_multipliers": 20, "max_steps": 300, "device": Device()}, 0.02),
    ],
)
def test_the_lovasz_number_of_the_pentagon_is_the_root_of_five(options, precision):
    result = quantum.solve_sdp(np.ones((5, 5)), A_eq=cycle(5), b_eq=np.zeros(5), trace=1, **options)
    assert 5**0.5 - 1e-12 <= result.bound < 5**0.5 * (1 + precision)
    assert result.bound == pytest.approx(np.linalg.eigvalsh(1 - np.tensordot(result.multipliers, cycle(5), 1))[-1])
    assert np.trace(result.x) == pytest.approx(1) and np.linalg.eigvalsh(result.x)[0] > -1e-12
    assert result.violation == pytest.approx(np.abs(np.tensordot(cycle(5), result.x)).max())


def test_the_max_cut_relaxation_of_an_odd_cycle():
    """Large enough for the constraints to be stored sparsely."""
    size = 29
    laplacian, diagonal = 2 * np.eye(size) - cycle(size).sum(0), [np.diag(row) for row in np.eye(size)]
    result = quantum.solve_sdp(laplacian / 4, diagonal, np.ones(size), max_trace=2 * size)
    optimum = size * (1 + math.cos(math.pi / size)) / 2
    assert result.value == pytest.approx(optimum, rel=5e-4) == result.bound


def test_only_an_exact_trace_forces_a_loss():
    solve = partial(quantum.solve_sdp, -np.diag([1.0, 2.0]), [np.diag([1.0, 0])], [1])
    assert solve(trace=3).value == pytest.approx(-5, abs=1e-3)
    assert solve(max_trace=3).value == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: minimize(towards_target, UNIFORM, method="adam"), "`method` must be one of"),
        (lambda: minimize(towards_target, UNIFORM, method="mirror_prox"), "needs `step_size`"),
        (lambda: minimize(towards_target, UNIFORM, step_size=lambda t: -1), r"`step_size\(1\)`"),
        (lambda: minimize(towards_target, TARGET, domain=Simplex()), "outside the domain"),
        (lambda: minimize(towards_target, UNIFORM, domain=Simplex), "callable instance"),
        (lambda: minimize(towards_target, [1, 0, 0], domain=Simplex(), method="mirror_descent"), "`init` is 0 at 1"),
        (lambda: minimize(towards_target, UNIFORM, domain=Box([0, 0])), "2 coordinates"),
        (lambda: minimize(lambda x: x[:2], UNIFORM), r"`gradient\(x\)` must have the shape"),
        (lambda: Box(1, 0), "lower ≤ upper"),
        (lambda: quantum.solve_game([[0, np.inf]]), r"not finite at \[0, 1\]"),
        (lambda: quantum.solve_game(np.zeros((1, 4001))), "the limit is 4,000"),
        (lambda: quantum.solve_game(LOSS, step_size=0.1), "finds its own step"),
        (lambda: quantum.solve_lp([1], [[1]], max_sum=1), "go together"),
        (lambda: quantum.solve_lp([1], [[1, 2]], [1], max_sum=1), "`A_ub` must have the shape"),
        (lambda: quantum.solve_lp([1], [[1]], [1], max_sum=1, method="mirror_descent"), "needs `max_multipliers`"),
        (lambda: quantum.solve_lp([1], [[1]], [1], max_sum=1, max_multipliers=1), "Leave it out"),
        (lambda: quantum.Box(0, 1e308), "largest entry of `upper`"),
        (lambda: quantum.Ball(center=[1e200]), "largest entry of `center`"),
        (lambda: quantum.solve_game([[0, 1e200], [1, 0]]), "largest entry of `loss`"),
        (lambda: quantum.solve_lp([1], [[1e200]], [1], max_sum=1), "largest entry of `A_ub`"),
        (lambda: quantum.solve_lp([1], [[1]], [1], max_sum=1e300), "`max_sum` must be"),
        (lambda: quantum.solve_game(LOSS, max_steps=None), "might never end"),
        (lambda: quantum.solve_sdp(np.tri(2), trace=1), r"`C` is not symmetric at \[0, 1\]"),
        (lambda: quantum.solve_sdp(np.eye(2), [np.eye(2)], [1]), "exactly one of"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_benchmark_reads_mps_and_sdpa_files(tmp_path):
    mps = "NAME T\nROWS\n N cost\n G low\n E fix\nCOLUMNS\n x cost 1 low 2\n y low 1 fix 4\nRHS\n b low 5 fix 4\nENDATA"
    (file := tmp_path / "program").write_text(mps)
    found = {name: array.tolist() for name, array in read_mps(file).items()}
    assert found == {"c": [1, 0], "A_ub": [[-2, -1]], "b_ub": [-5], "A_eq": [[0, 4]], "b_eq": [4]}
    file.write_text(mps.replace("ENDATA", "BOUNDS"))
    with pytest.raises(ValueError, match=r"line 11 .*BOUNDS"):
        read_mps(file)
    file.write_text('"a comment\n1\n1\n2\n{+3.0}\n0 1 1 2 0.5\n1 1 2 2 1e0\n')
    found = {name: array.tolist() for name, array in read_sdpa(file).items()}
    assert found == {"C": [[0, 0.5], [0.5, 0]], "A_eq": [[[0, 0], [0, 1]]], "b_eq": [3]}


@pytest.mark.parametrize("domain", [Simplex(), Box(0, 1), Ball()])
@pytest.mark.parametrize("convert", [list, torch.tensor])
def test_a_domain_projects_lists_and_tensors(domain, convert):
    assert domain(convert([3, 0])).tolist() == [1, 0]
    with pytest.raises(ValueError, match="shape"):
        domain(np.ones((2, 2)))


def test_slow_divergence_is_an_error():
    with pytest.raises(FloatingPointError, match="Lower `step_size`"):
        minimize(towards_target, UNIFORM, method="gradient", step_size=2.1)


@pytest.mark.parametrize(("limit", "warns"), [(0.1, True), (10, False)])
def test_multipliers_that_reach_their_limit_get_a_warning(limit, warns, caplog):
    quantum.solve_lp([-1], [[1]], [1], max_sum=5, method="mirror_descent", max_multipliers=limit, max_steps=300)
    assert ("`max_multipliers`" in caplog.text) == warns


def test_a_ball_projects_a_point_whose_square_overflows():
    assert quantum.Ball(5)([3e200, 4e200]) == pytest.approx([3, 4])
