"""Momentum-SAM beside AdamW.

quality  held-out loss and sharpness of a small Llama that overfits, beside Nesterov momentum and two-pass SAM
speed    whole training steps of a real model
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from _common import MODEL, Results, print_table
from _language import DEVICE, LENGTH, Size, load_corpus, loss_of, mean_loss, pretrain, sharpness, small_llama
from _shapes import median_seconds, seconds
from _sweep import Run, column, draw, mean_curve, over_seeds, run_part, sweep
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from hf_optim import MSAM

SIZE = Size(layers=2, width=96, batch=8, steps=480)
# Twelve epochs. In a single one there is no gap between training and held-out loss for a flat minimum to close.
TRAIN_TOKENS = 20_480
# After its learning rate, each contender has one regulariser tuned. The first value holds during the rate's sweep.
REGULARISERS = {
    "MSAM": ("rho", (1.0, 0.3, 3.0)),
    "AdamW": ("weight_decay", (0.1, 0.5, 2.0)),
    "Nesterov (NAdamW)": ("weight_decay", (0.1, 0.5, 2.0)),
    "SAM": ("rho", (0.2, 0.07, 0.6)),
}


def sam_backward(model: nn.Module, rows: Tensor, rho: float) -> None:
    weights = list(model.parameters())
    ascent = torch.autograd.grad(loss_of(model, rows), weights)
    scale = rho / torch.nn.utils.get_total_norm(ascent).item()
    for sign in (1, -1):
        for weight, direction in zip(weights, ascent, strict=True):
            weight.data.add_(direction, alpha=sign * scale)
        if sign == 1:
            loss_of(model, rows).backward()


def train(data: Path, corpus_name: str, name: str, strength: float, lr: float, seed: int) -> Run:
    corpus, model = load_corpus(data, corpus_name), small_llama(SIZE, seed)
    corpus = replace(corpus, train=corpus.train[:TRAIN_TOKENS])
    weights, decay = model.parameters(), strength if REGULARISERS[name][0] == "weight_decay" else 0.1
    optimizer: Any
    if name == "MSAM":
        optimizer = MSAM(weights, lr, rho=strength, weight_decay=decay)
    elif name.startswith("Nesterov"):
        optimizer = torch.optim.NAdam(weights, lr, weight_decay=decay, decoupled_weight_decay=True)
    else:
        optimizer = torch.optim.AdamW(weights, lr, weight_decay=decay, fused=True)

    def backward(rows: Tensor) -> None:
        sam_backward(model, rows, strength) if name == "SAM" else loss_of(model, rows).backward()

    run = pretrain(model, optimizer, corpus, SIZE, seed, backward)
    seen = corpus.train.unfold(0, LENGTH + 1, LENGTH)[::4]
    return {**run, "train_loss": mean_loss(model, seen), "sharpness": sharpness(model, seen[::5])}


def tuned_runs(results: Results, run: Any, name: str) -> tuple[float, float, list[Run]]:
    strengths = REGULARISERS[name][1]
    lr = sweep(results, f"{name} {strengths[0]}", partial(run, strengths[0]), 1e-3)

    def tuning_loss(strength: float) -> float:
        return results.get(f"{name} {strength}|{lr:.3g}|0", run, strength, lr, 0)["tuning"]

    strength = min(strengths, key=tuning_loss)
    return lr, strength, over_seeds(results, f"{name} {strength}", partial(run, strength), lr)


def quality(args: argparse.Namespace) -> None:
    rows = []
    panels: dict[Any, Any] = {}
    for corpus in args.corpora:
        results = Results(args.output / f"msam_{corpus}.json", {**vars(SIZE), "tokens": TRAIN_TOKENS})
        curves = panels[corpus, "step", "held-out loss"] = {}
        for name, (option, _) in REGULARISERS.items():
            lr, strength, runs = tuned_runs(results, partial(train, args.data, corpus, name), name)
            figures = column(runs, "train_loss"), column(runs, "loss"), column(runs, "sharpness", ".1f")
            rows.append([corpus, name, f"lr {lr:g}, {option} {strength:g}", *figures])
            curves[name] = mean_curve(runs)[1:]
    print_table(["Data", "Optimizer", "Setting", "Training loss", "Held-out loss", "Sharpness"], rows)
    draw(args.output / "msam.png", panels)


def step_times(tokens: int = 1024, repeats: int = 5) -> dict[str, list[float]]:
    """Medians of the whole step, and of the optimizer's part in it, which is far less noisy."""
    ids = torch.randint(1000, (tokens // 256, 256), device=DEVICE)
    models = [AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE).train() for _ in range(2)]
    optimizers: dict[str, Any] = {
        "AdamW (fused)": torch.optim.AdamW(models[0].parameters(), 1e-5, fused=True),
        "MSAM": MSAM(models[1], 1e-5, rho_warmup_steps=0),
    }
    own: dict[str, list[float]] = {name: [] for name in optimizers}

    def step(model: Any, name: str) -> None:
        optimizer = optimizers[name]
        before = seconds(getattr(optimizer, "train", lambda: None))
        model(ids, labels=ids).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        own[name].append(before + seconds(optimizer.step))
        optimizer.zero_grad()

    whole = median_seconds({name: partial(step, model, name) for model, name in zip(models, own, strict=True)}, repeats)
    return {name: [whole[name], median(own[name][1:])] for name in own}


def speed(args: argparse.Namespace) -> None:
    times = Results(args.output / "msam_speed.json", {"model": MODEL}).get("steps", step_times)
    base = times["AdamW (fused)"][0]
    rows = ([name, f"{whole:.2f}", f"{whole / base:.3f}", f"{own:.2f}"] for name, (whole, own) in times.items())
    print_table(["Optimizer", "Seconds a step", "Relative to AdamW", "Of which in the optimizer"], rows)


if __name__ == "__main__":
    run_part(__doc__, quality, speed)
