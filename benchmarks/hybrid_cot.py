"""Hybrid chain of thought.

sums  the whole recipe on a generated task, with its ablation, over three seeds
real  DeepSeek-R1's and Qwen's answers to GSM8K, through grading, pairing and a few steps
"""

import argparse
import runpy
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import _sums
import yaml
from _common import MODEL, QUIET, Results, mean_and_error, print_table
from _sweep import SEEDS, run_part
from datasets import Dataset

from hf_optim import HybridCoTConfig, HybridCoTTrainer
from hf_optim.data.load import load_rows
from hf_optim.pipelines.stages import save_rows
from hf_optim.reporting.results import ALL, EVALUATION_NAME, Evaluation, aligned, difficulty_table, draw_difficulty
from hf_optim.synthesis import judge_responses
from hf_optim.synthesis.pairs import Pairing, bilevel_pairs
from hf_optim.utils.files import shipped

Rows = list[dict[str, Any]]
# Each contender tries five settings on the first seed's validation problems.
GRIDS: dict[str, list[dict[str, Any]]] = {
    "merge only": [{"merge_weight": w, "learning_rate": 0.0, "max_steps": 1} for w in (0.8, 0.75, 0.7, 0.65, 0.6)],
    "DPO": [
        *(
            {"learning_rate": rate, "beta": beta}
            for rate, beta in ((3e-5, 2.0), (3e-5, 5.0), (1e-4, 5.0), (2e-4, 10.0))
        ),
        {"learning_rate": 1e-4, "beta": 5.0, "merge_weight": 0.67, "num_train_epochs": 3},
    ],
    "DPO and SFT": [
        {"learning_rate": rate, "beta": 1.0, "loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, weight], **more}
        for rate, weight, more in (
            *((1e-4, 10.0, {}), (1e-4, 30.0, {}), (3e-4, 30.0, {})),
            *((3e-4, 10.0, {"merge_weight": 0.4}), (3e-4, 15.0, {"merge_weight": 0.5})),
        )
    ],
}
ALLOWED_LOSS = 0.01  # of validation accuracy, when choosing settings
SUMS = {
    "num_responses": 8,
    "max_new_tokens": 100,
    "sampling_batch_size": 256,
    "sft_kwargs": {"learning_rate": 5e-4, "lr_scheduler_type": "linear"},
    "per_device_train_batch_size": 32,
    "merge_weight": 0.6,
    "num_train_epochs": 2,
    "lr_scheduler_type": "linear",
    "activation_checkpointing": False,
    "logging_strategy": "no",
}


def run_recipe(folder: Path, seed: int, split: str, **settings: Any) -> Rows:
    """The recipe's report. Runs of one seed share their folder, and so the stages that they have in common."""
    if not (folder / "long").exists():
        _sums.make_long_model(folder / "long", seed, steps=1000)
    save_rows(folder / "problems.jsonl", _sums.problems("train", 600, seed))
    save_rows(folder / "solutions.jsonl", _sums.problems("train", 6000, seed + 100))
    save_rows(folder / "held_out.jsonl", _sums.problems(split, 1200 if split == "test" else 600))
    files = {"dataset_name": "problems", "short_dataset_name": "solutions", "eval_dataset_name": "held_out"}
    settings |= {key: str(folder / f"{name}.jsonl") for key, name in files.items()}
    settings |= {"model_name_or_path": str(folder / "long"), "output_dir": str(folder / "run"), "seed": seed}
    (folder / "run.yaml").write_text(yaml.safe_dump({**QUIET, **SUMS, **settings}))
    runpy.run_path(str(shipped("recipes") / "hybrid_cot.py"))["main"](["--config", str(folder / "run.yaml")])
    return Evaluation.load(folder / "run" / EVALUATION_NAME).by_difficulty


def overall(rows: Rows, model: str) -> dict[str, Any]:
    return next(row for row in rows if row["difficulty"] == ALL and row["model"] == model)


def cost(rows: Rows, model: str) -> tuple[float, float]:
    """The best setting has the fewest tokens of those that keep the accuracy."""
    own = overall(rows, model)
    return max(overall(rows, "long")["accuracy"] - own["accuracy"] - ALLOWED_LOSS, 0), own["mean_tokens"]


def sums(args: argparse.Namespace) -> None:
    results = Results(args.output / "hybrid_cot_sums.json", SUMS)

    def report(seed: int, split: str, settings: dict[str, Any]) -> Rows:
        folder = args.output / "hybrid_cot" / str(seed)
        return results.get(f"{seed}|{split}|{settings}", lambda: run_recipe(folder, seed, split, **settings))

    chosen = {
        name: min(grid, key=lambda at: cost(report(0, "validation", at), "trained")) for name, grid in GRIDS.items()
    }
    variants = {"merge only": chosen["merge only"]}
    for name in ("DPO", "DPO and SFT"):
        variants |= {
            f"{name}, group level only": {**chosen[name], "instance_pairs": 0},
            f"{name}, both levels": chosen[name],
        }
    tests = {name: [report(seed, "test", settings) for seed in SEEDS] for name, settings in variants.items()}
    final = tests["DPO and SFT, both levels"]
    contenders = {"long": (final, "long"), "short": (final, "short"), "merge before DPO": (final, "merged")}
    contenders |= {name: (reports, "trained") for name, reports in tests.items()}

    def cells(reports: list[Rows], model: str) -> list[str]:
        pairs = [(overall(rows, model), overall(rows, "long")) for rows in reports]
        return [
            mean_and_error([100 * own["accuracy"] for own, _ in pairs]),
            mean_and_error([own["mean_tokens"] for own, _ in pairs]),
            mean_and_error([100 * (own["accuracy"] - long["accuracy"]) for own, long in pairs], "+.1f"),
            mean_and_error([100 * (own["mean_tokens"] / long["mean_tokens"] - 1) for own, long in pairs], "+.1f"),
        ]

    figures = ("accuracy", "mean_tokens", "long_share")
    means = [
        {**rows[0], **{key: fmean(row[key] for row in rows) for key in figures}} for rows in zip(*final, strict=True)
    ]
    print("Chosen:", chosen)
    print(aligned(difficulty_table(means)))
    header = ["Model", "Accuracy, %", "Tokens", "Change in points", "Change in tokens, %"]
    print_table(header, ([name, *cells(*contender)] for name, contender in contenders.items()))
    draw_difficulty(means, args.output / "hybrid_cot.png")


def real(args: argparse.Namespace) -> None:
    source = load_rows(str(next(args.data.glob("gsm8k_long_short.*"))))
    samples = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "completion": row[style], "style": style}
        | {"answer": row["answer"], "flag": row[f"{style}_correct"]}
        for row, style in product(source, ("long", "short"))
    ]
    graded = judge_responses(Dataset.from_list(samples))
    for style in ("long", "short"):
        grades = [(row["correct"], row["flag"]) for row in graded if row["style"] == style]
        print(f"{style}: {len(grades)} responses; by (our grade, the data's flag): {dict(Counter(grades))}")
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "max_steps": 4,
            "per_device_train_batch_size": 2,
            "logging_steps": 1,
            "max_length": 1024,
        }
        config = HybridCoTConfig(folder, learning_rate=1e-6, activation_checkpointing=False, **QUIET, **settings)
        # The reference scores all its rows first, so the trainer gets the first problems alone.
        trainer = HybridCoTTrainer(MODEL, args=config, train_dataset=graded.select(range(16)))
        trainer.train()
    sizes = [len(trainer.processing_class(text, verbose=False)["input_ids"]) for text in graded["completion"]]
    print("All problems:", bilevel_pairs(graded.add_column("num_tokens", sizes), Pairing(), seed=0)[1])
    print("Trained on:", trainer._counts)
    print("Losses:", [round(entry["group/loss"], 4) for entry in trainer.state.log_history if "group/loss" in entry])


if __name__ == "__main__":
    run_part(__doc__, sums, real)
