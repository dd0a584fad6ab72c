"""The optimizers by name, for configs and recipes."""

from collections.abc import Mapping
from difflib import get_close_matches
from inspect import signature
from typing import Any

import torch

from hf_optim.optim._alto import ALTO
from hf_optim.optim._base import GradientOptimizer
from hf_optim.optim._exploration import ExplorationAdaptor
from hf_optim.optim._msam import MSAM
from hf_optim.optim._sadl import SADL
from hf_optim.optim._sara import SARA

OPTIMIZERS: dict[str, type[GradientOptimizer]] = {
    kind._name: kind for kind in (SARA, SADL, MSAM, ALTO, ExplorationAdaptor)
}


def optimizer_class(name: str) -> type[GradientOptimizer]:
    if str(name).lower() == "pazo":
        raise ValueError("PaZO needs its own training step. Use `PaZOTrainer`, `PaZOMixin` or the pazo recipe.")
    if str(name).lower() not in OPTIMIZERS:
        raise ValueError(
            f"`optimizer={name!r}` is unknown. Choose from {', '.join(OPTIMIZERS)} or adamw. Transformers' own "
            "optimizers are chosen with `optim`."
        )
    return OPTIMIZERS[name.lower()]


def check_options(name: str, options: Mapping[str, Any]) -> None:
    """Try the options on a stand-in, since the real model may be hours of scoring away."""
    build = optimizer_class(name).factory()
    stand_in = [torch.zeros(2, 2, requires_grad=True)]
    try:
        build(stand_in, **{key: value for key, value in options.items() if key != "target_modules" or name != "sara"})
    except TypeError as error:
        known = list(signature(build).parameters)[1:]
        guesses = [match for key in options.keys() - known for match in get_close_matches(str(key), known, n=1)]
        hint = f"Did you mean `{guesses[0]}`?" if guesses else f"Its options are {', '.join(known)}."
        raise ValueError(f"`optimizer_kwargs` does not suit {name}: {error}. {hint}") from None
