"""The prompts that a pipeline samples from, and the judge of the samples."""

import inspect
import re
import runpy
import sys
from dataclasses import dataclass
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_optim.pipelines.stages import FileWatch
from hf_optim.synthesis.judging import Judge, as_judge, parse_reference, without_ambiguous
from hf_optim.synthesis.work import check_text, stored, text_of
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import option

logger = get_logger(__name__)

# Prompts to sample from, in the form that a model is given them, and their answers.

_PROMPT_NAMES = ("prompt", "problem", "question", "instruction", "messages")
_CHOICES = frozenset("ABCDEF")


@dataclass
class PromptArguments:
    chat_prompts: bool | None = option(
        None, "Make each text prompt a user's message. By default, if the model has a chat template."
    )
    system_prompt: str | None = option(None, "For conversations that have none.")
    instruction: str | None = option(None, r"Follows each prompt, such as 'Put your final answer within \boxed{}.'")


def as_problems(rows: Dataset, name: str, options: PromptArguments, tokenizer: Any) -> Dataset:
    """The rows with a `prompt` to sample from. A conversation loses the answer that ends it."""
    column = next((column for column in _PROMPT_NAMES if column in rows.column_names), None)
    if column is None or (column == "instruction" and "input" in rows.column_names):
        note = " In a .txt file, only a blank line ends a prompt." * (rows.column_names == ["text"])
        raise ValueError(
            f"{name} has the columns {rows.column_names}, but no `prompt`. Use `--dataset_columns prompt=NAME`.{note}"
        )
    is_chat = tokenizer.chat_template is not None if options.chat_prompts is None else options.chat_prompts
    prompts = []
    for index, prompt in enumerate(rows[column]):
        try:
            check_text(prompt, column, index)
            prompts.append({"prompt": _dressed(prompt, options, is_chat, index)})
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return stored(prompts, rows)


def _dressed(prompt: Any, options: PromptArguments, is_chat: bool, index: int) -> Any:
    suffix = f"\n\n{options.instruction}" if options.instruction else ""
    if isinstance(prompt, str) and not is_chat:
        if options.system_prompt:
            raise ValueError("`system_prompt` needs conversations. Set `chat_prompts`, or remove it.")
        return prompt + suffix
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns or not isinstance(turns[-1].get("content"), str):
        raise ValueError(f"Row {index} has no message of text to answer. Give it one, or remove it.")
    turns[-1] = {**turns[-1], "content": turns[-1]["content"] + suffix}
    needs_system = options.system_prompt and turns[0]["role"] != "system"
    return [{"role": "system", "content": options.system_prompt}, *turns] if needs_system else turns


def with_readable_answers(rows: Dataset, name: str, drop_choices: bool = False) -> Dataset:
    """Leave out, before any sampling, the problems that cannot be graded; also those answered by a letter to guess."""
    answers = without_ambiguous(answers_of(rows, name))
    is_kept = [bool(parse_reference(a)) and not (drop_choices and str(a).strip() in _CHOICES) for a in answers]
    what = f"an `answer` that is empty{', a single letter' * drop_choices}, not mathematics, or like 1.500 beside 2,5"
    if not any(is_kept):
        raise ValueError(f"Every row of {name} has {what}, such as {rows[0]['answer']!r:.60}. Check the column.")
    if not all(is_kept):
        logger.warning(
            "%d of %d rows of %s have %s (first: row %d), and are left out.",
            is_kept.count(False),
            len(rows),
            name,
            what,
            is_kept.index(False),
        )
    return rows.select([index for index, kept in enumerate(is_kept) if kept])


def answers_of(rows: Dataset, name: str) -> list[Any]:
    if "answer" not in rows.column_names:
        raise ValueError(
            f"{name} has the columns {rows.column_names}, but no `answer`. Use `--dataset_columns answer=NAME`."
        )
    return list(rows["answer"])


# The judge that the setting `judge` names.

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
