"""ALTO beside Lamb.

quality  held-out loss and sharpness of a small Llama at a large batch, beside AdamW and ALTO with alpha 0
speed    the optimizer's step beside pytorch-optimizer's Lamb, at a real model's shapes
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from _common import MODEL, Results, print_table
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


def step_times() -> dict[str, float]:
    weights = list(with_random_gradients(MODEL).parameters())
    names = ("ALTO", "Lamb", "AdamW")
    return median_seconds({name: CONTENDERS[name][0](weights, lr=1e-3, **SHARED).step for name in names})


def speed(args: argparse.Namespace) -> None:
    times = Results(args.output / "alto_speed.json", {"model": MODEL}).get("steps", step_times)
    rows = ([name, f"{time:.3f}", f"{time / times['Lamb']:.2f}"] for name, time in times.items())
    print_table(["Optimizer", "Seconds a step", "Relative to Lamb"], rows)


if __name__ == "__main__":
    run_part(__doc__, quality, speed)
