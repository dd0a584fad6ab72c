"""SADL beside DDP, PowerSGD and DiLoCo.

quality  perplexity of a small Llama on 2 and 4 ranks, which one process simulates
link     seconds for the same Llama on two hosts  (benchmarks/two_hosts.sh)
speed    the cost of a step at a real model's shapes, without its traffic
"""

import argparse
import math
import os
import sys
import time
from collections import defaultdict, deque
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from _common import MODEL, Results, print_table
from _exchange import EchoLink, LinkedSADL, linked_ranks, together
from _replicas import (
    SETTINGS,
    STEPS,
    Corpus,
    Llama,
    adamw,
    all_reduced_bytes,
    batches,
    diloco_round,
    load_corpus,
    mean_loss,
    summed_loss,
    training,
    with_power_sgd,
)
from _shapes import median_seconds, with_random_gradients
from _sweep import Run, over_seeds, perplexity, run_part
from torch.nn.parallel import DistributedDataParallel

from hf_optim import SADL

DENSE_BYTES = sum(weight.nbytes for weight in Llama(0).parameters())
# DiLoCo is charged 4 bits a weight, as in its streaming form, but it neither rounds its changes nor gets them late.
DILOCO_BITS, DILOCO_STEPS = 4, 15
# Its outer rate and Nesterov momentum: the paper's, and two gentler ones for so short a run.
DILOCO_OUTER = [(0.7, 0.9), (0.7, 0.5), (1.0, 0.0)]
# SADL's default, which DiLoCo and one row of DDP get too.
BETA1 = 0.8
# Where each sweep starts, and the step of its grid.
RATES = defaultdict(lambda: 6e-3, PowerSGD=3e-3)
GRID = math.sqrt(2)
# The rows, by method and number of ranks. "SADL, 0.0023" has that `compression`.
ROWS = [
    *((name, ranks) for name in ("DDP", "SADL", "DiLoCo") for ranks in (2, 4)),
    *((name, 2) for name in ("DDP, beta1 0.8", "PowerSGD", "SADL, 0.0023")),
    ("DDP, beta1 0.8", 4),
    ("PowerSGD", 4),
    ("The paper's SADL", 2),
]


def scores(model: Llama, corpus: Corpus, all_reduces: float) -> Run:
    """`all_reduces` is the whole run's traffic, in units of DDP's for one step."""
    losses = {"tuning": mean_loss(model, corpus.tuning), "loss": mean_loss(model, corpus.report)}
    return {**losses, "saving": STEPS / all_reduces}


def train_as_one(name: str, corpus: Corpus, ranks: int, lr: float, seed: int) -> Run:
    """These methods are linear in the gradient, so one process on the joined batch does what the ranks would."""
    model = Llama(seed)
    wrapper = with_power_sgd(model, seed) if name == "PowerSGD" else model
    optimizer: torch.optim.Optimizer = adamw(model, lr, BETA1 if name == "DDP, beta1 0.8" else 0.9)
    if name == "The paper's SADL":
        optimizer = SADL(model, lr, exchange="updates", seed=seed)
    with all_reduced_bytes() as sizes:
        deque(training([optimizer], wrapper, batches(corpus, ranks, seed)), 0)
    return scores(
        model, corpus, {"PowerSGD": sum(sizes) / DENSE_BYTES, "The paper's SADL": STEPS / 100}.get(name, STEPS)
    )


def train_sadl(compression: float, corpus: Corpus, ranks: int, lr: float, seed: int) -> Run:
    replicas = [Llama(seed) for _ in range(ranks)]
    optimizers = linked_ranks(replicas, lr, compression=compression, seed=seed)
    deque(training(optimizers, partial(summed_loss, replicas), batches(corpus, ranks, seed)), 0)
    unflushed = mean_loss(replicas[0], corpus.report)
    together(SADL.flush, optimizers)
    ring_all_reduce = 2 * (ranks - 1) / ranks * DENSE_BYTES  # what each of DDP's ranks sends
    return scores(replicas[0], corpus, optimizers[0].link.sent / ring_all_reduce) | {"unflushed": unflushed}


def train_diloco(outer_options: tuple[float, float], corpus: Corpus, ranks: int, lr: float, seed: int) -> Run:
    shared, *replicas = (Llama(seed) for _ in range(ranks + 1))
    outer = torch.optim.SGD(shared.parameters(), *outer_options, nesterov=outer_options[1] > 0)
    optimizers = [adamw(replica, lr, BETA1) for replica in replicas]
    for step in training(optimizers, partial(summed_loss, replicas), batches(corpus, ranks, seed)):
        if step % DILOCO_STEPS == 0 or step == STEPS:
            diloco_round(outer, shared, replicas)
    return scores(shared, corpus, math.ceil(STEPS / DILOCO_STEPS) * DILOCO_BITS / 32)


