import doctest
import math

import numpy as np
import pytest
import torch
from scipy.linalg import eigh
from sklearn.linear_model import LogisticRegression, Ridge
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

from hf_optim.solvers.reduction import (
    InnerMinimum,
    curvature,
    descent,
    head_loss,
    mappings,
    minimize,
    precondition,
    solve_head,
)


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def paper(x, u):
    return x**2 + 2 * (u - x) ** 2


def bowl(x, u):
    return (x.square().sum() + u.square().sum()) / 2


@pytest.mark.parametrize("module", [descent, mappings, mappings])
def test_the_docstrings_examples(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed


@pytest.mark.parametrize(
    ("mapping", "second", "metric"),
    [(lambda x: x, 2, 2), (torch.zeros_like, 6, 1), (lambda x: x + 2 * x.sin(), 18, 10)],
)
def test_the_papers_example(mapping, second, metric):
    found = curvature(paper, mapping, 0.0)
    assert found.joint.eigenvalues == pytest.approx([5 - 17**0.5, 5 + 17**0.5])
    assert [found.reduced.largest, found.preconditioned.largest] == pytest.approx([second, second / metric])
    assert precondition(mapping, 0.0, 1.0).item() == pytest.approx(1 / metric)
    result = minimize(paper, mapping, 0.3)
    assert result.stop_reason == "converged" and abs(result.x) < 1e-6 and (np.diff(result.history["value"]) < 0).all()


def test_the_tied_mapping_lands_on_the_minimum_in_one_step():
    init = torch.tensor(3.0)
    result = minimize(paper, lambda x: x, init, step_size=1.0)
    assert (result.x, result.eliminated, result.steps, init) == (0, 0, 1, 3)
    assert result.history["value"].tolist() == [9, 0] and result.x.dtype == torch.float32


def test_theorems_one_and_three_hold_on_random_quadratics():
    for seed in range(100):
        root, slope = normal(6, 6, seed=seed), normal(2, 4, seed=1000 + seed)
        matrix = root @ root.T + 0.1 * torch.eye(6)
        values, vectors = torch.linalg.eigh(matrix)
        tangent = torch.linalg.qr(torch.cat([torch.eye(4), slope])).Q
        gain = 1 - (tangent.T @ vectors).square().sum(0)  # 2ε − ε², where the projection has the norm 1 − ε

        def f(x, u, matrix=matrix):
            return torch.cat([x, u]) @ matrix @ torch.cat([x, u]) / 2

        found = curvature(f, slope.matmul, normal(4))
        assert found.preconditioned.largest <= values[-1] - (values[-1] - values[-2]) * gain[-1] + 1e-9
        assert found.preconditioned.smallest >= values[0] + (values[1] - values[0]) * gain[0] - 1e-9
        assert found.preconditioned.condition_number < found.joint.condition_number


def test_a_steep_mapping_hurts_without_the_metric():
    found = curvature(bowl, lambda x: 10 * x[:1], [0.0, 0.0])
    assert [spectrum.condition_number for spectrum in vars(found).values()] == pytest.approx([1, 101, 1])
    assert minimize(bowl, lambda x: 10 * x[:1], [1.0, 1.0], step_size=1).steps == 1
    plain = minimize(bowl, lambda x: 10 * x[:1], [1.0, 1.0], method="gradient", step_size=1 / 101, max_steps=50)
    assert plain.stop_reason == "max_steps" and plain.x[1] == pytest.approx((100 / 101) ** 50)


@pytest.mark.parametrize("method", ["cg", "woodbury", "dense"])
@pytest.mark.parametrize("size", [3, 9])
def test_each_solve_gives_the_step_of_the_formula(method, size):
    x, matrix = normal(6), normal(size, 6, seed=1)

    def mapping(x):
        return (matrix @ x).sin()

    slope, gradient = jacobian(mapping, x), jacobian(lambda x: bowl(x, mapping(x)), x)
    expected = torch.linalg.solve(torch.eye(6) + slope.T @ slope, gradient)
    options = {"method": method, "cg_tolerance": 1e-12 if method == "cg" else None}
    with torch.no_grad():
        assert_close(precondition(mapping, x, gradient, **options), expected)
    result = minimize(bowl, mapping, x, step_size=0.1, max_steps=1, **options)
    assert_close(result.x, x - 0.1 * expected)


def test_the_metric_of_a_constant_a_projection_and_a_small_slope():
    x, gradient, basis = normal(5), normal(5, seed=1), torch.linalg.qr(normal(5, 2)).Q
    projector = basis @ basis.T
    assert_close(precondition(lambda x: torch.ones(3), x, gradient), gradient)
    assert_close(
        precondition(lambda x: projector @ x + 1, x, gradient, max_cg_steps=2), gradient - projector @ gradient / 2
    )
    assert_close(precondition(lambda x: 0.1 * x, x, gradient), gradient / 1.01)


def test_a_million_tied_weights_need_no_matrix():
    x = {"a": torch.ones(1000, 1000), "b": torch.ones(2)}
    direction = precondition(lambda x: {"tied": x["a"].T}, x, x)
    assert_close(direction, {"a": x["a"] / 2, "b": x["b"]}, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match=r"limit is 4,096\. Use 'cg'"):
        precondition(lambda x: x["a"], x, x, method="woodbury")
    with pytest.raises(ValueError, match=r"limit is 4,096\. Ask for the largest"):
        curvature(lambda x, u: u.sum(), lambda x: x["b"], x)


def test_the_spectra_of_a_curved_mapping_by_matrices_and_by_lanczos():
    x, matrix = normal(12), normal(5, 12, seed=1) / 3

    def mapping(x):
        return (matrix @ x).tanh()

    def f(x, u):
        return (x.square() * torch.arange(12)).sum() + (u - 2).pow(4).sum() + x[0] * u[0]

    slope, second = jacobian(mapping, x), hessian(lambda x: f(x, mapping(x)), x)
    dense, top = curvature(f, mapping, x), curvature(f, mapping, x, top=2)
    assert dense.preconditioned.eigenvalues == pytest.approx(eigh(second, np.eye(12) + (slope.T @ slope).numpy())[0])
    for name, spectrum in vars(top).items():
        assert spectrum.eigenvalues == pytest.approx(getattr(dense, name).eigenvalues[-2:], rel=1e-6)


def test_flat_directions_do_not_count_and_a_saddle_has_no_condition_number():
    flat = curvature(lambda x, u: x[0] ** 2 + 3 * u**2, lambda x: x[0], [0.0, 0.0])
    assert (flat.joint.smallest, flat.joint.condition_number) == pytest.approx((2, 3))
    assert math.isnan(curvature(lambda x, u: x**2 - u**2, torch.zeros_like, 0.0).joint.condition_number)


@pytest.mark.parametrize("size", [3, 70])
def test_an_inner_minimum_has_the_derivatives_of_its_closed_form(size):
    x, matrix, weights = normal(2), normal(size, 2, seed=1) / 2, normal(size, seed=2)
    inner = InnerMinimum(lambda x, u: (u.cosh() - u * (matrix @ x)).sum(), torch.zeros(size).double())
    assert_close(inner(x), (matrix @ x).asinh())
    for derivative in (jacobian, hessian):
        assert_close(
            derivative(lambda x: inner(x) @ weights, x), derivative(lambda x: (matrix @ x).asinh() @ weights, x)
        )


def test_an_inner_minimum_leaves_a_concave_start_and_serves_another_objective():
    inner = InnerMinimum(lambda x, u: (u["w"] ** 2 - x.exp()) ** 2, {"w": 0.1})
    result = minimize(lambda x, u: (u["w"] - 3) ** 2, inner, 0.0)
    assert result.stop_reason == "converged" and result.x.item() == pytest.approx(math.log(9), abs=1e-5)


def test_an_inner_objective_without_a_strict_minimum_is_refused():
    with pytest.raises(FloatingPointError, match="not converged in 5 steps"):
        InnerMinimum(lambda x, u: x * u, 0.0, max_steps=5)(torch.tensor(1.0))
    with pytest.raises(FloatingPointError, match="not positive definite"):
        minimize(bowl, InnerMinimum(lambda x, u: (u[0] - x) ** 2, [0.0, 0.0]), 1.0)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [8, 50])
