"""InfiFPO (Gu et al., 2025, arXiv:2505.13878): DPO against a reference that is fused from several models.

All scores in one call are either summed log-probabilities, or means per token under each model's own tokenizer.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

FUSION_RULES = ("max_margin", "average", "confidence", "max_margin_live")
_CONFIDENCE_EPSILON = 1e-8
# A source within rounding of the pivot has nothing to add, and is not credited with a win.
_TIE_TOLERANCE = 1e-5


class Fusion(NamedTuple):
    score: Tensor  # (...): the fused reference
    wins: Tensor  # (..., sources): a source's weight in it, or 0 where it only repeats the pivot
    clipped: Tensor  # (..., sources)


@torch.no_grad()
def fuse(
    sources: Tensor,  # (..., sources)
    initial: Tensor,  # (...): the pivot before training
    is_chosen: Tensor,  # (...)
    *,
    rule: str = "max_margin",
    clip: bool = True,
    current: Tensor | None = None,  # (...): the pivot now, for "max_margin_live"
) -> Fusion:
    """Equations 11 to 13: f = Σ γ_i c_i, with c_i = max(a_i, a_0) if chosen and min(a_i, a_0) if rejected.

    The weights γ are one-hot at the largest |exp c_i − exp a_0| for "max_margin", with the current pivot in place
    of a_0 for "max_margin_live"; 1/N for "average"; and proportional to 1 / (ε − c_i) for "confidence".
    """
    pivot = initial[..., None]
    clipped_scores = torch.where(is_chosen[..., None], sources.maximum(pivot), sources.minimum(pivot))
    scores = clipped_scores if clip else sources
    if rule == "average":
        weights = torch.full_like(scores, 1 / scores.shape[-1])
    elif rule == "confidence":
        confidence = 1 / (_CONFIDENCE_EPSILON - scores)
        weights = confidence / confidence.sum(-1, keepdim=True)
    else:
        anchor = current if rule == "max_margin_live" and current is not None else initial
        weights = one_hot(_furthest_in_probability(scores, anchor), scores.shape[-1]).to(scores.dtype)
    repeats_pivot = torch.isclose(scores, pivot, rtol=_TIE_TOLERANCE, atol=0)
    return Fusion((weights * scores).sum(-1), weights * ~repeats_pivot, repeats_pivot & clip)


def wrpo_chosen(chosen: Tensor, chosen_pivot: Tensor, source_share: float) -> Tensor:
    """λ d(y_ws) + (1 − λ) d(y_wp): the sources' best answer and the pivot's own share the chosen side."""
    return source_share * chosen + (1 - source_share) * chosen_pivot


def _furthest_in_probability(scores: Tensor, anchor: Tensor) -> Tensor:
    """argmax |exp score − exp anchor|, which is the highest score or the lowest, compared in log space."""

    def log_distance(score: Tensor) -> Tensor:
        return score.maximum(anchor) + (-torch.expm1(-(score - anchor).abs())).log()

    highest, lowest = scores.max(-1), scores.min(-1)
    # Far below the anchor all distances round to the same value, so there the lowest wins outright.
    is_highest = (highest.values > anchor) & (log_distance(highest.values) >= log_distance(lowest.values))
    return torch.where(is_highest, highest.indices, lowest.indices)
