import math
from functools import cache

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hf_optim.solvers import sip
from hf_optim.solvers.sip import Barrier, project_to_simplex

TARGET, ANSWER = torch.tensor([3.0, 4.0]).double(), torch.tensor([0.6, 0.8], dtype=torch.float64)


def phi(x, y):
    return (x - TARGET).square().sum() / 2 + y @ x - y @ y / 2


def psi(x, w):
    return w @ x - w @ w / 2 - 0.5


def f(x):
    return phi(x, x)


def g(x):
    return psi(x, x)


def error(x):
    return (x - ANSWER).norm().item()


def transcription(start, steps, gamma, alpha):
    """The toy problem, with its gradients worked out by hand. Every x, and the best."""
    x = np.array(start, dtype=float)
    y, w, points, residuals = x.copy(), x.copy(), [], []
    for k in range(steps + 1):
        a, b, violation = x - [3, 4] + y, w, w @ x - w @ w / 2 - 0.5
        norm = np.linalg.norm(b)
        lam = max(0, alpha(k, violation, norm) * norm - a @ b) / norm**2 if violation > 0 else 0
        points.append(x)
        residuals.append(max(np.linalg.norm(a + lam * b), violation, abs(lam * violation)))
        x = x - gamma * (a + lam * b)
        y = w = x + (y - x) * 0.5 ** (2 * math.ceil(math.log(k + 2)))
    return torch.tensor(np.array(points)), int(np.argmin(residuals))


def schedules(steps):
    return {
        "decaying": (0.01, 1.0, lambda k, *_: 1 / (k + 2) ** 1.001),
        "theory": (steps ** (-1 / 3), 1.0, lambda k, *_: steps ** (1 / 3) / (k + 2) ** 1.001),
        "proportional": (0.01, 10.0, lambda k, violation, norm: min(10, 0.1 * violation / (0.01 * norm))),
    }


@pytest.mark.parametrize("start", [(0, 0), (3, -1)])
@pytest.mark.parametrize("barrier", ["decaying", "theory", "proportional"])
def test_it_follows_a_transcription_of_the_algorithm(barrier, start):
    gamma, speed, alpha = schedules(40)[barrier]
    objective = sip.Maximum(phi, [0, 0], step_size=0.5, settling_steps=45)
    constraint = sip.Maximum(
        psi, [0, 0], step_size=0.5, settling_steps=45, inner_steps=lambda k: 2 * math.ceil(math.log(k + 2))
    )
    result = sip.minimize(objective, constraint, start, step_size=gamma, speed=speed, barrier=barrier, max_steps=40)
    points, best = transcription(start, 40, gamma, alpha)
    assert_close((result.last_x, result.x), (points[-1], points[best]), rtol=0, atol=1e-9)
    assert result.best_step == best and result.history["step"].tolist() == list(range(41))
    assert_close((result.y, result.w), (result.x, result.x))


@pytest.mark.parametrize(
    ("barrier", "start", "best", "last"),
    [
        ("decaying", (0, 0), (0, 1e-4), (1e-3, 0.05)),
        ("decaying", (3, -1), (1.0, 1.5), (1.0, 1.5)),
        ("theory", (3, -1), (0, 1e-3), (0.01, 0.5)),
        ("proportional", (0, 0), (0, 1e-11), (0, 1e-11)),
        ("proportional", (3, -1), (0, 1e-11), (0, 1e-11)),
    ],
)
def test_the_schedules_on_the_toy_problem(barrier, start, best, last, warned):
    gamma, speed, _ = schedules(2000)[barrier]
    steps = 500 if barrier == "decaying" else 2000  # it has all but stopped by then
    result = sip.minimize(f, g, start, step_size=gamma, speed=speed, barrier=barrier, max_steps=steps, tolerance=1e-12)
    assert best[0] <= error(result.x) < best[1] and last[0] <= error(result.last_x) < last[1]
    if best[0]:
        assert result.history["infeasibility"].min() > 1 and warned("violates the constraint")
    else:
        assert (result.value, result.multiplier) == pytest.approx((8.5, 3), rel=1e-2)
    assert result.stop_reason == ("converged" if barrier == "proportional" else "max_steps")


def test_the_two_sided_barrier_does_not_overshoot(warned):
    one, two = (sip.minimize(f, g, [0, 0], step_size=0.05, barrier=kind) for kind in ("proportional", "two_sided"))
    assert error(two.x) < 1e-5 and two.stop_reason == "converged" and not warned()
    assert two.history["infeasibility"].max() < one.history["infeasibility"].max() / 4


