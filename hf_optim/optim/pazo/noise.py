"""Counter-based noise, added to a weight in the sweep that reads it.

The number for element i of a tensor is a hash of i and a seed. So any slice or choice of rows can be made alone, in
any order, on any device, and nothing is stored. Numba runs it on a CPU and Triton on a GPU; without them,
plain tensor operations give the same numbers.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_optim.optim.pazo.noise_constants import CUBIC, LINEAR, MIXERS, STEP
from hf_optim.optim.precision import DITHER_STRIDE, HALF, derive_seed, flattened, round_with_dither, working_dtype

_RUN = 1 << 13  # elements that a thread takes at a time
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 17, 1 << 22
_LOW_32 = 0xFFFFFFFF
_TRITON_DEVICES = ("cuda", "xpu")


class Direction(NamedTuple):
    """scale · z / √variance for one weight, where z is the noise of `seed`, unless `values` takes its place.

    `offset` is where a shard starts in its whole weight.
    """

    seed: int
    scale: float = 1.0
    variance: Tensor | None = None
    values: Tensor | None = None
    offset: int = 0

    def times(self, factor: float) -> "Direction":
        return self._replace(scale=self.scale * factor)


class Move(NamedTuple):
    """weight ← shrink · weight + direction."""

    weight: Tensor
    direction: Direction
    shrink: float


def hashed_normal(index: Tensor, keys: tuple[int, ...]) -> Tensor:
    """The definition of the noise: a float32, standard normal but for its far tails, for each 64-bit `index`."""
    bits = ((index & _LOW_32) * STEP + keys[0]) & _LOW_32
    bits = (((bits ^ (bits >> 16)) * MIXERS[0]) & _LOW_32) ^ keys[1]
    bits = ((bits ^ (bits >> 15)) * MIXERS[1]) & _LOW_32
    bits = bits ^ (bits >> 15)
    pairs = (bits & 0x00FF00FF) + ((bits >> 8) & 0x00FF00FF)
    total = ((pairs & 0xFFFF) + (pairs >> 16) - 510).float()
    return total * (LINEAR + CUBIC * (total * total))


def _keys(seed: int, offset: int = 0) -> tuple[int, int, int]:
    """Two for the noise, and one for rounding. Both are linear in the index, so its offset goes into the keys."""
    return (seed + offset * STEP) & _LOW_32, seed >> 32, (derive_seed(seed) + offset * DITHER_STRIDE) & 0xFFFF


def normal(seed: int, start: int, count: int, device: torch.device) -> Tensor:
    """Elements `start` to `start + count` of the noise."""
    if device.type == "cpu" and (kernels := _cpu_kernels()):
        return kernels.normal(count, torch.arange(start, start + count, _RUN, device=device), _RUN, _keys(seed))
    if kernels := _triton_kernels(device):
        noise = torch.empty(count, dtype=torch.float32, device=device)
        kernels.shift(None, noise, _keys(seed, start))
        return noise
    return hashed_normal(torch.arange(start, start + count, device=device), _keys(seed))


def spans(count: int, device: torch.device, start: int = 0) -> Iterator[slice]:
    """Chunks whose temporaries are small."""
    size = _CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK
    return (slice(first, min(first + size, start + count)) for first in range(start, start + count, size))


def shift_range(weight: Tensor, direction: Direction, start: int, out: Tensor, shrink: float = 1.0) -> Tensor:
    """Fill flat `out` with shrink · weight + direction, from element `start` on. `out` may be all of flat `weight`.

    Half precision is rounded stochastically, or the shift of a large weight would vanish.
    """
    keys = _keys(direction.seed, direction.offset)
    if kernels := _kernels_for(weight, direction):
        starts = torch.arange(start, start + len(out), _RUN, device=weight.device)
        kernels.shift(weight, out, starts, _RUN, keys, direction.scale, shrink)
        return out
    if kernels := _triton_kernels_for(weight):
        span = slice(start, start + len(out))
        factors = {name: factor[span] for name, factor in _factors(direction).items()}
        keys = _keys(direction.seed, direction.offset + start)
        kernels.shift(weight[span], out, keys, direction.scale, shrink, **factors)
        return out
    for span in spans(len(out), weight.device, start):
        part = out[span.start - start : span.stop - start]
        index = torch.arange(span.start, span.stop, device=weight.device) if weight.dtype in HALF else None
        noise = normal(direction.seed, direction.offset + span.start, len(part), weight.device)
        part.copy_(_add(weight[span], _shaped(direction, noise, span, weight), index, keys[2], shrink))
    return out


def move_weights(moves: Sequence[Move]) -> None:
    """In place. On a GPU, all weights of one dtype take one launch."""
    together: dict[Any, tuple[ModuleType, list[Any]]] = {}
    for weight, direction, shrink in moves:
        if not _factors(direction) and (kernels := _triton_kernels_for(weight)):
            keys = _keys(direction.seed, direction.offset)
            _, rows = together.setdefault((weight.device, weight.dtype), (kernels, []))
            rows.append((weight, keys, direction.scale, shrink))
        else:
            with flattened([weight]) as (flat,):
                shift_range(flat, direction, 0, flat, shrink)
    for kernels, rows in together.values():
        kernels.shift_together(rows)


def shift_rows(weight: Tensor, direction: Direction, rows: Tensor, width: int) -> Tensor:
    """The same for the given `rows`, of `width` elements each, of flat `weight`. They must be in range."""
    keys = _keys(direction.seed)
    if width and (kernels := _triton_kernels_for(weight)):
        rows = rows.long().contiguous()

        def picked(flat: Tensor) -> Tensor:  # by torch, which checks the bounds
            return flat.view(-1, width).index_select(0, rows).view(-1)

        out, factors = picked(weight), {name: picked(factor) for name, factor in _factors(direction).items()}
        kernels.shift(out, out, keys, direction.scale, rows=rows, **factors)
        return out
    starts = rows.long() * width
    if kernels := _kernels_for(weight, direction):
        out = weight.new_empty(len(rows) * width)
        kernels.shift(weight, out, starts, width, keys, direction.scale, 1.0)
        return out
    index = (starts[:, None] + torch.arange(width, device=weight.device)).flatten()
    return _add(weight[index], _shaped(direction, hashed_normal(index, keys), index, weight), index, keys[2], 1.0)


def _factors(direction: Direction) -> dict[str, Tensor]:
    """The direction's own tensors, flat."""
    tensors = {"variance": direction.variance, "values": direction.values}
    return {name: tensor.contiguous().view(-1) for name, tensor in tensors.items() if tensor is not None}


