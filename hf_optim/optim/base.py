"""The step that all our gradient-based optimizers share, and how it learns of the model's passes."""

import math
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from hf_optim.optim.distributed_state import distributed, localized
from hf_optim.optim.kernels import alike
from hf_optim.optim.precision import AdamTensors, adam_moments, picked, whole_norms, without_autocast
from hf_optim.optim.state import BaseOptimizer, Group, Slot, calling_trainer
from hf_optim.utils.shards import local

# torch walks its global step hooks in place, so one that removed itself would break the walk. These are copied first.
_step_hooks: OrderedDict[int, Callable[[Any], None]] = OrderedDict()


class Hooks:
    """Hooks that are removed by `clear`, or when the optimizer that holds them is garbage-collected.

    Trainer shows an optimizer neither the model's forward passes nor its DDP wrapper, so hooks have to find them.
    """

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
        """A process-wide hook, which callers remove at the first forward pass that concerns them.

        A hook on the model would not do: the optimizer may have been given bare parameters, and a DDP wrapper lies
        outside the model. Left there between steps, it would also keep the model from being pickled.
        """
        self.add(register_module_forward_pre_hook, method)

    def before_any_step(self, method: Callable[[torch.optim.Optimizer], None]) -> None:
        self.add(_watch_steps, method)

    def clear(self) -> None:
        _remove(self._handles)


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


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def held_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    return set(map(id, weights_of(optimizer)))


def holds_any(module: nn.Module, ids: set[int], recurse: bool = True) -> bool:
    return any(id(weight) in ids for weight in module.parameters(recurse))


class Replicas:
    """Finds the DDP wrapper around an optimizer's parameters, which Trainer creates after the optimizer."""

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
                self._disable_all_reduce(module)
        self.stop_searching()

    def _disable_all_reduce(self, wrapper: DistributedDataParallel) -> None:
        """Run each of its passes as under `no_sync`. A communication hook could never be taken off again."""
        if wrapper.static_graph:
            raise ValueError("DDP's all-reduce cannot be switched off under `static_graph`. Remove that option.")
        self._attached.clear()
        self._attached.add(wrapper.register_forward_pre_hook, self._pause)
        self._attached.add(wrapper.register_forward_hook, self._resume)
        self._pause(wrapper)  # the current forward pass began before these hooks were added

    def _pause(self, wrapper: DistributedDataParallel) -> None:
        wrapper.require_backward_grad_sync = False

    def _resume(self, wrapper: DistributedDataParallel) -> None:
        wrapper.require_backward_grad_sync = True


