"""The work of the commands that have one stage, and the data and models of three recipes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_optim.tasks.evaluation import ModelEvaluation, evaluate_model
    from hf_optim.tasks.exact_head import (
        LabelledTextArguments,
        LabelledTexts,
        describe_exact_head,
        load_labelled_texts,
        load_text_classifier,
        tokenize_labelled_texts,
    )
    from hf_optim.tasks.example_order import ExampleOrder, OrderArguments, order_examples
    from hf_optim.tasks.image_restoration import RestoreArguments, RestoredImage, restore_image
    from hf_optim.tasks.inspection import FeedbackSummary, inspect_feedback
    from hf_optim.tasks.model_ranking import ModelRanking, rank_models
    from hf_optim.tasks.multilabel import (
        MultiLabelArguments,
        MultiLabelData,
        NetworkArguments,
        describe_multilabel,
        load_multilabel_data,
        make_multilabel_model,
    )
    from hf_optim.tasks.pretraining import ArchitectureArguments, make_llama, make_tokenizer
    from hf_optim.tasks.training_curves import RunsPlot, plot_runs

__all__ = [
    "ArchitectureArguments",
    "ExampleOrder",
    "FeedbackSummary",
    "LabelledTextArguments",
    "LabelledTexts",
    "ModelEvaluation",
    "ModelRanking",
    "MultiLabelArguments",
    "MultiLabelData",
    "NetworkArguments",
    "OrderArguments",
    "RestoreArguments",
    "RestoredImage",
    "RunsPlot",
    "describe_exact_head",
    "describe_multilabel",
    "evaluate_model",
    "inspect_feedback",
    "load_labelled_texts",
    "load_multilabel_data",
    "load_text_classifier",
    "make_llama",
    "make_multilabel_model",
    "make_tokenizer",
    "order_examples",
    "plot_runs",
    "rank_models",
    "restore_image",
    "tokenize_labelled_texts",
]

# Each task needs other libraries, so each name is loaded on first use.
_NAMES = {
    "evaluation": ("ModelEvaluation", "evaluate_model"),
    "exact_head": (
        *("LabelledTextArguments", "LabelledTexts", "describe_exact_head"),
        *("load_labelled_texts", "load_text_classifier", "tokenize_labelled_texts"),
    ),
    "example_order": ("ExampleOrder", "OrderArguments", "order_examples"),
    "image_restoration": ("RestoreArguments", "RestoredImage", "restore_image"),
    "inspection": ("FeedbackSummary", "inspect_feedback"),
    "model_ranking": ("ModelRanking", "rank_models"),
    "multilabel": (
        *("MultiLabelArguments", "MultiLabelData", "NetworkArguments"),
        *("describe_multilabel", "load_multilabel_data", "make_multilabel_model"),
    ),
    "pretraining": ("ArchitectureArguments", "make_llama", "make_tokenizer"),
    "training_curves": ("RunsPlot", "plot_runs"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
