"""ALTO beside Lamb.

vision   test accuracy of a small convolutional network on distorted digits, at a batch so large that Lamb suffers
quality  held-out loss and sharpness of a small Llama at a large batch, beside AdamW and ALTO with alpha 0
rates    a short fine-tune of a pretrained encoder, by learning rate
speed    the optimizer's step beside pytorch-optimizer's Lamb, at a real model's shapes
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from _common import MODEL, Results, print_table
from _digits import digits, fit, network, percent, tuned
from _finetune import SETTINGS, finetune
from _language import LENGTH, Size, load_corpus, loss_of, pretrain, sharpness, small_llama
from _shapes import median_seconds, with_random_gradients
from _sweep import Run, column, draw, mean_curve, over_seeds, run_part, sweep
from pytorch_optimizer import Lamb

from hf_optim import ALTO

SIZE = Size(layers=2, width=64, batch=32, steps=240)
SHARED: dict[str, Any] = {"betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 1e-4}
# Each with the rate at which its sweep starts.
CONTENDERS: dict[str, tuple[Callable[..., Any], float]] = {
    "ALTO": (ALTO, 0.02),
    "ALTO, alpha 0": (partial(ALTO, alpha=0), 0.02),
    "Lamb": (Lamb, 0.02),
    "AdamW": (partial(torch.optim.AdamW, fused=True), 0.004),
}
COPIES, EPOCHS, SMALL_BATCH, LARGE_BATCH = 16, 6, 128, 1024


def classify(name: str, batch: int, seed: int, lr: float, momentum: float = 0.9, **adaptor: float) -> Run:
    model = network(seed)
    options = SHARED | adaptor | {"betas": (momentum, SHARED["betas"][1])}
    return fit(model, CONTENDERS[name][0](model.parameters(), lr=lr, **options), digits(0, COPIES), batch, EPOCHS, seed)


def vision(args: argparse.Namespace) -> None:
    """Three rates with three values of one decay rate: the momentum's and, as in the paper, the adaptor's."""
    results, rows = Results(args.output / "alto_digits.json", {"copies": COPIES, "epochs": EPOCHS}), []
    searches: list[tuple[str, int, dict[str, Any]]] = [("Lamb", SMALL_BATCH, {"lr": (0.015, 0.03, 0.06)})]
    for name in CONTENDERS:
        rates = (0.01, 0.02, 0.04) if name == "AdamW" else (0.05, 0.1, 0.2)
        searches.append((name, LARGE_BATCH, {"lr": rates, "momentum": (0.9, 0.8, 0.95)}))
        if name == "ALTO":
            searches.append((name, LARGE_BATCH, {"lr": rates, "beta": (0.99, 0.95, 0.9)}))
    for name, batch, grid in searches:
        setting, runs = tuned(results, f"{name}, {batch}, {list(grid)[-1]}", partial(classify, name, batch), grid)
        rows.append([name, batch, setting, percent(runs)])
    print_table(["Optimizer", "Batch", "Setting", "Test accuracy"], rows)


def train(data: Path, corpus_name: str, build: Callable[..., Any], lr: float, seed: int) -> Run:
    corpus, model = load_corpus(data, corpus_name), small_llama(SIZE, seed)

    def backward(rows: torch.Tensor) -> None:
        loss_of(model, rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    run = pretrain(model, build(model.parameters(), lr=lr, **SHARED), corpus, SIZE, seed, backward)
    return {**run, "sharpness": sharpness(model, corpus.train.unfold(0, LENGTH + 1, 100 * LENGTH)[:16])}


def quality(args: argparse.Namespace) -> None:
    rows = []
    panels: dict[Any, Any] = {}
    for corpus in args.corpora:
        results = Results(args.output / f"alto_{corpus}.json", vars(SIZE))
        curves = panels[corpus, "step", "held-out loss"] = {}
        for name, (build, guess) in CONTENDERS.items():
            run = partial(train, args.data, corpus, build)
            lr = sweep(results, name, run, guess)
            runs = over_seeds(results, name, run, lr)
            rows.append([corpus, name, lr, column(runs, "loss"), column(runs, "sharpness", ".1f")])
            curves[name] = mean_curve(runs)[2:]
    print_table(["Data", "Optimizer", "Learning rate", "Held-out loss", "Sharpness"], rows)
    draw(args.output / "alto.png", panels)


def rates(args: argparse.Namespace) -> None:
    results, rows = Results(args.output / "alto_rates.json", SETTINGS), []
    for lr, scale in ((3e-4, 1.0), (1e-3, 1.0), (3e-3, 1.0), (1e-2, 1.0), (1e-3, 0.1), (3e-3, 0.1)):
        run = results.get(f"{lr}|{scale}", finetune, args.data, partial(ALTO, lr=lr, absolute_lr_scale=scale))
        rows.append([lr, scale, f"{run['loss']:.3f}", f"{run['accuracy']:.1f}"])
    print_table(["Learning rate", "absolute_lr_scale", "Held-out loss", "Accuracy"], rows)


def step_times() -> dict[str, float]:
    weights = list(with_random_gradients(MODEL).parameters())
    names = ("ALTO", "Lamb", "AdamW")
    return median_seconds({name: CONTENDERS[name][0](weights, lr=1e-3, **SHARED).step for name in names})


def speed(args: argparse.Namespace) -> None:
    times = Results(args.output / "alto_speed.json", {"model": MODEL}).get("steps", step_times)
    rows = ([name, f"{time:.3f}", f"{time / times['Lamb']:.2f}"] for name, time in times.items())
    print_table(["Optimizer", "Seconds a step", "Relative to Lamb"], rows)


if __name__ == "__main__":
    run_part(__doc__, vision, quality, rates, speed)
