"""The CPU time and memory of `load_feedback` as the rows triple, on generated files.

python benchmarks/loading.py

The rows are short. Memory is the growth of the process, without the pages of mapped files.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
from _common import Results, in_fresh_process, print_table

from hf_optim import load_feedback


def line(kind: str, index: int, rows: int) -> str:
    if kind == "jsonl":
        return json.dumps({"prompt": f"Question {index}?", "chosen": f" Answer {index}.", "rejected": " No idea."})
    # Four answers to a prompt, far apart in the file.
    return f"Question {index % (rows // 4)}?,Answer {index}.,{index % 10}"


def measure(kind: str, rows: int) -> dict[str, float]:
    def private_bytes() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)  # the pages of mapped files can be evicted

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        os.environ["HF_OPTIM_CACHE"] = folder
        file = Path(folder, f"rows.{kind}")
        with file.open("w") as stream:
            stream.write("prompt,completion,score\n" if kind == "csv" else "")
            stream.writelines(line(kind, index, rows) + "\n" for index in range(rows))
        start, samples = time.process_time(), [private_bytes()]
        loading = pool.submit(load_feedback, file)
        while wait([loading], timeout=0.05).not_done:
            samples.append(private_bytes())
        loading.result()
        return {"seconds": time.process_time() - start, "extra_mib": (max(samples) - samples[0]) / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/loading.json"))
    results = Results(parser.parse_args().output, {"clock": "cpu"})
    table = []
    for kind, name in (("jsonl", "JSON Lines, pairs"), ("csv", "CSV, flat scores to group")):
        for rows in (100_000, 300_000):
            run = results.get(f"{kind} {rows}", in_fresh_process, measure, kind, rows)
            table.append([name, f"{rows:,}", f"{run['seconds']:.1f}", f"{run['extra_mib']:.0f}"])
    print_table(["File", "Rows", "CPU seconds", "Extra MiB"], table)


if __name__ == "__main__":
    main()
