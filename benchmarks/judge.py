"""The maths judge on real solutions. An unjudged row counts against it.

`--data` is a folder with `gsm8k_test` (id, prompt, answer), `gsm8k_model_solutions` (id, prompt, completion, label) and
`math500` (prompt, completion, answer), in any format that we read. The first two are the test split and the example
model solutions of https://github.com/openai/grade-school-math; the third is HuggingFaceH4/MATH-500 on the Hub.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from _common import print_table

from hf_optim.data.load import load_rows
from hf_optim.synthesis import judge_responses

Row = dict[str, Any]


def with_other_answers(rows: list[Row]) -> list[Row]:
    """Each solution beside the answer of the next problem that has a different one."""
    answers = [row["answer"] for row in rows] * 2
    return [
        {**row, "answer": next(answer for answer in answers[index:] if answer != row["answer"]), "label": False}
        for index, row in enumerate(rows)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    problems, solutions, math = (
        load_rows(str(next(data.glob(f"{name}.*")))) for name in ("gsm8k_test", "gsm8k_model_solutions", "math500")
    )
    answers = dict(zip(problems["id"], problems["answer"], strict=True))
    gsm8k = [{**row, "answer": answers[row["id"]]} for row in solutions]
    references = [{**row, "label": True} for row in math]
    trials = {
        "GSM8K, models' solutions": gsm8k,
        "MATH-500, reference solutions": references,
        "GSM8K, another problem's answer": with_other_answers(gsm8k),
        "MATH-500, another problem's answer": with_other_answers(references),
    }
    table = []
    for name, rows in trials.items():
        start = time.process_time()
        with tempfile.TemporaryDirectory() as cache:
            verdicts = list(judge_responses(rows, cache_dir=cache)["correct"])
        agreed = sum(verdict == row["label"] for verdict, row in zip(verdicts, rows, strict=True))
        counts = len(rows), agreed, verdicts.count(True), verdicts.count(None)
        table.append([name, *counts, f"{time.process_time() - start:.1f}"])
    print_table(["Responses", "Rows", "As labelled", "Accepted", "Unjudged", "CPU seconds"], table)


if __name__ == "__main__":
    main()