def tuned(results: Results, name: str, ranks: int, corpus: Corpus) -> tuple[str, Any, float]:
    """The name of the best variant, its training function and its rate, from the first seed."""
    variants = {
        "SADL": {name: partial(train_sadl, 0.01)},
        "SADL, 0.0023": {name: partial(train_sadl, 0.0023)},
        "DiLoCo": {f"{name} {outer}": partial(train_diloco, outer) for outer in DILOCO_OUTER},
    }.get(name, {name: partial(train_as_one, name)})

    def loss(variant: str, lr: float) -> float:
        return results.get(f"{variant}|{ranks}|{lr:.3g}|0", variants[variant], corpus, ranks, lr, 0)["tuning"]

    guess = RATES[name]
    best = min(variants, key=lambda variant: loss(variant, guess))
    rates = [guess / GRID, guess, guess * GRID]
    # The grid grows until the best rate has a worse one on each side.
    while (lr := min(rates, key=partial(loss, best))) in (rates[0], rates[-1]):
        rates = [lr / GRID, *rates] if lr == rates[0] else [*rates, lr * GRID]
    return best, variants[best], lr


def quality(args: argparse.Namespace) -> None:
    """The rates are tuned on the first text."""
    torch.set_flush_denormal(True)  # they slow a CPU down
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # for PowerSGD's hook
    results = {text: Results(args.output / f"sadl_{text}.json", SETTINGS) for text in args.corpora}
    rows: list[list[Any]] = []
    ddp: dict[tuple[str, int], float] = {}
    for name, ranks in ROWS:
        variant, train, lr = tuned(results[args.corpora[0]], name, ranks, load_corpus(args.data, args.corpora[0]))
        cells = []
        for text in args.corpora:
            run = partial(train, load_corpus(args.data, text), ranks)
            runs = over_seeds(results[text], f"{variant}|{ranks}", run, lr)
            mean = fmean(math.exp(run["loss"]) for run in runs)
            cells.append(f"{perplexity(runs)} ({mean / ddp.setdefault((text, ranks), mean) - 1:+.1%})")
        rows.append([ranks, variant, f"{lr:.2g}", f"{runs[0]['saving']:.0f}", *cells])
    print_table(["Ranks", "Method", "Rate", "Times fewer bytes", *args.corpora], sorted(rows, key=lambda row: row[0]))
    dist.destroy_process_group()


def link(args: argparse.Namespace) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) != 2:
        sys.exit("error: this part needs two processes. Start it with benchmarks/two_hosts.sh, or with torchrun.")
    dist.init_process_group("gloo")
    corpus, rows = load_corpus(args.data, args.corpora[0]), []
    for name in ("DDP", "PowerSGD", "SADL"):
        model = Llama(0)
        wrapper = with_power_sgd(model, 0) if name == "PowerSGD" else DistributedDataParallel(model)
        optimizer = SADL(model, RATES[name]) if name == "SADL" else adamw(model, RATES[name])
        own_rows = (batch.chunk(2)[dist.get_rank()] for batch in batches(corpus, 2, 0))
        dist.barrier()
        start = time.perf_counter()
        deque(training([optimizer], wrapper, own_rows), 0)
        if isinstance(optimizer, SADL):
            optimizer.flush()
        rows.append([name, f"{time.perf_counter() - start:.1f}", f"{math.exp(mean_loss(model, corpus.report)):.1f}"])
    if dist.get_rank() == 0:
        print_table(["Method", "Seconds", "Perplexity"], rows)
    dist.destroy_process_group()


def seconds_per_step(optimizer: Any) -> float:
    def one_round() -> None:
        for _ in range(4):
            getattr(optimizer, "train", lambda: None)()
            optimizer.step()

    return median_seconds({"round": one_round}, repeats=3)["round"] / 4


def speed(args: argparse.Namespace) -> None:
    weights = list(with_random_gradients(MODEL).parameters())
    builders: dict[str, Any] = {
        "Fused AdamW": partial(torch.optim.AdamW, fused=True),
        "SADL, 2 ranks": partial(LinkedSADL, EchoLink(2)),
        "SADL, 4 ranks": partial(LinkedSADL, EchoLink(4)),
        "The paper's SADL": partial(SADL, exchange="updates"),
    }
    times = {name: seconds_per_step(build(weights, 1e-5)) for name, build in builders.items()}
    rows = ([name, f"{seconds:.3f}", f"{seconds / times['Fused AdamW']:.1f}"] for name, seconds in times.items())
    print_table(["Step", "Seconds", "In AdamW's steps"], rows)


if __name__ == "__main__":
    run_part(__doc__, quality, link, speed)
