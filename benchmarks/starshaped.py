"""The starshaped classifier beside scikit-learn's. Seconds are those of one processor thread.

example  the paper's noisy star in the disc, the cost of the exact fit, and the pictures
real     in-domain detection on sentence embeddings, beside an RBF SVC

`real` embeds the first 32 tokens of 300 texts from each source with all-MiniLM-L6-v2. Each source in turn is the
domain, against as many texts from the others: 300 rows to train, 120 to choose among four settings of each model, and
180 to test. PCA gives the dimensions. `example` flips a tenth of 500 labels, so 90% is its ceiling, and takes ten
seeds.
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _common import Results, mean_and_error, print_table
from _data import data_file
from _sweep import run_part
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from transformers import AutoModel, AutoTokenizer

from hf_optim.data.load import load_rows
from hf_optim.solvers import common
from hf_optim.solvers.starshaped import Fan, StarshapedClassifier, plot_landscape, plot_rate_path, plot_star

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# By name, the data set, its split and its column.
DOMAINS = {
    "GSM8K": ("gsm8k", "validation", "prompt"),
    "MATH": ("math500", "", "prompt"),
    "SST-2": ("sst2", "validation", "sentence"),
    "RTE": ("rte", "train", "premise"),
    "UltraFeedback": ("pairwise_ultrafeedback", "train", "prompt"),
    "TinyStories": ("tinystories", "validation", "text"),
    "WikiText-2": ("wikitext2", "train", "text"),
}
TEXTS, TOKENS, SEEDS = 300, 32, 3
PARTS = slice(0, 150), slice(150, 210), slice(210, 300)
DIMENSIONS = (2, 8, 32, 384)
Rows = tuple[NDArray[np.float64], NDArray[Any]]


def disc(count: int, seed: int) -> Rows:
    """Uniform points, labelled by an 8-ray star, with a tenth of the labels flipped."""
    rng = np.random.default_rng(seed)
    radii, angles = np.sqrt(rng.random(count)), 2 * np.pi * rng.random(count)
    points = radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    is_outside = Fan.regular(8).coefficients(points) @ (1 / np.tile([0.9, 0.35], 4)) > 1
    return points, (is_outside ^ (rng.random(count) < 0.1)).astype(int)


def plain_star(fan: Any = 8, **options: Any) -> StarshapedClassifier:
    return StarshapedClassifier(fan, center="origin", whiten=False, **options)


def on_the_disc(seed: int) -> dict[str, list[float]]:
    models = {
        "Star, λ = 0.83": plain_star(rate=0.83),
        "Star, λ with the fewest training errors": plain_star(),
        "RBF SVC": SVC(),
        "RBF SVC, C = 100": SVC(C=100),
        "ReLU network, 5 and 2 units": MLPClassifier((5, 2), solver="lbfgs", random_state=seed),
        "Logistic regression": LogisticRegression(),
    }
    train, test = disc(500, seed), disc(2000, 1000 + seed)
    return {name: [model.fit(*train).score(*train), model.score(*test)] for name, model in models.items()}


def exactly(count: int, seed: int) -> list[Any]:
    train, test = disc(count, seed), disc(2000, 1000 + seed)
    exact: Any = plain_star(loss="zero_one", max_seconds=30, progress=False).fit(*train)
    result, accuracy, likelihood = exact.result_, exact.score(*test), plain_star().fit(*train)
    errors = int((likelihood.predict(train[0]) != train[1]).sum())
    return [result.value, result.lower_bound, f"{result.seconds:.2f}", errors, accuracy, likelihood.score(*test)]


def example(args: argparse.Namespace) -> None:
    results = Results(args.output / "starshaped_disc.json", {})
    runs = [results.get(f"disc|{seed}", on_the_disc, seed) for seed in range(10)]
    rows = ([name, *(mean_and_error([100 * run[name][part] for run in runs]) for part in (0, 1))] for name in runs[0])
    print_table(["Model", "Training accuracy, %", "Held-out accuracy, %"], rows)
    header = ["Points", "Errors", "Lower bound", "Seconds", "Likelihood's errors", "Held-out accuracy", "Likelihood's"]
    print_table(header, [[count, *results.get(f"exact|{count}", exactly, count, 0)] for count in (50, 100, 200, 500)])
    draw().savefig(args.output / "starshaped.png", dpi=66)


def draw() -> Figure:
    figure = Figure(figsize=(10, 8), layout="constrained")
    (star, errors), landscapes = figure.subplots(2, 2)
    rows = disc(500, 0)
    fitted = plain_star().fit(*rows)
    plot_star(fitted, *rows, ax=star).set(title="The star in the disc", aspect="equal")
    plot_rate_path(fitted, *rows, rates=np.linspace(0.2, 2.5, 200), ax=errors).set(
        title="Its errors as the rate varies"
    )
    line = np.array([[-4], [-3], [-2], [-1], [1], [2], [3], [4]]), [0, 1, 1, 1, 1, 1, 0, 0]
    fitted = plain_star(Fan([[-1], [1]]), rate=1.0).fit(*line)
    for axes, loss, title in zip(landscapes, ("zero_one", "likelihood"), ("0/1 loss", "likelihood"), strict=True):
        plot_landscape(fitted, *line, loss=loss, ax=axes).set(title=f"Eight points on a line: {title}")
        plot_rate_path(fitted, *line, rates=[0.4, 0.5, 1, 2], rays=(0, 1), ax=axes)
    return figure


@torch.no_grad()
def embed(data: Path | None) -> NDArray[np.float64]:
    """Of shape (domains, texts, 384): the normalised mean over the tokens of distinct texts."""
    model, tokenizer, embeddings = AutoModel.from_pretrained(ENCODER), AutoTokenizer.from_pretrained(ENCODER), []
    for name, split, column in DOMAINS.values():
        cells = load_rows(str(data_file(data, name, split)))[:][column]
        lines = (line for cell in cells for line in (cell.splitlines() if column == "text" else [cell]))
        distinct = list({" ".join(line.split()[:12]): line for line in lines if len(line.split()) >= 8}.values())
        texts = [distinct[index] for index in np.random.default_rng(0).choice(len(distinct), TEXTS, replace=False)]
        for start in range(0, TEXTS, 50):
            options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
            batch = tokenizer(texts[start : start + 50], **options)
            embeddings.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(embeddings)).view(len(DOMAINS), TEXTS, -1).double().numpy()


def splits(embeddings: NDArray[np.float64], domain: int, is_new: bool, seed: int) -> Iterator[Rows]:
    """Balanced training, validation and test rows. If `is_new`, the test's outsiders come from two unseen domains."""
    rng = np.random.default_rng([seed, domain])
    shuffled = embeddings[:, rng.permutation(TEXTS)]
    others = rng.permutation(np.delete(np.arange(len(DOMAINS)), domain))
    for part, sources in zip(PARTS, (others[2:], others[2:], others[:2]) if is_new else [others] * 3, strict=True):
        inside, outside = shuffled[domain, part], rng.permutation(np.concatenate(shuffled[sources, part]))
        yield np.r_[inside, outside[: len(inside)]], np.repeat([False, True], len(inside))


