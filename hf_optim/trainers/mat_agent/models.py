"""The classifiers: a Transformers model by name, an adapter on it, and a network for tables."""

import copy
from typing import Any

import torch
import transformers
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.trainers.arguments import loading_options
from hf_optim.trainers.mat_agent.config import MATAgentConfig

_HEADS = ("classifier", "score")


def load_classifier(name: str, args: MATAgentConfig, num_labels: int, quantization_config: Any = None) -> nn.Module:
    """An image or else a text classifier, in float32 by default. A head of another size is reinitialised."""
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


class FeatureNetworkConfig(PreTrainedConfig):
    model_type = "hf_optim_feature_network"

    def __init__(
        self,
        feature_columns: list[str] | None = None,
        num_features: int = 1,
        hidden_size: int = 256,
        dropout: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self.feature_columns, self.num_features = feature_columns, num_features
        self.hidden_size, self.dropout = hidden_size, dropout
        super().__init__(**kwargs)


class FeatureNetwork(PreTrainedModel):
    """One hidden layer on standardised features: small enough for its card to spell out in plain torch."""

    config_class = FeatureNetworkConfig
    main_input_name = "features"

    def __init__(self, config: FeatureNetworkConfig) -> None:
        super().__init__(config)
        self.register_buffer("mean", torch.zeros(config.num_features))
        self.register_buffer("scale", torch.ones(config.num_features))
        self.hidden = nn.Linear(config.num_features, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Keep torch's default initialisation."""

    def standardise_like(self, features: Tensor) -> None:
        spread = features.std(0, correction=0)
        self.mean.copy_(features.mean(0))
        self.scale.copy_(spread.where(spread > 0, 1.0))

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.hidden((features - self.mean) / self.scale).relu()))
