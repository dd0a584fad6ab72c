"""SARA's state between steps: moments in float32, in bf16, or as 8-bit codes with a scale for each block."""

import math
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_optim.optim.precision import (
    DITHER_STRIDE,
    HALF,
    add_scaled,
    copy_into,
    flattened,
    round_into,
    working_dtype,
)
from hf_optim.optim.sara.rules import Moments

_State = dict[str, Any]

QUANTIZATION_BLOCK = 256  # bitsandbytes' block size for optimizer state
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
# Vectors and numbers, which always stay in float32.
_STATISTICS = ("exp_avg_sq_row", "exp_avg_sq_column", "residual_norm")
_PIECE = 1 << 22
# Exact Adam's direction reaches about this size, after a lone large gradient.
_MAX_DIRECTION = 3.2


def bitsandbytes() -> ModuleType:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise ImportError("SARA's 8-bit state needs bitsandbytes: `pip install bitsandbytes`.") from error
    return functional


@cache
def quantization_map(signed: bool, device: torch.device) -> Tensor:
    return bitsandbytes().create_dynamic_map(signed=signed).to(device)


def _quantization(name: str, device: torch.device) -> dict[str, Any]:
    return {"code": quantization_map(name == "exp_avg", device), "blocksize": QUANTIZATION_BLOCK}


def float_dtype(state_dtype: str, weight: Tensor) -> torch.dtype:
    """The dtype of the basis, and of moments that are not in 8 bits."""
    is_wide = state_dtype == "float32" or (state_dtype == "auto" and weight.dtype not in HALF)
    return working_dtype(weight) if is_wide else torch.bfloat16


def stacked(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A copy of equally shaped matrices, or stacks of them, as one stack."""
    stack = tensors[0].new_empty((len(tensors), *tensors[0].shape), dtype=dtype)
    copy_into(stack.unbind(), tensors)
    return stack.flatten(0, -3)


def unstacked(stack: Tensor, count: int, like: Tensor) -> Sequence[Tensor]:
    """The reverse, as views. `like` is one of the `count` tensors, or has their leading axes."""
    return stack.unflatten(0, (count, *like.shape[:-2])).unbind()


def load_moments(states: Sequence[_State], dtype: torch.dtype) -> Moments:
    """The stacked moments of matrices that step together. There are none before the first step."""
    moments = {}
    for name in (*ADAM_MOMENTS, *_STATISTICS):
        if name in states[0]:
            moments[name] = stacked([state[name] for state in states], dtype)
        elif f"{name}_codes" in states[0]:
            moments[name] = stacked([_dequantized(state, name) for state in states], dtype)
    return moments


def store_moments(states: Sequence[_State], moments: Moments, dtype: torch.dtype, seeds: Sequence[int]) -> None:
    """Give each matrix its part of the stacked `moments`. `torch.uint8` as the `dtype` quantises them."""
    for name, stack in moments.items():
        if name in ADAM_MOMENTS and dtype == torch.uint8:
            for state, part in zip(states, unstacked(stack, len(states), states[0]["basis"]), strict=True):
                _quantize(state, name, part)
            continue
        is_rounded = name in ADAM_MOMENTS and dtype in HALF
        parts = unstacked(stack.float() if is_rounded else stack, len(states), states[0]["basis"])
        for state, part in zip(states, parts, strict=True):
            if name not in state:
                state[name] = part.new_empty(part.shape, dtype=dtype if is_rounded else part.dtype)
        # Each moment takes its own 16 bits of the seed.
        shift = 16 if name == "exp_avg" else 32
        round_into([state[name] for state in states], parts, [seed >> shift for seed in seeds])


def _dequantized(state: _State, name: str) -> Tensor:
    codes, scales = state[f"{name}_codes"], state[f"{name}_scales"]
    if not codes.numel():  # a rank may hold no rows
        return codes.float()
    return bitsandbytes().dequantize_blockwise(codes, absmax=scales, **_quantization(name, codes.device))


def _quantize(state: _State, name: str, values: Tensor) -> None:
    values = values.float().contiguous()
    if not values.numel():
        _start_codes(state, name, values)
        return
    state[f"{name}_codes"], found = bitsandbytes().quantize_blockwise(values, **_quantization(name, values.device))
    state[f"{name}_scales"] = found.absmax


def _start_codes(state: _State, name: str, like: Tensor) -> None:
    state[f"{name}_codes"] = like.new_zeros(like.shape, dtype=torch.uint8)
    state[f"{name}_scales"] = like.new_zeros(math.ceil(like.numel() / QUANTIZATION_BLOCK), dtype=torch.float32)


def adamw_8bit_update(
    weight: Tensor,
    grad: Tensor,
    state: _State,
    seed: int,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """AdamW with bitsandbytes' 8-bit moments, on one piece at a time, so that float32 copies stay small."""
    for name in ADAM_MOMENTS:
        if f"{name}_codes" not in state:
            _start_codes(state, name, weight)
    maps = {"qmap1": quantization_map(True, weight.device), "qmap2": quantization_map(False, weight.device)}
    flat_grad, codes = grad.reshape(-1), [state[f"{name}_codes"].view(-1) for name in ADAM_MOMENTS]
    with flattened([weight]) as (flat,):
        for start in range(0, len(flat), _PIECE):
            piece = slice(start, start + _PIECE)
            blocks = slice(piece.start // QUANTIZATION_BLOCK, piece.stop // QUANTIZATION_BLOCK)
            # A step from zero at a rate of −1 ends at Adam's direction.
            direction = torch.zeros_like(flat[piece], dtype=torch.float32)
            bitsandbytes().optimizer_update_8bit_blockwise(
                *("adam", flat_grad[piece].float(), direction, codes[0][piece], codes[1][piece], *betas),
                beta3=0.0,
                alpha=0.0,
                eps=eps,
                step=state["step"],
                lr=-1.0,
                absmax1=state["exp_avg_scales"][blocks],
                absmax2=state["exp_avg_sq_scales"][blocks],
                **maps,
            )
            # A rare token's second moment can round to zero beside a common one's, and its step would then explode.
            direction.clamp_(-_MAX_DIRECTION, _MAX_DIRECTION)
            add_scaled([flat[piece]], [direction], -lr, [seed + start * DITHER_STRIDE], 1 - lr * weight_decay)
