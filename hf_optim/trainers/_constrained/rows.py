"""The retained rows: their losses, and the gradient of a weighted sum of them."""

import copy
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from hf_optim.scoring._architecture import keep_4bit_layout
from hf_optim.scoring._ranks import require_same_on_all_ranks
from hf_optim.trainers._upstream import prepared_rows

_UNSCORED = -100


def as_groups(retained: Any) -> dict[str, Dataset]:
    """By the name that an error gives each."""
    is_grouped = isinstance(retained, Mapping) and retained
    groups = {f"`retained_dataset[{name!r}]`": rows for name, rows in retained.items()} if is_grouped else {}
    for name, rows in (groups := groups or {"`retained_dataset`": retained}).items():
        if not isinstance(rows, Dataset):
            raise TypeError(
                f"{name} must be a `datasets.Dataset`, as each step reads all of it; got a {type(rows).__name__}. Make "
                "one with `Dataset.from_list` or `load_dataset`."
            )
        if len(rows) == 0:
            raise ValueError(f"{name} has no rows. Add some.")
        if {"image", "images"} & set(rows.column_names):
            raise ValueError(f"{name} has images, but only text can be retained. Remove them.")
    return groups


class RetainedRows:
    """A case is what the worst is taken over: a row, or a group of rows. A row's loss is the mean over its tokens."""

    def __init__(self, trainer: Any, retained: Any, formatting_func: Any) -> None:
        self._trainer = trainer
        groups = [_tokenised(trainer, name, rows, formatting_func) for name, rows in as_groups(retained).items()]
        self._rows = [row for group in groups for row in group]
        self.names = [str(name) for name in retained] if isinstance(retained, Mapping) else None
        sizes = [len(group) for group in groups] if self.names else [1] * len(self._rows)
        self._sizes = torch.tensor(sizes)
        self._case_of = torch.arange(len(sizes)).repeat_interleave(self._sizes)
        self.digest = hashlib.sha256(repr((sizes, self._rows)).encode()).hexdigest()
        require_same_on_all_ranks(self.digest, "`retained_dataset`")
        keep_4bit_layout(trainer.model)

    def __len__(self) -> int:
        return len(self._rows)

    @torch.no_grad()
    def losses(self) -> Tensor:
        """Each case's, in float64 on the CPU."""
        found = torch.zeros(len(self), device=self._trainer.args.device)
        with self._without_dropout():
            for batch in self._own_batches(list(range(len(self)))):
                found[batch] = self._losses_of(batch).to(found)
        by_row = self._trainer.accelerator.reduce(found, "sum").cpu().double()
        return torch.zeros(len(self._sizes), dtype=by_row.dtype).index_add_(0, self._case_of, by_row) / self._sizes

    @torch.enable_grad()
    def gradient(self, case_weights: Tensor, parameters: list[Tensor]) -> list[Tensor]:
        """Of Σ weight · loss. Cases without weight, often the most, cost nothing."""
        weights = (case_weights / self._sizes)[self._case_of]
        total = [torch.zeros_like(parameter) for parameter in parameters]
        with self._without_dropout():
            for batch in self._own_batches(weights.nonzero()[:, 0].tolist()):
                losses = self._losses_of(batch)
                parts = torch.autograd.grad(losses @ weights[batch].to(losses), parameters, materialize_grads=True)
                for summed, part in zip(total, parts, strict=True):
                    summed.add_(part)
        return self._trainer.accelerator.reduce(total, "sum") if self._trainer.args.world_size > 1 else total

    def _own_batches(self, indices: list[int]) -> Iterator[list[int]]:
        args = self._trainer.args
        own = sorted(indices, key=lambda index: -len(self._rows[index][0]))[args.process_index :: args.world_size]
        size, is_quiet = args.retained_batch_size, args.disable_tqdm or args.process_index > 0
        for start in tqdm(range(0, len(own), size), "Retained rows", delay=10, leave=False, disable=is_quiet):
            yield own[start : start + size]

    def _losses_of(self, batch: list[int]) -> Tensor:
        ids, labels = ([torch.tensor(self._rows[index][part]) for index in batch] for part in (0, 1))
        inputs = {
            "input_ids": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=_UNSCORED),
        }
        # Past DDP's wrapper, which expects one backward pass on every rank for each forward pass.
        with self._trainer.accelerator.autocast():
            inputs = {name: grid.to(self._trainer.args.device) for name, grid in inputs.items()}
            output = self._trainer.model(**inputs, use_cache=False, fused_lm_head=True)
        return -output.log_probs.float().sum(1) / output.label_mask.sum(1)

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        was_training = self._trainer.model.training
        self._trainer.model.eval()
        try:
            yield
        finally:
            self._trainer.model.train(was_training)


def _tokenised(trainer: Any, name: str, rows: Dataset, formatting_func: Any) -> list[tuple[list[int], list[int]]]:
    """Token ids and labels, as TRL makes them for evaluation rows, except that none is packed, cut or dropped."""
    uncut, limit = copy.copy(trainer.args), trainer.args.max_length
    uncut.max_length = None
    try:
        rows = prepared_rows(trainer, rows, uncut, formatting_func, "retained")
    except (KeyError, TypeError, AttributeError) as error:
        for column in (c for c in ("prompt", "completion", "messages", uncut.dataset_text_field) if c in rows.features):
            if None in (cells := list(rows.with_format(None)[column])):
                raise ValueError(f"Row {cells.index(None)} of {name} has no `{column}`. Fill it in.") from error
        raise ValueError(
            f"{name} has the columns {rows.column_names} and cannot be tokenised ({error!r}). Each row needs "
            f"`{uncut.dataset_text_field}`, `messages`, `prompt` and `completion`, or `input_ids`."
        ) from error
    pairs = [(row["input_ids"], row["labels"]) for row in rows.with_format(None)]
    for index, (ids, labels) in enumerate(pairs):
        if limit is not None and len(ids) > limit:
            raise ValueError(
                f"Row {index} of {name} has {len(ids)} tokens, and the limit would not cover those past "
                f"`max_length={limit}`. Shorten the row, or raise that."
            )
        if len(labels) != len(ids) or all(label == _UNSCORED for label in labels[1:]):
            raise ValueError(f"Row {index} of {name} has no token to score, or not one label per token. Remove it.")
    return pairs
