"""What the benchmarks share: data, step timing in fresh processes, and output."""

import json
import multiprocessing
import os
import platform
import random
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from _data import data_file
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback

from hf_optim import load_feedback
from hf_optim.scoring import Scorer
from hf_optim.scoring.rendering import Encoder, Example
from hf_optim.utils.files import write_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET: dict[str, Any] = {
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": not torch.cuda.is_available(),
}


def load_split(folder: Path | None, name: str, split: str) -> Dataset:
    return load_feedback(data_file(folder, name, split))


class StepTimer(TrainerCallback):
    """Seconds from the end of one step to the end of the next: loading, both passes, clipping and the update."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def peak_gib() -> float:
    """On a GPU, of its tensors; on a CPU, of the whole process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30


def time_steps(trainer: Any, warm_ups: int = 1, timer: StepTimer | None = None) -> dict[str, Any]:
    """Train, and time every step but the first few, which allocate the optimizer's state and compile kernels."""
    timer = timer or StepTimer()
    trainer.add_callback(timer)
    trainer.train()
    return {
        "seconds_per_step": (timer.ends[-1] - timer.ends[warm_ups - 1]) / (len(timer.ends) - warm_ups),
        "peak_gib": peak_gib(),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """Peak memory is a property of a process, so each contender gets its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


class Results:
    """A JSON file that gains an entry as each run ends, so that a killed benchmark goes on where it stopped."""

    def __init__(self, file: Path, settings: dict[str, Any]) -> None:
        self._file = file
        self._header = json.loads(json.dumps({"settings": settings, "machine": _machine()}))
        stored = json.loads(file.read_text()) if file.exists() else {**self._header, "runs": {}}
        if any(stored[key] != value for key, value in self._header.items()):
            sys.exit(f"error: {file} holds runs with other settings or from another machine. Choose another --output.")
        self.runs: dict[str, Any] = stored["runs"]

    def get(self, key: str, run: Callable[..., Any], *args: Any) -> Any:
        if key not in self.runs:
            print(f"Running {key}", flush=True)
            self.runs[key] = run(*args)
            write_text(self._file, json.dumps({**self._header, "runs": self.runs}, indent=1) + "\n")
        return self.runs[key]


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |")


def _machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else cpu[1] if cpu else platform.machine(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        **{name: version(name) for name in ("torch", "transformers", "trl")},
    }


def completions_of(row: dict[str, Any]) -> list[Any]:
    return row.get("completions") or [row[name] for name in ("chosen", "rejected", "completion") if name in row]


def _lengths(rows: Dataset, model: str) -> list[int]:
    """The tokens of each row's prompt and longest completion."""
    encoder = Encoder(AutoTokenizer.from_pretrained(model))
    encoded = (encoder.encode(Example(row["prompt"], completions_of(row))) for row in rows)
    return [len(prompt) + max(map(len, completions)) for prompt, completions in encoded]


def timing_rows(rows: Dataset, model: str, batch: int, steps: int, grouped: bool = False) -> Dataset:
    """A warm-up batch, then `steps` batches from evenly spaced quantiles of length, shuffled unless `grouped`.

    Every contender thus trains on the same rows, and grouped batches are as tight as sorting all the data makes them.
    """
    order = sorted(range(len(rows)), key=_lengths(rows, model).__getitem__)
    starts = [int((step + 0.5) / steps * (len(rows) - batch)) for step in range(steps)]
    timed = [index for start in starts for index in order[start : start + batch]]
    if not grouped:
        random.Random(0).shuffle(timed)
    return rows.select(order[:batch] + timed).flatten_indices(keep_in_memory=True)


@torch.no_grad()
def score_rows(model: Any, tokenizer: Any, rows: Dataset, batch_size: int = 16) -> dict[str, list[float]]:
    """Every completion's log-probability and length. All contenders are judged through this one function."""
    scorer = Scorer(model.eval(), tokenizer)
    parts = [
        scorer.score([row["prompt"] for row in batch], [completions_of(row) for row in batch])
        for batch in (rows.select(range(i, min(i + batch_size, len(rows)))) for i in range(0, len(rows), batch_size))
    ]
    return {name: torch.cat([getattr(part, name) for part in parts]).tolist() for name in ("logps", "num_tokens")}


def mean_and_error(values: Sequence[float], form: str = ".1f") -> str:
    """The mean and its standard error."""
    return f"{statistics.fmean(values):{form}} ± {statistics.stdev(values) / len(values) ** 0.5:{form.lstrip('+')}}"
