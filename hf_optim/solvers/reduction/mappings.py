"""Reduction mappings: the minimiser of an inner objective, and the best linear head."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_optim.solvers.common import as_tensor, check_callable, check_size
from hf_optim.solvers.reduction.metric import (
    Objective,
    Operator,
    Variables,
    conjugate_gradients,
    derivative,
    flatten,
    gradient_and_hessian,
    matrix_of,
    scalar,
    with_gradient,
)
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, POSITIVE, SWITCH

_MAX_FACTORISED = 64
_MAX_CG_STEPS = 1000
_MAX_HALVINGS = 60
_REMEDY = "The inner objective must be smooth, with a strict minimum: a small ridge term usually gives it one."

Inner = Callable[[Tensor], Tensor]
_MAX_GRAM = 16_384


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

        found = _newton(inner, self._latest, self._max_steps)
        image = _differentiable(inner, found)
        if not image.requires_grad:  # otherwise its derivatives test the Hessian
            _check_minimum(inner, found)
        self._latest = found
        return self._layout.unflatten(image)


@torch.enable_grad()
def _newton(objective: Inner, u: Tensor, max_steps: int = 100) -> Tensor:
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
        is_negligible = gradient @ step <= eps**0.5 * (1 + value.abs()) or step.norm() <= eps**0.5 * u.norm()
        # A loosely solved step may be short only because it has missed the flat directions.
        if is_convex and is_negligible and size <= eps**0.5 and tolerance <= 1e-3:
            return u - step
        tolerance = min(0.1, max(size, 1e-4))
        for _ in range(_MAX_HALVINGS):
            if objective(u - step) <= value - 1e-4 * (gradient @ step) + 8 * eps * value.abs():
                break
            step = step / 2
        u = u - step
    raise FloatingPointError(f"The inner minimisation has not converged in {max_steps} steps. {_REMEDY}")


def _differentiable(objective: Inner, minimiser: Tensor) -> Tensor:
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
    """Raise unless the Hessian is positive definite: Newton's method also stops at a saddle or a maximum."""
    direction = torch.randn(len(u), generator=torch.Generator().manual_seed(0)).to(u)
    u = u.detach().requires_grad_()
    _inverse(gradient_and_hessian(objective(u), u)[1], direction)(direction)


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


# Variable projection: the best linear head for given features.


def head_loss(features: Any, head: Mapping[str, Tensor], targets: Any, *, ridge: float = 1e-3) -> Tensor:
    """What `solve_head` minimises: the mean loss of a row, plus ridge/2 · ‖weight‖².

    Args:
        features: Of shape (rows, width).
        head: A `torch.nn.Linear`'s state dict: "weight", and perhaps "bias".
        targets: Integers of shape (rows,) are classes, with cross-entropy. Floating-point numbers of shape (rows,) or
            (rows, outputs) have half the squared error, summed over the outputs.
        ridge: The penalty on the weight. The bias has none.
    """
    NOT_NEGATIVE.check("ridge", ridge)
    features = features if isinstance(features, Tensor) else as_tensor("features", features)
    if not isinstance(head, Mapping) or "weight" not in head:
        raise ValueError("`head` must be a dict with a 'weight', such as `solve_head`'s or a Linear's `state_dict()`.")
    if features.shape[1:] != head["weight"].shape[1:]:
        width = head["weight"].shape[-1]
        raise ValueError(f"`features` must have the shape (rows, {width}) for this head, got {tuple(features.shape)}.")
    targets, dtype = _checked_targets(targets, features), torch.promote_types(features.dtype, head["weight"].dtype)
    bias = None if head.get("bias") is None else head["bias"].to(dtype)
    outputs = functional.linear(features.to(dtype), head["weight"].to(dtype), bias)
    penalty = ridge / 2 * head["weight"].square().sum()
    if not targets.is_floating_point():
        if targets.min() < 0 or targets.max() >= outputs.shape[1]:
            raise ValueError(
                f"Integer `targets` are classes, and must be from 0 to {outputs.shape[1] - 1} for this head."
            )
        return functional.cross_entropy(outputs, targets) + penalty
    if outputs.shape != targets.shape:
        raise ValueError(
            f"The head has {outputs.shape[1]} outputs, but `targets` has {targets.shape[1]}. Give a column for each "
            "output."
        )
    return (outputs - targets).square().sum(1).mean() / 2 + penalty


