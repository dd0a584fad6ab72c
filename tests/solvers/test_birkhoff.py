"""The decomposition, the extension, its rounding and the network."""

from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from hf_optim.solvers import birkhoff
from hf_optim.solvers.birkhoff.extension import cheapest, frank_wolfe_step

N = 5
ROWS = np.arange(N)


def stochastic(seed, n=N, mask=None):
    return birkhoff.sinkhorn(np.random.default_rng(seed).normal(size=(n, n)), mask=mask)


def table(seed):
    """An objective without any structure."""
    values = dict(zip(permutations(range(N)), np.random.default_rng(seed).normal(size=120), strict=True))
    return lambda p: values[tuple(p)]


def by_enumeration(matrix, score):
    """Visit all permutations in falling order of score, with autograd following."""
    terms = []
    for p in sorted(permutations(range(N)), key=lambda p: -score[ROWS, p].sum()):
        if (weight := matrix[ROWS, list(p)].min()) > 1e-12:
            matrix = matrix - weight * torch.eye(N).double()[list(p)]
            terms.append((list(p), weight))
    return terms


@pytest.mark.parametrize("seed", range(3))
def test_the_terms_are_those_of_an_enumeration_and_rebuild_the_matrix(seed):
    matrix, score = stochastic(seed), birkhoff.score_matrix(N, seed=seed)
    found, (expected, weights) = birkhoff.decompose(matrix, score), zip(*by_enumeration(matrix, score), strict=True)
    assert found.permutations.tolist() == list(expected)
    assert len(expected) == (N - 1) ** 2 + 1
    np.testing.assert_allclose(found.weights, weights, atol=1e-15)
    np.testing.assert_allclose(np.tensordot(found.weights, np.eye(N)[found.permutations], 1), matrix, atol=1e-14)
    assert birkhoff.decompose(matrix, score, max_terms=4).permutations.tolist() == list(expected[:4])


def test_each_term_of_a_larger_masked_matrix_is_scipys_assignment():
    left, score = stochastic(0, 14, birkhoff.tree_mask(8)).numpy(), 100 * birkhoff.score_matrix(14) - 50
    found = birkhoff.decompose(left, score)
    for permutation, weight in zip(found.permutations, found.weights, strict=True):
        assert permutation.tolist() == linear_sum_assignment(np.where(left > 1e-12, -score, np.inf))[1].tolist()
        left = left - weight * np.eye(14)[permutation]
    assert np.abs(left).max() < 1e-11


@pytest.mark.parametrize("max_terms", [None, 2, 5])
def test_value_and_gradient_agree_with_autograd_and_finite_differences(max_terms):
    f, matrix, score = table(0), stochastic(1).requires_grad_(), birkhoff.score_matrix(N)
    terms = by_enumeration(matrix, score)[:max_terms]
    expected = sum(weight * f(p) for p, weight in terms) / sum(weight for _, weight in terms)
    value = birkhoff.extension(f, matrix, score, max_terms=max_terms)
    (gradient,) = torch.autograd.grad(3 * value, matrix)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(3 * expected, matrix)[0])
    direction = stochastic(2) - matrix
    above, below = (birkhoff.extension(f, matrix + h * direction, score, max_terms=max_terms) for h in (1e-6, -1e-6))
    assert abs((above - below) / 2e-6 - (gradient * direction).sum() / 3) < 1e-8


def test_the_extension_is_continuous_where_the_terms_change():
    f, score, ends = table(0), birkhoff.score_matrix(N), (stochastic(0), stochastic(1))
    path = [torch.lerp(*ends, t) for t in np.linspace(0, 1, 201)]
    assert len({birkhoff.decompose(matrix, score).permutations.tobytes() for matrix in path}) > 5
    assert np.abs(np.diff([birkhoff.extension(f, matrix, score) for matrix in path])).max() < 0.02


@pytest.mark.parametrize("max_terms", [None, 2, 3])
def test_rounding_never_exceeds_the_extension_which_is_f_at_a_vertex(max_terms):
    for seed in range(10):
        f, matrix, score = table(seed), stochastic(seed), birkhoff.score_matrix(N, seed=seed)
        p = birkhoff.round_matrix(f, matrix, score, max_terms=max_terms)
        assert f(p) == min(map(f, birkhoff.decompose(matrix, score, max_terms=max_terms).permutations))
        assert f(p) <= birkhoff.extension(f, matrix, score, max_terms=max_terms)
        assert birkhoff.extension(f, np.eye(N)[p], score, max_terms=max_terms) == f(p)


def test_a_score_near_a_permutation_ranks_it_first_where_the_matrix_holds_it():
    score = birkhoff.score_matrix(N, near=[3, 0, 4, 1, 2])
    first, second = birkhoff.decompose(stochastic(0), score, max_terms=2).permutations
    assert first.tolist() == [3, 0, 4, 1, 2]
    assert (first != second).sum() == 2
    assert birkhoff.round_matrix(lambda p: p[0], [[0, 1], [1, 0]], np.eye(2)).tolist() == [1, 0]


