"""Momentum-SAM (Becker, Altrock and Risse, NeurIPS 2025)."""

import math
from typing import Any, Literal

from torch import Tensor

from hf_optim.optim.base import by_group, gradient, norms
from hf_optim.optim.perturbing import PerturbingOptimizer
from hf_optim.optim.precision import HALF, adam_options, adamw_update, add_scaled, zeros_for
from hf_optim.optim.state import Parameters, Slot, usual_groups
from hf_optim.utils.options import ADAM_RULES, DECAY_RATE, NOT_NEGATIVE, WHOLE, one_of, optional
from hf_optim.utils.shards import local

_ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}
_SGD_DEFAULTS = {"momentum": 0.9}


class MSAM(PerturbingOptimizer):
    """Sharpness-aware steps for the price of ordinary ones.

    With m the momentum of AdamW or SGD, and ‖m‖ its norm over all parameters, each gradient is taken at

        w − rho · m / ‖m‖

    and the base optimizer then updates w. The model holds w itself except during a training pass and its backward.

    Args:
        params: A model, named parameters, parameters or groups. With the first two, vectors are not decayed.
        lr: The base optimizer's learning rate.
        rho: The length of the perturbation. At 0 this is the base optimizer.
        base: `"adamw"`, or `"sgd"` with momentum and coupled weight decay.
        rho_warmup_steps: Steps without perturbation. By default, as long as the learning rate is warming up.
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
        length = math.hypot(*norms([self.state[slot.weight]["exp_avg"] for slot in slots], slots))
        # Kept until the step, since rho may change meanwhile.
        self._factors: dict[Tensor, float] = {slot.weight: slot.group["rho"] / (length + 1e-12) for slot in slots}
        # In half precision, subtracting the perturbation again would not give the same weights.
        self._unperturbed = {slot.weight: slot.part.clone() for slot in slots if slot.weight.dtype in HALF}
        for slot in slots:
            momentum = self.state[slot.weight]["exp_avg"]
            add_scaled(slot.part, momentum, -self._factors[slot.weight], self._seed(slot, "displacement"))

    def _restore(self) -> None:
        for weight, factor in self._factors.items():
            if weight in self._unperturbed:
                local(weight).copy_(self._unperturbed.pop(weight))
            else:
                local(weight).add_(self.state[weight]["exp_avg"], alpha=factor)

    def _step_unperturbed(self, slots: list[Slot]) -> None:
        super()._step_unperturbed(slots)
        self._factors = {}

    def _update(self, slots: list[Slot]) -> None:
        self._progress["warmup_lr"] = self._total("lr") if self._is_warming_up() else None
        for group, members in by_group(slots):
            if group["base"] == "adamw":
                adamw_update(map(self._adam_tensors, members), **adam_options(group))
            else:
                for slot in members:
                    self._sgd_update(slot)

    def _sgd_update(self, slot: Slot) -> None:
        weight, group, state = slot.part, slot.group, self.state[slot.weight]
        if not state:
            state["exp_avg"] = zeros_for(weight)
        # The decay belongs to the perturbed weights w − f·v, and its second part folds into the factor on v.
        decay, factor = group["weight_decay"], getattr(self, "_factors", {}).get(slot.weight, 0.0)
        velocity = state["exp_avg"].mul_(group["momentum"] - decay * factor).add_(gradient(slot))
        if decay:
            velocity.add_(weight, alpha=decay)
        add_scaled(weight, velocity, -float(group["lr"]), self._seed(slot))
