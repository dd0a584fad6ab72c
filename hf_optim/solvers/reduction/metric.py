"""Flat variables, derivatives as linear operators, and the pullback metric."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hf_optim.solvers.common import as_tensor, check_callable, check_size
from hf_optim.utils.options import COUNT, POSITIVE, one_of, optional

Variables = Tensor | dict[str, Tensor]
Objective = Callable[[Any, Any], Tensor]
Map = Callable[[Any], Any]
Operator = Callable[[Tensor], Tensor]
METHODS = ("cg", "woodbury", "dense")
MAX_DENSE = 4096
_MAX_ENTRIES = 2**27
_CG_STEPS, _CG_TOLERANCE = 10, 1e-4


@dataclass(frozen=True)
class Layout:
    """The names, shapes and dtypes that turn a flat vector back into variables. A lone tensor has no names."""

    names: tuple[str, ...] | None
    shapes: tuple[torch.Size, ...]
    dtypes: tuple[torch.dtype, ...]

    def unflatten(self, vector: Tensor) -> Variables:
        pieces = zip(vector.split([shape.numel() for shape in self.shapes]), self.shapes, self.dtypes, strict=True)
        parts = [piece.reshape(shape).to(dtype) for piece, shape, dtype in pieces]
        return parts[0] if self.names is None else dict(zip(self.names, parts, strict=True))


def check_problem(f: Objective, mapping: Map) -> None:
    check_callable("f", f, "x and u")
    check_callable("mapping", mapping, "x")


def flatten(name: str, value: Any) -> tuple[Tensor, Layout]:
    """A checked copy, which keeps the graph."""
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"`{name}` holds no tensors. Give a tensor, or a dict of them.")
        names, parts = tuple(value), [as_tensor(f"{name}[{key!r}]", part) for key, part in value.items()]
    else:
        names, parts = None, [as_tensor(name, value)]
    layout = Layout(names, tuple(part.shape for part in parts), tuple(part.dtype for part in parts))
    return torch.cat([part.reshape(-1) for part in parts]), layout


def _mapped(mapping: Map, x: Variables) -> tuple[Tensor, Layout]:
    """Ψ(x), flat."""
    image = mapping(x)
    parts = list(image.values()) if isinstance(image, Mapping) else [image]
    if not all(isinstance(part, Tensor) for part in parts):
        raise ValueError(f"`mapping` must return a tensor or a dict of tensors, but returned {image!r:.80}.")
    if not all(part.isfinite().all() for part in parts):
        raise FloatingPointError("`mapping` returned a value that is not finite. It must be finite wherever x may go.")
    return flatten("mapping(x)", image)


def scalar(name: str, value: Any) -> Tensor:
    """What an objective returned, which may still be infinite."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError(f"`{name}` must return a tensor of one element, but returned {value!r:.80}.")
    return value.reshape(())


def with_gradient(name: str, value: Tensor) -> Tensor:
    if not value.requires_grad:
        raise ValueError(f"`{name}` returned a tensor without a gradient. Compute it from its arguments with torch.")
    return value


def reduced(f: Objective, mapping: Map, layout: Layout, x: Tensor) -> tuple[Tensor, Tensor, Layout]:
    """F(x) = f(x, Ψ(x)), with Ψ(x) and its layout."""
    variables = layout.unflatten(x)
    u, other_layout = _mapped(mapping, variables)
    return with_gradient("f", scalar("f", f(variables, other_layout.unflatten(u)))), u, other_layout


# Derivatives as linear operators, and conjugate gradients.


def derivative(output: Tensor, x: Tensor, weights: Tensor | None = None, *, create_graph: bool = False) -> Tensor:
    """The gradient of ⟨weights, output⟩, which is zero if `output` does not depend on `x`. The graph is kept."""
    if not output.requires_grad:
        return torch.zeros_like(x)
    try:
        return torch.autograd.grad(output, x, weights, True, create_graph, materialize_grads=True)[0]
    except RuntimeError as error:
        if "not implemented" not in str(error):
            raise
        raise ValueError(
            f"A second derivative is missing ({error}). For a Transformers model, set `attn_implementation='eager'`."
        ) from error


class Jacobian:
    """Products with the Jacobian of `output` in `x`, from one forward pass."""

    def __init__(self, output: Tensor, x: Tensor) -> None:
        self.output, self.x = output, x

    def transposed_times(self, vector: Tensor) -> Tensor:
        return derivative(self.output, self.x, vector)

    def times(self, vector: Tensor) -> Tensor:
        """Jᵀw is linear in w, so its derivative is J. Many more operations support this than forward mode."""
        return derivative(*self._transposed, vector)

    def dense(self) -> Tensor:
        """A pass for each row or for each column, whichever are fewer."""
        if len(self.output) <= len(self.x):
            return matrix_of(self.transposed_times, self.output)
        return matrix_of(self.times, self.x).T

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        weights = torch.zeros_like(self.output, requires_grad=True)
        with torch.enable_grad():
            return derivative(self.output, self.x, weights, create_graph=True), weights


def gradient_and_hessian(value: Tensor, x: Tensor) -> tuple[Tensor, Operator]:
    gradient = derivative(value, x, create_graph=True)
    return gradient.detach(), Jacobian(gradient, x).transposed_times


def matrix_of(operator: Operator, like: Tensor) -> Tensor:
    """Row i is the image of the i-th unit vector."""
    return torch.stack([operator(unit) for unit in torch.eye(len(like), dtype=like.dtype, device=like.device)])


def conjugate_gradients(operator: Operator, target: Tensor, max_steps: int, tolerance: float) -> tuple[Tensor, bool]:
    """Solve operator(z) = target to a relative residual. Returns z, and False if it met curvature that is not positive.

    Every iterate has a positive product with `target`, so one that was cut short is still a descent direction.
    """
    solution, scale = torch.zeros_like(target), target.abs().max()
    if scale == 0:
        return solution, True
    residual = direction = target / scale  # whose square cannot underflow
    first = squared = residual @ residual
    for _ in range(max_steps):
        image = operator(direction)
        curvature = direction @ image
        if not curvature > 0:  # NaN too
            return scale * solution, False
        solution = solution + squared / curvature * direction
        residual = residual - squared / curvature * image
        previous, squared = squared, residual @ residual
        if squared <= tolerance**2 * first:
            break
        direction = residual + squared / previous * direction
    return scale * solution, True


# The pullback metric R = I + JᵀJ, where J is the Jacobian of the mapping.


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
    (point, layout), (target, other_layout) = flatten("x", x), flatten("gradient", gradient)
    if (other_layout.names, other_layout.shapes) != (layout.names, layout.shapes):
        raise ValueError("`gradient` must have the shapes of `x`, and the same keys if `x` is a dict.")
    point = point.detach().requires_grad_()
    jacobian = Jacobian(_mapped(mapping, layout.unflatten(point))[0], point)
    return layout.unflatten(solve(jacobian, target.detach().to(point)))
