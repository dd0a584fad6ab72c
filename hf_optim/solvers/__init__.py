"""Optimisation methods on plain tensors and callables. Each is a module, loaded on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_optim.solvers import birkhoff, denoiser_map, hebbian, quantum, reduction, sip, starshaped
    from hf_optim.solvers.common import SolverResult

__all__ = ["SolverResult", "birkhoff", "denoiser_map", "hebbian", "quantum", "reduction", "sip", "starshaped"]


def __getattr__(name: str) -> Any:
    if name == "SolverResult":
        return import_module(f"{__name__}.common").SolverResult
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
