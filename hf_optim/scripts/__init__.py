"""What the scripts in `recipes/` are built from. A copy of a recipe imports the same names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_optim.scripts.arguments import DataArguments, FusionArguments, RecipeArguments, parse_recipe
    from hf_optim.scripts.console import launch
    from hf_optim.scripts.splits import ClassificationArguments, load_splits

__all__ = [
    "ClassificationArguments",
    "DataArguments",
    "FusionArguments",
    "RecipeArguments",
    "launch",
    "load_splits",
    "parse_recipe",
]

# `hf-optim --help` imports this package, and importing TRL takes seconds, so each name is loaded on first use.
_NAMES = {
    "arguments": ("DataArguments", "FusionArguments", "RecipeArguments", "parse_recipe"),
    "console": ("launch",),
    "splits": ("ClassificationArguments", "load_splits"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
