"""One `hf-optim tune sft` study with one worker and with two, and a shorter one in which a worker is killed.

python benchmarks/workers.py    # on the CPU, at one thread a worker; it needs two idle cores

The study tunes LoRA for Pythia-70M on film reviews. Times are of the whole command, start-up included. The study with
the kill comes first, and its segments set the others' budget, so all three take under four minutes on most machines.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import optuna
import psutil
import yaml
from _data import DATA_HELP, read_rows
from huggingface_hub import snapshot_download
from optuna.storages.journal import JournalFileBackend

from hf_optim.tuning import Observation, Study

MODEL = "EleutherAI/pythia-70m"
SEGMENTS, STEPS_PER_SEGMENT, BATCH, HELD_OUT = 3, 2, 8, 16
KILL_BUDGET = 4


def write_study(folder: Path, rows: list[dict[str, Any]], model: str, budget: int) -> None:
    folder.mkdir()
    for name, part in (("test", rows[:HELD_OUT]), ("train", rows[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": row["text"]}) + "\n" for row in part))
    settings = {
        "model_name_or_path": model,
        "dataset_name": str(folder / "train.jsonl"),
        "eval_dataset_name": str(folder / "test.jsonl"),
        "use_peft": True,
        "max_length": 24,
        "max_steps": SEGMENTS * STEPS_PER_SEGMENT,
        "per_device_train_batch_size": BATCH,
        "activation_checkpointing": False,
        "dtype": "float32",
        "bf16": False,
        "report_to": "none",
    }
    space = {"learning_rate": {"low": 1e-4, "high": 3e-2, "log": True}, "lora_r": [4, 16]}
    plan = {"settings": settings, "space": space, "segments": SEGMENTS, "budget": budget}
    (folder / "study.yaml").write_text(yaml.safe_dump(plan))


def run_study(folder: Path, workers: int, kill_after: int | None = None) -> tuple[float, Study, list[Observation]]:
    """The command's seconds, its study, and what had been observed when a worker was killed."""
    command = [sys.executable, "-c", "from hf_optim.cli.main import main; main()", "tune", "sft"]
    command += ["--space", str(folder / "study.yaml"), "--output_dir", str(folder / "out"), "--workers", str(workers)]
    environment = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "HF_OPTIM_CACHE": str(folder / "cache")}
    start = time.perf_counter()
    with (folder / "output.log").open("w") as log:
        process = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
        before = [] if kill_after is None else kill_a_worker(process, folder / "out", kill_after)
        if process.wait():
            sys.exit((folder / "output.log").read_text())
    return time.perf_counter() - start, Study.load(folder / "out"), before


def kill_a_worker(command: subprocess.Popen[bytes], folder: Path, after: int) -> list[Observation]:
    """Send it SIGKILL within a segment, once `after` segments are done. Returns those."""
    while command.poll() is None:
        time.sleep(0.5)
        with suppress(FileNotFoundError, psutil.Error):
            if len(done := Study.load(folder).observations) < after:
                continue
            for worker in psutil.Process(command.pid).children():
                if any(Path(file.path).parent.parent.name == "trials" for file in worker.open_files()):
                    worker.kill()
                    return done
    return []


def interrupted(folder: Path) -> int:
    """The segments that began and gave no result, as Optuna alone reads them."""
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(folder / "study.journal")))
    return sum(trial.value is None for trial in optuna.load_study(study_name=None, storage=storage).trials)


def survive_a_kill(folder: Path) -> Study:
    seconds, study, before = run_study(folder, 2, kill_after=KILL_BUDGET // 2)
    print(
        f"2 workers, one killed after {len(before)} segments: {seconds:.1f} s; {study.spent:.0f} of {KILL_BUDGET} "
        f"segments recorded, {interrupted(folder / 'out')} interrupted",
        flush=True,
    )
    if not before:
        sys.exit("error: the study ended before the kill.")
    # A checkpoint that was lost would make its trial start again, and cost more than one segment.
    results = {(seen.trial, seen.segment) for seen in study.observations if seen.value is not None}
    if study.observations[: len(before)] != before or len(results) != KILL_BUDGET:
        sys.exit("error: results were lost.")
    return study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--budget", type=int, help="segments of each timed study; by default 110 seconds' worth")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    rows = read_rows(options.data, "rt_polarity", "train")[: HELD_OUT + SEGMENTS * STEPS_PER_SEGMENT * BATCH]
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with TemporaryDirectory() as scratch:
        write_study(folder := Path(scratch, "kill"), rows, model, KILL_BUDGET)
        segment_seconds = statistics.fmean(seen.seconds for seen in survive_a_kill(folder).observations)
        budget, times = options.budget or 2 * max(int(55 / segment_seconds), 1), []
        for workers in (1, 2):
            write_study(folder := Path(scratch, str(workers)), rows, model, budget)
            seconds, study, _ = run_study(folder, workers)
            assert study.best is not None
            times.append(seconds)
            busy = sum(seen.seconds for seen in study.observations) / workers
            print(
                f"{workers} worker(s): {seconds:.1f} s for {study.spent:.0f} segments, {busy:.1f} s of it in trials; "
                f"loss {study.baseline:.3f} -> {study.best.value:.3f}",
                flush=True,
            )
    print(f"Two workers are {times[0] / times[1]:.2f} times as fast as one.")


if __name__ == "__main__":
    main()
