"""A gradient for a metric that has none, such as accuracy or F1, from random perturbations of a classifier's scores.

These need no pass through the model, and a batch has few scores, so the estimate is far sharper than one from
perturbed weights.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hf_optim.optim.pazo.taps import refuses_gradients

_DIRECTIONS = 32  # at two calls of the metric each


def smoothed(loss_of: Callable[[Tensor], Any], scores: Tensor, seed: int) -> Any:
    """`loss_of(scores)`. If that has no gradient, it gets the one of its mean under standard normal noise."""
    if not scores.requires_grad:
        return loss_of(scores)
    try:
        loss = loss_of(scores)
    except RuntimeError as error:
        if not refuses_gradients(error):
            raise
        loss = loss_of(scores.detach())
    if isinstance(loss, Tensor) and loss.requires_grad:
        return loss

    generator = torch.Generator(scores.device).manual_seed(seed)
    noise = torch.randn(_DIRECTIONS, *scores.shape, generator=generator, device=scores.device)
    centre = scores.detach().float()
    changes = torch.stack([torch.as_tensor(loss_of(centre + z) - loss_of(centre - z)).reshape(()) for z in noise])
    gradient = (changes.to(noise)[:, None, None] * noise).mean(0) / 2
    # Zero, with that gradient. A choice that a row does not offer has a score of −∞.
    return loss + (gradient * torch.where(centre.isfinite(), scores - centre, 0.0)).sum()


def smoothed_loss_func(loss_func: Callable[..., Any], seed: int) -> Callable[..., Any]:
    """The same for a `compute_loss_func` that gets scores of shape (rows, classes), or an output with such `logits`."""

    def loss(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        scores = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
        if not (isinstance(scores, Tensor) and scores.ndim == 2 and scores.shape[1] > 1):
            return loss_func(outputs, *args, **kwargs)

        def loss_of(scores: Tensor) -> Any:
            if isinstance(outputs, Tensor):
                return loss_func(scores, *args, **kwargs)
            changed = copy.copy(outputs)
            changed["logits"] = scores
            return loss_func(changed, *args, **kwargs)

        return smoothed(loss_of, scores, seed)

    return loss
