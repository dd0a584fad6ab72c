"""How an optimizer learns of the model's passes, which Trainer does not tell it about."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle


class Hooks:
    """Hooks that go when cleared, or with their holder: none outlives an optimizer that the user has dropped."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    def add(self, register: Callable[[Any], RemovableHandle], method: Callable[[Any], None]) -> None:
        """Have `register` call `method` with the hook's first argument, a module or a tensor."""
        reference = weakref.WeakMethod(method)

        def hook(subject: Any, *_: Any) -> None:
            if (alive := reference()) is not None:
                alive(subject)

        self._handles.append(register(hook))

    def before_any_forward(self, method: Callable[[nn.Module], None]) -> None:
        self.add(register_module_forward_pre_hook, method)

    def before_any_step(self, method: Callable[[torch.optim.Optimizer], None]) -> None:
        self.add(_watch_steps, method)

    def clear(self) -> None:
        _remove(self._handles)


# torch walks its global step hooks in place, so one that removed itself would break the walk. These are copied first.
_step_hooks: OrderedDict[int, Callable[[Any], None]] = OrderedDict()


@cache
def _dispatch_steps() -> RemovableHandle:
    def dispatch(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for hook in list(_step_hooks.values()):
            hook(optimizer)

    return register_optimizer_step_pre_hook(dispatch)


def _watch_steps(hook: Callable[[Any], None]) -> RemovableHandle:
    _dispatch_steps()
    handle = RemovableHandle(_step_hooks)
    _step_hooks[handle.id] = hook
    return handle


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def held_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


def holds_any(module: nn.Module, ids: set[int], recurse: bool = True) -> bool:
    return any(id(weight) in ids for weight in module.parameters(recurse))


class Replicas:
    """Finds the DDP wrapper around an optimizer's parameters, which Trainer makes late and shows to nobody."""

    def __init__(self, optimizer: torch.optim.Optimizer, replace_all_reduce: bool = False) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._replace_all_reduce = replace_all_reduce
        self._search, self._attached = Hooks(), Hooks()
        self._wrapper: weakref.ref[DistributedDataParallel] | None = None
        self.search()

    @property
    def wrapper(self) -> DistributedDataParallel | None:
        return self._wrapper() if self._wrapper else None

    def search(self) -> None:
        """Watch the passes from now on, until the wrapper's, or until `stop_searching`."""
        self._search.clear()
        self._search.before_any_forward(self._inspect)

    def stop_searching(self) -> None:
        self._search.clear()

    def _inspect(self, module: nn.Module) -> None:
        optimizer = self._optimizer()
        if not isinstance(module, DistributedDataParallel) or not optimizer:
            return
        if module is not self.wrapper:
            if not holds_any(module, held_ids(optimizer)):
                return
            self._wrapper = weakref.ref(module)
            if self._replace_all_reduce:
                self._silence(module)
        self.stop_searching()

    def _silence(self, wrapper: DistributedDataParallel) -> None:
        """Run each of its passes as under `no_sync`. A communication hook could never be taken off again."""
        if wrapper.static_graph:
            raise ValueError("DDP's `static_graph` insists on its own all-reduce. Switch it off.")
        self._attached.clear()
        self._attached.add(wrapper.register_forward_pre_hook, self._pause)
        self._attached.add(wrapper.register_forward_hook, self._resume)
        self._pause(wrapper)  # the pass that revealed it has already collected its hooks

    def _pause(self, wrapper: DistributedDataParallel) -> None:
        wrapper.require_backward_grad_sync = False

    def _resume(self, wrapper: DistributedDataParallel) -> None:
        wrapper.require_backward_grad_sync = True
