"""LoRA on SST-2's labels, while the loss on the model's earlier answers to other requests must stay under a limit."""

import random
import statistics
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import torch
from _common import MODEL, QUIET, Results, mean_and_error, print_table
from _data import read_rows
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from hf_optim import ConstrainedConfig, ConstrainedTrainer
from hf_optim.solvers.sip import robust_loss

SETTINGS: dict[str, Any] = {"steps": 12, "batch": 4, "retained": 8, "written": 7, "rate": 1e-3, "increase": 0.02}
METHODS = ("Plain fine-tuning", "ConstrainedTrainer", "Replay")
WORDS = (" negative", " positive")
_REGULARIZATION = ConstrainedConfig.regularization
_HELD_OUT = {"reviews": 80, "answers": 16}
_MEASURE_EVERY = 3
_PROMPT_TOKENS = 9
_REQUESTS = ("Summary", "Reply", "Explanation", "Question")


def _reviews(data: Path | None, split: str, tokenizer: Any, count: int, seed: int) -> list[dict[str, Any]]:
    rows = [row for row in read_rows(data, "sst2", split) if len(row["sentence"].split()) <= 12]
    examples = []
    for row in random.Random(seed).sample(rows, count):
        prompt, answer = tokenizer([f"{row['sentence']}\nSentiment:", WORDS[row["label"]]]).input_ids
        answer = [*answer, tokenizer.eos_token_id]
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return examples


@cache
def _own_answers(data: Path | None, count: int, seed: int) -> list[dict[str, Any]]:
    """Short reviews with requests other than their sentiment, and what the model answers before training."""
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    rng = random.Random(seed)
    texts = [f"{row['sentence']}\n{rng.choice(_REQUESTS)}:" for row in read_rows(data, "sst2", "train")]
    prompts = torch.tensor(rng.sample([ids for ids in tokenizer(texts).input_ids if len(ids) == _PROMPT_TOKENS], count))
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), SETTINGS["written"])
    rows = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths).tolist()
    return [{"input_ids": ids, "labels": [-100] * _PROMPT_TOKENS + ids[_PROMPT_TOKENS:]} for ids in rows]


@torch.no_grad()
def _row_losses(model: Any, rows: list[dict[str, Any]]) -> torch.Tensor:
    """From the full logits, so that the judge shares no code with the trainer."""
    ids = torch.tensor([row["input_ids"] for row in rows], device=model.device)
    logits = model(input_ids=ids).logits[:, _PROMPT_TOKENS - 1 : -1]
    return -logits.log_softmax(2).gather(2, ids[:, _PROMPT_TOKENS:, None]).mean((1, 2))