def candidates(points: NDArray[np.float64]) -> dict[str, list[Any]]:
    """Four settings each. The star is left out where it would have more rays than points."""
    gamma = 1 / points.var(0).sum()
    stars = [StarshapedClassifier(whiten=whiten, ridge=ridge) for whiten, ridge in product((True, False), (0, 1))]
    return ({"Star": stars} if 2 * points.shape[1] < len(points) else {}) | {
        "RBF SVC": [SVC(C=c, gamma=factor * gamma) for c, factor in product((1, 10), (1, 3))],
        "Logistic regression": [LogisticRegression(C=c) for c in (1, 10, 100, 1000)],
    }


def detect(embeddings: NDArray[np.float64], is_new: bool, seed: int) -> dict[str, list[float]]:
    """For each method and dimension, the mean test accuracy over the domains, and the seconds of a fit."""
    found: dict[str, list[tuple[float, float]]] = {}
    for domain in range(len(DOMAINS)):
        parts = list(splits(embeddings, domain, is_new, seed))
        projection = PCA(svd_solver="full").fit(parts[0][0])
        for dimension in DIMENSIONS:
            is_whole = dimension == embeddings.shape[2]
            train, validation, test = ((x if is_whole else projection.transform(x)[:, :dimension], y) for x, y in parts)
            for name, models in candidates(train[0]).items():
                start = time.process_time()
                fitted = [model.fit(*train) for model in models]
                seconds = (time.process_time() - start) / len(models)
                best = fitted[np.argmax([model.score(*validation) for model in fitted])]
                found.setdefault(f"{dimension}|{name}", []).append((best.score(*test), seconds))
    return {key: np.mean(values, 0).tolist() for key, values in found.items()}


def real(args: argparse.Namespace) -> None:
    results = Results(args.output / "starshaped.json", {"domains": DOMAINS, "texts": TEXTS, "tokens": TOKENS})
    embeddings = embed(args.data)
    seen, new = (
        [results.get(f"{is_new}|{seed}", detect, embeddings, is_new, seed) for seed in range(SEEDS)]
        for is_new in (False, True)
    )
    rows = []
    for key in seen[0]:
        accuracies = (mean_and_error([100 * run[key][0] for run in runs]) for runs in (seen, new))
        rows.append([*key.split("|"), *accuracies, f"{1000 * np.mean([run[key][1] for run in seen]):.0f}"])
    print_table(["Dimensions", "Model", "Seen outsiders, %", "New outsiders, %", "Fit, ms"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    common.clock = time.process_time
    warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")
    run_part(__doc__, example, real)
