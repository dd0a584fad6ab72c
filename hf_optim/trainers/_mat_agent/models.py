"""Loading a classifier by name, and adding an adapter to it."""

import copy
from typing import Any

import transformers
from peft import PeftConfig, get_peft_model
from torch import nn

from hf_optim.scoring._checkpoints import Checkpoint
from hf_optim.trainers._arguments import loading_options
from hf_optim.trainers._mat_agent.config import MATAgentConfig

_HEADS = ("classifier", "score")


def load_classifier(name: str, args: MATAgentConfig, num_labels: int, quantization_config: Any = None) -> nn.Module:
    """Of images or else of text, in float32 unless told otherwise. A head of another size is made anew."""
    options = loading_options(args)
    config = Checkpoint(name, options, causal=False).config
    is_vision = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    auto = (
        transformers.AutoModelForImageClassification if is_vision else transformers.AutoModelForSequenceClassification
    )
    head = {"num_labels": num_labels, "problem_type": "multi_label_classification", "ignore_mismatched_sizes": True}
    if quantization_config is not None:
        options["quantization_config"] = quantization_config
    transformers.set_seed(args.seed)
    return auto.from_pretrained(name, **{"dtype": "float32", **head, **options})


def with_adapter(model: nn.Module, peft_config: PeftConfig, seed: int) -> nn.Module:
    """The head is trained too: it is usually new."""
    config = copy.deepcopy(peft_config)
    heads = [name for name, _ in model.named_children() if name in _HEADS]
    if heads and hasattr(config, "modules_to_save"):
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *heads]))
    transformers.set_seed(seed)
    return get_peft_model(model, config)
