import doctest
import itertools
import math
import time

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.path import Path
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils.estimator_checks import check_estimator

from hf_optim.solvers.starshaped import (
    Fan,
    StarshapedClassifier,
    StarshapedHead,
    error_bound,
    fans,
    fitting,
    plot_landscape,
    plot_rate_path,
    plot_star,
    vc_bound,
)
from hf_optim.solvers.starshaped.fitting import fit_exact, fit_likelihood

LINE, ON_LINE = Fan([[-1], [1]]), np.array([[-4.0], [-3], [-2], [-1], [1], [2], [3], [4]])
CUBE = np.array(list(itertools.product((-1, 1), repeat=4)))
FANS = {
    "line": LINE,
    "kite": Fan.kite(5),
    "type_b": Fan.type_b(3),
    "regular": Fan.regular(7),
    "plane": Fan([[0, -3], [2, 0.1], [-1, 0], [1, 5]]),
    "hull": Fan(np.random.default_rng(0).normal(size=(20, 3))),
    "cube": Fan(CUBE),
}
RADII = np.tile([0.9, 0.35], 4)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def disc(count=500, seed=0, flipped=0.1):
    """The paper's experiment, labelled by a polygon and not by a fan."""
    rng, angles = np.random.default_rng(seed), np.arange(8) * np.pi / 4
    points = np.sqrt(rng.random(count)) * np.exp(2j * np.pi * rng.random(count))
    points = np.c_[points.real, points.imag]
    labels = ~Path(RADII[:, None] * np.c_[np.cos(angles), np.sin(angles)]).contains_points(points)
    return points, (labels ^ (rng.random(count) < flipped)).astype(int)


def errors(fan, points, labels, a):
    return int(((fan.coefficients(points) @ a > 1) != labels).sum())


