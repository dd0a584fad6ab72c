"""One `hf-optim tune sft` study with one worker and with two, and a shorter one in which a worker is killed.

python benchmarks/workers.py    # on the CPU, at one thread a worker; it needs two idle cores

The study tunes LoRA for SmolLM2-135M on film reviews. Times are of the whole command, start-up included.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import yaml
from _data import DATA_HELP, read_rows
from huggingface_hub import snapshot_download

from hf_optim.tuning import Observation, Study

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEGMENTS, STEPS_PER_SEGMENT, BATCH, HELD_OUT = 3, 2, 4, 8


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
    import optuna

    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(folder / "study.journal")))
    return sum(trial.value is None for trial in optuna.load_study(study_name=None, storage=storage).trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--budget", type=int, default=24, help="segments of each timed study; 0 skips them")
    parser.add_argument("--kill_budget", type=int, default=6, help="segments of the study with a kill")
    options = parser.parse_args()
    rows = read_rows(options.data, "rt_polarity", "train")[: HELD_OUT + SEGMENTS * STEPS_PER_SEGMENT * BATCH]
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with TemporaryDirectory() as scratch:
        times = []
        for workers in (1, 2) if options.budget else ():
            write_study(folder := Path(scratch, str(workers)), rows, model, options.budget)
            seconds, study, _ = run_study(folder, workers)
            assert study.best is not None
            times.append(seconds)
            busy = sum(seen.seconds for seen in study.observations) / workers
            print(
                f"{workers} worker(s): {seconds:.1f} s for {study.spent:.0f} segments ({busy:.1f} s in trials); "
                f"{times[0] / seconds:.2f} times as fast; loss {study.baseline:.3f} -> {study.best.value:.3f}",
                flush=True,
            )
        write_study(folder := Path(scratch, "kill"), rows, model, options.kill_budget)
        seconds, study, before = run_study(folder, 2, kill_after=options.kill_budget // 2)
        repeats = Counter((seen.trial, seen.segment) for seen in study.observations)
        is_whole = study.observations[: len(before)] == before and study.spent == options.kill_budget
        is_whole &= max(repeats.values()) == 1 and not any(seen.error for seen in study.observations)
        print(
            f"2 workers, one killed after {len(before)} segments: {seconds:.1f} s; {study.spent:.0f} of "
            f"{options.kill_budget} segments recorded; {interrupted(folder / 'out')} interrupted"
        )
        if not before or not is_whole:
            sys.exit("error: results were lost." if before else "error: the study ended before the kill.")


if __name__ == "__main__":
    main()
