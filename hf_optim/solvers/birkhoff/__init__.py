"""The Birkhoff extension: gradients, and a search, for any function of permutations (arXiv:2411.10707).

With A = Σ α_k P_k, split in the order that a score matrix fixes, the extension is F(A) = Σ α_k f(p_k). It is continuous
and piecewise linear. Each term costs one call of f, and gives one cell a gradient.

Numba compiles the inner loops at their first use, in about five seconds, and caches them. They run on the CPU, whatever
the device of the matrix. `SteinerTree` needs the `solvers` extra.
"""

from hf_optim.solvers.birkhoff.extension import (
    Decomposition,
    decompose,
    extension,
    round_matrix,
    score_matrix,
    sinkhorn,
)
from hf_optim.solvers.birkhoff.problems import (
    FeedbackArcSet,
    HierarchicalClustering,
    QuadraticAssignment,
    SteinerTree,
    TravellingSalesman,
    read_qaplib,
    read_tsplib,
    tree_children,
    tree_mask,
)
from hf_optim.solvers.birkhoff.search import BirkhoffResult, NetworkResult, OrderingNetwork, minimize, train_network

__all__ = [
    "BirkhoffResult",
    "Decomposition",
    "FeedbackArcSet",
    "HierarchicalClustering",
    "NetworkResult",
    "OrderingNetwork",
    "QuadraticAssignment",
    "SteinerTree",
    "TravellingSalesman",
    "decompose",
    "extension",
    "minimize",
    "read_qaplib",
    "read_tsplib",
    "round_matrix",
    "score_matrix",
    "sinkhorn",
    "train_network",
    "tree_children",
    "tree_mask",
]