def test_the_head_is_scikit_learns(rows, bias):
    features, targets, classes = normal(rows, 12) + 2, normal(rows, 2, seed=1), torch.arange(rows) % 3
    peers = (
        (targets, Ridge(rows * 0.01, fit_intercept=bias)),
        (classes, LogisticRegression(C=1 / (rows * 0.01), fit_intercept=bias, solver="newton-cg", tol=1e-10)),
    )
    for labels, peer in peers:
        peer.fit(features.numpy(), labels.numpy())
        head = solve_head(features, labels, ridge=0.01, bias=bias)
        layer = torch.nn.Linear(12, len(peer.coef_), bias=bias).double()
        layer.load_state_dict(head)
        assert_close(layer.weight, torch.tensor(peer.coef_), atol=1e-6, rtol=0)
        if bias:
            assert_close(layer.bias, torch.tensor(peer.intercept_), atol=1e-6, rtol=0)
        far = {name: value + 1 for name, value in head.items()}
        assert_close(solve_head(features, labels, ridge=0.01, bias=bias, init=far), head)


@pytest.mark.parametrize("targets", [normal(5, seed=1), torch.tensor([0, 1, 2, 0, 1])])
def test_the_head_is_twice_differentiable_in_the_features(targets):
    def flat(features):
        return torch.cat([value.ravel() for value in solve_head(features, targets, ridge=0.1).values()])

    features = normal(5, 2).requires_grad_()
    assert gradcheck(flat, features, fast_mode=True) and gradgradcheck(flat, features, fast_mode=True)


