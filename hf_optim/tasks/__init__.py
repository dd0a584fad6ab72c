"""The methods' applications to users' files."""

from hf_optim.tasks.exact_head import (
    LabelledTextArguments,
    LabelledTexts,
    describe_exact_head,
    load_labelled_texts,
    load_text_classifier,
    tokenize_labelled_texts,
)
from hf_optim.tasks.multilabel import (
    MultiLabelArguments,
    MultiLabelData,
    NetworkArguments,
    describe_multilabel,
    load_multilabel_data,
    make_multilabel_model,
)
from hf_optim.tasks.pretraining import ArchitectureArguments, make_llama, make_tokenizer

__all__ = [
    "ArchitectureArguments",
    "LabelledTextArguments",
    "LabelledTexts",
    "MultiLabelArguments",
    "MultiLabelData",
    "NetworkArguments",
    "describe_exact_head",
    "describe_multilabel",
    "load_labelled_texts",
    "load_multilabel_data",
    "load_text_classifier",
    "make_llama",
    "make_multilabel_model",
    "make_tokenizer",
    "tokenize_labelled_texts",
]
