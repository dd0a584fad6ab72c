"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an error that gives the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.split('.')[0]}. Install it with `pip install 'hf-optim[{extra}]'`, or with "
            f"`pip install '.[{extra}]'` in a checkout."
        ) from error
