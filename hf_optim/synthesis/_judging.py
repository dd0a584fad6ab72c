"""A reward for each sample, from its reference answer, a reward model or a function."""

import inspect
import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import nn

from hf_optim._cache import cache_root
from hf_optim._journal import Journal
from hf_optim._logging import get_logger
from hf_optim._options import COUNT
from hf_optim.scoring._fingerprint import digest
from hf_optim.scoring._ranks import gather_over_ranks, rank_and_world_size
from hf_optim.scoring._sources import SourceLike
from hf_optim.synthesis._answers import (
    NO_ANSWER,
    NO_REFERENCE,
    RIGHT,
    WRONG,
    is_marked,
    math_verify,
    verdict,
    without_ambiguous,
)
from hf_optim.synthesis._columns import as_dataset, check_text, stored, text_of
from hf_optim.synthesis._rewards import RewardModel
from hf_optim.synthesis._work import Progress, complete, process_device, progress_bar

logger = get_logger(__name__)

FORMAT_VERSION = 1
MATH = "math"
RewardFunction = Callable[..., Sequence[float | bool | None]]
Judge = str | RewardModel | RewardFunction


def judge_responses(
    samples: Dataset,
    judge: SourceLike | RewardFunction = MATH,
    *,
    batch_size: int = 8,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Dataset:
    """Add `reward` to rows with a `prompt` and a `completion`. Under a launcher every rank must call this.

    Args:
        samples: A data set or a list of such rows, as `sample_responses` gives them.
        judge: `"math"` compares each final answer with the column `answer`. A sequence-classification model is given
            as a Hub id, a folder, a model or a `SourceModel`. A function is called as TRL calls a reward function:
            with `prompts`, `completions` and the other columns as keywords, each a list. It returns a number, a bool
            or None for each. Only the first two kinds are cached.
        batch_size: Rows for each call to a function. A model gets the tokens of so many of the longest row, and at
            most 16,384, so shorter rows go in larger batches.
        cache_dir: The cache. By default `$HF_OPTIM_CACHE`, or `hf_optim` in the Hugging Face home.
        progress: Draw a bar.

    Returns:
        The rows with `reward`, which is None where the judge cannot tell, or a model cannot read the whole sample. If
        all rewards are 0 or 1, also `correct`.
    """
    return run_judge(as_judge(judge), samples, batch_size, cache_root(cache_dir), process_device(), progress)


def as_judge(judge: SourceLike | RewardFunction, trust_remote_code: bool = False) -> Judge:
    if judge == MATH:
        math_verify()
        return MATH
    if isinstance(judge, nn.Module) or not callable(judge):
        return RewardModel(judge, trust_remote_code)
    return judge


def run_judge(
    judge: Judge, samples: Dataset, batch_size: int, cache_dir: Path, device: torch.device, progress: bool = True
) -> Dataset:
    COUNT.check("batch_size", batch_size)
    samples = as_dataset(samples, "samples", ["prompt", "completion", *["answer"] * (judge == MATH)])
    for index, row in enumerate(samples.select_columns(["prompt", "completion"])):
        check_text(row["prompt"], "prompt", index)
        check_text(row["completion"], "completion", index, may_be_empty=True)
    folder, title = cache_dir / "rewards" / f"v{FORMAT_VERSION}", "Judging" if progress else None
    rewards: Sequence[float | None]
    if isinstance(judge, RewardModel):
        rewards = _by_model(judge, samples, batch_size, folder, device, title)
    elif callable(judge):
        rewards = _by_function(judge, samples, batch_size, title)
    else:
        rewards = _by_answer(samples, folder, title)
    is_binary = all(reward in (0, 1, None) for reward in rewards)
    rows = [{"reward": r, **({"correct": None if r is None else r == 1} if is_binary else {})} for r in rewards]
    return stored(rows, samples.remove_columns([name for name in ("correct",) if name in samples.column_names]))


def _by_answer(samples: Dataset, folder: Path, title: str | None) -> list[float | None]:
    columns = [name for name in ("completion", "is_truncated") if name in samples.column_names]
    cases = [
        (text_of(row["completion"]), answer, bool(row.get("is_truncated")))
        for row, answer in zip(samples.select_columns(columns), without_ambiguous(samples["answer"]), strict=True)
    ]

    def work(indices: list[int]) -> Progress[str]:
        for start in range(0, len(indices), 64):
            yield {index: verdict(*cases[index]) for index in indices[start : start + 64]}

    journal = Journal[str](folder / f"math-verify-{version('math-verify')}")
    verdicts = complete(journal, [digest(case) for case in cases], work, title)
    counts = Counter(verdicts)
    if counts[NO_REFERENCE] == len(cases):
        raise ValueError(f"No `answer` can be read as mathematics; row 0 has {cases[0][1]!r:.80}. Use another judge.")
    if counts[NO_REFERENCE]:
        logger.warning(
            "%d of %d samples have an unreadable or ambiguous `answer` (first: row %d), and get no reward.",
            *(counts[NO_REFERENCE], len(cases), verdicts.index(NO_REFERENCE)),
        )
    if counts[NO_ANSWER]:
        logger.warning(
            "%d of %d responses give no answer that can be read, or were cut off before it, and count as wrong.",
            *(counts[NO_ANSWER], len(cases)),
        )
    if guessed := sum(name == WRONG and not is_marked(case[0]) for name, case in zip(verdicts, cases, strict=True)):
        logger.warning(
            "%d of %d responses mark no answer and count as wrong by their last number, which may misjudge them. Ask "
            "for the answer in \\boxed{}, in a recipe with `instruction`.",
            *(guessed, len(cases)),
        )
    return [None if name == NO_REFERENCE else float(name == RIGHT) for name in verdicts]


def _by_model(
    judge: RewardModel, samples: Dataset, batch_size: int, folder: Path, device: torch.device, title: str | None
) -> list[float | None]:
    """A sample that the model cannot read to its end gets no reward: the part left out might decide it."""
    source, keys = judge.source, dict[int, str]()
    journal = Journal[float](folder / source.fingerprint, digest([judge.pad_id, source.code]))
    unjudged, too_long = {}, []
    for index, row in enumerate(samples.select_columns(["prompt", "completion"])):
        inputs = judge.encode(**row)
        if len(inputs["input_ids"]) > judge.max_length:
            too_long.append(index)
            continue
        keys[index] = digest(inputs)
        if keys[index] not in journal.entries:
            unjudged[len(keys) - 1] = inputs
    if too_long:
        message = (
            f"{len(too_long)} of {len(samples)} samples are longer than the {judge.max_length} tokens that "
            f"{source.name} reads (first: row {too_long[0]}), and get no reward. Use a judge with a longer context, "
            "or lower `max_new_tokens`."
        )
        if not keys:
            raise ValueError(message)
        logger.warning(message)

    def work(indices: list[int]) -> Progress[float]:
        return judge.rewards({index: unjudged[index] for index in indices}, batch_size, device)

    rewards = dict(zip(keys, complete(journal, list(keys.values()), work, title), strict=True))
    return [rewards.get(index) for index in range(len(samples))]


def _by_function(judge: RewardFunction, samples: Dataset, batch_size: int, title: str | None) -> list[float | None]:
    rank, world_size = rank_and_world_size()
    columns = [name for name in samples.column_names if name not in ("prompt", "completion")]
    try:
        inspect.signature(judge).bind(prompts=[], completions=[], **dict.fromkeys(columns))
    except TypeError as error:
        raise ValueError(f"The judge must be like `def judge(prompts, completions, **columns)`: {error}.") from error
    rewards: dict[int, float | None] = {}
    for start in progress_bar(title, iterable=range(0, len(samples), batch_size)[rank::world_size]):
        batch = samples[start : start + batch_size]
        prompts, completions = batch.pop("prompt"), batch.pop("completion")
        values = judge(prompts=prompts, completions=completions, **batch)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, Sequence) or len(values) != len(prompts):
            raise ValueError(
                f"The judge got {len(prompts)} samples and returned {values!r:.80}. Return one reward each."
            )
        rewards |= {index: _as_reward(value, index) for index, value in enumerate(values, start)}
    rewards = {index: reward for part in gather_over_ranks(rewards) for index, reward in part.items()}
    if unjudged := sum(reward is None for reward in rewards.values()):
        logger.warning("The judge gave no reward to %d of %d samples.", unjudged, len(samples))
    return [rewards[index] for index in range(len(samples))]


def _as_reward(value: Any, index: int) -> float | None:
    value = value.item() if hasattr(value, "item") else value
    if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
        raise ValueError(f"The judge gave row {index} the reward {value!r:.80}. Return a finite number, or None.")
    return None if value is None else float(value)
