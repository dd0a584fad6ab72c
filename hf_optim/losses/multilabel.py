"""Multi-label losses. Each maps logits and targets of shape (rows, labels) to a loss for each entry.

All but the squared error are linear in the target, so that a mixed target gives the mix of the two losses.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def focal(logits: Tensor, targets: Tensor, gamma: float = 2.0) -> Tensor:
    """−(1 − p)^γ · ln p, where p is the probability given to the true answer."""
    return targets * _focal_term(logits, gamma) + (1 - targets) * _focal_term(-logits, gamma)


def asymmetric(
    logits: Tensor, targets: Tensor, gamma_positive: float = 0.0, gamma_negative: float = 4.0, margin: float = 0.05
) -> Tensor:
    """The focal loss with an exponent for each side. A negative's probability is first lowered by `margin`."""
    if margin:
        shifted = (logits.sigmoid() - margin).clamp(min=1e-12)  # at 0, an exponent below 1 has no gradient
        negative = -shifted.pow(gamma_negative) * torch.log1p(-shifted)
    else:  # ln(1 − p) would overflow
        negative = _focal_term(-logits, gamma_negative)
    return targets * _focal_term(logits, gamma_positive) + (1 - targets) * negative


def squared_error(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.sigmoid() - targets).square()


def class_balanced(logits: Tensor, targets: Tensor, counts: Tensor, beta: float = 0.999) -> Tensor:
    """Cross-entropy weighted by (1 − β) / (1 − β^count), at a mean weight of 1. `counts` are each label's positives."""
    weights = (1 - beta) / (1 - beta ** counts.clamp(min=1).to(logits))
    return weights / weights.mean() * binary_cross_entropy(logits, targets)


def _focal_term(logits: Tensor, gamma: float) -> Tensor:
    return -(gamma * F.logsigmoid(-logits)).exp() * F.logsigmoid(logits)
