"""SARA's update rules. Each turns a stack of gradients of one shape into a stack of steps.

A matrix is handled `upright`, as m × n with m ≤ n. G is its gradient, P its m × r basis, and R = Pᵀ G is r × n.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.linalg import vector_norm

from hf_optim.optim.state import Group

Moments = dict[str, Tensor]

INNER = ("muon", "adam", "adafactor", "adam_mini", "adam_8bit")

# Muon's quintic (Jordan and others, 2024). Five rounds bring all but the tiniest singular values near 1.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ROUNDS = 5
# Chosen on a small Llama, where 1.5 and 2.5 did equally well.
_RESIDUAL_WEIGHT = 2.0
# Rows and columns have norms near 1. One that is far below this is rounding noise, and must not grow to a full step.
_MIN_NORM = 1e-4
_ADAFACTOR_EPS = 1e-30
_ADAFACTOR_DECAY = 0.8
_FIRA_GROWTH = 1.01


class Stack(NamedTuple):
    """Matrices that step together, or this rank's rows of them."""

    values: Tensor  # (count, rows, columns), as the weights lie. A rule gets the gradients, and leaves the steps here.
    basis: Tensor  # (count, m, r), or this rank's part of m
    flipped: bool  # whether the columns are the shorter side
    side: int  # m
    ranks: "dist.ProcessGroup | None" = None  # those that hold the other rows

    @property
    def upright(self) -> Tensor:
        return self.values.mT if self.flipped else self.values

    def summed(self, partial: Tensor, axes: str) -> Tensor:
        """Complete a sum over the upright `axes`, "m", "n" or "mn", if ranks split one of them."""
        if self.ranks is not None and ("n" if self.flipped else "m") in axes:
            dist.all_reduce(partial, group=self.ranks)
        return partial

    def norm(self, axes: str) -> Tensor:
        dims = [{"m": -2, "n": -1}[axis] for axis in axes]
        if self.values.is_cpu and axes == ("n" if self.flipped else "m"):  # where `vector_norm` is slow across rows
            squares = self.upright.square().sum(dims, keepdim=True)
        else:
            squares = vector_norm(self.upright, dim=dims, keepdim=True).square()
        return self.summed(squares.contiguous(), axes).sqrt_()

    def project(self) -> Tensor:
        return self.summed(self.basis.mT @ self.upright, "m")

    def add_product(self, coordinates: Tensor, alpha: float = 1.0, beta: float = 1.0) -> None:
        """upright ← beta · upright + alpha · P · coordinates, with no temporary of its size."""
        factors = (coordinates.mT, self.basis.mT) if self.flipped else (self.basis, coordinates)
        self.values.baddbmm_(*factors, beta=beta, alpha=alpha)


def has_residual(group: Group) -> bool:
    return group["inner"] == "muon" if group["residual"] is None else group["residual"]


def transports(group: Group) -> bool:
    return group["inner"] == "muon" if group["moments"] is None else group["moments"] == "transport"


def decomposition_of(group: Group) -> str:
    if group["decomposition"] is not None:
        return group["decomposition"]
    if group["inner"] == "muon":  # its residual reaches the weak directions, which a sketch leaves out
        return "sketch"
    return "svd" if group["subspace"] == "top" else "gram"


def works_on_shards(group: Group) -> bool:
    """Whether a rank can step its own rows. The other rules need the whole gradient on each rank."""
    return group["inner"] == "muon" or (group["inner"] in ("adam", "adam_8bit") and not has_residual(group))


def apply_rule(stack: Stack, moments: Moments, group: Group, step: int) -> float:
    """Update `moments`, and overwrite the stack's gradients with steps. Returns a factor on the learning rate."""
    scale = group["scale"] or (1.0 if group["inner"] == "muon" else 0.25)
    if group["inner"] == "muon":
        return scale * _muon(stack, moments, group["betas"][0], has_residual(group))
    projected, rule = stack.project(), _adafactor if group["inner"] == "adafactor" else _adam
    direction, correction = rule(projected, moments, group, step)
    if has_residual(group):
        stack.add_product(projected, alpha=-scale)
        _scale_as_fira(stack.upright, projected, direction, moments)
    stack.add_product(direction, alpha=scale, beta=float(has_residual(group)))
    return correction


def _average(moments: Moments, name: str, value: Tensor, decay: float) -> Tensor:
    if name not in moments:
        moments[name] = torch.zeros_like(value)
    return moments[name].lerp_(value, 1 - decay)


