"""A limit on the robust loss of retained rows, held by iDB-PD's barrier."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from hf_optim.reporting.record import RunRecord
from hf_optim.solvers.sip import inner, multiplier, proportional_travel, robust_loss, worst_case_weights
from hf_optim.trainers.constrained.config import ConstrainedConfig
from hf_optim.trainers.constrained.rows import RetainedRows

# The final corrections aim these shares below the limit, in turn. Newton steps that aim at the limit itself come ever
# closer and stay outside, and in bf16 a small move is lost in the noise.
_FINAL_MARGINS = (0.001, 0.004, 0.016)
_CORRECTIONS_PER_MARGIN = 7
_ROUNDING = 1e-6


class LossLimit(TrainerCallback):
    """iDB-PD's barrier around any optimizer's step.

    It is applied twice: to the gradient, so that momentum builds along the limit and not against it, and to the step,
    whose direction an adaptive optimizer has changed. With plain SGD the two amount to the solver's one.

    The robust loss rests on the hardest rows, so easier ones could be forgotten beneath it. The corrections therefore
    also keep the rows' mean within `allowed_increase`.

    The initial losses are the only state that does not follow from the weights, so resuming is exact.
    """

    remedy = "Raise the limit or `max_corrections`, or train for longer."

    def __init__(self, trainer: Any, retained: Any, held_out: Any) -> None:
        self._args: ConstrainedConfig = trainer.args
        self.rows = RetainedRows(trainer, retained, "retained_dataset")
        self._held_out = None if held_out is None else RetainedRows(trainer, held_out, "retained_eval_dataset")
        self._held_out_metrics: dict[str, float] = {}
        self.initial_loss: float | None = None
        self.initial_mean: float | None = None
        self.losses: Tensor | None = None  # of the cases, at the present weights
        self.corrections = 0  # in the latest step

    @property
    def has_started(self) -> bool:
        return self.initial_loss is not None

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
        self.losses, self._held_out_metrics = losses, {}

    def measure_held_out(self) -> dict[str, float]:
        if self._held_out is not None:
            loss = robust_loss(self._held_out.losses(), self._args.regularization)
            self._held_out_metrics = {"eval_retained_loss": loss.item()}
        return self._held_out_metrics

    def describe_excess(self) -> str:
        return f"the retained rows' robust or mean loss is {self.excess:.2%} above it"

    def metrics(self) -> dict[str, float]:
        if self.losses is None:
            return {}
        metrics = {"loss": self.loss, "limit": self.limit, "violation": max(self.loss - self.limit, 0.0)}
        metrics |= {"worst": self.losses.max().item(), "mean": self.losses.mean().item()}
        return {f"retained_{name}": value for name, value in metrics.items()} | self._held_out_metrics

    def step_metrics(self) -> dict[str, float]:
        return self.metrics() | {"corrections": self.corrections}

    def details(self) -> dict[str, Any]:
        return {"initial_retained_loss": self.initial_loss, "initial_retained_mean": self.initial_mean}

    def resume(self, checkpoint: Path, earlier: RunRecord) -> None:
        self.initial_loss = earlier.details["initial_retained_loss"]
        self.initial_mean = earlier.details.get("initial_retained_mean")

    def on_train_begin(self, *args: Any, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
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
            for weight in self._weights:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
            gradients: list[Any] = [weight.grad for weight in self._weights]
            _add(gradients, self._normal, multiplier(inner(gradients, self._normal), self._norm, 0.0))

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        max_travel = self._max_travel(max(float(group["lr"]) for group in optimizer.param_groups))
        descent = [before.sub_(weight) for before, weight in zip(self._before, self._weights, strict=True)]
        travel = proportional_travel(self.loss - self.limit, self._norm, self._args.barrier_share, max_travel)
        _add(self._weights, self._normal, -multiplier(inner(descent, self._normal), self._norm, travel))
        del descent, self._before, self._normal
        self.measure()
        self.corrections = 0
        self._correct(max_travel, self._args.max_corrections, self._args.limit_tolerance, self.limit)
        if state.global_step + 1 == state.max_steps:  # before the last evaluation and checkpoint
            self.settle()

    @torch.no_grad()
    def settle(self) -> None:
        """Bring the final weights within the limit itself. The schedule's last rate may be too low to get there."""
        for margin in _FINAL_MARGINS if self._args.max_corrections else ():
            target = self.limit * (1 - margin)
            self._correct(self._max_travel(self._peak_rate), _CORRECTIONS_PER_MARGIN, self._final_tolerance, target)

    def _max_travel(self, rate: float) -> float:
        """The length of a step that moves every weight by the learning rate, as Adam's first one does."""
        return rate * math.sqrt(sum(weight.numel() for weight in self._weights))

    def _correct(self, max_travel: float, max_moves: int, tolerance: float, target: float) -> None:
        """Newton steps back to the limit, for what the linear model missed. One that does not help is undone."""
        for _ in range(max_moves):
            if max_travel <= 0 or self.excess <= tolerance:
                return
            self.corrections += 1
            before, losses, violation = (
                [weight.clone() for weight in self._weights],
                self.losses,
                self._violation(target),
            )
            over = [weights for loss, weights in self._constraints() if loss > target]
            normal, norm = self._gradient(torch.stack(over).sum(0))
            travel = proportional_travel(violation, norm, 1.0, max_travel)
            _add(self._weights, normal, -multiplier(0.0, norm, travel))
            self.measure()
            if self._violation(target) >= violation:
                for weight, earlier in zip(self._weights, before, strict=True):
                    weight.copy_(earlier)
                self.losses, max_travel = losses, travel / 4

    def _violation(self, target: float) -> float:
        return sum(max(loss - target, 0.0) for loss, _ in self._constraints())

    def _gradient(self, case_weights: Tensor) -> tuple[list[Tensor], float]:
        normal = self.rows.gradient(case_weights, self._weights)
        norm = math.sqrt(inner(normal, normal))
        if not math.isfinite(norm):
            raise FloatingPointError("The gradient of the retained loss is not finite. Lower the learning rate.")
        return normal, norm


def _add(tensors: list[Tensor], others: list[Tensor], factor: float) -> None:
    if factor:
        for tensor, other in zip(tensors, others, strict=True):
            tensor.add_(other, alpha=factor)
