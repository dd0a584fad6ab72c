"""What the agents choose among: augmentations, optimizers and schedules."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RAdam
from torch.optim.lr_scheduler import LRScheduler

from hf_optim.optim.half_precision import MasterWeights
from hf_optim.trainers.optimizers import layers_of
from hf_optim.utils.imports import require

Augmentation = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

OFFERED = {
    "images": ("none", "basic", "cutout", "mixup", "cutmix", "randaugment", "autoaugment"),
    "features": ("none", "mixup", "noise", "masking"),
    "tokens": ("none",),
}
_MIXUP_ALPHA = 0.4
_NOISE = 0.3
_MASKED_SHARE = 0.15
_MOMENTUM = 0.9
_TRUST_COEFFICIENT = 0.01
# Each rate, as a multiple of Adam's.
RATE_FACTORS = {"sgd": 100.0, "adam": 1.0, "adamw": 1.0, "radam": 1.0, "lars": 100.0}
_ADAM_FAMILY = {"adam": Adam, "adamw": AdamW, "radam": RAdam}


# Augmentations of a whole batch, on its device. Each maps inputs and targets to new ones.


def augmented_input(batch: Mapping[str, Any]) -> tuple[str, str]:
    """The name of the input to augment, and its kind. Inputs with no real numbers count as tokens."""
    for name in sorted(batch, key=lambda name: name not in ("pixel_values", "features")):
        value = batch[name]
        if name != "labels" and "mask" not in name and isinstance(value, Tensor) and value.is_floating_point():
            return name, "images" if value.ndim == 4 else "features"
    return "", "tokens"


def build_augmentations(names: Sequence[str] | None, kind: str) -> dict[str, Augmentation]:
    """Those named, or all that suit this kind of input."""
    if unsuited := [name for name in names or () if name not in OFFERED[kind]]:
        raise ValueError(f"`augmentations` has {unsuited}, but the inputs are {kind}. Choose from {OFFERED[kind]}.")
    return {name: _BUILT_IN.get(name) or _from_kornia(name) for name in names or OFFERED[kind]}


def mixup(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    share = torch.distributions.Beta(_MIXUP_ALPHA, _MIXUP_ALPHA).sample().item()
    partners = torch.randperm(len(inputs), device=inputs.device)
    return inputs.lerp(inputs[partners], share), targets.lerp(targets[partners], share)


def noise(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """In proportion to each feature's spread in the batch."""
    return inputs + _NOISE * inputs.std(0, correction=0) * torch.randn_like(inputs), targets


