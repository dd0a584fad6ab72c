"""What the recipe `pretrain` needs before its trainer: a tokenizer and a fresh model."""

import math
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from hf_optim.scripts.training import resume_option
from hf_optim.trainers.checkpoints import checkpoints_in, damage_of
from hf_optim.trainers.sft import PretrainingConfig
from hf_optim.utils.options import COUNT, option

_END = "<|endoftext|>"
_TOKENIZER_ROWS = 200_000


@dataclass
class ArchitectureArguments:
    """The Llama to pretrain. The defaults are those of GaLore's 60M model."""

    hidden_size: int = option(512, "The Llama's width.")
    intermediate_size: int | None = option(None, "By default 8/3 of `hidden_size`.")
    num_hidden_layers: int = option(8, "Its depth.")
    num_attention_heads: int = option(8, "Its attention heads.")
    num_key_value_heads: int | None = option(None, "By default as many as `num_attention_heads`.")
    tie_word_embeddings: bool = option(False, "Share the input and output embeddings.")
    tokenizer_name: str | None = option(
        None, "A tokenizer to use. By default a byte-level BPE is learnt from the data."
    )
    vocab_size: int = option(32000, "The most tokens that a learnt tokenizer gets.")
    dtype: str = field(default="float32", metadata={"help": "Of the weights.", "choices": ["float32", "bfloat16"]})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("num_") or name.endswith("_size"):
                COUNT.check(name, 1 if value is None else value)
        heads = self.num_attention_heads
        if self.hidden_size % (2 * heads) or heads % (self.num_key_value_heads or heads):
            raise ValueError(
                "`hidden_size` must be a multiple of twice `num_attention_heads`, and that of `num_key_value_heads`; "
                f"got {self.hidden_size}, {heads} and {self.num_key_value_heads}."
            )
        if self.vocab_size < 257:
            raise ValueError(f"`vocab_size` must be at least 257, for the bytes and an end; got {self.vocab_size}.")
        if self.dtype not in ("float32", "bfloat16"):
            raise ValueError(f"`dtype` must be float32 or bfloat16, got {self.dtype!r}.")


def make_tokenizer(architecture: ArchitectureArguments, rows: Any, args: PretrainingConfig) -> Any:
    """That of `tokenizer_name`, or a byte-level BPE that is learnt from the first 200,000 rows.

    A run that is told to resume takes its checkpoint's, since a new one could number the tokens differently.
    """
    resume, checkpoints = resume_option(args), []
    if resume:
        checkpoints = checkpoints_in(Path(args.output_dir)) if resume is True else [Path(resume)]
    complete = (str(checkpoint) for checkpoint in checkpoints if damage_of(checkpoint) is None)
    if name := next(complete, architecture.tokenizer_name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=args.trust_remote_code)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=architecture.vocab_size,
        special_tokens=[_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((row[args.dataset_text_field] for row in islice(rows, _TOKENIZER_ROWS)), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END)


def make_llama(architecture: ArchitectureArguments, tokenizer: Any, context: int, seed: int) -> LlamaForCausalLM:
    """A Llama with random weights, for rows of up to `context` tokens."""
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=architecture.hidden_size,
        intermediate_size=architecture.intermediate_size or 16 * math.ceil(architecture.hidden_size / 6),
        num_hidden_layers=architecture.num_hidden_layers,
        num_attention_heads=architecture.num_attention_heads,
        num_key_value_heads=architecture.num_key_value_heads,
        tie_word_embeddings=architecture.tie_word_embeddings,
        max_position_embeddings=context,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    set_seed(seed)
    return LlamaForCausalLM(config).to(getattr(torch, architecture.dtype))
