"""Spike-timing-dependent Hebbian learning, which finds the most active of d inputs by noisy gradient descent.

From "Spike-timing-dependent Hebbian learning as noisy gradient descent" (Dexheimer, Gaudlitz and Schmidt-Hieber,
NeurIPS 2025). With rates λ and weights w, input i triggers the next output spike with probability p_i ∝ λ_i · w_i.
"""

from hf_optim.solvers.hebbian.learning import HebbianResult, RankingResult, learn, learn_from_spikes, plot_simplex, rank
from hf_optim.solvers.hebbian.rule import flow, flow_bound, learning_bound, loss, simplex_step

__all__ = [
    "HebbianResult",
    "RankingResult",
    "flow",
    "flow_bound",
    "learn",
    "learn_from_spikes",
    "learning_bound",
    "loss",
    "plot_simplex",
    "rank",
    "simplex_step",
]
