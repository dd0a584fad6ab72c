"""A short fine-tune of a pretrained encoder on SST-2, to find the learning rates that work."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from _data import read_rows
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH, HELD_OUT_ROWS = 48, 8, 320
SETTINGS = {"model": ENCODER, "steps": STEPS, "batch": BATCH, "held out": HELD_OUT_ROWS}


@cache
def _batches(data: Path | None, split: str, count: int) -> list[Any]:
    """Rows of similar length share a batch, which saves the padding."""
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    rows = sorted(read_rows(data, "sst2", split)[:count], key=lambda row: len(tokenizer(row["sentence"]).input_ids))
    return [
        {
            **tokenizer([row["sentence"] for row in part], padding=True, return_tensors="pt"),
            "labels": torch.tensor([int(row["label"]) for row in part]),
        }
        for part in (rows[first : first + BATCH] for first in range(0, len(rows), BATCH))
    ]


def finetune(data: Path | None, build: Callable[[nn.Module], Any], seed: int = 0) -> dict[str, float]:
    """With Trainer's clipping and linear decay, after a warm-up of a tenth of the steps."""
    torch.manual_seed(seed)
    model, batches = AutoModelForSequenceClassification.from_pretrained(ENCODER), _batches(data, "train", STEPS * BATCH)
    optimizer = build(model.train())
    scheduler = get_linear_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
    for index in torch.randperm(STEPS).tolist():
        model(**batches[index]).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    held_out = _batches(data, "validation", HELD_OUT_ROWS)
    with torch.no_grad():
        logits = torch.cat([model.eval()(**batch).logits for batch in held_out])
    labels = torch.cat([batch["labels"] for batch in held_out])
    right = (logits.argmax(1) == labels).float().mean().item()
    return {"loss": nn.functional.cross_entropy(logits, labels).item(), "accuracy": 100 * right}
