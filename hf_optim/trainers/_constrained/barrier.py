"""iDB-PD's barrier around any optimizer's step."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from hf_optim.solvers.sip import robust_loss, worst_case_weights
from hf_optim.solvers.sip._barrier import inner, multiplier, proportional_travel
from hf_optim.trainers._constrained.config import UNFIT_OPTIMIZERS, ConstrainedConfig, unfit_optimizer
from hf_optim.trainers._constrained.rows import RetainedRows
from hf_optim.trainers._optimizers import layers_of

# The final corrections aim these shares below the limit, in turn. Newton steps that aim at the limit itself come ever
# closer and stay outside, and in bf16 a small move is lost in the noise.
_FINAL_MARGINS = (0.001, 0.004, 0.016)
_CORRECTIONS_PER_MARGIN = 7
_ROUNDING = 1e-6


class BarrierCallback(TrainerCallback):
    """The barrier is applied twice: to the gradient, so that momentum gathers along the limit and not against it, and
    to the step, which an adaptive optimizer has turned. With plain SGD the two amount to the solver's one.

    The robust loss rests on the hardest rows, so easier ones could be forgotten beneath it. The corrections therefore
    also keep the rows' mean within `allowed_increase`.

    Nothing but the initial losses outlasts a step without following from the weights, so resuming is exact.
    """

    def __init__(self, args: ConstrainedConfig, rows: RetainedRows) -> None:
        self._args, self.rows = args, rows
        self.initial_loss: float | None = None
        self.initial_mean: float | None = None
        self.losses: Tensor | None = None  # of the cases, at the present weights
        self.corrections = 0  # in the latest step

    @property
    def loss(self) -> float:
        return robust_loss(self.losses, self._args.regularization).item()

    @property
    def limit(self) -> float:
        start = self.loss if self.initial_loss is None else self.initial_loss
        return self._args.loss_limit or start * (1 + self._args.allowed_increase)

    @property
    def is_held(self) -> bool:
        return self.excess <= self._final_tolerance

    @property
    def excess(self) -> float:
        """The share by which the robust loss, or the mean, is over its limit."""
        return max(loss for loss, _ in self._constraints()) / self.limit - 1

    @property
    def _final_tolerance(self) -> float:
        """A run of an earlier release, which scored EOS too, may end within the tolerance."""
        return _ROUNDING if self.rows.text_only else self._args.limit_tolerance

    def _constraints(self) -> list[tuple[float, Tensor]]:
        """Each limited loss with the cases' weights in it, scaled so that its limit is `limit`."""
        assert self.losses is not None
        found = [(self.loss, worst_case_weights(self.losses, self._args.regularization))]
        if self.initial_mean and self._args.loss_limit is None:
            scale = self.limit / (self.initial_mean * (1 + max(self._args.allowed_increase, 0)))
            found.append((scale * self.losses.mean().item(), torch.full_like(self.losses, scale / len(self.losses))))
        return found

    def measure(self) -> None:
        losses = self.rows.losses()
        if not losses.isfinite().all():
            case = int((~losses.isfinite()).nonzero()[0])
            where = f"group {self.rows.names[case]!r}" if self.rows.names else f"row {case}"
            raise FloatingPointError(f"The loss of the retained {where} is not finite. Lower the learning rate.")
        self.losses = losses

    def on_train_begin(self, *args: Any, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        check_fit(optimizer)
        self._weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        self._peak_rate = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        self.measure()
        if self.initial_loss is None:
            self.initial_loss = self.loss
            self.initial_mean = float(self.losses.mean()) if self.rows.text_only else None  # type: ignore[union-attr]

    @torch.no_grad()
    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._normal, self._norm = self._gradient(worst_case_weights(self.losses, self._args.regularization))
        self._before = [weight.clone() for weight in self._weights]
        if self.loss > self.limit:
            for weight in (weight for weight in self._weights if weight.grad is None):
                weight.grad = torch.zeros_like(weight)
            gradients: list[Any] = [weight.grad for weight in self._weights]
            _add(gradients, self._normal, multiplier(inner(gradients, self._normal), self._norm, 0.0))

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        reach = self._reach(max(float(group["lr"]) for group in optimizer.param_groups))
        descent = [before.sub_(weight) for before, weight in zip(self._before, self._weights, strict=True)]
        travel = proportional_travel(self.loss - self.limit, self._norm, self._args.barrier_share, reach)
        _add(self._weights, self._normal, -multiplier(inner(descent, self._normal), self._norm, travel))
        del descent, self._before, self._normal
        self.measure()
        self.corrections = 0
        self._correct(reach, self._args.max_corrections, self._args.limit_tolerance, self.limit)
        if state.global_step + 1 == state.max_steps:  # before the last evaluation and checkpoint
            self.settle()

    @torch.no_grad()
    def settle(self) -> None:
        """Bring the final weights within the limit itself. The schedule's last rate may be too low to get there."""
        for margin in _FINAL_MARGINS if self._args.max_corrections else ():
            aim = self.limit * (1 - margin)
            self._correct(self._reach(self._peak_rate), _CORRECTIONS_PER_MARGIN, self._final_tolerance, aim)

    def _reach(self, rate: float) -> float:
        """The length of a step that moves every weight by the learning rate, as Adam's first one does."""
        return rate * math.sqrt(sum(weight.numel() for weight in self._weights))

    def _correct(self, reach: float, most: int, tolerance: float, aim: float) -> None:
        """Newton steps back to the limit, for what the linear model missed. One that does not help is undone."""
        for _ in range(most):
            if reach <= 0 or self.excess <= tolerance:
                return
            self.corrections += 1
            before, losses, violation = [weight.clone() for weight in self._weights], self.losses, self._violation(aim)
            over = [weights for loss, weights in self._constraints() if loss > aim]
            normal, norm = self._gradient(torch.stack(over).sum(0))
            travel = proportional_travel(violation, norm, 1.0, reach)
            _add(self._weights, normal, -multiplier(0.0, norm, travel))
            self.measure()
            if self._violation(aim) >= violation:
                for weight, earlier in zip(self._weights, before, strict=True):
                    weight.copy_(earlier)
                self.losses, reach = losses, travel / 4

    def _violation(self, aim: float) -> float:
        return sum(max(loss - aim, 0.0) for loss, _ in self._constraints())

    def _gradient(self, case_weights: Tensor) -> tuple[list[Tensor], float]:
        normal = self.rows.gradient(case_weights, self._weights)
        if not math.isfinite(norm := math.sqrt(inner(normal, normal))):
            raise FloatingPointError("The gradient of the retained loss is not finite. Lower the learning rate.")
        return normal, norm


def check_fit(optimizer: Any) -> None:
    for layer in layers_of(optimizer):
        if getattr(layer, "_per_layer", False):
            raise unfit_optimizer("`per_layer`")
        if isinstance(layer, UNFIT_OPTIMIZERS) or "ScheduleFree" in type(layer).__name__:
            raise unfit_optimizer(type(layer).__name__)


def _add(tensors: list[Tensor], others: list[Tensor], factor: float) -> None:
    for tensor, other in zip(tensors, others, strict=True) if factor else ():
        tensor.add_(other, alpha=factor)
