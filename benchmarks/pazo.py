"""PaZO beside its peers, on SST-2.

defaults   validation accuracy of SmolLM2-135M-Instruct with the default settings
head       the same for all-MiniLM-L6-v2 with a new head, beside that head alone
metric     that classifier, trained on macro-F1 itself
compare    held-out loss of pythia-70m, beside tuned MeZO and FZOO with three times the passes
speed      a step, beside MeZO's published procedure
memory     peak memory beside inference and AdamW, in float32 and bf16
traced     the peak of live tensors at Llama 3's shapes, on 4,096 tokens, without computing anything
quadratic  the orders of a known Hessian
"""

import argparse
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from _common import MODEL, QUIET, Results, in_fresh_process, peak_gib, print_table
from _counting import counting
from _data import DATA_HELP, read_rows
from _mezo import FZOO, mezo_step, option_loss
from _shapes import median_seconds
from sklearn.metrics import f1_score
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlamaConfig,
    PrinterCallback,
    set_seed,
)

from hf_optim import PaZO, PaZOConfig, PaZOTrainer

ENCODER, SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "EleutherAI/pythia-70m"
BATCH, SEEDS = 8, (0, 1, 2)
DEFAULT_STEPS, HEAD_STEPS, METRIC_STEPS = 500, 300, 150
# For `compare`: phrases of up to this many words, of which some pick the rate and others are reported.
SHORT, TUNING_ROWS, REPORTED_ROWS = 10, 256, 512
# Forward passes in all and in a step, the rate from which the search starts, and the seeds.
CONTENDERS = {
    "guided": (120, 2, 5e-3, SEEDS),
    "MeZO": (360, 2, 1e-7, SEEDS),
    "FZOO, block": (360, 9, 1e-3, SEEDS[:1]),
    "block": (360, 2, 5e-3, SEEDS[:1]),
}
Rows = list[dict[str, Any]]
Run = dict[str, float]


def prompted(rows: Rows) -> Rows:
    return [
        {"prompt": f"{r['sentence']} It was", "choices": [" terrible", " great"], "label": r["label"]} for r in rows
    ]


def by_length(rows: Rows) -> Rows:
    """For evaluation, which then pads less."""
    return sorted(rows, key=lambda row: len(row["sentence"]))


def macro_f1(labels: Any, predictions: Any) -> float:
    return float(f1_score(labels, predictions, average="macro"))


def metrics(prediction: Any) -> Run:
    guesses, labels = prediction.predictions.argmax(1), prediction.label_ids
    return {"accuracy": float((guesses == labels).mean()), "f1": macro_f1(labels, guesses)}


@contextmanager
def trainer_for(model: Any, rows: Rows, settings: dict[str, Any], **options: Any) -> Iterator[PaZOTrainer]:
    with tempfile.TemporaryDirectory() as folder:
        sizes: dict[str, Any] = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": 32}
        args = PaZOConfig(folder, logging_steps=25, **QUIET, **sizes | settings)
        trainer = PaZOTrainer(model, args, train_dataset=rows, compute_metrics=metrics, **options)
        trainer.remove_callback(PrinterCallback)
        yield trainer


def evaluated(trainer: PaZOTrainer, rows: Rows) -> Run:
    found = trainer.evaluate(rows)
    return {name: found[f"eval_{name}"] for name in ("loss", "accuracy", "f1")}


def cell(runs: list[Run], key: str, form: str = ".1%") -> str:
    """The mean over seeds, and its standard error."""
    values = torch.tensor([run[key] for run in runs])
    return f"{values.mean():{form}}" + (f" ± {values.std() / len(runs) ** 0.5:{form}}" if len(runs) > 1 else "")


def with_defaults(data: Path | None) -> dict[str, Any]:
    with trainer_for(MODEL, prompted(read_rows(data, "sst2", "train")), {"max_steps": DEFAULT_STEPS}) as trainer:
        trainer.add_callback(PrinterCallback)
        trainer.train()
        return evaluated(trainer, prompted(read_rows(data, "sst2", "validation")))


def defaults(args: argparse.Namespace) -> None:
    results = Results(args.output / "pazo_defaults.json", {"model": MODEL, "steps": DEFAULT_STEPS})
    run = results.get("guided", with_defaults, args.data)
    print_table(["Passes", "Validation accuracy"], [[2 * DEFAULT_STEPS, cell([run], "accuracy")]])


