"""ALTO and its exploration adaptor (Zhao, Li, Zhou, Tan and Jia, NeurIPS 2025)."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_optim.optim.base import GradientOptimizer, by_group, gradient, norms
from hf_optim.optim.distributed_state import ADAPTOR, localized, with_adaptor
from hf_optim.optim.kernels import Row, alike, cpu_kernels, gpu_kernels
from hf_optim.optim.precision import (
    HALF,
    adam_moments,
    adam_rates,
    buckets,
    in_float32,
    local_norms,
    over_shards,
    picked,
    widened,
    zeros_for,
)
from hf_optim.optim.state import BaseOptimizer, Group, Parameters, Slot, copied_to, usual_groups
from hf_optim.utils.options import ADAM_RULES, DECAY_RATE, NOT_NEGATIVE, NUMBER, SWITCH, WHOLE
from hf_optim.utils.shards import like

_RATIO_EPS = 1e-6
_NORM_EPS = 1e-10

# The exploration adaptor


def explore(grads: Sequence[Tensor], averages: Sequence[Tensor], pull: float, rate: float) -> list[Tensor]:
    """g + pull · (ḡ − g) for each gradient. Then ḡ, its moving average, takes in g at `rate`.

    With `exploring_rates`, this equals the paper's g + alpha · a, where a averages the differences of successive
    gradients, with one buffer in place of two.
    """
    grads = in_float32(grads)
    adapted: dict[int, Tensor] = {}
    for members in alike(list(zip(grads, averages, strict=True))):
        its_grads, its_averages = picked(grads, members), picked(averages, members)
        adapted.update(zip(members, torch._foreach_lerp(its_grads, its_averages, pull), strict=True))
        torch._foreach_lerp_(its_averages, its_grads, rate)
    return [adapted[index] for index in range(len(grads))]


def exploring_rates(options: Group) -> tuple[float, float]:
    return -options["alpha"] * (1 - options["beta"]), 1 - options["beta"]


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
    That gets all options but `alpha`, `beta` and `seed`.

    It keeps one float32 buffer for each weight, where the paper's form keeps two, and holds the adapted gradients
    during a step. The base optimizer then sees float32 copies of half-precision weights, so small updates survive.

    Args:
        optimizer: Any torch optimizer that steps without a closure, but not SADL, PaZO or per-layer SARA.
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
        for slot in slots:
            if not self.state[slot.weight]:
                self.state[slot.weight]["gradient_average"] = zeros_for(slot.part)
        averages = [self.state[slot.weight]["gradient_average"] for slot in slots]
        adapted = explore([gradient(slot) for slot in slots], averages, *exploring_rates(self._progress))
        with self._in_float32() as stand_ins, ExitStack() as after_step:
            halves = [slot for slot in slots if slot.weight in stand_ins]
            rounding = widened([slot.weight for slot in halves], [self._seed(slot) for slot in halves])
            for slot, wide in zip(halves, after_step.enter_context(rounding), strict=True):
                stand_ins[slot.weight].data = wide
            for slot, grad in zip(slots, adapted, strict=True):
                target = stand_ins.get(slot.weight, slot.weight)
                after_step.callback(setattr, target, "grad", target.grad)
                target.grad = like(target, grad.to(target.dtype))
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
        if self._shard():
            return with_adaptor(inner, own)
        return {**inner, ADAPTOR: {"state": own["state"], "hf_optim": own["hf_optim"]}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        inner = dict(localized(state_dict, self._shard()))
        own = inner.pop(ADAPTOR, inner)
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


def _trust_ratio(weight_norm: float, update_norm: float) -> float:
    """φ / (‖r‖ + ε₂φ) with φ = ‖θ‖ + ε₃; 1 where either norm is zero."""
    size = weight_norm + _NORM_EPS
    return size / (update_norm + _RATIO_EPS * size) if weight_norm > 0 and update_norm > 0 else 1.0


def _updates(
    weights: list[Tensor], first: list[Tensor], second: list[Tensor], rates: Sequence[float], decay: float
) -> Sequence[Tensor]:
    """r = m̂ / (√v̂ + eps) + decay · θ. Each of the step's two passes computes it, so it is never stored whole."""
    *_, step_size, correction, eps = rates
    divisors, updates = torch._foreach_sqrt(second), torch._foreach_mul(weights, decay)
    torch._foreach_mul_(divisors, correction)
    torch._foreach_add_(divisors, eps)
    torch._foreach_addcdiv_(updates, first, divisors, step_size)
    return updates


