"""The sizes of a model's weights, read from the model or from an empty copy that its config builds."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
from peft import get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from hf_optim.scoring.architecture import base_model
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.scoring.sharding import loading_whole
from hf_optim.utils.logging import get_logger

logger = get_logger(__name__)

# With the scales: one float32 for 64 weights in 4 bits.
_QUANTISED_BYTES = {4: 0.5625, 8: 1.0}


class Weight(NamedTuple):
    """A linear layer's shape is (outputs, inputs). `block` is None for embeddings, the head and vision towers."""

    shape: tuple[int, ...]
    itemsize: float
    is_trained: bool
    block: int | None
    kind: Literal["linear", "experts", "adapter", "other"]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> float:
        return self.numel * self.itemsize


@dataclass(frozen=True)
class Shape:
    """`itemsize` is that of the weights that are neither quantised nor an adapter's, and so of the hidden states."""

    weights: tuple[Weight, ...]
    config: PreTrainedConfig
    itemsize: float
    has_adapter: bool = False

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        base = base_model(model)
        config, has_adapter = base.config.get_text_config(), hasattr(model, "peft_config")
        stacks = (module for module in base.get_decoder().modules() if isinstance(module, nn.ModuleList))
        blocks = max(stacks, key=lambda stack: len(list(stack.parameters())), default=nn.ModuleList())
        block_of = {id(weight): index for index, block in enumerate(blocks) for weight in block.parameters()}
        # Text never reaches a vision or audio tower, which therefore gets no gradients and no optimizer state.
        parts = [model] if config is base.config else [base.get_decoder(), base.get_output_embeddings()]
        used = {id(weight) for part in parts if part is not None for weight in part.parameters()}
        weights = {
            id(weight): Weight(shape, size, weight.requires_grad and id(weight) in used, block_of.get(id(weight)), kind)
            for weight, shape, size, kind in _parameters(model)
        }
        return cls(tuple(weights.values()), config, base.dtype.itemsize, has_adapter)

    @property
    def size(self) -> float:
        return sum(weight.size for weight in self.weights)

    @property
    def numel(self) -> int:
        """Without an adapter's."""
        return sum(weight.numel for weight in self.weights if weight.kind != "adapter")

    @property
    def trained(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.is_trained]

    @property
    def blocks(self) -> list[list[Weight]]:
        blocks: dict[int, list[Weight]] = {}
        for weight in self.weights:
            if weight.block is not None:
                blocks.setdefault(weight.block, []).append(weight)
        return [blocks[index] for index in sorted(blocks)]

    @property
    def width(self) -> int:
        return getattr(self.config, "hidden_size", 0)

    @property
    def is_quantised(self) -> bool:
        return any(weight.itemsize < 2 for weight in self.weights)

    def in_dtype(self, itemsize: float) -> Self:
        """As it loads in another dtype, which leaves adapters and quantised weights as they are."""
        weights = (w if w.kind == "adapter" or w.itemsize < 2 else w._replace(itemsize=itemsize) for w in self.weights)
        return replace(self, weights=tuple(weights), itemsize=itemsize)

    def quantised(self, bits: int, kinds: tuple[str, ...] = ("linear",)) -> Self:
        """bitsandbytes takes the blocks' linear layers, and leaves stacked experts alone."""
        itemsize = _QUANTISED_BYTES.get(bits, bits / 8)
        weights = (
            w._replace(itemsize=itemsize) if w.kind in kinds and w.block is not None else w for w in self.weights
        )
        return replace(self, weights=tuple(weights))

    def with_lora(self, rank: int) -> Self:
        """Frozen, with an adapter on every linear layer of the blocks."""
        adapters = [
            Weight(shape, 4, True, weight.block, "adapter")
            for weight in self.weights
            if weight.kind == "linear" and weight.block is not None
            for shape in ((rank, weight.shape[1]), (weight.shape[0], rank))
        ]
        frozen = [weight._replace(is_trained=False) for weight in self.weights]
        return replace(self, weights=(*frozen, *adapters), has_adapter=True)


