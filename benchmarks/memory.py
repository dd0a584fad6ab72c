"""The estimate of a run's memory beside its measured peak, on a randomly initialised Llama.

python benchmarks/memory.py

On a GPU the peak is that of the allocator's tensors. On a CPU it is how far the process's resident memory grows, with
glibc told to give freed memory back. The last column includes what the allocator keeps: on a GPU the reserved memory,
and on a CPU the growth of a second process with glibc's defaults.
"""

import argparse
import gc
import os
import random
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from _common import QUIET, in_fresh_process, print_table
from _shapes import word_tokenizer
from datasets import Dataset
from peft import LoraConfig
from transformers import LlamaConfig, LlamaForCausalLM

from hf_optim import DPOConfig, DPOTrainer
from hf_optim.trainers.fit.plan import Plan
from hf_optim.trainers.sft import SupervisedConfig, SupervisedTrainer

ON_GPU = torch.cuda.is_available()
# Layers, width, vocabulary, and the tokens of a prompt and of each answer.
SIZES = {"tiny": (2, 64, 300, 8), "cpu": (12, 512, 16000, 128), "gpu": (12, 1024, 32000, 1024)}
RUNS: dict[str, dict[str, Any]] = {
    "All weights": {},
    "All weights, no activation checkpointing": {"activation_checkpointing": False},
    "LoRA": {"lora": True},
    "LoRA, no activation checkpointing": {"lora": True, "activation_checkpointing": False},
    "All weights, SARA": {"optimizer": "sara", "optimizer_kwargs": {"subspace": "random"}},
    "All weights, supervised": {"supervised": True},
}
# A CPU may lack bfloat16 arithmetic.
RUNS |= {"All weights in bfloat16": {"model_init_kwargs": {"dtype": "bfloat16"}}} if ON_GPU else {}


def save_model(folder: Path, size: str) -> None:
    layers, width, vocabulary, _ = SIZES[size]
    widths = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": 4 * width}
    heads = {"num_attention_heads": max(width // 128, 2), "num_key_value_heads": 2}
    config = LlamaConfig(num_hidden_layers=layers, max_position_embeddings=4096, **widths, **heads)
    with torch.device("cuda" if ON_GPU else "cpu"):
        LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / size)
    word_tokenizer(f"w{number}" for number in range(vocabulary - 2)).save_pretrained(folder / size)


def train(folder: Path, size: str, lora: bool = False, supervised: bool = False, **options: Any) -> None:
    """Two steps of two micro-batches, so that the second finds gradients and the optimizer's state."""
    (*_, vocabulary, length), rng = SIZES[size], random.Random(0)
    columns = ("prompt", "completion") if supervised else ("prompt", "chosen", "rejected")
    texts = {name: [rng.choices(range(vocabulary - 2), k=length) for _ in range(8)] for name in columns}
    rows = Dataset.from_dict({name: ["".join(f" w{n}" for n in text) for text in texts[name]] for name in columns})
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "max_length": None}
    options |= {"output_dir": str(folder / "out"), **QUIET}
    kind: Any
    if supervised:
        kind, args = SupervisedTrainer, SupervisedConfig(**options)
    else:
        kind, args = DPOTrainer, DPOConfig(**options, cache_dir=str(folder / "cache"))
    adapter = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    kind(str(folder / size), args, train_dataset=rows, peft_config=adapter).train()


def peak_growth(work: Callable[[], None]) -> int:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    work()
    done.set()
    return max(seen) - seen[0]


def measure(folder: Path, size: str, options: dict[str, Any]) -> tuple[float, float]:
    """The trainer's own estimate, and the peak."""
    with redirect_stdout(sys.stderr), mock.patch.object(Plan, "check", autospec=True) as check:
        if not ON_GPU:
            train(folder, "tiny", **options)  # so that the libraries' code is in memory beforehand
        peak = peak_growth(lambda: train(folder, size, **options))
    job = check.call_args.args[0].jobs[-1]
    return sum(job.memory(job.tokens.likely).values()), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="gpu" if ON_GPU else "cpu")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), []
        for size in {"tiny", args.size}:
            save_model(folder, size)
        for name in args.runs:
            run = folder, args.size, RUNS[name]
            if ON_GPU:
                estimate, peak = measure(*run)
                held = torch.cuda.max_memory_reserved()
            else:
                held = in_fresh_process(measure, *run)[1]
                with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
                    estimate, peak = in_fresh_process(measure, *run)
            sizes = [f"{size / 2**20:,.0f}" for size in (estimate, peak, held)]
            rows.append([name, *sizes[:2], f"{estimate / peak - 1:+.0%}", sizes[2]])
            print(*rows[-1], file=sys.stderr)
    print_table(["Run", "Estimate, MiB", "Peak, MiB", "Error", "With the allocator's gaps, MiB"], rows)


if __name__ == "__main__":
    main()
