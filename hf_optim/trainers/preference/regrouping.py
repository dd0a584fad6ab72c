"""The rows of an accumulation window, dealt into fewer and fuller micro-batches. Their gradients have the same sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hf_optim.trainers.preference.rows import Collator, length_of
from hf_optim.utils.ranks import maximum_over_ranks

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Regrouper:
    """Regroups the windows of one run.

    Attributes:
        budget: The tokens that a micro-batch may hold, unless one of the window's own holds more.
        length_limit: A window that has a longer sequence is left as it is.
    """

    collate: Collator
    budget: int
    length_limit: int | None = None

    def __call__(self, batches: list[Inputs], device: torch.device, is_packed: bool) -> list[Inputs]:
        """As many batches as came in, since Trainer counts them, but the first ones may be empty. All ranks call it."""
        hosts = [batch["host"] for batch in batches]
        rows = [row for host in hosts for row in host.rows]
        lengths = [length_of(row) for row in rows]
        budget = max(self.budget, *(sum(length_of(row) for row in host.rows) for host in hosts))
        longest = max(len(row["prompt_ids"]) + len(ids) for row in rows for ids in row["completion_ids"])
        # Padding would take more memory in larger batches.
        is_free = is_packed and (self.length_limit is None or longest <= self.length_limit)
        count = fewest_groups(lengths, budget, len(batches)) if is_free else len(batches)
        # Sharded ranks must run equally many.
        count = int(maximum_over_ranks(torch.tensor(count)))
        if count == len(batches):
            return batches
        counted = [float(place < host.counted) for host in hosts for place in range(len(host.rows))]
        regrouped = []
        for group in deal(lengths, count):
            batch = self.collate([rows[index] for index in group])
            batch["counted"] = torch.tensor([counted[index] for index in group])
            regrouped.append({name: _sent(item, device) for name, item in batch.items()})
        nothing = regrouped[0]["input_ids"][:0]
        return [{"input_ids": nothing, "attention_mask": nothing}] * (len(batches) - count) + regrouped


def is_empty(inputs: Inputs) -> bool:
    return "tokens" not in inputs


def _sent(item: Any, device: torch.device) -> Any:
    if not hasattr(item, "to"):
        return item
    return item.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else item.to(device)


def token_budget(lengths: Sequence[int], batch_size: int) -> int:
    """A size that the longest batch of an epoch reaches in any order of the rows, so that it needs no more memory."""
    batch_size = min(batch_size, len(lengths))
    batches = -(-len(lengths) // batch_size)
    # The longest row may end up in the epoch's last batch, which may be short.
    companions = (len(lengths) - 1) % batch_size
    return max(max(lengths) + companions * min(lengths), sum(lengths) // batches)


def deal(lengths: Sequence[int], count: int) -> list[list[int]]:
    """The indices in `count` groups of about equal length: the longest row goes first, to the emptiest group."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        emptiest = loads.index(min(loads))
        groups[emptiest].append(index)
        loads[emptiest] += lengths[index]
    return groups


def fewest_groups(lengths: Sequence[int], budget: int, at_most: int) -> int:
    """The smallest count at which `deal` keeps every group within the budget, or else `at_most`."""
    for count in range(-(-sum(lengths) // budget), at_most):
        if all(sum(lengths[index] for index in group) <= budget for group in deal(lengths, count)):
            return count
    return at_most
