"""Retained rows that have answers: their losses, and the gradients of those."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from hf_optim.scoring.rendering import template_kwargs_of
from hf_optim.trainers.long_rows import UNSCORED
from hf_optim.trainers.upstream import prepared_rows
from hf_optim.utils.patching import in_eval_mode
from hf_optim.utils.ranks import require_same_on_all_ranks

_CONTENT = "\ue000"  # stands in for a message; no template holds this character


def as_groups(retained: Any, argument: str) -> dict[str, Dataset]:
    """The checked data sets, by the name that an error gives each."""
    groups = {f"`{argument}`": retained}
    if isinstance(retained, Mapping) and retained:
        groups = {f"`{argument}[{name!r}]`": rows for name, rows in retained.items()}
    for name, rows in groups.items():
        if not isinstance(rows, Dataset):
            raise TypeError(
                f"{name} must be a `datasets.Dataset`, as all of it is measured; got a {type(rows).__name__}. Make "
                "one with `Dataset.from_list` or `load_dataset`."
            )
        if len(rows) == 0:
            raise ValueError(f"{name} has no rows. Add some.")
        if {"image", "images"} & set(rows.column_names):
            raise ValueError(f"{name} has images, but only text can be retained. Remove them.")
    return groups


def local_batches(
    args: Any, indices: Iterable[int], length: Callable[[int], int], is_shared: bool = True
) -> Iterator[list[int]]:
    """This rank's part of the rows, or all unless `is_shared`. Longest first, so that a batch pads little."""
    own = sorted(indices, key=length, reverse=True)
    if is_shared:
        own = own[args.process_index :: args.world_size]
    size, is_quiet = args.retained_batch_size, args.disable_tqdm or args.process_index > 0
    for start in tqdm(range(0, len(own), size), "Retained rows", delay=10, leave=False, disable=is_quiet):
        yield own[start : start + size]


class RetainedRows:
    """The retained rows' losses and gradients. A case is what the worst is taken over: a row, or a group of rows.

    A row's loss is the mean over its tokens. With `text_only`, those leave out EOS and the chat template: a model
    learns them from any training rows, and their falling loss would hide a rise of the loss on the text.
    """

    def __init__(self, trainer: Any, retained: Any, argument: str) -> None:
        # The releases that left long rows to TRL also scored EOS and the template.
        self._trainer, self.text_only = trainer, trainer._keeps_all_rows
        groups = [
            _tokenised(trainer, name, rows, self.text_only) for name, rows in as_groups(retained, argument).items()
        ]
        self._rows = [row for group in groups for row in group]
        self.names = [str(name) for name in retained] if isinstance(retained, Mapping) else None
        sizes = [len(group) for group in groups] if self.names else [1] * len(self._rows)
        self._sizes = torch.tensor(sizes)
        self._case_of = torch.arange(len(sizes)).repeat_interleave(self._sizes)
        self.digest = hashlib.sha256(repr((sizes, self._rows)).encode()).hexdigest()
        require_same_on_all_ranks(self.digest, f"`{argument}`")

    def __len__(self) -> int:
        return len(self._rows)

    @torch.no_grad()
    def losses(self) -> Tensor:
        """Each case's loss, in float64 on the CPU."""
        found = torch.zeros(len(self), device=self._trainer.args.device)
        with in_eval_mode(self._trainer.model):
            for batch in self._local_batches(list(range(len(self)))):
                found[batch] = self._losses_of(batch).to(found)
        by_row = self._trainer.accelerator.reduce(found, "sum").cpu().double()
        return torch.zeros(len(self._sizes), dtype=by_row.dtype).index_add_(0, self._case_of, by_row) / self._sizes

    @torch.enable_grad()
    def gradient(self, case_weights: Tensor, parameters: list[Tensor]) -> list[Tensor]:
        """The gradient of Σ weight · loss. Cases of weight 0, often the majority, are skipped."""
        weights = (case_weights / self._sizes)[self._case_of]
        total = [torch.zeros_like(parameter) for parameter in parameters]
        with in_eval_mode(self._trainer.model):
            for batch in self._local_batches(weights.nonzero()[:, 0].tolist()):
                losses = self._losses_of(batch)
                parts = torch.autograd.grad(losses @ weights[batch].to(losses), parameters, materialize_grads=True)
                for summed, part in zip(total, parts, strict=True):
                    summed.add_(part)
        return self._trainer.accelerator.reduce(total, "sum") if self._trainer.args.world_size > 1 else total

    def _local_batches(self, indices: list[int]) -> Iterator[list[int]]:
        return local_batches(self._trainer.args, indices, lambda index: len(self._rows[index][0]))

    def _losses_of(self, batch: list[int]) -> Tensor:
        ids, labels = ([torch.tensor(self._rows[index][part]) for index in batch] for part in (0, 1))
        inputs = {
            "input_ids": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=UNSCORED),
        }
        # This bypasses DDP's wrapper, which expects one backward pass on every rank for each forward pass.
        with self._trainer.accelerator.autocast():
            inputs = {name: grid.to(self._trainer.args.device) for name, grid in inputs.items()}
            output = self._trainer.model(**inputs, use_cache=False, fused_lm_head=True)
        return -output.log_probs.float().sum(1) / output.label_mask.sum(1)


def _tokenised(trainer: Any, name: str, rows: Dataset, text_only: bool) -> list[tuple[list[int], list[int]]]:
    """Token ids and labels, as TRL makes them for evaluation rows, except that none is packed, cut or dropped."""
    uncut, limit = copy.copy(trainer.args), trainer._length_limit(trainer.args)
    uncut.max_length, formatting_func = None, trainer._formatting_func
    if rows.column_names == ["prompt"] and formatting_func is None:
        raise ValueError(f"{name} has prompts but no answers. Set `kl_limit`, such as 0.05, or add a `completion`.")
    has_own_labels = "input_ids" in rows.column_names and "labels" in rows.column_names
    try:
        if formatting_func is None:
            rows = trainer._rendered(rows, trainer.processing_class, uncut, name, limit)
        rows = prepared_rows(trainer, rows, uncut, formatting_func, "retained")
    except (KeyError, TypeError, AttributeError) as error:
        for column in ("prompt", "completion", "messages", uncut.dataset_text_field):
            cells = list(rows.with_format(None)[column]) if column in rows.features else []
            if None in cells:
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
    options = {"chat_template": trainer.chat_template, **template_kwargs_of(row)}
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
