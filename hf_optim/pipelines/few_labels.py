"""The rows of a fusion on few labels: the labelled pairs, the unlabelled prompts, and the pivot's answers to those."""

from collections.abc import Iterator
from typing import Any

from datasets import Dataset

from hf_optim.data.columns import SYNONYMS, ColumnNames, mapping_within
from hf_optim.data.comparisons import comparison_in
from hf_optim.data.demo import GENERATED
from hf_optim.data.errors import Row
from hf_optim.data.holdout import prompt_keys
from hf_optim.data.load import load_rows, renamed
from hf_optim.data.messages import as_messages
from hf_optim.losses.calibration import MIN_PAIRS
from hf_optim.reporting.survey import require_enough_pairs
from hf_optim.scripts.arguments import FusionArguments, column_mapping
from hf_optim.synthesis.decoding import Sampling
from hf_optim.synthesis.problems import PromptArguments, as_problems
from hf_optim.synthesis.work import PROMPT_COLUMNS, by_prompt, shaped_like, stored
from hf_optim.trainers.preference.scores import standard_pairs

_SIDES = ("chosen", "rejected")


def labelled_pairs(rows: Dataset, split: str, options: PromptArguments, tokenizer: Any) -> Dataset | None:
    """The rows as pairs whose prompts have the unlabelled prompts' form. None if they are not pairs."""
    try:
        pairs = standard_pairs(rows, split)
    except ValueError:
        if _are_meant_as_pairs(rows):
            raise
        return None
    asked = as_problems(pairs, f"the {split} data", options, tokenizer)
    shaped = []
    for pair, prompt in zip(pairs, asked["prompt"], strict=True):
        # Answers that continue an assistant's turn would make no sense without it.
        is_continued = not isinstance(pair["prompt"], str) and pair["prompt"][-1]["role"] == "assistant"
        prompt = pair["prompt"] if is_continued else prompt
        shaped.append({"prompt": prompt, **{side: shaped_like(prompt, pair[side]) for side in _SIDES}})
    return stored(shaped, pairs)


def _are_meant_as_pairs(rows: Dataset) -> bool:
    names = ColumnNames(None)
    columns = tuple(names.resolve(rows.column_names))
    return not {*_SIDES, *SYNONYMS["rejected"]}.isdisjoint(columns) or comparison_in(columns, names) is not None


def pair_columns(pairs: Dataset) -> Dataset:
    """What a pipeline's own pairs have. Scores that the rows carry would be of the text before it was shaped."""
    return _with_columns(pairs, (*PROMPT_COLUMNS, *_SIDES, "unfinished"))


def check_enough(few: Dataset, are_pairs: bool) -> None:
    """Refuse pairs, or prompts for the judge, that are sure to be too few to calibrate the sources."""
    if are_pairs:
        require_enough_pairs(len(few))
    elif (count := len(by_prompt(few))) < MIN_PAIRS:
        raise ValueError(
            f"The train data has {count} distinct prompts, which give a pair each at most. That is too few: "
            f"calibrating the sources takes at least {MIN_PAIRS} labelled pairs. Add more: a hundred or so is a good "
            "start."
        )


def check_answers_can_differ(sampling: Sampling, num_responses: int) -> None:
    if num_responses < 2 or sampling.temperature == 0 or sampling.top_k == 1:
        raise ValueError(
            "An unlabelled prompt needs two different answers. Set `pivot_num_responses` to 2 or more, and use a "
            "`temperature` above 0, without `top_k=1`."
        )


def load_unlabeled_prompts(options: FusionArguments) -> Dataset | None:
    """The rows that `unlabeled_dataset_name` names, under those of `dataset_columns` that they have."""
    name = options.unlabeled_dataset_name
    if not name:
        return None
    rows = GENERATED[name]("train") if name in GENERATED else load_rows(name, encoding=options.dataset_encoding)
    if rows.column_names == ["text"]:
        return rows.rename_column("text", "prompt")
    mapping = column_mapping(options.dataset_columns) or {}
    return renamed(rows, mapping_within(mapping, rows.column_names), name)


def distinct_prompts(problems: Dataset) -> Dataset:
    return _with_columns(problems, PROMPT_COLUMNS).select([rows[0] for rows in by_prompt(problems).values()])


def without_prompts_of(rows: Dataset, held_out: Dataset) -> Dataset:
    """The rows that ask nothing that a held-out row asks, by the rule of `test_split_size`."""
    # Keyed together, as a question that most rows open with is a preamble in both.
    prompts = (as_messages(prompt, "user") for part in (rows, held_out) for prompt in part["prompt"])
    texts = ([{"role": turn["role"], "content": str(turn.get("content"))} for turn in turns] for turns in prompts)
    keys = prompt_keys(stored([{"prompt": turns} for turns in texts]))
    reserved = set(keys[len(rows) :])
    return rows.select([index for index, key in enumerate(keys[: len(rows)]) if key not in reserved])


def distinct_answers(samples: Dataset) -> Iterator[Row]:
    """For each prompt, a row of its `completions` without repeats. `unfinished` has the places of those cut off."""
    for indices in by_prompt(samples).values():
        drawn = [samples[index] for index in indices]
        kept = list({str(sample["completion"]): sample for sample in drawn}.values())
        yield {
            **{name: value for name, value in drawn[0].items() if name in PROMPT_COLUMNS},
            "completions": [sample["completion"] for sample in kept],
            "unfinished": [place for place, sample in enumerate(kept) if sample["is_truncated"]],
        }


def _with_columns(rows: Dataset, names: tuple[str, ...]) -> Dataset:
    return rows.select_columns([name for name in names if name in rows.column_names])
