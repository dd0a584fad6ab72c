"""Reading many tensors as one long vector, a chunk at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

# Elements handled at once: enough to keep the threads or an accelerator busy, yet few enough for a CPU's last cache.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 21, 1 << 24


def chunk_size(like: Tensor) -> int:
    return _CPU_CHUNK if like.is_cpu else _ACCELERATOR_CHUNK


class Piece(NamedTuple):
    """The elements `span` of flattened tensor number `tensor`, which lie at `place` in their chunk."""

    tensor: int
    span: slice
    place: slice


def cut(sizes: Sequence[int], bounds: list[tuple[int, int]]) -> Iterator[list[Piece]]:
    """The pieces of each chunk. The chunks' `bounds` start at 0 and leave no gap."""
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
