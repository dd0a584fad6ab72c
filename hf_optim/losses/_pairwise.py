"""Losses on a chosen and a rejected answer, by name. Any module of this package declares one with `@pair_loss`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from hf_optim._discovery import declared

# From the chosen and the rejected answers' log-ratios to the reference, each of shape (rows,), and β, to (rows,).
Formula = Callable[[Tensor, Tensor, float], Tensor]


@dataclass(frozen=True)
class PairLoss:
    name: str
    formula: Formula
    per_token: bool  # whether its log-ratios are means over an answer's tokens, and not sums


def pair_loss(name: str, *, per_token: bool) -> Callable[[Formula], PairLoss]:
    """Makes the decorated formula available as `loss_type=name`."""
    return lambda formula: PairLoss(name, formula, per_token)


@cache
def pair_losses() -> dict[str, PairLoss]:
    return declared("hf_optim.losses", lambda value: value.name if isinstance(value, PairLoss) else None)