def solve_head(
    features: Any, targets: Any, *, ridge: float = 1e-3, bias: bool = True, init: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """The minimiser of `head_loss`, as the state dict of a `torch.nn.Linear`. It is twice differentiable in `features`.

    The work is done in float64: by Cholesky for regression, and by Newton's method for classes.

    A regression takes up to 16,384 rows or features, whichever are fewer.

    Args:
        features: Of shape (rows, width).
        targets: As in `head_loss`. Each class from 0 to the largest must occur.
        ridge: The penalty on the weight. The bias has none.
        bias: Whether the head has one.
        init: An earlier answer, from which Newton's method starts.

    Examples:
        >>> head = solve_head([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0], ridge=1e-12)
        >>> round(head["weight"].item(), 6), round(head["bias"].item(), 6)
        (2.0, 1.0)
    """
    POSITIVE.check("ridge", ridge)
    SWITCH.check("bias", bias)
    features = as_tensor("features", features, ("rows", "width"))
    targets = _checked_targets(targets, features)
    # Centring changes only the bias, and removes what is usually the largest eigenvalue.
    mean = features.double().mean(0) * bias
    centred = features.double() - mean
    if targets.is_floating_point():
        offset = targets.double().mean(0) * bias
        weight = _ridge_regression(centred, targets.double() - offset, ridge)
    else:
        start = _start(init, mean.detach(), _count_classes(targets), bias)
        weight, offset = _logistic_regression(centred, targets, ridge, start, bias)
    head = {"weight": weight, "bias": offset - weight @ mean} if bias else {"weight": weight}
    return {name: value.to(features.dtype) for name, value in head.items()}


def _ridge_regression(features: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """(HᵀH + Nρ·I)⁻¹HᵀY, or the equal Hᵀ(HHᵀ + Nρ·I)⁻¹Y if that matrix is smaller; transposed."""
    rows, width = features.shape
    check_size("The smaller side of `features`", min(rows, width), _MAX_GRAM, "Project them to fewer dimensions.")
    gram = features.T @ features if width <= rows else features @ features.T
    factor, failed = torch.linalg.cholesky_ex(gram + rows * ridge * torch.eye(len(gram), device=gram.device).double())
    if failed:
        raise FloatingPointError(f"`ridge={ridge}` is too small for the scale of these features. Raise it.")
    if width <= rows:
        return torch.cholesky_solve(features.T @ targets, factor).T
    return torch.cholesky_solve(targets, factor).T @ features


def _logistic_regression(
    features: Tensor, classes: Tensor, ridge: float, start: Tensor, bias: bool
) -> tuple[Tensor, Tensor]:
    """The last column of `start` is the bias."""

    def objective(features: Tensor, u: Tensor) -> Tensor:
        weight, offset = u.view_as(start)[:, :-1], u.view_as(start)[:, -1]
        # Softmax ignores a common shift of the biases. Pinning it makes the minimum strict.
        pinned = offset.mean().square() if bias else offset.square().sum()
        loss = functional.cross_entropy(functional.linear(features, weight, offset * bias), classes)
        return loss + ridge / 2 * weight.square().sum() + pinned

    try:
        minimiser = _newton(lambda u: objective(features.detach(), u), start.reshape(-1))
    except FloatingPointError:
        raise FloatingPointError(f"The head has not converged with `ridge={ridge}`. Raise it.") from None
    solution = _differentiable(lambda u: objective(features, u), minimiser).view_as(start)
    return solution[:, :-1], solution[:, -1]


def _start(init: Mapping[str, Tensor] | None, mean: Tensor, classes: int, bias: bool) -> Tensor:
    start = mean.new_zeros(classes, len(mean) + 1)
    if init is not None:
        start[:, :-1] = as_tensor("init['weight']", init["weight"], (classes, len(mean))).detach()
        if bias and "bias" in init:
            start[:, -1] = as_tensor("init['bias']", init["bias"], (classes,)).detach() + start[:, :-1] @ mean
    return start


def _count_classes(targets: Tensor) -> int:
    present = targets.unique().tolist()
    if len(present) < 2 or present != list(range(len(present))):
        raise ValueError(
            f"Integer `targets` are classes, and must hold each of 0, 1, ... and no gap, but hold {present!r:.80}. "
            "Renumber them, or give floating-point targets for a regression."
        )
    return len(present)


def _checked_targets(targets: Any, features: Tensor) -> Tensor:
    """Classes of shape (rows,), or numbers of shape (rows, outputs)."""
    checked = as_tensor("targets", targets).to(features.device)
    is_float = targets.is_floating_point() if isinstance(targets, Tensor) else np.asarray(targets).dtype.kind == "f"
    if is_float:
        shape = (len(features),) if checked.ndim < 2 else (len(features), "outputs")
        return as_tensor("targets", checked, shape).reshape(len(features), -1)
    return as_tensor("targets", checked, (len(features),)).long()
