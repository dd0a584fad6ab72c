"""One optimizer to Trainer, Accelerate and the gradient scaler, and several inside."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer, RAdam

from hf_optim.optim.half_precision import MasterWeights

_MOMENTUM = 0.9
_TRUST = 0.01
# Each rate, as a multiple of Adam's.
RATE_FACTORS = {"sgd": 100.0, "adam": 1.0, "adamw": 1.0, "radam": 1.0, "lars": 100.0}
_ADAM_FAMILY = {"adam": Adam, "adamw": AdamW, "radam": RAdam}


class LARS(SGD):
    """SGD in which each matrix's gradient, with its weight decay, is rescaled to a fixed share of the matrix's norm."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                update = weight.grad.add(weight, alpha=group["weight_decay"])
                if weight.ndim > 1:
                    size, length = weight.norm(), update.norm()
                    update *= torch.where((size > 0) & (length > 0), _TRUST * size / length, 1.0)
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

    def forget(self) -> None:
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
