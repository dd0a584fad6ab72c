"""PaZO beside MeZO and HiZOO.

speed      a step on SST-2, beside MeZO's published procedure
memory     peak memory beside inference and AdamW, in float32 and bf16
compare    held-out loss against forward passes and seconds, for each preconditioner
defaults   validation accuracy on SST-2 with the default settings: all weights, and few-shot RoBERTa
quadratic  the orders of a known Hessian
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from _common import MODEL, QUIET, Results, in_fresh_process, peak_gib, print_table
from _mezo import mezo_step, option_loss
from _shapes import median_seconds
from _sweep import draw, run_part
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

from hf_optim import PaZO, PaZOConfig, PaZOTrainer
from hf_optim.data.load import load_rows
from hf_optim.data.templates import Template

MASKED_MODEL = "FacebookAI/roberta-base"
BATCH = 16
METRICS = ("loss", "accuracy")
HELD_OUT = 128  # phrases from the train data, for curves and tuning
# Each with its forward passes a step.
PRECONDITIONERS = {"block": 2, "mezo": 2, "tensor": 3, "hizoo": 3}
COMPARED_PASSES, COMPARED_BATCH = 288, 8
# Relative rates. The others probe as MeZO does, with a mean S of 1, and take its better one.
COMPARED_RATES = {"block": (1e-2, 3e-2), "mezo": (1e-2, 4e-3)}
DEFAULT_RUNS: dict[str, dict[str, Any]] = {
    "SmolLM2-135M, all weights": {"model": MODEL, "steps": 500},
    "roberta-base, 16 sentences a class": {"model": MASKED_MODEL, "steps": 100, "shots": 16},
}


def sst2(data: Path, split: str, model: str = MODEL) -> Any:
    return Template.named("sst2", model == MASKED_MODEL).apply(load_rows(str(data / f"sst2_{split}.jsonl")), split)


@contextmanager
def trainer_for(model: Any, rows: Any, **settings: Any) -> Iterator[PaZOTrainer]:
    with tempfile.TemporaryDirectory() as folder:
        args = PaZOConfig(folder, per_device_eval_batch_size=BATCH, **QUIET, **settings)
        trainer = PaZOTrainer(model, args, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        yield trainer


def step_times(data: Path) -> dict[str, float]:
    rows, tokenizer = sst2(data, "train"), AutoTokenizer.from_pretrained(MODEL)
    with trainer_for(MODEL, rows.select(range(BATCH))) as trainer:
        model, args = trainer.model.eval(), trainer.args

    def in_turn(step: Callable[[list[Any], int], Any]) -> Callable[[], Any]:
        numbers = count()  # so that all contenders get the same batches
        return lambda: step(rows.select(range(BATCH * (n := next(numbers)), BATCH * (n + 1))).to_list(), n)

    def published(shares_prompt: bool, batch: list[Any], number: int) -> None:
        mezo_step(model, partial(option_loss, model, tokenizer, batch, shares_prompt), number)

    def ours(optimizer: PaZO, batch: list[Any], number: int) -> None:
        inputs = {name: value.to(args.device) for name, value in trainer.data_collator(batch).items()}
        optimizer.step(lambda: trainer.compute_loss(model, inputs))

    works = {"MeZO as published": partial(published, False), "MeZO, one sequence a prompt": partial(published, True)}
    works |= {f"PaZO, {name}": partial(ours, PaZO(model, 1e-6, preconditioner=name)) for name in PRECONDITIONERS}  # type: ignore[arg-type]
    return median_seconds({name: in_turn(work) for name, work in works.items()}, repeats=5)


def speed(args: argparse.Namespace) -> None:
    times = Results(args.output / "pazo_speed.json", {"model": MODEL}).get("steps", step_times, args.data)
    rows = ([name, f"{time:.2f}", f"{times['MeZO as published'] / time:.1f}"] for name, time in times.items())
    print_table(["Step", "Seconds", "Times faster"], rows)


def peak_memory(data: Path, name: str, dtype: str) -> float:
    """On four rows, where the weights count most and any addition shows."""
    rows = sst2(data, "train").select(range(4))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    loss = partial(option_loss, model, AutoTokenizer.from_pretrained(MODEL), rows.to_list(), shares_prompt=True)
    if name.startswith("PaZO"):
        preconditioner = name.removeprefix("PaZO, ")
        steps = 11 if preconditioner == "block" else 2  # once through the blocks
        with trainer_for(model, rows, max_steps=steps, preconditioner=preconditioner) as trainer:
            trainer.train()
        return peak_gib()
    model.to("cpu" if QUIET["use_cpu"] else "cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with torch.set_grad_enabled(name == "AdamW"):
        value = loss()
        if name == "AdamW":
            value.backward()
            optimizer.step()
    return peak_gib()


def memory(args: argparse.Namespace) -> None:
    results, dtypes = Results(args.output / "pazo_memory.json", {"model": MODEL}), ("float32", "bfloat16")

    def cell(name: str, dtype: str) -> str:
        peak, base = (
            results.get(f"{key}|{dtype}", in_fresh_process, peak_memory, args.data, key, dtype)
            for key in (name, "Inference")
        )
        return f"{peak:.2f} ({peak / base:.2f})"

    names = ("Inference", "PaZO, block", "PaZO, element", "AdamW")
    print_table(["Peak GiB", *dtypes], [[name, *(cell(name, dtype) for dtype in dtypes)] for name in names])


class Curve(TrainerCallback):
    """Held-out results at even intervals, against the time spent on training alone.

    On a CPU that is processor time for each thread, so that other work on the machine does not count.
    """

    def __init__(self, trainer: PaZOTrainer, rows: Any, points: int) -> None:
        self._trainer, self._rows, self._every = trainer, rows, trainer.args.max_steps // points
        self._spent = self._started = 0.0
        self.points: list[dict[str, float]] = []

    def _now(self) -> float:
        return time.process_time() / torch.get_num_threads() if QUIET["use_cpu"] else time.perf_counter()

    def _measure(self, step: int) -> None:
        metrics = self._trainer.evaluate(self._rows)
        self.points.append({"step": step, "seconds": self._spent, **{key: metrics[f"eval_{key}"] for key in METRICS}})
        print(self.points[-1], flush=True)
        self._started = self._now()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._measure(0)

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        if state.global_step % self._every == 0:
            self._spent += self._now() - self._started
            self._measure(state.global_step)


def learn(data: Path, preconditioner: str, rate: float) -> list[dict[str, float]]:
    rows, steps = sst2(data, "train"), COMPARED_PASSES // PRECONDITIONERS[preconditioner]
    settings = {"max_steps": steps, "preconditioner": preconditioner, "learning_rate": rate, "relative_lr": True}
    settings["per_device_train_batch_size"] = COMPARED_BATCH
    with trainer_for(MODEL, rows.select(range(HELD_OUT, len(rows))), **settings) as trainer:
        trainer.add_callback(curve := Curve(trainer, rows.select(range(HELD_OUT)), points=3))
        with patch("hf_optim.optim.pazo.optimizer._CLIP_RATIO", math.inf):  # the published methods clip nothing
            trainer.train()
    return curve.points


def compare(args: argparse.Namespace) -> None:
    results = Results(
        args.output / "pazo_compare.json", {"model": MODEL, "passes": COMPARED_PASSES, "batch": COMPARED_BATCH}
    )
    rows, best = [], {}
    best_rate: dict[str, float] = {}
    for name, passes in PRECONDITIONERS.items():
        rates = COMPARED_RATES.get(name) or (best_rate["mezo"],)
        runs = {rate: results.get(f"{name}|{rate}", learn, args.data, name, rate) for rate in rates}
        best_rate[name], best[name] = min(runs.items(), key=lambda item: item[1][-1]["loss"])
        for rate, (*_, end) in runs.items():
            figures = f"{end['loss']:.3f}", f"{end['accuracy']:.1%}", f"{end['seconds']:.0f}"
            rows.append([name, rate, COMPARED_PASSES // passes, *figures])
    print_table(["Preconditioner", "Relative rate", "Steps", "Loss", "Accuracy", "Seconds"], rows)
    by_passes = {name: [(p["step"] * PRECONDITIONERS[name], p["loss"]) for p in run] for name, run in best.items()}
    by_seconds = {name: [(p["seconds"], p["loss"]) for p in run] for name, run in best.items()}
    panels = {
        ("SST-2", "forward passes", "held-out loss"): by_passes,
        ("SST-2", "seconds", "held-out loss"): by_seconds,
    }
    draw(args.output / "pazo.png", panels)


def with_defaults(data: Path, model: str, steps: int, shots: int | None = None) -> dict[str, Any]:
    rows, validation = (sst2(data, split, model) for split in ("train", "validation"))
    held_out, rows = rows.select(range(HELD_OUT)), rows.select(range(HELD_OUT, len(rows)))
    if shots is not None:
        rows = rows.select(
            [i for side in (0, 1) for i in [i for i, y in enumerate(rows["label"]) if y == side][:shots]]
        )
    with trainer_for(model, rows, max_steps=steps) as trainer:
        before = trainer.evaluate(validation)["eval_accuracy"]
        trainer.add_callback(curve := Curve(trainer, held_out, points=4 if steps > 200 else 1))
        trainer.train()
        after = trainer.evaluate(validation)["eval_accuracy"]
    return {"before": before, "after": after, "curve": curve.points, "threads": torch.get_num_threads()}


def defaults(args: argparse.Namespace) -> None:
    results, rows = Results(args.output / "pazo_defaults.json", {}), []
    for name, settings in DEFAULT_RUNS.items():
        run = results.get(name, partial(with_defaults, args.data, **settings))
        accuracies = (f"{run[key]:.1%}" for key in ("before", "after"))
        rows.append([name, settings["steps"], f"{run['curve'][-1]['seconds'] / 60:.1f}", run["threads"], *accuracies])
    print_table(["Run", "Steps", "Minutes", "Threads", "Accuracy before", "After"], rows)


def remaining_share(order: float, boldness: float, steps: int = 1500) -> float:
    """Of the loss on 32 coordinates with a condition number of 1000, each with the same loss at the start."""
    hessian = torch.logspace(0, -3, 32, dtype=torch.float64)
    weight, shaped = torch.nn.Parameter(hessian.rsqrt()), hessian ** (1 - 2 * order)
    optimizer = PaZO([weight], boldness / (shaped.sum() + 2 * shaped.max()).item(), hessian=hessian, order=order)
    for _ in range(steps):
        optimizer.step(lambda: (hessian * weight**2).mean())
    return (hessian * weight**2).mean().item()


def quadratic(args: argparse.Namespace) -> None:
    # The loss is a mean of 32 squares, so a boldness of 16 is the rate that is best for sure descent.
    shares = {order: min(remaining_share(order, bold) for bold in (8, 16, 24)) for order in (0, 0.25, 0.5, 1)}
    print_table(["Order", "Share of the loss left"], ([order, f"{share:.0e}"] for order, share in shares.items()))


if __name__ == "__main__":
    run_part(__doc__, speed, memory, compare, defaults, quadratic)
