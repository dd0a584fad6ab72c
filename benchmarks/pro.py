"""PRO beside TRL's DPO and KTO: what they learn from real feedback, and how fast.

python benchmarks/pro.py quality --data FOLDER
python benchmarks/pro.py speed --data FOLDER
"""

import argparse
import itertools
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from _common import (
    MODEL,
    QUIET,
    Results,
    completions_of,
    in_fresh_process,
    load_split,
    mean_and_error,
    print_table,
    score_rows,
    short_rows,
    time_steps,
    timing_rows,
)
from datasets import Dataset, concatenate_datasets
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

from hf_optim import InfiFPOTrainer, PROTrainer
from hf_optim.trainers.pro import Census, grade_feedback

# Task: the data set, and the baseline.
TASKS = {
    "pairs": ("pairwise_hh_helpful", "DPO"),
    "binary": ("binary_tulu_human", "KTO"),
    "binary, 10% desired": ("binary_tulu_human", "KTO"),
    "scores": ("scalar_pandalm", "DPO"),
}
COMMON = {**QUIET, "bf16": False, "activation_checkpointing": False, "num_train_epochs": 1, "beta": 0.1}


def build(method: str, rows: Dataset, folder: str, alpha: float | None = None, **settings: Any) -> Any:
    """Every method gets the config that a TRL script would pass."""
    config = (KTOConfig if "label" in rows.column_names else DPOConfig)(folder, **{**COMMON, **settings})
    trainer_class = {"PRO": PROTrainer, "InfiFPO": InfiFPOTrainer, "DPO": DPOTrainer, "KTO": KTOTrainer}[method]
    sources = {"source_models": [MODEL]} if method == "InfiFPO" else {}
    if method == "PRO":
        config.alpha = alpha
    trainer = trainer_class(MODEL, args=config, train_dataset=rows, **sources)
    trainer.remove_callback(PrinterCallback)
    return trainer


