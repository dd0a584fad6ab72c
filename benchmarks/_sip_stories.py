"""A very small Llama that has learnt TinyStories, and the rows on which it is then tuned, kept and judged."""

import random
from pathlib import Path
from typing import Any

import torch
from _data import read_text
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from tqdm.auto import trange
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, get_linear_schedule_with_warmup

from hf_optim.utils.files import atomic_path

LENGTH = 48
_VOCABULARY, _STEPS, _BATCH = 512, 1500, 16


def story_model(data: Path | None, folder: Path) -> str:
    """Pretrained once. Its tokenizer has seen both kinds of text, as a real one has."""
    if folder.exists():
        return str(folder)
    stories, articles = (read_text(data, name, "train") for name in ("tinystories", "wikitext2"))
    pieces = ByteLevelBPETokenizer()
    texts = [stories[:300_000], articles[:300_000]]
    pieces.train_from_iterator(texts, _VOCABULARY, special_tokens=["</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="</s>", pad_token="</s>")
    rows = torch.tensor(tokenizer(stories[:2_000_000]).input_ids).unfold(0, LENGTH, 1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 168, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=_VOCABULARY, bos_token_id=None, eos_token_id=tokenizer.eos_token_id, **sizes)
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, _STEPS // 10, _STEPS)
    for _ in trange(_STEPS, desc="Pretraining", disable=None):
        batch = rows[torch.randint(len(rows), (_BATCH,))]
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with atomic_path(folder) as scratch:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
    return str(folder)


def windows(tokenizer: Any, text: str, count: int, seed: int) -> Tensor:
    """Rows of `LENGTH` tokens that do not overlap, from the end of the text, which pretraining has not read."""
    ids = torch.tensor(tokenizer(text[-4 * LENGTH * count :]).input_ids)
    return torch.tensor(random.Random(seed).sample(ids.unfold(0, LENGTH, LENGTH).tolist(), count))
