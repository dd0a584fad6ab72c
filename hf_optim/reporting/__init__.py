"""Evaluation, plots, run records and model cards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_optim.reporting.metrics import AnswerAccuracy, Perplexity, PreferenceAccuracy
    from hf_optim.reporting.results import Estimate, Result

__all__ = ["AnswerAccuracy", "Estimate", "Perplexity", "PreferenceAccuracy", "Result"]

# Trainers import this package, and need not wait for `evaluate` to load.
_NAMES = {"metrics": ("AnswerAccuracy", "Perplexity", "PreferenceAccuracy"), "results": ("Estimate", "Result")}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
