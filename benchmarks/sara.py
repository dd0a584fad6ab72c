"""SARA beside its peers.

quality   perplexity of a small Llama, beside AdamW, Muon, GaLore, Fira and APOLLO, with a refresh every 50 steps
finetune  how far a short fine-tune of SmolLM2-135M lowers its loss, beside AdamW
speed     refreshes, ordinary steps and state bytes beside galore-torch, at a real model's shapes
memory    peak memory of Trainer in bf16, beside AdamW and Transformers' GaLore
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from _common import MODEL, QUIET, Results, in_fresh_process, mean_and_error, print_table, time_steps
from _data import read_text
from _language import LENGTH, Size, load_corpus, loss_of, mean_loss, pretrain, small_llama
from _shapes import LARGE_MODEL, median_seconds, seconds, with_random_gradients
from _sweep import Run, bracket, over_seeds, perplexity, run_part
from torch import Tensor
from torch.optim import AdamW, Muon, Optimizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_optim import SARA

SIZE = Size(layers=2, width=64, batch=8, steps=300)
RANK, INTERVAL = 16, 50
PROJECTION = {"rank": RANK, "update_proj_gap": INTERVAL, "proj_type": "std"}
FINETUNE_STEPS, FINETUNE_BATCH, FINETUNE_HELD_OUT = 16, 2, 8

Builder = Callable[[list[Tensor], float, int], Optimizer]


def adamw(weights: list[Tensor], lr: float, seed: int) -> Optimizer:
    return AdamW(weights, lr, weight_decay=0, fused=True)


def muon(weights: list[Tensor], lr: float, seed: int) -> Optimizer:
    return Muon(weights, lr, weight_decay=0, adjust_lr_fn="match_rms_adamw")


def galore(weights: list[Tensor], lr: float, seed: int) -> Optimizer:
    from galore_torch import GaLoreAdamW

    return GaLoreAdamW([{"params": weights, "scale": 0.25, **PROJECTION}], lr, no_deprecation_warning=True)


def apollo(weights: list[Tensor], lr: float, seed: int) -> Optimizer:
    from apollo_torch import APOLLOAdamW

    return APOLLOAdamW([{"params": weights, "scale": 1.0, "proj": "random", "scale_type": "channel", **PROJECTION}], lr)


def sara(weights: list[Tensor], lr: float, seed: int, **options: Any) -> Optimizer:
    return SARA(weights, lr, **{"rank": RANK, "update_interval": INTERVAL, "seed": seed, **options})


# Each steps the matrices, and has the rate at which its search starts.
CONTENDERS: dict[str, tuple[Builder, float]] = {
    "AdamW": (adamw, 2.5e-3),
    "Muon": (muon, 1e-2),
    "SARA": (sara, 2.5e-3),
    "GaLore": (galore, 2e-2),
    "Fira": (partial(sara, inner="adam", subspace="top", residual=True), 1e-2),
    "APOLLO": (apollo, 1e-2),
    "SARA, equal state": (partial(sara, rank=26), 2.5e-3),  # the largest rank that takes no more than the peers' 16
}
GALORE = {"optim_target_modules": ["attn", "mlp"]}
# Options for SARA, or else for the trainer.
MEMORY_CONTENDERS: dict[str, dict[str, Any]] = {
    "SARA": {},
    "SARA, per layer": {"per_layer": True},
    "GaLore": {"optim": "galore_adamw", **GALORE},
    "GaLore, layer-wise": {"optim": "galore_adamw_layerwise", **GALORE},
    "AdamW": {},
}


class Together(Optimizer):
    """Optimizers of different weights, under one schedule."""

    def __init__(self, *parts: Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


def train(data: Path | None, corpus: str, build: Builder, embedding_lr: float, lr: float, seed: int) -> Run:
    """`build` makes the optimizer of the layers' matrices. The embeddings, head and norms always get AdamW."""
    model = small_llama(SIZE, seed)
    matrices: list[torch.Tensor] = [weight for name, weight in model.named_parameters() if "_proj" in name]
    others: list[torch.Tensor] = [weight for name, weight in model.named_parameters() if "_proj" not in name]
    optimizer = build(matrices, lr, seed)
    both = Together(optimizer, adamw(others, embedding_lr, seed))

    def backward(rows: Tensor) -> None:
        loss_of(model, rows).backward()

    run = pretrain(model, both, load_corpus(data, corpus), SIZE, seed, backward, curve_points=0)
    return {**run, "state": state_bytes(optimizer)}


