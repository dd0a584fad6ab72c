"""What the scripts in `recipes/` are built from. A copy of a recipe imports the same names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_optim.scripts.arguments import DataArguments, FusionArguments, RecipeArguments, column_mapping, parse_recipe
    from hf_optim.scripts.console import launch
    from hf_optim.scripts.retained import RetainedArguments, describe_limit, retained_splits
    from hf_optim.scripts.splits import (
        ClassificationArguments,
        load_splits,
        load_unlabeled,
        prompted_splits,
        template_for,
        text_splits,
    )
    from hf_optim.scripts.training import (
        checkpoint_to_resume,
        is_done,
        prepare_trainer,
        print_summary,
        push_saved_model,
        reserve_output_dir,
    )

__all__ = [
    "ClassificationArguments",
    "DataArguments",
    "FusionArguments",
    "RecipeArguments",
    "RetainedArguments",
    "checkpoint_to_resume",
    "column_mapping",
    "describe_limit",
    "is_done",
    "launch",
    "load_splits",
    "load_unlabeled",
    "parse_recipe",
    "prepare_trainer",
    "print_summary",
    "prompted_splits",
    "push_saved_model",
    "reserve_output_dir",
    "retained_splits",
    "template_for",
    "text_splits",
]


def __getattr__(name: str) -> Any:
    """`hf-optim --help` imports this package, and importing TRL takes seconds, so each name is loaded on first use."""
    if name in __all__:
        for module in ("console", "arguments", "splits", "training", "retained"):  # the lightest first
            names = vars(import_module(f"{__name__}.{module}"))
            if name in names:
                return names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