class TestVariableProjection:
    """A 3-4-2 tanh network on 60 points."""

    inputs, teacher = normal(60, 3), normal(3, 4, seed=1)
    targets = (inputs @ teacher).tanh() @ normal(4, 2, seed=2) + 0.1 * normal(60, 2, seed=3)

    def f(self, x, head):
        return head_loss((self.inputs @ x).tanh(), head, self.targets) + 1e-3 / 2 * x.square().sum()

    def mapping(self, x):
        return solve_head((self.inputs @ x).tanh(), self.targets, bias=False)

    def test_the_head_may_be_detached_and_no_other_does_better(self):
        x, head = self.teacher, self.mapping(self.teacher)
        full = jacobian(lambda x: self.f(x, self.mapping(x)), x)
        assert_close(jacobian(lambda x: self.f(x, head), x), full, atol=1e-13, rtol=0)
        others = ({"weight": head["weight"] + 10.0 ** -(seed % 5) * normal(2, 4, seed=seed)} for seed in range(30))
        assert all(self.f(x, other) > self.f(x, head) for other in others)

    @pytest.mark.parametrize("is_generic", [False, True])
    def test_the_reduced_hessian_is_the_schur_complement(self, is_generic):
        both = torch.cat([self.teacher.ravel(), self.mapping(self.teacher)["weight"].ravel()])
        whole = hessian(lambda z: self.f(z[:12].view(3, 4), {"weight": z[12:].view(2, 4)}), both)
        schur = whole[:12, :12] - whole[:12, 12:] @ torch.linalg.solve(whole[12:, 12:], whole[12:, :12])
        mapping = InnerMinimum(self.f, {"weight": torch.zeros(2, 4).double()}) if is_generic else self.mapping
        found = curvature(self.f, mapping, self.teacher).reduced.eigenvalues
        assert found == pytest.approx(np.linalg.eigvalsh(schur), abs=1e-10)

    def test_the_minimum_is_better_conditioned_after_the_reduction(self):
        result = minimize(self.f, self.mapping, self.teacher, method="gradient", tolerance=1e-4)
        joint, *reduced = (each.condition_number for each in vars(curvature(self.f, self.mapping, result.x)).values())
        assert result.stop_reason == "converged" and 2 * max(reduced) < joint
        assert_close(result.eliminated, self.mapping(result.x))


@pytest.mark.parametrize("size", [2, 100])
def test_an_inner_saddle_is_not_taken_for_a_minimum(size):
    mapping = InnerMinimum(lambda x, u: u[1:].square().sum() + (u[0] ** 2 - x) ** 2, [0.0] + [1.0] * (size - 1))
    with pytest.raises(FloatingPointError, match="move `init`"):
        mapping(torch.tensor(1.0))


def test_a_tiny_inner_variable_is_solved_to_the_end():
    mapping = InnerMinimum(lambda x, u: x * u - u.log(), init=1e-12)
    assert mapping(torch.tensor(3.0)).item() == pytest.approx(1 / 3)


def test_flat_directions_are_counted():
    def steep(x, u):
        return x**2 + 1e4 * u**2

    single, double = (curvature(steep, torch.zeros_like, x).joint for x in (torch.tensor(0.0), 0.0))
    assert (single.flat_directions, double.flat_directions, double.condition_number) == (1, 0, pytest.approx(1e4))
    assert curvature(lambda x, u: (x + u).sum(), torch.clone, normal(5), top=2).reduced.largest == 0


