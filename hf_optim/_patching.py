"""Changing another object's attributes for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """On the instance alone, so that a method or a class's default shows again afterwards."""
    earlier = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(earlier)


@contextmanager
def in_eval_mode(model: "nn.Module") -> Iterator[None]:
    """Afterwards each submodule has its own mode again, which `train()` would not give it."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
