"""SARA beside GaLore.

quality  perplexity and subspace overlap of a small Llama, beside Fira and AdamW
speed    refreshes, ordinary steps and state bytes beside galore-torch, at a real model's shapes
memory   peak memory of Trainer in bf16, beside AdamW and Transformers' layer-wise GaLore
"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from _common import QUIET, Results, in_fresh_process, print_table, time_steps
from _language import Size, load_corpus, loss_of, pretrain, small_llama
from _shapes import LARGE_MODEL, median_seconds, seconds, with_random_gradients
from _sweep import Run, column, draw, mean_curve, over_seeds, perplexity, run_part, sweep
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from hf_optim import SARA


class Task(NamedTuple):
    size: Size
    rank: int
    interval: int
    first_rate: float
    contenders: tuple[str, ...]


CONTENDERS: dict[str, dict[str, Any] | None] = {
    "SARA": {},
    "GaLore": {"subspace": "top"},
    "Fira": {"subspace": "top", "residual": True},
    "AdamW": None,
}
TASKS = {
    "long": Task(Size(layers=2, width=64, batch=16, steps=1200), 16, 100, 1e-2, ("SARA", "GaLore")),
    # A larger model on a quarter of the tokens, which stays far from what its rank allows.
    "short": Task(Size(layers=3, width=128, batch=8, steps=600), 32, 50, 2e-2, tuple(CONTENDERS)),
}
MEMORY_CONTENDERS: dict[str, dict[str, Any] | None] = {
    "AdamW": None,
    "SARA": {},
    "SARA, per layer": {"per_layer": True},
    "GaLore, layer-wise": None,
}


def train(data: Path, corpus: str, task: Task, options: dict[str, Any] | None, lr: float, seed: int) -> Run:
    model = small_llama(task.size, seed)
    overlaps: list[Any] = []
    optimizer: Any = torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    if options is not None:
        optimizer = SARA(model, lr, task.rank, task.interval, seed=seed, **options)

    def backward(rows: torch.Tensor) -> None:
        loss_of(model, rows).backward()
        overlaps.append(None if options is None else optimizer.subspace_overlap())

    run = pretrain(model, optimizer, load_corpus(data, corpus), task.size, seed, backward)
    refreshes = [(step, overlaps[step + 1]) for step in range(task.interval, task.size.steps, task.interval)]
    return run if options is None else {**run, "overlaps": refreshes, "overlap": fmean(y for _, y in refreshes)}


def quality(args: argparse.Namespace) -> None:
    rows, panels = [], {}
    for (length, task), corpus in product(TASKS.items(), args.corpora):
        settings = {**vars(task.size), "rank": task.rank, "interval": task.interval}
        results, best = Results(args.output / f"sara_{length}_{corpus}.json", settings), {}
        for name in task.contenders:
            run = partial(train, args.data, corpus, task, CONTENDERS[name])
            lr = sweep(results, name, run, 1.5e-3 if name == "AdamW" else task.first_rate)
            runs = best[name] = over_seeds(results, name, run, lr)
            overlap = column(runs, "overlap", ".2f") if "overlap" in runs[0] else ""
            rows.append([length, corpus, name, lr, perplexity(runs), overlap])
        if length == "long":
            panels[corpus, "step", "held-out loss"] = {name: mean_curve(runs)[2:] for name, runs in best.items()}
            panels[corpus, "step", "overlap with the previous subspace"] = {
                name: mean_curve(runs, "overlaps") for name, runs in best.items() if "overlaps" in runs[0]
            }
    print_table(["Run", "Data", "Optimizer", "Learning rate", "Perplexity", "Overlap"], rows)
    draw(args.output / "sara.png", panels)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = [value for state in optimizer.state.values() for value in state.values()]
    tensors = [getattr(value, "ortho_matrix", value) for value in values]  # galore-torch keeps P in an object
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
    if name.startswith("GaLore"):
        settings |= {"optim": "galore_adamw_layerwise", "optim_target_modules": ["attn", "mlp"]}
    options = MEMORY_CONTENDERS[name]
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model,
            TrainingArguments(folder, **settings),
            train_dataset=[{"input_ids": list(range(8)), "labels": list(range(8))}] * 2,
            optimizer_cls_and_kwargs=None if options is None else (SARA.factory, options),
        )
        return time_steps(trainer)["peak_gib"]


def memory(args: argparse.Namespace) -> None:
    results = Results(args.output / "sara_memory.json", {"model": LARGE_MODEL})
    rows = [[name, f"{results.get(name, in_fresh_process, peak_memory, name):.2f}"] for name in MEMORY_CONTENDERS]
    print_table(["Optimizer", "Peak GiB"], rows)


if __name__ == "__main__":
    run_part(__doc__, quality, speed, memory)
