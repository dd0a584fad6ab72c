"""Reduction mappings: minimise f(x, Ψ(x)) in place of f(x, u), in the metric that Ψ induces."""

from hf_optim.solvers.reduction.descent import Curvature, ReductionResult, Spectrum, curvature, minimize
from hf_optim.solvers.reduction.mappings import InnerMinimum, head_loss, solve_head
from hf_optim.solvers.reduction.metric import precondition

__all__ = [
    "Curvature",
    "InnerMinimum",
    "ReductionResult",
    "Spectrum",
    "curvature",
    "head_loss",
    "minimize",
    "precondition",
    "solve_head",
]
