import math

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy.sparse import csr_array

from hf_optim.solvers import SolverResult, birkhoff, denoiser_map, hebbian, quantum, reduction, sip, starshaped
from hf_optim.solvers.common import Run, as_array, as_number, as_tensor


@pytest.mark.parametrize(
    ("limits", "steps", "reason"), [((3,), 3, "max_steps"), ((9,), 5, "converged"), ((None, 1e-9), 1, "max_seconds")]
)
def test_a_run_ends_at_its_first_limit(limits, steps, reason):
    run, point = Run("", *limits), torch.zeros(2, dtype=torch.float64)
    for step in run:
        run.record(point=point.add_(1))
        if step == 4:
            run.stop("converged")
    summary = run.summary()
    assert (summary["steps"], summary["stop_reason"]) == (steps, reason)
    assert summary["history"]["point"][:, 0].tolist() == summary["history"]["step"].tolist() == [*range(1, steps + 1)]


@pytest.mark.parametrize("convert", [as_array, as_tensor])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones((2, 3)), r"shape \(n, n\), got \(2, 3\)"),
        (torch.ones(2), "shape"),
        (torch.tensor([[1, 2], [math.nan, 4]]), r"not finite at \[1, 0\]"),
        ([[1, 2], [3]], "array of numbers"),
        (csr_array(np.eye(2)), "sparse"),
        (np.ones((0, 0)), "empty"),
    ],
)
def test_a_bad_array_is_refused(convert, value, message):
    with pytest.raises(ValueError, match=message):
        convert("cost", value, ("n", "n"))


def test_a_callable_must_return_one_finite_number():
    with pytest.raises(ValueError, match="one number"):
        as_number("f", torch.ones(2))
    with pytest.raises(FloatingPointError, match="returned inf"):
        as_number("f", math.inf)


def star(loss):
    fan, labels = starshaped.Fan([[-1], [1]]), [1, 0, 0, 1, 0]
    return starshaped.StarshapedClassifier(fan, inside=0, loss=loss).fit([[-3], [-1], [1], [2], [3]], labels).result_


def ordering(rng):
    return np.eye(3), lambda order: order[0]


# A call of each solver, and what its picture shows first.
SOLVERS = [
    (lambda: birkhoff.minimize(lambda order: -order[0], 4), "value"),
    (lambda: birkhoff.train_network(birkhoff.OrderingNetwork(3, 3), ordering, max_steps=2, batch_size=1), "loss"),
    (lambda: denoiser_map.prox(lambda z, sigma: z / 2, [1.0], variance=1, max_steps=3), "change"),
    (lambda: hebbian.rank([1, 2], max_steps=4), "value"),
    (lambda: quantum.minimize(np.sign, [1.0], max_steps=3), "queries"),
    (lambda: quantum.solve_game([[0, 2], [3, 1]], max_steps=3), "gap"),
    (lambda: quantum.solve_lp([-1], [[1]], [1], max_sum=5, max_steps=3), "value"),
    (lambda: quantum.rank_models([[0.5, 0.7], [0.3, 0.5]]), "gap"),
    (lambda: reduction.minimize(lambda x, u: x**2 + u**2, torch.sin, 1.0, max_steps=3), "value"),
    (lambda: sip.minimize(torch.square, lambda x: x - 2, 1.0, max_steps=3), "stationarity"),
    (lambda: star("likelihood"), "value"),
    (lambda: star("zero_one"), "value"),
]


@pytest.mark.parametrize(("solve", "name"), SOLVERS)
def test_every_result_draws_its_history(solve, name):
    result = solve()
    assert isinstance(result, SolverResult) and result.stop_reason
    line = result.plot(ax=Figure().subplots()).lines[0]
    assert line.get_xdata().tolist() == result.history["step"].tolist()
    assert line.get_ydata().tolist() == result.history[name].ravel().tolist()
