"""ALTO and its exploration adaptor (Zhao, Li, Zhou, Tan and Jia, NeurIPS 2025)."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_optim.optim.base import GradientOptimizer, gradient, norms
from hf_optim.optim.kernels import kernels_for
from hf_optim.optim.precision import (
    HALF,
    AdamTensors,
    adam_moments,
    adamw_update,
    whole_norms,
    widened,
    working_dtype,
    zeros_for,
)
from hf_optim.optim.state import BaseOptimizer, Group, Parameters, Slot, copied_to, usual_groups
from hf_optim.utils.options import ADAM_RULES, DECAY_RATE, NOT_NEGATIVE, NUMBER, SWITCH, WHOLE
from hf_optim.utils.shards import like

_RATIO_EPS = 1e-6
_NORM_EPS = 1e-10

# The exploration adaptor


def explore(grad: Tensor, average: Tensor, alpha: float, beta: float, out: Tensor | None = None) -> Tensor:
    """g + c · (g − ḡ) with c = alpha · (1 − beta). Then ḡ, the moving `average`, takes in g.

    This equals the paper's g + alpha · a, where a averages the differences of successive gradients, with one buffer
    in place of two.
    """
    grad = grad.to(average.dtype)
    adapted = torch.lerp(grad, average, -alpha * (1 - beta), out=out)
    average.lerp_(grad, 1 - beta)
    return adapted


def _check_exploration(alpha: float, beta: float) -> None:
    NUMBER.check("alpha", alpha)
    DECAY_RATE.check("beta", beta)
    if abs(alpha) * (1 - beta) >= 1:
        raise ValueError(
            f"`alpha={alpha}` with `beta={beta}` is unstable: |alpha| must be below 1 / (1 − beta) = "
            f"{1 / (1 - beta):.4g}. The paper uses −5 with 0.99 for large batches, and 0.5 with 0.01 for small ones."
        )


class ExplorationAdaptor(GradientOptimizer):
    """Steps `optimizer` on g + alpha · a, where a is the moving average of g_k − g_(k−1) at rate `beta`.

    It shares its groups with `optimizer`. Schedule, step and save the adaptor; its state includes the other's.
    Its `factory` also takes `base`, the optimizer to wrap: a class, or its name in `torch.optim`, by default `"AdamW"`.

    Args:
        optimizer: Any torch optimizer that steps without a closure.
        alpha: Below 0, the search keeps moving along valleys; above 0, it converges sooner. |alpha| · (1 − beta) < 1.
        beta: The decay rate of the average.
        seed: For the rounding of half-precision weights. It must be the same on all ranks.

    Attributes:
        base_optimizer: The wrapped `optimizer`.
    """

    _name = "exploration_adaptor"
    _rules = {}  # noqa: RUF012
    _shared_options = ()

    def __init__(
        self, optimizer: torch.optim.Optimizer, alpha: float = -5.0, beta: float = 0.99, *, seed: int = 0
    ) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
            raise TypeError(
                "ExplorationAdaptor wraps an optimizer that steps without a closure, such as "
                f"`torch.optim.AdamW(model.parameters())`, not {optimizer!r:.60}."
            )
        if getattr(optimizer, "_name", None) in ("sadl", "pazo") or getattr(optimizer, "_per_layer", False):
            raise ValueError(
                "ExplorationAdaptor needs the whole, averaged gradient before its step, which SADL, PaZO and "
                "`per_layer` never form. Wrap another optimizer."
            )
        _check_exploration(alpha, beta)
        WHOLE.check("seed", seed)
        super().__init__([{"params": group["params"]} for group in optimizer.param_groups], {}, None)
        self.base_optimizer, self._model = optimizer, getattr(optimizer, "_model", None)
        self.param_groups, self.defaults = optimizer.param_groups, optimizer.defaults
        # Not in the groups, where RMSprop has an alpha of its own.
        self._progress.update(alpha=float(alpha), beta=float(beta), seed=int(seed))
        self._stand_ins: dict[Tensor, Tensor] = {}

    @classmethod
    def _builder(cls) -> Callable[..., Self]:
        return cls._around_new

    @classmethod
    def _has_betas(cls, options: Group) -> bool:
        return "betas" in signature(_base_class(options.get("base", "AdamW"))).parameters

    @classmethod
    def _around_new(
        cls,
        params: Parameters,
        base: Any = "AdamW",
        alpha: float = -5.0,
        beta: float = 0.99,
        seed: int = 0,
        *,
        lr: float,
        **options: Any,
    ) -> Self:
        kind: Any = _base_class(base)
        groups: Any = params if issubclass(kind, BaseOptimizer) else usual_groups(params)
        adaptor = cls(kind(groups, lr=lr, **options), alpha, beta, seed=seed)
        adaptor._model = weakref.ref(params) if isinstance(params, nn.Module) else None
        return adaptor

    @property
    def _shared(self) -> Group:
        return self._progress

    def _options(self) -> dict[str, Any]:
        base = {name if name == "lr" else f"base {name}": value for name, value in self.defaults.items() if value}
        return base | {name: self._progress[name] for name in ("alpha", "beta", "seed")}

    def _sharding_obstacle(self, slot: Slot) -> str | None:
        return "they are in half precision. Load the model in float32" if slot.weight.dtype in HALF else None

    def add_param_group(self, param_group: Group) -> None:
        if hasattr(self, "base_optimizer"):
            self.base_optimizer.add_param_group(param_group)
        else:
            super().add_param_group(param_group)

    def train(self) -> None:
        if hasattr(self.base_optimizer, "train"):
            self.base_optimizer.train()

    def eval(self) -> None:
        if hasattr(self.base_optimizer, "eval"):
            self.base_optimizer.eval()

    def _step(self, slots: list[Slot]) -> None:
        try:
            super()._step(slots)
        finally:
            if isinstance(self.base_optimizer, BaseOptimizer):  # a skipped step never reaches it
                self.eval()

    def _update(self, slots: list[Slot]) -> None:
        with self._in_float32() as stand_ins, ExitStack() as after_step:
            for slot in slots:
                state = self.state[slot.weight]
                if not state:
                    state["gradient_average"] = zeros_for(slot.part)
                grad, target = gradient(slot), stand_ins.get(slot.weight, slot.weight)
                adapted = explore(grad, state["gradient_average"], self._progress["alpha"], self._progress["beta"])
                if target is not slot.weight:
                    target.data = after_step.enter_context(widened(slot.weight, self._seed(slot)))
                after_step.callback(setattr, target, "grad", target.grad)
                target.grad = like(target, adapted.to(target.dtype))
            self.base_optimizer.step()

    @contextmanager
    def _in_float32(self) -> Iterator[dict[Tensor, Tensor]]:
        """Show the base optimizer a float32 stand-in for each half-precision weight, which is empty between steps.

        It then keeps float32 state, and its small updates reach the weights through stochastic rounding.
        """
        if isinstance(self.base_optimizer, BaseOptimizer):  # does so itself
            yield {}
            return
        base, originals = self.base_optimizer, [group["params"] for group in self.param_groups]
        for weight in (slot.weight for slot in self._slots() if slot.weight.dtype in HALF):
            if weight not in self._stand_ins:
                self._stand_ins[weight] = weight.new_empty(0, dtype=torch.float32)
                if earlier := base.state.pop(weight, None):
                    base.state[self._stand_ins[weight]] = {name: _wide(value) for name, value in earlier.items()}
        for group in self.param_groups:
            group["params"] = [self._stand_ins.get(weight, weight) for weight in group["params"]]
        try:
            yield self._stand_ins
        finally:
            self.param_groups = base.param_groups  # a new list, if the base has loaded a state
            for group, weights in zip(self.param_groups, originals, strict=True):
                group["params"] = weights
            for weight, stand_in in self._stand_ins.items():
                stand_in.data = weight.new_empty(0, dtype=torch.float32)

    def state_dict(self) -> dict[str, Any]:
        """The base optimizer's state, with the adaptor's own under one more key.

        Returns:
            A state that loads with `weights_only=True`, if the base optimizer's does.
        """
        with self._in_float32():
            inner = self.base_optimizer.state_dict()
        own = super().state_dict()
        return {**inner, "exploration_adaptor": {"state": own["state"], "hf_optim": own["hf_optim"]}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        inner = dict(state_dict)
        own = inner.pop("exploration_adaptor", inner)
        progress = self._checked_progress(own)
        with self._in_float32():
            self.base_optimizer.load_state_dict(inner)
        self.param_groups, self._progress = self.base_optimizer.param_groups, progress
        self.state.clear()
        for slot in self._slots():
            if slot.position in own["state"]:
                self.state[slot.weight] = copied_to(own["state"][slot.position], slot.weight.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "base_optimizer": self.base_optimizer, "_stand_ins": self._stand_ins}


def _base_class(base: Any) -> type[torch.optim.Optimizer]:
    kind = getattr(torch.optim, base, None) if isinstance(base, str) else base
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise ValueError(f"`base` must be an optimizer class or its name in torch.optim, like 'SGD'; got {base!r}.")
    return kind


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


# ALTO: Lamb on the adaptor's gradient


def _trust_ratio(weight_norm: Tensor, update_norm: Tensor) -> Tensor:
    """φ / (‖r‖ + ε₂φ) with φ = ‖θ‖ + ε₃; 1 where either norm is zero."""
    size = weight_norm + _NORM_EPS
    return torch.where((weight_norm > 0) & (update_norm > 0), size / (update_norm + _RATIO_EPS * size), 1.0)


class ALTO(GradientOptimizer):
    """Layer-wise adaptive steps for large batches, which keep moving along the valleys of the loss.

    For each tensor θ, with Adam's bias-corrected moments m and v of the adapted gradient (see `ExplorationAdaptor`):

        r = m / (√v + eps) + weight_decay · θ
        θ ← θ − lr · r · ‖θ‖ / ‖r‖

    Vectors, and tensors that are all zero at their first step, such as LoRA's B, would hardly move under that rule.
    They take the step `lr · absolute_lr_scale · r`.

    Args:
        params: A model, named parameters, parameters or groups. With the first two, vectors are not decayed.
        lr: The share of its norm by which a tensor moves: typically 10 to 20 times AdamW's rate.
        alpha: The adaptor's. At 0 this is Lamb. For small batches the paper takes 0.5, with `beta=0.01`.
        beta: The adaptor's decay rate, the paper's β₁.
        betas: Adam's, the paper's β₂ and β₃.
        eps: Adam's.
        weight_decay: As above.
        trust_ratio: False gives every tensor of a group the absolute step.
        absolute_lr_scale: The factor on `lr` for tensors that take the absolute step.
        seed: For the rounding of half-precision weights. It must be the same on all ranks.
    """

    _name = "alto"
    _rules = ADAM_RULES | {
        "alpha": NUMBER,
        "beta": DECAY_RATE,
        "trust_ratio": SWITCH,
        "absolute_lr_scale": NOT_NEGATIVE,
    }

    def __init__(
        self,
        params: Parameters,
        lr: float,
        alpha: float = -5.0,
        beta: float = 0.99,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 1e-4,
        trust_ratio: bool = True,
        absolute_lr_scale: float = 1.0,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "beta": beta,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "trust_ratio": trust_ratio,
            "absolute_lr_scale": absolute_lr_scale,
            "seed": seed,
        }
        super().__init__(usual_groups(params), defaults, params)

    def _check_options(self, options: Group) -> None:
        super()._check_options(options)
        _check_exploration(options["alpha"], options["beta"])

    def _update(self, slots: list[Slot]) -> None:
        new = [slot for slot in slots if not self.state[slot.weight]]
        for slot, size in zip(new, norms([slot.part for slot in new], new), strict=True):
            is_relative = slot.weight.ndim > 1 and size > 0
            self.state[slot.weight].update(step=0, is_relative=is_relative, gradient_average=zeros_for(slot.part))
        # Two buffers serve all tensors: on a CPU, fresh memory for each would cost more than the arithmetic.
        largest = max(slot.part.numel() for slot in slots)
        buffers: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        for slot in slots:
            weight = slot.part
            kind = weight.device, working_dtype(weight)
            if kind not in buffers:
                buffers[kind] = torch.empty(2, largest, device=kind[0], dtype=kind[1])
            adapted, descent = (row[: weight.numel()].view(weight.shape) for row in buffers[kind])
            self.state[slot.weight]["step"] += 1
            if weight.dtype in HALF and (kernels := kernels_for(weight, gradient(slot))):
                self._update_in_kernels(slot, descent, kernels)
            else:
                self._update_one(slot, adapted, descent)

    def _update_in_kernels(self, slot: Slot, descent: Tensor, kernels: ModuleType) -> None:
        """The same step as below, in five launches."""
        weight, group, state, lr = slot.part, slot.group, self.state[slot.weight], float(slot.group["lr"])
        averages = [state["gradient_average"], *adam_moments(state, weight)]
        kernels.alto_descent(weight, gradient(slot), averages, state["step"], group, descent)
        if state["is_relative"] and group["trust_ratio"]:
            sizes = whole_norms([weight, descent], [slot.weight] * 2)
            kernels.add_trusted(weight, descent, sizes, lr, (_NORM_EPS, _RATIO_EPS), self._seed(slot))
        else:
            kernels.add_scaled(weight, descent, lr * group["absolute_lr_scale"], self._seed(slot), 1.0)

    def _update_one(self, slot: Slot, adapted: Tensor, descent: Tensor) -> None:
        group, state = slot.group, self.state[slot.weight]
        explore(gradient(slot), state["gradient_average"], group["alpha"], group["beta"], out=adapted)
        with widened(slot.part, self._seed(slot)) as weight:
            # A unit Adam step from −weight_decay · θ ends at −r.
            torch.mul(weight, -group["weight_decay"], out=descent)
            tensors = AdamTensors(descent, adapted, adam_moments(state, weight), state["step"])
            adamw_update([tensors], lr=1.0, betas=group["betas"], eps=group["eps"])
            if state["is_relative"] and group["trust_ratio"]:
                ratio = _trust_ratio(*whole_norms([weight, descent], [slot.weight] * 2))
                weight.addcmul_(descent, ratio, value=float(group["lr"]))
            else:
                weight.add_(descent, alpha=float(group["lr"]) * group["absolute_lr_scale"])