def f1_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> float:
    """1 − macro-F1 of two classes. Scikit-learn's checks would take longer than the model's pass."""
    is_right = outputs.logits.argmax(1) == labels
    hits = torch.stack([(is_right & (labels == side)).sum() for side in (0, 1)])
    return 1 - (2 * hits / (2 * hits + (~is_right).sum()).clamp(min=1)).mean().item()


def classify(data: Path | None, steps: int, seed: int, head_only: bool = False, on_f1: bool = False) -> Run:
    set_seed(seed)
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(ENCODER),
        AutoTokenizer.from_pretrained(ENCODER),
    )
    if head_only:
        model.bert.embeddings.requires_grad_(False)
        model.bert.encoder.requires_grad_(False)
    train, validation = (
        [{**tokenizer(row["sentence"]), "label": row["label"]} for row in rows]
        for rows in (read_rows(data, "sst2", "train"), by_length(read_rows(data, "sst2", "validation")))
    )
    options = {"processing_class": tokenizer, "compute_loss_func": f1_loss if on_f1 else None}
    with trainer_for(model, train, {"max_steps": steps, "seed": seed}, **options) as trainer:
        if steps:
            trainer.train()
        return evaluated(trainer, validation)


def classifiers(args: argparse.Namespace, arms: dict[str, dict[str, Any]]) -> None:
    results, rows = Results(args.output / "pazo_classifiers.json", {"model": ENCODER}), []
    for name, arm in arms.items():
        runs = [results.get(f"{name}|{seed}", partial(classify, args.data, seed=seed, **arm)) for seed in SEEDS]
        rows.append([name, arm["steps"], cell(runs, "accuracy"), cell(runs, "f1")])
    print_table(["Run", "Steps", "Validation accuracy", "Macro-F1"], rows)


def head(args: argparse.Namespace) -> None:
    classifiers(args, {"Default": {"steps": HEAD_STEPS}, "Head alone": {"steps": HEAD_STEPS, "head_only": True}})


def metric(args: argparse.Namespace) -> None:
    classifiers(args, {"Untrained": {"steps": 0}, "On macro-F1": {"steps": METRIC_STEPS, "on_f1": True}})


