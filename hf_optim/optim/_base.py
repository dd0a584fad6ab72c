"""The step that all our gradient-based optimizers share: what is checked before any weight moves."""

import math
import warnings
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch

from hf_optim._shards import local
from hf_optim.optim._adam import AdamTensors, adam_moments
from hf_optim.optim._groups import Group
from hf_optim.optim._hooks import held_ids
from hf_optim.optim._precision import whole_norms, without_autocast
from hf_optim.optim._state import BaseOptimizer, Slot
from hf_optim.optim.trainer_settings import calling_trainer


class GradientOptimizer(BaseOptimizer):
    """A method supplies `_update`."""

    # A gradient scaler then calls `step` on overflow too. If it skipped the call, displaced weights would stay so,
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

    def _step(self, slots: list[Slot]) -> None:
        self._prepare_gradients(slots)
        culprit = first_non_finite(slots)
        if culprit is None:
            self._update(slots)
        self._count_step(culprit and f"the gradient of {culprit.name}")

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
                gradient(slot).div_(scale.to(slot.weight.device))

    def _check_coverage(self, has_gradients: bool) -> None:
        model, name = self._model() if self._model else None, type(self).__name__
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
            raise ValueError(
                f"{name} {cause}. If it was built before `peft_config` added the adapters, call `get_peft_model` "
                f"first, or let the trainer build it: `optimizer_cls_and_kwargs=({name}.factory, {{...}})`, which on "
                "DPOTrainer is an attribute to set." + ("" if missed else " Otherwise, call `backward` before `step`.")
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