def test_frank_wolfe_descends_and_keeps_the_sums_and_the_mask():
    rng, mask = np.random.default_rng(0), birkhoff.tree_mask(5)
    matrix, barrier = stochastic(0, 8, mask).numpy(), np.where(mask, 0, np.inf)
    for gradient in rng.normal(size=(20, 8, 8)):
        expected = 0.9 * matrix + 0.1 * np.eye(8)[linear_sum_assignment(gradient + barrier)[1]]
        frank_wolfe_step(matrix, gradient, barrier, 0.1)
        np.testing.assert_allclose(matrix, expected)
    np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1, rtol=1e-13)
    assert not matrix[~mask].any()


def test_sinkhorn_scales_a_batch_and_passes_gradients_around_a_mask():
    logits = torch.tensor(np.random.default_rng(0).normal(size=(2, 4, 4)), requires_grad=True)
    scaling = birkhoff.sinkhorn(logits) / logits.exp()
    assert torch.linalg.matrix_rank(scaling, atol=1e-12).tolist() == [1, 1]
    assert torch.autograd.gradcheck(lambda x: birkhoff.sinkhorn(x, mask=birkhoff.tree_mask(3), max_steps=3), logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transposed_matrix_of_low_precision_with_free_sums_gets_its_gradient(dtype):
    matrix = (3 * stochastic(0)).to(dtype).requires_grad_()
    value = birkhoff.extension(table(0), matrix.T, birkhoff.score_matrix(N), max_terms=3)
    value.backward()
    assert (value.dtype, matrix.grad.dtype, matrix.grad.count_nonzero()) == (torch.float32, dtype, 3)


@pytest.mark.parametrize(
    ("matrix", "score", "max_terms", "message"),
    [
        (np.ones((2, 3)), np.eye(2), None, r"`matrix` must have the shape \(n, n\)"),
        (np.eye(2), np.eye(3), None, r"`score` must have the shape \(2, 2\)"),
        ([[1, np.nan], [0, 1]], np.eye(2), None, r"not finite at \[0, 1\]"),
        ([[2, -1], [-1, 2]], np.eye(2), None, r"negative at \[0, 1\]"),
        ([[1, 0], [1, 0]], np.eye(2), None, "Column 0 of `matrix` sums to 2"),
        ([[1, 0], [1, 0]], np.eye(2), 2, "No permutation lies"),
        (np.eye(101), np.eye(101), None, "limit is 100. Set `max_terms`"),
        (np.eye(2), np.eye(2), 0, "`max_terms` must be"),
    ],
)
def test_a_bad_matrix_is_refused(matrix, score, max_terms, message):
    with pytest.raises(ValueError, match=message):
        birkhoff.decompose(matrix, score, max_terms=max_terms)


def jobs(rng):
    items = rng.random((6, 2))
    return items, lambda order: items[order, 0].cumsum() @ items[order, 1]


def test_a_network_learns_smiths_rule_without_labels():
    state = torch.get_rng_state()
    untrained = birkhoff.OrderingNetwork(6, 2, hidden_size=32)
    result = birkhoff.train_network(untrained, jobs, max_steps=50, batch_size=8, learning_rate=1e-2)
    assert torch.equal(state, torch.get_rng_state())
    assert result.history["loss"].shape == (50,)
    instances = [jobs(np.random.default_rng(seed)) for seed in range(1, 31)]
    optimum = sum(f(np.argsort(items[:, 0] / items[:, 1])) for items, f in instances)
    before, after = (sum(f(net.predict(items)) for items, f in instances) for net in (untrained, result.network))
    assert after < 1.08 * optimum < 1.2 * optimum < before


def test_a_network_whose_matrix_has_collapsed_still_trains():
    network = birkhoff.OrderingNetwork(6, 2)
    network._places[-1].weight.data *= 1e6
    assert np.isfinite(birkhoff.train_network(network, jobs, max_steps=2, batch_size=4).history["loss"]).all()


def test_the_network_does_not_care_how_the_items_are_listed():
    network, items = birkhoff.OrderingNetwork(6, 2), torch.tensor(jobs(np.random.default_rng(0))[0]).float()
    torch.testing.assert_close(network(items.flip(0)), network(items).flip(1))
    with pytest.raises(ValueError, match=r"`items` must have the shape \(6, 2\)"):
        network.predict(items[:5])


def test_one_term_has_no_gradient_and_is_refused_as_a_loss():
    with pytest.raises(ValueError, match="`max_terms` must be a whole number of at least 2"):
        birkhoff.extension(table(0), stochastic(0), birkhoff.score_matrix(N), max_terms=1)


@pytest.mark.parametrize("seed", range(5))
def test_the_cheapest_permutation_is_scipys(seed):
    rng = np.random.default_rng(seed)
    cost = np.where((rng.random((30, 30)) < 0.5) | np.eye(30, dtype=bool), rng.normal(size=(30, 30)), np.inf).T
    assert cheapest(cost).tolist() == linear_sum_assignment(cost)[1].tolist()
