"""The examples, the rows that they are judged on, and the prompts made of both."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from datasets import Dataset

from hf_optim._cli.common.flags import column_mapping
from hf_optim._cli.common.templates import prompted_splits, template_of
from hf_optim._cli.order_examples.arguments import DEFAULT_FEWSHOT, OrderArguments
from hf_optim._logging import get_logger
from hf_optim.data._messages import as_messages
from hf_optim.data._plain import load_rows, renamed
from hf_optim.data._templates import Template
from hf_optim.scoring._encoding import Text, template_kwargs_of
from hf_optim.scoring._fingerprint import digest
from hf_optim.trainers._pazo.text_tasks import NO_LABEL, _label_index

logger = get_logger(__name__)

Row = dict[str, Any]


class Rows(NamedTuple):
    """No prompt occurs twice in them. Each has `choices` and the index `label`, or a `completion`."""

    examples: list[Row]
    search: list[Row]
    held_out: list[Row]


def draw_rows(recipe: OrderArguments) -> Rows:
    template, rng, seen = template_of(recipe), random.Random(recipe.seed), set[str]()
    train, test = prompted_splits(recipe, template, recipe.seed)

    def unseen(rows: Dataset, name: str) -> Iterator[Row]:
        for index in rng.sample(range(len(rows)), len(rows)):
            row = _checked(rows[index], f"Row {index} of the {name} data")
            if (key := digest(row["prompt"])) not in seen:
                seen.add(key)
                yield row

    pool = unseen(train, "train")
    examples = _own_examples(recipe, template) or list(islice(pool, recipe.num_fewshot or DEFAULT_FEWSHOT))
    seen.update(digest(row["prompt"]) for row in examples)
    search = list(islice(pool, recipe.search_rows))
    held_out = list(islice(pool if test is None else unseen(test, "held-out"), recipe.held_out_rows))
    rows = Rows(examples, search, held_out)
    counts = f"{len(examples)} examples, {len(search)} rows to search on and {len(held_out)} held-out rows"
    if len(examples) < 2 or not search or not held_out:
        raise ValueError(
            f"The distinct prompts give {counts}, but at least 2, 1 and 1 are needed. Add rows, or change "
            "`num_fewshot` or `search_rows`."
        )
    if len({(isinstance(row["prompt"], str), "choices" in row) for part in rows for row in part}) > 1:
        raise ValueError("The rows mix text with messages, or `choices` with `completion`. Give all rows one form.")
    if len(search) < recipe.search_rows or len(held_out) < recipe.held_out_rows:
        logger.warning("The data has few distinct prompts, so there are only %s.", counts)
    return rows


def _own_examples(recipe: OrderArguments, template: Template | None) -> list[Row]:
    """In the data's columns, or as this recipe saves them."""
    if not recipe.examples:
        return []
    rows = load_rows(recipe.examples, encoding=recipe.dataset_encoding)
    if set(rows.column_names) not in ({"prompt", "completion"}, {"prompt", "choices", "label"}):
        rows = renamed(rows, column_mapping(recipe.dataset_columns), recipe.examples)
        rows = rows if template is None else template.apply(rows, "examples")
    return [_checked(row, f"Row {index} of {recipe.examples}") for index, row in enumerate(rows)]


def _checked(row: Row, place: str) -> Row:
    prompt, completion = row.get("prompt"), row.get("completion")
    try:
        if not prompt or not isinstance(prompt, str | list):
            raise ValueError("`prompt` must be text or a list of messages.")
        if template_kwargs_of(row):
            raise ValueError("rows that share a prompt cannot have their own `tools` or `chat_template_kwargs`.")
        if row.get("choices") is not None:
            if (label := _label_index(row["choices"], row.get("label"))) == NO_LABEL:
                raise ValueError("`label` is missing or −1. Use a split with labels, as set by `dataset_test_split`.")
            return {"prompt": prompt, "choices": row["choices"], "label": label}
        if not completion or not isinstance(completion, type(prompt)):
            raise ValueError("it needs a `completion` in the form of its `prompt`, or `choices` and a `label`.")
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    return {"prompt": prompt, "completion": completion}


def answers_of(row: Row) -> list[Any]:
    if "completion" in row:
        return [row["completion"]]
    return [text if isinstance(row["prompt"], str) else as_messages(text, "assistant") for text in row["choices"]]


def few_shot_prompt(examples: Sequence[Row], prompt: Text, separator: str) -> Text:
    """The solved examples, then `prompt`. A system message that they share with it stands once, at the start."""
    solved = [row["prompt"] + answers_of(row)[row.get("label", 0)] for row in examples]
    if isinstance(prompt, str):
        return separator.join([*solved, prompt])
    system = [message for message in prompt[:1] if message["role"] == "system"]
    return system + [message for turns in (*solved, prompt) for message in turns if message not in system]
