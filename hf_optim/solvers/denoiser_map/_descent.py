"""Proximal gradient descent, with MMSE averaging for its proximal steps."""

import math
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from hf_optim._logging import get_logger
from hf_optim._options import COUNT, DECAY_RATE, NOT_NEGATIVE, Rule, one_of, optional
from hf_optim.solvers._inputs import SCALE, as_number, as_tensor, check_callable, check_size
from hf_optim.solvers._run import Run
from hf_optim.solvers.denoiser_map._averaging import Denoiser, MAPResult, averaging_step, check_variance, most_steps

logger = get_logger(__name__)

_MAX_EVALUATIONS = 1_000_000
_GROWTH = Rule(lambda value: NOT_NEGATIVE.holds(value) and value <= 10, "a number from 0 to 10")


def minimize(
    denoiser: Denoiser,
    f: Callable[[Tensor], Tensor],
    init: Any,
    *,
    step_size: float,
    inner_steps: float = 1.0,
    inner_growth: float = 1.1,
    estimate: str = "average",
    momentum: float = 0.0,
    initial_sigma: float | None = None,
    max_evaluations: int = 1000,
    max_seconds: float | None = None,
    progress: bool = True,
) -> MAPResult:
    """Minimise f(x) − ln p(x). The defaults are the paper's algorithm.

    Step n = 1, 2, … moves to z = x − step_size · ∇f(x), and then makes ⌊inner_steps · n^inner_growth⌋ steps of
    `prox(denoiser, z, variance=step_size)`: at least one, and no more than the denoiser has levels for.

    Args:
        denoiser: Of the prior p.
        f: The negative log-likelihood, convex and differentiable by torch.
        init: The start.
        step_size: At most 1 / L, where L bounds the curvature of f. One found to exceed 2 / L gets a warning.
        inner_steps: The paper's c.
        inner_growth: The paper's 1 + η, at most 10. Its guarantee needs more than 1; at 0, all steps cost the same.
        estimate: What a proximal step hands on: its iterate ("average"), or the denoiser's last output ("denoised").
        momentum: Takes each gradient step from x + momentum · (x − previous x).
        initial_sigma: Starts the proximal steps at this noise level, and lowers it geometrically to √step_size over
            the budget. The prior then weighs more at first, and fills in what f says nothing about. A level
            below √step_size has no effect.
        max_evaluations: Of the denoiser, at most a million. A step that no longer fits is not begun.
        max_seconds: Checked after each outer step.
        progress: Show a bar on a long run.
    """
    x = previous = as_tensor("init", init).detach()
    check_variance(denoiser, "step_size", step_size)
    check_callable("f", f, "a tensor")
    SCALE.check("inner_steps", inner_steps)
    _GROWTH.check("inner_growth", inner_growth)
    one_of("average", "denoised").check("estimate", estimate)
    DECAY_RATE.check("momentum", momentum)
    optional(SCALE).check("initial_sigma", initial_sigma)
    COUNT.check("max_evaluations", max_evaluations)
    check_size("`max_evaluations`", max_evaluations, _MAX_EVALUATIONS, "Lower it.")
    step_size = float(step_size)
    # A start below the final level leaves nothing to anneal.
    first_variance = max(float(initial_sigma or 0) ** 2, step_size)
    counts = inner_counts(inner_steps, inner_growth, most_steps(denoiser, first_variance), max_evaluations)

    run, evaluations = Run("MAP estimation", len(counts), max_seconds, progress), 0
    check_step = _StepCheck(step_size)
    for n in run:
        ahead = x + momentum * (x - previous)
        value, gradient = _value_and_gradient(f, ahead)
        check_step(ahead, gradient)
        previous, anchor = x, ahead - step_size * gradient
        variance = step_size * (first_variance / step_size) ** ((len(counts) - 1 - n) / max(len(counts) - 1, 1))
        average = anchor
        for k in range(min(counts[n], most_steps(denoiser, variance))):
            average, denoised = averaging_step(denoiser, average, anchor, variance, k)
            evaluations += 1
        x = average if estimate == "average" else denoised
        run.record(sigma=math.sqrt(variance), evaluations=evaluations, data_term=value, change=(x - previous).norm())
        if run.steps == len(counts):
            run.stop("max_evaluations")
    return MAPResult(x=x, denoised=denoised, evaluations=evaluations, **run.summary())


def inner_counts(scale: float, growth: float, most: int, budget: int) -> list[int]:
    """The calls of each outer step. Only the first is ever cut to fit: a short last one would undo the accuracy."""
    counts: list[int] = []
    for n in count(1):
        calls = min(max(math.floor(scale * n**growth), 1), most)
        if calls > budget:
            break
        counts.append(calls)
        budget -= calls
    return counts or [budget]


class _StepCheck:
    """Warns once if two gradients in a row prove the step too long. A strong prior may still hold the run together."""

    def __init__(self, step_size: float) -> None:
        self._step_size, self._has_warned = step_size, False
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor, gradient: Tensor) -> None:
        last, self._last = self._last, (x, gradient)
        if last is None or self._has_warned:
            return
        distance = (x - last[0]).norm()
        if distance <= torch.finfo(x.dtype).eps ** 0.5 * x.norm():  # rounding would pass for curvature
            return
        if (curvature := float((gradient - last[1]).norm() / distance)) * self._step_size > 2:
            self._has_warned = True
            logger.warning(
                "The run may diverge, as `f` has a curvature of %.3g or more. Lower `step_size` to at most %.3g.",
                curvature,
                1 / curvature,
            )


@torch.enable_grad()
def _value_and_gradient(f: Callable[[Tensor], Tensor], x: Tensor) -> tuple[float, Tensor]:
    x = x.detach().requires_grad_()
    loss = f(x)
    value = as_number("f", loss)
    has_graph = isinstance(loss, Tensor) and loss.requires_grad
    gradient = torch.autograd.grad(loss, x, allow_unused=True)[0] if has_graph else None
    if gradient is None:
        raise ValueError("`f` must compute its result from its argument with torch operations, to have a gradient.")
    if not gradient.isfinite().all():
        raise FloatingPointError("The gradient of `f` is not finite. `f` must be smooth, and `step_size` small enough.")
    return value, gradient
