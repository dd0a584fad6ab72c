"""Does fusion help? Tiny specialists, trained on the spot, each know a third of a generated world's facts.

python benchmarks/fusion.py labels       # DPO and every fusion rule, on clean and on noisy labels
python benchmarks/fusion.py unlabeled    # few labels, and many answers that have none

Three two-layer sources each know a third of 72 facts, and reach 64 to 71%. The 1,024 test pairs ask for the same facts
in unseen prompts, with true labels. Every method tries four settings on the first seed, on validation labels as noisy
as the training ones. The three seeds are three worlds. A rate of 0.01, which many choose, amplifies
rounding by several points. GOLD and token-level distillation get sources that were trained with the pivot's tokenizer,
and GOLD takes a single one. In `unlabeled`, every method takes 128 steps.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from _common import Results, mean_and_error, print_table, score_rows
from _fusion import answers_of, paired_difference, prefers_chosen, train
from _specialists import TOPICS, World, train_model, train_tokenizer
from datasets import concatenate_datasets
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

# Learning rates, and multiples of each method's usual beta. A method that has no beta gets four rates.
GRID: list[tuple[float, float]] = list(itertools.product((3e-3, 1e-2), (0.25, 1)))
RATES: list[tuple[float, float]] = [(rate, 1) for rate in (1e-3, 3e-3, 1e-2, 3e-2)]
VOCABULARIES = {"pivot": 160, **dict(zip(TOPICS, (110, 130, 200), strict=True)), "useless": 90}
DEFAULT = "InfiFPO, calibrated"
BASELINES: dict[str, dict[str, Any]] = {
    "DPO": {"loss_type": "sigmoid", "beta": 0.1},
    "Length-normalised DPO": {"loss_type": "sigmoid_norm", "beta": 2.5},
}

# From a seed, a learning rate and a multiple of beta, to a trained model.
Method = Callable[[int, float, float], Any]


class Benchmark:
    def __init__(self, output: Path, seeds: int) -> None:
        self.results, self.folder, self.seeds = Results(output, {"grid": GRID}), output.with_suffix(""), range(seeds)

    def model(self, seed: int, name: str, shares_tokenizer: bool = False) -> str:
        """The folder of the pivot, or of the source that knows the topic `name`."""
        folder = self.folder / f"{seed}-{name}{'-shared' * shares_tokenizer}"
        if not (folder / "tokenizer.json").exists():
            world, known = World(seed), name if name in TOPICS else None
            if shares_tokenizer:
                tokenizer = AutoTokenizer.from_pretrained(self.model(seed, "pivot"))
            else:
                tokenizer = train_tokenizer(world, known, VOCABULARIES[name])
            set_seed(seed)
            train_model(world, known, tokenizer, folder)
        return str(folder)

    def accuracy(self, model: Any, seed: int, start: int, count: int, flipped: float = 0.0) -> float:
        model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str) else model
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
        return fmean(prefers_chosen(score_rows(model, tokenizer, World(seed).pairs(start, count, flipped), 128)))

    def untrained(self, name: str) -> list[float]:
        models = {seed: self.model(seed, name) for seed in self.seeds}
        return [self.results.get(f"{name} {s}", self.accuracy, model, s, 1280, 1024) for s, model in models.items()]

    def run(self, name: str, method: Method, flipped: float, seed: int, point: tuple[float, float]) -> dict[str, float]:
        def measured() -> dict[str, float]:
            model = method(seed, *point)
            # Tuning sees labels as noisy as training does; the test's are true.
            validation = self.accuracy(model, seed, 768, 512, flipped)
            return {"validation": validation, "test": self.accuracy(model, seed, 1280, 1024)}

        return self.results.get(str((name, flipped, seed, *point)), measured)

    def tune(self, name: str, method: Method, flipped: float = 0.0, grid: Any = GRID) -> tuple[float, float]:
        return max(grid, key=lambda point: self.run(name, method, flipped, 0, point)["validation"])

    def test(self, name: str, method: Method, flipped: float, point: tuple[float, float]) -> list[float]:
        return [self.run(name, method, flipped, seed, point)["test"] for seed in self.seeds]

    def preference_method(
        self,
        pairs: int,
        flipped: float = 0.0,
        sources: Any = (),
        unlabeled: int = 0,
        beta: float = 2.5,
        **settings: Any,
    ) -> Method:
        def method(seed: int, rate: float, factor: float) -> Any:
            world, models = World(seed), [self.model(seed, name) for name in sources]
            answers = world.answers_without_labels(2304, unlabeled) if unlabeled else None
            options = {"learning_rate": rate, "beta": factor * beta, "per_device_train_batch_size": 32, **settings}
            rows = world.pairs(0, pairs, flipped)
            return train(self.model(seed, "pivot"), rows, models, answers, seed=seed, **options).model

        return method


def labels(benchmark: Benchmark) -> None:
    methods: dict[str, dict[str, Any]] = {DEFAULT: {"sources": TOPICS}, **BASELINES}
    methods |= {f"InfiFPO, {r}": {"sources": TOPICS, "fusion": r} for r in ("max_margin", "average", "confidence")}
    for flipped in (0.0, 0.3):
        accuracies, points = {}, {}
        for name, settings in methods.items():
            method = benchmark.preference_method(768, flipped, **settings)
            points[name] = benchmark.tune(name, method, flipped)
            accuracies[name] = benchmark.test(name, method, flipped, points[name])
        for name in (DEFAULT, "InfiFPO, max_margin"):
            more = f"{name}, with a useless source"
            settings = methods[name] | {"sources": [*TOPICS, "useless"]}
            method = benchmark.preference_method(768, flipped, **settings)
            points[more], accuracies[more] = points[name], benchmark.test(more, method, flipped, points[name])
        report(f"{flipped:.0%} of labels flipped", accuracies, points)
    print_table(["Untrained", "Accuracy, %"], [[n, mean_and_error(benchmark.untrained(n))] for n in VOCABULARIES])


def unlabeled(benchmark: Benchmark) -> None:
    from _distilling import distil, distil_with_gold

    steps = 128
    few = partial(benchmark.preference_method, 128, max_steps=steps)

    def best_source(seed: int, shares_tokenizer: bool = False) -> str:
        models = [benchmark.model(seed, topic, shares_tokenizer) for topic in TOPICS]
        return max(models, key=lambda model: benchmark.accuracy(model, seed, 0, 128))

    def best_answers(seed: int, source: str) -> Any:
        world = World(seed)
        answers = answers_of(source, world.answers_without_labels(2304, 1920))
        return concatenate_datasets([world.pairs(0, 128, 0.0), answers])

    def sft(seed: int, rate: float, factor: float) -> Any:
        settings: dict[str, Any] = {
            "learning_rate": rate,
            "per_device_train_batch_size": 32,
            "max_steps": steps,
            "seed": seed,
        }
        return train(
            benchmark.model(seed, "pivot"), best_answers(seed, best_source(seed)), loss_type="sft", **settings
        ).model

    def gold(seed: int, rate: float, factor: float) -> Any:
        source = best_source(seed, shares_tokenizer=True)
        return distil_with_gold(benchmark.model(seed, "pivot"), source, best_answers(seed, source), steps, rate, seed)

    def tokens(seed: int, rate: float, factor: float) -> Any:
        world, sources = World(seed), [benchmark.model(seed, topic, True) for topic in TOPICS]
        rows = world.pairs(0, 128, 0.0), world.answers_without_labels(2304, 1920)
        return distil(benchmark.model(seed, "pivot"), sources, *rows, steps, rate, seed)

    methods = {DEFAULT: (few(sources=TOPICS, unlabeled=1920), GRID)}
    methods |= {name: (few(**settings), GRID) for name, settings in BASELINES.items()}
    methods |= {"SFT on the best source's answers": (sft, RATES), "Token-level distillation": (tokens, RATES)}
    methods |= {"GOLD from the best source": (gold, RATES)}
    points = {name: benchmark.tune(f"128, {name}", method, grid=grid) for name, (method, grid) in methods.items()}
    accuracies = {name: benchmark.test(f"128, {name}", methods[name][0], 0.0, points[name]) for name in methods}
    report("128 labelled pairs, 1,920 unlabelled", accuracies, points)


def report(title: str, accuracies: dict[str, list[float]], points: dict[str, Any]) -> None:
    print_table(
        [title, "Accuracy, %", "The default less this", "Rate, and multiple of β"],
        [[n, mean_and_error(a), paired_difference(accuracies[DEFAULT], a), points[n]] for n, a in accuracies.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["labels", "unlabeled"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/fusion.json"))
    options = parser.parse_args()
    {"labels": labels, "unlabeled": unlabeled}[options.part](Benchmark(options.output, options.seeds))


if __name__ == "__main__":
    main()
