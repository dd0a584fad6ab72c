"""Checked access to the columns of prompts and samples."""

from collections.abc import Sequence
from typing import Any

from datasets import Dataset

from hf_optim.data._columns import TEMPLATE
from hf_optim.data._errors import Row, brief
from hf_optim.data._store import store_rows
from hf_optim.scoring._encoding import Text
from hf_optim.scoring._fingerprint import digest

# What a pair keeps of its samples, since it decides how the prompt is rendered.
PROMPT_COLUMNS = ("prompt", *TEMPLATE)


def as_dataset(rows: Dataset | Sequence[Any], name: str, needs: Sequence[str]) -> Dataset:
    """A data set that has these columns, from one or from a list of rows or of bare prompts."""
    if not isinstance(rows, Dataset | list | tuple):
        raise TypeError(f"`{name}` must be a `datasets.Dataset` or a list, not {type(rows).__name__}.")
    if len(rows) == 0:
        raise ValueError(f"There are no {name}. Check the file and the split.")
    if not isinstance(rows, Dataset):
        rows = stored([row if isinstance(row, dict) else {"prompt": row} for row in rows])
    if missing := [column for column in needs if column not in rows.column_names]:
        raise ValueError(f"The {name} lack the columns {missing}, and have {rows.column_names}. Add or rename them.")
    return rows.with_format(None)


def stored(rows: Sequence[Row], carried: Dataset | None = None) -> Dataset:
    """Memory-mapped rows, beside the columns of `carried` that they do not replace."""
    if carried is not None:
        kept = [name for name in carried.column_names if name not in rows[0]]
        carried = carried.select_columns(kept) if kept else None
    return store_rows(lambda: rows, carried)


def check_text(value: Any, column: str, index: int, may_be_empty: bool = False) -> None:
    is_chat = isinstance(value, list) and all(isinstance(turn, dict) and turn.get("role") for turn in value)
    if not (is_chat and value) and not (isinstance(value, str) and (may_be_empty or value.strip())):
        raise ValueError(
            f"Row {index} has the `{column}` {brief(value)}. Give it text, or messages with a `role` and `content`."
        )


def text_of(completion: Text) -> str:
    return completion if isinstance(completion, str) else "".join(turn.get("content") or "" for turn in completion)


def shaped_like(prompt: Text, completion: Text) -> Text:
    """An answer to messages is a message."""
    is_bare = isinstance(completion, str) and not isinstance(prompt, str)
    return [{"role": "assistant", "content": completion}] if is_bare else completion


def by_prompt(samples: Dataset) -> dict[str, list[int]]:
    """The samples of each prompt, under its digest."""
    groups: dict[str, list[int]] = {}
    for index, row in enumerate(samples.select_columns([c for c in PROMPT_COLUMNS if c in samples.column_names])):
        check_text(row["prompt"], "prompt", index)
        groups.setdefault(digest(row), []).append(index)
    return groups


def pair_row(samples: Dataset, sides: dict[str, int]) -> Row:
    """The samples at these indices as one row. `unfinished` names the sides that hit the length limit."""
    rows = {side: samples[index] for side, index in sides.items()}
    pair = {name: value for name, value in rows["chosen"].items() if name in PROMPT_COLUMNS}
    for side, row in rows.items():
        check_text(row["completion"], "completion", sides[side], may_be_empty=True)
        pair[side] = shaped_like(row["prompt"], row["completion"])
    if "is_truncated" in samples.column_names:
        pair["unfinished"] = [side for side, row in rows.items() if row["is_truncated"]]
    return pair
