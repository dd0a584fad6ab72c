"""Momentum-SAM (Becker, Altrock and Risse, NeurIPS 2025). It shares no code with the authors'."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

from torch import Tensor

from hf_optim.optim.base import by_group, gradient, norms
from hf_optim.optim.kernels import cpu_kernels
from hf_optim.optim.perturbing import PerturbingOptimizer
from hf_optim.optim.precision import (
    HALF,
    adam_options,
    adam_rates,
    adamw_update,
    add_scaled,
    copies,
    copy_into,
    zeros_for,
)
from hf_optim.optim.state import Group, Parameters, Slot, usual_groups
from hf_optim.utils.options import ADAM_RULES, DECAY_RATE, NOT_NEGATIVE, WHOLE, one_of, optional
from hf_optim.utils.shards import group_of, local

_ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}
_SGD_DEFAULTS = {"momentum": 0.9}


class MSAM(PerturbingOptimizer):
    """Sharpness-aware steps for the price of ordinary ones.

    With m the momentum of AdamW or SGD, and ‖m‖ its norm over all parameters, each gradient is taken at

        w − rho · m / ‖m‖

    and the base optimizer then updates w. The model holds w itself except during a training pass and its backward.
    If a step is interrupted, w is restored before any `state_dict`, or any pass in evaluation mode without gradients.
    In float32 that takes no buffer, and is exact up to rounding. In half precision a copy is kept during the pass.

    Trainer calls `train` before each pass. A plain loop may do the same, and must if its loss involves no module.
    Otherwise any pass of the model with gradients counts, in training mode unless the model has never been in it.
    After such a loop, run the model under `torch.no_grad()`, or call `eval` before you merge or copy it.

    Args:
        params: A model, named parameters, parameters or groups. With the first two, vectors are not decayed.
        lr: The base optimizer's learning rate.
        rho: The length of the perturbation. At 0 this is the base optimizer. Search 0.01 to 3, and lower with LoRA.
            To perturb only some layers, as the paper does with the norm layers, set it to 0 in the other groups.
        base: `"adamw"`, or `"sgd"` with momentum and coupled weight decay.
        rho_warmup_steps: Steps without perturbation. By default, as long as the learning rate is warming up: until
            it reaches the scheduler's peak, or first falls. Set it for a schedule that does neither.
        betas: AdamW's.
        eps: AdamW's.
        momentum: SGD's.
        weight_decay: By default 0.01 for AdamW and 0 for SGD, as in torch.
        seed: For the rounding of half-precision weights. It must be the same on all ranks.
    """

    _name = "msam"
    _rules = ADAM_RULES | {
        "rho": NOT_NEGATIVE,
        "base": one_of("adamw", "sgd"),
        "rho_warmup_steps": optional(WHOLE),
        "momentum": DECAY_RATE,
    }
    _shared_options = ("seed", "base", "rho_warmup_steps")
    # These describe the current perturbation. A factor is rho / ‖m‖, kept since rho may change before the step.
    _factors: dict[Tensor, float] = {}  # noqa: RUF012  # replaced before it is filled
    _left_to_kernel: dict[Tensor, float] = {}  # noqa: RUF012

    def __init__(
        self,
        params: Parameters,
        lr: float,
        rho: float = 0.3,
        *,
        base: Literal["adamw", "sgd"] = "adamw",
        rho_warmup_steps: int | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float | None = None,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "rho": rho,
            "base": base,
            "rho_warmup_steps": rho_warmup_steps,
            "betas": betas,
            "eps": eps,
            "momentum": momentum,
            "weight_decay": (0.01 if base == "adamw" else 0.0) if weight_decay is None else weight_decay,
            "seed": seed,
        }
        super().__init__(usual_groups(params), defaults, params)

    def _check_options(self, options: dict[str, Any]) -> None:
        super()._check_options(options)
        for name, default in (_SGD_DEFAULTS if options["base"] == "adamw" else _ADAM_DEFAULTS).items():
            if options[name] != default:
                raise ValueError(
                    f"`{name}` has no effect with `base={options['base']!r}`. Remove it, or change `base`."
                )

    def _is_warming_up(self) -> bool:
        """Whether the coming step belongs to the warm-up, for which the scheduler has already set its rate."""
        if (steps := self._shared["rho_warmup_steps"]) is not None:
            return self._progress["step"] < steps
        previous, lr = self._progress.get("warmup_lr", -math.inf), self._total("lr")
        if previous is None:  # over, unless a new schedule has started from zero
            return lr == 0
        if "initial_lr" not in self._shared:  # no scheduler, but the rate may be set by hand
            return lr > previous
        return previous <= lr < self._total("max_lr" if "max_lr" in self._shared else "initial_lr")

    def _total(self, option: str) -> float:
        return sum(float(group.get(option, 0.0)) for group in self.param_groups)

    def _should_perturb(self) -> bool:
        return self._progress["step"] > 0 and self._total("rho") > 0 and not self._is_warming_up()

    def _moving(self) -> list[Slot]:
        """A parameter with momentum is perturbed even if it gets no gradient, unless it has been frozen."""
        return [slot for slot in self._trained() if self.state.get(slot.weight)]

    def _perturb(self) -> None:
        slots = self._moving()
        length = self._momentum_norm(slots)
        self._factors = {slot.weight: slot.group["rho"] / (length + 1e-12) for slot in slots}
        # In half precision, subtracting the perturbation again would not give the same weights.
        halves = [slot.weight for slot in slots if slot.weight.dtype in HALF]
        self._unperturbed = dict(zip(halves, copies([local(weight) for weight in halves]), strict=True))
        for _, members in by_group(slots):
            parts, seeds = [slot.part for slot in members], [self._seed(slot, "displacement") for slot in members]
            momenta = [self.state[slot.weight]["exp_avg"] for slot in members]
            add_scaled(parts, momenta, -self._factors[members[0].weight], seeds)

    def _momentum_norm(self, slots: list[Slot]) -> float:
        """The CPU's kernel has measured its tensors as it wrote them."""
        known = [self.state[slot.weight].get("momentum_norm") for slot in slots]
        others = [slot for slot, norm in zip(slots, known, strict=True) if norm is None]
        measured = norms([self.state[slot.weight]["exp_avg"] for slot in others], others)
        return math.hypot(*filter(None, known), *measured)

    def _restore(self) -> None:
        copy_into([local(weight) for weight in self._unperturbed], list(self._unperturbed.values()))
        self._subtract({weight: factor for weight, factor in self._factors.items() if weight not in self._unperturbed})
        self._unperturbed = {}

    def _subtract(self, factors: Mapping[Tensor, float]) -> None:
        """Take the perturbation off weights that are not in half precision."""
        by_factor = defaultdict(list)
        for weight, factor in factors.items():
            by_factor[factor].append(weight)
        for factor, weights in by_factor.items():
            momenta = [self.state[weight]["exp_avg"] for weight in weights]
            add_scaled([local(weight) for weight in weights], momenta, factor, [0] * len(weights))

    def _is_fused(self, slot: Slot) -> bool:
        """On a CPU, one kernel restores a weight, updates it and measures its momentum, in a single pass."""
        if slot.group["base"] != "adamw" or group_of(slot.weight) is not None or gradient(slot).is_sparse:
            return False
        moments = [value for value in self.state.get(slot.weight, {}).values() if isinstance(value, Tensor)]
        return cpu_kernels((slot.part, gradient(slot), *moments)) is not None

    def _step(self, slots: list[Slot]) -> None:
        if self._is_perturbed:
            self._left_to_kernel = {
                slot.weight: self._factors.pop(slot.weight)
                for slot in slots
                if slot.weight in self._factors and self._is_fused(slot)
            }
        try:
            super()._step(slots)
        finally:
            self._subtract(self._left_to_kernel)  # empty, unless the step was skipped or refused
            self._left_to_kernel = {}

    def _step_unperturbed(self, slots: list[Slot]) -> None:
        super()._step_unperturbed(slots)
        self._factors = {}

    def _update(self, slots: list[Slot]) -> None:
        self._progress["warmup_lr"] = self._total("lr") if self._is_warming_up() else None
        for group, members in by_group(slots):
            if group["base"] == "adamw":
                self._adamw_update(group, members)
            else:
                self._sgd_update(group, members)

    def _adamw_update(self, group: Group, slots: list[Slot]) -> None:
        fused, others = defaultdict(list), []
        for slot in slots:
            tensors = self._adam_tensors(slot)
            self.state[slot.weight].pop("momentum_norm", None)
            if self._is_fused(slot):
                fused[tensors.step].append((slot.weight, (tensors.weight, tensors.grad, *tensors.moments)))
            else:
                others.append(tensors)
        adamw_update(others, **adam_options(group))
        for step, members in fused.items():
            weights, rows = zip(*members, strict=True)
            lr, kernels = float(group["lr"]), cpu_kernels(rows[0])
            assert kernels is not None
            offsets = [self._left_to_kernel.pop(weight, 0.0) for weight in weights]
            rates = adam_rates(step, lr, group["betas"], group["eps"])
            found = kernels.msam(rows, offsets, rates, 1 - lr * group["weight_decay"])
            for weight, norm in zip(weights, found, strict=True):
                self.state[weight]["momentum_norm"] = norm

    def _sgd_update(self, group: Group, slots: list[Slot]) -> None:
        for slot in slots:
            if not self.state[slot.weight]:
                self.state[slot.weight]["exp_avg"] = zeros_for(slot.part)
        weights, seeds = [slot.part for slot in slots], [self._seed(slot) for slot in slots]
        velocities = [self.state[slot.weight]["exp_avg"] for slot in slots]
        # The decay belongs to the perturbed weights w − f·v, and its second part folds into the factor on v.
        decay, factor = group["weight_decay"], max(self._factors.get(slot.weight, 0.0) for slot in slots)
        add_scaled(velocities, [gradient(slot) for slot in slots], 1.0, seeds, group["momentum"] - decay * factor)
        if decay:
            add_scaled(velocities, weights, decay, seeds)
        add_scaled(weights, velocities, -float(group["lr"]), seeds)