def _shaped(direction: Direction, noise: Tensor, where: slice | Tensor, weight: Tensor) -> Tensor:
    """The direction at the elements `where`, given the noise there."""
    if direction.values is not None:
        noise = direction.values.reshape(-1)[where]
    noise = noise.to(working_dtype(weight)) * direction.scale
    return noise if direction.variance is None else noise.mul_(direction.variance.view(-1)[where].rsqrt())


def _add(values: Tensor, change: Tensor, index: Tensor | None, key: int, shrink: float) -> Tensor:
    total = values.to(change.dtype) * shrink + change
    if values.dtype in HALF:
        assert index is not None
        total = round_with_dither(total, values.dtype, ((index * DITHER_STRIDE + key) & 0xFFFF).int())
    return total.to(values.dtype)


def _kernels_for(weight: Tensor, direction: Direction) -> ModuleType | None:
    is_plain = direction.variance is None and direction.values is None
    return _cpu_kernels() if is_plain and weight.is_cpu and weight.dtype in (torch.float32, torch.bfloat16) else None


@cache
def _cpu_kernels() -> ModuleType | None:
    try:
        from hf_optim.optim.pazo import noise_cpu
    except ImportError as error:
        warnings.warn(f"PaZO's noise is many times slower without Numba ({error}).", RuntimeWarning, stacklevel=2)
        return None
    return noise_cpu


def _triton_kernels_for(weight: Tensor) -> ModuleType | None:
    return _triton_kernels(weight.device) if weight.dtype in (torch.float32, *HALF) and weight.is_contiguous() else None


@cache
def _triton_kernels(device: torch.device) -> ModuleType | None:
    if device.type not in _TRITON_DEVICES:
        return None
    try:
        from hf_optim.optim.pazo import noise_triton

        trial = torch.zeros(16, dtype=torch.float32, device=device)
        noise_triton.shift(trial, trial, _keys(0))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing package, a missing C compiler and an old card all show differently
        warnings.warn(f"PaZO's noise is many times slower without Triton: {error!r:.300}", RuntimeWarning, stacklevel=2)
        return None
    return noise_triton
