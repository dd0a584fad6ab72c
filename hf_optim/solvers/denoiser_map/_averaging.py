"""MMSE averaging: the proximal operator of a prior, from calls of its denoiser."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_optim._options import POSITIVE, Rule
from hf_optim.solvers._inputs import as_tensor, check_callable
from hf_optim.solvers._result import Curves, SolverResult
from hf_optim.solvers._run import Run

Denoiser = Callable[[Tensor, float], Tensor]
# Of a deviation or a variance. Its square, and the ratio of two, stay within float64.
LEVEL = Rule(lambda value: POSITIVE.holds(value) and 1e-150 <= value <= 1e150, "a positive number from 1e-150 to 1e150")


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

    Args:
        denoiser: D, of the prior p.
        y: The noisy point, of any shape.
        variance: Of its noise.
        max_steps: The budget. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        progress: Show a bar on a long run.

    Examples:
        >>> prox(lambda z, sigma: z / (1 + sigma**2), [2.0], variance=1.0, max_steps=3).x.tolist()
        [1.25]
    """
    y = as_tensor("y", y).detach()
    check_variance(denoiser, "variance", variance)
    run, x, variance = Run("MMSE averaging", max_steps, max_seconds, progress), y, float(variance)
    for k in run:
        previous, (x, denoised) = x, averaging_step(denoiser, x, y, variance, k)
        run.record(sigma=math.sqrt(variance / (k + 1)), evaluations=run.steps, change=(x - previous).norm())
        if run.steps == most_steps(denoiser, variance) != max_steps:
            run.stop("min_sigma")
    return MAPResult(x=x, denoised=denoised, evaluations=run.steps, **run.summary())


@torch.no_grad()
def averaging_step(denoiser: Denoiser, x: Tensor, y: Tensor, variance: float, k: int) -> tuple[Tensor, Tensor]:
    """The next iterate, and the denoiser's output."""
    sigma = math.sqrt(variance / (k + 1))
    denoised = denoiser(x.clone(), sigma)  # it may work in place
    if not isinstance(denoised, Tensor) or denoised.shape != x.shape:
        found = f"the shape {tuple(denoised.shape)}" if isinstance(denoised, Tensor) else type(denoised).__name__
        raise ValueError(f"`denoiser` must return a tensor of its input's shape {tuple(x.shape)}, got {found}.")
    if not denoised.isfinite().all():
        raise FloatingPointError(f"`denoiser` returned values that are not finite at sigma = {sigma:.3g}.")
    denoised = denoised.to(x)
    return torch.lerp(denoised, y, 1 / (k + 2)), denoised


def min_sigma(denoiser: Denoiser) -> float:
    return float(getattr(denoiser, "min_sigma", 0.0))


def most_steps(denoiser: Denoiser, variance: float) -> int:
    """How many steps the denoiser has levels for. Going on at its least level would change the target."""
    least = min_sigma(denoiser)
    return math.floor(min(variance / least / least * (1 + 1e-9), sys.maxsize)) if least else sys.maxsize


def check_variance(denoiser: Denoiser, name: str, variance: float) -> None:
    check_callable("denoiser", denoiser, "a tensor and sigma")
    LEVEL.check(name, variance)
    if not most_steps(denoiser, variance):
        raise ValueError(
            f"`{name}` is {variance:.3g}, but the denoiser knows no variance below {min_sigma(denoiser) ** 2:.3g}. "
            "Raise it, or scale the data up."
        )
