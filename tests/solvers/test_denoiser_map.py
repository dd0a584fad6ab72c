import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import ndimage, optimize, stats
from torch.testing import assert_close

from hf_optim.solvers.denoiser_map import Blur, GaussianDenoiser, MixtureDenoiser, minimize, prox, restore

COVARIANCE, A, Y = np.diag([1, 1 / 500]), np.array([[1, 0.5], [0, 0.3]]), np.array([1.0, 2])
GAUSSIAN = GaussianDenoiser([0, 0], COVARIANCE)


class Spy:
    def __init__(self, denoiser=lambda z, sigma: z / (1 + sigma**2), min_sigma=0.0):
        self.denoiser, self.min_sigma, self.inputs, self.sigmas, self.outputs = denoiser, min_sigma, [], [], []

    def __call__(self, z, sigma):
        self.inputs.append(z)
        self.sigmas.append(sigma)
        self.outputs.append(self.denoiser(z, sigma))
        return self.outputs[-1]


def logistic(z, sigma):
    noise = torch.linspace(-10, 10, 201, dtype=torch.float64)
    x = z[..., None] + sigma * noise
    return ((-(noise**2) / 2 - 2 * torch.cosh(x / 2).log()).softmax(-1) * x).sum(-1)


def gaussian_map(matrix, y, noise, covariance=COVARIANCE):
    return np.linalg.solve(matrix.T @ matrix / noise**2 + np.linalg.inv(covariance), matrix.T @ y / noise**2)


def square(x):
    return x.square().sum() / 2


@pytest.mark.parametrize("rank", [4, 2])
def test_under_any_gaussian_the_error_is_exactly_one_part_in_k_plus_one(rank):
    rng = np.random.default_rng(0)
    factor, mean, y = rng.normal(size=(4, rank)), rng.normal(size=4), rng.normal(size=(3, 4))
    covariance = factor @ factor.T
    exact = mean + (y - mean) @ np.linalg.solve(covariance + 0.7 * np.eye(4), covariance)
    spy = Spy(GaussianDenoiser(mean, covariance))
    result = prox(spy, y, variance=0.7, max_steps=20)
    for k, x in enumerate([*spy.inputs, result.x]):
        np.testing.assert_allclose(x.numpy() - exact, (y - exact) / (k + 1), rtol=0, atol=1e-13)
    for output in [*spy.outputs, result.denoised]:
        np.testing.assert_allclose(output, exact, rtol=0, atol=1e-13)


def test_the_logistic_prior_has_the_known_errors_within_theorem_1():
    exact = optimize.brentq(lambda x: x - 3 + 2 * math.tanh(x / 2), 0, 3)
    assert exact == pytest.approx(1.646390, abs=1e-6)
    spy = Spy(logistic)
    result = prox(spy, 3.0, variance=2, max_steps=1000)
    errors, k = (torch.stack([*spy.inputs[1:], result.x]) - exact).abs().numpy(), np.arange(1, 1001)
    assert (errors <= (np.log(k) + 7) / (k + 1) * (3 - exact + 4 / (3 * math.sqrt(3)))).all()
    assert errors[[0, 9, 99, 999]] == pytest.approx([0.7407, 0.1593, 0.01916, 0.00200], rel=3e-3)
    outputs = [abs(spy.outputs[index].item() - exact) for index in (0, 9, 99, 999)]
    assert outputs == pytest.approx([0.1278, 0.0398, 0.00582, 0.00065], rel=1e-2)
    assert_close(result.denoised, (1001 * result.x - 3) / 1000)


def test_each_step_is_one_call_at_a_falling_level():
    y, spy = torch.ones(2, requires_grad=True), Spy(lambda z, sigma: z.mul_(0.5))
    result = prox(spy, y, variance=4, max_steps=3)
    assert spy.sigmas == pytest.approx([2, math.sqrt(2), math.sqrt(4 / 3)])
    assert result.history["sigma"].tolist() == spy.sigmas and result.stop_reason == "max_steps"
    assert y.tolist() == [1, 1] and result.x.dtype == torch.float32 and not result.x.requires_grad


