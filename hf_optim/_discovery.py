"""Finding what the modules of a package declare, so that a new loss or optimizer needs no entry in any list."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any


def declared(package: str, name_of: Callable[[Any], str | None]) -> dict[str, Any]:
    """The top-level values of the package's modules to which `name_of` gives a name, by that name and in its order."""
    found: dict[str, Any] = {}
    for module in iter_modules(import_module(package).__path__, f"{package}."):
        for value in vars(import_module(module.name)).values():
            if (name := name_of(value)) is not None and found.setdefault(name, value) is not value:
                raise ValueError(f"The name {name!r} is declared twice, once in {module.name}. Rename one of the two.")
    return dict(sorted(found.items()))
