"""SADL beside DDP, PowerSGD and top-k with error feedback.

quality  perplexity of a small Llama, at equal steps and at equal bytes  (torchrun --nproc_per_node 2)
vision   fine-tuning the first layers of DINOv2-small on handwritten digits  (torchrun --nproc_per_node 2)
link     seconds and perplexity of the same Llama on two hosts  (benchmarks/two_hosts.sh)
speed    the cost of sketching at a real model's shapes
"""

import argparse
import atexit
import math
import os
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from _common import MODEL, Results, print_table
from _exchange import COMPRESSION, SADL_OPTIONS, counted_bytes, distribute
from _language import DEVICE, Size, load_corpus, loss_of, pretrain, schedule, small_llama
from _shapes import median_seconds, with_random_gradients
from _sweep import Run, draw, mean_curve, over_seeds, perplexity, run_part, sweep
from sklearn.datasets import load_digits
from torch import Tensor, nn
from transformers import AutoModelForImageClassification

from hf_optim import SADL
from hf_optim.optim.sadl import Sketch

SIZE = Size(layers=2, width=96, batch=8, steps=400)
# Where each sweep starts.
RATES = {"DDP": 1.5e-3, "PowerSGD": 1.5e-3, "Top-k": 1.5e-3} | dict(
    zip(SADL_OPTIONS, (4e-3, 1.6e-2, 1.5e-3), strict=True)
)
# What the sweeps chose for tinystories.
TUNED_RATES = {"DDP": 3e-3, "PowerSGD": 1.5e-3, "SADL": 4e-3, "SADL, exchange='weights'": 3e-3}
VISION_RATES = {"DDP": 2e-4, "PowerSGD": 2e-4, "Top-k": 2e-4, "SADL": 4e-4, "SADL, exchange='weights'": 2e-4}
VISION = {"model": "facebook/dinov2-small", "layers": 2, "pixels": 28, "batch": 32, "steps": 50}


def shared_results(file: Path, settings: dict[str, Any]) -> Results:
    """Rank 0 keeps the file. The others start from a copy, and so skip the same runs."""
    if int(os.environ.get("WORLD_SIZE", "1")) != 2:
        sys.exit("error: this part needs two processes. Start it with `torchrun --nproc_per_node 2`.")
    if not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)
    stored = [file.read_text() if dist.get_rank() == 0 and file.exists() else None]
    dist.broadcast_object_list(stored)
    if dist.get_rank() > 0:
        file = Path(tempfile.mkdtemp(), file.name)
        if stored[0] is not None:
            file.write_text(stored[0])
    return Results(file, settings)


def rank_zeros(run: Run) -> Run:
    """Rank 0's model is the one that Trainer saves."""
    runs = [run]
    dist.broadcast_object_list(runs)
    return runs[0]


def own_share(rows: Tensor) -> Tensor:
    return rows.chunk(dist.get_world_size())[dist.get_rank()]


