"""The retained rows: their losses, and the gradient of a weighted sum of them."""

import copy
import hashlib
import json
import re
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
from hf_optim.trainers.long_rows import UNSCORED

_CONTENT = "\ue000"  # stands in for a message; no template holds this character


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
    """A case is what the worst is taken over: a row, or a group of rows. A row's loss is the mean over its tokens.

    With `text_only`, those leave out EOS and the chat template. A model learns them from any training rows, and their
    fall would hide a rise of the loss on the text.
    """

    def __init__(self, trainer: Any, retained: Any, formatting_func: Any, text_only: bool) -> None:
        self._trainer, self.text_only = trainer, text_only
        groups = [_tokenised(trainer, *group, formatting_func, text_only) for group in as_groups(retained).items()]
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
            "labels": pad_sequence(labels, batch_first=True, padding_value=UNSCORED),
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


def _tokenised(
    trainer: Any, name: str, rows: Dataset, formatting_func: Any, text_only: bool
) -> list[tuple[list[int], list[int]]]:
    """Token ids and labels, as TRL makes them for evaluation rows, except that none is packed, cut or dropped."""
    uncut, limit = copy.copy(trainer.args), trainer._length_limit(trainer.args)
    uncut.max_length = None
    has_own_labels = "input_ids" in rows.column_names and "labels" in rows.column_names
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
    pairs = [
        (row["input_ids"], _text_labels(trainer, row) if text_only and not has_own_labels else row["labels"])
        for row in rows.with_format(None)
    ]
    for index, (ids, labels) in enumerate(pairs):
        if limit is not None and len(ids) > limit:
            raise ValueError(
                f"Row {index} of {name} has {len(ids)} tokens, but `max_length` and the model's context allow {limit}. "
                "Shorten the row, or raise `max_length`."
            )
        if len(labels) != len(ids) or all(label == UNSCORED for label in labels[1:]):
            raise ValueError(f"Row {index} of {name} has no token to score, or not one label per token. Remove it.")
    return pairs


def _text_labels(trainer: Any, row: dict[str, Any]) -> list[int]:
    """The row's labels, without special tokens and whatever else its chat template wrote."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    special = {*tokenizer.all_special_ids, *(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)}
    special.discard(None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id)
    written = _template_tokens(trainer, tokenizer, row)
    return [UNSCORED if label in special or place in written else label for place, label in enumerate(row["labels"])]


def _template_tokens(trainer: Any, tokenizer: Any, row: dict[str, Any]) -> set[int]:
    """The places of tokens such as role names, a default system prompt and line breaks between turns."""
    turns = row["prompt"] + row["completion"] if "prompt" in row and "completion" in row else row.get("messages")
    if not isinstance(turns, list) or not tokenizer.is_fast:
        return set()
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"chat_template": trainer.chat_template, "tools": tools or None, **row.get("chat_template_kwargs", {})}
    blanked = [{**turn, "content": _CONTENT} if isinstance(turn.get("content"), str) else turn for turn in turns]
    text, frame = (trainer.processing_class.apply_chat_template(t, tokenize=False, **options) for t in (turns, blanked))
    found = re.fullmatch("(.*?)".join(map(re.escape, frame.split(_CONTENT))), text, re.DOTALL)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    # Tool calls and reasoning are the row's own words, but stand outside its contents.
    has_more = any(value for turn in turns for key, value in turn.items() if key not in ("role", "content"))
    if has_more or found is None or encoded["input_ids"] != row["input_ids"]:
        return set()
    contents = [found.span(number + 1) for number in range(len(found.groups()))]
    return {
        place
        for place, (start, end) in enumerate(encoded["offset_mapping"])
        if not any(start < last and first < max(end, start + 1) for first, last in contents)
    }
