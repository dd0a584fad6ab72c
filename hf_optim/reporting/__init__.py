"""Evaluation, plots, run records and model cards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_optim.reporting.metrics import AnswerAccuracy, Perplexity, PreferenceAccuracy

__all__ = ["AnswerAccuracy", "Perplexity", "PreferenceAccuracy"]


def __getattr__(name: str) -> Any:
    """Trainers import this package, and need not wait for `evaluate` to load."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.metrics"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
