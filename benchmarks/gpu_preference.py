"""Our DPOTrainer beside TRL's on one GPU, with random weights in the shapes of real models.

`--tiny` rehearses the script on any device. A run that is stopped, or out of time, goes on when it is started again.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import trl
from _common import QUIET, Results, print_table, time_steps
from _language import DEVICE
from _shapes import word_tokenizer
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback

import hf_optim

ROWS_A_STEP, WARM_UPS, STEPS = 16, 1, 3
WORDS = [f"w{number}" for number in range(250)]
SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"


class Shape(NamedTuple):
    model_type: str
    sizes: tuple[int, ...]
    others: dict[str, Any]
    batch_sizes: tuple[int, ...]
    has_lora: bool = False


TIED = {"num_key_value_heads": 2, "tie_word_embeddings": True}
SHAPES = {
    "Qwen2.5-0.5B": Shape("qwen2", (151936, 896, 4864, 24, 14), TIED, (1, 8)),
    "Qwen2.5-1.5B": Shape("qwen2", (151936, 1536, 8960, 28, 12), TIED, (1, 8)),
    "Gemma-3-1B, LoRA": Shape(
        "gemma3_text", (262144, 1152, 6912, 26, 4), {"num_key_value_heads": 1, "sliding_window": 512}, (8,), True
    ),
    "Llama-3.1-8B, LoRA": Shape("llama", (128256, 4096, 14336, 32, 32), {"num_key_value_heads": 8}, (4,), True),
}
TINY = {"Tiny, LoRA": Shape("qwen2", (256, 32, 48, 1, 4), TIED, (1, 8), True)}


class TRLWithScores(trl.DPOTrainer):
    """Takes the reference's scores from the data. Computing them is no part of a step."""

    def _precompute_ref_logps(self, dataset: Dataset, *args: Any, **kwargs: Any) -> Dataset:
        return dataset


def pairs() -> Dataset:
    """Log-normal lengths, with a median of 150 tokens for prompts and for answers, and at most 1,024 together."""
    rng = random.Random(0)

    def text() -> str:
        return "".join(f" {word}" for word in rng.choices(WORDS, k=min(round(rng.lognormvariate(5, 0.8)) + 1, 511)))

    rows = []
    for _ in range(ROWS_A_STEP * (WARM_UPS + STEPS)):
        row: dict[str, Any] = {name: text() for name in ("prompt", "chosen", "rejected")}
        for side in ("chosen", "rejected"):  # about what a random model gives
            row[f"ref_{side}_logps"] = -12.0 * (row[side].count(" ") + 1)
        rows.append(row)
    return Dataset.from_list(rows)


def build_trainer(shape: Shape, batch_size: int, is_ours: bool, folder: str, **settings: Any) -> Any:
    """At the trainers' defaults: float32 weights under bf16 autocast, or LoRA on bf16, and activation checkpointing."""
    sizes = dict(zip(SIZES, shape.sizes, strict=True))
    config = AutoConfig.for_model(shape.model_type, **sizes, **shape.others, max_position_embeddings=4096)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if shape.has_lora else torch.float32)
    settings |= {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": ROWS_A_STEP // batch_size}
    settings |= {"loss_type": "sigmoid_norm", "beta": 2.5, "precompute_ref_log_probs": True, "bf16": True}
    settings |= {**QUIET, "num_train_epochs": 1, "learning_rate": 1e-6, "train_sampling_strategy": "sequential"}
    args = (
        hf_optim.DPOConfig(f"{folder}/out", cache_dir=folder, **settings)
        if is_ours
        else trl.DPOConfig(folder, **settings)
    )
    trainer = (hf_optim.DPOTrainer if is_ours else TRLWithScores)(
        model,
        args=args,
        train_dataset=pairs(),
        processing_class=word_tokenizer(WORDS),
        peft_config=LoraConfig(r=16, target_modules="all-linear") if shape.has_lora else None,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def measure(shape: Shape, batch_size: int, is_ours: bool, has_liger: bool, folder: str) -> dict[str, Any] | None:
    """None if the contender runs out of memory."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        return time_steps(build_trainer(shape, batch_size, is_ours, folder, use_liger_kernel=has_liger), WARM_UPS)
    except torch.OutOfMemoryError:
        return None


def figures(key: str, peer_key: str, runs: dict[str, Any]) -> list[str]:
    if (run := runs.get(key)) is None:
        return ["out of memory" if key in runs else "out of time", "", ""]
    peer = runs.get(peer_key)
    ratio = f"{peer['seconds_per_step'] / run['seconds_per_step']:.2f}" if peer else ""
    return [f"{run['seconds_per_step']:.3f}", ratio, f"{run['peak_gib']:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--seconds", type=float, default=270, help="after this long, no contender is started")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.tiny:
        sys.exit("error: there is no CUDA device. `--tiny` rehearses the script without one.")
    shapes, deadline = TINY if options.tiny else SHAPES, time.monotonic() + options.seconds
    results = Results(options.output / f"gpu_preference{'_tiny' * options.tiny}.json", shapes)
    rounds = [{"TRL": (False, False), "Ours": (True, False)}]  # whether it is ours, and has Liger
    if DEVICE == "cuda" and find_spec("liger_kernel"):  # last, since it patches Transformers for good
        rounds.append({"TRL with Liger": (False, True), "Ours with Liger": (True, True)})
    else:
        print("Left out: Liger, which needs a GPU and liger_kernel.")
    cases = {
        f"{model}, batch {size} × {ROWS_A_STEP // size}": (shape, size)
        for model, shape in shapes.items()
        for size in shape.batch_sizes
    }
    with tempfile.TemporaryDirectory() as folder:
        for contenders in rounds:
            for case, name in product(cases, contenders):
                if time.monotonic() < deadline:
                    results.get(f"{case}: {name}", measure, *cases[case], *contenders[name], folder)
    print_table(
        ["Model", "Trainer", "Seconds a step", "Times as fast as TRL", "Peak GiB"],
        (
            [case, name, *figures(f"{case}: {name}", f"{case}: TRL", results.runs)]
            for case, name in product(cases, chain(*rounds))
        ),
    )


if __name__ == "__main__":
    main()
