"""Updates of lists of tensors, with stochastic rounding, which keeps half precision unbiased with no master copy.

A list may mix shapes, dtypes and devices, and the operations that it takes do not grow with its length. Float32 goes
through torch's foreach and fused kernels. Half precision goes through Triton, or else through float32 `buckets`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.optim.adamw import adamw

from hf_optim.optim.kernels import Row, alike, gpu_kernels
from hf_optim.utils.shards import group_of

T = TypeVar("T")

HALF = (torch.bfloat16, torch.float16)
# The elements in a bucket. A CPU is fastest with what fits its cache, and a GPU with few launches.
_CPU_BUCKET, _GPU_BUCKET = 1 << 20, 1 << 24
# Any odd stride keeps each element's dither uniform. This one, 2^16 over the golden ratio, also spreads neighbours.
DITHER_STRIDE = 40503

_FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")


def derive_seed(*parts: int | str) -> int:
    """63 bits that depend on every part, and are the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def working_dtype(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def without_autocast(weight: Tensor) -> AbstractContextManager[Any]:
    """A step may be called inside a loop's autocast block, where its matrix products would lose their precision."""
    kind = weight.device.type
    return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext()


def zeros_for(weight: Tensor) -> Tensor:
    """A buffer of the weight's shape, in at least float32."""
    return torch.zeros(weight.shape, dtype=working_dtype(weight), device=weight.device)


def picked(items: Sequence[T], indices: Iterable[int]) -> list[T]:
    return [items[index] for index in indices]


def copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for members in alike(list(zip(targets, sources, strict=True))):
        torch._foreach_copy_(picked(targets, members), picked(sources, members))


def copies(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    targets = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    copy_into(targets, tensors)
    return targets


def in_float32(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Float32 copies of those in half precision, and the others as they are."""
    wide = iter(copies([tensor for tensor in tensors if tensor.dtype in HALF], torch.float32))
    return [next(wide) if tensor.dtype in HALF else tensor for tensor in tensors]


class Bucket(NamedTuple):
    """Slices of rows that are `alike`, small enough together that float32 copies of them cost little."""

    owners: list[int]  # each slice's row
    starts: list[int]  # its first element in that row
    columns: list[list[Tensor]]  # the slices of the rows' first tensors, of their second ones, and so on

    def seeds(self, seeds: Sequence[int]) -> list[int]:
        """From each row's seed, those that round each slice as it would be rounded in the whole tensor."""
        return [seeds[owner] + start * DITHER_STRIDE for owner, start in zip(self.owners, self.starts, strict=True)]


def buckets(rows: Sequence[Row]) -> Iterator[Bucket]:
    """Cut large rows, and pack small ones together. Rows that are `alike` keep their order."""
    for members in alike(rows):
        first = rows[members[0]]
        limit = _CPU_BUCKET if first[0].is_cpu else _GPU_BUCKET
        bucket, size = Bucket([], [], [[] for _ in first]), 0
        for owner in members:
            for start, pieces in _pieces(rows[owner], limit):
                if size and size + pieces[0].numel() > limit:
                    yield bucket
                    bucket, size = Bucket([], [], [[] for _ in first]), 0
                size += pieces[0].numel()
                bucket.owners.append(owner)
                bucket.starts.append(start)
                for column, piece in zip(bucket.columns, pieces, strict=True):
                    column.append(piece)
        yield bucket


def _pieces(row: Row, limit: int) -> Iterable[tuple[int, Row]]:
    """Slices along the first axis, which work for any strides, each with the index of its first element."""
    if row[0].numel() <= limit:
        return [(0, row)]
    width = math.prod(row[0].shape[1:])
    height = max(1, limit // width)
    return [(top * width, [tensor[top : top + height] for tensor in row]) for top in range(0, len(row[0]), height)]


# Stochastic rounding


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Move float32 `values`, in place, to one of their two neighbours in `dtype`, so that the mean is kept."""
    return round_with_dither(values, dtype, _dither([values.numel()], [seed], values.device).view(values.shape))


def _dither(sizes: list[int], seeds: Sequence[int], device: torch.device) -> Tensor:
    """16 bits for each element of tensors that lie end to end: its index times the stride, plus its tensor's seed.

    That is uniform over seeds, which is all that unbiased rounding needs. It takes no random number per element.
    """
    # The product overflows, which leaves its low bits right.
    dither = torch.arange(sum(sizes), dtype=torch.int32, device=device).mul_(DITHER_STRIDE)
    starts = accumulate(sizes, initial=0)
    shifts = [(seed - start * DITHER_STRIDE) & 0xFFFF for seed, start in zip(seeds, starts, strict=False)]
    torch._foreach_add_(dither.split(sizes), shifts)
    return dither.bitwise_and_(0xFFFF)


def round_with_dither(values: Tensor, dtype: torch.dtype, dither: Tensor) -> Tensor:
    """The same, given 16 bits of `dither` for each element."""
    if dtype == torch.bfloat16:  # the upper half of a float32
        # CUDA's NaN has all its bits set, and the dither would carry it over to zero.
        values.view(torch.int32).clamp_(max=0x7FFF0000).add_(dither).bitwise_and_(-(1 << 16))
        return values
    half = torch.finfo(dtype)
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = binade.clamp_(min=half.tiny).mul_(half.eps)
    # 13 bits, as more would themselves be rounded in the sum.
    return values.div_(spacing).add_(dither >> 3, alpha=2**-13).floor_().mul_(spacing)


def round_into(weights: Sequence[Tensor], values: Sequence[Tensor], seeds: Sequence[int]) -> None:
    """Give the weights these float32 values, rounded stochastically for those in half precision."""
    for rows, its_seeds in _batches(list(zip(weights, values, strict=True)), seeds):
        dtype = rows[0][0].dtype
        if dtype not in HALF:
            copy_into(*zip(*rows, strict=True))
        elif kernels := gpu_kernels(rows[0]):
            kernels.round_into(rows, its_seeds)
        else:
            for bucket in buckets(rows):
                targets, sources = bucket.columns
                flat, sizes = torch.cat([part.reshape(-1) for part in sources]), [part.numel() for part in sources]
                round_with_dither(flat, dtype, _dither(sizes, bucket.seeds(its_seeds), flat.device))
                copy_into(targets, [part.view_as(like) for part, like in zip(flat.split(sizes), targets, strict=True)])


def _batches(rows: Sequence[Row], seeds: Sequence[int]) -> Iterator[tuple[list[Row], list[int]]]:
    return ((picked(rows, members), picked(seeds, members)) for members in alike(rows))


@contextmanager
def widened(weights: Sequence[Tensor], seeds: Sequence[int]) -> Iterator[list[Tensor]]:
    """The weights, to be changed in place. Those in half precision are float32 copies, which are then rounded back."""
    wide = in_float32(weights)
    yield wide
    halves = [index for index, weight in enumerate(weights) if weight.dtype in HALF]
    round_into(picked(weights, halves), picked(wide, halves), picked(seeds, halves))


@contextmanager
def flattened(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The weights as vectors, to be changed in place."""
    flat = [weight.reshape(-1) if weight.is_contiguous() else weight.contiguous().view(-1) for weight in weights]
    yield flat
    for weight, vector in zip(weights, flat, strict=True):
        if not weight.is_contiguous():
            weight.copy_(vector.view(weight.shape))


def add_scaled(
    weights: Sequence[Tensor], directions: Sequence[Tensor], scale: float, seeds: Sequence[int], shrink: float = 1.0
) -> None:
    """weight ← shrink · weight + scale · direction."""
    for rows, its_seeds in _batches(list(zip(weights, directions, strict=True)), seeds):
        if not _has_half(rows[0]):
            _add([weight for weight, _ in rows], [direction for _, direction in rows], scale, shrink)
        elif kernels := gpu_kernels(rows[0]):
            kernels.add_scaled(rows, scale, its_seeds, shrink)
        else:
            for bucket in buckets(rows):
                with widened(bucket.columns[0], bucket.seeds(its_seeds)) as wide:
                    _add(wide, in_float32(bucket.columns[1]), scale, shrink)


def _has_half(row: Row) -> bool:
    return any(tensor.dtype in HALF for tensor in row)


def _add(weights: list[Tensor], directions: list[Tensor], scale: float, shrink: float) -> None:
    if shrink != 1:
        torch._foreach_mul_(weights, float(shrink))
    torch._foreach_add_(weights, directions, alpha=float(scale))


# Norms


def local_norms(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm of each tensor, in at least float32, on the first one's device."""
    norms: dict[int, Tensor] = {}
    for members in alike([(tensor,) for tensor in tensors]):
        batch = picked(tensors, members)
        if batch[0].is_cpu and batch[0].dtype not in HALF and batch[0].is_contiguous():
            found = torch.stack([torch.dot(part.view(-1), part.view(-1)) for part in batch]).sqrt()  # far faster there
        else:
            found = torch.stack(torch._foreach_norm(batch, 2, dtype=working_dtype(batch[0])))
        norms.update(zip(members, found.to(tensors[0].device), strict=True))
    return torch.stack([norms[index] for index in range(len(tensors))])


def over_shards(norms: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """From this rank's `norms` of tensors that are split as `weights` are, those of the whole, in one exchange."""
    entries, groups = list(norms), [group_of(weight) for weight in weights]
    for group in dict.fromkeys(filter(None, groups)):
        # Only the group's own entries: an unsharded weight may have a gradient on some ranks alone.
        members = [index for index, other in enumerate(groups) if other is group]
        squares = torch.stack(picked(entries, members)).square_()
        dist.all_reduce(squares, group=group)
        for index, root in zip(members, squares.sqrt_(), strict=True):
            entries[index] = root
    return torch.stack(entries)


def whole_norms(parts: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """The L2 norms of tensors that are split as `weights` are, from this rank's `parts`."""
    return over_shards(local_norms(parts), weights)


# AdamW


class AdamTensors(NamedTuple):
    """A weight, its gradient and its moments, all of one shape."""

    weight: Tensor
    grad: Tensor
    moments: Sequence[Tensor]  # the first, the second and, for AMSGrad, the second's maximum
    step: int  # counts from 1
    seed: int = 0  # for rounding a half-precision weight


def adam_moments(state: dict[str, Any], like: Tensor, amsgrad: bool = False) -> list[Tensor]:
    """The moments in `state`, which start at zero."""
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + amsgrad]
    state.update({name: zeros_for(like) for name in names if name not in state})
    return [state[name] for name in names]


def adam_options(group: dict[str, Any]) -> dict[str, Any]:
    return {name: group[name] for name in ("lr", "betas", "eps", "weight_decay")}


def adam_rates(step: int, lr: float, betas: tuple[float, float], eps: float) -> tuple[float, ...]:
    """For our kernels: the two moments' rates, and a, b and eps of the update a · m / (b · √v + eps)."""
    return 1 - betas[0], 1 - betas[1], lr / (1 - betas[0] ** step), (1 - betas[1] ** step) ** -0.5, eps


def adamw_update(
    tensors: Iterable[AdamTensors], *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float = 0.0
) -> None:
    """One step of `torch.optim.AdamW`, in place. Moments in half precision are rounded stochastically too."""
    items, lr = list(tensors), float(lr)
    options = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": eps, "weight_decay": weight_decay}
    all_rows = [(item.weight, item.grad, *item.moments) for item in items]
    for members in alike(all_rows, [item.step for item in items]):
        rows, seeds, step = picked(all_rows, members), [items[index].seed for index in members], items[members[0]].step
        if not _has_half(rows[0]):
            _torch_adamw([list(column) for column in zip(*rows, strict=True)], step, options)
        elif kernels := gpu_kernels(rows[0]):
            kernels.adamw(rows, adam_rates(step, lr, betas, eps), 1 - lr * weight_decay, seeds)
        else:
            for bucket in buckets(rows):
                weights, grads, *moments = bucket.columns
                with ExitStack() as stack:
                    # The weight and each moment take their own 16 bits of the seed.
                    wide = [
                        stack.enter_context(widened(column, bucket.seeds([seed >> shift for seed in seeds])))
                        for column, shift in zip([weights, *moments], (0, 16, 32, 32), strict=False)
                    ]
                    _torch_adamw([wide[0], in_float32(grads), *wide[1:]], step, options)


def _torch_adamw(columns: list[list[Tensor]], step: int, options: dict[str, Any]) -> None:
    weights, grads, first, second, *maximum = columns
    device = weights[0].device
    # The fused kernel walks memory, so it would pair the wrong elements of tensors with other strides.
    fused = device.type in _FUSED_DEVICES and all(tensor.is_contiguous() for column in columns for tensor in column)
    done = torch.full((len(weights),), step - 1, dtype=torch.float32, device=device if fused else "cpu")
    peak = maximum[0] if maximum else []
    mode: dict[str, Any] = {"fused": fused, "foreach": not fused, "amsgrad": bool(peak), "maximize": False}
    adamw(weights, grads, first, second, peak, list(done), **mode, **options)
