"""Drawing the next token, with a uniform number for each row, so that a sample does not depend on its batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_optim._options import COUNT, NOT_NEGATIVE, POSITIVE_SHARE, WHOLE

# A nucleus nearly always lies within this many tokens, and sorting the whole vocabulary costs as much as a layer.
_SHORTLIST = 256
_RULES = NOT_NEGATIVE, POSITIVE_SHARE, WHOLE, COUNT, WHOLE


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    max_new_tokens: int = 1024
    seed: int = 0

    def __post_init__(self) -> None:
        for rule, (name, value) in zip(_RULES, vars(self).items(), strict=True):
            rule.check(name, value)
        vars(self).update(temperature=float(self.temperature), top_p=float(self.top_p))  # 1 and 1.0 share a cache


def next_tokens(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """Temperature, then top-k, then top-p, as in Transformers. A row whose logits are not finite gives -1."""
    peaks, likeliest = logits.max(1)
    if sampling.temperature == 0:
        return likeliest.where(peaks.isfinite(), -1)
    weights = (logits.float() - peaks[:, None]).div_(sampling.temperature).exp_()
    size = weights.shape[1]
    if sampling.top_k:
        top, tokens = weights.topk(min(sampling.top_k, size))
        drawn = _from_nucleus(top, tokens, sampling.top_p * top.sum(1), uniforms)
    elif sampling.top_p < 1:
        needed = sampling.top_p * weights.sum(1)
        top, tokens = weights.topk(min(_SHORTLIST, size))
        drawn = _from_nucleus(top, tokens, needed, uniforms)
        if len(flat := (top.sum(1) < needed).nonzero()[:, 0]):
            drawn[flat] = _from_nucleus(*weights[flat].sort(descending=True), needed[flat], uniforms[flat])
    else:
        drawn = _inverse_cdf(weights, uniforms)[:, 0]
    return drawn.where(peaks.isfinite(), -1)


def _from_nucleus(descending: Tensor, tokens: Tensor, needed: Tensor, uniforms: Tensor) -> Tensor:
    is_kept = descending.cumsum(1) - descending < needed[:, None]
    return tokens.gather(1, _inverse_cdf(descending * is_kept, uniforms))[:, 0]


def _inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The first index at which the running total reaches a share in (0, 1], so that a weight of 0 is never drawn."""
    totals = weights.cumsum(1)
    return torch.searchsorted(totals, uniforms[:, None] * totals[:, -1:]).clamp_(max=weights.shape[1] - 1)
