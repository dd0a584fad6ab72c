"""MMSE averaging, proximal gradient descent on top of it, and linear inverse problems."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from hf_optim.solvers.common import (
    SCALE,
    SCALE_OR_ZERO,
    Curves,
    Run,
    SolverResult,
    as_number,
    as_tensor,
    check_callable,
    check_size,
)
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, DECAY_RATE, NOT_NEGATIVE, POSITIVE, Rule, one_of, optional

logger = get_logger(__name__)

Denoiser = Callable[[Tensor, float], Tensor]
# The rule for a standard deviation or a variance. Its square, and the ratio of two, stay within float64.
LEVEL = Rule(lambda value: POSITIVE.holds(value) and 1e-150 <= value <= 1e150, "a positive number from 1e-150 to 1e150")
_MAX_EVALUATIONS = 1_000_000
_GROWTH = Rule(lambda value: NOT_NEGATIVE.holds(value) and value <= 10, "a number from 0 to 10")
Operator = Callable[[Tensor], Tensor]
_POWER_STEPS = 50


@dataclass(frozen=True, kw_only=True, eq=False)
class MAPResult(SolverResult):
    """What `prox`, `minimize` or `restore` found. There is no objective value, as a denoiser does not give ln p.

    For each step the history holds its first "sigma", the "evaluations" so far and the norm of the "change" to x. That
    of `minimize` and `restore` also holds the "data_term" f where the gradient was taken.

    Attributes:
        x: The last iterate. After K steps of `prox`, 1 / (K + 1) of it is still the raw input.
        denoised: The denoiser's last output, which in `prox` has the same limit and no such share.
        evaluations: The calls of the denoiser.
    """

    x: Tensor
    denoised: Tensor
    evaluations: int

    def _curves(self) -> Curves:
        return self._recorded("change")


def prox(
    denoiser: Denoiser,
    y: Any,
    *,
    variance: float,
    max_steps: int | None = 100,
    max_seconds: float | None = None,
    progress: bool = True,
) -> MAPResult:
    """Minimise ½‖x − y‖² − variance · ln p(x): the most probable x, if y is x plus Gaussian noise of that variance.

    From x = y, step k = 0, 1, … makes one call of the denoiser D:

        x ← (1 − α) · D(x, σ) + α · y,  with α = 1 / (k + 2) and σ² = variance / (k + 1).

    For a log-concave prior the error is O(ln k / k), whatever its condition number. The run ends early, with the
    reason "min_sigma", where the denoiser has no lower level.

    Try 100 steps with an exact denoiser, and 3 to 10 with a network.

    Args:
        denoiser: D, the denoiser of the prior p.
        y: The noisy point, of any shape.
        variance: The variance of its noise.
        max_steps: Maximum number of steps. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        progress: Show a progress bar on a long run.

    Examples:
        >>> prox(lambda z, sigma: z / (1 + sigma**2), [2.0], variance=1.0, max_steps=3).x.tolist()
        [1.25]
    """
    y = as_tensor("y", y).detach()
    _check_variance(denoiser, "variance", variance)
    run, x, variance = Run("MMSE averaging", max_steps, max_seconds, progress), y, float(variance)
    for k in run:
        previous = x
        x, denoised = _averaging_step(denoiser, x, y, variance, k)
        run.record(sigma=math.sqrt(variance / (k + 1)), evaluations=run.steps, change=(x - previous).norm())
        if run.steps == _max_inner_steps(denoiser, variance) and run.steps != max_steps:
            run.stop("min_sigma")
    return MAPResult(x=x, denoised=denoised, evaluations=run.steps, **run.summary())


@torch.no_grad()
def _averaging_step(denoiser: Denoiser, x: Tensor, y: Tensor, variance: float, k: int) -> tuple[Tensor, Tensor]:
    """The next iterate, and the denoiser's output."""
    sigma = math.sqrt(variance / (k + 1))
    denoised = denoiser(x.clone(), sigma)  # it may work in place
    if not isinstance(denoised, Tensor) or denoised.shape != x.shape:
        found = f"the shape {tuple(denoised.shape)}" if isinstance(denoised, Tensor) else type(denoised).__name__
        raise ValueError(f"`denoiser` must return a tensor of its input's shape {tuple(x.shape)}, got {found}.")
    if not denoised.isfinite().all():
        raise FloatingPointError(
            f"`denoiser` returned values that are not finite at sigma = {sigma:.3g}. "
            "Check that it takes this noise level, and that the input has the scale it expects."
        )
    denoised = denoised.to(x)
    return torch.lerp(denoised, y, 1 / (k + 2)), denoised


