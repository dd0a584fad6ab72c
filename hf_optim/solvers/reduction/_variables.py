"""Variables are a tensor, or tensors by name. The mathematics sees one flat vector."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_optim.solvers._inputs import as_tensor, check_callable

Variables = Tensor | dict[str, Tensor]
Objective = Callable[[Any, Any], Tensor]
Map = Callable[[Any], Any]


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


def mapped(mapping: Map, x: Variables) -> tuple[Tensor, Layout]:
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
    u, its_layout = mapped(mapping, variables)
    return with_gradient("f", scalar("f", f(variables, its_layout.unflatten(u)))), u, its_layout
