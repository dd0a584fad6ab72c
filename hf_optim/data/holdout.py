"""Holding rows out. Rows that ask the same stay on one side, or the held-out result would measure memory."""

import json
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from statistics import median
from typing import Any

import xxhash
from datasets import Dataset

from hf_optim.data.columns import CONVERSATION, SYNONYMS
from hf_optim.data.errors import RowError
from hf_optim.data.messages import Messages, as_messages, parse_transcript, to_text

# Where a row keeps what it asks, in the order in which the recipes look for it.
_PROMPT_COLUMNS = ("prompt", *CONVERSATION, "problem", *SYNONYMS["prompt"])
_TOKEN_COLUMNS = ("input_ids", "labels", "completion_mask", "assistant_masks")


def hold_out(rows: Dataset, keys: Sequence[str], size: float, seed: int) -> tuple[Dataset, Dataset]:
    """The training rows, and about `size` others, a share if below 1. No key is on both sides."""
    distinct = list(dict.fromkeys(keys))
    order = random.Random(seed).sample(distinct, len(distinct))
    train, held_out = split_indices(keys, order, size * len(rows) if size < 1 else size, f"test_split_size={size}")
    return rows.select(train), rows.select(held_out)


def split_indices(keys: Sequence[str], order: Sequence[str], wanted: float, flag: str) -> tuple[list[int], list[int]]:
    """The rows to train on, and those to hold out: all rows of the first keys in `order`, until there are `wanted`."""
    counts, reserved = Counter(keys), set()
    # One very common prompt, such as a greeting, would make up the held-out rows by itself.
    most = max(wanted, 4 * median(counts.values() or [0]))
    for key in sorted(order, key=lambda key: counts[key] > most):
        if wanted > 0:
            reserved.add(key)
            wanted -= counts[key]
    if not 0 < len(reserved) < len(counts):
        raise ValueError(
            f"`{flag}` leaves one side empty: the {len(keys)} rows have {len(counts)} distinct prompts or inputs. "
            "Change it, or add rows. In a .txt file, a blank line ends a row."
        )
    train, held_out = ([i for i, key in enumerate(keys) if (key in reserved) == side] for side in (False, True))
    return train, held_out


def input_keys(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """For rows that hold nothing but what the model reads."""
    return [_digest([_tidy(cell) for cell in row.values()]) for row in rows]


def prompt_keys(rows: Dataset, text_column: str = "text") -> list[str]:
    """Equal for rows with the same prompt, and for conversations that open with the same question."""
    openings, prompts = [], []
    read = [name for name in rows.column_names if name in (*_PROMPT_COLUMNS, text_column, "input", *_TOKEN_COLUMNS)]
    for row in rows.select_columns(read or rows.column_names).with_format(None):
        opening, prompt = _asked(row, text_column)
        openings.append(_digest(opening))
        prompts.append(_digest(prompt))
    # What most rows open with is a preamble, such as few-shot examples, and tells them apart from nothing.
    counts = Counter(openings)
    return [prompt if 2 * counts[key] > len(rows) else key for key, prompt in zip(openings, prompts, strict=True)]


def _asked(row: Mapping[str, Any], text_column: str) -> tuple[Any, Any]:
    """The row's first question, and all that stands before its last answer. In a mixture, other layouts are null."""
    column = next((name for name in (*_PROMPT_COLUMNS, text_column) if row.get(name) is not None), None)
    if column is None:
        whole = _unscored_start(row) or row.get("input_ids") or dict(row)
        return whole, whole
    try:
        text = parse_transcript(to_text(row[column], column))
    except RowError:  # the recipe names the row later
        return row[column], row[column]
    if isinstance(text, str) and column == "instruction":  # Alpaca's instruction goes on in `input`
        text = f"{text} {row.get('input') or ''}"
    turns = as_messages(text, "user")
    question = [turn for turn in turns if turn["role"] == "user"][:1]
    if column == "prompt":
        return _said(question or turns), _said(turns)
    while len(turns) > 1 and turns[-1]["role"] == "assistant":
        turns = turns[:-1]
    return _said(question or turns), [_said(turns), row.get(text_column) if column not in CONVERSATION else None]


def _unscored_start(row: Mapping[str, Any]) -> list[int]:
    """The prompt of a tokenised row."""
    masks = row.get("completion_mask") or row.get("assistant_masks")
    is_scored = masks or [label != -100 for label in row.get("labels") or ()] if row.get("input_ids") else []
    length = sum(1 for _ in takewhile(lambda scored: not scored, is_scored))
    return row["input_ids"][:length] if length > 1 else []  # a lone BOS is no prompt


def _said(turns: Messages) -> list[Any]:
    return [(turn["role"], _tidy(turn.get("content"))) for turn in turns]


def _tidy(cell: Any) -> Any:
    return " ".join(cell.split()) if isinstance(cell, str) else cell


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, default=str).encode())
