"""Optimizers that take gradients somewhere other than at the weights they stand for."""

import warnings
from typing import Any

import torch
from torch import nn

from hf_optim.optim.base import GradientOptimizer, Hooks, held_ids, holds_any
from hf_optim.optim.state import Slot
from hf_optim.utils.shards import reshard


class DisplacingOptimizer(GradientOptimizer):
    """Between steps the weights rest. They are displaced when a training pass begins, and come back at the step.

    Trainer announces neither a save nor the end of training, so those must find the weights at rest already. It does
    announce each pass, through `train`. In a loop that does not, a hook has to recognise the passes.
    A method supplies `_displace`, `_restore` and `_has_displacement`.
    """

    _is_displaced = False
    # Whether the current step's pass has been noticed at all, and whether through `train`.
    _has_begun = False
    _is_announced = False
    _has_warned = False
    _has_seen_training_mode = False

    def __init__(self, groups: list[Any], defaults: dict[str, Any], source: Any) -> None:
        super().__init__(groups, defaults, source)
        self._hooks = Hooks()
        self._watch_passes()

    def _displace(self) -> None:
        raise NotImplementedError

    def _restore(self) -> None:
        raise NotImplementedError

    def _has_displacement(self) -> bool:
        """Whether the next gradient is to be taken away from the resting weights."""
        raise NotImplementedError

    def _step_at_rest(self, slots: list[Slot]) -> None:
        super()._step(slots)

    def train(self) -> None:
        self._is_announced = True
        if not self._is_displaced:
            self._begin()
            self._watch_passes()  # to learn which module to guard

    def eval(self) -> None:
        if self._is_displaced:
            with torch.no_grad():
                self._restore()
            self._is_displaced = False
            reshard(self._model() if self._model else None)
            self._watch_passes()  # the step is not over

    def _begin(self) -> None:
        self._has_begun = True
        if not self._is_displaced and self._has_displacement():
            with torch.no_grad():
                self._displace()
            self._is_displaced = True
            reshard(self._model() if self._model else None)

    def _step(self, slots: list[Slot]) -> None:
        if not self._has_begun and not self._has_warned and self._has_displacement():
            self._has_warned = True
            warnings.warn(
                f"{type(self).__name__} saw no training pass of a module before this step, so the gradient was not "
                "taken where the method needs it. Call `model.train()` or `optimizer.train()` before the forward pass.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.eval()
        self._step_at_rest(slots)
        self._hooks.clear()
        # Whoever announced this pass will announce the next, so no stray pass after training can be mistaken for one.
        if not self._is_announced:
            self._watch_passes()
        self._has_begun = self._is_announced = False

    def _watch_passes(self) -> None:
        self._held = held_ids(self)
        self._hooks.clear()
        self._hooks.before_any_forward(self._on_pass)
        self._hooks.before_any_step(self._give_way)

    def _on_pass(self, module: nn.Module) -> None:
        # A loaded model is in evaluation mode, and plain loops often train it so.
        is_training = torch.is_grad_enabled() and (module.training or not self._has_seen_training_mode)
        if is_training and self._model and module is self._model():
            reshard(module)  # or gathered copies would hide that it holds our weights
        if is_training and holds_any(module, self._held):
            self._has_seen_training_mode |= module.training
            self._begin()
            self._hooks.clear()
            if self._is_displaced:
                reshard(module)
                self._guard(module)

    def _guard(self, module: nn.Module) -> None:
        """Bring displaced weights to rest before anything saves, replaces, evaluates or steps them."""
        # Whichever wrapper is asked for its state, this module is the first on the way that holds one of our weights.
        first = next(part for part in module.modules() if holds_any(part, self._held, recurse=False))
        self._hooks.add(first.register_state_dict_pre_hook, self._rest)
        self._hooks.add(first._register_load_state_dict_pre_hook, self._rest)
        self._hooks.add(module.register_forward_pre_hook, self._rest_for_evaluation)
        self._hooks.before_any_step(self._give_way)

    def _rest(self, _: Any) -> None:
        self.eval()

    def _rest_for_evaluation(self, module: nn.Module) -> None:
        if self._has_seen_training_mode and not module.training and not torch.is_grad_enabled():
            self.eval()

    def _give_way(self, other: torch.optim.Optimizer) -> None:
        """Another optimizer has taken the weights over, so stay out of its passes until our own next step."""
        is_ours = other is self or getattr(other, "base_optimizer", None) is self
        if not is_ours and not self._held.isdisjoint(held_ids(other)):
            self.eval()
            self._hooks.clear()

    def state_dict(self) -> dict[str, Any]:
        self.eval()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.eval()
        super().load_state_dict(state_dict)
        self._watch_passes()

    def __getstate__(self) -> dict[str, Any]:
        self.eval()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_hooks"):  # a copy
            self._hooks = Hooks()
            self._watch_passes()

    def __del__(self) -> None:
        self.eval()