@torch.no_grad()
def _accuracy(model: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> float:
    words = [word for (word,) in tokenizer(list(WORDS)).input_ids]
    hits: list[bool] = []
    ordered = sorted(rows, key=lambda row: len(row["input_ids"]))
    for batch in (ordered[start : start + 20] for start in range(0, len(ordered), 20)):
        inputs = tokenizer.pad({"input_ids": [row["input_ids"][:-2] for row in batch]}, padding_side="left")
        logits = model(**inputs.convert_to_tensors("pt").to(model.device), logits_to_keep=1).logits[:, -1, words]
        hits += [words[best] == row["input_ids"][-2] for best, row in zip(logits.argmax(1), batch, strict=True)]
    return statistics.fmean(hits)


class _Watch(TrainerCallback):
    """The robust loss every few steps, and the time that measuring it took."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self._rows, self.seconds = rows, 0.0
        self.curve: list[tuple[int, float]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if state.global_step % _MEASURE_EVERY == 0:
            start = time.process_time()
            self.losses = _row_losses(model, self._rows)
            self.curve.append((state.global_step, robust_loss(self.losses, _REGULARIZATION).item()))
            self.seconds += time.process_time() - start

    on_train_begin = on_step_end


def _run(data: Path | None, method: str, seed: int) -> dict[str, Any]:
    tokenizer, steps, batch = AutoTokenizer.from_pretrained(MODEL), SETTINGS["steps"], SETTINGS["batch"]
    train = _reviews(data, "train", tokenizer, steps * batch, seed)
    test = _reviews(data, "validation", tokenizer, _HELD_OUT["reviews"], 0)
    answers = _own_answers(data, SETTINGS["retained"] + _HELD_OUT["answers"], seed)
    retained, unseen = answers[: SETTINGS["retained"]], answers[SETTINGS["retained"] :]
    if method == "Replay":  # one retained row in each batch
        batches = ([*train[step * batch : (step + 1) * batch], retained[step % len(retained)]] for step in range(steps))
        train, batch = [row for rows in batches for row in rows], batch + 1
    watch = _Watch(retained)
    with tempfile.TemporaryDirectory() as folder:
        options = {**QUIET, "output_dir": folder, "seed": seed, "learning_rate": SETTINGS["rate"], "max_steps": steps}
        options |= {"per_device_train_batch_size": batch, "train_sampling_strategy": "sequential", "logging_steps": 1}
        options |= {"bf16": False, "activation_checkpointing": False, "pad_to_multiple_of": None}
        lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        shared = {"train_dataset": Dataset.from_list(train), "peft_config": lora, "callbacks": [watch]}
        if method == "ConstrainedTrainer":
            config = ConstrainedConfig(**options, allowed_increase=SETTINGS["increase"])
            trainer: Any = ConstrainedTrainer(MODEL, config, retained_dataset=Dataset.from_list(retained), **shared)
        else:
            trainer = SFTTrainer(MODEL, SFTConfig(**options), **shared)
        trainer.remove_callback(PrinterCallback)
        model = trainer.model
        found: dict[str, Any] = {}
        if method == METHODS[0]:
            found["unseen_before"] = _row_losses(model, unseen).mean().item()
            found["accuracy_before"] = _accuracy(model, tokenizer, test) if seed == 0 else None
        start = time.process_time()
        trainer.train()
        seconds = time.process_time() - start - watch.seconds
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return found | {
        "seconds": seconds,
        "limit": watch.curve[0][1] * (1 + SETTINGS["increase"]),
        "curve": watch.curve,
        "worst": watch.losses.max().item(),
        "unseen": _row_losses(model.eval(), unseen).mean().item(),
        "accuracy": _accuracy(model, tokenizer, test),
        **{name: [entry.get(name) for entry in logs] for name in ("loss", "retained_loss", "corrections")},
    }


def compare(data: Path | None, output: Path, seeds: int) -> dict[str, list[dict[str, Any]]]:
    disable_progress_bars()
    results = Results(output / "sip_language.json", SETTINGS)
    runs: dict[str, list[dict[str, Any]]] = {method: [] for method in METHODS}
    for seed in range(seeds):
        for method in METHODS:
            runs[method].append(results.get(f"{method}, seed {seed}", _run, data, method, seed))
    before = [run["unseen_before"] for run in runs[METHODS[0]]]

    def each(values: list[float]) -> str:
        return ", ".join(f"{value:+.2%}" for value in values)

    print_table(
        (
            "Method",
            "Robust loss over its limit",
            "Worst row over it",
            "Accuracy, %",
            "Loss on unseen answers",
            "CPU seconds",
        ),
        (
            (
                method,
                each([run["curve"][-1][1] / run["limit"] - 1 for run in own]),
                each([run["worst"] / run["limit"] - 1 for run in own]),
                mean_and_error([100 * run["accuracy"] for run in own]),
                mean_and_error([run["unseen"] - start for run, start in zip(own, before, strict=True)], "+.2f"),
                f"{statistics.fmean(run['seconds'] for run in own):.0f}",
            )
            for method, own in runs.items()
        ),
    )
    peaks = [max(run["retained_loss"]) / run["limit"] - 1 for run in runs["ConstrainedTrainer"]]
    print(f"\nConstrainedTrainer's highest excess after any step: {each(peaks)}.")
    print(f"Accuracy before training: {runs[METHODS[0]][0]['accuracy_before']:.0%}.")
    return runs
