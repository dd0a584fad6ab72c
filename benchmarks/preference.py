"""The time and memory of a training step: InfiFPOTrainer beside trl.DPOTrainer.

    python benchmarks/preference.py

Both train with the length-normalised loss, on SmolLM2-135M or on random models of its size.
InfiFPO's only source is the pivot, which makes it the same loss as TRL's;
the step does not depend on the number of sources.

Both get the same batches of 4, drawn evenly from short rows to long. A step includes clipping and AdamW, but not the
scoring before training. Activation checkpointing is off, and so is TRL's default bf16, which a CPU may only emulate.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from _common import MODEL, QUIET, Results, StepTimer, in_fresh_process, load_split, print_table, time_steps, timing_rows
from _data import DATA_HELP
from _language import DEVICE
from _shapes import seconds
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from hf_optim import InfiFPOConfig, InfiFPOTrainer, SourceModel

BATCH = 4
PLAIN = {"activation_checkpointing": False, "precompute_ref_log_probs": True, "precompute_ref_batch_size": 1}
# Name: trainer, settings, and whether a batch holds rows of like length.
CONTENDERS: dict[str, tuple[str, dict[str, Any], bool]] = {
    "InfiFPO": ("ours", PLAIN, False),
    "TRL, precomputed reference": ("trl", PLAIN, False),
    "TRL, precomputed and length-grouped": ("trl", PLAIN, True),
    "InfiFPO, defaults": ("ours", {}, False),
    "TRL, defaults": ("trl", {}, False),
}
WIDTHS = {"vocab_size": 49152, "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
# Random models with SmolLM2's tokenizer and widths, and about as many weights. Most rows are longer than the window.
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "gemma3-like": {"model_type": "gemma3_text", "num_hidden_layers": 30, "intermediate_size": 1536},
    "gpt-oss-like": {
        **{"model_type": "gpt_oss", "num_hidden_layers": 12, "intermediate_size": 576},
        **{"num_local_experts": 8, "num_experts_per_tok": 4},
    },
}


def save_random_model(name: str, folder: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = AutoConfig.for_model(**RANDOM_MODELS[name], **WIDTHS, **ids, sliding_window=128, tie_word_embeddings=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def measure(contender: str, data: str, model: str, options: argparse.Namespace) -> dict[str, Any]:
    kind, settings, grouped = CONTENDERS[contender]
    rows = timing_rows(load_split(options.data, data, "train"), model, BATCH, options.steps, grouped)
    shared = {
        "train_dataset": rows,
        "peft_config": LoraConfig(r=16, target_modules="all-linear") if options.lora else None,
    }
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            **QUIET,
            **settings,
            "output_dir": folder,
            "loss_type": "sigmoid_norm",
            "beta": 2.5,
            "bf16": options.bf16,
            "per_device_train_batch_size": BATCH,
            "train_sampling_strategy": "sequential",
            "num_train_epochs": 1,
            "logging_steps": 1,
        }
        if kind == "trl":
            return timed(DPOTrainer(model, args=DPOConfig(**settings), **shared), options.bf16)
        args = InfiFPOConfig(**settings)
        # Left to itself a source is scored in bf16 where that is fast, and would then differ from TRL's reference.
        source = SourceModel(model, model_init_kwargs={"dtype": "float32"})
        trainer = InfiFPOTrainer(model, args=args, source_models=[source], **shared)
        if options.lora or hasattr(trainer.model.config, "num_local_experts"):  # not six operations for every weight
            return timed(trainer, options.bf16)
        return {**timed(trainer, options.bf16), "flops_per_step": useful_flops(trainer)}


def useful_flops(trainer: InfiFPOTrainer) -> float:
    """Six per weight and token, for the tokens that the layers and the head really get; attention is left out."""
    head = trainer.model.get_output_embeddings().weight.numel()
    layers = trainer.model.get_decoder().num_parameters(exclude_embeddings=True)
    batches = [batch["tokens"] for batch in trainer.get_train_dataloader()][1:]
    return 6 * sum(layers * batch.input_ids.numel() + head * len(batch.targets) for batch in batches) / len(batches)


class PeakMeter(StepTimer):
    """Times large matrix products between the steps, since a shared machine's speed drifts by a third in minutes."""

    def __init__(self, bf16: bool) -> None:
        super().__init__()
        size = 8192 if DEVICE == "cuda" else 2048
        self._matrix = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if bf16 else torch.float32)
        self.peaks: list[float] = []
        self._paused = 0.0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        super().on_step_end()
        self.ends[-1] -= self._paused
        times = [seconds(lambda: self._matrix.T @ self._matrix) for _ in range(5)]
        self.peaks.append(2 * len(self._matrix) ** 3 / min(times))
        self._paused += sum(times)


def timed(trainer: Any, bf16: bool) -> dict[str, Any]:
    meter = PeakMeter(bf16)
    return {**time_steps(trainer, timer=meter), "peak_flops": fmean(meter.peaks)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--sets", nargs="+", default=["pairwise_hh_helpful", "pairwise_ultrafeedback"])
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--model", default=MODEL, help=f"a name, a folder, or one of {list(RANDOM_MODELS)}")
    parser.add_argument("--lora", action="store_true", help="train adapters of rank 16 on all linear layers")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/preference.json"))
    options = parser.parse_args()

    results = Results(options.output, {name: getattr(options, name) for name in ("model", "lora", "steps", "bf16")})
    table = []
    for data in options.sets:
        with tempfile.TemporaryDirectory() as folder:
            model = save_random_model(options.model, folder) if options.model in RANDOM_MODELS else options.model
            runs = {
                name: results.get(f"{data}: {name}", in_fresh_process, measure, name, data, model, options)
                for name in options.contenders
            }
        unit = next(iter(runs.values()))["seconds_per_step"]
        for name, run in runs.items():
            step, peak = run["seconds_per_step"], run["peak_flops"]
            share = f"{run['flops_per_step'] / step / peak:.0%}" if "flops_per_step" in run else ""
            figures = f"{step:.2f}", f"{step / unit:.2f}", f"{run['peak_gib']:.1f}", f"{peak / 1e9:.0f}", share
            table.append([data, name, *figures, f"{run['losses'][-1]:.4f}"])
    header = "Data", "Trainer", "Seconds a step", "Relative", "Peak GiB", "Peak GFLOP/s", "Share of peak", "Last loss"
    print_table(header, table)


if __name__ == "__main__":
    main()