@pytest.mark.parametrize("seed", range(3))
def test_the_direction_is_the_nearest_that_passes_the_barrier(seed):
    rng, barrier = np.random.default_rng(seed), Barrier("decaying", 2.0, 0.1, 0.01, None)
    for step in range(50):
        a, b = rng.normal(size=(2, 4)) * 10 ** rng.uniform(-2, 2, size=(2, 1))
        norm, alpha = np.linalg.norm(b), 2 / (step + 2) ** 1.001
        lam = barrier.multiplier(step, 0.3, a @ b, norm)
        assert 0 <= lam * norm <= np.linalg.norm(a) + alpha
        slope = b @ (-a - lam * b)
        assert slope == pytest.approx(-alpha * norm) if lam else slope <= -alpha * norm
        assert barrier.multiplier(step, 0.0, a @ b, norm) == 0


def test_inside_the_limit_it_is_gradient_descent():
    result = sip.minimize(f, lambda x: g(x) - 100, [0, 0], step_size=0.1, max_steps=5)
    assert_close(result.x, TARGET / 2 * (1 - 0.8**5))


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_projected_inner_maximum_matches_its_closed_form(accelerated):
    rows = torch.randn(6, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def weighted(x, w):
        return w @ (rows @ x) - 0.5 * 6 / 2 * (w - 1 / 6).square().sum() - 0.2

    options = {"step_size": 0.25, "project": project_to_simplex, "accelerated": accelerated, "settling_steps": 30}
    sides = sip.Maximum(weighted, torch.ones(6).double(), **options), lambda x: sip.robust_loss(rows @ x, 0.5) - 0.2
    inexact, exact = (sip.minimize(f, side, [1, 1], step_size=0.1, max_steps=15) for side in sides)
    assert exact.history["multiplier"].any()
    assert_close(inexact.last_x, exact.last_x, rtol=0, atol=1e-5)


def test_acceleration_helps_and_the_answer_is_reported_at_a_settled_worst_case():
    def run(**options):
        constraint = sip.Maximum(psi, [0, 0], step_size=0.02, inner_steps=20, **options)
        return sip.minimize(f, constraint, [3, -1], max_steps=1)

    slow, fast = (run(settling_steps=0, accelerated=flag).history["constraint"][1] for flag in (False, True))
    assert slow < fast < 4.5
    lagging = sip.Maximum(psi, [0, 0], step_size=0.3, inner_steps=1)
    result = sip.minimize(f, lagging, [0, 0], step_size=0.2, max_steps=2)
    assert result.history["constraint"][result.best_step] < result.constraint == pytest.approx(g(result.x).item())


@pytest.mark.parametrize("regularization", [1e-3, 0.3, 30])
def test_the_closed_form_agrees_with_a_generic_solver(regularization):
    optimize = pytest.importorskip("scipy.optimize")
    losses, curvature = np.random.default_rng(0).exponential(size=12), regularization * 12
    found = optimize.minimize(
        lambda w: (curvature / 2 * np.square(w - 1 / 12).sum() - w @ losses) / curvature,
        np.full(12, 1 / 12),
        jac=lambda w: w - 1 / 12 - losses / curvature,
        bounds=[(0, 1)] * 12,
        constraints=optimize.LinearConstraint(np.ones(12), 1, 1),
        method="SLSQP",
        tol=1e-15,
    )
    given = torch.tensor(losses, requires_grad=True)
    value = sip.robust_loss(given, regularization)
    assert np.abs(sip.worst_case_weights(losses, regularization).numpy() - found.x).max() < 1e-8
    assert value.item() == pytest.approx(-found.fun * curvature, abs=1e-7)  # SLSQP's weights miss a sum of 1
    assert losses.mean() <= value <= losses.max() <= value + regularization * 11 / 2 + 1e-12
    assert torch.autograd.gradcheck(sip.robust_loss, (given, regularization))


def test_weights_survive_huge_losses_in_low_precision():
    assert sip.worst_case_weights(torch.tensor([1e9, 3e9, 3e9]).bfloat16(), 1e-6).tolist() == [0, 0.5, 0.5]
    assert project_to_simplex(torch.tensor([1e12, 0.0])).tolist() == [1, 0]


@cache
def digits():
    images, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    images, labels = torch.tensor(images) / 16, torch.tensor(labels)
    return [(images[half][:100], labels[half][:100] % 5) for half in (labels < 5, labels >= 5)]


@pytest.mark.parametrize(("barrier", "violation"), [("decaying", None), ("theory", 0.02), ("proportional", 1e-3)])
def test_two_tasks_on_digits(barrier, violation):
    generator = torch.Generator().manual_seed(0)
    shapes = {"hidden": (64, 8), 0: (8, 5), 1: (8, 5)}
    init = {name: torch.randn(shape, generator=generator).double() / shape[0] ** 0.5 for name, shape in shapes.items()}
    kept = {name: part.clone() for name, part in init.items()}

    def loss(x, task):
        images, labels = digits()[task]
        logits = (images @ x["hidden"]).tanh() @ x[task]
        return sip.robust_loss(torch.nn.functional.cross_entropy(logits, labels, reduction="none"), 0.05)

    step_size, steps = (0.01, 100) if barrier == "decaying" else (600 ** (-1 / 3), 600 if barrier == "theory" else 300)
    options = {"barrier": barrier, "step_size": step_size, "max_steps": steps}
    result = sip.minimize(lambda x: loss(x, 0), lambda x: loss(x, 1) - 0.5, init, **options)
    if violation is None:
        assert result.history["infeasibility"].min() > 0.5
    else:
        assert loss(result.x, 1) < 0.5 + violation and loss(result.x, 0) < 0.1
    assert_close(init, kept, rtol=0, atol=0)


def test_a_flat_violated_constraint_warns_once(warned):
    result = sip.minimize(f, lambda x: 1 + 0 * x.sum(), [0, 0], max_steps=3)
    assert len(warned("flat")) == 1 and not result.history["multiplier"].any()


def test_a_budget_in_seconds_and_a_picture():
    with torch.no_grad():
        result = sip.minimize(f, g, [3, -1], max_steps=None, max_seconds=1e-9)
    assert (result.steps, result.stop_reason) == (1, "max_seconds")
    ax = result.plot(ax=pytest.importorskip("matplotlib.figure").Figure().subplots())
    assert ax.lines[1].get_ydata().tolist() == result.history["infeasibility"].tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init": [1, math.nan]}, r"`init` is not finite at \[1\]"),
        ({"init": {}}, "`init` is empty"),
        ({"init": torch.zeros(2).half()}, "half precision"),
        ({"step_size": 0}, "`step_size` must be"),
        ({"barrier": "log"}, "`barrier` must be one of"),
        ({"barrier": "theory", "share": 0.5}, "`share` has no effect"),
        ({"barrier": "theory", "max_steps": None, "max_seconds": 1}, "Set `max_steps`"),
        ({"f": 3}, "`f` must be a function"),
        ({"f": lambda x: x}, "`f` must return one number"),
        ({"f": lambda x: x.sum().sqrt()}, "gradient is not finite"),
        ({"constraint": lambda x: x.sum().log()}, "`constraint` returned -inf"),
        ({"constraint": lambda x: x.sum().item()}, "`constraint` has no gradient in its x"),
        ({"constraint": sip.Maximum(lambda x, w: g(x), [0], step_size=1)}, "no gradient in its second argument"),
        ({"constraint": sip.Maximum(psi, [0, 0], step_size=1, project=lambda w: w[:1])}, r"`project\(y\)` must have"),
        (
            {"constraint": sip.Maximum(psi, [0, 0], step_size=1, inner_steps=lambda k: 0.5)},
            r"`inner_steps\(0\)` must be",
        ),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, FloatingPointError), match=message):
        sip.minimize(**{"f": f, "constraint": g, "init": [0, 0], **changes})


def test_bad_losses_are_named():
    with pytest.raises(ValueError, match=r"`losses` must have the shape \(n\)"):
        sip.robust_loss(torch.ones(2, 2), 1.0)
    with pytest.raises(ValueError, match="`regularization` must be a positive"):
        sip.robust_loss([1.0], 0)


def test_a_vanishing_regularization_gives_the_largest_loss():
    assert sip.robust_loss(torch.tensor([1.0, 3.0, 2.0]), 1e-60).item() == 3


def test_a_list_of_parameters_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match="named_parameters"):
        sip.minimize(f, g, list(torch.nn.Linear(2, 1).parameters()))