def _update_moments(rows: Sequence[Row], exploring: Sequence[float], rates: Sequence[float], decay: float) -> Tensor:
    """The first pass, over rows of (θ, g, m, v, ḡ) that are `alike`. Returns ‖θ‖ and ‖r‖ for each row."""
    if kernels := gpu_kernels(rows[0]) or cpu_kernels(rows[0]):
        return kernels.alto_moments(rows, exploring, rates, decay)
    parts, slices = [], Counter[int]()
    for bucket in buckets(rows):
        weights, grads, first, second, averages = bucket.columns
        adapted, weights = explore(grads, averages, *exploring), in_float32(weights)
        torch._foreach_lerp_(first, adapted, rates[0])
        torch._foreach_mul_(second, 1 - rates[1])
        torch._foreach_addcmul_(second, adapted, adapted, rates[1])
        parts.append(local_norms([*weights, *_updates(weights, first, second, rates, decay)]).view(2, -1))
        slices.update(bucket.owners)
    return local_norms(torch.cat(parts, 1).view(-1).split(list(slices.values()) * 2)).view(2, -1).T


def _descend(
    rows: Sequence[Row], sizes: Sequence[float], rates: Sequence[float], decay: float, seeds: Sequence[int]
) -> None:
    """The second pass: θ ← θ − size · r."""
    if kernels := gpu_kernels(rows[0]) or cpu_kernels(rows[0]):
        kernels.alto_descend(rows, sizes, rates, decay, seeds)
        return
    for bucket in buckets(rows):
        weights, _, first, second, _ = bucket.columns
        with widened(weights, bucket.seeds(seeds)) as wide:
            updates = list(_updates(wide, first, second, rates, decay))
            torch._foreach_mul_(updates, picked(sizes, bucket.owners))
            torch._foreach_sub_(wide, updates)


class ALTO(GradientOptimizer):
    """Layer-wise adaptive steps for large batches, which keep moving along the valleys of the loss.

    For each tensor θ, with Adam's bias-corrected moments m and v of the adapted gradient (see `ExplorationAdaptor`):

        r = m / (√v + eps) + weight_decay · θ
        θ ← θ − lr · r · ‖θ‖ / ‖r‖

    Vectors, and tensors that are all zero at their first step, such as LoRA's B, would hardly move under that rule.
    They take the step `lr · absolute_lr_scale · r`. A stack of experts is one tensor, with one ratio. Unlike in the
    authors' code, the ratio also applies without weight decay.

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
        for group, members in by_group(slots):
            self._update_group(group, members)

    def _update_group(self, group: Group, slots: list[Slot]) -> None:
        states, rows = [self.state[slot.weight] for slot in slots], []
        for slot, state in zip(slots, states, strict=True):
            state["step"] += 1
            rows.append((slot.part, gradient(slot), *adam_moments(state, slot.part), state["gradient_average"]))
        steps, decay = [state["step"] for state in states], group["weight_decay"]
        batches = [
            (batch, adam_rates(steps[batch[0]], 1.0, group["betas"], group["eps"])) for batch in alike(rows, steps)
        ]
        found: dict[int, Tensor] = {}
        for batch, rates in batches:
            pairs = _update_moments(picked(rows, batch), exploring_rates(group), rates, decay)
            found.update(zip(batch, pairs.to(rows[0][0].device), strict=True))

        ratios = [group["absolute_lr_scale"]] * len(slots)
        if relative := [index for index, state in enumerate(states) if state["is_relative"] and group["trust_ratio"]]:
            whole = over_shards(torch.stack([found[i] for i in relative]), [slots[i].weight for i in relative])
            for index, pair in zip(relative, whole.tolist(), strict=True):
                ratios[index] = _trust_ratio(*pair)
        for batch, rates in batches:
            sizes = [float(group["lr"]) * ratios[index] for index in batch]
            _descend(picked(rows, batch), sizes, rates, decay, [self._seed(slots[index]) for index in batch])
