"""MAT-Agent beside the fixed recipe that it starts from and the best fixed recipe, on a test split.

python benchmarks/mat_agent.py yeast --data yeast.csv.gz
python benchmarks/mat_agent.py digits       # mosaics of scikit-learn's digits
python benchmarks/mat_agent.py long_tail    # generated labels, from 30% of the rows down to 1%

Yeast is Elisseeff and Weston's (NeurIPS 2001), in MULAN's version: OpenML's data set 40597, as a CSV file with a
header, 103 features and then 14 labels of 0 or 1. The last 917 rows test.

Everything is chosen on validation rows, with the first seed. MAT-Agent takes the rate that is best for the recipe that
it starts from. The best fixed recipe comes from one pass over the agents' options, and then over the rates again. A run
is tested at its epoch of best validation mAP, and at its last.
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from _common import QUIET, Results, mean_and_error, print_table
from sklearn.datasets import load_digits
from torch import nn
from transformers import PrinterCallback, ResNetConfig, ResNetForImageClassification, TrainerCallback, set_seed

from hf_optim import MATAgentConfig, MATAgentTrainer
from hf_optim.reporting.plot import draw_runs
from hf_optim.trainers.mat_agent.choices import OFFERED
from hf_optim.trainers.mat_agent.config import OPTIONS

Rows = list[dict[str, torch.Tensor]]

FIXED = {"augmentations": ["none"], "optimizers": ["adamw"], "schedules": ["cosine"], "losses": ["bce"]}
# Without weight decay `adam` is `adamw`.
EVERY_OPTION = {
    "losses": OPTIONS["losses"],
    "augmentations": OFFERED["features"],
    "optimizers": ["sgd", "radam", "lars"],
    "schedules": OPTIONS["schedules"][:-1],
}
METRICS = {"map": "mAP", "rare_map": "Rare mAP", "rare_f1": "Rare F1"}


class Task(NamedTuple):
    splits: list[Rows]  # training, validation and test
    model: Callable[[], nn.Module]
    epochs: int
    rates: tuple[float, ...]
    searched: Mapping[str, Sequence[str]] = EVERY_OPTION  # for the best fixed recipe
    masking: str = "masking"  # the challenger's first augmentation


def as_rows(name: str, inputs: np.ndarray, labels: np.ndarray) -> Rows:
    pairs = zip(torch.tensor(inputs).float(), torch.tensor(labels).float(), strict=True)
    return [{name: row, "labels": flags} for row, flags in pairs]


def yeast(file: Path) -> Task:
    table = np.loadtxt(file, delimiter=",", skiprows=1)
    features, labels = table[:, :103], table[:, 103:]
    order = np.random.default_rng(0).permutation(1500)
    parts = order[:1200], order[1200:], np.arange(1500, len(table))
    features = (features - features[parts[0]].mean(0)) / features[parts[0]].std(0)
    return Task(
        [as_rows("features", features[part], labels[part]) for part in parts],
        lambda: nn.Sequential(nn.Linear(103, 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 14)),
        epochs=40,
        rates=(1e-3, 3e-3, 1e-2),
    )


def digits() -> Task:
    """Four digits to an image, of which 7, 8 and 9 are drawn a tenth as often. No digit is in two splits."""
    images, classes = load_digits(return_X_y=True)
    generator = np.random.default_rng(0)
    splits = []
    for pool, size in zip(np.split(generator.permutation(len(images)), [1000, 1350]), (1000, 400, 1000), strict=True):
        odds = np.where(classes[pool] >= 7, 0.1, 1.0)
        tiles = generator.choice(pool, (size, 4), p=odds / odds.sum())
        mosaics = images[tiles].reshape(size, 2, 2, 8, 8).transpose(0, 1, 3, 2, 4).reshape(size, 1, 16, 16) / 16
        # ResNet's stem shrinks an image fourfold.
        splits.append(as_rows("pixel_values", mosaics.repeat(2, 2).repeat(2, 3), np.eye(10)[classes[tiles]].max(1)))
    config = ResNetConfig(
        num_channels=1, embedding_size=16, hidden_sizes=[16, 48], depths=[1, 1], layer_type="basic", num_labels=10
    )
    return Task(
        splits,
        lambda: ResNetForImageClassification(config).to(memory_format=torch.channels_last),
        epochs=30,
        rates=(1e-2, 3e-2),
        searched={"losses": ["asl"], "schedules": ["one_cycle"]},
        masking="cutout",
    )


def long_tail(seed: int = 0) -> Task:
    """Twenty labels, each a noisy function of the same 32 hidden units. The rarest has about 15 training rows."""
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(6000, 32))
    scores = np.maximum(features @ generator.normal(size=(32, 32)), 0) @ generator.normal(size=(32, 20))
    scores = scores / scores.std(0) + 0.3 * generator.normal(size=scores.shape)
    labels = scores.argsort(0).argsort(0) >= len(scores) * (1 - np.geomspace(0.3, 0.01, 20))
    return Task(
        [as_rows("features", features[part], labels[part]) for part in np.split(np.arange(6000), [1536, 2304])],
        lambda: nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 20)),
        epochs=15,
        rates=(3e-3, 1e-2, 3e-2),
        searched={agent: EVERY_OPTION[agent] for agent in ("losses", "augmentations")},
    )


class BestEpoch(TrainerCallback):
    """`load_best_model_at_end` without the disk."""

    map = 0.0

    def on_evaluate(self, *args: Any, metrics: dict[str, float], model: nn.Module, **kwargs: Any) -> None:
        if metrics.get("eval_map", 0.0) > self.map:
            self.map, self.weights = metrics["eval_map"], copy.deepcopy(model.state_dict())


def run(task: Task, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    set_seed(seed)
    train, validation, test = task.splits
    sizes: dict[str, Any] = {
        "per_device_train_batch_size": 64,
        "per_device_eval_batch_size": 512,
        "num_train_epochs": task.epochs,
    }
    with tempfile.TemporaryDirectory() as folder:
        args = MATAgentConfig(folder, seed=seed, logging_strategy="epoch", **sizes, **QUIET, **settings)
        best = BestEpoch()
        trainer = MATAgentTrainer(task.model(), args, train_dataset=train, eval_dataset=validation, callbacks=[best])
        trainer.remove_callback(PrinterCallback)
        start = time.process_time()
        trainer.train()
        result = {"seconds": time.process_time() - start, "validation": best.map, "log": trainer.state.log_history[:]}
        extra = max(entry.get("agents/extra_steps", 0) for entry in result["log"])
        result |= {"cost": 1 + extra / trainer.state.max_steps, "decisions": trainer.decisions}
        result |= trainer.evaluate(test, metric_key_prefix="last")
        trainer.model.load_state_dict(best.weights)
        trainer.evaluate()  # for these weights' thresholds
        return result | trainer.evaluate(test, metric_key_prefix="best")


def compare(task: Task, results: Results, seeds: int, variants: bool) -> dict[str, list[dict[str, Any]]]:
    def outcome(settings: dict[str, Any], seed: int = 0) -> dict[str, Any]:
        return results.get(f"{sorted(settings.items())} seed {seed}", run, task, settings, seed)

    best_of: Callable[..., dict[str, Any]] = partial(max, key=lambda settings: outcome(settings)["validation"])
    start = best_of(FIXED | {"learning_rate": rate} for rate in task.rates)
    best = best_of([start, start | {"augmentations": [task.masking], "losses": ["asl"]}])
    for agent, names in task.searched.items():
        best = best_of([best, *(best | {agent: [name]} for name in names)])
    best = best_of(best | {"learning_rate": rate} for rate in task.rates)
    default = {"learning_rate": start["learning_rate"]}
    chosen = {"Starting recipe": start, "Best fixed recipe": best, "MAT-Agent": default}
    if variants:
        chosen |= {"Without tries": default | {"try_budget": 0}, "Bandits": default | {"method": "bandit"}}
    for name, settings in chosen.items():
        print(f"{name}: {settings}")
    return {name: [outcome(settings, seed) for seed in range(seeds)] for name, settings in chosen.items()}


def report(runs: dict[str, list[dict[str, Any]]]) -> None:
    def percent(values: list[float], form: str = ".1f") -> str:
        values = [100 * value for value in values]
        return mean_and_error(values, form) if len(values) > 1 else f"{values[0]:{form}}"

    columns = {f"best_{key}": title for key, title in METRICS.items()} | {"last_map": "mAP, last epoch"}
    rows = [
        [
            name,
            *(percent([result[key] for result in results]) for key in columns),
            percent([a["best_map"] - b["best_map"] for a, b in zip(runs["MAT-Agent"], results, strict=True)], "+.1f"),
            f"{statistics.fmean(result['cost'] for result in results):.1f}",
            f"{statistics.fmean(result['seconds'] for result in results):.1f}",
        ]
        for name, results in runs.items()
    ]
    print_table(["Test rows", *columns.values(), "MAT-Agent's lead in mAP", "Steps, in runs", "CPU s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["yeast", "digits", "long_tail"])
    parser.add_argument("--data", type=Path, help="Yeast's file")
    parser.add_argument("--seeds", type=int, help="by default 5 for Yeast, and else 3")
    parser.add_argument(
        "--variants", action="store_true", help="also run the challenger without tries, and the bandits"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if options.task == "yeast" and options.data is None:
        parser.error("yeast needs --data")
    task = yeast(options.data) if options.task == "yeast" else digits() if options.task == "digits" else long_tail()
    results = Results(options.output / f"mat_agent_{options.task}.json", {"epochs": task.epochs, "rates": task.rates})
    runs = compare(task, results, options.seeds or (5 if options.task == "yeast" else 3), options.variants)
    report(runs)
    draw_runs(
        {f"MAT-Agent, {options.task}": runs["MAT-Agent"][0]["log"]}, options.output / f"mat_agent_{options.task}.png"
    )


if __name__ == "__main__":
    main()
