"""Fine-tuning an encoder on a table of texts, with its linear head solved exactly."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import transformers
from datasets import ClassLabel, Dataset
from peft import get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from trl import ModelConfig, get_peft_config

from hf_optim.data.holdout import input_keys
from hf_optim.reporting.plot import History
from hf_optim.scoring.checkpoints import Checkpoint
from hf_optim.scripts.arguments import RecipeArguments
from hf_optim.scripts.splits import Transform, bad_cell, cells_of, load_splits, matching
from hf_optim.trainers.arguments import loading_options
from hf_optim.trainers.exact_head import ExactHeadConfig
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import one_of

logger = get_logger(__name__)

_TASKS = ("classification", "regression")
# The options of `from_pretrained` that a tokenizer needs too.
_ACCESS = ("revision", "token", "cache_dir", "subfolder", "trust_remote_code")
# More whole numbers than this are as likely to be a quantity as classes.
_MAX_GUESSED_CLASSES = 20


@dataclass
class LabelledTextArguments(RecipeArguments):
    """`RecipeArguments` with the columns that hold the texts and their labels."""

    text_columns: list[str] | None = field(
        default=None, metadata={"help": "One column, or two for pairs. By default `text`, or the only other column."}
    )
    label_columns: list[str] = field(
        default_factory=lambda: ["label"], metadata={"help": "A column of classes, or any columns of numbers."}
    )
    task: str | None = field(
        default=None,
        metadata={
            "help": "By default words or up to 20 whole numbers mean classes, and fractions or "
            "several columns a regression.",
            "choices": _TASKS,
        },
    )


class LabelledTexts(NamedTuple):
    """Texts and what to predict from them. `texts` and `labels` have the key "train", and "eval" if rows are held out.

    Attributes:
        texts: A list of texts for each of the one or two text columns.
        labels: For each row, the index of its class, or its list of numbers.
        names: Of the classes, or of the columns in a regression.
        is_regression: Whether the labels are numbers.
    """

    texts: dict[str, list[list[str]]]
    labels: dict[str, list[Any]]
    names: list[str]
    is_regression: bool


def load_labelled_texts(
    script_args: LabelledTextArguments, training_args: ExactHeadConfig, *, transform: Transform | None = None
) -> LabelledTexts:
    """Read and check the rows, and print what will be predicted. `transform` is as in `load_splits`."""
    one_of(*_TASKS, None).check("task", script_args.task)
    script_args.refuse_streaming("The head is solved on all rows")

    def keys(rows: Dataset) -> list[str]:
        return input_keys(rows.select_columns(_columns(script_args, rows)[0]))

    train, held_out = load_splits(script_args, training_args.seed, transform=transform, feedback=False, keys=keys)
    splits = {"train": train} if held_out is None else {"train": train, "eval": held_out}
    text_columns, label_columns = _columns(script_args, train)
    texts = {split: [_read_texts(rows, name, split) for name in text_columns] for split, rows in splits.items()}
    is_regression, names, labels = read_targets(splits, label_columns, script_args.task)
    if training_args.should_log:
        what = "numbers" if is_regression else "classes"
        print(f"Predicting the {what} {names!r:.200} from {text_columns}, on {len(train)} rows")
    return LabelledTexts(texts, labels, names, is_regression)


def load_text_classifier(
    data: LabelledTexts, training_args: ExactHeadConfig, model_args: ModelConfig
) -> tuple[Any, Any]:
    """The encoder with a new head for these labels, and with an adapter if one is asked for; and its tokenizer.

    Where PEFT has no default layers to adapt, as for ModernBERT, all linear ones are taken. The adapter is saved
    merged.
    """
    if model_args.load_in_4bit or model_args.load_in_8bit:
        raise ValueError("The head would be exact only for the quantised encoder. Remove `load_in_4bit` or `_8bit`.")
    name, options = model_args.model_name_or_path, loading_options(training_args)
    checkpoint = Checkpoint(name, options, causal=False)
    if checkpoint.base is not None:
        raise ValueError(f"{name} is an adapter. Merge it into its base model, and name the result.")
    checkpoint.check_loadable()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **{k: options[k] for k in _ACCESS if k in options})
    if tokenizer.pad_token is None:
        raise ValueError(f"The tokenizer of {name} cannot pad. Name an encoder, such as a BERT or a RoBERTa.")
    classifier, new_modules = _load_classifier(name, options, data, training_args.seed)
    # The saved tokenizer then cuts texts as they were cut in training.
    is_pair = len(data.texts["train"]) == 2
    tokenizer.model_max_length = _max_length(training_args.max_length, classifier, tokenizer, is_pair)
    if (adapter := get_peft_config(model_args)) is not None:
        adapter.task_type = "SEQ_CLS"
        adapter.modules_to_save = sorted({*(adapter.modules_to_save or ()), *new_modules})
        is_known = classifier.config.model_type in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        if not (is_known or adapter.target_modules or adapter.target_parameters):
            adapter.target_modules = _encoder_layers(classifier, new_modules)
        classifier = get_peft_model(classifier, adapter)
    return classifier, tokenizer


def tokenize_labelled_texts(data: LabelledTexts, tokenizer: Any) -> dict[str, Dataset]:
    """Each split as `ExactHeadTrainer` takes it. A warning counts the rows that are cut."""
    limit, splits = tokenizer.model_max_length, {}
    for split, texts in data.texts.items():
        labels, longer = data.labels[split], tokenizer(*texts, truncation=True, max_length=limit + 1)
        if cut := sum(len(ids) > limit for ids in longer["input_ids"]):
            logger.warning("%d of the %d %s rows are cut to `max_length`, %d tokens.", cut, len(labels), split, limit)
        splits[split] = Dataset.from_dict({**tokenizer(*texts, truncation=True), "labels": labels})
    return splits


def describe_exact_head(history: History) -> str:
    """For `print_summary`: the last held-out result, beside that of the untouched encoder under its exact head."""
    results = [entry for entry in history if "eval_loss" in entry]
    is_regression = "eval_mse" in results[0]
    title, key, form = ("mean squared error", "mse", ".4g") if is_regression else ("accuracy", "accuracy", ".1%")
    before = f"{results[0][f'eval_{key}']:{form}} with the head alone, " if results[0]["step"] == 0 else ""
    return f"Held-out {title}: {before}{results[-1][f'eval_{key}']:{form}} after fine-tuning"


# Reading the table.


def _read_texts(rows: Dataset, column: str, split: str) -> list[str]:
    texts = cells_of(rows, column, split)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise bad_cell(split, row, text, column, "Give a text, or name another column in `text_columns`.")
    return texts


def read_targets(
    splits: Mapping[str, Dataset], columns: list[str], task: str | None
) -> tuple[bool, list[str], dict[str, list[Any]]]:
    """`is_regression`, `names` and `labels`, as in `LabelledTexts`.

    Without a `task`, several columns or any fraction mean a regression, and words or a few whole numbers mean classes.
    """
    cells = {split: [_labels(rows, column, split) for column in columns] for split, rows in splits.items()}
    if (task or _guess_task(cells["train"], splits["train"].features[columns[0]])) == "regression":
        return True, columns, {split: _numbers(table, columns, split) for split, table in cells.items()}
    if len(columns) > 1:
        raise ValueError(f"Classes come from one column, but `label_columns` names {columns}. Keep one.")
    named = {split: _names(table[0], splits[split].features[columns[0]]) for split, table in cells.items()}
    names = _in_order(set(named["train"]), splits["train"].features[columns[0]])
    if len(names) < 2:
        raise ValueError(f"All training rows have the label {names[0]!r:.80}. Add rows of another class.")
    if task is None and len(names) == len(named["train"]) > _MAX_GUESSED_CLASSES:
        raise ValueError(
            f"Each of the {len(names)} training rows has its own label in {columns[0]!r}, like a name or a text. "
            "Name another column in `label_columns`, or set `task` to classification."
        )
    places = {name: place for place, name in enumerate(names)}
    for split, labels in named.items():
        for row, label in enumerate(labels):
            if label not in places:
                raise bad_cell(split, row, label, columns[0], "No training row has that label: add one, or remove it.")
    return False, names, {split: [places[label] for label in labels] for split, labels in named.items()}


def _guess_task(table: list[list[Any]], feature: Any) -> str:
    if len(table) > 1:
        return "regression"
    values = [_number(cell) for cell in table[0]]
    numbers = {value for value in values if value is not None}
    if isinstance(feature, ClassLabel) or 2 * values.count(None) > len(values):
        return "classification"
    if not all(value.is_integer() for value in numbers):
        return "regression"
    if len(numbers) > _MAX_GUESSED_CLASSES:
        raise ValueError(f"The labels are {len(numbers)} whole numbers. Set `task` to classification or regression.")
    return "classification"


def _labels(rows: Dataset, column: str, split: str) -> list[Any]:
    cells, is_coded = cells_of(rows, column, split), isinstance(rows.features[column], ClassLabel)
    for row, cell in enumerate(cells):
        is_missing = cell is None or cell != cell or not str(cell).strip() or (is_coded and cell == -1)
        if is_missing or not isinstance(cell, str | int | float):
            remedy = "Give one label or number. If the split has no labels, name another in `dataset_test_split`."
            raise bad_cell(split, row, cell, column, remedy)
    return cells


def _names(cells: list[Any], feature: Any) -> list[str]:
    if isinstance(feature, ClassLabel):
        return [feature.names[cell] for cell in cells]
    return [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in cells]


def _in_order(names: set[str], feature: Any) -> list[str]:
    if isinstance(feature, ClassLabel):
        return [name for name in feature.names if name in names]
    return sorted(names, key=lambda name: (_number(name) is None, _number(name) or 0, name))


def _numbers(table: list[list[Any]], columns: list[str], split: str) -> list[list[float | None]]:
    rows = [[_number(cell) for cell in cells] for cells in zip(*table, strict=True)]
    for row, values in enumerate(rows):
        if None in values:
            place = values.index(None)
            remedy = "Give a finite number, or set `task` to classification."
            raise bad_cell(split, row, table[place][row], columns[place], remedy)
    return rows


def _number(cell: Any) -> float | None:
    try:
        return value if math.isfinite(value := float(cell)) else None
    except ValueError:
        return None


def _columns(script_args: LabelledTextArguments, rows: Dataset) -> tuple[list[str], list[str]]:
    """Those of the texts, and those of the labels."""
    labels = matching(script_args.label_columns, rows.column_names, "label_columns")
    others = [name for name in rows.column_names if name not in labels]
    if script_args.text_columns is None and "text" not in others and len(others) != 1:
        raise ValueError(f"Which of the columns {others!r:.500} holds the text? Name one, or two, in `text_columns`.")
    columns = matching(script_args.text_columns or (["text"] if "text" in others else others), others, "text_columns")
    if len(columns) > 2:
        raise ValueError(f"`text_columns` names {columns}, but a model reads one text or a pair. Keep one or two.")
    return columns, labels


# Loading the model.


def _load_classifier(name: str, options: dict[str, Any], data: LabelledTexts, seed: int) -> tuple[Any, set[str]]:
    """With the modules that the checkpoint lacks, such as a pooler, which an adapter must train and save whole."""
    head = {
        "id2label": dict(enumerate(data.names)),
        "label2id": {label: place for place, label in enumerate(data.names)},
        "problem_type": "regression" if data.is_regression else "single_label_classification",
    }
    transformers.set_seed(seed)
    with _without_load_report():
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            **{"dtype": "float32", "use_safetensors": True, **options, **head},
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    new = {key.rpartition(".")[0] for key in (*report["missing_keys"], *(row[0] for row in report["mismatched_keys"]))}
    inner = {module for module in new if module.startswith(f"{model.base_model_prefix}.")}
    if untrained := sorted(module for module in inner if "pooler" not in module):
        raise ValueError(
            f"{name} has no weights that fit {untrained!s:.300}, so the encoder would be partly random. Check the "
            "checkpoint, and any sizes in `model_init_kwargs`."
        )
    return model, inner | {module.partition(".")[0] for module in new - inner}


def _encoder_layers(classifier: Any, new_modules: set[str]) -> set[str]:
    """The pretrained linear layers, for an architecture in which PEFT has no default for LoRA."""
    modules = classifier.base_model.named_modules(prefix=classifier.base_model_prefix)
    return {name for name, module in modules if isinstance(module, nn.Linear)} - new_modules


@contextmanager
def _without_load_report() -> Iterator[None]:
    """It would warn, at length, that the head is new."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _max_length(asked: int | None, model: Any, tokenizer: Any, is_pair: bool) -> int:
    # RoBERTa's positions start after its padding index.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    unused = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
    most = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 2**20) - unused)
    least = tokenizer.num_special_tokens_to_add(is_pair) + 1 + is_pair
    if asked is not None and not least <= asked <= most:
        raise ValueError(f"`max_length` must be from {least} to {most} for this model, got {asked}.")
    return asked or most
