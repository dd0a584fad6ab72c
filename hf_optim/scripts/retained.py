"""The flags, the retained rows and the summary of the constrained recipe."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field

from datasets import Dataset

from hf_optim.data.demo import GENERATED
from hf_optim.data.holdout import prompt_keys, split_indices
from hf_optim.data.load import load_rows
from hf_optim.scripts.arguments import RecipeArguments, column_mapping
from hf_optim.utils.options import NOT_NEGATIVE, option


@dataclass
class RetainedArguments(RecipeArguments):
    """`RecipeArguments` with the rows that the limit is on."""

    retained_dataset_name: str | None = option(None, "Prompts of the skill to keep: a file, a folder or a Hub id.")
    retained_dataset_columns: list[str] | None = field(
        default=None, metadata={"help": "Their other column names, as `prompt=question`."}
    )
    retained_test_size: float = option(0.1, "The share, or number, of them that is only measured. 0 keeps all.")


def retained_splits(script_args: RetainedArguments, seed: int) -> tuple[Dataset, Dataset | None]:
    """The `retained_dataset` and the `retained_eval_dataset` that the arguments name. They share no prompt."""
    if not script_args.retained_dataset_name:
        raise ValueError("No skill is named. Set `retained_dataset_name` to prompts that the model handles well.")
    NOT_NEGATIVE.check("retained_test_size", script_args.retained_test_size)
    name, size = script_args.retained_dataset_name, script_args.retained_test_size
    if name in GENERATED:
        rows = GENERATED[name]("train")
    else:
        columns = column_mapping(script_args.retained_dataset_columns)
        rows = load_rows(name, columns=columns, encoding=script_args.dataset_encoding)
    if not size:
        return rows, None
    keys = prompt_keys(rows)
    order = random.Random(seed).sample(sorted(set(keys)), len(set(keys)))
    kept, held_out = split_indices(keys, order, size * len(rows) if size < 1 else size, f"retained_test_size={size}")
    return rows.select(kept), rows.select(held_out)


def describe_limit(metrics: Mapping[str, float]) -> str:
    """Put the result of `ConstrainedTrainer.measure_retained` into words."""
    name, what = ("retained_kl", "KL divergence") if "retained_kl" in metrics else ("retained_loss", "Robust loss")
    text = f"{what}: {metrics[name]:.4g} on the retained rows (limit {metrics['retained_limit']:.4g})"
    return f"{text}, {metrics[f'eval_{name}']:.4g} on held-out ones" if f"eval_{name}" in metrics else text