class GradientOptimizer(BaseOptimizer):
    """Checks the gradients before any weight moves. A subclass implements `_update`."""

    # A gradient scaler then calls `step` on overflow too. If it skipped the call, perturbed weights would stay so,
    # and one rank could miss a collective.
    _step_supports_amp_scaling = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. A step with a non-finite gradient is skipped, with a warning.

        Args:
            closure: Computes the loss and calls `backward`, if that has not been done before.

        Returns:
            What `closure` returned, or None.
        """
        loss = None
        if closure is not None:
            self.train()
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad(), without_autocast(next(self._slots()).weight):
            self._step([slot for slot in self._slots() if slot.weight.grad is not None])
        return loss

    def train(self) -> None:
        """Prepare for a training pass. Trainer calls this, and a plain loop over a module need not."""

    def eval(self) -> None:
        """Make sure that the model holds the weights to evaluate or save, as it does after every step."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs. Of sharded weights it holds `DTensor`s, as torch's optimizers do.

        Returns:
            Torch's `state` and `param_groups`, and a versioned header. It loads with `weights_only=True`.
        """
        state = super().state_dict()
        return distributed(state, list(self._slots()), self._split_axis) if self._shard() else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state, whose options win over the constructor's, with a warning.

        Args:
            state_dict: From `state_dict` of the same kind of optimizer, over parameters of the same shapes.
        """
        super().load_state_dict(localized(state_dict, self._shard()))

    def _split_axis(self, key: str, slot: Slot) -> int | None:
        """The axis of this part of a sharded weight's state that runs along its rows; None if each rank has it all."""
        return 0

    def _step(self, slots: list[Slot]) -> None:
        self._prepare_gradients(slots)
        non_finite = first_non_finite(slots)
        if non_finite is None:
            self._update(slots)
        self._count_step(non_finite and f"the gradient of {non_finite.name}")

    def _update(self, slots: list[Slot]) -> None:
        """Step these parameters, whose gradients are finite."""
        raise NotImplementedError

    def _prepare_gradients(self, slots: list[Slot]) -> None:
        self._check_coverage(bool(slots))
        if self._progress["step"] == 0:
            self._check_shards()
        for slot in slots:
            if gradient(slot).is_sparse:
                raise ValueError(f"The gradient of {slot.name} is sparse. Build its embedding with `sparse=False`.")
        if (scale := getattr(self, "grad_scale", None)) is not None:
            grads = [gradient(slot) for slot in slots]
            for members in alike([(grad,) for grad in grads]):
                torch._foreach_div_(picked(grads, members), scale.to(grads[members[0]].device).reshape(()))

    def _check_coverage(self, has_gradients: bool) -> None:
        """Refuse a step that would leave trained parameters unchanged, as after adding adapters too late."""
        model, name = self._live_model, type(self).__name__
        # Without the model, this is the only sign of adapters that were added too late.
        if model is None and self._progress["step"] == 0 and 2 * self._trainable_count() < self._trainable_at_start:
            model = getattr(calling_trainer(), "model", None)
            if model is None and has_gradients:
                warnings.warn(
                    f"Most of {name}'s parameters have been frozen since it was built. If `get_peft_model` did that, "
                    "the adapters are not being trained: build the optimizer after it.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        held = held_ids(self)
        named = model.named_parameters() if model is not None else ()
        missed = [key for key, weight in named if weight.grad is not None and id(weight) not in held]
        if missed or not has_gradients:
            cause = f"does not hold {missed[0]!r}, which is being trained" if missed else "got no gradient at all"
            hint = "" if missed else " Otherwise, call `backward` before `step`."
            raise ValueError(
                f"{name} {cause}. If it was built before `peft_config` added the adapters, call `get_peft_model` "
                f"first, or let the trainer build it: `optimizer_cls_and_kwargs=({name}.factory, {{...}})`, which on "
                f"DPOTrainer is an attribute to set.{hint}"
            )

    def _adam_tensors(self, slot: Slot, amsgrad: bool = False) -> AdamTensors:
        """Count a step of the parameter, and gather what AdamW needs for it."""
        state = self.state[slot.weight]
        state["step"] = state.get("step", 0) + 1
        moments = adam_moments(state, slot.part, amsgrad)
        return AdamTensors(slot.part, gradient(slot), moments, state["step"], self._seed(slot))


def gradient(slot: Slot) -> torch.Tensor:
    assert slot.weight.grad is not None
    return local(slot.weight.grad)


def norms(parts: list[torch.Tensor], slots: list[Slot]) -> list[float]:
    """The L2 norm of a tensor for each slot, over all its shards, with a single wait for the device."""
    return whole_norms(parts, [slot.weight for slot in slots]).tolist() if slots else []


def first_non_finite(slots: list[Slot]) -> Slot | None:
    """A norm also catches finite gradients whose squares would overflow in a second moment."""
    sizes = norms([gradient(slot) for slot in slots], slots)
    return next((slot for slot, size in zip(slots, sizes, strict=True) if not math.isfinite(size)), None)


def by_group(slots: list[Slot]) -> Iterator[tuple[Group, list[Slot]]]:
    for _, run in groupby(slots, key=lambda slot: id(slot.group)):
        members = list(run)
        yield members[0].group, members
