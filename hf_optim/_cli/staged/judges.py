"""The judge that the setting `judge` names."""

import inspect
import re
import runpy
import sys
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_optim._cli.staged.problems import answers_of
from hf_optim._cli.staged.watching import FileWatch
from hf_optim.synthesis._columns import text_of
from hf_optim.synthesis._judging import Judge, as_judge

LAST_NUMBER = "last_number"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def check_plain_numbers(rows: Dataset, name: str) -> None:
    for index, answer in enumerate(answers_of(rows, name)):
        if not _NUMBER.fullmatch(str(answer).strip()):
            raise ValueError(
                f"Row {index} of {name} has the `answer` {answer!r:.60}, but the judge `{LAST_NUMBER}` reads only "
                "plain numbers. Use `--judge math`."
            )


def last_number(completions: list[Any], answer: list[Any], is_truncated: list[bool], **columns: Any) -> list[bool]:
    """Whether each response is finished, and its last number is the answer."""

    def last(text: str) -> list[Decimal]:
        return [Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)[-1:]]

    cases = zip(completions, answer, is_truncated, strict=True)
    return [not is_cut and last(text_of(completion)) == last(str(right)) for completion, right, is_cut in cases]


def judge_code(setting: str) -> str:
    """The file of a function that a setting names, since an edit may change its verdicts."""
    where = setting.rpartition(":")[0]
    return Path(where if where.endswith(".py") else inspect.getfile(import_module(where))).read_text("utf-8")


def load_judge(setting: Any, trust_remote_code: bool, watch: FileWatch) -> Judge:
    """`math`, `last_number`, a reward model, or a function as `FILE.py:NAME` or `MODULE:NAME`, which is watched."""
    if setting == LAST_NUMBER:
        return last_number
    if isinstance(setting, str) and ":" in setting and not Path(setting).exists():
        where, _, name = setting.rpartition(":")
        if where.endswith(".py"):  # so that it can import its neighbours
            sys.path.append(str(Path(where).resolve().parent))
        with watch.watching():
            function = (runpy.run_path(where) if where.endswith(".py") else vars(import_module(where))).get(name)
        if not callable(function):
            raise ValueError(f"{where} has no function {name!r}. Check `judge`.")
        watch.finish_loading()
        return watch.watching()(function)
    return as_judge(setting, trust_remote_code)
