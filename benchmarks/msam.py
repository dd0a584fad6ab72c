"""Momentum-SAM beside AdamW.

vision   test accuracy of a small convolutional network on digits with wrong labels, beside SGD and two-pass SAM
quality  held-out loss and sharpness of a small Llama that overfits, beside Nesterov momentum and two-pass SAM
rates    a short fine-tune of a pretrained encoder, by learning rate and rho
speed    whole training steps of a real model
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from _common import MODEL, Results, print_table
from _digits import digits, fit, network, percent, tuned
from _finetune import SETTINGS, finetune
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


NOISE, BATCH, EPOCHS = 0.4, 64, 30
RATES = {"SGD": (0.01, 0.03, 0.1), "AdamW": (1e-3, 3e-3, 1e-2)}
DECAYS = {"SGD": (5e-4, 3e-3, 1e-2, 3e-2), "AdamW": (0.01, 0.3, 1.0, 3.0)}
RADII = {"MSAM": (0.1, 0.3, 1.0, 3.0), "SAM": (0.03, 0.1, 0.3, 1.0)}


def sam_backward(model: nn.Module, loss: Callable[[], Tensor], rho: float) -> None:
    weights = list(model.parameters())
    ascent = torch.autograd.grad(loss(), weights)
    scale = rho / torch.nn.utils.get_total_norm(ascent).item()
    for sign in (1, -1):
        for weight, direction in zip(weights, ascent, strict=True):
            weight.data.add_(direction, alpha=sign * scale)
        if sign == 1:
            loss().backward()


def classify(base: str, method: str, seed: int, lr: float, rho: float = 0.0, weight_decay: float = 0.0) -> Run:
    model = network(seed)
    options: dict[str, Any] = {"weight_decay": weight_decay or DECAYS[base][0]}
    optimizer: Any
    if method == "MSAM":
        optimizer = MSAM(model.parameters(), lr, rho, base="sgd" if base == "SGD" else "adamw", **options)
    elif base == "SGD":
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, fused=True, **options)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True, **options)

    def backward(loss: Callable[[], Tensor]) -> None:
        sam_backward(model, loss, rho) if method == "SAM" else loss().backward()

    return fit(model, optimizer, digits(NOISE), BATCH, EPOCHS, seed, backward, checks=10)


def vision(args: argparse.Namespace) -> None:
    """Each contender tries three rates with four values of its regulariser: rho, or else the weight decay."""
    results, rows = Results(args.output / "msam_digits.json", {"noise": NOISE, "batch": BATCH, "epochs": EPOCHS}), []
    for base, method in product(RATES, ("alone", *RADII)):
        grid = {"lr": RATES[base]} | ({"rho": RADII[method]} if method in RADII else {"weight_decay": DECAYS[base]})
        search = partial(tuned, results, f"{base}, {method}", partial(classify, base, method), grid)
        (setting, runs), (_, stopped) = search(), search(by="best validation")
        rows.append([base, method, setting, percent(runs), percent(stopped, "stopped")])
    print_table(["Base", "Method", "Setting", "Test accuracy", "With early stopping"], rows)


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
        loss = partial(loss_of, model, rows)
        sam_backward(model, loss, strength) if name == "SAM" else loss().backward()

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


def rates(args: argparse.Namespace) -> None:
    """At rho 0 it is AdamW."""
    results, rows = Results(args.output / "msam_rates.json", SETTINGS), []
    for lr, rho in ((3e-5, 0), (1e-4, 0), (3e-4, 0), (1e-4, 0.03), (1e-4, 0.3), (1e-4, 3)):
        run = results.get(f"{lr}|{rho}", finetune, args.data, partial(MSAM, lr=lr, rho=rho))
        rows.append([lr, rho, f"{run['loss']:.3f}", f"{run['accuracy']:.1f}"])
    print_table(["Learning rate", "rho", "Held-out loss", "Accuracy"], rows)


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
    run_part(__doc__, vision, quality, rates, speed)