def test_a_gradients_names_may_come_in_any_order():
    found = precondition(lambda x: x["a"], {"a": 1.0, "b": 2.0}, {"b": 6.0, "a": 4.0})
    assert (found["a"].item(), found["b"].item()) == pytest.approx((2, 6))


def test_a_single_precision_head_scores_an_array():
    assert head_loss(np.ones((2, 3)), {"weight": torch.ones(1, 3)}, [1.0, 5.0], ridge=0).item() == 2


def test_the_search_steps_back_into_the_domain_and_stalls_at_rounding():
    result = minimize(lambda x, u: 30 * x - u, torch.log, 0.9, method="gradient", tolerance=0)
    assert result.stop_reason in ("stalled", "converged") and result.x.item() == pytest.approx(1 / 30)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: minimize(paper, torch.sin, [math.nan]), ValueError, r"`init` is not finite at \[0\]"),
        (lambda: minimize(paper, torch.sin, [1.0, 2.0]), ValueError, "`f` must return a tensor of one element"),
        (lambda: minimize(lambda x, u: x.detach(), torch.sin, 1.0), ValueError, "without a gradient"),
        (lambda: minimize(paper, lambda x: x.item(), 1.0), ValueError, "`mapping` must return a tensor"),
        (lambda: minimize(paper, torch.log, -1.0), FloatingPointError, "`mapping` returned a value that is not finite"),
        (lambda: minimize(paper, torch.clone, 1.0, step_size=1e30), FloatingPointError, "Lower `step_size`"),
        (lambda: minimize(lambda x, u: u, torch.sqrt, 0.0), FloatingPointError, "gradient is not finite"),
        (lambda: minimize(paper, torch.sin, 1.0, method="lu"), ValueError, "`method` must be one of"),
        (
            lambda: minimize(paper, torch.sin, 1.0, method="gradient", max_cg_steps=3),
            ValueError,
            "`max_cg_steps` has no",
        ),
        (
            lambda: precondition(torch.sin, 1.0, 1.0, method="dense", cg_tolerance=1),
            ValueError,
            "`cg_tolerance` has no",
        ),
        (lambda: minimize(paper, 0.0, 1.0), ValueError, "`mapping` must be a function"),
        (lambda: precondition(torch.sin, [1.0], [1.0, 2.0]), ValueError, "`gradient` must have the shapes of `x`"),
        (lambda: minimize(paper, lambda x: 2 * x.detach(), 1.0, step_size=0.1), ValueError, "has no gradient"),
        (lambda: minimize(bowl, lambda x: x.detach().sin(), 1.0), ValueError, "has no gradient"),
        (lambda: precondition(torch.sqrt, 0.0, 1.0), FloatingPointError, "Jacobian of `mapping` is not finite"),
        (lambda: precondition(torch.sqrt, 0.0, 1.0, method="dense"), FloatingPointError, "Jacobian of `mapping`"),
        (lambda: curvature(bowl, torch.sin, [1.0, 2.0], top=1, zero_below=0.1), ValueError, "the whole spectrum"),
        (lambda: head_loss(normal(2, 3), {"weight": normal(2, 3)}, [-100, 1]), ValueError, "from 0 to 1"),
        (lambda: head_loss(normal(2, 4), {"weight": normal(2, 3)}, [0, 1]), ValueError, r"shape \(rows, 3\)"),
        (lambda: head_loss(normal(2, 3), torch.nn.Linear(3, 2), [0, 1]), ValueError, "state_dict"),
        (lambda: solve_head(1e200 * normal(3, 2), [0, 1, 1]), FloatingPointError, "`ridge=0.001`. Raise it"),
        (lambda: curvature(paper, torch.sin, 1.0, top=1), ValueError, "`top` must be below"),
        (lambda: solve_head(normal(3, 2), [0, 2, 2]), ValueError, r"hold \[0, 2\]. Renumber"),
        (lambda: solve_head(normal(3, 2), [0.5, 1.0]), ValueError, r"`targets` must have the shape \(3\)"),
        (lambda: solve_head(normal(3, 2), [0, 1, 1], ridge=0), ValueError, "`ridge` must be a positive"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
