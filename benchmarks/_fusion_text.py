"""Real text for the fusion benchmark: film reviews, with sources tuned on the spot, and science questions."""

import random
from pathlib import Path
from typing import Any

import torch
from _data import read_rows
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup, set_seed

from hf_optim.scoring import Scorer

VERDICTS = [" terrible", " great"]


def read_reviews(data: Path | None, split: str) -> list[dict[str, Any]]:
    """Rows of `prompt`, `completions` and the index of the right one, as `answer`."""
    rows = read_rows(data, "rt_polarity", split)
    return [{"prompt": f"{row['text']} It was", "completions": VERDICTS, "answer": int(row["label"])} for row in rows]


def read_questions(data: Path | None, split: str) -> list[dict[str, Any]]:
    return [
        {
            "prompt": f"Question: {row['question']}\nAnswer:",
            "completions": [f" {choice}" for choice in row["choices"]],
            "answer": row["answer"],
        }
        for row in read_rows(data, "arc_easy", split)
    ]


def as_pairs(rows: list[dict[str, Any]]) -> Dataset:
    """The right answer against a wrong one, drawn at random."""
    rng, pairs = random.Random(0), []
    for row in rows:
        wrong = list(row["completions"])
        right = wrong.pop(row["answer"])
        pairs.append({"prompt": row["prompt"], "chosen": right, "rejected": rng.choice(wrong)})
    return Dataset.from_list(pairs)


def without_labels(rows: list[dict[str, Any]]) -> Dataset:
    return Dataset.from_list(rows).remove_columns("answer")


def load_model(name: str, trained_share: float) -> Any:
    """Only the top `trained_share` of the blocks learn, which makes a step two to three times cheaper."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    blocks[-round(trained_share * len(blocks)) :].requires_grad_(True)
    return model


def tune_source(name: str, rows: list[dict[str, Any]], folder: Path, batch_size: int = 16) -> None:
    """One epoch of supervised fine-tuning on the right answers."""
    set_seed(0)
    model, tokenizer = load_model(name, 1 / 3).eval(), AutoTokenizer.from_pretrained(name)
    scorer, steps = Scorer(model, tokenizer), len(rows) // batch_size
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-4, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for step in range(steps):
        batch = rows[step * batch_size : (step + 1) * batch_size]
        scores = scorer.score([row["prompt"] for row in batch], [[row["completions"][row["answer"]]] for row in batch])
        (-scores.logps.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
