"""The paper's random linear sketches, and its AdamW step on them.

The vector is cut into blocks, and all get the same thin random matrix R with E[R Rᵀ] = I, after a random sign on each
element that keeps their noise apart. For SRHT, R holds just the sampled columns of the Hadamard matrix. So sketching
is one matrix product, with a few dozen operations per element, and no transform is ever computed whole.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from hf_optim.optim.kernels import alike
from hf_optim.optim.precision import AdamTensors, add_scaled, copy_into, derive_seed, picked
from hf_optim.optim.sadl.pieces import Piece, chunk_size, cut

# A block sends at least this many numbers, so rounding their count misses the asked share by at most 3%.
_MIN_WIDTH = 16


def hadamard_columns(size: int, columns: Tensor) -> Tensor:
    """Those columns of the Walsh-Hadamard matrix, whose `size` is a power of two."""
    matrix = torch.ones(1, len(columns))
    for bit in range(size.bit_length() - 1):
        matrix = torch.cat([matrix, matrix * (1 - 2 * (columns >> bit & 1))])
    return matrix


def _signs(count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2, (count,), generator=generator, dtype=torch.float32) * 2 - 1


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()


def _block_matrix(kind: str, rows: int, width: int, seed: int) -> Tensor:
    """R, of shape (rows, width)."""
    generator = torch.Generator().manual_seed(seed)
    if kind == "gaussian":
        return torch.randn(rows, width, generator=generator) / math.sqrt(width)
    signs = _signs(rows, generator)[:, None]
    if kind == "count_sketch":
        return torch.zeros(rows, width).scatter_(1, torch.randint(width, (rows, 1), generator=generator), signs)
    size = _power_of_two(rows)
    columns = torch.randperm(size, generator=generator)[:width]
    return hadamard_columns(size, columns)[:rows] * signs / math.sqrt(width)


@lru_cache(maxsize=1)
def _sign_table(length: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Each chunk reads a random window of this: drawing a sign per element would cost more than all the rest."""
    return _signs(2 * length, torch.Generator().manual_seed(0)).to(device, dtype)


class _Chunk(NamedTuple):
    matrix: Tensor
    signs: Tensor
    pieces: list[Piece]
    numbers: int  # in its part of the sketch


class Sketch:
    """One random linear sketch of tensors, read as one long vector. `like` gives the device and dtype to work in."""

    def __init__(self, sizes: Sequence[int], compression: float, kind: str, seed: int, like: Tensor) -> None:
        total, block = sum(sizes), _block_size(compression)
        length = max(block, min(chunk_size(like), _power_of_two(total)))
        whole = total - total % block
        bounds = [(start, min(start + length, whole)) for start in range(0, whole, length)]
        bounds += [(whole, total)] if whole < total else []  # a shorter block, with a matrix of its own
        table, matrices = _sign_table(length, like.device, like.dtype), {}
        self._chunks = []
        for (start, end), pieces in zip(bounds, cut(sizes, bounds), strict=True):
            rows = min(block, end - start)
            if rows not in matrices:
                # An exact sketch needs all the columns of a block that is padded to a power of two.
                width = _block_width(_power_of_two(rows) if compression == 1 else rows, compression)
                matrices[rows] = _block_matrix(kind, rows, width, derive_seed(seed, rows)).to(like)
            signs = table[derive_seed(seed, "signs", start) % length :][: end - start]
            self._chunks.append(_Chunk(matrices[rows], signs, pieces, (end - start) // rows * matrices[rows].shape[1]))
        self._buffer = like.new_empty(length)

    def compress(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """The sketch of flat tensors, the paper's sk. None stands for zeros."""
        parts = []
        for chunk in self._chunks:
            values = self._buffer[: len(chunk.signs)]
            given = [
                (tensor[span], place) for index, span, place in chunk.pieces if (tensor := tensors[index]) is not None
            ]
            if len(given) < len(chunk.pieces):
                values.zero_()
            copy_into([values[place] for _, place in given], [part for part, _ in given])
            parts.append((values.mul_(chunk.signs).view(-1, len(chunk.matrix)) @ chunk.matrix).flatten())
        return torch.cat(parts)

    def expand(self, sketch: Tensor) -> Iterator[tuple[list[Piece], Tensor]]:
        """The paper's desk, chunk by chunk: its pieces, and their values, which the next chunk overwrites."""
        for chunk, blocks in self._blocks(sketch):
            values = self._buffer[: len(chunk.signs)]
            torch.mm(blocks, chunk.matrix.T, out=values.view(-1, len(chunk.matrix)))
            yield chunk.pieces, values.mul_(chunk.signs)

    def variances(self, sketch: Tensor) -> Iterator[Tensor]:
        """Chunk by chunk, about the variance of each element of `expand`: its block's mean squared sketch."""
        for chunk, blocks in self._blocks(sketch):
            yield blocks.square().mean(1).repeat_interleave(len(chunk.matrix))

    def _blocks(self, sketch: Tensor) -> Iterator[tuple[_Chunk, Tensor]]:
        for chunk, part in zip(self._chunks, sketch.split([chunk.numbers for chunk in self._chunks]), strict=True):
            yield chunk, part.view(-1, chunk.matrix.shape[1])


def _block_size(compression: float) -> int:
    return _power_of_two(_MIN_WIDTH / compression)


def _block_width(rows: int, compression: float) -> int:
    return max(1, round(rows * compression))


def floored_squares(sketch: Sketch, mean: Tensor) -> Iterator[Tensor]:
    """Without the floor, the first steps divide by the root of one random number's square, and some explode."""
    for (_, values), variances in zip(sketch.expand(mean), sketch.variances(mean), strict=True):
        yield torch.maximum(values.square(), variances)


def split_adamw_update(
    tensors: list[AdamTensors],
    squares: list[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """AdamW's step, where the second moment averages `squares` in place of the gradients' own squares."""
    for members in alike([(item.weight,) for item in tensors], [item.step for item in tensors]):
        items = picked(tensors, members)
        first, second, *maximum = map(list, zip(*(item.moments for item in items), strict=True))
        torch._foreach_lerp_(first, [item.grad for item in items], 1 - betas[0])
        torch._foreach_lerp_(second, [square.to(second[0].dtype) for square in picked(squares, members)], 1 - betas[1])
        if maximum:
            torch._foreach_maximum_(maximum[0], second)
        roots = torch._foreach_div(maximum[0] if maximum else second, 1 - betas[1] ** items[0].step)
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, eps)
        weights, seeds = [item.weight for item in items], [item.seed for item in items]
        scale = -lr / (1 - betas[0] ** items[0].step)
        add_scaled(weights, torch._foreach_div(first, roots), scale, seeds, shrink=1 - lr * weight_decay)
