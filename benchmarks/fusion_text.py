"""Fusion on real text, from few labels and many answers that have none.

python benchmarks/fusion_text.py reviews      # sources tuned on the spot; tuned, several seeds
python benchmarks/fusion_text.py questions    # SmolLM2-1.7B as it is; one run

A review and " It was" go on with " great" or " terrible". Each source is tuned on 1,536 rows of its own, and the
pivot's top three blocks learn. InfiFPO and SFT take one epoch over all rows, and DPO four over 128 labels or two over
1,024. Each tries four settings (two with 1,024 labels) on 400 validation rows, and the test has 1,000. `questions` has
128 labelled pairs, 64 unlabelled questions, 32 steps and 400 test pairs.
"""

import argparse
import itertools
import random
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from _common import MODEL, Results, mean_and_error, print_table, score_rows
from _data import DATA_HELP
from _fusion import answers_of, paired_difference, prefers_chosen, source_scores, train
from _fusion_text import as_pairs, load_model, read_questions, read_reviews, tune_source, without_labels
from datasets import Dataset, concatenate_datasets
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from hf_optim import survey_sources

PIVOT = "EleutherAI/pythia-70m"
SOURCES = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
SOURCE_ROWS, POOL_ROWS, VALIDATION_ROWS = 1536, 2048, 400
SEEDS, MORE_SEEDS = 3, 8  # DPO on 128 labels varies much with their draw
# Both answers have one word and the end token, so the averaged loss at β is plain DPO at β / 2.
GRID = [{"learning_rate": rate, "beta": beta} for rate, beta in itertools.product((1e-4, 4e-4), (0.5, 2.5))]
RATES = [{"learning_rate": rate} for rate in (5e-5, 1e-4, 2e-4, 4e-4)]
FUSION = "InfiFPO, with unlabelled rows"

Rows = list[dict[str, Any]]


def is_right(model: Any, pairs: Dataset) -> list[float]:
    return prefers_chosen(score_rows(model, AutoTokenizer.from_pretrained(model.name_or_path), pairs, 32))


