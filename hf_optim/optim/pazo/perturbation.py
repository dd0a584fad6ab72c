"""Running a model at perturbed weights without writing to them.

During the pass, each weight's class is one that overrides `__torch_function__`. Whatever reads the weight then gets
perturbed values, made on the spot: only the rows that an embedding looks up, and one tile of a linear map at a time.
So nothing can be left to undo, tied weights agree, and the model needs no change.
"""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from hf_optim.optim.pazo.noise import Direction, shift_range, shift_rows
from hf_optim.utils.shards import reshard

_CPU_TILE, _ACCELERATOR_TILE = 1 << 21, 1 << 26
_PROPERTIES = "shape dtype device ndim layout requires_grad grad grad_fn is_leaf is_cpu is_cuda is_meta is_sparse"
_METHODS = "size dim numel stride element_size is_contiguous is_floating_point get_device __len__ requires_grad_"
# What can be answered without the values.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.numel,
    torch.is_floating_point,
}
_scratch = threading.local()


class _Perturbed(nn.Parameter):
    _direction: Direction

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _METADATA:
                return func(*args, **kwargs)
            if func is Tensor.data_ptr or (_writes(func) and isinstance(args[0], cls)):
                raise RuntimeError(
                    "The model writes to a trained weight, or reads its memory directly, so PaZO cannot perturb it. "
                    "Switch off custom kernels, offloading and rescaling, or freeze that weight."
                )
            result = _SHORTCUTS[func](*args, **kwargs) if func in _SHORTCUTS else NotImplemented
            if result is not NotImplemented:
                return result
            args, kwargs = tree_map_only(cls, _whole, (args, kwargs))
        return func(*args, **kwargs)


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))


@contextmanager
def perturbed(directions: Mapping[Tensor, Direction]) -> Iterator[None]:
    """Every torch operation sees each weight plus its direction."""
    classes = [(weight, type(weight)) for weight in directions]
    try:
        for weight, direction in directions.items():
            vars(weight)["_direction"], weight.__class__ = direction, _Perturbed
        yield
    finally:
        for weight, original in classes:
            weight.__class__ = original
            vars(weight).pop("_direction", None)
        vars(_scratch).clear()


@contextmanager
def perturbed_shards(model: nn.Module, directions: Mapping[Tensor, Direction]) -> Iterator[None]:
    """The same under FSDP2, where a module computes with gathered copies of its weights while it runs."""

    def watch(unit: nn.Module, hooks: ExitStack) -> None:
        marks = hooks.enter_context(ExitStack())
        places = [
            (module, name, directions[weight])
            for module in unit.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight in directions and isinstance(weight, DTensor)
        ]

        def mark(*_: Any) -> None:
            """Weights of inner units are still shards, and wait for their own turn."""
            now = {getattr(module, name): direction for module, name, direction in places}
            marks.enter_context(perturbed({weight: way for weight, way in now.items() if type(weight) is nn.Parameter}))

        hooks.enter_context(unit.register_forward_pre_hook(mark))
        hooks.enter_context(unit.register_forward_hook(lambda *_: marks.close(), prepend=True))

    reshard(model)
    with ExitStack() as hooks:
        hooks.callback(reshard, model)
        hooks.enter_context(perturbed({w: way for w, way in directions.items() if not isinstance(w, DTensor)}))
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                watch(unit, hooks)
        yield


def _flat(weight: Tensor) -> Tensor:
    return weight.detach().reshape(-1)


def _whole(weight: Any) -> Any:
    if not isinstance(weight, _Perturbed):
        return weight
    return shift_range(_flat(weight), weight._direction, 0, weight.new_empty(weight.numel())).view(weight.shape)


def _row_range(weight: _Perturbed, first: int, count: int, buffer: Tensor | None = None) -> Tensor:
    width = math.prod(weight.shape[1:])
    out = weight.new_empty(count * width) if buffer is None else buffer[: count * width]
    return shift_range(_flat(weight), weight._direction, first * width, out).view(count, *weight.shape[1:])


def _rows(weight: _Perturbed, rows: Tensor) -> Tensor:
    # The kernel does not check its bounds, and on an accelerator the lookup does.
    if weight.is_cpu and rows.numel() and not 0 <= rows.min() <= rows.max() < len(weight):
        raise IndexError(
            f"An index is out of range for an embedding of {len(weight)} rows. Use the model's own tokenizer, and keep "
            "rows within its context."
        )
    flat = shift_rows(_flat(weight), weight._direction, rows.flatten().to(weight.device), math.prod(weight.shape[1:]))
    return flat.view(*rows.shape, *weight.shape[1:])


def _is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)


def _embedding(input: Tensor, weight: Any, max_norm: float | None = None, **_: Any) -> Any:
    return _rows(weight, input) if isinstance(weight, _Perturbed) and max_norm is None else NotImplemented


def _getitem(weight: Any, key: Any) -> Any:
    if not isinstance(weight, _Perturbed) or weight.ndim == 0:
        return NotImplemented
    if isinstance(key, slice) and key.step is None:
        rows = range(len(weight))[key]
        return _row_range(weight, rows.start, len(rows))
    if type(key) is int or (_is_index(key) and key.ndim == 0):  # one expert
        return _row_range(weight, range(len(weight))[int(key)], 1)[0]
    return _rows(weight, torch.where(key < 0, key + len(weight), key)) if _is_index(key) else NotImplemented


def _linear(input: Tensor, weight: Any, bias: Any = None) -> Any:
    if not isinstance(weight, _Perturbed) or weight.ndim != 2 or weight.numel() == 0:
        return NotImplemented
    input, bias, (outputs, inputs) = _whole(input), _whole(bias), weight.shape
    if torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad)):
        return _DifferentiableLinear.apply(input, (weight, bias))
    height = min(outputs, max(1, (_CPU_TILE if weight.is_cpu else _ACCELERATOR_TILE) // inputs))
    buffer, result = _buffer(weight, height * inputs), None
    for first in range(0, outputs, height):
        rows = slice(first, min(first + height, outputs))
        tile = _row_range(weight, first, rows.stop - first, buffer)
        part = functional.linear(input, tile, None if bias is None else bias[rows])
        if height == outputs:
            return part
        result = part.new_empty((*part.shape[:-1], outputs)) if result is None else result
        result[..., rows] = part
    return result


class _DifferentiableLinear(torch.autograd.Function):
    """For a head under a guided step. The tiles are gone by the backward pass, which takes the unperturbed weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weights: tuple[Tensor, Tensor | None]) -> Tensor:
        ctx.weight = weights[0].detach()
        return _linear(input, *weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.weight.dtype) @ ctx.weight, None


def _buffer(weight: Tensor, size: int) -> Tensor:
    """One serves all the tiles of a pass. On a CPU it stays in cache, where fresh memory would fault page by page."""
    buffers, kind = vars(_scratch).setdefault("buffers", {}), (weight.device, weight.dtype)
    if kind not in buffers or len(buffers[kind]) < size:
        buffers[kind] = weight.new_empty(size)
    return buffers[kind]


_SHORTCUTS: dict[Any, Any] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    Tensor.__getitem__: _getitem,
}
