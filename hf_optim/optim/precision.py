"""Stochastic rounding, which keeps half-precision updates unbiased with no master copy, and AdamW on top of it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.optim.adamw import adamw

from hf_optim.optim.kernels import kernels_for
from hf_optim.utils.shards import group_of

HALF = (torch.bfloat16, torch.float16)
_PIECE = 1 << 22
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


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching slices of equally shaped tensors, small enough that a float32 copy of one costs little."""
    rows = max(1, _PIECE // max(1, math.prod(tensors[0].shape[1:])))
    return zip(*(torch.atleast_1d(tensor).split(rows) for tensor in tensors), strict=True)


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Move float32 `values`, in place, to one of their two neighbours in `dtype`, so that the mean is kept.

    Each element's dither is uniform over seeds, which is all that needs; it takes no random number per element.
    """
    count = values.numel()
    period = (torch.arange(min(count, 1 << 16), device=values.device) * DITHER_STRIDE + seed % (1 << 16)) & 0xFFFF
    dither = period.int().repeat(-(-count // (1 << 16)))[:count].view(values.shape)
    return round_with_dither(values, dtype, dither)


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


@contextmanager
def widened(weight: Tensor, seed: int) -> Iterator[Tensor]:
    """The weight, to be changed in place. In half precision it is a float32 copy, which is then rounded back."""
    if weight.dtype not in HALF:
        yield weight
        return
    wide = weight.float()
    yield wide
    round_into(weight, wide, seed)


def round_into(weight: Tensor, values: Tensor, seed: int) -> None:
    """Give a half-precision weight these float32 values, rounded stochastically."""
    if kernels := kernels_for(weight, values):
        kernels.round_into(weight, values, seed)
        return
    for index, (target, part) in enumerate(_pieces(weight, values)):
        target.copy_(round_stochastically(part.clone(), weight.dtype, derive_seed(seed, index)))


@contextmanager
def flattened(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The weights as vectors, to be changed in place."""
    flat = [weight.reshape(-1) if weight.is_contiguous() else weight.contiguous().view(-1) for weight in weights]
    yield flat
    for weight, vector in zip(weights, flat, strict=True):
        if not weight.is_contiguous():
            weight.copy_(vector.view(weight.shape))


def add_scaled(weight: Tensor, direction: Tensor, scale: float, seed: int, shrink: float = 1.0) -> None:
    """weight ← shrink · weight + scale · direction."""
    if weight.dtype in HALF and (kernels := kernels_for(weight, direction)):
        kernels.add_scaled(weight, direction, scale, seed, shrink)
        return
    for index, (part, its_direction) in enumerate(_pieces(weight, direction)):
        with widened(part, derive_seed(seed, index)) as wide:
            if shrink != 1:
                wide.mul_(shrink)
            wide.add_(its_direction, alpha=scale)


def _norm(tensor: Tensor) -> Tensor:
    """The L2 norm, in at least float32."""
    if tensor.is_cpu and tensor.dtype not in HALF and tensor.is_contiguous():
        return torch.dot(tensor.view(-1), tensor.view(-1)).sqrt()  # several times faster there
    return torch.linalg.vector_norm(tensor, dtype=working_dtype(tensor))


def whole_norms(parts: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """The L2 norms of tensors that are split as `weights` are, from this rank's `parts`, in one exchange."""
    norms = [_norm(part).to(parts[0].device) for part in parts]
    groups = [group_of(weight) for weight in weights]
    for group in dict.fromkeys(filter(None, groups)):
        # Only the group's own entries: an unsharded weight may have a gradient on some ranks alone.
        members = [index for index, other in enumerate(groups) if other is group]
        squares = torch.stack([norms[index] for index in members]).square_()
        dist.all_reduce(squares, group=group)
        for index, root in zip(members, squares.sqrt_(), strict=True):
            norms[index] = root
    return torch.stack(norms)


# AdamW, through torch's fused kernel or, in half precision on a GPU, our own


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


def adamw_update(
    tensors: Iterable[AdamTensors], *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float = 0.0
) -> None:
    """One step of `torch.optim.AdamW`, in place."""
    options = {"lr": float(lr), "beta1": betas[0], "beta2": betas[1], "eps": eps, "weight_decay": weight_decay}
    alike = defaultdict(list)
    for item in tensors:
        if item.weight.dtype not in HALF:
            alike[item.step, item.weight.device, item.weight.dtype].append(item)
        elif kernels := kernels_for(item.weight, item.grad, *item.moments):
            kernels.adamw(*item, **options)
        else:
            _update_in_pieces(item, options)
    for items in alike.values():
        _kernel(items, options)


def _update_in_pieces(item: AdamTensors, options: dict[str, Any]) -> None:
    """A half-precision weight, through float32 copies of one slice at a time."""
    for index, (weight, grad, *moments) in enumerate(_pieces(item.weight, item.grad, *item.moments)):
        with ExitStack() as stack:
            wide = stack.enter_context(widened(weight, derive_seed(item.seed, index)))
            moments = [stack.enter_context(widened(m, derive_seed(item.seed, index, n))) for n, m in enumerate(moments)]
            _kernel([AdamTensors(wide, grad.float(), moments, item.step)], options)


def _kernel(items: list[AdamTensors], options: dict[str, Any]) -> None:
    weights, grads = [item.weight for item in items], [item.grad for item in items]
    first, second, *maximum = map(list, zip(*(item.moments for item in items), strict=True))
    device = weights[0].device
    # The fused kernel walks memory, so it would pair the wrong elements of tensors with other strides.
    fused = device.type in _FUSED_DEVICES and all(tensor.is_contiguous() for tensor in weights + grads + first)
    done = torch.full((len(items),), items[0].step - 1, dtype=torch.float32, device=device if fused else "cpu")
    peak = maximum[0] if maximum else []
    adamw(weights, grads, first, second, peak, list(done), fused=fused, amsgrad=bool(peak), maximize=False, **options)


def split_adamw_update(
    tensors: AdamTensors, square: Tensor, *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> None:
    """The same step, where the second moment averages `square` in place of the gradient's own square."""
    first, second, *maximum = tensors.moments
    first.lerp_(tensors.grad, 1 - betas[0])
    second.lerp_(square.to(second.dtype), 1 - betas[1])
    second = maximum[0].clamp_(min=second) if maximum else second
    direction = first / (second / (1 - betas[1] ** tensors.step)).sqrt_().add_(eps)
    add_scaled(tensors.weight, direction, -lr / (1 - betas[0] ** tensors.step), tensors.seed, 1 - lr * weight_decay)