def train(data: Path, corpus: str, name: str, steps: int, lr: float, seed: int) -> Run:
    size, model, totals = replace(SIZE, steps=steps), small_llama(SIZE, seed), []
    wrapper, optimizer = distribute(model, name, lr, seed)

    def backward(rows: Tensor) -> None:
        totals.append(sum(sent))
        loss_of(wrapper, own_share(rows)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # as Trainer does

    with counted_bytes() as sent:
        run = pretrain(model, optimizer, load_corpus(data, corpus), size, seed, backward)
    half = steps // 2  # PowerSGD's first two steps are dense
    return rank_zeros({**run, "bytes": (sum(sent) - totals[half]) / (steps - half)})


def quality(args: argparse.Namespace) -> None:
    rows, panels = [], {}
    for corpus in args.corpora:
        results = shared_results(args.output / f"sadl_{corpus}.json", vars(SIZE))

        def tuned(name: str, steps: int, corpus: str = corpus, results: Results = results) -> tuple[float, list[Run]]:
            run, key = partial(train, args.data, corpus, name, steps), f"{name}, {steps} steps"
            lr = sweep(results, key, run, RATES[name])
            return lr, over_seeds(results, key, run, lr)

        best = {name: tuned(name, SIZE.steps) for name in RATES}
        sent = {name: runs[0]["bytes"] for name, (_, runs) in best.items()}
        for name, (lr, runs) in best.items():
            steps = round(SIZE.steps * sent["SADL"] / sent[name])
            on_budget = runs if steps > 0.9 * SIZE.steps else tuned(name, steps)[1]
            fewer = f"{sent['DDP'] / sent[name]:.1f}"
            rows.append([corpus, name, lr, fewer, perplexity(runs), perplexity(on_budget)])
        curves = {name: mean_curve(runs) for name, (_, runs) in best.items()}
        panels[corpus, "step", "held-out loss"] = curves
        panels[corpus, "bytes sent", "held-out loss"] = {
            name: [(step * sent[name], loss) for step, loss in curve] for name, curve in curves.items()
        }
    if dist.get_rank() == 0:
        print_table(["Data", "Method", "Learning rate", "Times fewer bytes", "At equal steps", "At equal bytes"], rows)
        draw(args.output / "sadl.png", panels)


def link(args: argparse.Namespace) -> None:
    results, corpus, rows = shared_results(args.output / "sadl_link.json", vars(SIZE)), args.corpora[0], []
    load_corpus(args.data, corpus)

    def timed(name: str, lr: float) -> Run:
        dist.barrier()
        start = time.perf_counter()
        return {**train(args.data, corpus, name, SIZE.steps, lr, seed=0), "seconds": time.perf_counter() - start}

    for name, lr in TUNED_RATES.items():
        run = results.get(name, timed, name, lr)
        rows.append([name, f"{run['seconds']:.1f}", f"{math.exp(run['loss']):.1f}"])
    if dist.get_rank() == 0:
        print_table(["Method", "Seconds", "Perplexity"], rows)


def fine_tune(name: str, lr: float, seed: int, settings: dict[str, Any] = VISION) -> Run:
    digits, generator = load_digits(), torch.Generator().manual_seed(seed)
    images = torch.tensor(digits.images, dtype=torch.float32, device=DEVICE)[:, None] / 8 - 1
    images = nn.functional.interpolate(images, settings["pixels"], mode="bilinear").expand(-1, 3, -1, -1)
    labels = torch.tensor(digits.target, device=DEVICE)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    tuning, report, train_rows = order.tensor_split([200, 700])
    torch.manual_seed(seed)
    model = AutoModelForImageClassification.from_pretrained(
        settings["model"], num_labels=10, num_hidden_layers=settings["layers"]
    )
    for frozen in (model.dinov2.embeddings.mask_token, model.dinov2.embeddings.position_embeddings):
        frozen.requires_grad_(False)
    wrapper, optimizer = distribute(model.to(DEVICE).train(), name, lr, seed, power_rank=2)
    scheduler = schedule(optimizer, settings["steps"])
    with counted_bytes() as sent:
        for _ in range(settings["steps"]):
            sent.clear()
            rows = own_share(train_rows[torch.randint(len(train_rows), (settings["batch"],), generator=generator)])
            wrapper(images[rows], labels=labels[rows]).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    with torch.no_grad():
        loss = model.eval()(images[tuning], labels=labels[tuning]).loss.item()
        accuracy = fmean((model(images[report]).logits.argmax(1) == labels[report]).tolist())
    return rank_zeros({"tuning": loss, "accuracy": accuracy, "bytes": sum(sent)})


def vision(args: argparse.Namespace) -> None:
    results, best = shared_results(args.output / "sadl_vision.json", VISION), {}
    for name, guess in VISION_RATES.items():
        lr = sweep(results, name, partial(fine_tune, name), guess)
        best[name] = {"lr": lr, **results.runs[f"{name}|{lr:.3g}|0"]}
    dense = best["DDP"]["bytes"]
    rows = ([name, run["lr"], f"{dense / run['bytes']:.1f}", f"{run['accuracy']:.1%}"] for name, run in best.items())
    if dist.get_rank() == 0:
        print_table(["Method", "Learning rate", "Times fewer bytes", "Accuracy"], rows)


def step_times() -> dict[str, float]:
    weights = list(with_random_gradients(MODEL).parameters())
    gradients = [weight.grad.view(-1) for weight in weights if weight.grad is not None]
    sizes = [len(gradient) for gradient in gradients]

    def there_and_back() -> None:
        sketch = Sketch(sizes, COMPRESSION, "srht", 0, gradients[0])
        for _ in sketch.expand(sketch.compress(gradients)):
            pass

    works = {
        "AdamW's step (fused)": torch.optim.AdamW(weights, fused=True).step,
        "Sketching and de-sketching": there_and_back,
        "SADL's whole step": SADL(weights, 1e-3, compression=COMPRESSION).step,
    }
    return {**median_seconds(works), "bytes": 4 * sum(sizes)}


def speed(args: argparse.Namespace) -> None:
    times = dict(Results(args.output / "sadl_speed.json", {"model": MODEL}).get("steps", step_times))
    saved_bits, adamw = 8 * times.pop("bytes") * (1 - COMPRESSION), times["AdamW's step (fused)"]
    print_table(
        ["Work", "Seconds", "AdamW steps"], ([name, f"{t:.3f}", f"{t / adamw:.2f}"] for name, t in times.items())
    )
    # In an all-reduce of two ranks, each sends the tensor's size once.
    speed_limit = saved_bits / (times["SADL's whole step"] - adamw) / 1e9
    print(f"\nWith two ranks and no overlap, a step is quicker than DDP's below {speed_limit:.0f} Gbit/s.")


if __name__ == "__main__":
    run_part(__doc__, quality, vision, link, speed)
