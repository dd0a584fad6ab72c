"""The optimizers by name, for configs and recipes. One declares itself by setting `_name`."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cache
from inspect import signature
from typing import Any, NamedTuple

import torch

from hf_optim.optim.base import GradientOptimizer
from hf_optim.optim.state import BaseOptimizer
from hf_optim.utils.imports import declared


class NamedOptimizer(NamedTuple):
    """An `optimizer_cls_and_kwargs` that comes from a config, and so must follow its changes."""

    factory: Callable[..., Any]
    options: dict[str, Any]


@cache
def optimizers() -> dict[str, type[BaseOptimizer]]:
    def name_of(value: Any) -> str | None:
        return vars(value).get("_name") if isinstance(value, type) and issubclass(value, BaseOptimizer) else None

    return declared("hf_optim.optim", name_of)


def gradient_optimizers() -> dict[str, type[GradientOptimizer]]:
    """Those that any trainer can step."""
    return {name: kind for name, kind in optimizers().items() if issubclass(kind, GradientOptimizer)}


def optimizer_class(name: str) -> type[GradientOptimizer]:
    key, known = str(name).lower(), gradient_optimizers()
    if key == "pazo":
        raise ValueError("PaZO needs its own training step. Use `PaZOTrainer`, `PaZOMixin` or the pazo recipe.")
    if key not in known:
        raise ValueError(
            f"`optimizer={name!r}` is unknown. Choose from {', '.join(known)} or adamw. Transformers' own "
            "optimizers are chosen with `optim`."
        )
    return known[key]


def check_options(name: str, options: Mapping[str, Any]) -> None:
    """Try the options on a stand-in, since the real model may be hours of scoring away."""
    build = optimizer_class(name)._builder()
    known = list(signature(build).parameters)[1:]
    untried = {"target_modules"} & set(known)  # only the real model can match them
    try:
        build([torch.zeros(2, 2, requires_grad=True)], **{k: v for k, v in options.items() if k not in untried})
    except TypeError as error:
        guesses = [match for key in options.keys() - known for match in get_close_matches(str(key), known, n=1)]
        hint = f"Did you mean `{guesses[0]}`?" if guesses else f"Its options are {', '.join(known)}."
        raise ValueError(f"`optimizer_kwargs` does not suit {name}: {error}. {hint}") from None
