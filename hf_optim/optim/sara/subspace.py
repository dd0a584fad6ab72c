"""SARA's subspaces: choosing one, and sharing that work among ranks."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hf_optim.optim.precision import working_dtype
from hf_optim.optim.state import Slot
from hf_optim.utils.shards import whole

# A sketch finds this many directions for each that is drawn.
_OVERSAMPLING = 3

# Choosing the subspace in which a matrix's moments live. Every tensor here is a matrix or a stack of them.


def is_flipped(matrix: Tensor) -> bool:
    """The shorter side is projected, and the right one of a square matrix, as in GaLore."""
    return matrix.shape[-2] >= matrix.shape[-1]


def upright(matrix: Tensor) -> Tensor:
    """A view whose first axis is the one to project."""
    return matrix.mT if is_flipped(matrix) else matrix


def _svd_spectrum(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The singular vectors of the projected side, as columns with LAPACK's signs, and their values, largest first."""
    left, values, right = torch.linalg.svd(grad, full_matrices=False)
    return right.mT if is_flipped(grad) else left, values


def gram_spectrum(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The same from the eigenvectors of G Gᵀ, which is far cheaper. The values come in units of the largest entry."""
    limits = torch.finfo(grad.dtype)
    # Scaled, or the squares of a small gradient would underflow.
    scaled = upright(grad) / grad.abs().amax((-2, -1), keepdim=True).clamp(min=limits.tiny)
    gram = scaled @ scaled.mT
    try:
        squares, vectors = torch.linalg.eigh(gram)
    except torch.linalg.LinAlgError:  # many equal eigenvalues can defeat single precision
        squares, vectors = (part.to(grad.dtype) for part in torch.linalg.eigh(gram.double()))
    # Rounding gives null directions eigenvalues of this size, whose roots are large enough to be drawn.
    is_noise = squares <= max(4, gram.shape[-1] ** 0.5 / 4) * limits.eps * squares[..., -1:]
    return vectors.flip(-1), squares.masked_fill(is_noise, 0).sqrt().flip(-1)


def _sketched_spectrum(grad: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """About the top `count` of them, by a randomised SVD (Halko and others, 2011), with no m × m eigenproblem."""
    matrix = upright(grad)
    if count >= matrix.shape[-2]:
        return gram_spectrum(grad)
    mixed = matrix.mT @ torch.randn(matrix.shape[-2], count, generator=generator).to(grad)
    mixed /= mixed.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(grad.dtype).tiny)  # against underflow
    span = torch.linalg.qr(matrix @ mixed).Q
    vectors, values = gram_spectrum(span.mT @ matrix)
    return span @ vectors, values


def sample_indices(values: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    """`rank` distinct indices in ascending order, each drawn in proportion to its value among those left.

    The largest of value / Exp(1) are distributed so. Zeros are drawn last, and uniformly.
    """
    clocks = torch.empty(values.shape).exponential_(generator=generator).clamp_(min=1e-30).to(values.device)
    keys = torch.where(values > 0, values / values.amax(-1, keepdim=True) / clocks, -clocks)
    return keys.topk(rank).indices.sort().values


def _with_fixed_signs(basis: Tensor) -> Tensor:
    """Each column with its largest entry positive, so that a direction that stays does not turn against its moment."""
    return basis * basis.gather(-2, basis.abs().argmax(-2, keepdim=True)).sign()


def basis_shape(matrix: Tensor, rank: int) -> tuple[int, ...]:
    side = min(matrix.shape[-2:])
    return (*matrix.shape[:-2], side, min(rank, side))


def _random_basis(grad: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    return torch.linalg.qr(torch.randn(basis_shape(grad, rank), generator=generator).to(grad)).Q


def choose_basis(grad: Tensor, rank: int, subspace: str, decomposition: str, generator: torch.Generator) -> Tensor:
    """At most `rank` orthonormal columns."""
    rank = min(rank, *grad.shape[-2:])
    if subspace == "random":
        return _random_basis(grad, rank, generator).contiguous()
    if decomposition == "sketch":
        vectors, values = _sketched_spectrum(grad, _OVERSAMPLING * rank, generator)
    else:
        vectors, values = _svd_spectrum(grad) if decomposition == "svd" else gram_spectrum(grad)
    if subspace == "top":
        basis = vectors[..., :rank]
    else:
        basis = vectors.take_along_dim(sample_indices(values, rank, generator).unsqueeze(-2), -1)
    # A copy, since a view would keep all the vectors alive.
    return (basis if decomposition == "svd" else _with_fixed_signs(basis)).clone(memory_format=torch.contiguous_format)


def overlap(basis: Tensor, other: Tensor) -> Tensor:
    """‖PᵀQ‖² / r: 1 for the same subspace, r / m on average for two random ones."""
    dtype = working_dtype(basis)
    return (basis.to(dtype).mT @ other.to(dtype)).square().sum((-2, -1)).mean() / basis.shape[-1]


# Refreshes on several ranks: one rank decomposes each matrix, and sends the basis to the others.


def shared_bases(
    slots: list[Slot], ranks: dist.ProcessGroup, choose: Callable[[Slot, Tensor], Tensor]
) -> Iterator[tuple[Slot, Tensor]]:
    """Each slot with its new basis. All `ranks` must pass the same slots, in the same order.

    The work goes in rounds of one matrix for each rank, so a rank never holds more than two gathered gradients.
    """
    # Matrices of like size go together, as a round takes as long as its largest.
    slots = sorted(slots, key=lambda slot: (min(slot.weight.shape[-2:]), slot.weight.numel()))
    for first in range(0, len(slots), ranks.size()):
        turn = slots[first : first + ranks.size()]
        own = _own_basis(turn, ranks.rank(), choose)
        for owner, slot in enumerate(turn):
            shape, weight = basis_shape(slot.weight, slot.group["rank"]), slot.weight
            basis = own if owner == ranks.rank() else None
            if basis is None:
                basis = torch.empty(shape, dtype=working_dtype(weight), device=weight.device)
            dist.broadcast(basis, group=ranks, group_src=owner)
            yield slot, basis


def _own_basis(turn: list[Slot], rank: int, choose: Callable[[Slot, Tensor], Tensor]) -> Tensor | None:
    own = None
    for owner, slot in enumerate(turn):  # every rank takes part in every gather, before any starts to decompose
        assert slot.weight.grad is not None
        if owner == rank:
            own = whole(slot.weight.grad)
        else:
            whole(slot.weight.grad)  # not kept, which would hold a third gradient during the next gather
    return None if own is None else choose(turn[rank], own)


class RefreshSync:
    """Finds the refreshes that all DDP replicas are about to do.

    Unlike FSDP2's shards, replicas may differ in what is due: an optimizer may hold a part of the model or weights of
    its own, and a rank may lack a gradient or skip a step. So the ranks exchange what is due, at steps that they
    have agreed on beforehand. Other steps need no exchange.
    """

    def __init__(self) -> None:
        self._steps_to_wait = 0

    def common(self, wrapper: DistributedDataParallel, due: list[Slot], wait: int) -> list[Slot]:
        """Those of `due` that are due on every rank, in one order. Call it at every step, even a skipped one.

        `wait` is the number of coming steps in which this rank will have nothing to refresh.
        """
        if self._steps_to_wait > 0:
            self._steps_to_wait -= 1
            return []
        by_weight = {slot.weight: slot for slot in due}
        named = wrapper.module.named_parameters()
        slots = [by_weight.get(weight) for name, weight in named if name not in wrapper.parameters_to_ignore]
        widths = [0 if slot is None else slot.group["rank"] for slot in slots]
        # One exchange gives both the lowest width and the highest.
        notes = torch.tensor([wait, *widths, *(-width for width in widths)], device=wrapper.device)
        dist.all_reduce(notes, dist.ReduceOp.MIN, group=wrapper.process_group)
        self._steps_to_wait, *bounds = notes.tolist()
        lowest, highest = bounds[: len(slots)], [-bound for bound in bounds[len(slots) :]]
        return [slot for slot, low, high in zip(slots, lowest, highest, strict=True) if slot and low == high]
