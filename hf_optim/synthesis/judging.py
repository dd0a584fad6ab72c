"""A reward for each sample, from its reference answer, a reward model or a function."""

import inspect
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import nn
from transformers import PreTrainedTokenizerBase

from hf_optim.scoring.architecture import base_model, context_length
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.reasoning import Marks, split_reasoning
from hf_optim.scoring.rendering import Encoder, Text
from hf_optim.scoring.sources import REWARD_MODEL, Source, SourceLike
from hf_optim.synthesis.math_judge import (
    NO_ANSWER,
    NO_REFERENCE,
    RIGHT,
    RULES,
    TIMED_OUT,
    UNJUDGED,
    WRONG_BY_GUESS,
    math_verify,
    verdict,
    without_ambiguous,
)
from hf_optim.synthesis.work import (
    Progress,
    as_dataset,
    check_text,
    complete,
    process_device,
    progress_bar,
    stored,
    text_of,
)
from hf_optim.utils.cache import Journal, cache_root
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT
from hf_optim.utils.patching import without_cudnn_attention
from hf_optim.utils.ranks import gather_over_ranks, rank_and_world_size

logger = get_logger(__name__)

# Enough to keep a GPU busy. A larger batch would only take more memory.
_MAX_BATCH_TOKENS = 16384

FORMAT_VERSION = 1
MATH = "math"
RewardFunction = Callable[..., Sequence[float | bool | None]]
_WARNINGS = {
    NO_REFERENCE: "samples are unjudged, as their `answer` is unreadable or ambiguous",
    TIMED_OUT: "samples are unjudged, as the comparison with their `answer` timed out",
    NO_ANSWER: "responses give no answer that can be read, or were cut off before it, and count as wrong",
    WRONG_BY_GUESS: "responses mark no answer and count as wrong by their last sentence, which may misjudge them. Ask "
    "for the answer in \\boxed{}, in a recipe with `instruction`",
}


class NotARewardModelError(ValueError):
    pass


