"""Work that is split over the ranks, and journalled as it is done."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from accelerate import PartialState
from tqdm.auto import tqdm

from hf_optim._journal import Journal, Value
from hf_optim.scoring._fingerprint import digest
from hf_optim.scoring._ranks import gather_over_ranks, is_first_on_host, rank_and_world_size, require_same_on_all_ranks

# Yields results by their index, a few at a time.
Progress = Generator[Mapping[int, Value], None, None]
_EXCHANGED_AT_ONCE = 4096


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
