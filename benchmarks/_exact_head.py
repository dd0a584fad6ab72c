"""One fine-tune of an encoder to a given training loss, with its head solved or learned."""

import random
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from _common import QUIET
from _data import read_rows
from datasets import Dataset
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback

from hf_optim.trainers.exact_head import ExactHeadConfig, ExactHeadTrainer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SETTINGS = {"rows": 128, "held_out": 400, "tokens": 12, "batch": 16, "max_steps": 48, "every": 4, "target": 0.05}
CONTENDERS = (
    "Exact head, each epoch",
    "Exact head, each step",
    "Joint AdamW",
    "Joint AdamW, head's rate × 100",
    "Joint AdamW from the exact head",
)


@cache
def _short_rows(data: Path | None) -> tuple[Any, Dataset]:
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    rows = read_rows(data, "sst2", "train")
    encoded = [{**tokenizer(row["sentence"]), "labels": row["label"]} for row in rows]
    return tokenizer, Dataset.from_list([row for row in encoded if len(row["input_ids"]) <= SETTINGS["tokens"]])


@torch.no_grad()
def _measure(model: Any, tokenizer: Any, rows: Dataset) -> tuple[float, float]:
    """Cross-entropy and accuracy."""
    ordered = sorted(rows, key=lambda row: len(row["input_ids"]))
    batches = [tokenizer.pad(ordered[start : start + 32], return_tensors="pt") for start in range(0, len(ordered), 32)]
    labels = torch.cat([batch.pop("labels") for batch in batches])
    logits = torch.cat([model(**batch.to(model.device)).logits.cpu() for batch in batches])
    return functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


class _StopAtTarget(TrainerCallback):
    """Measures the model as it stands, on all training rows, with the clock stopped."""

    def __init__(self, tokenizer: Any, rows: Dataset) -> None:
        self._tokenizer, self._rows, self._start = tokenizer, rows, time.process_time()
        self.curve: list[tuple[int, float, float]] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        """Not at a step's end, which comes before the solve that closes an epoch."""
        if state.global_step % SETTINGS["every"]:
            return
        paused = time.process_time()
        self.curve.append((state.global_step, paused - self._start, _measure(model, self._tokenizer, self._rows)[0]))
        self._start += time.process_time() - paused
        if self.curve[-1][2] <= SETTINGS["target"] or state.global_step >= SETTINGS["max_steps"]:
            raise _Finished


class _Finished(Exception):
    pass


def _trainer(name: str, model: Any, lr: float, seed: int, folder: str, **data: Any) -> Trainer:
    options = {"learning_rate": lr, "lr_scheduler_type": "constant", "seed": seed, "logging_strategy": "no", **QUIET}
    options |= {"per_device_train_batch_size": SETTINGS["batch"], "per_device_eval_batch_size": 32}
    options["max_steps"] = SETTINGS["max_steps"] + 1
    if name.startswith("Exact"):
        return ExactHeadTrainer(
            model, ExactHeadConfig(folder, solve_steps=1 if "step" in name else None, **options), **data
        )
    if "from the exact head" in name:
        ExactHeadTrainer(model, ExactHeadConfig(folder, **options), **data).solve()
    head_rate = lr * (100 if "× 100" in name else 1)
    groups = [{"params": model.base_model.parameters()}, {"params": model.classifier.parameters(), "lr": head_rate}]
    optimizer = torch.optim.AdamW(groups, lr, weight_decay=0.0, fused=True)
    return Trainer(model, TrainingArguments(folder, **options), optimizers=(optimizer, None), **data)


def fine_tune(data: Path | None, name: str, lr: float, seed: int) -> dict[str, Any]:
    """The seed draws the rows too. The curve holds the step, the processor seconds and the training loss."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer, rows = _short_rows(data)
    order = random.Random(seed).sample(range(len(rows)), int(SETTINGS["rows"] + SETTINGS["held_out"]))
    train, held_out = rows.select(order[: int(SETTINGS["rows"])]), rows.select(order[int(SETTINGS["rows"]) :])
    transformers.set_seed(seed)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = AutoModelForSequenceClassification.from_pretrained(ENCODER, **no_dropout)
    watcher = _StopAtTarget(tokenizer, train)
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(name, model, lr, seed, folder, train_dataset=train, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(watcher)
        with suppress(_Finished):
            trainer.train()
    # Seed 0 only chooses the rate.
    return {"curve": watcher.curve, "held_out": _measure(model, tokenizer, held_out) if seed else None}