def test_averaging_stops_at_the_least_level_or_on_time():
    result = prox(Spy(min_sigma=0.1), [1.0], variance=0.09)
    assert (result.steps, result.stop_reason) == (9, "min_sigma")
    assert prox(Spy(), [1.0], variance=1, max_seconds=1e-9).stop_reason == "max_seconds"
    assert minimize(Spy(), square, [1.0], step_size=1, max_seconds=1e-9).stop_reason == "max_seconds"


def test_the_mixture_denoiser_obeys_tweedie_and_leads_to_a_mode():
    weights, means, covariances = [1, 3], [[-1, 0], [2, 1]], np.array([[[1, 0.6], [0.6, 1]], np.diag([0.3, 2])])

    def score(z, sigma):
        parts = [
            stats.multivariate_normal(m, c + sigma**2 * np.eye(2)) for m, c in zip(means, covariances, strict=True)
        ]
        return optimize.approx_fprime(z, lambda z: np.log(np.dot(weights, [part.pdf(z) for part in parts])))

    denoiser, z = MixtureDenoiser(weights, means, covariances), np.array([0.4, -0.2])
    np.testing.assert_allclose(denoiser(torch.tensor(z), 0.8), z + 0.64 * score(z, 0.8), atol=1e-6)
    x = prox(denoiser, z, variance=0.2, max_steps=1000).denoised.numpy()
    np.testing.assert_allclose(x - z, 0.2 * score(x, 0), atol=2e-3)
    assert denoiser(torch.full((3, 1, 2), 1e4), 0.01).isfinite().all()


@pytest.mark.parametrize(("steps", "calls", "distance"), [(10, 62, 0.046), (30, 609, 0.013), (100, 7579, 0.0035)])
def test_the_outer_loop_nears_the_gaussian_map(steps, calls, distance):
    result = restore(GAUSSIAN, Y, A, noise=0.5, max_evaluations=calls + 5)
    assert (result.steps, result.evaluations, result.stop_reason) == (steps, calls, "max_evaluations")
    assert np.linalg.norm(result.x.numpy() - gaussian_map(A, Y, 0.5)) == pytest.approx(distance, rel=0.04)


def test_the_outer_loop_finds_the_logistic_map_and_not_the_mean():
    exact = optimize.brentq(lambda x: (x - 3) / 2 + math.tanh(x / 2), 0, 3)
    with torch.no_grad():
        result = minimize(logistic, lambda x: (x - 3) ** 2 / 4, 0.0, step_size=1, estimate="denoised")
    assert result.x.item() == pytest.approx(exact, abs=0.015)
    assert result.history["data_term"][0] == 9 / 4


def test_momentum_speeds_an_ill_posed_problem():
    covariance, options = 100 * np.eye(2), {"inner_growth": 0, "estimate": "denoised", "max_evaluations": 60}
    results = [restore(GaussianDenoiser([0, 0], covariance), Y, A, noise=0.1, momentum=m, **options) for m in (0, 0.7)]
    plain, fast = (np.linalg.norm(result.x.numpy() - gaussian_map(A, Y, 0.1, covariance)) for result in results)
    assert fast < 1e-3 and plain > 0.1


def test_annealing_fills_a_hole_that_the_plain_loop_leaves():
    covariance, mask, y = np.array([[1, 0.8], [0.8, 1]]), np.diag([1.0, 0]), np.array([1.0, 0])
    denoiser, exact = GaussianDenoiser([0, 0], covariance), gaussian_map(mask, y, 0.01, covariance)
    plain = restore(denoiser, y, mask, noise=0.01, max_evaluations=300)
    annealed = restore(
        denoiser, y, mask, noise=0.01, inner_steps=3, inner_growth=0, initial_sigma=1, max_evaluations=300
    )
    assert abs(plain.x[1] / exact[1] - 1) > 0.8 and abs(annealed.x[1] / exact[1] - 1) < 0.07
    np.testing.assert_allclose(annealed.history["sigma"], np.geomspace(1, 0.01, 100))


