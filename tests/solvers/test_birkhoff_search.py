"""`minimize`, the objectives and the trees."""

from itertools import combinations, count, permutations

import numpy as np
import pytest
import torch
from scipy.cluster import hierarchy
from scipy.optimize import linear_sum_assignment, quadratic_assignment
from scipy.sparse import csgraph, csr_array

from hf_optim.solvers import birkhoff, common


def assignment(n, seed=0):
    return birkhoff.QuadraticAssignment(*np.random.default_rng(seed).integers(0, 10, (2, n, n)))


def recorded(f):
    calls = []

    def spoiling(p):
        calls.append(tuple(p))
        value = f(p)
        p[:] = 0
        return value

    return spoiling, calls


def trees(leaves):
    mask = birkhoff.tree_mask(leaves)
    every = np.array(list(permutations(range(len(mask)))))
    return every[mask[np.arange(len(mask)), every].all(1)]


def test_the_objectives_on_worked_examples():
    weights = [[5, 1, 2], [3, 0, 4], [10, 20, 0]]
    assert birkhoff.TravellingSalesman(weights)([1, 0, 2]) == 3 + 2 + 20
    assert birkhoff.FeedbackArcSet(weights)([1, 2, 0]) == 20 + 1 + 2
    problem = assignment(7)
    scipys = quadratic_assignment(problem.flows, problem.distances)
    assert problem(scipys.col_ind) == scipys.fun
    with pytest.raises(ValueError, match="each of the numbers 0 to 6 once"):
        problem(scipys.col_ind + 1)


def test_the_search_keeps_its_budget_repeats_no_call_and_returns_the_best():
    problem = assignment(12)
    f, calls = recorded(problem)
    result = birkhoff.minimize(f, 12, max_evaluations=500)
    assert (len(calls), len(set(calls)), result.steps, result.stop_reason) == (500, 500, 500, "max_evaluations")
    assert result.value == problem(result.permutation) == min(map(problem, calls))
    assert result.history["value"].tolist() == [problem(calls[step - 1]) for step in result.history["step"]]
    assert (np.diff(result.history["value"]) < 0).all()
    for seed in (0, 1):
        again, repeated = recorded(problem)
        birkhoff.minimize(again, 12, max_evaluations=100, seed=seed)
        assert (repeated == calls[:100]) == (seed == 0)


def test_the_search_solves_what_has_a_known_optimum():
    rng = np.random.default_rng(0)
    cost = rng.random((14, 14))
    optimum = cost[linear_sum_assignment(cost)].sum()
    result = birkhoff.minimize(lambda p: cost[np.arange(14), p].sum(), 14, target=optimum + 1e-12)
    assert (result.stop_reason, result.value) == ("target", pytest.approx(optimum))
    hidden = rng.permutation(15)
    acyclic = birkhoff.FeedbackArcSet(np.tri(15)[hidden][:, hidden])
    assert birkhoff.minimize(acyclic, 15, target=0).permutation.tolist() == np.argsort(-hidden).tolist()


def test_the_gradient_steers_the_search():
    (steered, with_steps), (blind, without) = recorded(assignment(12)), recorded(assignment(12))
    birkhoff.minimize(steered, 12, max_evaluations=20)
    birkhoff.minimize(blind, 12, max_evaluations=20, step_size=0)
    assert with_steps[:3] == without[:3]
    assert with_steps != without


@pytest.mark.parametrize("budget", [1, 2, 300])
def test_the_result_is_never_worse_than_init(budget):
    needle = np.random.default_rng(0).permutation(9)
    result = birkhoff.minimize(lambda p: -1 if (p == needle).all() else p[0], 9, needle, max_evaluations=budget)
    assert (result.value, result.permutation.tolist()) == (-1, needle.tolist())
    assert result.permutation is not needle


@pytest.mark.parametrize("n", [1, 2, 4])
def test_a_small_problem_ends_early_at_its_optimum(n):
    problem, every = assignment(n), list(permutations(range(n)))
    for options, reason in (({}, "exhausted"), ({"max_evaluations": None, "max_seconds": 600}, "converged")):
        result = birkhoff.minimize(problem, n, every[-1], **options)
        assert (result.value, result.steps, result.stop_reason) == (min(map(problem, every)), len(every), reason)


def test_the_clock_ends_a_search(monkeypatch):
    monkeypatch.setattr(common, "clock", count().__next__)
    result = birkhoff.minimize(assignment(12), 12, max_seconds=20)
    assert result.stop_reason == "max_seconds"
    assert result.steps <= 20