def min_sigma(denoiser: Denoiser) -> float:
    return float(getattr(denoiser, "min_sigma", 0.0))


def _max_inner_steps(denoiser: Denoiser, variance: float) -> int:
    """How many steps the denoiser has levels for. Going on at its least level would change the target."""
    least = min_sigma(denoiser)
    return math.floor(min(variance / least / least * (1 + 1e-9), sys.maxsize)) if least else sys.maxsize


def _check_variance(denoiser: Denoiser, name: str, variance: float) -> None:
    check_callable("denoiser", denoiser, "a tensor and sigma")
    LEVEL.check(name, variance)
    if not _max_inner_steps(denoiser, variance):
        raise ValueError(
            f"`{name}` is {variance:.3g}, but the denoiser knows no variance below {min_sigma(denoiser) ** 2:.3g}. "
            "Raise it, or scale the data up."
        )


# Proximal gradient descent.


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

    The whole budget is used, with no test for convergence. The default 1,000 calls make only 38 gradient steps, which
    is too few for low noise and a badly conditioned problem. Then try `inner_growth=0, estimate="denoised",
    momentum=0.9`, which makes a gradient step at every call; its limit is exact for a Gaussian prior only. Those
    options and `initial_sigma` are not the paper's, and have no guarantee. Where the prior is not log-concave, the
    result depends on `init`.

    Args:
        denoiser: The denoiser of the prior p.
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
        max_evaluations: The most calls of the denoiser, up to a million. A step that no longer fits is not begun.
        max_seconds: Checked after each outer step.
        progress: Show a progress bar on a long run.
    """
    x = previous = as_tensor("init", init).detach()
    _check_variance(denoiser, "step_size", step_size)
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
    counts = _inner_counts(inner_steps, inner_growth, _max_inner_steps(denoiser, first_variance), max_evaluations)

    run, evaluations = Run("MAP estimation", len(counts), max_seconds, progress), 0
    check_step = _StepSizeWarning(step_size)
    for n in run:
        ahead = x + momentum * (x - previous)
        value, gradient = _value_and_gradient(f, ahead)
        check_step(ahead, gradient)
        previous, anchor = x, ahead - step_size * gradient
        variance = step_size * (first_variance / step_size) ** ((len(counts) - 1 - n) / max(len(counts) - 1, 1))
        average = anchor
        for k in range(min(counts[n], _max_inner_steps(denoiser, variance))):
            average, denoised = _averaging_step(denoiser, average, anchor, variance, k)
            evaluations += 1
        x = average if estimate == "average" else denoised
        run.record(sigma=math.sqrt(variance), evaluations=evaluations, data_term=value, change=(x - previous).norm())
        if run.steps == len(counts):
            run.stop("max_evaluations")
    return MAPResult(x=x, denoised=denoised, evaluations=evaluations, **run.summary())


def _inner_counts(scale: float, growth: float, most: int, budget: int) -> list[int]:
    """The calls of each outer step. Only the first is ever cut to fit: a short last one would undo the accuracy."""
    counts: list[int] = []
    for n in count(1):
        calls = min(max(math.floor(scale * n**growth), 1), most)
        if calls > budget:
            break
        counts.append(calls)
        budget -= calls
    return counts or [budget]


class _StepSizeWarning:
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
        curvature = float((gradient - last[1]).norm() / distance)
        if curvature * self._step_size > 2:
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
        raise FloatingPointError(
            "The gradient of `f` is not finite. Lower `step_size`, or check that `f` is differentiable everywhere."
        )
    return value, gradient


# Linear inverse problems.


def restore(denoiser: Denoiser, y: Any, operator: Any, *, noise: float, init: Any = None, **options: Any) -> MAPResult:
    """The most probable x, if y is A x plus Gaussian noise.

    This is `minimize` on f(x) = ‖A x − y‖² / (2 · noise²), with step_size = noise² / ‖A‖².

    The noise, unless it is 0, and the operator's norm must lie between 1e-30 and 1e30.

    Args:
        denoiser: The denoiser of the prior.
        y: The measurement.
        operator: A, as a matrix that acts on the last axis, or as a linear function that torch can differentiate.
        noise: The standard deviation. If the denoiser has a `min_sigma`, at least 2 · min_sigma · ‖A‖ is assumed,
            which leaves four inner steps; 0 is then allowed.
        init: By default Aᵀy / ‖A‖² for a matrix, and y for a function. One that changes the shape needs a start.
        **options: Those of `minimize`, other than `step_size`.
    """
    y = as_tensor("y", y).detach()
    SCALE_OR_ZERO.check("noise", noise)
    if "step_size" in options:
        raise ValueError(
            "`restore` finds `step_size` from the noise and the operator. Leave it out, or use `minimize`."
        )
    if not noise and not min_sigma(denoiser):
        raise ValueError("`noise` is 0, which makes the step size 0. Give a small value, and an `initial_sigma`.")
    start = None if init is None else as_tensor("init", init).detach().to(y)
    prepare = _from_function if callable(operator) else _from_matrix
    apply, norm, start = prepare(operator, y, start)
    if not norm:
        raise ValueError("`operator` is zero, so `y` says nothing about x. Check the mask or kernel.")
    if not SCALE.holds(norm):
        raise ValueError(f"The norm of `operator` is {norm:.3g}. Rescale it to between 1e-30 and 1e30.")
    noise = max(noise, 2 * min_sigma(denoiser) * norm)

    def data_term(x: Tensor) -> Tensor:
        return ((apply(x) - y) / noise).square().sum() / 2

    return minimize(denoiser, data_term, start, step_size=(noise / norm) ** 2, **options)


def _from_matrix(operator: Any, y: Tensor, start: Tensor | None) -> tuple[Operator, float, Tensor]:
    matrix = as_tensor("operator", operator, (y.shape[-1] if y.ndim else 1, "n")).detach().to(y)
    norm = float(torch.linalg.matrix_norm(matrix.double(), 2))
    if start is None:
        start = y @ matrix / (norm * norm)
    elif start.shape != (shape := (*y.shape[:-1], matrix.shape[1])):
        raise ValueError(f"`init` must have the shape {shape}, got {tuple(start.shape)}.")
    return lambda x: x @ matrix.T, norm, start


@torch.enable_grad()
def _from_function(operator: Operator, y: Tensor, start: Tensor | None) -> tuple[Operator, float, Tensor]:
    start = y if start is None else start
    # The offset is close to the leading direction of a blur, where the spectrum has no gap to speed the search.
    test_input = (torch.randn(start.shape, generator=torch.Generator().manual_seed(0)) + 1).to(start).requires_grad_()
    try:
        image = operator(test_input)
    except (RuntimeError, TypeError, IndexError) as error:
        raise ValueError(
            f"`operator` failed on a tensor of the shape {tuple(start.shape)}. It must use torch operations, and "
            f"needs an `init` if x and `y` differ in shape. Cause: {error}"
        ) from error
    if not isinstance(image, Tensor) or not image.requires_grad:
        raise ValueError("`operator` must compute its result from its argument with torch operations.")
    if image.shape != y.shape:
        raise ValueError(
            f"`operator` turns the shape {tuple(start.shape)} into {tuple(image.shape)}, but `y` has "
            f"{tuple(y.shape)}. Give an `init` of the shape of x."
        )
    if not (operator(-2 * test_input) + 2 * image).norm() <= 1e-2 * image.norm():
        raise ValueError("`operator` must be linear and finite. For another data term, use `minimize`.")
    return operator, _spectral_norm(operator, test_input), start


def _spectral_norm(operator: Operator, direction: Tensor) -> float:
    """By power iteration on AᵀA, whose transpose comes from autograd."""
    norm = 0.0
    for _ in range(_POWER_STEPS):
        unit = (direction / direction.norm()).detach().requires_grad_()
        image = operator(unit)
        (direction,) = torch.autograd.grad(image, unit, image.detach())
        previous, norm = norm, float(direction.norm().sqrt())
        if norm <= previous * (1 + 1e-6):
            break
    return norm
