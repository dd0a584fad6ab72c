"""Variable projection: the best linear head for given features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_optim._options import NOT_NEGATIVE, POSITIVE, SWITCH
from hf_optim.solvers._inputs import as_tensor, check_size
from hf_optim.solvers.reduction._inner import differentiable, newton

_MAX_GRAM = 16_384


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
        raise ValueError(f"The head has {outputs.shape[1]} outputs, but `targets` has {targets.shape[1]}.")
    return (outputs - targets).square().sum(1).mean() / 2 + penalty


def solve_head(
    features: Any, targets: Any, *, ridge: float = 1e-3, bias: bool = True, init: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """The minimiser of `head_loss`, as the state dict of a `torch.nn.Linear`. It is twice differentiable in `features`.

    The work is done in float64: by Cholesky for regression, and by Newton's method for classes.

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
        raise FloatingPointError(f"`ridge={ridge}` vanishes in rounding beside these features. Raise it.")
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
        minimiser = newton(lambda u: objective(features.detach(), u), start.reshape(-1))
    except FloatingPointError:
        raise FloatingPointError(f"The head has not converged with `ridge={ridge}`. Raise it.") from None
    solution = differentiable(lambda u: objective(features, u), minimiser).view_as(start)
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
    if targets.is_floating_point() if isinstance(targets, Tensor) else np.asarray(targets).dtype.kind == "f":
        shape = (len(features),) if checked.ndim < 2 else (len(features), "outputs")
        return as_tensor("targets", checked, shape).reshape(len(features), -1)
    return as_tensor("targets", checked, (len(features),)).long()
