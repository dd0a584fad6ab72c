"""The pullback metric R = I + JᵀJ, where J is the Jacobian of the mapping."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_optim._options import COUNT, POSITIVE, one_of, optional
from hf_optim.solvers._inputs import check_callable, check_size
from hf_optim.solvers.reduction._linear import Jacobian, conjugate_gradients
from hf_optim.solvers.reduction._variables import Map, Variables, flatten, mapped

METHODS = ("cg", "woodbury", "dense")
MAX_DENSE = 4096
_MAX_ENTRIES = 2**27
_CG_STEPS, _CG_TOLERANCE = 10, 1e-4


def metric_times(jacobian: Jacobian, vector: Tensor) -> Tensor:
    return _finite(vector + jacobian.transposed_times(jacobian.times(vector)))


def _finite(derivatives: Tensor) -> Tensor:
    if not derivatives.isfinite().all():
        raise FloatingPointError("The Jacobian of `mapping` is not finite at x. It must be smooth wherever x may go.")
    return derivatives


class Preconditioner:
    """A way to apply R⁻¹, which "gradient" leaves out. The eigenvalues of R are at least 1, so none needs damping."""

    def __init__(self, method: str, max_cg_steps: int | None, cg_tolerance: float | None) -> None:
        optional(COUNT).check("max_cg_steps", max_cg_steps)
        optional(POSITIVE).check("cg_tolerance", cg_tolerance)
        if method != "cg" and (max_cg_steps or cg_tolerance):
            name = "max_cg_steps" if max_cg_steps else "cg_tolerance"
            raise ValueError(f"`{name}` has no effect with `method={method!r}`. Remove it, or use 'cg'.")
        self.method, self._cg_limits = method, (max_cg_steps or _CG_STEPS, cg_tolerance or _CG_TOLERANCE)

    def __call__(self, jacobian: Jacobian, gradient: Tensor) -> Tensor:
        if self.method == "gradient":
            return gradient
        if self.method == "cg":
            return conjugate_gradients(lambda vector: metric_times(jacobian, vector), gradient, *self._cg_limits)[0]
        kept, eliminated, remedy = len(jacobian.x), len(jacobian.output), "Use 'cg', which forms no matrix."
        size = kept if self.method == "dense" else eliminated
        check_size(f"The side of the matrix that {self.method!r} factorises", size, MAX_DENSE, remedy)
        check_size("The number of entries in the Jacobian", kept * eliminated, _MAX_ENTRIES, remedy)
        # Woodbury's difference cancels where the mapping is steep.
        matrix, target = _finite(jacobian.dense()).double(), gradient.double()
        identity = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
        if self.method == "dense":
            return torch.linalg.solve(identity + matrix.T @ matrix, target).to(gradient)
        return (target - matrix.T @ torch.linalg.solve(identity + matrix @ matrix.T, matrix @ target)).to(gradient)


@torch.enable_grad()
def precondition(
    mapping: Map,
    x: Any,
    gradient: Any,
    *,
    method: str = "cg",
    max_cg_steps: int | None = None,
    cg_tolerance: float | None = None,
) -> Variables:
    """R⁻¹ · gradient, with R = I + JᵀJ and J the Jacobian of `mapping` at `x`: the direction for a loop of your own.

    Args:
        mapping: Ψ, as in `minimize`.
        x: A tensor, or a dict of them.
        gradient: The reduced objective's, laid out like `x`.
        method: "cg" forms no matrix: each of its steps takes one product with J and one with Jᵀ. "woodbury" factorises
            I + JJᵀ, for a small Ψ(x), and "dense" factorises R, for a small x. Those matrices may have 4,096 rows.
        max_cg_steps: The most steps of "cg"; by default 10.
        cg_tolerance: The relative residual at which they stop; by default 1e-4.

    Returns:
        The direction, laid out like `x`.
    """
    one_of(*METHODS).check("method", method)
    check_callable("mapping", mapping, "x")
    solve = Preconditioner(method, max_cg_steps, cg_tolerance)
    if isinstance(x, Mapping) and isinstance(gradient, Mapping) and x.keys() == gradient.keys():
        gradient = {name: gradient[name] for name in x}
    (point, layout), (target, its_layout) = flatten("x", x), flatten("gradient", gradient)
    if (its_layout.names, its_layout.shapes) != (layout.names, layout.shapes):
        raise ValueError("`gradient` must have the shapes of `x`, and its names.")
    point = point.detach().requires_grad_()
    jacobian = Jacobian(mapped(mapping, layout.unflatten(point))[0], point)
    return layout.unflatten(solve(jacobian, target.detach().to(point)))
