"""RMS norms in fewer passes over memory. Transformers spells each out as six operations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm


def fused_norms(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    """A quicker `forward` for each module that behaves as an RMS norm."""
    found: dict[nn.Module, Callable[..., Tensor]] = {}
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and (settings := _settings(module)):
            found[module] = partial(_forward, module, *settings)
    return found


def _settings(module: nn.Module) -> tuple[float, float] | None:
    """Its epsilon, and what it adds to its weight (Gemma adds 1). Found by trying a copy that has a small weight."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: weight.ndim for name, weight in module.named_parameters()}
    if not isinstance(eps, float) or shapes != {"weight": 1}:
        return None
    # The second row is so small that epsilon matters.
    rows, weight = torch.linspace(-1, 3, 64, device="cpu").repeat(2, 1), torch.linspace(2, -1, 64, device="cpu")
    rows[1] *= eps**0.5
    twin = object.__new__(type(module))  # `copy` would call the constructor of a module that FSDP2 has wrapped
    vars(twin).update(vars(module), _parameters={"weight": nn.Parameter(weight, requires_grad=False)})
    try:
        output = type(module).forward(twin, rows)
    except Exception:  # it needs more inputs, its own width, or a GPU
        return None
    for offset in (0.0, 1.0):
        if torch.allclose(output.float(), rms_norm(rows, (64,), weight + offset, eps), atol=1e-5):
            return eps, offset
    return None


def _forward(module: Any, eps: float, offset: float, /, *args: Any, **kwargs: Any) -> Tensor:
    weight = module.weight
    if len(args) == 1 and not kwargs and (hidden := args[0]).dtype == weight.dtype:
        if not hidden.is_cpu:
            # 1 + weight would round the weight's small part away in half precision.
            wide, scale = (hidden.float(), weight.float() + offset) if offset else (hidden, weight)
            return rms_norm(wide, scale.shape, scale, eps).to(hidden.dtype)
        if hidden.dtype == torch.float32:
            return _CPUNorm.apply(hidden, weight + offset, eps)
    return type(module).forward(module, *args, **kwargs)


class _CPUNorm(torch.autograd.Function):
    """Torch has a fused kernel for GPUs only."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse)
        return (hidden * inverse).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, inverse = ctx.saved_tensors
        products = grad * hidden
        with torch.autocast("cpu", enabled=False):
            grad_weight = inverse.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
            along = (products @ weight)[..., None] * inverse**3 / len(weight)
        return torch.mul(grad, weight, out=products).mul_(inverse).addcmul_(hidden, along, value=-1), grad_weight, None
