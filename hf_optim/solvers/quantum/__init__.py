"""Convex optimisation with simulated quantum gradients (Augustino et al., NeurIPS 2025).

This is a simulation and a query counter: it gives no speed-up. The solvers also work with any other gradient source.
"""

from hf_optim.solvers.quantum._device import Device
from hf_optim.solvers.quantum._domains import Ball, Box, Simplex
from hf_optim.solvers.quantum._estimators import FiniteDifferences, QuantumGradient
from hf_optim.solvers.quantum._games import GameResult, solve_game
from hf_optim.solvers.quantum._minimize import ConvexResult, minimize
from hf_optim.solvers.quantum._programs import ProgramResult, solve_lp, solve_sdp
from hf_optim.solvers.quantum._ranking import EquilibriumResult, rank_models
from hf_optim.solvers.quantum._resources import Resources, estimate_resources

__all__ = [
    "Ball",
    "Box",
    "ConvexResult",
    "Device",
    "EquilibriumResult",
    "FiniteDifferences",
    "GameResult",
    "ProgramResult",
    "QuantumGradient",
    "Resources",
    "Simplex",
    "estimate_resources",
    "minimize",
    "rank_models",
    "solve_game",
    "solve_lp",
    "solve_sdp",
]