def quality(args: argparse.Namespace) -> None:
    rows = []
    for corpus in args.corpora:
        results = Results(args.output / f"sara_{corpus}.json", {**vars(SIZE), "rank": RANK, "interval": INTERVAL})
        on_corpus = partial(train, args.data, corpus)

        def with_embedding_rate(rate: float, seed: int, run: Callable[..., Run] = on_corpus) -> Run:
            return run(adamw, rate, CONTENDERS["AdamW"][1], seed)

        # It is tuned for AdamW, and then serves all.
        embedding_lr = bracket(results, "Embeddings", with_embedding_rate, 2e-2)
        rates, runs = {}, {}
        for name, (build, guess) in CONTENDERS.items():
            run = partial(on_corpus, build, embedding_lr)
            rates[name] = bracket(results, name, run, guess)
            runs[name] = over_seeds(results, name, run, rates[name])
        for name, found in runs.items():
            rows.append([corpus, name, embedding_lr, rates[name], found[0]["state"] // 1024, perplexity(found)])
    print_table(["Data", "Optimizer", "Embeddings' rate", "Matrices' rate", "Their state, KiB", "Perplexity"], rows)


@cache
def finetuning_rows(data: Path | None, split: str) -> Tensor:
    text = read_text(data, "wikitext2", split)[:200_000]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    return ids.unfold(0, LENGTH, LENGTH)


def held_out_losses(model: Any, data: Path | None) -> Run:
    """On evenly spaced rows. The first half of the text chooses the rate, and the second gives the figure."""
    halves = finetuning_rows(data, "validation").to(model.device).chunk(2)
    tuning, report = (half[:: len(half) // FINETUNE_HELD_OUT][:FINETUNE_HELD_OUT] for half in halves)
    return {"tuning": mean_loss(model.eval(), tuning), "loss": mean_loss(model, report)}


def pretrained() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def finetune_once(data: Path | None, name: str, lr: float, seed: int) -> Run:
    """With the defaults of Trainer and of the optimizer."""
    settings = {"max_steps": FINETUNE_STEPS, "per_device_train_batch_size": FINETUNE_BATCH, "seed": seed, **QUIET}
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            pretrained(),
            TrainingArguments(folder, learning_rate=lr, **settings),
            train_dataset=[{"input_ids": row, "labels": row} for row in finetuning_rows(data, "train").tolist()],
            optimizer_cls_and_kwargs=(SARA.factory, {}) if name == "SARA" else None,
        )
        trainer.train()
    return {**held_out_losses(trainer.model, data), "state": state_bytes(trainer.optimizer)}


def finetune(args: argparse.Namespace) -> None:
    settings = {"model": MODEL, "steps": FINETUNE_STEPS, "batch": FINETUNE_BATCH, "held_out": FINETUNE_HELD_OUT}
    results, rows = Results(args.output / "sara_finetune.json", settings), []
    before = results.get("Before", lambda: held_out_losses(pretrained(), args.data))["loss"]
    for name in ("AdamW", "SARA"):
        run = partial(finetune_once, args.data, name)
        lr = bracket(results, name, run, 3e-4, factor=3)
        runs = over_seeds(results, name, run, lr)
        gain = mean_and_error([before - found["loss"] for found in runs], ".3f")
        rows.append([name, f"{lr:.3g}", f"{runs[0]['state'] / 2**20:.0f}", perplexity(runs), gain])
    print(f"Perplexity before: {math.exp(before):.2f}")
    print_table(["Optimizer", "Learning rate", "State, MiB", "Perplexity", "Fall in loss"], rows)


def state_bytes(optimizer: Any) -> int:
    values = [value for state in optimizer.state.values() for value in state.values()]
    tensors = [getattr(value, "ortho_matrix", value) for value in values]  # the peers keep P in an object
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def step_times() -> dict[str, Any]:
    from galore_torch import GaLoreAdamW

    ours = SARA(with_random_gradients(LARGE_MODEL), 1e-3, rank=128)
    options = {"rank": 128, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
    groups = [{"params": group["params"], **(options if group["rank"] else {})} for group in ours.param_groups]
    optimizers = {"SARA": ours, "galore-torch": GaLoreAdamW(groups, lr=1e-3, no_deprecation_warning=True)}
    first = {name: seconds(optimizer.step) for name, optimizer in optimizers.items()}
    later = median_seconds({name: optimizer.step for name, optimizer in optimizers.items()}, repeats=3)
    return {name: [first[name], later[name], state_bytes(optimizer) / 2**20] for name, optimizer in optimizers.items()}


def speed(args: argparse.Namespace) -> None:
    figures = Results(args.output / "sara_speed.json", {"model": LARGE_MODEL}).get("steps", step_times)
    ratios = [theirs / ours for ours, theirs in zip(figures["SARA"], figures["galore-torch"], strict=True)]
    rows = ([name, *(f"{value:.2f}" for value in values)] for name, values in {**figures, "Ratio": ratios}.items())
    print_table(["Optimizer", "Step with a refresh, s", "Ordinary step, s", "State, MiB"], rows)


def peak_memory(name: str) -> float:
    """Two steps on one short row, so that the optimizer, and not the activations, sets the peak."""
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(LARGE_MODEL), dtype=torch.bfloat16)
    settings: dict[str, Any] = {"max_steps": 2, "per_device_train_batch_size": 1, "max_grad_norm": 0, **QUIET}
    options, is_ours = MEMORY_CONTENDERS[name], name.startswith("SARA")
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model,
            TrainingArguments(folder, **settings, **({} if is_ours else options)),
            train_dataset=[{"input_ids": list(range(8)), "labels": list(range(8))}] * 2,
            optimizer_cls_and_kwargs=(SARA.factory, options) if is_ours else None,
        )
        return time_steps(trainer)["peak_gib"]


def memory(args: argparse.Namespace) -> None:
    results = Results(args.output / "sara_memory.json", {"model": LARGE_MODEL})
    rows = [[name, f"{results.get(name, in_fresh_process, peak_memory, name):.2f}"] for name in MEMORY_CONTENDERS]
    print_table(["Optimizer", "Peak GiB"], rows)


if __name__ == "__main__":
    run_part(__doc__, quality, finetune, speed, memory)
