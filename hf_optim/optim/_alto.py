"""ALTO (Zhao, Li, Zhou, Tan and Jia, NeurIPS 2025): Lamb on the exploration adaptor's gradient."""

from types import ModuleType

import torch
from torch import Tensor

from hf_optim._options import ADAM_RULES, DECAY_RATE, NOT_NEGATIVE, NUMBER, SWITCH
from hf_optim.optim._adam import AdamTensors, adam_moments, adamw_update
from hf_optim.optim._base import GradientOptimizer, gradient, norms
from hf_optim.optim._exploration import check_exploration, explore
from hf_optim.optim._groups import Group, Parameters, usual_groups
from hf_optim.optim._precision import HALF, whole_norms, widened, working_dtype, zeros_for
from hf_optim.optim._state import Slot
from hf_optim.optim.kernels import kernels_for

_RATIO_EPS = 1e-6
_NORM_EPS = 1e-10


def trust_ratio(weight_norm: Tensor, update_norm: Tensor) -> Tensor:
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
        check_exploration(options["alpha"], options["beta"])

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
                ratio = trust_ratio(*whole_norms([weight, descent], [slot.weight] * 2))
                weight.addcmul_(descent, ratio, value=float(group["lr"]))
            else:
                weight.add_(descent, alpha=float(group["lr"]) * group["absolute_lr_scale"])
