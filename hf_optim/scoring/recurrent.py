"""Recurrent and convolutional layers on a packed row.

Their state would run from one sequence into the next, so each sequence goes through them on its own, prompt included.
The rest of the model still computes a shared prefix once, and nothing is padded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_optim.scoring._packing import Batch


def recurrent_modules(decoder: nn.Module) -> list[nn.Module]:
    """The parts of decoder layers that mix tokens through a state. All but lightning attention have a convolution."""

    def holds(module: nn.Module, kind: type) -> bool:
        return any(isinstance(inner, kind) for inner in module.modules())

    layers = (module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer))
    parts = (part for layer in layers for part in layer.children())
    mixing = (part for part in parts if holds(part, nn.Conv1d) or "LightningAttention" in type(part).__name__)
    return [part for part in mixing if not holds(part, GradientCheckpointingLayer)]


def by_sequence(forward: Callable[..., Any], batch: Batch, /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` on each span's whole sequence, and join the spans' own outputs into a row."""
    if "attention_mask" in kwargs:
        kwargs["attention_mask"] = None
    leaves, structure = tree_flatten((args, kwargs))
    split = {
        index: leaf.index_select(1, batch.paths.to(leaf.device)).split(batch.path_lengths, 1)
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, Tensor) and leaf.shape[:2] == batch.input_ids.shape
    }
    spans = []
    for number, length in enumerate(batch.span_lengths):
        own = [split[index][number] if index in split else leaf for index, leaf in enumerate(leaves)]
        own_args, own_kwargs = tree_unflatten(own, structure)
        output = forward(*own_args, **own_kwargs)
        spans.append((output[0] if isinstance(output, tuple) else output)[:, -length:])
    row = torch.cat(spans, 1)
    return (row, *[None] * (len(output) - 1)) if isinstance(output, tuple) else row