def masking(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A masked feature takes its mean in the batch, since 0 may be far from any real value."""
    return inputs.where(torch.rand_like(inputs) >= _MASKED_SHARE, inputs.mean(0)), targets


_BUILT_IN: dict[str, Augmentation] = {
    "none": lambda inputs, targets: (inputs, targets),
    "mixup": mixup,
    "noise": noise,
    "masking": masking,
}


def _from_kornia(name: str) -> Augmentation:
    kornia = require("kornia.augmentation", extra="vision", purpose=f"The augmentation {name!r}")
    if name == "cutmix":
        return partial(_cutmix, kornia.RandomCutMixV2(data_keys=["input"], use_correct_lambda=True))
    if name == "basic":
        transform = kornia.RandomAffine(0.0, translate=(0.1, 0.1), scale=(0.9, 1.1), p=1.0)
    elif name == "cutout":
        transform = kornia.RandomErasing(scale=(0.02, 0.2))
    elif name == "randaugment":
        transform = kornia.auto.RandAugment(n=2, m=9)
    else:
        transform = kornia.auto.AutoAugment()
    return partial(_in_unit_range, transform)


def _in_unit_range(transform: Callable[[Tensor], Tensor], images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Kornia wants pixels from 0 to 1. The batch's range in each channel undoes whatever normalised them."""
    pixels = images.float()
    low = pixels.amin((0, 2, 3), keepdim=True)
    span = pixels.amax((0, 2, 3), keepdim=True) - low
    changed = transform((pixels - low) / span.where(span > 0, 1.0))
    return (low + span * changed).to(images.dtype), targets


def _cutmix(transform: Callable[[Tensor], Tensor], images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """An extra channel holds each pixel's row, so that the targets mix by the area that was really pasted."""
    rows = torch.arange(len(images), device=images.device).view(-1, 1, 1, 1).expand_as(images[:, :1])
    mixed = transform(torch.cat([images.float(), rows.float()], 1))
    origins = mixed[:, -1].flatten(1)
    areas = origins.new_zeros(len(images), len(images)).scatter_add_(1, origins.long(), torch.ones_like(origins))
    return mixed[:, :-1].to(images.dtype), (areas / origins.shape[1] @ targets).clamp(max=1)


# Optimizers.


class LARS(SGD):
    """SGD in which each matrix's gradient, with its weight decay, is rescaled to a fixed share of the matrix's norm."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                update = weight.grad.add(weight, alpha=group["weight_decay"])
                if weight.ndim > 1:
                    size, length = weight.norm(), update.norm()
                    update *= torch.where((size > 0) & (length > 0), _TRUST_COEFFICIENT * size / length, 1.0)
                state = self.state[weight]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                weight.sub_(state["momentum_buffer"].mul_(group["momentum"]).add_(update), alpha=group["lr"])


class SwitchingOptimizer(Optimizer):
    """Steps with the optimizer that `active` names, at the rate in its own `param_groups`.

    An optimizer that is switched out keeps its state. The Adam family shares one pair of moments, which keeps them
    fresher and saves four copies of the weights.

    Args:
        params: Parameters, or groups with a `weight_decay` each.
        rates: The base rate of each optimizer to offer.
        adam_options: `betas` and `eps`.
    """

    def __init__(self, params: Any, rates: Mapping[str, float], **adam_options: Any) -> None:
        self.active, self._rates = next(iter(rates)), dict(rates)
        super().__init__(params, {"lr": self.base_rate, "weight_decay": 0.0})
        self._inner = {name: self._build(name, adam_options) for name in rates}
        self._share_moments()

    @property
    def base_rate(self) -> float:
        return self._rates[self.active]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        inner = self._inner[self.active]
        for group, own in zip(inner.param_groups, self.param_groups, strict=True):
            group["lr"] = own["lr"]
        MasterWeights(inner).step()  # which changes nothing for float32 weights
        return loss

    def reset_state(self) -> None:
        """Drop the state of the optimizer in use."""
        self._inner[self.active].state.clear()

    def state_dict(self) -> dict[str, Any]:
        inner = {name: self._inner[name].state_dict() for name in dict.fromkeys(map(self._owner, self._inner))}
        return {**super().state_dict(), "inner": inner, "active": self.active}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.active = state_dict["active"]
        for name, state in state_dict["inner"].items():
            MasterWeights(self._inner[name]).load_state_dict(state)
        self._share_moments()

    def restore(self, state_dict: dict[str, Any]) -> None:
        """Like `load_state_dict`, but later steps leave `state_dict` as it is, so that it can be restored again."""
        for inner in self._inner.values():
            inner.state.clear()  # first, so that the device never holds two states
        self.load_state_dict(state_dict)
        for name in state_dict["inner"]:
            for state in self._inner[name].state.values():  # torch copies only what it moves to another device
                state.update({key: value.clone() for key, value in state.items() if value.is_cpu})

    def _build(self, name: str, adam_options: dict[str, Any]) -> Optimizer:
        groups = [{key: group[key] for key in ("params", "weight_decay")} for group in self.param_groups]
        if name in _ADAM_FAMILY:
            return _ADAM_FAMILY[name](groups, **adam_options)
        return (LARS if name == "lars" else SGD)(groups, momentum=_MOMENTUM)

    def _owner(self, name: str) -> str:
        """The optimizer whose state this one uses."""
        return next(other for other in self._inner if other in _ADAM_FAMILY) if name in _ADAM_FAMILY else name

    def _share_moments(self) -> None:
        for name, optimizer in self._inner.items():
            optimizer.state = self._inner[self._owner(name)].state


# Learning-rate schedules.


def _cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))


def _one_cycle(progress: float) -> float:
    return 1 - 0.96 * _cosine(progress / 0.3) if progress < 0.3 else _cosine((progress - 0.3) / 0.7)


# Functions of the whole run's progress from 0 to 1, so that any schedule can take over at any step.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "step": lambda progress: 0.5 ** int(4 * progress),
    "multi_step": lambda progress: 0.1 ** ((progress >= 0.6) + (progress >= 0.85)),
    "cosine": _cosine,
    "one_cycle": _one_cycle,
    "linear": lambda progress: 1 - progress,
    "warmup": lambda progress: min(0.01 + progress / 0.1, 1.0),
    "constant": lambda progress: 1.0,
}


def rate_factor(schedule: str, step: int, steps: int, warmup_steps: int = 0) -> float:
    """As in Transformers, a schedule begins where the warm-up ends."""
    if step < warmup_steps:
        return step / warmup_steps
    return SCHEDULES[schedule](min((step - warmup_steps) / max(1, steps - warmup_steps), 1.0))


class SwitchingScheduler(LRScheduler):
    """Drives whichever optimizer is in use, from that optimizer's own base rate."""

    def __init__(self, optimizer: Optimizer, steps: int, warmup_steps: int = 0) -> None:
        self.switching: SwitchingOptimizer = next(layers_of(optimizer))  # within Accelerate's wrapper
        self._steps, self._warmup_steps, self._schedule = steps, warmup_steps, "constant"
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        rate = self.switching.base_rate * rate_factor(self._schedule, self.last_epoch, self._steps, self._warmup_steps)
        return [rate] * len(self.optimizer.param_groups)

    def switch(self, optimizer: str, schedule: str, step: int) -> None:
        """Go on from `step` with these two."""
        self.switching.active, self._schedule, self.last_epoch = optimizer, schedule, step
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """Without the run's length, which a resumed run may change."""
        return {"last_epoch": self.last_epoch}
