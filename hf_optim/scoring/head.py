"""Token log-probabilities from hidden states, one tile of the logits at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_optim.scoring.attention import runs_triton

# (tokens, vocabulary entries). A CPU tile stays in cache; an accelerator's is large enough to keep it busy.
_CPU_TILE = (1024, 2048)
_ACCELERATOR_TILE = (2048, 16384)
_FUSED_TILE = 32768  # vocabulary entries
# Tiles of up to this many numbers in all (256 MiB) are kept for the backward pass; the rest are recomputed.
_KEPT_ELEMENTS = 2**26


class LogitTransform(NamedTuple):
    """z -> softcap * tanh(scale * z / softcap), or just scale * z."""

    scale: float = 1.0
    softcap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1.0 else logits.mul_(self.scale)


class TokenScores(NamedTuple):
    """One value per token. Only `logps` carries a gradient."""

    logps: Tensor
    entropy: Tensor
    mean_logit: Tensor
    is_top: Tensor
    log_collision: Tensor  # log Σ p² over the vocabulary, or zeros unless it was asked for


def scores_from_hidden(
    hidden: Tensor,  # (tokens, width)
    weight: Tensor,  # (vocabulary, width)
    bias: Tensor | None,
    targets: Tensor,  # (tokens,)
    transform: LogitTransform,
    with_collision: bool = False,
) -> TokenScores:
    """Score `targets` under a linear head without ever holding all the logits."""
    targets = targets.to(hidden.device)
    if runs_triton(hidden.device):
        return _fused_scores(hidden, weight, bias, targets, transform, with_collision)
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        hidden = hidden.to(torch.get_autocast_dtype(device))
    trains = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    # Soft-capping's derivative needs the logits themselves, so nothing is kept for it.
    keep = _KEPT_ELEMENTS if trains and transform.softcap is None else 0
    with torch.autocast(device, enabled=False):
        return TokenScores(*_TiledHead.apply(hidden, weight, bias, targets, transform, with_collision, keep))


def _fused_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    with_collision: bool,
) -> TokenScores:
    """TRL's Triton kernel, which folds each tile in one pass and accumulates the gradients in float32."""
    from trl.kernels import ChunkedLogProbFunction

    outputs = ("entropy", "mean_logits", "is_top1", *(["log_sum_sq_probs"] if with_collision else []))
    options = 1.0, min(len(weight), _FUSED_TILE), transform.softcap, transform.scale, outputs
    with torch.cuda.device_of(hidden):
        logps, entropy, log_collision, mean_logit, is_top, _ = ChunkedLogProbFunction.apply(
            hidden, weight, bias, targets, *options, None, None
        )
    log_collision = log_collision if with_collision else torch.zeros_like(mean_logit)
    return TokenScores(logps, entropy.detach(), mean_logit, is_top.float(), log_collision)


def target_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> TokenScores:
    """The targets' logits in place of their log-probabilities, and no statistics."""
    targets = targets.to(hidden.device)
    logits = (hidden.float() * weight[targets].float()).sum(1) + (0 if bias is None else bias[targets])
    return TokenScores(transform.apply_(logits), *torch.zeros(4, len(logits), device=logits.device))


def scores_from_logits(logits: Tensor, targets: Tensor, dtype: torch.dtype) -> TokenScores:
    """The same from ready logits of shape (tokens, vocabulary), for heads that are not a plain linear map."""
    logits, targets = logits.to(dtype), targets.to(logits.device)
    log_probs = logits.log_softmax(-1)
    logps = log_probs.gather(1, targets[:, None])[:, 0]
    with torch.no_grad():
        entropy = torch.special.entr(log_probs.exp()).sum(-1)
        is_top = (logits.argmax(-1) == targets).float()
        return TokenScores(logps, entropy, logits.mean(-1), is_top, (2 * log_probs).logsumexp(-1))


