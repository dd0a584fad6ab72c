"""The Birkhoff benchmark's generated tasks. Each gives, for a seed, every contender's objective."""

from collections.abc import Callable
from functools import partial
from typing import Any

import _permutation_peers as peers
import networkx as nx
import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale

from hf_optim.solvers import birkhoff

CALLS, ITEMS, NEW_INSTANCES = 5000, 10, 100


def searched(problem: Any, init: Any, seed: int) -> Any:
    return birkhoff.minimize(problem, problem.n, init, max_evaluations=CALLS, seed=seed, progress=False)


def arc_set(seed: int) -> dict[str, float]:
    """A random directed graph of 40 nodes, with half of all arcs."""
    problem = birkhoff.FeedbackArcSet(np.random.default_rng(seed).random((40, 40)) < 0.5)
    return {
        "birkhoff": searched(problem, None, seed).value,
        "hill climbing": min(peers.hill_climbing(problem, problem.n, CALLS, seed)),
        "sorted by degree": problem((problem.weights.sum(0) - problem.weights.sum(1)).argsort()),
    }


def clustering(seed: int) -> dict[str, float]:
    """20 wines, under a Gaussian kernel as wide as their median distance."""
    distances = pdist(np.random.default_rng(seed).choice(scale(load_wine().data), 20, replace=False))
    similarities = np.exp(-np.square(distances / np.median(distances)))
    problem = birkhoff.HierarchicalClustering(squareform(similarities))
    start = problem.from_linkage(linkage(1 - similarities, "average"))
    return {
        "average linkage": problem(start),
        "birkhoff from it": searched(problem, start, seed).value,
        "birkhoff": searched(problem, None, seed).value,
    }


def steiner_tree(seed: int) -> dict[str, float]:
    """10 terminals in an 8 × 8 grid, with lengths from 1 to 9."""
    rng, graph = np.random.default_rng(seed), nx.convert_node_labels_to_integers(nx.grid_2d_graph(8, 8))
    nx.set_edge_attributes(graph, {edge: int(rng.integers(1, 10)) for edge in graph.edges}, "weight")
    terminals = rng.choice(len(graph), 10, replace=False).tolist()
    problem = birkhoff.SteinerTree(nx.to_numpy_array(graph), terminals)
    edges = problem.edges(searched(problem, None, seed).permutation)
    return {
        "birkhoff": graph.edge_subgraph(edges).size("weight"),
        "networkx": nx.approximation.steiner_tree(graph, terminals).size("weight"),
    }


def jobs(rng: np.random.Generator) -> tuple[Any, Any]:
    """Durations and weights; the objective is the weighted sum of the times of completion."""
    items = rng.random((ITEMS, 2))
    return items, lambda order: items[order, 0].cumsum() @ items[order, 1]


def cities(rng: np.random.Generator) -> tuple[Any, Any]:
    items = rng.random((ITEMS, 2))
    return items, birkhoff.TravellingSalesman(squareform(pdist(items)))


def by_smiths_rule(items: Any, f: Any) -> Any:
    """The optimal order of jobs."""
    return (items[:, 0] / items[:, 1]).argsort()


def by_nearest_neighbour(items: Any, f: Any) -> Any:
    return peers.nearest_neighbour(f.distances)


def network(sample: Callable[..., Any], rule: Callable[..., Any], seed: int) -> dict[str, float]:
    untrained = birkhoff.OrderingNetwork(ITEMS, 2, seed=seed)
    trained = birkhoff.train_network(untrained, sample, seed=seed, progress=False).network
    rng = np.random.default_rng(1000 + seed)
    rows = [
        (f(untrained.predict(items)), f(trained.predict(items)), f(rule(items, f)))
        for items, f in (sample(rng) for _ in range(NEW_INSTANCES))
    ]
    return dict(zip(("untrained", "trained", rule.__name__), np.mean(rows, 0).tolist(), strict=True))


GENERATED: dict[str, Callable[[int], dict[str, float]]] = {
    "backward arcs": arc_set,
    "Dasgupta's cost": clustering,
    "Steiner tree's length": steiner_tree,
    "network on jobs": partial(network, jobs, by_smiths_rule),
    "network on tours": partial(network, cities, by_nearest_neighbour),
}
