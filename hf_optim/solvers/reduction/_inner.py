"""The minimiser of an inner objective, as a twice differentiable function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_optim._options import COUNT
from hf_optim.solvers._inputs import check_callable
from hf_optim.solvers.reduction._linear import (
    Operator,
    conjugate_gradients,
    derivative,
    gradient_and_hessian,
    matrix_of,
)
from hf_optim.solvers.reduction._variables import Objective, Variables, flatten, scalar, with_gradient

_MAX_FACTORISED = 64
_MAX_CG_STEPS = 1000
_MAX_HALVINGS = 60
_REMEDY = "The inner objective must be smooth, with a strict minimum: a small ridge term usually gives it one."

Inner = Callable[[Tensor], Tensor]


class InnerMinimum:
    """The mapping Ψ(x) = argmin_u objective(x, u), with exact first and second derivatives.

    Each call runs Newton's method from the last call's answer, with conjugate gradients for its steps. It finds a local
    minimum, without constraints, at which the Hessian in u must be positive definite.

    Args:
        objective: G(x, u), written with torch. It may be the outer objective itself.
        init: The first u: a tensor, or a dict of them.
        max_steps: Newton steps in one call. If they are not enough, the call raises `FloatingPointError`.

    Examples:
        >>> cube_root = InnerMinimum(lambda x, u: u**4 / 4 - x * u, init=1.0)
        >>> x = torch.tensor(8.0, dtype=torch.float64, requires_grad=True)
        >>> root = cube_root(x)
        >>> round(root.item(), 9), round(1 / torch.autograd.grad(root, x)[0].item(), 9)
        (2.0, 12.0)
    """

    def __init__(self, objective: Objective, init: Any, *, max_steps: int = 100) -> None:
        check_callable("objective", objective, "x and u")
        COUNT.check("max_steps", max_steps)
        start, self._layout = flatten("init", init)
        self._objective, self._latest, self._max_steps = objective, start.detach(), max_steps

    def __call__(self, x: Any) -> Variables:
        """The minimiser for this `x`, laid out like `init`."""

        def inner(u: Tensor) -> Tensor:
            return scalar("objective", self._objective(x, self._layout.unflatten(u)))

        found = newton(inner, self._latest, self._max_steps)
        image = differentiable(inner, found)
        if not image.requires_grad:  # otherwise its derivatives test the Hessian
            _check_minimum(inner, found)
        self._latest = found
        return self._layout.unflatten(image)


@torch.enable_grad()
def newton(objective: Inner, u: Tensor, max_steps: int = 100) -> Tensor:
    """A minimiser, by truncated Newton steps with a line search."""
    eps, tolerance = torch.finfo(u.dtype).eps, 0.1
    for _ in range(max_steps):
        u = u.detach().requires_grad_()
        value = with_gradient("objective", objective(u))
        gradient, hessian = gradient_and_hessian(value, u)
        if not (value.isfinite() and gradient.isfinite().all()):
            raise FloatingPointError(f"The inner objective or its gradient is not finite. {_REMEDY}")
        u, value = u.detach(), value.detach()
        step, is_convex = conjugate_gradients(hessian, gradient, _MAX_CG_STEPS, tolerance)
        step = step if step.any() else gradient
        size = float(step.norm() / (1 + u.norm()))
        # Where u is tiny, a short step may still gain much.
        is_spent = gradient @ step <= eps**0.5 * (1 + value.abs()) or step.norm() <= eps**0.5 * u.norm()
        # A loosely solved step may be short only because it has missed the flat directions.
        if is_convex and is_spent and size <= eps**0.5 and tolerance <= 1e-3:
            return u - step
        tolerance = min(0.1, max(size, 1e-4))
        for _ in range(_MAX_HALVINGS):
            if objective(u - step) <= value - 1e-4 * (gradient @ step) + 8 * eps * value.abs():
                break
            step = step / 2
        u = u - step
    raise FloatingPointError(f"The inner minimisation has not converged in {max_steps} steps. {_REMEDY}")


def differentiable(objective: Inner, minimiser: Tensor) -> Tensor:
    """The minimiser, as a function of whatever else `objective` depends on.

    A Newton step from the minimiser goes nowhere, but has the derivative −H⁻¹·∂∇G of the implicit function theorem.
    With H held fixed, each further step makes one more order of derivatives exact.
    """
    if not torch.is_grad_enabled() or not objective(minimiser).requires_grad:
        return minimiser.clone()
    u = minimiser.detach().requires_grad_()
    solve = _inverse(gradient_and_hessian(objective(u), u)[1], minimiser)
    for _ in range(2):
        gradient = derivative(objective(u), u, create_graph=True)
        u = u - _Symmetric.apply(gradient - gradient.detach(), solve)
    return u


@torch.enable_grad()
def _check_minimum(objective: Inner, u: Tensor) -> None:
    """Newton's method also rests at a saddle or a maximum."""
    probe = torch.randn(len(u), generator=torch.Generator().manual_seed(0)).to(u)
    u = u.detach().requires_grad_()
    _inverse(gradient_and_hessian(objective(u), u)[1], probe)(probe)


def _inverse(hessian: Operator, like: Tensor) -> Operator:
    if len(like) > _MAX_FACTORISED:
        return partial(_solve_iteratively, hessian)
    factor, failed = torch.linalg.cholesky_ex(matrix_of(hessian, like))
    if failed:
        raise _not_definite()
    return lambda target: torch.cholesky_solve(target[:, None], factor)[:, 0]


def _solve_iteratively(hessian: Operator, target: Tensor) -> Tensor:
    solution, is_convex = conjugate_gradients(hessian, target, _MAX_CG_STEPS, torch.finfo(target.dtype).eps ** 0.7)
    if not is_convex:
        raise _not_definite()
    return solution


def _not_definite() -> FloatingPointError:
    return FloatingPointError(
        f"The inner Hessian is not positive definite where the search ended. {_REMEDY} If it has, move `init` off the "
        "saddle or maximum."
    )


class _Symmetric(torch.autograd.Function):
    """A constant symmetric operator, which is its own backward pass."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, operator: Operator) -> Tensor:
        ctx.operator = operator
        return operator(vector.detach())

    @staticmethod
    def backward(ctx: Any, vector: Tensor) -> tuple[Tensor, None]:
        return _Symmetric.apply(vector, ctx.operator), None