def _tiles(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice]]:
    height, width = _CPU_TILE if hidden.device.type == "cpu" else _ACCELERATOR_TILE
    for left in range(0, len(weight), width):
        for top in range(0, len(hidden), height):
            yield slice(top, top + height), slice(left, left + width)


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, columns: slice, transform: LogitTransform) -> Tensor:
    tile_bias = None if bias is None else bias[columns].to(hidden.dtype)
    return transform.apply_(torch.nn.functional.linear(hidden, weight[columns].to(hidden.dtype), tile_bias).float())


def _locate(targets: Tensor, columns: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each target's column in a tile, as shape (tokens, 1), and whether it lies in that tile at all."""
    local = targets - columns.start
    return local.clamp(0, width - 1)[:, None], (local >= 0) & (local < width)


class _TiledHead(torch.autograd.Function):
    """An online softmax: each tile updates a running maximum, and sums that are scaled by it."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        with_collision: bool,
        keep: int,
    ) -> tuple[Tensor, ...]:
        mass, squares, moment, logit_sum, target_logit = hidden.new_zeros((5, len(hidden)), dtype=torch.float32)
        peak = torch.full_like(mass, -torch.inf)
        kept: list[Tensor] = []
        for rows, columns in _tiles(hidden, weight):
            logits = _logits(hidden[rows], weight, bias, columns, transform)
            local, inside = _locate(targets[rows], columns, logits.shape[1])
            target_logit[rows] += torch.where(inside, logits.gather(1, local)[:, 0], 0.0)
            logit_sum[rows] += logits.sum(1)
            new_peak = torch.maximum(peak[rows], logits.amax(1))
            rescale = (peak[rows] - new_peak).exp()
            exponentials = (logits - new_peak[:, None]).exp_()
            mass[rows] = mass[rows] * rescale + exponentials.sum(1)
            moment[rows] = moment[rows] * rescale + logits.mul_(exponentials).sum(1)
            if with_collision:
                squares[rows] = squares[rows] * rescale.square() + exponentials.square().sum(1)
            peak[rows] = new_peak
            keep -= exponentials.numel()
            if keep >= 0:
                kept += [exponentials, new_peak]
        log_partition = peak + mass.log()
        ctx.save_for_backward(hidden, weight, bias, targets, log_partition, *kept)
        ctx.transform = transform
        log_collision = (squares / mass.square()).log() if with_collision else squares.clone()
        is_top = (target_logit >= peak).float()
        statistics = log_partition - moment / mass, logit_sum / len(weight), is_top, log_collision
        ctx.mark_non_differentiable(*statistics)
        return target_logit - peak - mass.log(), *statistics

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_logps: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_partition, *kept = ctx.saved_tensors
        transform = ctx.transform
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        upstream = grad_logps * transform.scale
        for index, (rows, columns) in enumerate(_tiles(hidden, weight)):
            # d logp / d logit = onehot(target) - softmax
            if 2 * index < len(kept):
                exponentials, peak = kept[2 * index : 2 * index + 2]
                grad = exponentials * (-upstream[rows] * (peak - log_partition[rows]).exp())[:, None]
            else:
                logits = _logits(hidden[rows], weight, bias, columns, transform)
                grad = (logits - log_partition[rows, None]).exp_().mul_(-upstream[rows, None])
            local, inside = _locate(targets[rows], columns, grad.shape[1])
            grad.scatter_add_(1, local, (upstream[rows] * inside)[:, None])
            if transform.softcap is not None:
                grad.mul_(1 - logits.div_(transform.softcap).square_())
            if grad_bias is not None:
                grad_bias[columns] += grad.sum(0)
            # In float32, since a product that is rounded to half precision for each tile biases the sum.
            grad_hidden[rows].addmm_(grad, weight[columns].float())
            if grad_weight is not None:
                grad_weight[columns].addmm_(grad.T, hidden[rows].float())
        return grad_hidden, grad_weight, grad_bias, None, None, None, None
