"""Reduction mappings: minimise f(x, Ψ(x)) in place of f(x, u), in the metric that Ψ induces."""

from hf_optim.solvers.reduction._curvature import Curvature, Spectrum, curvature
from hf_optim.solvers.reduction._descent import ReductionResult, minimize
from hf_optim.solvers.reduction._head import head_loss, solve_head
from hf_optim.solvers.reduction._inner import InnerMinimum
from hf_optim.solvers.reduction._metric import precondition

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
