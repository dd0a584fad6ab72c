"""Users' files and column layouts, read into datasets in TRL's shapes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_optim.data.load import load_feedback

__all__ = ["load_feedback"]


def __getattr__(name: str) -> Any:
    """Whoever only reads a table through this package need not wait for `datasets` to load."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.load"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
