"""Convex optimisation with simulated quantum gradients (Augustino et al., NeurIPS 2025).

This is a simulation and a query counter: it gives no speed-up. The solvers also work with any other gradient source.

Games, LPs and SDPs take dense inputs, in float64 on the CPU: up to 4,000 strategies a player, 4,000 constraints, 50
million coefficients, and matrices of 1,000 × 1,000. An input's largest entry lies between 1e-30 and 1e30, unless it is
0. A `device` is exact for "mirror_prox", and for games and LPs away from kinks; it neglects the curvature of an
eigenvalue.
"""

from hf_optim.solvers.quantum.convex import Ball, Box, ConvexResult, Simplex, minimize
from hf_optim.solvers.quantum.device import Device, Resources, estimate_resources
from hf_optim.solvers.quantum.estimators import FiniteDifferences, QuantumGradient
from hf_optim.solvers.quantum.games import EquilibriumResult, GameResult, rank_models, solve_game
from hf_optim.solvers.quantum.programs import ProgramResult, solve_lp, solve_sdp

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
