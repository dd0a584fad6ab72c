"""PRO beside DPO and TRL's KTO: what they learn from real feedback, and how fast.

python benchmarks/pro.py alphas
python benchmarks/pro.py quality
python benchmarks/pro.py speed

`speed` times SmolLM2-135M-Instruct on `binary_kto_mix` and `pairwise_hh_helpful`, in batches of 4, without activation
checkpointing or bf16.

In the other parts, the model has two layers of width 64 on frozen word vectors from distilgpt2. A run is one epoch in
batches of 16. KTO is TRL's, with its recommended class weights and PRO's row order. Each method gets six trials of β
and the rate on 1,000 validation reviews, and is tested on 1,000 others, with a paired bootstrap over seeds and reviews.
`alphas` is the sweep behind the default α.

A review's first word is the prompt, and the rest is desired if the review is positive. The AUC is how often a positive
review gains more log-probability than a negative one; on pairs, than one with the same prompt.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from _common import (
    MODEL,
    QUIET,
    Results,
    completions_of,
    in_fresh_process,
    load_split,
    print_table,
    time_steps,
    timing_rows,
)
from _data import DATA_HELP
from _pro_quality import alphas, quality
from datasets import Dataset
from transformers import PrinterCallback
from trl import DPOConfig, KTOConfig, KTOTrainer

from hf_optim import InfiFPOTrainer, PROTrainer

COMMON = {**QUIET, "bf16": False, "activation_checkpointing": False, "num_train_epochs": 1, "beta": 0.1}


def build(method: str, rows: Dataset, folder: str, **settings: Any) -> Any:
    """Every method gets the config that a TRL script would pass."""
    config = (KTOConfig if "label" in rows.column_names else DPOConfig)(folder, **{**COMMON, **settings})
    trainer_class = {"PRO": PROTrainer, "InfiFPO": InfiFPOTrainer, "KTO": KTOTrainer}[method]
    sources = {"source_models": [MODEL]} if method == "InfiFPO" else {}
    trainer = trainer_class(MODEL, args=config, train_dataset=rows, **sources)
    trainer.remove_callback(PrinterCallback)
    return trainer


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
    parser.add_argument("part", choices=["alphas", "quality", "speed"])
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    if options.part == "speed":
        speed(options, options.output or Path("runs/benchmarks/pro_speed.json"))
    else:
        run = alphas if options.part == "alphas" else quality
        run(options.data, options.output or Path("runs/benchmarks/pro_reviews.json"))


if __name__ == "__main__":
    main()