def test_no_noise_is_raised_to_what_the_denoiser_knows():
    spy = Spy(min_sigma=0.01)
    result = restore(spy, Y, 3 * np.eye(2), noise=0, max_evaluations=20)
    assert (max(spy.sigmas), min(spy.sigmas)) == pytest.approx((0.02, 0.01))
    assert result.history["evaluations"].tolist() == [1, 3, 6, 10, 14, 18]
    assert minimize(spy, square, Y, step_size=1, inner_steps=50, max_evaluations=7).evaluations == 7


def test_a_function_and_a_matrix_give_the_same_steps():
    matrix, y = torch.tensor([[1.0, -2], [0.5, 3], [1, 1]]), torch.tensor([[1.0, 2, 3], [0, 1, -1]])
    expected = restore(GAUSSIAN, y, matrix, noise=0.5, max_evaluations=30)
    init = y @ matrix / torch.linalg.matrix_norm(matrix, 2) ** 2
    assert_close(restore(GAUSSIAN, y, lambda x: x @ matrix.T, noise=0.5, init=init, max_evaluations=30).x, expected.x)


@pytest.mark.parametrize("shape", [(9, 12), (1, 3)])
def test_a_blur_matches_scipy(shape):
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=shape), rng.random((3, 4))
    np.testing.assert_allclose(Blur(kernel)(torch.tensor(image)), ndimage.convolve(image, kernel / kernel.sum()))
    np.testing.assert_allclose(Blur.gaussian(1.5)(torch.tensor(image)), ndimage.gaussian_filter(image, 1.5))
    result = restore(Spy(), image, Blur.gaussian(1.5), noise=0.1, max_evaluations=1)
    assert result.history["sigma"][0] == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prox(GAUSSIAN, [1, math.nan], variance=1), r"`y` is not finite at \[1\]"),
        (lambda: prox(GAUSSIAN, [1, 2, 3], variance=1), "has 2 dimensions"),
        (lambda: prox(GAUSSIAN, Y, variance=0), "`variance` must be a positive"),
        (lambda: prox(Y, GAUSSIAN, variance=1), "`y` must be an array"),
        (lambda: prox(Spy(min_sigma=1), Y, variance=0.5), "no variance below 1"),
        (lambda: prox(lambda z, sigma: z[0], Y, variance=1), "input's shape"),
        (lambda: prox(lambda z, sigma: z / 0, Y, variance=1), "not finite at sigma = 1"),
        (lambda: minimize(GAUSSIAN, lambda x: 1.0, Y, step_size=1), "torch operations"),
        (lambda: minimize(GAUSSIAN, lambda x: x, Y, step_size=1), "one number"),
        (lambda: minimize(GAUSSIAN, lambda x: x.sqrt().sum(), [0, 0], step_size=1), "gradient of `f`"),
        (lambda: minimize(GAUSSIAN, square, Y, step_size=1, max_evaluations=10**7), "limit is 1,000,000"),
        (lambda: minimize(GAUSSIAN, square, Y, step_size=1, estimate="last"), "`estimate` must be one of"),
        (lambda: restore(GAUSSIAN, Y, A, noise=0), "step size 0"),
        (lambda: restore(GAUSSIAN, Y, A[:1], noise=1), r"shape \(2, n\)"),
        (lambda: restore(GAUSSIAN, Y, A, noise=1, init=[1]), "`init` must have the shape"),
        (lambda: restore(GAUSSIAN, Y, lambda x: x[:1], noise=1), "Give an `init`"),
        (lambda: restore(GAUSSIAN, Y, lambda x: x + 1, noise=1), "must be linear"),
        (lambda: restore(GAUSSIAN, Y, lambda x: x * 0, noise=1), "is zero"),
        (lambda: GaussianDenoiser([0, 0], A), "symmetric"),
        (lambda: GaussianDenoiser([0, 0], -COVARIANCE), "negative eigenvalue"),
        (lambda: GaussianDenoiser([0, 0], np.eye(3)), r"shape \(2, 2\)"),
        (lambda: MixtureDenoiser([-1], [[0]], [[[1]]]), "`weights`"),
        (lambda: MixtureDenoiser([1], np.zeros((1, 10_000)), None), "limit"),
        (lambda: restore(GAUSSIAN, Y, A, noise=1, step_size=1), "Leave it out"),
        (lambda: restore(GAUSSIAN, Y[:1], lambda x: torch.tensor(A[:1]) @ x, noise=1), "needs an `init`"),
        (lambda: minimize(GAUSSIAN, None, Y, step_size=1), "`f` must be a function"),
        (lambda: restore(GAUSSIAN, Y, A, noise=1e200), "`noise` must be"),
        (lambda: restore(GAUSSIAN, Y, 1e-200 * A, noise=1), "norm of `operator` is"),
        (lambda: restore(GAUSSIAN, Y, A, noise=1, initial_sigma=1e200), "`initial_sigma` must be"),
        (lambda: restore(GAUSSIAN, Y, A, noise=1, inner_growth=1e4), "`inner_growth` must be a number from 0 to 10"),
        (lambda: restore(GAUSSIAN, Y, A, noise=1, inner_steps=1e308), "`inner_steps` must be"),
        (lambda: prox(GAUSSIAN, Y, variance=1e-320), "`variance` must be"),
        (lambda: GaussianDenoiser([1e200], [[1]]), "largest entry of `means`"),
        (lambda: GaussianDenoiser([0], [[1e308]]), "largest entry of `covariances`"),
        (lambda: GAUSSIAN(Y, 1e200), "`sigma` must be"),
        (lambda: Blur([[0]]), "positive sum"),
        (lambda: Blur.gaussian(101), "limit is 100"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, FloatingPointError), match=message):
        call()


