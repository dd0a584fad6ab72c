"""Rewards from a sequence-classification model."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hf_optim.scoring._architecture import base_model, context_length
from hf_optim.scoring._encoding import Text
from hf_optim.scoring._sources import REWARD_MODEL, Source, SourceLike
from hf_optim.synthesis._columns import text_of
from hf_optim.synthesis._work import Progress
from hf_optim.utils.attention import without_cudnn_attention

# Enough to keep a GPU busy. A larger batch would only take more memory.
_MOST_TOKENS = 16384


class RewardModel:
    """Its one output is the reward; with two, the second less the first."""

    def __init__(self, model: SourceLike, trust_remote_code: bool = False) -> None:
        self.source = source = Source.of(model, REWARD_MODEL, trust_remote_code)
        classes = source.config.architectures if source.model is None else [type(base_model(source.model)).__name__]
        if classes and not any("Classification" in name or "Reward" in name for name in classes):
            raise ValueError(
                f"The judge {source.name!r} is a {classes[0]}. Give a model that `AutoModelForSequenceClassification` "
                'loads, "math", or a function.'
            )
        if source.config.num_labels > 2:
            raise ValueError(
                f"The judge {source.name!r} has {source.config.num_labels} outputs, not one reward. Pass a function "
                "that combines them."
            )
        self.max_length = min(context_length(source.config) or 2**30, source.tokenizer.model_max_length)
        # A decoder finds its last token by the config's padding id, and without one takes no batches.
        self.pad_id = getattr(source.config.get_text_config(), "pad_token_id", None)

    def encode(self, prompt: Text, completion: Text) -> dict[str, list[int]]:
        tokenizer = self.source.tokenizer
        options: dict[str, Any] = {"verbose": False}
        if tokenizer.chat_template is not None:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            turns = [*turns, {"role": "assistant", "content": text_of(completion)}]
            turns = [{key: value for key, value in turn.items() if value is not None} for turn in turns]
            texts = [tokenizer.apply_chat_template(turns, tokenize=False, **self.source.template_kwargs)]
            options["add_special_tokens"] = False
        else:
            question = prompt if isinstance(prompt, str) else "".join(f"{text_of([turn])}\n\n" for turn in prompt)
            texts = [question, text_of(completion)] if tokenizer.sep_token else [question + text_of(completion)]
        return dict(tokenizer(*texts, **options))

    def rewards(
        self, inputs: dict[int, dict[str, list[int]]], batch_size: int, device: torch.device
    ) -> Progress[float]:
        lengths = {index: len(row["input_ids"]) for index, row in inputs.items()}
        budget = 0 if self.pad_id is None else min(batch_size * max(lengths.values()), _MOST_TOKENS)
        with self.source.loaded(device) as model:
            for batch in _batches(lengths, budget):
                yield dict(zip(batch, self._run(model, [inputs[index] for index in batch]), strict=True))

    @torch.no_grad()
    @without_cudnn_attention()
    def _run(self, model: nn.Module, rows: list[dict[str, list[int]]]) -> list[float]:
        width, device = len(rows[0]["input_ids"]), base_model(model).device
        fill = {name: self.pad_id if name == "input_ids" else 0 for name in rows[0]}
        batch = {n: torch.tensor([row[n] + [fill[n]] * (width - len(row[n])) for row in rows]).to(device) for n in fill}
        logits = model(**batch, **_cache_off(model)).logits.float()
        rewards = (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()
        if not all(map(math.isfinite, rewards)):
            raise FloatingPointError(f"{self.source.name} gave a reward that is not finite. Load it in bfloat16.")
        return rewards


def _batches(lengths: dict[int, int], budget: int) -> Iterator[list[int]]:
    """Longest first, each of one row or of at most `budget` tokens with its padding."""
    order, start = sorted(lengths, key=lambda index: -lengths[index]), 0
    while start < len(order):
        size = max(1, budget // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size


def _cache_off(model: nn.Module) -> dict[str, bool]:
    """A decoder would keep every layer's keys and values. An encoder may not know the argument."""
    base = base_model(model)
    parameters = inspect.signature(base.forward).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    has_cache = getattr(base.config.get_text_config(), "use_cache", False)
    return {"use_cache": False} if "use_cache" in parameters or (passes_on and has_cache) else {}