def shape_of(
    checkpoint: Checkpoint, options: Mapping[str, Any], peft_config: Any = None, classifies: bool = False
) -> Shape | None:
    """As `from_pretrained` would load it with these options. None if no empty copy can be built."""
    config = copy.deepcopy(checkpoint.config)
    # As in `from_pretrained`, an option such as `num_hidden_layers` overrides the config.
    config.update({name: value for name, value in options.items() if type(value) is int and hasattr(config, name)})
    auto_class = AutoModelForSequenceClassification if classifies else checkpoint.language_model_class
    build = partial(auto_class.from_config, dtype=torch.float32, trust_remote_code=checkpoint.trusts_code)
    if (shape := _empty_shape(build, config, peft_config)) is None:
        return None
    dtype = options.get("dtype")
    shape = shape.in_dtype(stored_itemsize(config) if dtype in (None, "auto") else _itemsize(dtype))
    if stored := getattr(config, "quantization_config", None):
        return shape.quantised(_bits(stored) or 4, ("linear", "experts"))
    bits = _bits(options.get("quantization_config") or options)
    return shape.quantised(bits) if bits else shape


def loaded_shape(model: nn.Module, peft_config: Any = None) -> Shape | None:
    """Of a model in memory, once it has the adapter."""
    shape, base = Shape.of(model), base_model(model)
    if peft_config is None or shape.has_adapter:
        return shape
    if (adapted := _empty_shape(type(base), base.config, peft_config)) is None:
        return None
    frozen = [weight._replace(is_trained=False) for weight in shape.weights]
    return replace(shape, weights=(*frozen, *adapted.trained), has_adapter=True)


def _empty_shape(build: Callable[[Any], Any], config: PreTrainedConfig, peft_config: Any) -> Shape | None:
    config, peft_config = copy.deepcopy((config, peft_config))  # both are written to
    if hasattr(peft_config, "init_lora_weights"):  # PiSSA and its like would read the weights
        peft_config.init_lora_weights = True
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"), loading_whole():
            model = build(config)
            return Shape.of(model if peft_config is None else get_peft_model(model, peft_config))
    except Exception as error:  # a model's own code may raise anything, and loading it will report a real fault
        logger.info("The memory that %s needs is unknown: %s", config.name_or_path, error)
        return None


def stored_itemsize(config: PreTrainedConfig) -> int:
    """A config that names no dtype is taken for half precision, so that the estimate errs low."""
    return _itemsize(config.dtype or config.get_text_config().dtype or torch.bfloat16)


def _itemsize(dtype: str | torch.dtype) -> int:
    return getattr(getattr(torch, dtype, None) if isinstance(dtype, str) else dtype, "itemsize", 2)


def _bits(quantization: Any) -> int | None:
    options = quantization if isinstance(quantization, Mapping) else quantization.to_dict()
    if options.get("load_in_8bit") or "fp8" in str(options.get("quant_method")):
        return 8
    return 4 if options.get("load_in_4bit") else options.get("bits")


def _parameters(model: nn.Module) -> Iterator[tuple[nn.Parameter, tuple[int, ...], float, Any]]:
    """Each with its whole shape, which quantisation and ZeRO-3 hide, its bytes for each number, and its kind."""
    prefix = getattr(getattr(model, "base_model", None), "prefix", None) if hasattr(model, "peft_config") else None
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            shape, itemsize = tuple(getattr(weight, "ds_shape", weight.shape)), float(weight.element_size())
            if isinstance(prefix, str) and prefix in f"{path}.{name}":
                kind = "adapter"
            elif isinstance(module, nn.Linear | Conv1D) and name == "weight":
                kind, stored = "linear", math.prod(shape) * itemsize
                if isinstance(module, Conv1D):
                    shape = module.nf, module.nx
                else:
                    shape = module.out_features, module.in_features
                itemsize = stored / max(math.prod(shape), 1)
            else:
                kind = "experts" if len(shape) == 3 and "expert" in path else "other"
            yield weight, shape, itemsize, kind
