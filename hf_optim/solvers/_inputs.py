"""Checks of the arrays that solvers are given, and of what their callables return.

Torch takes seconds to import, and the solvers that work in NumPy do without it.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hf_optim._options import NOT_NEGATIVE, POSITIVE, Rule

if TYPE_CHECKING:
    from torch import Tensor

Array = NDArray[np.float64]
# Each axis is a size, or a letter. Axes with the same letter must agree.
Shape = Sequence[int | str]

# Products and squares of such numbers stay within float64.
SCALE = Rule(lambda value: POSITIVE.holds(value) and 1e-30 <= value <= 1e30, "a positive number from 1e-30 to 1e30")
SCALE_OR_ZERO = Rule(
    lambda value: NOT_NEGATIVE.holds(value) and (not value or SCALE.holds(value)),
    "a number of at least 0, and unless it is 0 from 1e-30 to 1e30",
)


def off_torch(value: Any) -> Any:
    """A tensor as a float64 array, and anything else as it is."""
    return value.detach().cpu().double().numpy() if hasattr(value, "detach") else value


def as_array(name: str, value: Any, shape: Shape | None = None) -> Array:
    """A finite float64 array, from an array, a tensor or lists. It may share the memory of `value`."""
    if hasattr(value, "toarray"):
        raise ValueError(f"`{name}` is a sparse matrix. Pass `{name}.toarray()`.")
    try:
        array = np.asarray(off_torch(value), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be an array of numbers: {error}") from None
    _check_shape(name, array.shape, shape)
    if not np.isfinite(array).all():
        raise _not_finite(name, np.argwhere(~np.isfinite(array))[0].tolist())
    return array


def as_tensor(name: str, value: Any, shape: Shape | None = None) -> "Tensor":
    """A finite tensor. A floating-point one keeps its dtype, device and graph; anything else becomes float64."""
    import torch

    if not isinstance(value, torch.Tensor):
        return torch.tensor(np.ascontiguousarray(array := as_array(name, value, shape))).reshape(array.shape)
    _check_shape(name, tuple(value.shape), shape)
    if not value.isfinite().all():
        raise _not_finite(name, (~value.isfinite()).nonzero()[0].tolist())
    return value if value.is_floating_point() else value.double()


def as_number(name: str, value: Any) -> float:
    """What the callable `name` returned, which must be one finite number."""
    try:
        number = float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"`{name}` must return one number, but returned {value!r:.80}.") from None
    if not math.isfinite(number):
        raise FloatingPointError(f"`{name}` returned {number}. It must be finite wherever the solver may go.")
    return number


def check_callable(name: str, value: Any, takes: str) -> None:
    if isinstance(value, type) or not callable(value):
        raise ValueError(f"`{name}` must be a function of {takes}, or a callable instance, got {value!r:.80}.")


def check_scale(name: str, array: Array) -> None:
    if not SCALE_OR_ZERO.holds(largest := float(np.abs(array).max())):
        raise ValueError(f"The largest entry of `{name}` is {largest:.3g}. Rescale it to between 1e-30 and 1e30.")


def check_not_huge(name: str, array: Any) -> None:
    """For points and bounds, which do no harm when they are tiny."""
    if (largest := float(abs(array).max())) > 1e30:
        raise ValueError(f"The largest entry of `{name}` is {largest:.3g}. Rescale it to at most 1e30.")


def check_size(what: str, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"{what} is {size:,}, but the limit is {limit:,}. {remedy}")


def _check_shape(name: str, actual: tuple[int, ...], shape: Shape | None) -> None:
    if 0 in actual:
        raise ValueError(f"`{name}` is empty: its shape is {actual}.")
    if shape is None:
        return
    sizes = {axis: size if isinstance(axis, str) else axis for axis, size in zip(shape, actual, strict=False)}
    if len(shape) != len(actual) or tuple(sizes[axis] for axis in shape) != actual:
        raise ValueError(f"`{name}` must have the shape ({', '.join(map(str, shape))}), got {actual}.")


def _not_finite(name: str, index: list[int]) -> ValueError:
    return ValueError(f"`{name}` is not finite{f' at {index}' if index else ''}. Remove or replace that value.")
