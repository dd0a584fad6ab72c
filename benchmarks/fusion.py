"""Does fusion help? The pivot, DPO, length-normalised DPO and the three fusion rules, on held-out rows.

    python benchmarks/fusion.py                  # tiny specialists trained on the spot, tuned, three seeds
    python benchmarks/fusion.py --data FOLDER    # real models on real pairs, one run each

Both DPO baselines run on InfiFPOTrainer with the pivot as only source, which the tests show to be TRL's DPO.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from _common import MODEL, QUIET, Results, load_split, mean_and_error, print_table, score_rows, short_rows
from _specialists import TOPICS, World, train_model
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed

from hf_optim import InfiFPOConfig, InfiFPOTrainer

METHODS: dict[str, dict[str, Any]] = {
    "DPO": {"loss_type": "sigmoid", "beta": 0.1},
    "Length-normalised DPO": {"beta": 2.5},
    **{f"InfiFPO, {rule}": {"fusion": rule, "beta": 2.5} for rule in ("max_margin", "average", "confidence")},
}
SEEDS = (0, 1, 2)
FLIPPED = (0.0, 0.3)
# Learning rates, and multiples of each method's usual beta.
GRID = list(itertools.product((1e-3, 3e-3, 1e-2), (0.25, 1)))
REAL_SOURCES = ["HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"]

Scores = dict[str, list[float]]


def train(method: str, pivot: str, sources: list[str], rows: Dataset, **settings: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        settings = {**QUIET, **METHODS[method], "activation_checkpointing": False, "warmup_steps": 0.1, **settings}
        trainer = InfiFPOTrainer(
            pivot,
            args=InfiFPOConfig(folder, **settings),
            train_dataset=rows,
            source_models=sources if "fusion" in settings else [pivot],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer.model


def prefers_chosen(scores: Scores, reference: Scores | None = None) -> list[float]:
    """100 for each pair whose chosen answer has the higher log-probability per token, or gained more of it."""
    values = torch.tensor(scores["logps"]) - torch.tensor(reference["logps"] if reference else 0.0)
    chosen, rejected = (values / torch.tensor(scores["num_tokens"])).view(-1, 2).T
    return (100.0 * (chosen > rejected)).tolist()


def score_saved(name: str, rows: Dataset) -> Scores:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return score_rows(model, AutoTokenizer.from_pretrained(name), rows)


def specialists(output: Path) -> None:
    results = Results(output, {"grid": GRID})
    vocabularies = {"pivot": 160, **dict(zip(TOPICS, (110, 130, 200), strict=True))}

    def model_folder(seed: int, name: str) -> str:
        folder = output.with_suffix("") / f"{seed}-{name}"
        if not (folder / "tokenizer.json").exists():
            set_seed(seed)
            train_model(World(seed), None if name == "pivot" else name, vocabularies[name], folder)
        return str(folder)

    def run(method: str, flipped: float, seed: int, rate: float, factor: float) -> dict[str, float]:
        world, pivot = World(seed), model_folder(seed, "pivot")
        sources = [model_folder(seed, topic) for topic in TOPICS]
        settings = {"learning_rate": rate, "beta": factor * METHODS[method]["beta"], "seed": seed}
        model = train(method, pivot, sources, world.pairs(0, 768, flipped), per_device_train_batch_size=32, **settings)
        # Tuning sees labels as noisy as training does; the test's are true.
        splits = {"validation": world.pairs(768, 512, flipped), "test": world.pairs(1280, 1024, 0.0)}
        tokenizer = AutoTokenizer.from_pretrained(pivot)
        return {name: fmean(prefers_chosen(score_rows(model, tokenizer, rows, 128))) for name, rows in splits.items()}

    def cached_run(*key: Any) -> dict[str, float]:
        return results.get(str(key), run, *key)

    def untrained(seed: int, name: str) -> float:
        return fmean(prefers_chosen(score_saved(model_folder(seed, name), World(seed).pairs(1280, 1024, 0.0))))

    table = []
    for name in vocabularies:
        accuracy = mean_and_error([results.get(f"{name} {seed}", untrained, seed, name) for seed in SEEDS])
        table.append(["Pivot" if name == "pivot" else f"Source that knows {name}", *[accuracy] * len(FLIPPED)])
    for method in METHODS:
        table.append([method])
        for flipped in FLIPPED:
            tuned = {point: cached_run(method, flipped, SEEDS[0], *point)["validation"] for point in GRID}
            rate, factor = max(tuned, key=tuned.__getitem__)
            accuracy = mean_and_error([cached_run(method, flipped, seed, rate, factor)["test"] for seed in SEEDS])
            table[-1].append(f"{accuracy} (lr {rate:g}, β {factor * METHODS[method]['beta']:g})")
    print_table(["Test accuracy, %", *(f"{share:.0%} of labels flipped" for share in FLIPPED)], table)


def real_models(options: argparse.Namespace, output: Path) -> None:
    results = Results(output, {name: getattr(options, name) for name in ("set", "max_tokens", "rows", "learning_rate")})
    pool = short_rows(load_split(options.data, options.set, "train"), MODEL, options.max_tokens).shuffle(seed=0)
    rows = pool.select(range(options.rows))
    # The validation file has too few short rows, so the held-out ones are other conversations of the train file.
    seen = {str(row["prompt"][:1]) for row in rows}
    held_out = pool.filter(lambda row: str(row["prompt"][:1]) not in seen).take(options.rows)

    def run(method: str) -> Scores:
        model = train(method, MODEL, REAL_SOURCES, rows, learning_rate=options.learning_rate, num_train_epochs=1)
        return score_rows(model, AutoTokenizer.from_pretrained(MODEL), held_out)

    pivot = results.get("Pivot", score_saved, MODEL, held_out)
    table = [["Pivot", mean_and_error(prefers_chosen(pivot)), ""]]
    for method in METHODS:
        scores = results.get(method, run, method)
        table.append([method, mean_and_error(prefers_chosen(scores)), mean_and_error(prefers_chosen(scores, pivot))])
    print_table([f"{len(held_out)} held-out pairs", "Preference accuracy, %", "Reward accuracy per token, %"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with SET_train.*, in conversational form")
    parser.add_argument("--set", default="pairwise_hh_helpful")
    parser.add_argument("--max_tokens", type=int, default=150)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    if options.data:
        real_models(options, options.output or Path("runs/benchmarks/fusion_real.json"))
    else:
        specialists(options.output or Path("runs/benchmarks/fusion.json"))


if __name__ == "__main__":
    main()
