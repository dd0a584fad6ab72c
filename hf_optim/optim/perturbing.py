"""The base of MSAM and SADL, which take their gradients at perturbed weights."""

import warnings
from typing import Any

import torch
from torch import nn

from hf_optim.optim.base import GradientOptimizer, Hooks, held_ids, holds_any
from hf_optim.optim.state import Slot
from hf_optim.utils.shards import reshard


class PerturbingOptimizer(GradientOptimizer):
    """Perturbs the weights when a training forward pass begins, and restores them at the step.

    Trainer tells an optimizer neither of a save nor of the end of training, so the weights must be unperturbed
    between steps. It does call `train` before each forward pass. In a loop that does not, a hook detects the pass.
    A subclass implements `_perturb`, `_restore` and `_should_perturb`.
    """

    _is_perturbed = False
    # These two describe the current step.
    _saw_forward = False
    _train_was_called = False
    _has_warned = False
    _has_seen_training_mode = False

    def __init__(self, groups: list[Any], defaults: dict[str, Any], source: Any) -> None:
        super().__init__(groups, defaults, source)
        self._hooks = Hooks()
        self._watch_forward()

    def _perturb(self) -> None:
        raise NotImplementedError

    def _restore(self) -> None:
        raise NotImplementedError

    def _should_perturb(self) -> bool:
        """Whether the next gradient is to be taken at perturbed weights."""
        raise NotImplementedError

    def _step_unperturbed(self, slots: list[Slot]) -> None:
        super()._step(slots)

    def train(self) -> None:
        self._train_was_called = True
        if not self._is_perturbed:
            self._begin()
            self._hooks.clear()
            if self._is_perturbed:
                self._watch_forward()  # to learn which module to guard

    def eval(self) -> None:
        if self._is_perturbed:
            with torch.no_grad():
                self._restore()
            self._is_perturbed = False
            reshard(self._live_model)
            self._watch_forward()  # the step is not over

    def _begin(self) -> None:
        self._saw_forward = True
        if not self._is_perturbed and self._should_perturb():
            with torch.no_grad():
                self._perturb()
            self._is_perturbed = True
            reshard(self._live_model)

    def _step(self, slots: list[Slot]) -> None:
        if not self._saw_forward and not self._has_warned and self._should_perturb():
            self._has_warned = True
            warnings.warn(
                f"{type(self).__name__} saw no training pass of a module before this step, so the gradient was not "
                "taken where the method needs it. Call `model.train()` or `optimizer.train()` before the forward pass.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.eval()
        self._step_unperturbed(slots)
        self._hooks.clear()
        # A loop that calls `train` will do so again. Without a hook, a stray pass after training perturbs nothing.
        if not self._train_was_called:
            self._watch_forward()
        self._saw_forward = self._train_was_called = False

    def _watch_forward(self) -> None:
        self._held = held_ids(self)
        self._hooks.clear()
        self._hooks.before_any_forward(self._on_forward)
        self._hooks.before_any_step(self._on_other_step)

    def _on_forward(self, module: nn.Module) -> None:
        # A loaded model is in evaluation mode, and plain loops often train it so.
        is_training = torch.is_grad_enabled() and (module.training or not self._has_seen_training_mode)
        if is_training and module is self._live_model:
            reshard(module)  # or gathered copies would hide that it holds our weights
        if is_training and holds_any(module, self._held):
            self._has_seen_training_mode |= module.training
            self._begin()
            self._hooks.clear()
            if self._is_perturbed:
                reshard(module)
                self._guard(module)

    def _guard(self, module: nn.Module) -> None:
        """Restore the weights before anything saves, replaces, evaluates or steps them."""
        # Whichever wrapper is asked for its state, this module is the first on the way that holds one of our weights.
        first = next(part for part in module.modules() if holds_any(part, self._held, recurse=False))
        self._hooks.add(first.register_state_dict_pre_hook, self._restore_hook)
        self._hooks.add(first.register_load_state_dict_pre_hook, self._restore_hook)
        self._hooks.add(module.register_forward_pre_hook, self._restore_for_evaluation)
        self._hooks.before_any_step(self._on_other_step)

    def _restore_hook(self, _: Any) -> None:
        self.eval()

    def _restore_for_evaluation(self, module: nn.Module) -> None:
        if self._has_seen_training_mode and not module.training and not torch.is_grad_enabled():
            self.eval()

    def _on_other_step(self, other: torch.optim.Optimizer) -> None:
        """If another optimizer steps these weights, stop perturbing them until our own next step."""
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
        self._watch_forward()

    def __getstate__(self) -> dict[str, Any]:
        self.eval()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_hooks"):  # a copy
            self._hooks = Hooks()
            self._watch_forward()

    def __del__(self) -> None:
        self.eval()
