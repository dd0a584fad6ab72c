"""Random linear sketches of a list of tensors, read as one long vector.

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

from hf_optim.optim._precision import derive_seed

# A block sends at least this many numbers, so rounding their count misses the asked share by at most 3%.
_MIN_WIDTH = 16
# Elements handled at once: enough to keep the threads or an accelerator busy, yet few enough for a CPU's last cache.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 21, 1 << 24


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


def block_matrix(kind: str, rows: int, width: int, seed: int, turn: int = 0) -> Tensor:
    """R, of shape (rows, width). For SRHT, successive turns under one seed take disjoint columns while any are left."""
    generator = torch.Generator().manual_seed(seed)
    if kind == "gaussian":
        return torch.randn(rows, width, generator=generator) / math.sqrt(width)
    signs = _signs(rows, generator)[:, None]
    if kind == "count_sketch":
        return torch.zeros(rows, width).scatter_(1, torch.randint(width, (rows, 1), generator=generator), signs)
    size = _power_of_two(rows)
    columns = torch.randperm(size, generator=generator)[(torch.arange(width) + turn * width) % size]
    return hadamard_columns(size, columns)[:rows] * signs / math.sqrt(width)


@lru_cache(maxsize=1)
def _sign_table(length: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Each chunk reads a random window of this: drawing a sign per element would cost more than all the rest."""
    return _signs(2 * length, torch.Generator().manual_seed(0)).to(device, dtype)


class Piece(NamedTuple):
    """The elements `span` of flattened tensor number `tensor`, which lie at `place` in their chunk."""

    tensor: int
    span: slice
    place: slice


class _Chunk(NamedTuple):
    matrix: Tensor
    signs: Tensor
    pieces: list[Piece]
    numbers: int  # in its part of the sketch


class Sketch:
    """One draw of sk and desk for tensors of the given sizes. `like` gives the device and dtype to work in."""

    def __init__(
        self, sizes: Sequence[int], compression: float, kind: str, seed: int, like: Tensor, turn: int = 0
    ) -> None:
        total, block = sum(sizes), block_size(compression)
        length = max(block, min(_CPU_CHUNK if like.is_cpu else _ACCELERATOR_CHUNK, _power_of_two(total)))
        whole = total - total % block
        bounds = [(start, min(start + length, whole)) for start in range(0, whole, length)]
        bounds += [(whole, total)] if whole < total else []  # a shorter block, with a matrix of its own
        table, matrices = _sign_table(length, like.device, like.dtype), {}
        self._chunks = []
        for (start, end), pieces in zip(bounds, _cut(sizes, bounds), strict=True):
            rows = min(block, end - start)
            if rows not in matrices:
                # An exact sketch needs all the columns of a block that is padded to a power of two.
                width = block_width(_power_of_two(rows) if compression == 1 else rows, compression)
                matrices[rows] = block_matrix(kind, rows, width, derive_seed(seed, rows), turn).to(like)
            signs = table[derive_seed(seed, "signs", start) % length :][: end - start]
            self._chunks.append(_Chunk(matrices[rows], signs, pieces, (end - start) // rows * matrices[rows].shape[1]))
        self._buffer = like.new_empty(length)

    def compress(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """sk of flat tensors. None stands for zeros."""
        parts = []
        for chunk in self._chunks:
            for index, span, place in chunk.pieces:
                if (tensor := tensors[index]) is None:
                    self._buffer[place] = 0
                else:
                    torch.mul(tensor[span], chunk.signs[place], out=self._buffer[place])
            parts.append((self._buffer[: len(chunk.signs)].view(-1, len(chunk.matrix)) @ chunk.matrix).flatten())
        return torch.cat(parts)

    def expand(self, sketch: Tensor, project: bool = False) -> Iterator[tuple[list[Piece], Tensor]]:
        """desk, chunk by chunk: its pieces, and their values, which the next chunk overwrites.

        With `project`, an SRHT's result is shrunk from an unbiased estimate to the orthogonal projection.
        """
        for chunk, blocks in self._blocks(sketch):
            rows, width = chunk.matrix.shape
            values = self._buffer[: len(chunk.signs)]
            blocks = blocks * (width / _power_of_two(rows)) if project else blocks
            torch.mm(blocks, chunk.matrix.T, out=values.view(-1, rows))
            yield chunk.pieces, values.mul_(chunk.signs)

    def variances(self, sketch: Tensor) -> Iterator[Tensor]:
        """Chunk by chunk, about how far each element of desk scatters: its block's mean squared sketch."""
        for chunk, blocks in self._blocks(sketch):
            yield blocks.square().mean(1).repeat_interleave(len(chunk.matrix))

    def _blocks(self, sketch: Tensor) -> Iterator[tuple[_Chunk, Tensor]]:
        for chunk, part in zip(self._chunks, sketch.split([chunk.numbers for chunk in self._chunks]), strict=True):
            yield chunk, part.view(-1, chunk.matrix.shape[1])


def block_size(compression: float) -> int:
    return _power_of_two(_MIN_WIDTH / compression)


def block_width(rows: int, compression: float) -> int:
    return max(1, round(rows * compression))


def turns_to_cover(compression: float) -> int:
    """How many turns of an SRHT it takes to use every column."""
    block = block_size(compression)
    return math.ceil(block / block_width(block, compression))


def _cut(sizes: Sequence[int], bounds: list[tuple[int, int]]) -> Iterator[list[Piece]]:
    index = used = 0
    for start, end in bounds:
        pieces, filled = [], 0
        while filled < end - start:
            count = min(sizes[index] - used, end - start - filled)
            pieces.append(Piece(index, slice(used, used + count), slice(filled, filled + count)))
            filled, used = filled + count, used + count
            if used == sizes[index]:
                index, used = index + 1, 0
        yield pieces
