"""Choosing the subspace in which a matrix's moments live. Every tensor here is a matrix or a stack of them."""

import torch
from torch import Tensor


def is_flipped(matrix: Tensor) -> bool:
    """The shorter side is projected, and the right one of a square matrix, as in GaLore."""
    return matrix.shape[-2] >= matrix.shape[-1]


def upright(matrix: Tensor) -> Tensor:
    """A view whose first axis is the one to project."""
    return matrix.mT if is_flipped(matrix) else matrix


def svd_spectrum(grad: Tensor) -> tuple[Tensor, Tensor]:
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


def sample_indices(values: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    """`rank` distinct indices in ascending order, each drawn in proportion to its value among those left.

    The largest of value / Exp(1) are distributed so. Zeros are drawn last, and uniformly.
    """
    clocks = torch.empty(values.shape).exponential_(generator=generator).clamp_(min=1e-30).to(values.device)
    keys = torch.where(values > 0, values / values.amax(-1, keepdim=True) / clocks, -clocks)
    return keys.topk(rank).indices.sort().values


def with_fixed_signs(basis: Tensor) -> Tensor:
    """Each column with its largest entry positive, so that a direction that stays does not turn against its moment."""
    return basis * basis.gather(-2, basis.abs().argmax(-2, keepdim=True)).sign()


def basis_shape(matrix: Tensor, rank: int) -> tuple[int, ...]:
    side = min(matrix.shape[-2:])
    return (*matrix.shape[:-2], side, min(rank, side))


def random_basis(grad: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    return torch.linalg.qr(torch.randn(basis_shape(grad, rank), generator=generator).to(grad)).Q


def choose_basis(grad: Tensor, rank: int, subspace: str, decomposition: str, generator: torch.Generator) -> Tensor:
    """At most `rank` orthonormal columns."""
    rank = min(rank, *grad.shape[-2:])
    if subspace == "random":
        return random_basis(grad, rank, generator).contiguous()
    vectors, values = svd_spectrum(grad) if decomposition == "svd" else gram_spectrum(grad)
    if subspace == "top":
        basis = vectors[..., :rank]
    else:
        basis = vectors.take_along_dim(sample_indices(values, rank, generator).unsqueeze(-2), -1)
    # A copy, since a view would keep all the vectors alive.
    return (basis if decomposition == "svd" else with_fixed_signs(basis)).clone(memory_format=torch.contiguous_format)


def overlap(basis: Tensor, other: Tensor) -> Tensor:
    """‖PᵀQ‖² / r: 1 for the same subspace, r / m on average for two random ones."""
    return (basis.mT @ other).square().sum((-2, -1)).mean() / basis.shape[-1]
