"""PRO, KTO and DPO on film reviews. A review's first word is the prompt, and positive reviews are the desired ones."""

import random
from collections import defaultdict
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np
from _common import QUIET, Results, print_table, score_rows
from _data import read_rows
from _review_model import pretrain
from datasets import Dataset, concatenate_datasets
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import DPOConfig, KTOConfig, KTOTrainer

from hf_optim import DPOTrainer, PROConfig, PROTrainer
from hf_optim.trainers.stratified import StratifiedSampler

Row = dict[str, Any]
Settings = dict[str, Any]


class CachedKTOTrainer(KTOTrainer):
    """TRL's, but its trials share the reference's scores. Its own cache is lost whenever a setting changes."""

    scores: ClassVar[dict[tuple[int, ...], Dataset]] = {}

    def _precompute_ref_logps(self, dataset: Dataset, name: str, batch_size: int) -> Dataset:
        key = (self.args.seed, *dataset["label"])
        if key not in self.scores:
            scored = super()._precompute_ref_logps(dataset, name, batch_size)
            self.scores[key] = scored.select_columns(["ref_logps", "ref_KL_logps"])
        return concatenate_datasets([dataset, self.scores[key]], axis=1)


METHODS = {"PRO": (PROTrainer, PROConfig), "KTO": (CachedKTOTrainer, KTOConfig), "DPO": (DPOTrainer, DPOConfig)}
# The numbers of desired and undesired rows.
COUNTS = {"50%": (600, 600), "10%": (200, 1800), "2%": (72, 3528), "98%": (3528, 72)}
PAIRS, BATCH, VALIDATION_ROWS = 1200, 16, 1000
SEEDS, TRIALS = (0, 1, 2), 6
TRAINING = {**QUIET, "bf16": False, "activation_checkpointing": False, "num_train_epochs": 1, "warmup_steps": 0.1}


def as_feedback(reviews: list[Row]) -> list[Row]:
    parts = [(*review["text"].partition(" "), review["label"]) for review in reviews]
    return [{"prompt": first, "completion": f" {rest}", "label": label} for first, _, rest, label in parts if rest]


def binary_rows(pool: list[Row], desired: int, undesired: int, seed: int) -> list[Row]:
    generator = random.Random(seed)
    positive, negative = ([row for row in pool if row["label"] == label] for label in (True, False))
    return generator.sample(positive, desired) + generator.sample(negative, undesired)


