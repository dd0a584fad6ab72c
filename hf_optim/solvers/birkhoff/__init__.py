"""The Birkhoff extension: gradients, and a search, for any function of permutations (arXiv:2411.10707)."""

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
