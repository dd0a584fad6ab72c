"""The worst reweighting of a list of losses, in closed form."""

from typing import Any

import torch
from torch import Tensor

from hf_optim._options import POSITIVE
from hf_optim.solvers._inputs import as_tensor


def project_to_simplex(point: Tensor) -> Tensor:
    """The nearest vector whose entries are at least 0 and sum to 1."""
    # A shift changes nothing, and keeps huge entries from swallowing the 1 below.
    shifted = point.to(torch.promote_types(point.dtype, torch.float32)) - point.max()
    ordered = shifted.sort(descending=True).values
    thresholds = (ordered.cumsum(0) - 1) / torch.arange(1, len(point) + 1, device=point.device)
    return (shifted - thresholds[(ordered > thresholds).sum() - 1]).clamp(min=0).to(point.dtype)


def worst_case_weights(losses: Any, regularization: float) -> Tensor:
    """The weights at which `robust_loss` is attained, without a gradient.

    Args:
        losses: One for each row, (n,).
        regularization: κ, in the losses' own unit: a row whose loss is higher by that much gains the weight 1/n.
    """
    POSITIVE.check("regularization", regularization)
    losses = as_tensor("losses", losses, ("n",)).detach()
    losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
    # What lies 1 below the top gets no weight, and a tiny κ must not send it to −∞.
    return project_to_simplex(((losses - losses.max()) / (regularization * len(losses))).nan_to_num(0).clamp(min=-2))


def robust_loss(losses: Any, regularization: float) -> Tensor:
    """The maximum of Σ w · losses − (κn/2) · ‖w − 1/n‖² over weights w on the simplex, where κ is `regularization`.

    It is differentiable, and lies between the mean (large κ) and the largest loss (small κ). No single loss exceeds it
    by more than κ(n − 1)/2.

    Args:
        losses: One for each row, (n,).
        regularization: κ, as in `worst_case_weights`.

    Examples:
        >>> robust_loss([1.0, 2.0], 1.0).item()
        1.625
    """
    losses = as_tensor("losses", losses, ("n",))
    weights, count = worst_case_weights(losses, regularization), len(losses)
    return (weights * losses).sum() - regularization * count / 2 * (weights - 1 / count).square().sum()