def test_the_units_of_the_measurement_do_not_change_the_answer():
    options = {"max_evaluations": 20}
    assert_close(
        restore(GAUSSIAN, 1000 * Y, 1000 * A, noise=500, **options).x, restore(GAUSSIAN, Y, A, noise=0.5, **options).x
    )


def test_momentum_and_one_call_a_step_solve_a_badly_conditioned_problem():
    matrix, noise = np.array([[1, 1], [1, 1.2]]), 0.05
    exact = np.linalg.solve(matrix.T @ matrix + noise**2 * np.eye(2), matrix.T @ Y)
    run = partial(restore, GaussianDenoiser([0, 0], np.eye(2)), Y, matrix, noise=noise, max_evaluations=500)
    assert np.abs(run().x.numpy() - exact).max() > 1
    assert run(inner_growth=0, estimate="denoised", momentum=0.9).x.numpy() == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize(("step_size", "warnings"), [(0.01, 0), (0.1, 1)])
def test_a_step_that_is_too_long_gets_one_warning(step_size, warnings, caplog):
    minimize(GAUSSIAN, lambda x: 50 * (x - 1).square().sum(), Y, step_size=step_size, max_evaluations=50)
    assert caplog.text.count("Lower `step_size` to at most 0.01.") == warnings


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, partial(torch.tensor, dtype=torch.bfloat16)])
def test_denoisers_and_blurs_take_integers_arrays_and_half_precision(convert):
    assert GaussianDenoiser([0, 0], np.eye(2))(convert([1, 3]), 1).tolist() == pytest.approx([0.5, 1.5])
    assert Blur([[1, 2, 1]])(convert([[1, 3]]))[0].tolist() == pytest.approx([1.5, 2.5])
