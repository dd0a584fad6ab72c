"""Counts what a step would send to a GPU. The meta device stands in for it, so the model's size costs nothing."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_optim.optim import kernels
from hf_optim.optim.pazo import noise

WAIT = "wait"
_READS = (Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.__bool__, Tensor.__float__, Tensor.__int__)
# They allocate or reinterpret memory, and start no kernel.
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name.startswith("_foreach") and name.endswith("_") and args[0][0].is_meta:
            result = None  # no value to compute, and torch would check each tensor in Python
        else:
            result = func(*args, **(kwargs or {}))
        is_on_device = any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves((args, result)))
        if is_on_device and not func.is_view and name not in _FREE and torch.Tag.inplace_view not in func.tags:
            self.counts[name] += len(args[0]) if name.startswith("_foreach") and _is_slow(name, args) else 1
        return result


def _is_slow(name: str, args: Any) -> bool:
    """CUDA takes the tensors of a foreach operation one by one, unless all have one dtype, and rows have one layout."""
    lists = [arg for arg in args if isinstance(arg, list | tuple) and isinstance(arg[0], Tensor)]
    kinds = [{tensor.dtype for tensor in column} for column in lists]
    is_mixed = max(map(len, kinds)) > 1 if name == "_foreach_copy_" else len(set.union(*kinds)) > 1
    return is_mixed or any(len({_layout(tensor) for tensor in row}) > 1 for row in zip(*lists, strict=True))


def _layout(tensor: Tensor) -> Any:
    return tensor.shape, tensor.is_contiguous() or tensor.stride()


class _Waits(TorchFunctionMode):
    """A read of a value on the device is answered with ones."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and args[0].is_meta:
            self.counts[WAIT] += 1
            return func(torch.ones(args[0].shape, dtype=args[0].dtype))
        return func(*args, **(kwargs or {}))


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Torch's operations and Triton's kernels by name, and under `WAIT` the times that the host waits for a value."""
    counts = Counter[str]()

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: counts.update([kernel.fn.__name__.strip("_")])

    with ExitStack() as stack:
        stack.enter_context(patch("triton.runtime.KernelInterface.__getitem__", launcher))
        for module, function, name in (
            (kernels, "triton_on", "kernels.gpu"),
            (noise, "_triton_kernels", "pazo.noise_triton"),
        ):
            found = import_module(f"hf_optim.optim.{name}")
            stack.enter_context(
                patch.object(module, function, lambda device, found=found: found if device.type == "meta" else None)
            )
        stack.enter_context(_Operations(counts))
        stack.enter_context(_Waits(counts))
        yield counts


def counts_by_step(optimizer: Any, steps: int) -> list[Counter[str]]:
    """For an optimizer that takes gradients. A perturbation before the pass counts too."""
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        weight.grad = torch.empty_like(weight)
    found = []
    for _ in range(steps):
        with counting() as counts:
            getattr(optimizer, "train", lambda: None)()
            optimizer.step()
        found.append(counts)
    return found


def operations(counts: Counter[str]) -> int:
    return counts.total() - counts[WAIT]