@pytest.mark.parametrize("module", [fans, fans, fitting])
def test_the_docstrings_examples(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed


@pytest.mark.parametrize("fan", FANS.values(), ids=FANS)
def test_coefficients_are_sparse_not_negative_and_give_the_point_back(fan):
    count, dimension = fan.rays.shape
    points = np.r_[normal(200, dimension), normal(50, dimension).round(), np.zeros((1, dimension))]
    rows = fan.coefficients(points).toarray()
    assert rows.min() >= 0 and (rows > 0).sum(1).max() == dimension
    assert_allclose(rows @ fan.rays, points, atol=1e-10)
    assert_allclose(fan.coefficients(2.5 * points).toarray(), 2.5 * rows, atol=1e-10)
    assert_allclose(fan.coefficients(fan.rays).toarray(), np.eye(count), atol=1e-10)


def test_the_standard_fans_agree_with_their_cones_written_out():
    points, type_b = normal(100, 3), Fan.type_b(3)
    places = {tuple(ray): place for place, ray in enumerate(type_b.rays)}
    chains = [
        [places[tuple(np.where(np.array(order) >= level, signs, 0))] for level in range(3)]
        for signs in itertools.product((-1, 1), repeat=3)
        for order in itertools.permutations(range(3))
    ]
    for fan, cones in ((type_b, chains), (Fan.kite(3), None), (Fan.regular(9), None)):
        general, own = Fan(fan.rays, cones), points[:, : fan.rays.shape[1]]
        assert general._cone_count == fan._cone_count
        assert_allclose(general.coefficients(own).toarray(), fan.coefficients(own).toarray(), atol=1e-12)


@pytest.mark.parametrize(
    ("labels", "expected"), [([0, 1, 1, 1, 1, 1, 0, 0], (0.927, 0.476)), ([1, 1, 1, 0, 0, 0, 1, 1], (1.5835, 0.6896))]
)
def test_the_examples_on_the_line(labels, expected):
    slow, fast, fitted = (
        StarshapedClassifier(LINE, center="origin", whiten=False, rate=rate).fit(ON_LINE, labels)
        for rate in (0.5, 2, None)
    )
    assert slow.a_ == pytest.approx(expected, abs=5e-4) and slow.result_.uniqueness.is_unique
    assert fast.a_ == pytest.approx(slow.a_ / 4)
    assert (fitted.score(ON_LINE, labels) == 1) == (fit_exact(LINE, ON_LINE, labels).value == 0) == (labels[0] == 1)


@pytest.mark.parametrize("ridge", [0, 3])
@pytest.mark.parametrize("scale", [1e-5, 1, 1e5])
@pytest.mark.parametrize("fan", [Fan.regular(40), Fan.type_b(3), Fan.kite(20)], ids=repr)
def test_the_fit_meets_the_optimality_conditions(fan, scale, ridge):
    points = normal(400, fan.rays.shape[1])
    labels = np.linalg.norm(points, axis=1) + normal(400, seed=1) / 2 > len(points.T) ** 0.5 * 0.9
    result = fit_likelihood(fan, scale * points, labels, ridge=ridge * scale**2)
    a = torch.tensor(result.x * scale / 0.7, requires_grad=True)
    scores = 0.7 * torch.tensor(fan.coefficients(points).toarray()) @ a
    value = (1 - (-scores[labels]).exp()).log().sum() - scores[~labels].sum() - ridge / 2 * (0.7 * a).square().sum()
    value.backward()
    assert result.stop_reason == "converged" and result.value == pytest.approx(value.item())
    assert a.grad.max() < 1e-3 and (a.grad * a).abs().max() < 1e-3
    assert (np.diff(result.history["value"]) >= 0).all() and result.history["step"][-1] == result.steps


def test_the_uniqueness_test_names_what_the_data_leaves_open():
    points, labels = [[1, 0], [2, 0], [0, 1], [-1, 0], [0, 0]], [0, 1, 1, 0, 1]
    result = fit_likelihood(Fan.kite(2), points, labels)
    assert list(vars(result.uniqueness).values()) == [False, False, 2, 2, [1], [2], [3]]
    assert result.x[0] == pytest.approx(math.log(3) / 2) and result.x[1] > 1e5 and result.x[2] < 1e-6
    assert math.isfinite(result.value) and fit_likelihood(Fan.kite(2), points, labels, ridge=1).x[1] < 1
    # Every ray is touched from both sides, but only on the diagonals.
    diagonal = np.array([[1, 1], [-1, -1]])
    found = fit_likelihood(Fan.kite(2), np.r_[diagonal, 3 * Fan.kite(2).rays], [0, 0, 1, 1, 1, 1]).uniqueness
    assert list(vars(found).values()) == [True, False, 2, 4, [], [], []]


def test_the_papers_experiment():
    accuracies = []
    for seed in range(10):
        points, labels = disc(seed=seed)
        fits = (StarshapedClassifier(center="origin", whiten=False, rate=rate) for rate in (1, None))
        accuracies.append([fit.fit(points, labels).score(points, labels) for fit in fits])
    at_one, at_best = np.mean(accuracies, 0)
    assert 0.81 < at_one < at_best == pytest.approx(0.852, abs=0.02)  # the paper's figure; the flips allow 0.9


def test_the_rays_are_shattered_and_one_more_point_is_not():
    fan = Fan.regular(4)
    more = np.r_[fan.rays, [[0.3, 0.4]]]
    for labels in itertools.product((0, 1), repeat=vc_bound(fan)):
        assert errors(fan, fan.rays, labels, 0.99 + 0.02 * np.array(labels)) == 0
        assert fit_exact(fan, fan.rays, labels).value == 0
    assert fit_exact(fan, more, [0, 0, 0, 0, 1]).lower_bound == 1


def test_the_bounds():
    fan = Fan.regular(8)
    assert error_bound(fan, 5000, 0.1) == pytest.approx(0.1 + 0.15428 + 0.01731, abs=1e-4)
    assert error_bound(fan, 5, 0) == error_bound(fan, 20, 0.5) == 1
    free = vc_bound(fan, free_center=True)
    assert [2**m <= (16 * math.e * m * 24 / 10) ** 10 for m in (free, free + 1)] == [True, False]
    assert error_bound(fan, 5000, 0.1, free_center=True) > 0.5


def fewest_errors(rows, labels):
    """Just off every vertex of the arrangement of lines in the positive quadrant."""
    lines, heights = np.r_[rows, np.eye(2), np.eye(2)], np.r_[np.ones(len(rows)), 0, 0, 1e6, 1e6]
    candidates = [
        np.linalg.solve(lines[pair], heights[pair] + shift)
        for pair in map(list, itertools.combinations(range(len(lines)), 2))
        for shift in itertools.product((-1e-7, 1e-7), repeat=2)
        if np.linalg.det(lines[pair])
    ]
    return min(((rows @ a > 1) != labels).sum() for a in candidates if a.min() > 0)


@pytest.mark.parametrize("seed", range(6))
def test_the_exact_fit_finds_the_best_chamber(seed):
    points, labels = np.exp(1.5 * normal(18, 2, seed=seed)) * 10.0 ** (2 * seed - 5), normal(18, seed=9 + seed) > 0
    result = fit_exact(Fan.kite(2), points, labels)
    assert result.stop_reason == "converged" and result.x.min() > 0
    assert result.value == result.lower_bound == errors(Fan.kite(2), points, labels, result.x)
    assert result.value == fewest_errors(points / points.max(), labels)


def test_the_exact_fit_handles_separable_and_contradictory_points():
    points, labels = disc(200, flipped=0)
    assert StarshapedClassifier(center="origin", whiten=False, loss="zero_one").fit(points, labels).result_.value == 0
    assert fit_exact(LINE, [[1], [1], [0], [-2]], [0, 1, 1, 0]).value == 2


def test_a_false_claim_of_the_programme_is_cut_off(monkeypatch):
    solve, cuts = fitting._fewest_errors, []

    def careless(inside, outside, conflicts, seconds):
        cuts.append(len(conflicts))
        return solve(inside, outside, conflicts, seconds) if conflicts else (np.ones(8, bool), 0, True)

    monkeypatch.setattr(fitting, "_fewest_errors", careless)
    result = fit_exact(LINE, ON_LINE, [0, 1, 1, 1, 1, 1, 0, 0])
    assert (cuts, result.value, result.history["lower_bound"].tolist()) == ([0, 1], 3, [0, 3])


def test_a_fit_that_runs_out_of_budget_says_so_and_keeps_its_best():
    points, labels = disc()
    with pytest.warns(ConvergenceWarning, match="max_seconds"):
        exact = StarshapedClassifier(loss="zero_one", max_seconds=1e-6).fit(points, labels)
    assert exact.score(points, labels) >= StarshapedClassifier().fit(points, labels).score(points, labels)
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        assert StarshapedClassifier(max_steps=2).fit(points, labels).result_.steps == 2


def test_scikit_learns_checks_pass():
    results = check_estimator(StarshapedClassifier(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("inside", ["a", "b"])
def test_either_class_may_be_inside_in_any_units(inside):
    points, labels = disc()
    moved, names = points * [1e4, 1e-3] + [5, -2], np.where(labels == (inside == "b"), "a", "b")
    plain, fitted = StarshapedClassifier().fit(points, labels), StarshapedClassifier(inside=inside).fit(moved, names)
    scores, column = fitted.star_score(moved), "ab".index(inside)
    assert_allclose(scores, plain.star_score(points), rtol=1e-4)
    assert_allclose(fitted.star_score(fitted.vertices_), 1)
    assert_allclose(np.cov(moved[labels == 0] @ fitted.whitening_, rowvar=False, ddof=0), np.eye(2), atol=1e-9)
    assert ((fitted.predict(moved) == inside) == (scores <= 1)).all()
    assert ((fitted.predict(moved) == "b") == (fitted.decision_function(moved) > 0)).all()
    assert_allclose(fitted.predict_proba(moved)[:, column], 2**-scores)
    other_rate = StarshapedClassifier(inside=inside, rate=5).fit(moved, names)
    own = other_rate.likelihood_proba(moved)
    assert_allclose(own, fitted.likelihood_proba(moved))
    assert np.log(own[np.arange(500), (names == "b") * 1]).sum() == pytest.approx(fitted.result_.value)


def test_a_star_for_each_of_several_classes():
    classes = np.arange(150) % 3
    points = normal(150, 3) + 6 * np.eye(3)[classes]
    assert OneVsRestClassifier(StarshapedClassifier(inside=1)).fit(points, classes).score(points, classes) > 0.97


@pytest.mark.parametrize("name", ["kite", "type_b", "hull"])
def test_the_head_has_the_estimators_scores_and_true_gradients(name):
    points = normal(300, FANS[name].rays.shape[1])
    labels = np.linalg.norm(points, axis=1) + normal(300, seed=1) > 1.5
    fitted = StarshapedClassifier(FANS[name]).fit(points, labels)
    head, inputs = StarshapedHead.from_estimator(fitted).double(), torch.tensor(points)
    assert_allclose(head(inputs.view(30, 10, -1)).detach().ravel(), fitted.star_score(points), rtol=1e-4)
    assert -300 * head.loss(head(inputs), torch.tensor(labels)).item() == pytest.approx(fitted.result_.value)
    assert torch.autograd.gradcheck(head, inputs[:4].requires_grad_())


def test_the_head_learns_its_centre_and_projection():
    torch.manual_seed(0)
    features = torch.randn(400, 6)
    labels, head = (features[:, :2] - 0.5).norm(dim=1) > 1.2, StarshapedHead(Fan.regular(6), in_features=6)
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        head.loss(head(features), labels).backward()
        optimizer.step()
    assert ((head(features) > 1) == labels).float().mean() > 0.85
    assert head.loss(head(head.center[None]), torch.ones(1)).isfinite()
    assert head.bfloat16()(features.bfloat16()).dtype == torch.float32


def test_the_pictures_show_what_the_estimator_does():
    points, labels = disc(200)
    fitted, axes = StarshapedClassifier().fit(points, labels), Figure().subplots(1, 4)
    outline = Path(plot_star(fitted, points, labels, ax=axes[0]).patches[0].get_xy())
    assert (outline.contains_points(points) == (fitted.predict(points) == 0)).all()

    mesh = plot_landscape(fitted, points, labels, rays=(2, 5), ax=axes[1]).collections[0]
    a, centred = fitted.a_.copy(), (points - fitted.center_) @ fitted.whitening_
    a[[2, 5]] = mesh.get_coordinates()[20:22, 90:92].mean((0, 1))
    assert mesh.get_array()[20, 90] == errors(fitted.fan_, centred, labels, a)
    levels = plot_landscape(fitted, points, labels, loss="likelihood", ax=axes[2]).collections[0].levels
    assert levels[-1] == pytest.approx(fitted.result_.value, abs=0.01)

    path = plot_rate_path(fitted, points, labels, rates=[0.5, 2], rays=(0, 1), ax=axes[2]).lines[-1].get_xydata()
    assert_allclose(path[1], StarshapedClassifier(rate=2).fit(points, labels).a_[:2])
    left_out, let_in, both = (line.get_ydata() for line in plot_rate_path(fitted, points, labels, ax=axes[3]).lines[:3])
    assert (np.diff(left_out) <= 0).all() and (np.diff(let_in) >= 0).all()
    assert 0 <= both.min() - (fitted.predict(points) != labels).sum() <= 2


def test_the_landscape_of_a_collapsed_ray_shows_where_the_loss_changes():
    points, labels = [[-2.0], [-1], [1], [3]], [1, 1, 0, 1]
    fitted = StarshapedClassifier(LINE, center="origin", whiten=False).fit(points, labels)
    axes = plot_landscape(fitted, points, labels, ax=Figure().subplots())
    assert fitted.result_.uniqueness.collapsed_rays == [0]
    assert np.ptp(axes.collections[0].get_array()[0]) == 2 and axes.lines[0].get_marker() == ">"


def test_by_default_the_surrounded_class_is_inside_whatever_its_name():
    points = normal(200, 2)
    labels = np.where(np.linalg.norm(points, axis=1) < 1, "ours", "other")
    fitted = StarshapedClassifier().fit(points, labels)
    assert fitted.inside_ == "ours" and fitted.score(points, labels) > 0.9
    assert StarshapedClassifier(inside="other").fit(points, labels).inside_ == "other"
    assert not StarshapedClassifier().fit(points, labels == "other").inside_


def test_the_head_takes_double_features_and_plain_labels():
    points, labels = disc(40)
    fitted = StarshapedClassifier().fit(points, labels)
    head = StarshapedHead.from_estimator(fitted)
    loss = head.loss(head(torch.tensor(points)), labels.tolist())
    assert -40 * loss.item() == pytest.approx(fitted.result_.value, rel=1e-4)


@pytest.mark.parametrize("progress", [True, False])
def test_the_exact_fit_shows_its_time_while_the_programme_runs(monkeypatch, capsys, progress):
    shown, milp = [], fitting.milp

    def slow(*args, **kwargs):
        deadline = time.monotonic() + (10 if progress else 0.1)
        while not any(shown) and time.monotonic() < deadline:
            time.sleep(0.01)
            shown.append(capsys.readouterr().err)
        return milp(*args, **kwargs)

    monkeypatch.setattr(fitting, "milp", slow)
    monkeypatch.setattr(fitting, "_TICK_SECONDS", 0.01)
    fit_exact(LINE, ON_LINE, [0, 1, 1, 1, 1, 1, 0, 0], progress=progress)
    assert any(shown) == progress


def fit(**options):
    return StarshapedClassifier(**options).fit(*disc(40))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Fan([[1, 0], [0, 1], [-1, 0]]), "do not surround the origin"),
        (lambda: Fan([[1, 0], [2, 0], [0, 1], [-1, -1]]), "is in no cone"),
        (lambda: Fan([[1], [2]]), "must tile the space"),
        (lambda: Fan([[1], [0]]), "Ray 1 is zero"),
        (lambda: Fan(Fan.kite(2).rays, [[0, 1], [1, 2], [2, 3]]), "exactly one cone on each side"),
        (lambda: Fan(Fan.kite(2).rays, [[0, 2], [1, 3]]), "not independent"),
        (lambda: Fan(Fan.kite(2).rays, [[0, 4]]), "from 0 to 3"),
        (lambda: Fan(Fan.regular(5).rays, [[i, (i + 2) % 5] for i in range(5)]), "cover it 2 times"),
        (lambda: Fan(normal(30, 7)), "limit is 6. Give the `cones`"),
        (lambda: Fan.type_b(8), "limit is 7"),
        (lambda: Fan.kite(3000), "limit is 4,096"),
        (lambda: Fan.regular(2), "at least 3"),
        (lambda: LINE.coefficients([[1, 2]]), r"`points` must have the shape \(points, 1\)"),
        (lambda: LINE.coefficients([[1], [math.inf]]), r"`points` is not finite at \[1, 0\]"),
        (lambda: vc_bound("kite"), "`fan` must be a Fan"),
        (lambda: fit_exact(Fan.regular(8), *disc(1001)), "limit is 1,000"),
        (lambda: error_bound(LINE, 10, 3), "`training_error` must be a number from 0 to 1"),
        (lambda: fit(fan=Fan.kite(3)), "has 3 dimensions, but X has 2"),
        (lambda: fit(inside=2), "`inside` must be one of 0, 1"),
        (lambda: fit(center=[0]), r"`center` must have the shape \(2\)"),
        (lambda: fit(loss="zero_one", rate=1), "`rate` and `ridge`"),
        (lambda: plot_landscape(fit(), *disc(40), rays=(1, 8)), "two different indices from 0 to 7"),
        (lambda: plot_star(fit(), disc(40)[0], ["a"] * 40), r"one of the labels \[0, 1\]"),
        (lambda: StarshapedHead(LINE)(torch.ones(3, 2)), "takes 1 features"),
        (lambda: StarshapedHead(LINE).loss(torch.ones(2), torch.ones(2, 1)), "in the shape of the scores"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