def reviews(data: Path | None, output: Path) -> None:
    results, folder = Results(output, {"pivot": PIVOT}), output.with_suffix("")
    rows = read_reviews(data, "train")
    sources = [str(folder / Path(name).name) for name in SOURCES]
    for index, (name, source) in enumerate(zip(SOURCES, sources, strict=True)):
        if not Path(source, "tokenizer.json").exists():
            tune_source(name, rows[index * SOURCE_ROWS :][:SOURCE_ROWS], Path(source))
    rows = rows[len(SOURCES) * SOURCE_ROWS :]
    pool, validation = rows[:POOL_ROWS], as_pairs(rows[POOL_ROWS:][:VALIDATION_ROWS])
    test = as_pairs(read_reviews(data, "validation"))

    def draw(labels: int, seed: int) -> tuple[Rows, Rows]:
        order = random.Random(seed).sample(pool, len(pool))
        return order[:labels], order[labels:]

    def dpo(model: Any, labelled: Rows, others: Rows, **settings: Any) -> None:
        epochs = 4 if len(labelled) < 512 else 2
        train(model, as_pairs(labelled), loss_type="sigmoid_norm", num_train_epochs=epochs, **settings)

    def fusion(model: Any, labelled: Rows, others: Rows, **settings: Any) -> None:
        train(model, as_pairs(labelled), sources, without_labels(others), num_train_epochs=1, **settings)

    def sft(model: Any, labelled: Rows, others: Rows, **settings: Any) -> None:
        accuracies = [source.accuracy for source in survey_sources(PIVOT, sources, as_pairs(labelled)).sources]
        best = sources[accuracies.index(max(filter(None, accuracies)))]
        pairs = concatenate_datasets([as_pairs(labelled), answers_of(best, without_labels(others))])
        train(model, pairs, loss_type="sft", num_train_epochs=1, **settings)

    def tuned(
        method: Callable[..., None], labels: int, grid: list[dict[str, float]], seeds: int
    ) -> tuple[list[Any], Any]:
        def trained(seed: int, settings: dict[str, float]) -> Any:
            model = load_model(PIVOT, 1 / 2)
            file = folder / f"{method.__name__}-{labels}-{seed}-{list(settings.values())}.safetensors"
            if not file.exists():
                method(model, *draw(labels, seed), seed=seed, per_device_train_batch_size=16, **settings)
                save_file(
                    {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}, file
                )
            model.load_state_dict(load_file(file), strict=False)
            return model

        def measured(pairs: Dataset, seed: int, settings: dict[str, float]) -> list[float]:
            key = str((method.__name__, labels, seed, settings, "test" if pairs is test else "validation"))
            return results.get(key, lambda: is_right(trained(seed, settings), pairs))

        best = max(grid, key=lambda settings: fmean(measured(validation, 0, settings)))
        return [measured(test, seed, best) for seed in range(seeds)], best

    for labels in (128, 1024):
        grid = GRID if labels == 128 else GRID[::2]  # these runs are longer, so only the rate is tuned
        seeds = MORE_SEEDS if labels == 128 else SEEDS
        methods = {FUSION: (fusion, grid, seeds), "DPO": (dpo, grid, seeds)}
        methods |= {"SFT on the best source's answers": (sft, RATES, SEEDS)} if labels == 128 else {}
        arms = {name: tuned(method, labels, grid, seeds) for name, (method, grid, seeds) in methods.items()}
        print_table(
            [f"{labels} labels", "Accuracy, %", "InfiFPO less this", "Settings"],
            [
                [
                    name,
                    mean_and_error(list(map(fmean, right))),
                    paired_difference(arms[FUSION][0][: len(right)], right),
                    settings,
                ]
                for name, (right, settings) in arms.items()
            ],
        )
    print(f"\nUntrained: {fmean(results.get('pivot', lambda: is_right(load_model(PIVOT, 1), test))):.1f}%")
    for seed in range(SEEDS):
        labelled = draw(128, seed)[0]
        print(f"\nSeed {seed}. {survey_sources(PIVOT, sources, as_pairs(labelled))}")
        print(
            f"With their scores shuffled. {survey_sources(PIVOT, None, with_shuffled_scores(labelled, sources, seed))}"
        )


def with_shuffled_scores(rows: Rows, sources: list[str], seed: int) -> Dataset:
    """Pairs that carry, for each of the two words, the sources' scores of another review."""
    scores = torch.stack([source_scores(name, without_labels(rows)) for name in sources], 2)
    scores = scores[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
    pairs, answers = as_pairs(rows), torch.tensor([row["answer"] for row in rows])
    for side, word in (("chosen", answers), ("rejected", 1 - answers)):
        for kind, prefix in enumerate(("fuse", "fuse_mean")):
            pairs = pairs.add_column(f"{prefix}_{side}_logps", scores[range(len(rows)), word, :, kind].tolist())
    return pairs


def questions(data: Path | None, output: Path) -> None:
    results, source = Results(output, {"pivot": MODEL}), "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    rows = read_questions(data, "train")
    pairs, others = as_pairs(rows[:128]), without_labels(rows[128:192])
    test = as_pairs(read_questions(data, "validation")[:400])
    print(survey_sources(MODEL, [source], pairs))

    def trained(*inputs: Any, **settings: Any) -> list[float]:
        settings |= {"learning_rate": 1e-4, "max_steps": 32, "loss_type": "sigmoid_norm", "beta": 2.5}
        return is_right(train(load_model(MODEL, 1 / 3), pairs, *inputs, **settings).model, test)

    arms = {
        "Untrained": results.get("Untrained", lambda: is_right(load_model(MODEL, 1), test)),
        "Length-normalised DPO": results.get("DPO", trained),
        FUSION: results.get(FUSION, trained, [source], others),
    }
    print_table(
        ["Model", "Accuracy, %", "InfiFPO less this"],
        [[name, f"{fmean(right):.1f}", paired_difference([arms[FUSION]], [right])] for name, right in arms.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["reviews", "questions"])
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    output = options.output or Path(f"runs/benchmarks/fusion_{options.part}.json")
    {"reviews": reviews, "questions": questions}[options.part](options.data, output)


if __name__ == "__main__":
    main()
