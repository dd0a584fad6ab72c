"""Priors whose denoiser has a closed form."""

from typing import Any

import torch
from torch import Tensor

from hf_optim.solvers._inputs import as_tensor, check_not_huge, check_size
from hf_optim.solvers.denoiser_map._averaging import LEVEL

_MAX_ENTRIES = 2**26


class MixtureDenoiser:
    """E[x | x + sigma · noise = z] for a mixture of Gaussians, in float64, on tensors of the shape (..., d).

    The arguments are the `weights_`, `means_` and `covariances_` of scikit-learn's `GaussianMixture`.

    Args:
        weights: (components,), not negative. They need not sum to 1.
        means: (components, d).
        covariances: (components, d, d), with at most 2²⁶ entries. A singular one confines its component to a subspace.
    """

    def __init__(self, weights: Any, means: Any, covariances: Any) -> None:
        self._means = as_tensor("means", means, ("components", "d")).detach().double().clone()
        components, d = self._means.shape
        check_size("The number of covariance entries", components * d * d, _MAX_ENTRIES, "Reduce the dimension.")
        weights = as_tensor("weights", weights, (components,)).detach().to(self._means)
        if (weights < 0).any() or not weights.any():
            raise ValueError("`weights` must not be negative, nor all zero.")
        self._log_weights = weights.log()
        covariances = as_tensor("covariances", covariances, (components, d, d)).detach().to(self._means)
        check_not_huge("means", self._means)
        check_not_huge("covariances", covariances)
        variances, self._axes = torch.linalg.eigh(covariances)
        rounding = 1e-5 * variances.abs().amax(1)
        is_bad = (variances[:, 0] < -rounding) | ((covariances - covariances.mT).abs().amax((1, 2)) > rounding)
        if is_bad.any():
            which = f"Covariance {is_bad.nonzero()[0].item()}" if components > 1 else "The covariance"
            raise ValueError(f"{which} must be symmetric, with no negative eigenvalue.")
        self._variances = variances.clamp(min=0)

    def __call__(self, z: Any, sigma: float) -> Tensor:
        """The estimate of x, with the shape and dtype of `z`, at the noise level `sigma`."""
        LEVEL.check("sigma", sigma)
        z, d = as_tensor("z", z), self._means.shape[1]
        if z.shape[-1:] != (d,):
            raise ValueError(f"The prior has {d} dimensions, so the shape must be (..., {d}), got {tuple(z.shape)}.")
        means, variances = self._means[:, None], self._variances[:, None]
        offsets = (z.to(means).reshape(-1, d) - means) @ self._axes  # (components, points, d)
        spreads = variances + sigma**2
        log_shares = self._log_weights[:, None] - (offsets.square() / spreads + spreads.log()).sum(2) / 2
        estimates = means + (offsets * variances / spreads) @ self._axes.mT
        return (log_shares.softmax(0)[..., None] * estimates).sum(0).reshape(z.shape).to(z)


class GaussianDenoiser(MixtureDenoiser):
    """The denoiser of one Gaussian: mean + Σ (Σ + sigma² I)⁻¹ (z − mean).

    Args:
        mean: (d,).
        covariance: Σ, (d, d).
    """

    def __init__(self, mean: Any, covariance: Any) -> None:
        mean = as_tensor("mean", mean, ("d",))
        super().__init__([1.0], mean[None], as_tensor("covariance", covariance, (len(mean), len(mean)))[None])
