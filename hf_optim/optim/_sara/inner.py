"""The optimizers that SARA runs inside a subspace. Each maps the projected gradient R to a direction N."""

import math
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_optim.optim._adam import AdamTensors, adam_moments, adamw_update
from hf_optim.optim._groups import Group

State = dict[str, Any]

_BLOCK = 256  # bitsandbytes' block size for optimizer state
_ADAFACTOR_EPS = 1e-30
_ADAFACTOR_DECAY = 0.8
_FIRA_GROWTH = 1.01


def bias_correction(betas: tuple[float, float], step: int) -> float:
    return math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)


def corrected_eps(group: Group, step: int) -> float:
    """GaLore adds eps before the bias correction. This is the eps that gives the same step when added after it."""
    return group["eps"] / math.sqrt(1 - group["betas"][1] ** step)


def _adam(projected: Tensor, state: State, group: Group) -> tuple[Tensor, float]:
    direction, step = torch.zeros_like(projected), state["step"]
    correction = bias_correction(group["betas"], step)
    # A step of this size from zero ends at M / (√V + eps).
    tensors = AdamTensors(direction, projected, adam_moments(state, projected), step)
    adamw_update([tensors], lr=-1 / correction, betas=group["betas"], eps=corrected_eps(group, step))
    return direction, correction


def _average(state: State, name: str, value: Tensor, decay: float) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(value)
    return state[name].lerp_(value, 1 - decay)


def _adam_mini(projected: Tensor, state: State, group: Group) -> tuple[Tensor, float]:
    first = _average(state, "exp_avg", projected, group["betas"][0])
    second = _average(state, "exp_avg_sq", projected.square().mean(-1, keepdim=True), group["betas"][1])
    return first / (second.sqrt() + group["eps"]), bias_correction(group["betas"], state["step"])


def _adafactor(projected: Tensor, state: State, group: Group) -> tuple[Tensor, float]:
    squares, decay = projected.square().add_(_ADAFACTOR_EPS), 1 - state["step"] ** -_ADAFACTOR_DECAY
    rows = _average(state, "exp_avg_sq_row", squares.mean(-1, keepdim=True), decay)
    columns = _average(state, "exp_avg_sq_column", squares.mean(-2, keepdim=True), decay)
    # Factor by factor, since the product of the two can underflow.
    direction = projected * (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()
    direction /= direction.square().mean((-2, -1), keepdim=True).sqrt().clamp(min=1)
    if group["betas"][0] == 0:
        return direction, 1.0
    lr = float(group["lr"])  # its momentum averages whole steps
    return _average(state, "exp_avg", direction * lr, group["betas"][0]) * (1 / lr if lr else 0.0), 1.0


def bitsandbytes() -> ModuleType:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise ImportError("`inner='adam_8bit'` needs bitsandbytes: `pip install bitsandbytes`.") from error
    return functional


@cache
def _code(signed: bool, device: torch.device) -> Tensor:
    return bitsandbytes().create_dynamic_map(signed=signed).to(device)


def _adam_8bit(projected: Tensor, state: State, group: Group) -> tuple[Tensor, float]:
    grad, step = projected.float(), state["step"]
    for name in ("exp_avg", "exp_avg_sq"):
        if f"{name}_codes" not in state:
            state[f"{name}_codes"] = torch.zeros_like(grad, dtype=torch.uint8)
            state[f"{name}_scales"] = grad.new_zeros(math.ceil(grad.numel() / _BLOCK))
    direction, correction = torch.zeros_like(grad), bias_correction(group["betas"], step)
    bitsandbytes().optimizer_update_8bit_blockwise(
        *("adam", grad, direction, state["exp_avg_codes"], state["exp_avg_sq_codes"], *group["betas"]),
        beta3=0.0,
        alpha=0.0,
        eps=corrected_eps(group, step),
        step=step,
        lr=-1 / correction,
        qmap1=_code(True, grad.device),
        qmap2=_code(False, grad.device),
        absmax1=state["exp_avg_scales"],
        absmax2=state["exp_avg_sq_scales"],
    )
    return direction.to(projected.dtype), correction


# Each returns N, and the factor on the learning rate.
INNER: dict[str, Callable[[Tensor, State, Group], tuple[Tensor, float]]] = {
    "adam": _adam,
    "adafactor": _adafactor,
    "adam_mini": _adam_mini,
    "adam_8bit": _adam_8bit,
}


def transport_momentum(state: State, rotation: Tensor) -> None:
    """M ← rotation · M, in whichever form M is stored."""
    if "exp_avg" in state:
        state["exp_avg"] = rotation @ state["exp_avg"]
    elif "exp_avg_codes" in state:
        library, options = bitsandbytes(), {"code": _code(True, rotation.device), "blocksize": _BLOCK}
        momentum = library.dequantize_blockwise(state["exp_avg_codes"], absmax=state["exp_avg_scales"], **options)
        state["exp_avg_codes"], quantized = library.quantize_blockwise(rotation.float() @ momentum, **options)
        state["exp_avg_scales"] = quantized.absmax


def fira_residual(residual: Tensor, projected: Tensor, direction: Tensor, state: State) -> Tensor:
    """The gradient's `residual`, in place: scaled per column as its projection was, and limited in its growth."""
    residual *= direction.norm(dim=-2, keepdim=True) / (projected.norm(dim=-2, keepdim=True) + 1e-8)
    size = torch.linalg.matrix_norm(residual, keepdim=True)
    bound = _FIRA_GROWTH * state.get("residual_norm", torch.zeros_like(size))
    # A bound of zero would silence the residual for good.
    shrink = torch.where((bound > 0) & (size > bound), bound / size, 1.0)
    state["residual_norm"] = size * shrink
    return residual.mul_(shrink)