@pytest.mark.parametrize("n", [5, 12])
def test_f_sees_only_what_the_mask_allows(n):
    mask = ~np.eye(n, dtype=bool)
    mask[0] = np.arange(n) == 3  # which leaves other cells of column 3 that no permutation can use
    f, calls = recorded(assignment(n))
    birkhoff.minimize(f, n, max_evaluations=400, mask=mask)
    assert len(calls) == (400 if n == 12 else 11)
    assert mask[np.arange(n), calls].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"f": 3}, "`f` must be a function"),
        ({"f": lambda p: p}, "`f` must return one number"),
        ({"n": 0}, "`n` must be"),
        ({"n": 2001}, "the limit is 2,000"),
        ({"n": 5}, "permutes 4 items"),
        ({"init": [0, 1, 1, 2]}, "`init` must hold each"),
        ({"init": [0, 1, 2, 3], "mask": 1 - np.eye(4)}, r"`init\[0\]` is 0, which the mask forbids"),
        ({"mask": np.tri(4, k=-1)}, "allows no permutation"),
        ({"mask": np.full((4, 4), 0.5)}, "only True"),
        ({"max_evaluations": 0}, "`max_evaluations` must be"),
        ({"max_evaluations": None}, "never end"),
        ({"max_terms": 1}, "at least 2"),
        ({"step_size": 1}, "below 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        birkhoff.minimize(**{"f": assignment(4), "n": 4, **options})


def test_a_value_that_is_not_finite_stops_the_search():
    with pytest.raises(FloatingPointError, match="`f` returned nan"):
        birkhoff.minimize(lambda p: np.nan, 9)


def clusters(permutation):
    members = [frozenset([leaf]) for leaf in range(len(permutation) // 2 + 1)]
    for left, right in birkhoff.tree_children(permutation):
        members.append(members[left] | members[right])
    return frozenset(members)


@pytest.mark.parametrize(("leaves", "expected"), [(2, 1), (3, 3), (4, 15), (5, 105)])
def test_the_mask_gives_every_tree(leaves, expected):
    assert len(set(map(clusters, trees(leaves)))) == expected


def test_dasguptas_cost_and_the_round_trip_through_scipy():
    points = np.random.default_rng(0).random((8, 2))
    similarities = np.exp(-10 * np.square(points[:, None] - points).sum(-1))
    problem, linkage = birkhoff.HierarchicalClustering(similarities), hierarchy.linkage(points, "complete")
    start = problem.from_linkage(linkage)
    assert birkhoff.tree_children(start).tolist() == linkage[:, :2].tolist()
    result = birkhoff.minimize(problem, problem.n, start, max_evaluations=500)
    assert result.value < problem(start)
    found = clusters(result.permutation)
    sizes = {pair: min(len(each) for each in found if each >= set(pair)) for pair in combinations(range(8), 2)}
    assert result.value == pytest.approx(sum(similarities[pair] * size for pair, size in sizes.items()))
    converted = problem.to_linkage(result.permutation)
    assert hierarchy.is_valid_linkage(converted) and hierarchy.is_monotonic(converted)
    assert hierarchy.cophenet(converted).tolist() == list(sizes.values())


@pytest.mark.parametrize("seed", range(3))
def test_the_best_tree_is_a_minimum_steiner_tree(seed):
    rng, terminals = np.random.default_rng(seed), [0, 2, 3, 5, 7]
    lengths = np.triu(rng.uniform(1, 2, (9, 9)), 1)
    lengths[np.ix_(terminals, terminals)] *= 2
    lengths += lengths.T
    subsets = (terminals + list(extra) for size in range(5) for extra in combinations([1, 4, 6, 8], size))
    optimum = min(csgraph.minimum_spanning_tree(lengths[np.ix_(kept, kept)]).sum() for kept in subsets)
    problem = birkhoff.SteinerTree(csr_array(lengths), terminals)
    result = birkhoff.minimize(problem, problem.n, max_evaluations=200)
    assert result.value == pytest.approx(optimum)
    for permutation in (result.permutation, *trees(5)[::700]):
        edges = np.array(problem.edges(permutation))
        assert optimum - 1e-9 <= lengths[*edges.T].sum() <= problem(permutation) + 1e-9
        parts = csgraph.connected_components(csr_array((np.ones(len(edges)), edges.T), (9, 9)), directed=False)[1]
        assert len(set(parts[terminals])) == 1
        assert len(edges) == len(np.unique(edges)) - 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: birkhoff.tree_mask(1), "at least 2 leaves"),
        (lambda: birkhoff.tree_children([3, 2, 1, 0]), "not a tree"),
        (lambda: birkhoff.HierarchicalClustering(np.tri(3)), r"symmetric, but \[0, 1\]"),
        (lambda: birkhoff.SteinerTree(np.ones((3, 3)), [0, 3]), "from 0 to 2"),
        (lambda: birkhoff.SteinerTree(np.ones((3, 3)), [1, 1]), "different vertices"),
        (lambda: birkhoff.SteinerTree(np.zeros((3, 3)), [0, 2]), "No path joins the terminals 0 and 2"),
    ],
)
def test_bad_trees_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_mask_that_allows_little_does_not_stall_the_search():
    result = birkhoff.minimize(lambda p: p[0], 13, max_evaluations=10**10, mask=np.eye(13))
    assert (result.steps, result.stop_reason) == (1, "exhausted")
    result = birkhoff.minimize(lambda p: p[0], 30, max_seconds=1e-9, mask=np.eye(30))
    assert (result.steps, result.stop_reason) == (1, "max_seconds")


def test_more_terms_than_a_step_can_afford_are_refused():
    with pytest.raises(ValueError, match="`max_terms` is 101, but the limit is 100"):
        birkhoff.minimize(lambda p: p[0], 12, max_terms=101)


def test_the_network_checks_its_samples_and_trains_under_no_grad():
    network, items = birkhoff.OrderingNetwork(4, 2), np.ones((4, 2))
    tree = birkhoff.HierarchicalClustering(np.ones((3, 3)))
    for drawn, message in ((items, "must return"), ((items, 3), "must return"), ((items, tree), "tree problem")):
        with pytest.raises(ValueError, match=message):
            birkhoff.train_network(network, lambda rng, drawn=drawn: drawn)
    with torch.no_grad():
        assert birkhoff.train_network(network, lambda rng: (items, lambda p: p[0]), max_steps=1).steps == 1
