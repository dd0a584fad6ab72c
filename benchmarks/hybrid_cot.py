"""Hybrid chain of thought.

sums  the default loss against the paper's, on a generated task, over three seeds
real  DeepSeek-R1's and Qwen's answers to GSM8K, through grading and pairing

Each loss tries four settings on the first seed's validation problems, and takes the fewest tokens within a point of the
long model's accuracy. Both then train for two epochs on the same pairs in the same order, and are tested on 1,200
unseen problems. Sums of 4 to 6 digits, which the short model solves only in part, are not in the task.
DPO's grid holds the best of five earlier settings. It chose a merge weight of 0.6, and the default loss 0.8.

`real` trains nothing. It reads `gsm8k_long_short.jsonl` in `--data`, with the columns prompt, answer, long, short,
long_correct and short_correct. Make it from the GSM8K responses in https://github.com/tianyi-lab/MiP-Overthinking.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import _sums
import numpy as np
from _common import MODEL, QUIET, Results, mean_and_error, print_table
from _data import data_file
from _fusion import paired_difference
from _sweep import SEEDS, run_part
from datasets import Dataset
from transformers import AutoTokenizer

from hf_optim import HybridCoTConfig, HybridCoTTrainer
from hf_optim.data.load import load_rows
from hf_optim.pipelines import HybridCoTPipelineArguments, run_hybrid_cot
from hf_optim.pipelines.stages import read_rows, save_rows
from hf_optim.reporting.results import ALL, draw_difficulty
from hf_optim.scoring.fingerprint import digest
from hf_optim.synthesis import judge_responses, merge_checkpoints, sample_responses
from hf_optim.synthesis.pairs import Pairing, bilevel_pairs
from hf_optim.synthesis.work import text_of
from hf_optim.utils.files import atomic_path

Settings = dict[str, Any]
Outcomes = dict[str, list[int]]  # for each held-out problem: `accuracy`, `mean_tokens` and `long_share`

DEFAULT, PAPER = "The default loss", "Plain DPO, the paper's"
# Each tries four settings on the first seed's validation problems.
GRIDS: dict[str, list[Settings]] = {
    DEFAULT: [
        {"loss_type": "hybrid", "merge_weight": merge, "learning_rate": rate, "beta": beta, "tie_weight": tie}
        for merge, rate, beta, tie in (
            (0.8, 3e-4, 1.0, 0.01),
            (0.8, 3e-4, 1.0, 0.005),
            (0.7, 3e-4, 1.0, 0.01),
            (0.8, 3e-4, 0.1, 0.01),
        )
    ],
    PAPER: [
        {"loss_type": "sigmoid", "merge_weight": merge, "learning_rate": rate, "beta": beta}
        for merge, rate, beta in ((0.6, 2e-4, 10.0), (0.8, 3e-4, 1.0), (0.8, 1e-4, 5.0), (0.7, 3e-5, 2.0))
    ],
}
ALLOWED_LOSS = 0.01  # of validation accuracy, when choosing settings
HELD_OUT = 1200
SAMPLING: Settings = {"temperature": 0.6, "top_p": 0.95, "max_new_tokens": 100}
TRAINING: Settings = {
    "per_device_train_batch_size": 32,
    "num_train_epochs": 2,
    "lr_scheduler_type": "linear",
    "activation_checkpointing": False,
    "logging_strategy": "no",
    **QUIET,
}


def is_right(sample: dict[str, Any]) -> bool:
    return text_of(sample["completion"]).split()[-2:] == ["####", sample["answer"]]


class World:
    """One seed's long and short models and their samples. All arms share them, and the order of their pairs."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._seed = folder, seed
        self.long, self.short = folder / "long", folder / "run" / "_stages" / "short"
        if not self.long.exists():
            _sums.make_long_model(self.long, seed, steps=1000)
        save_rows(folder / "solutions.jsonl", _sums.problems("train", 6000, seed + 100))
        recipe = HybridCoTPipelineArguments(
            stages=["short", "sample"],
            short_dataset_name=str(folder / "solutions.jsonl"),
            sft_kwargs={"learning_rate": 5e-4, "lr_scheduler_type": "linear"},
            num_responses=8,
            sampling_batch_size=256,
            judge="last_number",
            **SAMPLING,
        )
        args = HybridCoTConfig(str(folder / "run"), seed=seed, **TRAINING)
        run_hybrid_cot(self.long, args, recipe, Dataset.from_list(_sums.problems("train", 600, seed)))
        samples = read_rows(folder / "run" / "_stages" / "sample" / "train.jsonl").to_list()
        self._samples = Dataset.from_list([{**sample, "correct": is_right(sample)} for sample in samples])

    def merged(self, weight: float) -> Path:
        folder = self._folder / f"merged-{weight}"
        if not folder.exists():
            merge_checkpoints(self.long, self.short, folder, weight=weight)
        return folder

    def trained(self, merge_weight: float, **settings: Any) -> Path:
        folder = self._folder / f"trained-{digest([merge_weight, settings])[:8]}"
        if not folder.exists():
            with tempfile.TemporaryDirectory() as scratch:
                args = HybridCoTConfig(scratch, seed=self._seed, **TRAINING, **settings)
                trainer = HybridCoTTrainer(self.merged(merge_weight), args=args, train_dataset=self._samples)
                trainer.train()
            with atomic_path(folder) as saved:
                trainer.model.save_pretrained(saved)
                trainer.processing_class.save_pretrained(saved)
        return folder

    def outcomes(self, model: str | Settings, split: str) -> Outcomes:
        """`model` is "long", "short", "merged", or the settings to train one with."""
        if isinstance(model, dict):
            folder = self.trained(**model)
        else:
            folder = self.merged(0.8) if model == "merged" else getattr(self, model)
        problems = [
            {"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]}
            for row in _sums.problems(split, HELD_OUT)
        ]
        samples = sample_responses(
            str(folder), Dataset.from_list(problems), seed=self._seed, batch_size=256, progress=False, **SAMPLING
        ).to_list()
        return {
            "accuracy": [int(is_right(sample)) for sample in samples],
            "mean_tokens": [sample["num_tokens"] for sample in samples],
            "long_share": [int("<think>" in text_of(sample["completion"])) for sample in samples],
        }


def sums(args: argparse.Namespace) -> None:
    results = Results(args.output / "hybrid_cot_sums.json", TRAINING | SAMPLING)
    world = cache(lambda seed: World(args.output / "hybrid_cot" / str(seed), seed))

    def measured(model: str | Settings, split: str, seeds: Sequence[int] = SEEDS) -> dict[str, Any]:
        """Each figure as an array of (seeds, problems)."""
        runs = [results.get(f"{s}|{split}|{model}", lambda s=s: world(s).outcomes(model, split)) for s in seeds]
        return {figure: np.array([run[figure] for run in runs]) for figure in runs[0]}

    def cost(settings: Settings) -> tuple[float, float]:
        """The best setting has the fewest tokens of those that keep the accuracy."""
        long, own = (measured(model, "validation", SEEDS[:1]) for model in ("long", settings))
        loss, tokens = long["accuracy"].mean() - own["accuracy"].mean(), own["mean_tokens"].mean()
        print(f"Validation, {settings}: {-100 * loss:+.1f} points, {tokens:.1f} tokens")
        return max(loss - ALLOWED_LOSS, 0), tokens

    chosen = {name: min(grid, key=cost) for name, grid in GRIDS.items()}
    print("Chosen:", chosen)
    models: dict[str, str | Settings] = {"long": "long", "short": "short", "merged": "merged", **chosen}
    tests = {name: measured(model, "test") for name, model in models.items()}
    print_overall(tests)
    shown = {"long": tests["long"], "short": tests["short"], "plain DPO": tests[PAPER], "trained": tests[DEFAULT]}
    report_levels(shown, args.output / "hybrid_cot.png")


def print_overall(tests: dict[str, dict[str, Any]]) -> None:
    def changes(own: dict[str, Any], other: dict[str, Any]) -> list[str]:
        percent = 100 / other["mean_tokens"].mean(1, keepdims=True)
        return [
            paired_difference(100.0 * own["accuracy"], 100.0 * other["accuracy"]),
            paired_difference(percent * own["mean_tokens"], percent * other["mean_tokens"]),
        ]

    rows = []
    for name, own in tests.items():
        means = mean_and_error(100 * own["accuracy"].mean(1)), mean_and_error(own["mean_tokens"].mean(1))
        rows.append([name, *means, *changes(own, tests["long"])])
    print_table(["Model", "Accuracy, %", "Tokens", "Change in points", "Change in tokens, %"], rows)
    print("The default against plain DPO, in points and in % of tokens:", *changes(tests[DEFAULT], tests[PAPER]))


def report_levels(tests: dict[str, dict[str, Any]], picture: Path) -> None:
    """The problems take the levels in turn."""
    levels = {str(level): slice(index, None, len(_sums.LEVELS)) for index, level in enumerate(_sums.LEVELS)}
    rows = [
        {"difficulty": level, "model": name} | {figure: values[:, members].mean() for figure, values in own.items()}
        for level, members in {**levels, ALL: slice(None)}.items()
        for name, own in tests.items()
    ]
    table = (
        [f"{name}, {figure}, %", *(f"{100 * row[figure]:.1f}" for row in rows if row["model"] == name)]
        for name, figure in product(tests, ("accuracy", "long_share"))
    )
    print_table(["Digits", *levels, ALL], table)
    draw_difficulty(rows, picture)


def real(args: argparse.Namespace) -> None:
    source = load_rows(str(data_file(args.data, "gsm8k_long_short")))
    samples = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "completion": row[style], "style": style}
        | {"answer": row["answer"], "flag": row[f"{style}_correct"]}
        for row, style in product(source, ("long", "short"))
    ]
    graded = judge_responses(Dataset.from_list(samples))
    for style in ("long", "short"):
        grades = [(row["correct"], row["flag"]) for row in graded if row["style"] == style]
        print(f"{style}: {len(grades)} responses; by (our grade, the data's flag): {dict(Counter(grades))}")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = [len(tokenizer(text, verbose=False)["input_ids"]) for text in graded["completion"]]
    print("All problems:", bilevel_pairs(graded.add_column("num_tokens", sizes), Pairing(), seed=0)[1])


if __name__ == "__main__":
    run_part(__doc__, sums, real)
