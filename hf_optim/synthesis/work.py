"""What sampling and judging share: checked columns, and work that is split over the ranks and journalled."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset
from tqdm.auto import tqdm

from hf_optim.data.columns import TEMPLATE
from hf_optim.data.errors import Row, brief
from hf_optim.data.store import store_rows
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.rendering import Text
from hf_optim.utils.cache import Journal, Value
from hf_optim.utils.ranks import gather_over_ranks, is_first_on_host, rank_and_world_size, require_same_on_all_ranks

# Yields results by their index, a few at a time.
Progress = Generator[Mapping[int, Value], None, None]
_EXCHANGED_AT_ONCE = 4096

# What a pair keeps of its samples, since it decides how the prompt is rendered.
PROMPT_COLUMNS = ("prompt", *TEMPLATE)


# Splitting the work


def process_device() -> torch.device:
    """This process's device. Under a launcher, it also joins the other ranks."""
    if PartialState._shared_state or int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return PartialState(cpu=not PartialState._shared_state and not torch.accelerator.is_available()).device
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def progress_bar(description: str | None, **options: Any) -> tqdm:
    """It shows on the first rank, if it has a description and the work takes more than a second."""
    is_hidden = description is None or rank_and_world_size()[0] > 0
    return tqdm(desc=description, delay=1, mininterval=1, disable=is_hidden, **options)


def complete(
    journal: Journal[Value],
    keys: Sequence[str],
    work: Callable[[list[int]], Progress[Value]],
    description: str | None,
    run_length: int = 1,
) -> list[Value]:
    """The value of every key, on every rank. `work` gets this rank's share of the indices that no journal holds.

    Runs of `run_length` indices go to the same rank. Without a `description` there is no bar.
    """
    rank, world_size = rank_and_world_size()
    require_same_on_all_ranks(digest(keys), "rows")
    held = set().union(*gather_over_ranks({key for key in keys if key in journal.entries}))
    missing = {key: index for index, key in enumerate(keys) if key not in held}.values()
    own = [index for index in missing if index // run_length % world_size == rank]
    if own:
        total = len(own) + len(held) // world_size
        with progress_bar(description, total=total, initial=total - len(own)) as bar, closing(work(own)) as batches:
            for batch in batches:
                journal.add({keys[index]: value for index, value in batch.items()})
                bar.update(len(batch))
    values = journal.entries if world_size == 1 else _exchange(journal, keys)
    return [values[key] for key in keys]


def _exchange(journal: Journal[Value], keys: Sequence[str]) -> dict[str, Value]:
    values: dict[str, Value] = {}
    remaining = iter(keys)
    while block := list(islice(remaining, _EXCHANGED_AT_ONCE)):
        for part in gather_over_ranks({key: journal.entries[key] for key in block if key in journal.entries}):
            values |= {key: max(value, values.get(key, value)) for key, value in part.items()}
    if is_first_on_host():  # hosts without a shared file system each end up with everything
        journal.refresh()
        journal.add(values)
    return values


# Columns of prompts and samples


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
