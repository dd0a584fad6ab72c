"""A Transformers chat model as a function from turns to its answer."""

import os
import re
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from hf_optim.utils.patching import in_eval_mode

_NEW_TOKENS = 80


class Chat:
    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase | None) -> None:
        is_name = isinstance(model, str | os.PathLike)
        if not (is_name or isinstance(model, PreTrainedModel) or hasattr(model, "generate")):
            raise TypeError(f"`model` must be a chat model, its name or folder, or None; got {model!r:.80}.")
        name = os.fspath(model) if is_name else model.name_or_path
        if tokenizer is None and not name:
            raise ValueError(
                "This model was not loaded from a name or a folder. Pass its tokenizer as `processing_class`."
            )
        self.tokenizer: Any = tokenizer or AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if self.tokenizer.chat_template is None:
            raise ValueError(f"The tokenizer of {name or 'the model'} has no chat template. Use a chat model.")
        self.model: Any = _load(name) if is_name else model

    def __call__(self, *said: str) -> str:
        """The user and the assistant have `said` these in turn. Greedy; a sentence cut short is left out."""
        model, tokenizer = self.model, self.tokenizer
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(said)]
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, enable_thinking=False, return_dict=True, return_tensors="pt"
        ).to(model.device)
        length = inputs["input_ids"].shape[1]
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if context is not None and length + _NEW_TOKENS > context:
            raise ValueError(
                f"The facts and an answer take {length + _NEW_TOKENS} tokens, and the model reads {context}. Use a "
                "model with a longer context, or a shallower `tree`."
            )
        with in_eval_mode(model):
            output = model.generate(
                input_ids=inputs["input_ids"],
                attention_mask=inputs["attention_mask"],
                max_new_tokens=_NEW_TOKENS,
                do_sample=False,
                pad_token_id=tokenizer.eos_token_id,
            )
        text = tokenizer.decode(output[0, length:], skip_special_tokens=True)
        if output.shape[1] - length < _NEW_TOKENS:
            return text
        finished = re.match(r'.*[.!?](?=[\s"]|(?<![0-9].)$)', text, re.DOTALL)
        return finished[0] if finished else ""


def _load(name: str) -> PreTrainedModel:
    # Most CPUs are slow in half precision.
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_safetensors=True, trust_remote_code=False)
    return model.to(device)
