"""`hf-optim inspect`: what a feedback file was understood to hold."""

import re
from collections.abc import Iterator

import numpy as np
from datasets import Dataset
from tqdm.auto import tqdm

from hf_optim.data import load_feedback
from hf_optim.data.columns import STANDARD, TEMPLATE, unfinished_among
from hf_optim.data.demo import GENERATED
from hf_optim.data.errors import Row
from hf_optim.data.layouts import standardize
from hf_optim.data.rows import row_kind
from hf_optim.scoring.architecture import context_length
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.scoring.fingerprint import digest
from hf_optim.scoring.reasoning import LosslessEncoder
from hf_optim.scoring.rendering import Encoded, Encoder, Example, template_kwargs_of, truncate
from hf_optim.scripts.arguments import add_data_flags, command_parser, reading_options
from hf_optim.trainers.pro import Census, grade_feedback

_READ_COLUMNS = (*STANDARD, *TEMPLATE, "unfinished")


def main(argv: list[str]) -> None:
    parser = command_parser("inspect")
    parser.add_argument("file", help="anything that load_feedback reads, or a demo's data such as generated:mixed")
    parser.add_argument(
        "--model_name_or_path",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="whose tokenizer and chat template to use; no weights are loaded (default: %(default)s)",
    )
    parser.add_argument("--max_length", type=int, default=1024, help="in tokens, as in training (default: %(default)s)")
    parser.add_argument("--row", type=int, default=0, help="the row to render, counted from 0")
    parser.add_argument("--sample", type=int, default=5000, help="tokenise at most so many rows, evenly spaced")
    add_data_flags(parser)
    options = parser.parse_args(argv)
    if options.max_length < 2 or options.sample < 1:
        raise ValueError("`--max_length` must be at least 2, and `--sample` at least 1.")

    if options.file not in GENERATED:
        rows = load_feedback(options.file, **reading_options(options))
    elif any(reading_options(options).values()):
        raise ValueError(f"The `--dataset_*` flags do not apply to {options.file}. Remove them.")
    else:
        rows = standardize(GENERATED[options.file]("train"))
    if not 0 <= options.row < len(rows):
        raise ValueError(f"There is no row {options.row}: choose `--row` from 0 to {len(rows) - 1}.")
    _show(_contents(rows))
    checkpoint = Checkpoint(options.model_name_or_path)
    encoder = LosslessEncoder(checkpoint.tokenizer())
    limit = min(options.max_length, context_length(checkpoint.config) or options.max_length)
    _show([f"{'Tokenizer':<13}{options.model_name_or_path}"])
    _show(_lengths(rows, encoder, limit, options.sample))
    _show(_rendered(rows[options.row], options.row, encoder, limit))


def _show(lines: Iterator[str] | list[str]) -> None:
    for line in lines:
        # Control characters in the data must not reach the terminal.
        print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], line))


def _contents(rows: Dataset) -> Iterator[str]:
    census, judgements, subjects, ties = Census(), set(), set(), 0
    for row in tqdm(rows, desc="Counting", leave=False):
        census.add(row)
        completions, grades = grade_feedback(row)
        graded = sorted(zip(map(digest, completions), grades, strict=True))
        judgements.add(digest([row["prompt"], graded]))
        subjects.add(digest([row["prompt"], [text for text, _ in graded]]))
        ties += len({text for text, _ in graded}) < len(graded)

    form = "plain text" if isinstance(rows[0]["prompt"], str) else "conversations"
    yield f"{'Rows':<13}{len(rows):,} ({form}): " + ", ".join(f"{n:,} {kind}" for kind, n in census.kinds.items())
    others = [name for name in rows.column_names if name not in _READ_COLUMNS]
    read = ", ".join(name for name in rows.column_names if name in _READ_COLUMNS)
    yield f"{'Columns':<13}{read}" + (f"; also kept: {', '.join(others)}" if others else "")
    if census.labels:
        desired, undesired = census.labels[True], census.labels[False]
        yield (
            f"{'Labels':<13}{desired:,} desired ({desired / (desired + undesired):.0%}), {undesired:,} undesired; "
            "class weights {:.3g} and {:.3g}".format(*census.class_weights())
        )
    if census.kinds["scalar"]:
        yield (
            f"{'Scores':<13}{census.lowest:g} to {census.highest:g}; {census.flat_groups:,} prompts have one response "
            "or equal scores"
        )
    repeats, conflicts = len(rows) - len(judgements), len(judgements) - len(subjects)
    yield (
        f"{'Duplicates':<13}{repeats:,} rows repeat an earlier one, {conflicts:,} judge the same texts differently, "
        f"{ties:,} hold one completion twice"
    )


def _encode(row: Row, index: int, encoder: Encoder) -> Encoded:
    unfinished = unfinished_among(row, ("chosen", "rejected"))
    try:
        return encoder.encode(Example(row["prompt"], grade_feedback(row)[0], template_kwargs_of(row), unfinished))
    except ValueError as error:
        raise ValueError(f"Row {index}: {error}") from error


def _lengths(rows: Dataset, encoder: Encoder, limit: int, sample: int) -> Iterator[str]:
    prompts, truncated, dropped = [], [], []
    completions: list[int] = []
    indices = range(0, len(rows), -(-len(rows) // sample))
    for index in tqdm(indices, desc="Tokenising", leave=False):
        prompt, group = _encode(rows[index], index, encoder)
        prompts.append(len(prompt))
        completions += map(len, group)
        if len(prompt) >= limit:
            dropped.append(index)
        elif len(prompt) + max(map(len, group)) > limit:
            truncated.append(index)
    for name, lengths in (("Prompt", prompts), ("Completion", completions)):
        median, high, longest = np.percentile(lengths, [50, 90, 100])
        yield f"{name:<13}median {median:.0f}, 90th percentile {high:.0f}, longest {longest:.0f} tokens"
    among = f"of {len(indices):,}" + (" sampled" if len(indices) < len(rows) else "")
    for name, found in (("Truncated", truncated), ("Dropped", dropped)):
        yield f"{name:<13}{len(found):,} {among} rows at {limit} tokens" + (
            f" (first: row {found[0]})" if found else ""
        )


def _rendered(row: Row, index: int, encoder: Encoder, limit: int) -> Iterator[str]:
    whole = _encode(row, index, encoder)
    kept, decode = truncate(whole, limit), encoder.tokenizer.decode
    labels = ["chosen", "rejected"]
    if row_kind(row) == "binary":
        labels = ["desired" if row["label"] else "undesired"]
    elif row_kind(row) == "scalar":
        labels = [f"score {score:g}" for score in row["scores"]]
    yield f"\nRow {index} as the model sees it. The tokens between ⟦ and ⟧ are scored."
    yield f"\n--- prompt, {len(whole.prompt_ids)} tokens\n{decode(whole.prompt_ids)}"
    for label, ids, all_ids in zip(labels, kept.completion_ids, whole.completion_ids, strict=True):
        lost = f", {len(all_ids) - len(ids)} more cut off" if len(ids) < len(all_ids) else ""
        yield f"--- {label}, {len(ids)} tokens{lost}\n⟦{decode(ids)}⟧{decode(all_ids[len(ids) :])}"