# The default rule


def orthogonalize(matrices: Tensor, complete: Callable[[Tensor], Tensor] = lambda gram: gram) -> Tensor:
    """Nearly U Vᵀ for each wide matrix U S Vᵀ. `complete` adds up Gram matrices over ranks that split the columns."""
    a, b, c = _NEWTON_SCHULZ
    gram = complete(matrices @ matrices.mT)
    # The iteration needs singular values of at most 1, and the trace is the sum of their squares.
    trace = gram.diagonal(dim1=-2, dim2=-1).sum(-1)[:, None, None].clamp_(min=torch.finfo(gram.dtype).tiny)
    matrices, gram = matrices * trace.rsqrt(), gram / trace
    for index in range(_NEWTON_SCHULZ_ROUNDS):
        if index > 0:
            gram = complete(matrices @ matrices.mT)
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


def _muon(stack: Stack, moments: Moments, beta: float, residual: bool) -> float:
    """Muon's step inside the subspace, plus the gradient outside it, with rows and then columns normalised.

    Orthogonalising the whole sum was no better. It would cost (m / r)² times as much, and need whole gradients.
    """
    projected, size = stack.project(), stack.norm("mn")
    nesterov = _average(moments, "exp_avg", projected, beta).lerp(projected, 1 - beta)
    # Without a gradient, as for an idle expert, a fading momentum would go on taking full steps.
    direction = orthogonalize(nesterov, lambda gram: stack.summed(gram, "n")).mul_(size > 0)
    # The direction has r singular values near 1. This gives the other m − r a like size.
    weight = _RESIDUAL_WEIGHT * math.sqrt(stack.side - stack.basis.shape[-1]) if residual else 0.0
    factor = torch.where(size > 0, weight / size, 0.0)
    stack.values.mul_(factor)
    stack.add_product(direction.addcmul_(projected, factor, value=-1))
    for axis in "nm":
        stack.upright.div_(stack.norm(axis).clamp_(min=_MIN_NORM))
    return math.sqrt(stack.side)  # columns of norm 1, so this makes the RMS 1


# The paper's rules. Each maps R to a direction N, and also returns a factor on the learning rate.


def _adam(projected: Tensor, moments: Moments, group: Group, step: int) -> tuple[Tensor, float]:
    (beta1, beta2), squares = group["betas"], projected.square()
    if group["inner"] == "adam_mini":
        squares = squares.mean(-1, keepdim=True)
    first, second = _average(moments, "exp_avg", projected, beta1), _average(moments, "exp_avg_sq", squares, beta2)
    return first / second.sqrt().add_(group["eps"]), math.sqrt(1 - beta2**step) / (1 - beta1**step)


def _adafactor(projected: Tensor, moments: Moments, group: Group, step: int) -> tuple[Tensor, float]:
    squares, decay = projected.square().add_(_ADAFACTOR_EPS), 1 - step**-_ADAFACTOR_DECAY
    rows = _average(moments, "exp_avg_sq_row", squares.mean(-1, keepdim=True), decay)
    columns = _average(moments, "exp_avg_sq_column", squares.mean(-2, keepdim=True), decay)
    # Factor by factor, since the product of the two can underflow.
    direction = projected * (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()
    direction /= direction.square().mean((-2, -1), keepdim=True).sqrt().clamp(min=1)
    if group["betas"][0] == 0:
        return direction, 1.0
    lr = float(group["lr"])  # its momentum averages whole steps
    return _average(moments, "exp_avg", direction * lr, group["betas"][0]) * (1 / lr if lr else 0.0), 1.0


def _scale_as_fira(residual: Tensor, projected: Tensor, direction: Tensor, moments: Moments) -> None:
    """Scale each column of the gradient's `residual` as its projection was scaled, and limit its growth."""
    residual *= direction.norm(dim=-2, keepdim=True) / (projected.norm(dim=-2, keepdim=True) + 1e-8)
    size = torch.linalg.matrix_norm(residual, keepdim=True)
    bound = _FIRA_GROWTH * moments.get("residual_norm", torch.zeros_like(size))
    # A bound of zero would keep the residual at zero for ever.
    shrink = torch.where((bound > 0) & (size > bound), bound / size, 1.0)
    moments["residual_norm"] = size * shrink
    residual.mul_(shrink)
