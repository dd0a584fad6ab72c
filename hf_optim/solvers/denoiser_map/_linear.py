"""Linear inverse problems: the data term, its step size and a start."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_optim.solvers._inputs import SCALE, SCALE_OR_ZERO, as_tensor
from hf_optim.solvers.denoiser_map._averaging import Denoiser, MAPResult, min_sigma
from hf_optim.solvers.denoiser_map._descent import minimize

Operator = Callable[[Tensor], Tensor]
_POWER_STEPS = 50


def restore(denoiser: Denoiser, y: Any, operator: Any, *, noise: float, init: Any = None, **options: Any) -> MAPResult:
    """The most probable x, if y is A x plus Gaussian noise.

    This is `minimize` on f(x) = ‖A x − y‖² / (2 · noise²), with step_size = noise² / ‖A‖².

    Args:
        denoiser: Of the prior.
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
    apply, norm, start = (_from_function if callable(operator) else _from_matrix)(operator, y, start)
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
    probe = (torch.randn(start.shape, generator=torch.Generator().manual_seed(0)) + 1).to(start).requires_grad_()
    try:
        image = operator(probe)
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
    if not (operator(-2 * probe) + 2 * image).norm() <= 1e-2 * image.norm():
        raise ValueError("`operator` must be linear and finite. For another data term, use `minimize`.")
    return operator, _spectral_norm(operator, probe), start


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
