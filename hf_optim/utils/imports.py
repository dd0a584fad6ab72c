"""Optional dependencies, and finding what a package's modules declare."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an error that gives the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.split('.')[0]}. Install it with `pip install 'hf-optim[{extra}]'`, or with "
            f"`pip install '.[{extra}]'` in a checkout."
        ) from error


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """The function compiled by Numba with these `options`, if that is installed."""
    try:
        from numba import njit
    except ImportError:  # on a platform without a wheel, the same code runs, slowly
        return function
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # there is no folder to cache it in
        return njit(**options)(function)


def declared(package: str, name_of: Callable[[Any], str | None]) -> dict[str, Any]:
    """The top-level values of the package's modules to which `name_of` gives a name, sorted by that name.

    So a new loss or optimizer needs no entry in any list.
    """
    found: dict[str, Any] = {}
    for module in iter_modules(import_module(package).__path__, f"{package}."):
        for value in vars(import_module(module.name)).values():
            if (name := name_of(value)) is not None and found.setdefault(name, value) is not value:
                raise ValueError(f"The name {name!r} is declared twice, once in {module.name}. Rename one of the two.")
    return dict(sorted(found.items()))