class RewardModel:
    """Its one output is the reward; with two, the second less the first."""

    def __init__(self, model: SourceLike, trust_remote_code: bool = False) -> None:
        self.source = source = Source.of(model, REWARD_MODEL, trust_remote_code)
        classes = source.config.architectures if source.model is None else [type(base_model(source.model)).__name__]
        if classes and not any("Classification" in name or "Reward" in name for name in classes):
            raise NotARewardModelError(
                f"The judge {source.name!r} is a {classes[0]}. Give a model that `AutoModelForSequenceClassification` "
                'loads, "math", or a function.'
            )
        if source.config.num_labels > 2:
            raise ValueError(
                f"The judge {source.name!r} has {source.config.num_labels} outputs, not one reward. Pass a function "
                "that combines them."
            )
        self.max_length = min(context_length(source.config) or 2**30, source.tokenizer.model_max_length)
        # A decoder finds its last token by the config's padding id, and without one takes no batches.
        self.pad_id = getattr(source.config.get_text_config(), "pad_token_id", None)

    def encode(self, prompt: Text, completion: Text) -> dict[str, list[int]]:
        tokenizer = self.source.tokenizer
        options: dict[str, Any] = {"verbose": False}
        if tokenizer.chat_template is not None:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            turns = [*turns, {"role": "assistant", "content": text_of(completion)}]
            turns = [{key: value for key, value in turn.items() if value is not None} for turn in turns]
            texts = [tokenizer.apply_chat_template(turns, tokenize=False, **self.source.template_kwargs)]
            options["add_special_tokens"] = False
        else:
            question = prompt if isinstance(prompt, str) else "".join(f"{text_of([turn])}\n\n" for turn in prompt)
            texts = [question, text_of(completion)] if tokenizer.sep_token else [question + text_of(completion)]
        return dict(tokenizer(*texts, **options))

    def rewards(
        self, inputs: dict[int, dict[str, list[int]]], batch_size: int, device: torch.device
    ) -> Progress[float]:
        lengths = {index: len(row["input_ids"]) for index, row in inputs.items()}
        budget = 0 if self.pad_id is None else min(batch_size * max(lengths.values()), _MAX_BATCH_TOKENS)
        with self.source.loaded(device) as model:
            for batch in _batches(lengths, budget):
                yield dict(zip(batch, self._run(model, [inputs[index] for index in batch]), strict=True))

    @torch.no_grad()
    @without_cudnn_attention()
    def _run(self, model: nn.Module, rows: list[dict[str, list[int]]]) -> list[float]:
        width, device = len(rows[0]["input_ids"]), base_model(model).device
        fill = {name: self.pad_id if name == "input_ids" else 0 for name in rows[0]}
        batch = {n: torch.tensor([row[n] + [fill[n]] * (width - len(row[n])) for row in rows]).to(device) for n in fill}
        logits = model(**batch, **_cache_off(model)).logits.float()
        rewards = (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()
        if not all(map(math.isfinite, rewards)):
            raise FloatingPointError(f"{self.source.name} gave a reward that is not finite. Load it in bfloat16.")
        return rewards


def _batches(lengths: dict[int, int], budget: int) -> Iterator[list[int]]:
    """Longest first, each of one row or of at most `budget` tokens with its padding."""
    order, start = sorted(lengths, key=lambda index: -lengths[index]), 0
    while start < len(order):
        size = max(1, budget // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size


def _cache_off(model: nn.Module) -> dict[str, bool]:
    """A decoder would keep every layer's keys and values. An encoder may not know the argument."""
    base = base_model(model)
    parameters = inspect.signature(base.forward).parameters
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    has_cache = getattr(base.config.get_text_config(), "use_cache", False)
    return {"use_cache": False} if "use_cache" in parameters or (passes_on and has_cache) else {}


Judge = str | RewardModel | RewardFunction


def judge_responses(
    samples: Dataset,
    judge: SourceLike | RewardFunction = MATH,
    *,
    processing_class: PreTrainedTokenizerBase | None = None,
    batch_size: int = 8,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Dataset:
    """Add `reward` to rows with a `prompt` and a `completion`. Under a launcher every rank must call this.

    For `"math"`, `answer` may be a number, LaTeX, the letters of a multiple choice, or a solution that marks its
    answer. `35%` equals 0.35 and 35, and `2 million` 2,000,000 and 2. `1,200` has a separator, `1.200` is a decimal,
    and `2,5` is 2.5 or a list. A response without an answer is wrong, and one that was cut off must have marked its
    answer. It is unjudged if the comparison takes over 5 seconds, or if `answer` cannot be read, like `about 12`.

    A reward model has one output, or two of which the second is the good one. It reads the conversation through its
    chat template, or else the prompt and the response as a pair.

    Args:
        samples: A data set or a list of such rows, as `sample_responses` gives them.
        judge: `"math"` compares each final answer with the column `answer`. A sequence-classification model is given
            as a Hub id, a folder, a model or a `SourceModel`. A function is called as TRL calls a reward function:
            with `prompts`, `completions` and the other columns as keywords, each a list. It returns a number, a bool
            or None for each. Only the first two kinds are cached.
        processing_class: The tokenizer of the model that wrote the responses. `"math"` skips their reasoning by the
            marks in its chat template, and otherwise by those of the well-known models.
        batch_size: Rows for each call to a function. A model gets the tokens of so many of the longest row, and at
            most 16,384, so shorter rows go in larger batches.
        cache_dir: The cache. By default `$HF_OPTIM_CACHE`, or `hf_optim` in the Hugging Face home.
        progress: Draw a bar.

    Returns:
        The rows with `reward`, which is None where the judge cannot tell, or a model cannot read the whole sample. If
        all rewards are 0 or 1, also `correct`.
    """
    marks = [] if processing_class is None else [Encoder(processing_class).marks]
    return run_judge(as_judge(judge), samples, batch_size, cache_root(cache_dir), process_device(), progress, marks)


def as_judge(judge: SourceLike | RewardFunction, trust_remote_code: bool = False) -> Judge:
    if judge == MATH:
        math_verify()
        return MATH
    if isinstance(judge, nn.Module) or not callable(judge):
        return RewardModel(judge, trust_remote_code)
    return judge


def run_judge(
    judge: Judge,
    samples: Dataset,
    batch_size: int,
    cache_dir: Path,
    device: torch.device,
    progress: bool = True,
    marks: Sequence[Marks] = (),
) -> Dataset:
    """`marks` are those around the reasoning of each model that wrote some of the samples."""
    COUNT.check("batch_size", batch_size)
    needs = ["prompt", "completion", "answer"] if judge == MATH else ["prompt", "completion"]
    samples = as_dataset(samples, "samples", needs)
    for index, row in enumerate(samples.select_columns(["prompt", "completion"])):
        check_text(row["prompt"], "prompt", index)
        check_text(row["completion"], "completion", index, may_be_empty=True)
    folder, title = rewards_folder(cache_dir), "Judging" if progress else None
    rewards: Sequence[float | None]
    if isinstance(judge, RewardModel):
        rewards = _by_model(judge, samples, batch_size, folder, device, title)
    elif callable(judge):
        rewards = _by_function(judge, samples, batch_size, title)
    else:
        rewards = _by_answer(samples, marks, folder, title)
    rows = [{"reward": reward} for reward in rewards]
    if all(reward in (0, 1, None) for reward in rewards):
        rows = [{"reward": reward, "correct": None if reward is None else reward == 1} for reward in rewards]
    if "correct" in samples.column_names:  # an earlier judge's
        samples = samples.remove_columns("correct")
    return stored(rows, samples)


def rewards_folder(cache_dir: Path) -> Path:
    return cache_dir / "rewards" / f"v{FORMAT_VERSION}"


def math_identity() -> str:
    """All that the maths judge's verdicts depend on, beside the texts."""
    return f"math-verify-{version('math-verify')}-rules-{RULES}"


def _by_answer(samples: Dataset, marks: Sequence[Marks], folder: Path, title: str | None) -> list[float | None]:
    def after_reasoning(text: str) -> str:
        return split_reasoning(text, next((own for own in marks if own.are_in(text)), None))[1]

    columns = [name for name in ("completion", "is_truncated") if name in samples.column_names]
    cases = [
        (after_reasoning(text_of(row["completion"])), answer, bool(row.get("is_truncated")))
        for row, answer in zip(samples.select_columns(columns), without_ambiguous(samples["answer"]), strict=True)
    ]

    def work(indices: list[int]) -> Progress[str]:
        for start in range(0, len(indices), 64):
            yield {index: verdict(*cases[index]) for index in indices[start : start + 64]}

    verdicts = complete(Journal[str](folder / math_identity()), [digest(case) for case in cases], work, title)
    counts = Counter(verdicts)
    if counts[NO_REFERENCE] == len(cases):
        raise ValueError(f"No `answer` can be read as mathematics; row 0 has {cases[0][1]!r:.80}. Use another judge.")
    for name, what in _WARNINGS.items():
        if counts[name]:
            logger.warning("%d of %d %s (first: row %d).", counts[name], len(cases), what, verdicts.index(name))
    return [None if name in UNJUDGED else float(name == RIGHT) for name in verdicts]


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


def check_function(
    judge: RewardFunction, columns: Sequence[str], leading: Sequence[str] = ("prompts", "completions")
) -> None:
    try:
        inspect.signature(judge).bind(**dict.fromkeys([*leading, *columns]))
    except TypeError as error:
        raise ValueError(f"The judge must be like `def judge({', '.join(leading)}, **columns)`: {error}.") from error


def call_function(judge: RewardFunction, batch: dict[str, list[Any]]) -> list[Any]:
    """Its value for each of the batch's `prompts`, as Python's own numbers."""
    values: Any = judge(**batch)
    values, count = values.tolist() if hasattr(values, "tolist") else values, len(batch["prompts"])
    if not isinstance(values, Sequence) or len(values) != count:
        raise ValueError(f"The judge got {count} samples and returned {values!r:.80}. Return one reward each.")
    return [value.item() if hasattr(value, "item") else value for value in values]


def is_reward(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _by_function(judge: RewardFunction, samples: Dataset, batch_size: int, title: str | None) -> list[float | None]:
    rank, world_size = rank_and_world_size()
    check_function(judge, [name for name in samples.column_names if name not in ("prompt", "completion")])
    rewards: dict[int, float | None] = {}
    for start in progress_bar(title, iterable=range(0, len(samples), batch_size)[rank::world_size]):
        batch = samples[start : start + batch_size]
        batch["prompts"], batch["completions"] = batch.pop("prompt"), batch.pop("completion")
        values = call_function(judge, batch)
        rewards |= {index: _as_reward(value, index) for index, value in enumerate(values, start)}
    rewards = {index: reward for part in gather_over_ranks(rewards) for index, reward in part.items()}
    if unjudged := sum(reward is None for reward in rewards.values()):
        logger.warning("The judge gave no reward to %d of %d samples.", unjudged, len(samples))
    return [rewards[index] for index in range(len(samples))]


def _as_reward(value: Any, index: int) -> float | None:
    if value is not None and not is_reward(value):
        raise ValueError(f"The judge gave row {index} the reward {value!r:.80}. Return a finite number, or None.")
    return None if value is None else float(value)
