"""Proximal steps and MAP estimates under a prior that is known only through its denoiser.

From "MAP Estimation with Denoisers: Convergence Rates and Guarantees" (Pesme, Meanti, Arbel and Mairal, NeurIPS 2025).

A denoiser is any callable `denoiser(z, sigma)` that estimates x from the tensor z = x + sigma · noise. It is called
without gradients. If it has the attribute `min_sigma`, it is never asked for a lower level.
"""

from hf_optim.solvers.denoiser_map.descent import MAPResult, minimize, prox, restore
from hf_optim.solvers.denoiser_map.priors import Blur, DiffusionDenoiser, GaussianDenoiser, MixtureDenoiser

__all__ = [
    "Blur",
    "DiffusionDenoiser",
    "GaussianDenoiser",
    "MAPResult",
    "MixtureDenoiser",
    "minimize",
    "prox",
    "restore",
]