def paired_rows(pool: list[Row], seed: int) -> list[Row]:
    """A positive and a negative review that start with the same word. None is used twice."""
    generator = random.Random(seed)
    sides: dict[str, dict[bool, list[Any]]] = defaultdict(lambda: {True: [], False: []})
    for row in generator.sample(pool, len(pool)):
        sides[row["prompt"]][row["label"]].append(row["completion"])
    pairs = [
        {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        for prompt, texts in sides.items()
        for chosen, rejected in zip(texts[True], texts[False], strict=False)
    ]
    return generator.sample(pairs, PAIRS)


def settings_at(beta_steps: int, rate_steps: int) -> Settings:
    values = {"beta": 0.1 * 10 ** (beta_steps / 2), "learning_rate": 2e-4 * 10 ** (rate_steps / 2)}
    return {name: float(f"{value:.2g}") for name, value in values.items()}


class Experiment:
    """Trains each run once, and compares the runs on the validation or the test reviews."""

    def __init__(self, data: Path | None, output: Path) -> None:
        self.results = Results(output, {"counts": COUNTS, "pairs": PAIRS, "batch": BATCH})
        self.folder = output.with_suffix("")
        self.model = str(self.folder / "model")
        reviews, test = (read_rows(data, "rt_polarity", name) for name in ("train", "validation"))
        validation, pool = reviews[:VALIDATION_ROWS], reviews[VALIDATION_ROWS:]
        if not Path(self.model, "tokenizer.json").exists():
            pretrain([review["text"] for review in pool], Path(self.model))
        self.pool, self.splits = as_feedback(pool), {"validation": as_feedback(validation), "test": as_feedback(test)}
        self.reference = self.results.get("reference", self.score, AutoModelForCausalLM.from_pretrained(self.model))

    def score(self, model: Any) -> dict[str, list[float]]:
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        return {
            name: score_rows(model, tokenizer, Dataset.from_list(rows))["logps"] for name, rows in self.splits.items()
        }

    @patch("trl.trainer.utils._use_triton", lambda device: True)  # so that TRL skips padding, as it does on a GPU
    def train(self, task: str, method: str, seed: int, settings: Settings) -> dict[str, list[float]]:
        rows = paired_rows(self.pool, seed) if task == "pairs" else binary_rows(self.pool, *COUNTS[task], seed)
        if method == "KTO":
            desired, undesired = COUNTS[task]
            settings = {"desirable_weight": undesired / desired, "precompute_ref_log_probs": True, **settings}
            # KTO shuffles its rows once and then reads them in turn. They must come out of that in PRO's order.
            ordered = [rows[index] for index in StratifiedSampler([row["label"] for row in rows], BATCH, seed)]
            shuffle = Dataset.from_dict({"place": range(len(rows))}).shuffle(seed=seed)["place"]
            rows = [ordered[place] for place in np.argsort(list(shuffle))]
        trainer_class, config_class = METHODS[method]
        args = config_class(
            str(self.folder / "run"), per_device_train_batch_size=BATCH, seed=seed, **TRAINING, **settings
        )
        trainer = trainer_class(self.model, args=args, train_dataset=Dataset.from_list(rows))
        if method == "KTO":
            assert list(trainer.train_dataset["label"]) == [row["label"] for row in ordered]
        trainer.model.get_input_embeddings().requires_grad_(False)  # as under LoRA
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return self.score(trainer.model)

    def changes(self, split: str, task: str, method: str, seed: int, settings: Settings) -> np.ndarray:
        """Each review's gain in log-probability, which is its reward but for β."""
        run = self.results.get(f"{task}, {method}, seed {seed}, {settings}", self.train, task, method, seed, settings)
        return np.subtract(run[split], self.reference[split])

    def measure(self, split: str, task: str, changes: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
        """The accuracy in %, and the mean gain of the positive and of the negative reviews.

        Accuracy is how often a positive review gains more than a negative one: the AUC or, on pairs, the share among
        those with the same prompt. `counts` says how often a bootstrap sample holds each review.
        """
        labels, prompts = (np.array([row[name] for row in self.splits[split]]) for name in ("label", "prompt"))
        counts = np.ones(len(labels)) if counts is None else counts
        weights = np.outer(counts[labels], counts[~labels])
        if task == "pairs":
            prompts = np.unique(prompts, return_inverse=True)[1]
            weights *= prompts[labels, None] == prompts[~labels]
        accuracy = 100 * np.average(changes[labels, None] > changes[~labels], weights=weights)
        return np.array([accuracy, *(np.average(changes[side], weights=counts[side]) for side in (labels, ~labels))])

    def validate(self, task: str, method: str, seed: int, settings: Settings) -> np.ndarray:
        return self.measure("validation", task, self.changes("validation", task, method, seed, settings))

    def search(self, task: str, method: str) -> list[Settings]:
        """The trials, best first: β at 0.1, 1 and 10, and then neighbours of the best so far."""
        accuracies: dict[tuple[int, int], float] = {}
        coming = [(0, 0), (2, 0), (4, 0)]
        for _ in range(TRIALS):
            point = coming.pop(0)
            accuracies[point] = self.validate(task, method, SEEDS[0], settings_at(*point))[0]
            ranked = sorted(accuracies, key=accuracies.__getitem__, reverse=True)
            neighbours = [(a + i, b + j) for a, b in ranked for i, j in ((0, 1), (0, -1), (1, 0), (-1, 0))]
            coming = coming or [next(neighbour for neighbour in neighbours if neighbour not in accuracies)]
        return [settings_at(*point) for point in ranked]

    def test(self, task: str, method: str, settings: Settings) -> np.ndarray:
        """The measures, and then those of bootstrap samples of seeds and reviews, which are the same for every arm."""
        runs = [self.changes("test", task, method, seed, settings) for seed in SEEDS]
        generator, size = np.random.default_rng(0), len(runs[0])
        samples: list[tuple[Any, Any]] = [(range(len(runs)), None)]
        for _ in range(1000):
            samples.append((generator.choice(len(runs), len(runs)), generator.multinomial(size, [1 / size] * size)))
        return np.array(
            [np.mean([self.measure("test", task, runs[run], counts) for run in drawn], 0) for drawn, counts in samples]
        )


def with_interval(values: np.ndarray, form: str) -> str:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:{form}} ({low:{form}} to {high:{form}})"


def alphas(data: Path | None, output: Path) -> None:
    """What each α gives on the validation reviews, with a draw of rows that `quality` does not use."""
    experiment, values, table = Experiment(data, output), (2.5, 5, 10, 20), []
    settings = {"beta": 0.1, "learning_rate": 5e-4}
    for task in ("10%", "2%", "98%"):
        measures = [experiment.validate(task, "PRO", len(SEEDS), {**settings, "alpha": alpha}) for alpha in values]
        table.append([task, *(f"{auc:.1f}, {gain:+.1f}" for auc, gain, _ in measures)])
    print_table(["Desired", *(f"α {alpha}" for alpha in values)], table)


def quality(data: Path | None, output: Path) -> None:
    experiment, table = Experiment(data, output), []
    for task in ("50%", "10%", "2%", "pairs"):
        baseline = "DPO" if task == "pairs" else "KTO"
        arms = {}
        for method in (baseline, "PRO"):
            trials = experiment.search(task, method)
            arms[method] = method, trials[0]
            held = [trial for trial in trials if experiment.validate(task, method, SEEDS[0], trial)[1] >= 0]
            if task == "pairs" and held and held[0] != trials[0]:
                arms[f"{method}, best without a fall"] = method, held[0]
        tests = {name: experiment.test(task, *arm) for name, arm in arms.items()}
        for name, found in tests.items():
            lead = "" if name == baseline else with_interval((found - tests[baseline])[:, 0], "+.1f")
            tuned = [arms[name][1][option] for option in ("beta", "learning_rate")]
            gains = with_interval(found[:, 1], "+.2f"), f"{found[0, 2]:+.2f}"
            table.append([task, name, *tuned, with_interval(found[:, 0], ".1f"), lead, *gains])
    header = ["Desired", "Method", "β", "Rate", "Accuracy, %", "Less the baseline's", "Δ log p, chosen", "rejected"]
    print_table(header, table)
