"""Optimizers that take gradients somewhere other than at the weights they stand for."""

import warnings
import weakref
from typing import Any

import torch
from torch import nn

from hf_optim.optim._base import GradientOptimizer
from hf_optim.optim._hooks import Hooks, held_ids, holds_any


class DisplacingOptimizer(GradientOptimizer):
    """Between steps the weights rest. They are displaced when a training pass begins, and come back at the step.

    Trainer announces neither a save nor the end of training, so those must find the weights at rest already.
    A method supplies `_displace` and `_restore`, and calls `_await_pass` at the end of each step.
    """

    _is_displaced = False
    _awaits_pass = False
    _has_warned = False
    _has_seen_training_mode = False
    _trained_module: weakref.ref[nn.Module] | None = None

    def __init__(self, groups: list[Any], defaults: dict[str, Any], source: Any) -> None:
        super().__init__(groups, defaults, source)
        self._hooks = Hooks()
        self._await_pass()

    def _displace(self) -> None:
        raise NotImplementedError

    def _restore(self) -> None:
        raise NotImplementedError

    def _has_displacement(self) -> bool:
        """Whether the next gradient is to be taken away from the resting weights."""
        raise NotImplementedError

    def train(self) -> None:
        if not self._is_displaced and self._has_displacement():
            with torch.no_grad():
                self._displace()
            self._is_displaced = True
            self._guard()
        if self._trained_module is not None:
            self._awaits_pass = False

    def eval(self) -> None:
        if self._is_displaced:
            with torch.no_grad():
                self._restore()
            self._is_displaced = False
            self._hooks.clear()
            self._hooks.before_any_forward(self._on_pass)

    def _await_pass(self) -> None:
        self._hooks.clear()
        self._awaits_pass = True
        self._hooks.before_any_forward(self._on_pass)

    def _on_pass(self, module: nn.Module) -> None:
        # A loaded model is in evaluation mode, and plain loops often train it so.
        is_training = torch.is_grad_enabled() and (module.training or not self._has_seen_training_mode)
        if is_training and holds_any(module, held_ids(self)):
            self._has_seen_training_mode |= module.training
            self._trained_module = weakref.ref(module)
            self._hooks.clear()
            self.train()
            self._guard()

    def _guard(self) -> None:
        """Bring displaced weights to rest before anything saves, replaces or evaluates them."""
        module = self._trained_module() if self._trained_module else None
        if module is None or not self._is_displaced:
            return
        self._hooks.clear()
        ids = held_ids(self)
        # Whichever wrapper is asked for its state, this module is the first on the way that holds one of our weights.
        first = next(part for part in module.modules() if holds_any(part, ids, recurse=False))
        self._hooks.add(first.register_state_dict_pre_hook, self._rest)
        self._hooks.add(first._register_load_state_dict_pre_hook, self._rest)
        self._hooks.add(module.register_forward_pre_hook, self._rest_for_evaluation)

    def _rest(self, _: Any) -> None:
        self.eval()

    def _rest_for_evaluation(self, module: nn.Module) -> None:
        if self._has_seen_training_mode and not module.training and not torch.is_grad_enabled():
            self.eval()

    def _warn_if_never_displaced(self) -> None:
        if self._awaits_pass and not self._is_displaced and not self._has_warned and self._has_displacement():
            self._has_warned = True
            warnings.warn(
                f"{type(self).__name__} saw no training pass of a module before this step, so the gradient was not "
                "taken where the method needs it. Call `model.train()` or `optimizer.train()` before the forward pass.",
                RuntimeWarning,
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        self.eval()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.eval()
        super().load_state_dict(state_dict)
        self._await_pass()

    def __getstate__(self) -> dict[str, Any]:
        self.eval()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_hooks"):  # a copy
            self._hooks = Hooks()
            self._await_pass()

    def __del__(self) -> None:
        self.eval()
