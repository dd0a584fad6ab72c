"""Adam's arithmetic for all our optimizers, through torch's fused kernel or, in half precision on a GPU, our own."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from hf_optim.optim._precision import HALF, add_scaled, derive_seed, pieces, widened, zeros_for
from hf_optim.optim.kernels import kernels_for

_FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")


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
    for index, (weight, grad, *moments) in enumerate(pieces(item.weight, item.grad, *item.moments)):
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