def task_rows(task: str, options: argparse.Namespace) -> tuple[Dataset, Dataset]:
    """Short rows of the train and validation files, split anew by prompt: too few of the latter are short."""
    files = [load_split(options.data, TASKS[task][0], split) for split in ("train", "validation")]
    pool = concatenate_datasets([short_rows(rows, MODEL, options.max_tokens) for rows in files]).shuffle(seed=0)
    openings = [str(prompt if isinstance(prompt, str) else prompt[0]) for prompt in pool["prompt"]]
    distinct = sorted(set(openings))
    reserved = set(random.Random(0).sample(distinct, len(distinct) * 2 // 5))
    train, held_out = (pool.select([i for i, o in enumerate(openings) if (o in reserved) == r]) for r in (False, True))
    if task == "binary, 10% desired":
        undesired, desired = (train.filter(lambda row, label=label: row["label"] == label) for label in (False, True))
        train = concatenate_datasets([undesired, desired.take(max(len(undesired) // 9, 1))]).shuffle(seed=0)
    return tuple(rows.take(min(options.rows, len(rows))).flatten_indices() for rows in (train, held_out))


def implied_pairs(groups: Dataset, count: int) -> Dataset:
    pairs = [
        {"prompt": row["prompt"], "chosen": better, "rejected": worse}
        for row in groups
        for (better, high), (worse, low) in itertools.permutations(
            zip(row["completions"], row["scores"], strict=True), 2
        )
        if high > low
    ]
    return Dataset.from_list(random.Random(0).sample(pairs, min(count, len(pairs))))


def train_and_score(task: str, method: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    rows, held_out = task_rows(task, options)
    settings: dict[str, Any] = {"learning_rate": options.learning_rate, "per_device_train_batch_size": 8, "seed": seed}
    settings.update(warmup_steps=0.1, alpha=options.alpha)
    if task == "scores":
        # The same steps over about the same number of responses, in groups or in pairs.
        settings["per_device_train_batch_size"] = 4 if method == "PRO" else 8
        rows = rows if method == "PRO" else implied_pairs(rows, 2 * len(rows))
    if method == "KTO":  # the weights that PRO finds by itself
        settings["desirable_weight"], settings["undesirable_weight"] = Census.of(rows).class_weights()
    with tempfile.TemporaryDirectory() as folder:
        trainer = build("InfiFPO" if method == "DPO" and options.fast_dpo else method, rows, folder, **settings)
        trainer.train()
    return {**score_rows(trainer.model, trainer.processing_class, held_out), "train_rows": len(rows)}


def score_reference(rows: Dataset) -> dict[str, Any]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return score_rows(model, AutoTokenizer.from_pretrained(MODEL), rows)


def outcomes(rows: Dataset, changes: Iterator[float]) -> dict[str, list[float]]:
    """Accuracy per held-out row, and each better and worse answer's change in log-probability."""
    graded = [
        list(zip(grade_feedback(row)[1], itertools.islice(changes, len(completions_of(row))), strict=True))
        for row in rows
    ]
    chosen, rejected = ([change for row in graded for grade, change in row if sign * grade > 0] for sign in (1, -1))
    if "label" in rows.column_names:
        # Each undesired answer against every desired one: the area under the ROC curve, which no offset can fool.
        comparisons = [[better > worse for better in chosen] for worse in rejected]
    else:
        comparisons = [
            [a > b for (high, a), (low, b) in itertools.permutations(row, 2) if high > low] for row in graded
        ]
    return {
        "accuracy": [100 * sum(row) / len(row) for row in comparisons if row],
        "chosen": chosen,
        "rejected": rejected,
    }


def quality(options: argparse.Namespace, output: Path) -> None:
    results = Results(
        output, {name: getattr(options, name) for name in ("max_tokens", "rows", "learning_rate", "alpha", "fast_dpo")}
    )
    table, found = [], {}
    for task in options.tasks:
        data, baseline = TASKS[task]
        held_out = task_rows(task, options)[1]
        reference = torch.tensor(results.get(f"{data}: reference", score_reference, held_out)["logps"])
        for method in (name for name in (baseline, "PRO") if name in options.methods):
            runs = [
                results.get(f"{task}: {method}, seed {s}", train_and_score, task, method, s, options)
                for s in options.seeds
            ]
            by_seed = [outcomes(held_out, iter((torch.tensor(run["logps"]) - reference).tolist())) for run in runs]
            means = {key: torch.tensor([seed[key] for seed in by_seed]).mean(0).tolist() for key in by_seed[0]}
            changes = [mean_and_error(means[side], "+.1f") for side in ("chosen", "rejected")]
            table.append(
                [task, method, runs[0]["train_rows"], len(held_out), mean_and_error(means["accuracy"]), *changes]
            )
            found[task, method] = means
    print_table(
        ["Feedback", "Method", "Train rows", "Held out", "Accuracy, %", "Δ log p, chosen", "Δ log p, rejected"], table
    )
    draw(found, output.with_suffix(".png"))


def draw(found: dict[tuple[str, str], dict[str, list[float]]], file: Path) -> None:
    tasks = list(dict.fromkeys(task for task, _ in found))
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    titles = {
        "accuracy": "Held-out accuracy, %",
        "chosen": "Chosen: change in log p",
        "rejected": "Rejected: change in log p",
    }
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for (task, method), means in found.items():
            values, is_ours = torch.tensor(means[key]), method == "PRO"
            error, place = values.std() / len(values) ** 0.5, tasks.index(task) + (0.15 if is_ours else -0.15)
            axes.errorbar(values.mean(), place, xerr=error, fmt="o", color="C0" if is_ours else "C1", capsize=3)
            axes.annotate(method, (values.mean(), place), (0, 5), textcoords="offset points", ha="center", size=8)
        axes.axvline(50 if key == "accuracy" else 0, color="grey", linewidth=0.8)
        axes.set(title=title, yticks=range(len(tasks)), yticklabels=tasks, ylim=(len(tasks) - 0.5, -0.6))
    figure.savefig(file, dpi=100)


def time_method(method: str, data: str, settings: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    rows = timing_rows(load_split(options.data, data, "train"), MODEL, 4, options.steps)
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(method, rows, folder, per_device_train_batch_size=4, logging_steps=1, **settings)
        # Both configs would shuffle, each in its own way; the warm-up rows must come first.
        trainer.args.train_sampling_strategy = "sequential"
        places = {(str(row["prompt"]), str(completions_of(row))): place for place, row in enumerate(rows)}
        order = [
            places[str(row["prompt"]), str(completions_of(row)).replace(trainer.processing_class.eos_token, "")]
            for row in trainer.train_dataset
        ]
        trainer.train_dataset = trainer.train_dataset.select(sorted(range(len(order)), key=order.__getitem__))
        return time_steps(trainer)


def speed(options: argparse.Namespace, output: Path) -> None:
    results = Results(output, {"steps": options.steps})
    contenders: list[tuple[str, str, str, dict[str, Any]]] = [
        ("binary_kto_mix", "PRO", "PRO", {}),
        ("binary_kto_mix", "KTO, precomputed reference", "KTO", {"precompute_ref_log_probs": True}),
        ("binary_kto_mix", "KTO", "KTO", {}),
        ("pairwise_hh_helpful", "PRO", "PRO", {}),
        ("pairwise_hh_helpful", "InfiFPO", "InfiFPO", {}),
    ]
    table = []
    for data, name, method, settings in contenders:
        run = results.get(f"{data}: {name}", in_fresh_process, time_method, method, data, settings, options)
        relative = run["seconds_per_step"] / results.runs[f"{data}: PRO"]["seconds_per_step"]
        table.append([data, name, f"{4 / run['seconds_per_step']:.3f}", f"{relative:.2f}", f"{run['peak_gib']:.1f}"])
    print_table(["Data", "Trainer", "Rows a second", "Time relative to PRO", "Peak GiB"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["quality", "speed"])
    parser.add_argument("--data", type=Path, required=True, help="a folder with NAME_train.* and NAME_validation.*")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--max_tokens", type=int, default=128)
    parser.add_argument("--rows", type=int, default=160, help="the most rows to train on, and to hold out")
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    parser.add_argument("--alpha", type=float, help="PRO's alpha, in place of its default")
    parser.add_argument("--methods", nargs="+", default=["DPO", "KTO", "PRO"], choices=["DPO", "KTO", "PRO"])
    parser.add_argument("--fast_dpo", action="store_true", help="run DPO as InfiFPO with the pivot as only source")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    {"quality": quality, "speed": speed}[options.part](
        options, options.output or Path(f"runs/benchmarks/pro_{options.part}.json")
    )


if __name__ == "__main__":
    main()
