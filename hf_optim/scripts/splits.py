"""The training and held-out rows that a recipe's arguments name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from datasets import Dataset
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from trl import DatasetMixtureConfig, ModelConfig, SFTConfig, get_dataset

from hf_optim.data import load_feedback
from hf_optim.data.columns import Columns, mapping_within
from hf_optim.data.demo import GENERATED
from hf_optim.data.errors import MissingSplitError, brief
from hf_optim.data.holdout import hold_out, prompt_keys
from hf_optim.data.layouts import standardize
from hf_optim.data.load import column_names, load_rows, renamed
from hf_optim.data.templates import Template
from hf_optim.scoring.fingerprint import digest
from hf_optim.scripts.arguments import DataArguments, FusionArguments, RecipeArguments, column_mapping
from hf_optim.trainers.checks import STREAM_ROWS_CHECKED
from hf_optim.trainers.long_rows import keeps_all_rows, record_to_resume
from hf_optim.trainers.pazo.mixin import PaZOConfig
from hf_optim.trainers.pazo.trainer import checkpoint_of
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import option

logger = get_logger(__name__)

Transform = Callable[[Any], Any]


def load_splits(
    script_args: DataArguments,
    seed: int,
    *,
    transform: Transform | None = None,
    feedback: bool = True,
    keys: Callable[[Dataset], list[str]] = prompt_keys,
) -> tuple[Any, Any]:
    """The training rows that the arguments name, and the held-out rows or None.

    Args:
        seed: For `test_split_size`.
        transform: Takes each split as it is stored and returns a dataset, as in `lambda rows: rows.map(to_pair)`. It
            runs first: before `dataset_columns`, before the layout is detected, and before rows are held out.
        feedback: Convert the rows as `load_feedback` does. With False they keep their layout.
        keys: Gives each row a key. `test_split_size` keeps rows with equal keys on one side; by default those with
            the same prompt.
    """
    columns = column_mapping(script_args.dataset_columns)
    name, streaming = script_args.dataset_name, script_args.dataset_streaming or script_args.streaming

    def convert(rows: Any, source: str) -> Any:
        rows = rows if transform is None else transform(rows)
        return standardize(rows, columns, source=source) if feedback else renamed(rows, columns, source)

    def load(source: str, **options: Any) -> Any:
        options |= {"streaming": streaming, "encoding": script_args.dataset_encoding}
        if transform is None:  # read and converted in one pass, so that an error can name the file's line
            return (load_feedback if feedback else load_rows)(source, columns=columns, **options)
        return convert(load_rows(source, **options), source)

    def load_held_out(source: str, **options: Any) -> Any:
        """In place of the default split, `validation` will do. None if neither is there."""
        try:
            return load(source, split=script_args.dataset_test_split, **options)
        except MissingSplitError as error:
            is_default = script_args.dataset_test_split == "test"
            is_spare = source != name or not script_args.dataset_train_split.startswith(("val", "dev"))
            if is_default and "validation" in error.available and is_spare and not script_args._fits_on_validation:
                return load(source, split="validation", **options)
            if script_args.eval_dataset_name and len(error.available) == 1:
                return load(source)
            if script_args.eval_dataset_name or not is_default:
                raise
            return None

    if name and _is_scored_folder(name):
        # One YAML file serves scoring and training, and its data settings must not be applied a second time.
        if columns or transform or script_args.test_split_size or script_args.eval_dataset_name:
            logger.warning(
                "%s holds rows as `hf-optim score` mapped and split them, so they are used as they are.", name
            )
        return scored_splits(Path(name), streaming)
    if script_args.datasets and name:
        raise ValueError("Both `datasets` and `dataset_name` are set. Remove one of them.")
    if script_args.test_split_size and (script_args.eval_dataset_name or streaming):
        raise ValueError(
            "`test_split_size` does not work on a stream, or together with `eval_dataset_name`. Remove it."
        )

    held_out = None
    if script_args.datasets:
        train = convert(get_dataset(DatasetMixtureConfig(script_args.datasets, streaming))["train"], "the mixture")
    elif name in GENERATED:
        train, held_out = map(GENERATED[name], ("train", "test"))
        if transform is not None:
            train, held_out = convert(train, name), convert(held_out, name)
    elif name:
        train = load(name, name=script_args.dataset_config, split=script_args.dataset_train_split)
        if not script_args.test_split_size and not script_args.eval_dataset_name:
            held_out = load_held_out(name, name=script_args.dataset_config)
    else:
        raise ValueError("No data is named. Set `dataset_name` to a file, a folder or a data set on the Hub.")

    if script_args.test_split_size:
        return hold_out(train, keys(train), script_args.test_split_size, seed)
    if script_args.eval_dataset_name:
        held_out = load_held_out(script_args.eval_dataset_name)
    return train, held_out


def load_unlabeled(script_args: FusionArguments) -> Dataset | None:
    """The rows that `unlabeled_dataset_name` names, if any. `dataset_columns` maps the columns that they have."""
    name = script_args.unlabeled_dataset_name
    if name in GENERATED:
        return GENERATED[name]("train")
    if not name:
        return None
    columns: Columns | None = column_mapping(script_args.dataset_columns)
    encoding = script_args.dataset_encoding
    if columns:
        columns = mapping_within(columns, column_names(load_rows(name, encoding=encoding)))
    return load_feedback(name, columns=columns, encoding=encoding, unlabeled=True)


def given_or_loaded(
    arguments: DataArguments, train: Dataset | None, held_out: Dataset | None, load: Callable[[], tuple[Any, Any]]
) -> tuple[Dataset, Dataset | None]:
    """For a call that takes rows, and otherwise loads those that its arguments name."""
    if train is None:
        train, named = load()
        return train, named if held_out is None else held_out
    if held_out is None and (arguments.test_split_size or arguments.eval_dataset_name):
        raise ValueError(
            "`test_split_size` and `eval_dataset_name` do not apply to a `train_dataset`. Pass `eval_dataset` instead."
        )
    if not isinstance(train, Dataset) or not isinstance(held_out, Dataset | None):
        raise ValueError(
            "`train_dataset` and `eval_dataset` take a `Dataset`, not a stream. For a file, set `dataset_name`."
        )
    return train, held_out


def _is_scored_folder(name: str) -> bool:
    """Whether `hf-optim score` wrote it."""
    try:
        return "fuse_stamp" in pq.read_schema(Path(name, "train.parquet")).names
    except (OSError, ValueError):
        return False


def scored_splits(folder: Path, streaming: bool = False) -> tuple[Any, Any]:
    """The splits that `hf-optim score` wrote."""
    train, test = (folder / f"{split}.parquet" for split in ("train", "test"))
    load = partial(load_feedback, streaming=streaming)
    return load(train), load(test) if test.exists() else None


# Text, for the sft and pretrain recipes.


def text_splits(
    script_args: DataArguments, args: SFTConfig, layouts: list[tuple[str, ...]], *, transform: Transform | None = None
) -> tuple[Any, Any]:
    """`load_splits` for supervised training. It refuses rows that are empty or hold no text.

    Args:
        layouts: The sets of columns that are accepted, such as `[("prompt", "completion"), ("text",)]`.
    """
    keys: Callable[[Dataset], list[str]] = partial(prompt_keys, text_column=args.dataset_text_field)
    earlier = record_to_resume(args)
    if earlier and not keeps_all_rows(earlier):
        keys = _keys_of_earlier_releases
    train, held_out = load_splits(script_args, args.seed, transform=transform, feedback=False, keys=keys)
    return _with_layout(train, "train", layouts), None if held_out is None else _with_layout(held_out, "eval", layouts)


def _keys_of_earlier_releases(rows: Dataset) -> list[str]:
    """A run must end on the training rows that it began with."""
    keys = [digest(prompt) for prompt in (rows["prompt"] if "prompt" in rows.column_names else rows)]
    if len(set(keys)) > len(set(prompt_keys(rows))):
        logger.warning(
            "This folder's run began under an earlier release, whose split let training and held-out rows share "
            "prompts. It keeps that split, so its held-out loss reads too low. A new `output_dir` gets a clean one."
        )
    return keys


def _with_layout(rows: Any, name: str, layouts: list[tuple[str, ...]]) -> Any:
    """Refuse rows that have none of these sets of columns, or no text in the set that they have."""
    columns = column_names(rows)
    layout = next((layout for layout in layouts if set(layout) <= set(columns)), None)
    if layout is None:
        raise ValueError(
            f"The {name} data has the columns {columns}, but needs {' or '.join(map(' + '.join, layouts))}. Map yours "
            f"with `--dataset_columns {layouts[0][0]}=NAME`."
        )
    checked, is_empty = rows.select_columns(list(layout)), True
    for index, row in enumerate(islice(checked, None if isinstance(rows, Dataset) else STREAM_ROWS_CHECKED)):
        kinds = {type(value) for value in row.values()}
        if kinds not in ({str}, {list}) or (kinds == {list} and len(layouts) == 1):
            raise ValueError(f"Row {index} of the {name} data is {brief(row)}. Fill it with text, or remove it.")
        if not all(isinstance(turn, dict) and "role" in turn for turn in row.get("messages", ())):
            raise ValueError(
                f"Row {index} of the {name} data has messages without a `role`. If they have `from` and `value`, pass "
                "`--dataset_columns conversations=messages`."
            )
        is_empty = is_empty and not any(row.values())
    if is_empty:
        raise ValueError(f"The {name} data has only empty rows. Check `--dataset_columns`.")
    # TRL would take a lone prompt for another layout.
    return rows.remove_columns(["prompt"] if "prompt" in columns and "prompt" not in layout else [])


# The templates of the pazo and order_examples recipes.


@dataclass
class ClassificationArguments(RecipeArguments):
    """`RecipeArguments` with a template that turns labelled rows into a prompt and choices."""

    template: str | None = option(None, "sst2 or rte, for rows with those tasks' columns.")
    prompt_template: str | None = option(
        None, "Your own, with columns in braces: '{review} It was'. It replaces `template`."
    )
    choices: list[str] | None = field(
        default=None, metadata={"help": "The words for the labels 0, 1, ..., with their leading spaces."}
    )
    class_names: list[str] | None = field(
        default=None, metadata={"help": "What the data calls those labels, if not 0, 1, ... or the choices."}
    )


def template_for(script_args: ClassificationArguments, args: PaZOConfig, model_args: ModelConfig) -> Template | None:
    """The template that the flags name, if any, in the form for a causal or for a masked language model.

    For a masked one it also clears `lora_task_type`, since PEFT has no task type for those.
    """
    saved_as = checkpoint_of(model_args.model_name_or_path, args).config.architectures or ()
    is_masked = any(name in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values() for name in saved_as)
    if is_masked and model_args.lora_task_type == "CAUSAL_LM":  # TRL's default
        model_args.lora_task_type = None
    return template_of(script_args, is_masked)


def template_of(script_args: ClassificationArguments, is_masked: bool = False) -> Template | None:
    named = None if script_args.template is None else Template.named(script_args.template, is_masked)
    prompt = script_args.prompt_template or (named.prompt if named else None)
    choices = script_args.choices or (named.choices if named else None)
    if not (prompt or choices or script_args.class_names):
        return None
    if not prompt or not isinstance(choices, list | tuple):
        raise ValueError("A template needs both `prompt_template` and a list of `choices`. Set the other too.")
    return Template(prompt, tuple(choices), tuple(script_args.class_names or ()))


def prompted_splits(
    script_args: ClassificationArguments, template: Template | None, seed: int, *, transform: Transform | None = None
) -> tuple[Any, Any]:
    """`load_splits` for rows with a `prompt`, which the template makes if there is one."""

    def keys(rows: Dataset) -> list[str]:
        return prompt_keys(rows if template is None else template.apply(rows, "train"))

    train, held_out = load_splits(script_args, seed, transform=transform, feedback=False, keys=keys)
    if template is not None:
        return template.apply(train, "train"), None if held_out is None else template.apply(held_out, "eval")
    if "prompt" not in (columns := column_names(train)):
        raise ValueError(
            f"The data has the columns {columns}, and no `prompt`. Build one from them with `prompt_template`, such as "
            "'{review} It was', and give the labels' words as `choices`. For SST-2 or RTE, set `template` instead."
        )
    return train, held_out


# A table's columns: chosen by patterns, and read with errors that name the cell.


def matching(patterns: list[str], columns: list[str], flag: str) -> list[str]:
    """The columns that the patterns name, such as `Class*`."""
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        named = [pattern] if pattern in columns else [name for name in columns if fnmatchcase(name, pattern)]
        if not named:
            raise ValueError(f"`{flag}` has {pattern!r}, but the columns are {columns!r:.500}. Name some of those.")
        found += named
    return list(dict.fromkeys(found))


def cells_of(rows: Dataset, column: str, split: str) -> list[Any]:
    if column not in rows.column_names:
        raise ValueError(f"The {split} rows lack the column {column!r}. Give every split the same columns.")
    return rows.select_columns(column).with_format(None)[:][column]


def bad_cell(split: str, row: int, cell: Any, column: str, remedy: str) -> ValueError:
    return ValueError(f"Row {row} of the {split} rows has {cell!r:.80} in {column!r}. {remedy}")