def learn(data: Path | None, name: str, rate: float, seed: int) -> Run:
    rows = prompted([row for row in read_rows(data, "sst2", "train") if len(row["sentence"].split()) <= SHORT])
    passes, passes_a_step, *_ = CONTENDERS[name]
    model, options = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32"), {}
    settings: dict[str, Any] = {"max_steps": passes // passes_a_step, "seed": seed}
    if name.startswith("FZOO"):
        options["optimizers"] = FZOO(model, rate, 1e-4, preconditioner="block", directions=8, seed=seed), None
    else:
        settings |= {"learning_rate": rate, "preconditioner": name.lower(), "relative_lr": name != "MeZO"}
    held_out = TUNING_ROWS + REPORTED_ROWS
    with trainer_for(model, rows[held_out:], settings, **options) as trainer:
        trainer.train()
        tuning = evaluated(trainer, rows[:TUNING_ROWS])["loss"]
        return {"tuning": tuning, **evaluated(trainer, rows[TUNING_ROWS:held_out])}


def compare(args: argparse.Namespace) -> None:
    results, rows = Results(args.output / "pazo_compare.json", {"model": SMALL_MODEL}), []

    def run(name: str, rate: float, seed: int = 0) -> Run:
        return results.get(f"{name}|{rate:.3g}|{seed}", learn, args.data, name, rate, seed)

    for name, (passes, _, rate, seeds) in CONTENDERS.items():
        # PaZO's rules keep their default. A peer's rate moves by factors of 3, until both neighbours are worse.
        while name not in ("guided", "block"):
            best = min((rate, rate * 3, rate / 3), key=lambda rate: run(name, rate)["tuning"])
            if best == rate:
                break
            rate = best
        runs = [run(name, rate, seed) for seed in seeds]
        rows.append([name, passes, f"{rate:.2g}", len(seeds), cell(runs, "loss", ".3f"), cell(runs, "accuracy")])
    print_table(["Method", "Passes", "Rate", "Seeds", "Held-out loss", "Accuracy"], rows)


def step_times(data: Path | None, size: int = 16) -> dict[str, float]:
    rows, tokenizer = prompted(read_rows(data, "sst2", "train")), AutoTokenizer.from_pretrained(MODEL)
    with trainer_for(MODEL, rows[:size], {}) as trainer:
        model, args = trainer.model.eval(), trainer.args

    def in_turn(step: Callable[[Rows, int], Any]) -> Callable[[], Any]:
        numbers = count()  # so that all contenders get the same batches
        return lambda: step(rows[size * (n := next(numbers)) : size * (n + 1)], n)

    def published(shares_prompt: bool, batch: Rows, number: int) -> None:
        mezo_step(model, partial(option_loss, model, tokenizer, batch, shares_prompt), number)

    def ours(optimizer: PaZO, batch: Rows, number: int) -> None:
        inputs = {name: value.to(args.device) for name, value in trainer.data_collator(list(batch)).items()}
        optimizer.step(lambda: trainer.compute_loss(model, inputs))

    works = {"MeZO as published": partial(published, False), "MeZO, one sequence a prompt": partial(published, True)}
    works["PaZO, guided"] = partial(ours, PaZO(model, 5e-3, relative_lr=True))
    works["PaZO, block"] = partial(ours, PaZO(model, 1e-6))
    return median_seconds({name: in_turn(work) for name, work in works.items()}, repeats=5)


def speed(args: argparse.Namespace) -> None:
    times = Results(args.output / "pazo_speed.json", {"model": MODEL}).get("steps", step_times, args.data)
    rows = ([name, f"{time:.2f}", f"{times['MeZO as published'] / time:.1f}"] for name, time in times.items())
    print_table(["Step", "Seconds", "Times faster"], rows)


def peak_memory(data: Path | None, name: str, dtype: str) -> float:
    """On four rows, where the weights count most and any addition shows."""
    rows = prompted(read_rows(data, "sst2", "train")[:4])
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    if name == "PaZO":
        with trainer_for(model, rows, {"max_steps": 3}) as trainer:
            trainer.train()
        return peak_gib()
    model.to("cpu" if QUIET["use_cpu"] else "cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with torch.set_grad_enabled(name == "AdamW"):
        value = option_loss(model, AutoTokenizer.from_pretrained(MODEL), rows, shares_prompt=True)
        if name == "AdamW":
            value.backward()
            optimizer.step()
    return peak_gib()


def memory(args: argparse.Namespace) -> None:
    results, dtypes = Results(args.output / "pazo_memory.json", {"model": MODEL}), ("float32", "bfloat16")

    def figures(name: str, dtype: str) -> str:
        peak, base = (
            results.get(f"{key}|{dtype}", in_fresh_process, peak_memory, args.data, key, dtype)
            for key in (name, "Inference")
        )
        return f"{peak:.2f} ({peak / base:.2f})"

    rows = [[name, *(figures(name, dtype) for dtype in dtypes)] for name in ("Inference", "PaZO", "AdamW")]
    print_table(["Peak GiB", *dtypes], rows)


class LiveTensors(TorchDispatchMode):
    """The most bytes that the model's weights and the results of operations have held at once."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._sizes = {id(weight.untyped_storage()): weight.nbytes for weight in model.parameters()}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage))
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


def traced_peaks(width: int, inner: int, layers: int) -> list[float]:
    """Of a pass that computes the model's own loss, and of two steps on that loss, in GiB."""
    shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=128256, tie_word_embeddings=width < 4096, use_cache=False, **shape)
    with torch.device("meta"):
        model, ids = AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval(), torch.zeros(8, 512).long()
    optimizer = PaZO(model, 5e-3, relative_lr=True)
    with counting(), torch.no_grad(), LiveTensors(model) as inference:
        model(ids, labels=ids)
    with counting(), LiveTensors(model) as training:
        for _ in range(2):
            optimizer.step(lambda: model(ids, labels=ids).loss)
    return [inference.peak / 2**30, training.peak / 2**30]


def traced(args: argparse.Namespace) -> None:
    peaks = {"1B": traced_peaks(2048, 8192, 16), "8B": traced_peaks(4096, 14336, 32)}
    rows = ([name, f"{base:.2f}", f"{ours:.2f} ({ours / base:.2f})"] for name, (base, ours) in peaks.items())
    print_table(["Peak GiB", "Inference", "PaZO"], rows)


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


def main() -> None:
    parts = {part.__name__: part for part in (defaults, head, metric, compare, speed, memory, traced, quadratic)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
